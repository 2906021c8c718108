"""Counts what became of each source's records, and fails a run that cleaned most of one away.

The funnel is the manifest's entry of that name, which docs/drops.md describes. It holds only sums,
so that of a run is made by adding up those of its chunks.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

from trainshards.catalog.manifest import Entry
from trainshards.core.chunk import READ, Chunk, Reject
from trainshards.core.display import one_line
from trainshards.core.errors import JobError
from trainshards.core.findings import explanation, place_in_words
from trainshards.sink.cases import DROPPED, FLAGGED, KEPT, Case, nearest_among
from trainshards.sink.sources import DOCUMENTS, Sources
from trainshards.storage.locations import Location

Funnel = dict[str, dict[str, Any]]

_RULES_SHOWN = _LOSSES_SHOWN = 3


def account_for(chunk: Chunk, sources: Sources) -> tuple[Funnel, list[Case]]:
    """Gives a chunk's funnel, and its cases that came nearest to each threshold."""
    listed = (*chunk.rejects, *chunk.dropped, *chunk.flagged, *chunk.borderline)
    files = set(map(attrgetter("source"), listed)).union(*chunk.reached.values())
    source_of = sources.of_files(files)
    funnel: Funnel = defaultdict(
        lambda: {"read": 0, "rejected": 0, "filtered": 0, "kept": 0, "steps": defaultdict(_step)}
    )
    for step, by_file in chunk.reached.items():
        for file, count in by_file.items():
            if step == READ:
                funnel[source_of[file]]["read"] += count
            else:
                funnel[source_of[file]]["steps"][step]["reached"] += count
    for file, count in Counter(reject.source for reject in chunk.rejects).items():
        funnel[source_of[file]]["rejected"] += count

    cases, start = [], chunk.line_span.start if chunk.line_span else 0
    by_verdict = {DROPPED: chunk.dropped, FLAGGED: chunk.flagged, KEPT: chunk.borderline}
    for verdict, entries in by_verdict.items():
        for (source, step, rule), own in _by_rule(entries, source_of).items():
            if rule is None:  # no cleaning step dropped them
                funnel[source]["filtered"] += len(own)
                continue
            cases += (Case(source, verdict, start, entry) for entry in nearest_among(own))
            if verdict == DROPPED:
                funnel[source]["steps"][step][DROPPED] += len(own)
                funnel[source]["steps"][step]["rules"][rule] = len(own)
    # A record may be flagged for several findings.
    for file, _, step in dict.fromkeys(
        map(attrgetter("source", "position", "step"), chunk.flagged)
    ):
        funnel[source_of[file]]["steps"][step][FLAGGED] += 1
    for counts in funnel.values():
        counts["steps"] = dict(counts["steps"])
        dropped = sum(step[DROPPED] for step in counts["steps"].values())
        counts["kept"] = counts["read"] - counts["rejected"] - counts["filtered"] - dropped
    return dict(funnel), cases


def _step() -> dict[str, Any]:
    return {"reached": 0, DROPPED: 0, FLAGGED: 0, "rules": {}}


def _by_rule(entries: Iterable[Reject], source_of: Mapping[str, str]) -> dict[Any, list[Reject]]:
    groups = defaultdict(list)
    for entry in entries:
        finding = entry.finding
        groups[source_of[entry.source], entry.step, finding and finding.rule].append(entry)
    return groups


def summed(*parts: Mapping[str, Any]) -> dict[str, Any]:
    """Adds up nested dicts of numbers, key by key."""
    values = defaultdict(list)
    for part in parts:
        for name, value in part.items():
            values[name].append(value)
    return {
        name: summed(*own) if isinstance(own[0], dict) else sum(own) for name, own in values.items()
    }


def step_in_words(counts: Mapping[str, Any], most_rules: int | None = _RULES_SHOWN) -> str:
    """Says what a cleaning step did to one source, with the rules that dropped most."""
    dropped, reached = counts[DROPPED], counts["reached"]
    text = f"dropped {dropped:,} of {reached:,} ({dropped / max(1, reached):.1%})"
    rules = [f"{rule} {n:,}" for rule, n in Counter(counts["rules"]).most_common(most_rules)]
    if more := len(counts["rules"]) - len(rules):
        rules.append(f"and {more:,} more")
    if counts[FLAGGED]:
        text += f", and flagged {counts[FLAGGED]:,}"
    return f"{text}: {', '.join(rules)}" if rules else text


def check_drops(
    funnel: Funnel, allowed: float, path: Location, examples: Sequence[tuple[str, Entry]] = ()
) -> None:
    """Raises JobError if a step dropped more than the share `allowed` of what it got of a source.

    `path` is the list of the drops, and `examples` has some of its lines, each with its source.
    """
    losses = [
        (source, step)
        for source, step, counts in _steps_in(funnel)
        # A lone document is no source of its own.
        if counts["reached"] > (source == DOCUMENTS)
        and counts[DROPPED] / counts["reached"] > allowed
    ]
    if losses:
        headline = f"Cleaning dropped more of a source than `max_drop_fraction` {allowed:g} allows:"
        remedy = "If that is meant, raise `max_drop_fraction`; 1 allows any loss."
        raise JobError("\n".join([headline, *_details(funnel, losses, path, examples), remedy]))


def refuse_empty(
    funnel: Funnel, path: Location, examples: Sequence[tuple[str, Entry]], *, in_recipe: bool
) -> None:
    """For a run that has no row left, raises JobError if cleaning had a part in that."""
    if losses := [(source, step) for source, step, counts in _steps_in(funnel) if counts[DROPPED]]:
        headline = "No record is left after cleaning, so nothing was written:"
        instead = "take this source out of the recipe" if in_recipe else "give other input"
        remedy = f"No `max_drop_fraction` allows an empty output. Loosen the rules, or {instead}."
        raise JobError("\n".join([headline, *_details(funnel, losses, path, examples), remedy]))


def _steps_in(funnel: Funnel) -> Iterator[tuple[str, str, dict[str, Any]]]:
    return ((source, *step) for source, own in funnel.items() for step in own["steps"].items())


def _details(
    funnel: Funnel,
    losses: list[tuple[str, str]],
    path: Location,
    examples: Sequence[tuple[str, Entry]],
) -> Iterator[str]:
    for source, step in losses[:_LOSSES_SHOWN]:
        counts = funnel[source]["steps"][step]
        yield one_line(f"  {source}: {step} {step_in_words(counts)}")
        wanted = source, step, max(counts["rules"], key=counts["rules"].get), DROPPED
        found = (e for of, e in examples if (of, e["step"], e["rule"], e["verdict"]) == wanted)
        if entry := next(found, None):
            yield one_line(f"    for example {place_in_words(entry)}: {explanation(entry)}")
    if more := len(losses[_LOSSES_SHOWN:]):
        yield f"  and {more:,} more"
    yield f"All the drops are in {path}."
