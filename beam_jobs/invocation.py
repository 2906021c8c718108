"""From a command line to a job's options."""

import dataclasses
import inspect
import os
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from beam_jobs.cli.flags import Parser, add_flags, parse_flags
from beam_jobs.options import JobOptions, RunOptions
from beam_jobs.trainer_options import TrainerOptions
from trainshards.core.errors import JobError, UsageError
from trainshards.core.options import Effect, declaration_of, with_flags
from trainshards.sink.command import GIVEN_FLAGS, OWN_PIPELINE, Command
from trainshards.sink.options import Permissions


@dataclass(frozen=True)
class Invocation:
    """One command line, parsed.

    Attributes:
        options: The job's own, or None for a pipeline that takes none.
        given: The flags that were typed, by their options' names.
        beam_arguments: All that is left, for Beam.
    """

    job: str
    options: Any
    running: RunOptions
    given: dict[str, Any]
    beam_arguments: list[str]

    @property
    def permissions(self) -> dict[str, Any]:
        """What was typed for --overwrite and --max_reject_fraction, which holds for every sink."""
        return _fields_in(self.given, Permissions)

    @property
    def flags(self) -> list[str]:
        """The names of all its options."""
        return [field.name for field in self._fields(self.options, self.running)]

    @property
    def trainer(self) -> str | None:
        """The one that `--for` names."""
        names = (f.name for f in self._fields(self.options) if declaration_of(f).alias == "for")
        return next((getattr(self.options, name) for name in names), None)

    @property
    def keep(self) -> tuple[str, ...]:
        """The fields that `--keep` names, unless a user's options give it another meaning."""
        (shared,) = (field for field in dataclasses.fields(JobOptions) if field.name == "keep")
        return tuple(self.options.keep) if shared in self._fields(self.options) else ()

    def unused(self) -> dict[str, str]:
        """The options that cannot apply beside the others, each with the words that say why."""
        return dict(self.options.unused()) if hasattr(self.options, "unused") else {}

    def command(self, unused: Collection[str]) -> Command:
        """What the sinks are told of this run: its settings, and what each of them decides."""
        declared = {
            field.name: declaration_of(field).effect
            for field in self._fields(self.options, self.running)
        }
        recorded = [name for name, effect in declared.items() if effect != "unrecorded"]
        idle: dict[str, Effect] = {name: "none" for name in recorded if name in unused}
        settings = {name: getattr(self.options, name) for name in recorded}
        if self.job != OWN_PIPELINE:
            typed = [name for name in recorded if name in self.given and name not in idle]
            # A flag that is typed with its default value must not change the manifest.
            settings[GIVEN_FLAGS] = sorted(
                field.name
                for field in self._fields(self.options)
                if field.name in typed and not is_default(self.given[field.name], field.default)
            )
            idle[GIVEN_FLAGS] = "none"  # other flags for the same rows leave an output as it is
        return Command(self.job, settings, declared | idle, keep=self.keep)

    @staticmethod
    def _fields(*options: Any) -> list[dataclasses.Field[Any]]:
        return [field for one in options if one is not None for field in dataclasses.fields(one)]


def is_default(value: Any, default: Any) -> bool:
    """Whether a flag has its default value. A list and a tuple of the same items are the same."""
    value, default = (list(one) if isinstance(one, tuple) else one for one in (value, default))
    return bool(value == default)


def job_name(pipeline: Callable[..., Any]) -> str:
    """Names the job that a pipeline belongs to. A copy of a job's module is the user's own."""
    spec = getattr(pipeline, "__globals__", {}).get("__spec__")
    return (
        spec.name.removeprefix("beam_jobs.")
        if spec and spec.parent == "beam_jobs"
        else OWN_PIPELINE
    )


def parser_for(job: str, options: type | None) -> Parser:
    """Has the job's flags, and those of every run."""
    program = (
        f"python {os.path.basename(sys.argv[0])}" if job == OWN_PIPELINE else f"beam-jobs {job}"
    )
    # A dataclass without a docstring gets its signature for one.
    summary = inspect.getdoc(options) or "" if options else ""
    is_written = options and not summary.startswith(f"{options.__name__}(")
    description = summary.partition("\n")[0] if is_written else ""
    parser = Parser(program, description, getattr(options, "examples", ""))
    for declared in filter(None, (options, RunOptions)):
        add_flags(parser, declared, getattr(options, "aliases", None))
    return parser


def parse(job: str, parser: Parser, options: type | None, arguments: Sequence[str]) -> Invocation:
    """Raises UsageError for flags that exclude each other."""
    given, others = parse_flags(parser, arguments)
    with naming_flags([action.dest for action in parser._actions]):
        values = _fields_in(given, options) if options else {}
        if options and issubclass(options, TrainerOptions):
            values = options.implied_by(values) | values
        own = options(**values) if options else None
        running = RunOptions(**_fields_in(given, RunOptions))
        needs = own.needs if isinstance(own, TrainerOptions) else None
        if running.append and needs and needs.reads_one_shard:
            raise UsageError(
                "the trainer reads one file for each split, so `append` cannot add any"
            )
        return Invocation(job, own, running, given, others)


@contextmanager
def naming_flags(flags: Sequence[str]) -> Iterator[None]:
    """Code below the command line names options, and here its errors come to name flags."""
    try:
        yield
    except JobError as error:
        error.args = (with_flags(str(error), flags),)
        raise


def _fields_in(given: dict[str, Any], options: type) -> dict[str, Any]:
    return {
        field.name: given[field.name]
        for field in dataclasses.fields(options)
        if field.name in given
    }
