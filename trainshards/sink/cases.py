"""Picks the few records that came nearest to each rule's threshold, for borderline.jsonl.

The picks of the chunks are reduced in the input's order, and the earlier of two equals wins. So
they are the same on any runner.
"""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from trainshards.catalog.manifest import Entry
from trainshards.core.chunk import Reject
from trainshards.core.findings import MOST_CASES, Finding, nearest
from trainshards.sink.drops import line_of

T = TypeVar("T")

KEPT = "kept"
"""The verdict beside DROPPED and FLAGGED. A later step may still drop such a record."""


class NearCase(NamedTuple):
    """A record of the funnel's `source`. Its line counts from the byte `start` of its file."""

    source: str
    verdict: str
    start: int
    entry: Reject

    def to_json(self) -> Any:
        """Gives it as plain lists, with the values that its line will have."""
        return json.loads(line_of([*self[:-1], [*self.entry[:-1], list(self.entry.finding or ())]]))

    @classmethod
    def from_json(cls, fields: list[Any]) -> "NearCase":
        """Undoes `to_json`."""
        source, verdict, start, entry = fields
        return cls(source, verdict, start, Reject(*entry)._replace(finding=Finding(*entry[-1])))


def nearest_among(entries: Sequence[Reject]) -> list[Reject]:
    """Picks from the entries of one rule. If it has no threshold, those are the first."""
    first = entries[0].finding
    if first is None or first.threshold is None:
        return list(entries[:MOST_CASES])
    return _picked(entries, _distance_of)


def nearest_cases(cases: Iterable[NearCase]) -> list[NearCase]:
    """Keeps the nearest cases of each source, step, rule and verdict."""

    def kind(case: NearCase) -> tuple[Any, ...]:
        finding = case.entry.finding
        return case.source, case.entry.step, finding and finding.rule, case.verdict

    return _nearest(cases, kind, lambda case: _distance_of(case.entry))


def nearest_lines(lines: Iterable[Entry]) -> list[Entry]:
    """Keeps the nearest lines of borderline.jsonl for each step, rule and verdict."""
    return _nearest(
        lines,
        lambda line: (line["step"], line["rule"], line["verdict"]),
        lambda line: _distance(line.get("value"), line.get("threshold")),
    )


def _nearest(
    items: Iterable[T], kind: Callable[[T], Any], distance: Callable[[T], float]
) -> list[T]:
    groups = defaultdict(list)
    for item in items:
        groups[kind(item)].append(item)
    return [one for own in groups.values() for one in _picked(own, distance)]


def _picked(items: Sequence[T], distance: Callable[[T], float]) -> list[T]:
    return [items[place] for place in nearest(list(map(distance, items)))]


def _distance_of(entry: Any) -> float:
    return _distance(entry.finding.value, entry.finding.threshold)


def _distance(value: Any, threshold: Any) -> float:
    """How far a value is from a threshold. One that is missing, NaN or no number is farthest."""
    try:
        return float(min(math.inf, abs(value - threshold)))
    except (TypeError, OverflowError):
        return math.inf
