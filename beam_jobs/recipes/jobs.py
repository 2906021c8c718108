"""The jobs that a recipe stands for: one for each source, and then a `mix` for each output."""

import importlib
import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

from beam_jobs.invocation import Invocation, invocation_of, naming_flags, parser_for
from beam_jobs.recipes.recipe import AGAINST_SOURCES, SHARE_KEYS, SOURCES, Recipe
from beam_jobs.recipes.values import Section
from trainshards.core.blend import OF_EACH_SOURCE, Blend, check_source
from trainshards.core.errors import JobError, UsageError
from trainshards.core.options import values_of
from trainshards.formats import formats_named
from trainshards.sink.target import FromRecipe
from trainshards.storage.locations import locate

# Examples of this length fit the rows of nearly any model, so a new length tokenizes nothing again.
_USUAL_FIM_LENGTH = 2048
_SHARED_BY_SOURCES = ("tokenizer", "chat_template", "eod_id", "keep")
_OF_THE_MIXTURE = ("shares_of", "rows", "tokens", "schedule")


@dataclass(frozen=True)
class Job:
    """One run of a job. `section` is what the recipe says of it, and `name` what it calls it.

    An output also has the `formats` that it will be written in. A source is deduplicated `against`
    the folders of some earlier ones, which its invocation lacks since they may not be made yet.
    """

    name: str
    section: Section
    invocation: Invocation
    formats: Sequence[str] = ()
    against: Sequence[str] = ()

    @property
    def whole_invocation(self) -> Invocation:
        """The invocation to run once the earlier sources are made."""
        if not self.against:
            return self.invocation
        own = self.invocation
        against = {"dedup_against": [*own.options.dedup_against, *self.against]}
        return replace(own, options=replace(own.options, **against), given=own.given | against)

    @property
    def folder(self) -> str:
        """Where it writes."""
        return str(self.invocation.options.output)

    def inputs_among(self, sources: Sequence["Job"]) -> list["Job"]:
        """Gives the sources that this output mixes, in their order."""
        by_folder = {source.folder: source for source in sources}
        return [by_folder[folder] for folder in self.invocation.options.input]

    @property
    def module(self) -> ModuleType:
        """The module that has the job's pipeline."""
        return importlib.import_module(f"beam_jobs.{self.invocation.job}")

    @property
    def title(self) -> str:
        """Such as "source web"."""
        kind = "output" if self.invocation.job == "mix" else "source"
        return f"{kind} {locate(self.folder).name}"

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Has any JobError say which source or output it is about, and write keys as YAML does."""
        try:
            with naming_flags(self.invocation.flags):
                yield
        except JobError as error:
            place = f"in the {self.title} (line {self.section.node.start_mark.line + 1}): "
            text = re.sub(r"`(\w+)=(\w+)`", r"`\1: \2`", str(error))
            error.args = (place + text if self.name else text,)
            raise


def blend_of(mixing: Invocation) -> Blend:
    """Gives the shares and the length of an output."""
    return Blend(**values_of(mixing.options, Blend))


class Jobs:
    """The jobs of a recipe, whose values have been checked together.

    Attributes:
        sources: The jobs that read the user's files. A recipe of a single job has only these. A
            deduplicated source of conversations has one for each length of the outputs.
        outputs: The jobs that mix what those have written.
    """

    def __init__(self, recipe: Recipe, output: str, running: Invocation) -> None:
        """`running` has the command's own flags, which go to every job."""
        self._recipe, self._file, self._running = recipe, recipe.file, running
        self._folder = locate(output)
        appends = {"append": True} if len(recipe.parts) > 1 else {}
        if appends and running.running.overwrite:
            raise UsageError("this recipe appends several parts, so give it a new --output")
        self.sources = [
            self._job("", part, recipe.job, part.values | appends | {"output": output})
            for part in recipe.parts
        ]
        self.outputs: list[Job] = []
        if recipe.sources:
            if running.running.append:
                raise UsageError("a mixture is of all its input at once, so it excludes --append")
            self._check_sources()
            inputs = self._sources_of_outputs()
            self.sources = list({job.folder: job for own in inputs for job in own}.values())
            outputs = zip(recipe.outputs.items(), inputs, strict=True)
            self.outputs = [self._output(*named, own) for named, own in outputs]

    def _job(self, name: str, section: Section, job: str, values: Mapping[str, Any]) -> Job:
        with self._file.blaming(section):
            invocation = self._invocation(job, values)
        run = FromRecipe(section.values.get("digests", {}))
        if name:
            run = replace(run, owner=self._owner, may_lack_validation=job != "mix")
        return Job(name, section, replace(invocation, from_recipe=run, has_keys=True))

    def _invocation(self, job: str, values: Mapping[str, Any]) -> Invocation:
        options = importlib.import_module(f"beam_jobs.{job}").Options
        for flag in parser_for(job, options)._actions:
            if flag.required and flag.dest not in values:
                raise UsageError(f"the key `{flag.dest}` is missing")
        given = {name: value for name, value in values.items() if name != "digests"}
        invocation = invocation_of(job, options, given | self._running.given, [])
        formats_named(invocation.options.format or ["parquet"], "auto")
        return invocation

    @property
    def _owner(self) -> str:
        """Names the recipe as seen from its output, so that the two can move together."""
        place = self._file.location
        if isinstance(place, Path) and isinstance(self._folder, Path):
            return os.path.relpath(os.path.realpath(place), os.path.realpath(self._folder))
        # Its name alone would not do, since most recipes have the same.
        return os.path.realpath(place) if isinstance(place, Path) else str(place)

    def _check_sources(self) -> None:
        first_name, first = next(iter(self._recipe.sources.items()))
        for name, source in self._recipe.sources.items():
            with self._file.blaming(source):
                if not source.values.get("input"):
                    raise UsageError(f"the source {name} needs the key `input`")
                check_source(name, *map(source.values.get, SHARE_KEYS))
                self._check_against(name, source)
                for key in _SHARED_BY_SOURCES:
                    if source.values.get(key) != first.values.get(key):
                        raise UsageError(f"`{key}` must be the same for {name} as for {first_name}")

    @property
    def _has_schedule(self) -> bool:
        return any("schedule" in output.values for output in self._recipe.outputs.values())

    def _check_against(self, name: str, source: Section) -> None:
        sources, method = self._recipe.sources, source.values.get("dedup", "none")
        for other in source.values.get(AGAINST_SOURCES, ()):
            if other not in itertools.takewhile(lambda one: one != name, sources):
                raise UsageError(f"`{AGAINST_SOURCES}` names {other}, which is no earlier source")
            if sources[other].values.get("weight") == 0 and not self._has_schedule:
                raise UsageError(
                    f"{name} would lose records for their twins in {other}, whose `weight` is 0. "
                    f"Put {other} last, or take it out"
                )
            if method == "none":
                raise UsageError(f"`{AGAINST_SOURCES}` needs `dedup`")
            if sources[other].values.get("dedup") not in (method, "near"):
                raise UsageError(f"`{AGAINST_SOURCES}` needs {other} to have `dedup: {method}` too")

    def _sources_of_outputs(self) -> list[list[Job]]:
        """Gives the sources' jobs for each output.

        A conversation may only go for a twin that the output takes. So a source that is
        deduplicated has the output's limit on the length, and a folder for each such limit.
        """
        sources, outputs = self._recipe.sources.items(), self._recipe.outputs.values()
        is_chat = self._recipe.job == "chat"
        rooms = [self._chat_layout(output)[1].room if is_chat else None for output in outputs]
        jobs = {room: [self._source(*named, room, "") for named in sources] for room in rooms}
        limits = {
            tuple(job.invocation.given.get("max_length") for job in own) for own in jobs.values()
        }
        for room in filter(None, jobs) if len(limits) > 1 else ():
            jobs[room] = [self._source(*named, room, f"-{room}") for named in sources]
        return [jobs[room] for room in rooms]

    def _source(self, name: str, source: Section, room: int | None, suffix: str) -> Job:
        """A source's rows are for no trainer, in a format that is fast to read in any order.

        If it is deduplicated, they have at most `room` tokens, and its folder's name the `suffix`.
        """
        values = dict(source.values)
        if self._recipe.job == "chat":
            layouts = list(map(self._chat_layout, self._recipe.outputs.values()))
            rooms = [layout.room for _, layout in layouts if layout.room]
            usual: dict[str, Any] = {"format": ["arrow"]}
            # Only the job that has the text can shorten a conversation.
            if rooms and values.get("too_long", "reject") != "reject":
                usual["max_length"] = min(rooms)
            if any(options.takes_only_prompts for options, _ in layouts):
                usual["task"] = "rl"
        else:
            usual = {"format": ["arrow" if values.get("keep") else "megatron"]}
            if "tokenizer" in values or "eod_id" in values:
                usual["append_eod"] = True
            if values.get("fim_rate"):
                outputs = (self._as_one_job(one) for one in self._recipe.outputs.values())
                lengths = [options.seq_length for options in outputs if options.fits]
                usual["fim_length"] = min([_USUAL_FIM_LENGTH, *lengths])
        if not (values.get("validation_fraction") or values.get("fim_rate")):
            values.pop("seed", None)  # the outputs have a use for it, and this source has none
        values = usual | values
        if values.get("dedup", "none") == "none":
            suffix = ""
        elif room:
            values["max_length"] = min(room, values.get("max_length", room))
        names = [name, *values.get(AGAINST_SOURCES, ())]
        values["output"], *against = (str(self._folder / SOURCES / (one + suffix)) for one in names)
        return replace(self._job(name, source, self._recipe.job, values), against=against)

    def _as_one_job(self, output: Section) -> Any:
        """Gives the options of a job that would write this output straight from the text.

        So an output has the defaults and the checks of that job. It is tried with every source,
        and last with one whose examples of fill-in-the-middle limit the choice of `fit`.
        """
        rows = {n: v for n, v in output.values.items() if n not in _OF_THE_MIXTURE}
        if self._recipe.job == "chat" and "seq_length" in rows:
            rows["max_length"] = rows.pop("seq_length")
        sources = self._recipe.sources.values()
        for source in sorted(sources, key=lambda one: one.values.get("fim_rate", 0)):
            own = {n: v for n, v in source.values.items() if n not in ("format", "max_length")}
            with self._file.blaming(output, source):
                options = self._invocation(self._recipe.job, own | rows).options
        return options

    def _chat_layout(self, output: Section) -> tuple[Any, Any]:
        from transforms import LayOutChat

        options = self._as_one_job(output)
        with self._file.blaming(output):
            padding = {"pad_id": options.pad_id, "pad_multiple": options.pad_multiple}
            layout = LayOutChat(
                options.trainer, fit=options.fit, max_length=options.max_length, **padding
            )
            if options.trainer and layout.format not in (options.format or [layout.format]):
                raise UsageError(f"the trainer reads {layout.format}, so `format` must include it")
        return options, layout

    def _output(self, name: str, output: Section, inputs: Sequence[Job]) -> Job:
        sources, values = self._recipe.sources, dict(output.values)
        if self._recipe.job == "chat":
            layout = self._chat_layout(output)[1]
            usual = [layout.format]
            if "seq_length" in values:
                values["fit"] = layout.work.fit  # or else `mix` would pack where `chat` does not
        else:
            options = self._as_one_job(output)
            usual = [options.needs.format if options.needs else "parquet"]
            if options.fits:
                values |= {"fit": options.fit, "seq_length": options.seq_length}
        for key, flag in zip(SHARE_KEYS, OF_EACH_SOURCE, strict=True):
            if any(key in source.values for source in sources.values()):
                values[flag] = [source.values.get(key) for source in sources.values()]
        values |= {"names": list(sources), "output": str(self._folder / name)}
        values["input"] = [job.folder for job in inputs]
        if keep := next(iter(sources.values())).values.get("keep"):
            values["keep"] = keep
        with self._file.blaming(output):
            if "schedule" in values:
                values["schedule"] = list(map(self._stage, values["schedule"]))
            blend_of(self._invocation("mix", values)).check(list(sources))
        return replace(self._job(name, output, "mix", values), formats=values.get("format", usual))

    def _stage(self, stage: dict[str, Any]) -> str:
        """Writes a stage as the flag `schedule` takes it."""
        sources, weights = self._recipe.sources, stage["weights"]
        weighted = [name for name, source in sources.items() if "weight" in source.values]
        if set(weights) != set(weighted):
            raise UsageError(
                "each stage of `schedule` names just the sources that have a weight, "
                f"with 0 for a pause: {', '.join(weighted) or 'there are none'}"
            )
        for name, weight in weights.items():
            check_source(f"{name} in `schedule`", weight, None, None, None, None)
        unit = "tokens" if "tokens" in stage else "rows"
        return f"{stage[unit]}{unit}=" + ":".join(str(weights.get(name, "-")) for name in sources)
