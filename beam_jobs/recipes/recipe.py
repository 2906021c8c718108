"""What a recipe says: its job, and the values of each of its sources and outputs."""

import argparse
import importlib
import re
from dataclasses import dataclass, field
from typing import Any

import yaml

from beam_jobs.__main__ import JOBS
from beam_jobs.invocation import parser_for
from beam_jobs.recipes.values import Actions, RecipeFile, Section
from trainshards.catalog.manifest import RECIPE_SOURCES
from trainshards.core.blend import NAME, OF_EACH_SOURCE
from trainshards.core.errors import UsageError

SOURCES = RECIPE_SOURCES  # the key is named like the folder that holds their outputs
SHARE_KEYS = ("weight", *OF_EACH_SOURCE[1:])
AGAINST_SOURCES = "dedup_against_sources"  # a source's key, which names earlier sources

_JOBS_WITH_SOURCES = ("lm_corpus", "chat")
_OF_THE_COMMAND = ("help", "runner", "direct_num_workers", "overwrite", "append")
# These flags of lm_corpus and chat lay out rows, which the outputs do.
_OF_ROWS = (
    *("trainer", "seq_length", "fit", "sliding_stride", "with_labels", "pad_id", "pad_multiple"),
    *("megatron_dtype", "num_shards", "shuffle"),
)
_OF_OUTPUTS_AT_THE_TOP = (*_OF_ROWS, "format", "shares_of", "rows", "tokens", "schedule")
_ADDING_UP = ("where", "decontaminate", "decontaminate_fields", "dedup_against")
_OF_BOTH = ("seed", "max_reject_fraction")


@dataclass
class Recipe:
    """A recipe whose keys and values have been checked one by one.

    Attributes:
        sources: Each source's values, with those from the top. Empty for a single job.
        outputs: Each output's values, with those from the top.
        parts: The values of a single job, once for each part that it appends.
        versions: The libraries that made the output which the recipe came from.
    """

    file: RecipeFile
    job: str
    output: str | None = None
    sources: dict[str, Section] = field(default_factory=dict)
    outputs: dict[str, Section] = field(default_factory=dict)
    parts: list[Section] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)


def read_recipe(path: str) -> Recipe:
    """Reads a recipe. Raises UsageError, with the line, for a wrong key or value."""
    file = RecipeFile(path)
    top = file.pairs(file.root)
    if "job" not in top:
        raise UsageError(f"{path} needs the key `job`, such as `job: lm_corpus` or `job: chat`")
    node, jobs = top.pop("job")[1], _JOBS_WITH_SOURCES if SOURCES in top else JOBS
    if (job := file.text(node)) not in jobs:
        raise file.error(node, f"`job` must be one of: {', '.join(jobs)}")
    recipe, flags = Recipe(file, job), _flags_of(job)
    if "output" in top:
        own = Section(file.root)
        file.put(own, *top.pop("output"), flags["output"])
        recipe.output = own.values["output"]
    if "made_with" in top:
        versions = file.pairs(top.pop("made_with")[1])
        recipe.versions = {name: file.text(version) for name, (_, version) in versions.items()}
    flags = {name: flag for name, flag in flags.items() if flag.dest != "output"}
    flags["digests"] = argparse.Action([], "digests")
    (_read_mixture if SOURCES in top else _read_single_job)(recipe, top, flags)
    return recipe


def _flags_of(job: str) -> dict[str, argparse.Action]:
    """Gives a job's flags by each of their names, without the dashes."""
    parser = parser_for(job, importlib.import_module(f"beam_jobs.{job}").Options)
    named = parser._option_string_actions.items()
    return {name[2:]: flag for name, flag in named if flag.dest not in _OF_THE_COMMAND}


def _read_single_job(recipe: Recipe, top: dict[str, Any], flags: Actions) -> None:
    file, place = recipe.file, f"for {recipe.job} without `sources`"
    parts = file.items(top.pop("parts")[1]) if "parts" in top else []
    shared = _section(file, file.root, top, flags, place)
    own = [_section(file, part, file.pairs(part), flags, place) for part in parts]
    recipe.parts = [part.over(shared) for part in own or [Section(file.root)]]


