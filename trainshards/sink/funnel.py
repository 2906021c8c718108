"""Counts what became of each source's records.

The funnel is the manifest's entry of that name, which docs/drops.md describes. It holds only sums,
so that of a run is made by adding up those of its chunks.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import Any

from trainshards.catalog.manifest import DROPPED, FLAGGED
from trainshards.core.chunk import Chunk, Reject
from trainshards.core.reached import READ
from trainshards.sink.cases import KEPT, NearCase, nearest_among
from trainshards.sink.sources import Sources

Funnel = dict[str, dict[str, Any]]


def account_for(chunk: Chunk, sources: Sources) -> tuple[Funnel, list[NearCase]]:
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

    cases, start = list[NearCase](), chunk.line_span.start if chunk.line_span else 0
    by_verdict = {DROPPED: chunk.dropped, FLAGGED: chunk.flagged, KEPT: chunk.borderline}
    for verdict, entries in by_verdict.items():
        for (source, step, rule), own in _by_rule(entries, source_of).items():
            if rule is None:  # no cleaning step dropped them
                funnel[source]["filtered"] += len(own)
                continue
            cases += (NearCase(source, verdict, start, entry) for entry in nearest_among(own))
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
