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
from trainshards.core.errors import JobError
from trainshards.core.options import Effect, declaration_of, with_flags
from trainshards.sink.options import Permissions
from trainshards.sink.provenance.identity import json_digest
from trainshards.sink.provenance.recipe import library_versions
from trainshards.sink.target import (
    GIVEN_FLAGS,
    OWN_PIPELINE,
    OWNER,
    SOURCES_DIGEST,
    Command,
    FromRecipe,
)
from trainshards.storage.locations import locate

PATH_METAVARS = ("PATH", "FILE", "FOLDER")
# These say where and how a job runs, and nothing of what it writes.
_NOT_IN_RECIPES = (
    "output",
    "new_vocab_path",
    "overwrite",
    "append",
    "runner",
    "direct_num_workers",
)


@dataclass(frozen=True)
class Invocation:
    """One command line, parsed.

    Attributes:
        options: The job's options, or None for a pipeline that takes none.
        given: The flags that were typed, by their options' names.
        beam_arguments: All that is left, for Beam.
        from_recipe: What a recipe asks of the job beyond that.
        has_keys: Whether the job's options come from a recipe.
    """

    job: str
    options: Any
    running: RunOptions
    given: dict[str, Any]
    beam_arguments: list[str]
    from_recipe: FromRecipe = dataclasses.field(default_factory=FromRecipe)
    has_keys: bool = False

    @property
    def permissions(self) -> dict[str, Any]:
        """The typed flags that hold for every sink, such as --overwrite and --append."""
        return _fields_in(self.given, Permissions)

    @property
    def flags(self) -> list[str]:
        """The names of the options that are typed as flags. A recipe has the job's as keys."""
        of_job = None if self.has_keys else self.options
        return [field.name for field in _fields(of_job, self.running)]

    @property
    def trainer(self) -> str | None:
        """The trainer that `--for` names, or None."""
        names = (f.name for f in _fields(self.options) if declaration_of(f).alias == "for")
        return next((getattr(self.options, name) for name in names), None)

    @property
    def keep(self) -> tuple[str, ...]:
        """The fields that `--keep` names, unless a user's options give it another meaning."""
        (shared,) = (field for field in dataclasses.fields(JobOptions) if field.name == "keep")
        return tuple(self.options.keep) if shared in _fields(self.options) else ()

    def unused(self) -> dict[str, str]:
        """The options that cannot apply beside the others, each with the words that say why."""
        return dict(self.options.unused()) if hasattr(self.options, "unused") else {}

    def command(self, unused: Collection[str]) -> Command:
        """Gives the sinks this run's settings, and what a change of each flag would mean.

        `unused` names the flags that cannot apply to this run, and so may change freely.
        """
        effects: dict[str, Effect] = {}
        settings: dict[str, Any] = {}
        typed = []
        for field in _fields(self.options, self.running):
            name = field.name
            effects[name] = declaration_of(field).effect
            if effects[name] == "unrecorded":
                continue
            settings[name] = getattr(self.options, name)
            if name in unused:
                effects[name] = "none"
            # A flag that is typed with its default value must not change the manifest.
            elif name in self.given and not is_default(self.given[name], field.default):
                typed.append(name)
        if self.job == OWN_PIPELINE:
            return Command(self.job, settings, effects, keep=self.keep)
        settings[GIVEN_FLAGS] = sorted(typed)
        effects[GIVEN_FLAGS] = "none"  # other flags for the same rows leave an output as it is
        if self.from_recipe.owner:
            settings[OWNER], effects[OWNER] = self.from_recipe.owner, "loaders"
        if whole := self.from_recipe.whole:
            digests = [source["digests"] for source in whole["sources"].values()]
            settings[SOURCES_DIGEST], effects[SOURCES_DIGEST] = json_digest(digests), "none"
        recipe = whole or self._as_recipe(unused)
        return Command(
            self.job, settings, effects, self.keep, recipe, library_versions(), self.from_recipe
        )

    def _as_recipe(self, unused: Collection[str]) -> dict[str, Any]:
        """Gives the keys of a recipe for this run: the typed flags, with absolute paths."""
        keys: dict[str, Any] = {}
        implied = implied_by(type(self.options), self.given)
        for field in _fields(self.options, self.running):
            name, declared = field.name, declaration_of(field)
            if name not in self.given or name in _NOT_IN_RECIPES or name in unused:
                continue
            if is_default(value := self.given[name], implied.get(name, field.default)):
                continue
            is_folder = name == "tokenizer" and os.path.exists(os.path.expanduser(value))
            if declared.metavar in PATH_METAVARS or is_folder:
                is_one = isinstance(value, str)
                value = _absolute(value) if is_one else list(map(_absolute, value))
            keys[declared.alias or name] = value
        return {"job": self.job, **dict(sorted(keys.items()))}


def _absolute(path: str) -> str:
    return path if "://" in path else str(locate(path))


def _fields(*options: Any) -> list[dataclasses.Field[Any]]:
    return [field for one in options if one is not None for field in dataclasses.fields(one)]


def implied_by(options: type, given: dict[str, Any]) -> dict[str, Any]:
    """Gives the defaults that follow from the given flags, for any class of options."""
    return options.implied_by(given) if issubclass(options, TrainerOptions) else {}


def is_default(value: Any, default: Any) -> bool:
    """Whether a flag has its default value. A list and a tuple of the same items are the same."""
    value, default = (list(one) if isinstance(one, tuple) else one for one in (value, default))
    return bool(value == default)


def job_name(pipeline: Callable[..., Any]) -> str:
    """Names the job that a pipeline belongs to. A copy of a job's module is the user's own."""
    spec = getattr(pipeline, "__globals__", {}).get("__spec__")
    if spec and spec.parent == "beam_jobs":
        return spec.name.removeprefix("beam_jobs.")
    return OWN_PIPELINE


def parser_for(job: str, options: type | None) -> Parser:
    """Makes a parser with the job's flags, and those that every run has."""
    program = f"beam-jobs {job}"
    if job == OWN_PIPELINE:
        program = f"python {os.path.basename(sys.argv[0])}"
    description = (inspect.getdoc(options) or "").partition("\n")[0]
    # A dataclass without a docstring gets its signature for one.
    if not options or description.startswith(f"{options.__name__}("):
        description = ""
    parser = Parser(program, description, getattr(options, "examples", ""))
    for declared in filter(None, (options, RunOptions)):
        add_flags(parser, declared, getattr(options, "aliases", None))
    return parser


def parse(job: str, parser: Parser, options: type | None, arguments: Sequence[str]) -> Invocation:
    """Makes the options from a command line. Raises UsageError if its flags cannot work."""
    given, others = parse_flags(parser, arguments)
    with naming_flags([action.dest for action in parser._actions]):
        return invocation_of(job, options, given, others)


def invocation_of(
    job: str, options: type | None, given: dict[str, Any], beam_arguments: list[str]
) -> Invocation:
    """Makes the options from the values of the flags that were given."""
    own = None
    if options:
        values = _fields_in(given, options)
        own = options(**implied_by(options, values) | values)
    return Invocation(job, own, RunOptions(**_fields_in(given, RunOptions)), given, beam_arguments)


@contextmanager
def naming_flags(flags: Sequence[str]) -> Iterator[None]:
    """Rewrites the message of any JobError, so that it names flags where it named options."""
    try:
        yield
    except JobError as error:
        error.args = (with_flags(str(error), flags),)
        raise


def _fields_in(given: dict[str, Any], options: type) -> dict[str, Any]:
    return {field.name: given[field.name] for field in _fields(options) if field.name in given}