def _read_mixture(recipe: Recipe, top: dict[str, Any], flags: Actions) -> None:
    file = recipe.file
    of_sources = {name: flag for name, flag in flags.items() if flag.dest not in _OF_ROWS}
    of_sources |= {name: argparse.Action([], name, type=float) for name in SHARE_KEYS}
    of_outputs = {
        name: flag
        for name, flag in _flags_of("mix").items()
        if flag.dest in (*_OF_OUTPUTS_AT_THE_TOP, *_OF_BOTH)
    }
    sources = _named(file, top.pop(SOURCES)[1], NAME, "letters, digits and _")
    outputs = {}
    if "outputs" in top:
        outputs = _named(file, top.pop("outputs")[1], r"\w[\w.-]*", "letters, digits, _, - and .")
    for name, (key, _) in top.items():
        if name not in of_sources | of_outputs:
            raise _unknown(
                file, key, [*of_sources, *of_outputs, "outputs", "output"], "in a recipe"
            )

    for_outputs = {name: pair for name, pair in top.items() if name in of_outputs}
    for_sources = {n: pair for n, pair in top.items() if n not in for_outputs or n in _OF_BOTH}
    shared = _section(file, file.root, for_sources, of_sources, "")
    of_sources[AGAINST_SOURCES] = argparse.Action([], AGAINST_SOURCES, nargs="+")
    deduplicated_together: list[str] = []
    for name, (key, node) in sources.items():
        own = _section(file, key, file.pairs(node), of_sources, "in a source", of_outputs)
        source = recipe.sources[name] = own.over(shared)
        source.values |= _added_up(shared.values, own.values)
        if source.values.get("dedup", "none") == shared.values.get("dedup") != "none":
            if deduplicated_together and AGAINST_SOURCES not in own.values:
                source.values[AGAINST_SOURCES] = list(deduplicated_together)
            deduplicated_together.append(name)
        # A cap for all sources does not concern one that is read only once.
        is_once = not source.values.keys() & {"weight", "epochs"}
        if is_once and "max_epochs" not in own.values and source.values.get("max_epochs", 0) > 1:
            del source.values["max_epochs"]

    shared = _section(file, file.root, for_outputs, of_outputs, "")
    for name, (key, node) in outputs.items():
        if name.lower() == SOURCES:
            raise file.error(key, f"the folder {SOURCES} holds the sources. Choose another name")
        own = _section(file, key, file.pairs(node), of_outputs, "in an output", of_sources)
        recipe.outputs[name] = own.over(shared)
    if not outputs:
        recipe.outputs[shared.values.get("trainer") or "mix"] = Section(file.root).over(shared)


def _added_up(top: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """Joins the keys by which a source keeps more out. Overriding them would let records in."""
    both = {name: (top[name], own[name]) for name in _ADDING_UP if top.get(name) and own.get(name)}
    return {
        name: f"({first}) and ({second})" if name == "where" else [*dict.fromkeys(first + second)]
        for name, (first, second) in both.items()
    }


def _named(file: RecipeFile, node: yaml.Node, pattern: str, allowed: str) -> dict[str, Any]:
    """Gives the sources or the outputs, after checking that their names can be those of folders."""
    pairs, seen = file.pairs(node), set()
    if not pairs:
        raise file.error(node, "name at least one")
    for name, (key, _) in pairs.items():
        if not re.fullmatch(pattern, name):
            raise file.error(key, f"the name {name!r} may have only {allowed}")
        if name.lower() in seen:
            raise file.error(key, f"some file systems cannot tell {name} from an earlier name")
        seen.add(name.lower())
    return pairs


def _section(
    file: RecipeFile,
    node: yaml.Node,
    pairs: dict[str, Any],
    flags: Actions,
    place: str,
    elsewhere: Actions | None = None,
) -> Section:
    """Parses keys and their values. `elsewhere` has the keys of the recipe's other half."""
    section = Section(node)
    for name, (key, value) in pairs.items():
        if name not in flags and name in (elsewhere or ()):
            other = "an output" if "source" in place else "a source"
            raise file.error(key, f"`{name}` belongs to {other} or to the top, and not {place}")
        if name not in flags and key.end_mark.index >= value.start_mark.index:  # it has no colon
            raise file.error(
                key, f"`{name}` is no key. Put a space after a colon, and quote a text with a comma"
            )
        if name not in flags:
            raise _unknown(file, key, list(flags), place)
        is_set = not value.tag.endswith(":null")
        if name == "digests" and is_set:
            section.values[name] = _digests(file, value)
        elif name == "schedule" and "weights" not in flags and is_set:
            section.keys[name] = key
            section.values[name] = [_stage(file, one) for one in file.items(value)]
        else:
            file.put(section, key, value, flags[name])
    return section


def _unknown(file: RecipeFile, key: yaml.Node, known: list[str], place: str) -> UsageError:
    if key.value in _OF_THE_COMMAND:
        return file.error(key, f"`{key.value}` is no part of a recipe. Pass --{key.value} instead")
    return file.unknown(key, known, place)


def _stage(file: RecipeFile, node: yaml.Node) -> dict[str, Any]:
    """Parses an entry of the schedule."""
    pairs = file.pairs(node)
    if set(pairs) not in ({"tokens", "weights"}, {"rows", "weights"}):
        raise file.error(node, "a stage has the keys `weights` and either `tokens` or `rows`")
    weights = file.pairs(pairs.pop("weights")[1])
    stage = {unit: file.number(point, int) for unit, (_, point) in pairs.items()}
    return stage | {"weights": {name: file.number(one) for name, (_, one) in weights.items()}}


def _digests(file: RecipeFile, node: yaml.Node) -> dict[str, Any]:
    def texts(node: yaml.Node) -> dict[str, str]:
        return {name: file.text(value) for name, (_, value) in file.pairs(node).items()}

    digests: dict[str, Any] = {}
    for name, (key, value) in file.pairs(node).items():
        if name == "files":
            digests[name] = {path: texts(own) for path, (_, own) in file.pairs(value).items()}
        elif name == "tokenizer":
            digests[name] = file.text(value)
        else:
            raise file.unknown(key, ("files", "tokenizer"), "in `digests`")
    return digests
