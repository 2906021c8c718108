"""Cuts a plan short for `limit`, by reading as far as it goes."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

import numpy as np

from trainshards.core.chunk import Chunk
from trainshards.inputs.plan import Cut, Plan, Portion
from trainshards.inputs.surveys import Findings

P = TypeVar("P", bound=Plan)


@dataclass(frozen=True)
class _FirstRecords:
    portion: Portion
    records: int

    @property
    def size(self) -> int:
        return self.portion.size

    def read(self) -> Iterator[Chunk]:
        room, portion = self.records, cast(Any, self.portion)
        if hasattr(portion, "limit"):  # later records then neither count nor stop the job
            portion = replace(portion, limit=room)
        for chunk in portion.read():
            if chunk.counts["records_read"] >= room:
                yield _first_records(chunk, room)
                return
            room -= chunk.counts["records_read"]
            yield chunk


class _Limited:
    """A cut that ends early. It reads the records once, however often it is called."""

    def __init__(self, cut: Cut, limit: int) -> None:
        self._cut, self._limit = cut, limit
        self._records_by_portion: list[int] = []

    def __call__(self, findings: Findings) -> Iterator[Portion]:
        room, counted = self._limit, self._records_by_portion
        for index, portion in enumerate(self._cut(findings)):
            first = _FirstRecords(portion, room)
            if index == len(counted):
                counted.append(sum(chunk.counts["records_read"] for chunk in first.read()))
            room -= counted[index]
            if not room:
                yield first
                return
            yield portion


def limited(plan: P, limit: int | None) -> P:
    """Keeps the first `limit` records, rejected ones included. None keeps them all."""
    if limit is None:
        return plan
    probe = plan.probe and functools.partial(_probe_of_whole, plan.probe)
    # Only the files that it comes to are surveyed.
    return replace(plan, cut=_Limited(plan.cut, limit), surveys=(), reads_records=True, probe=probe)


def _probe_of_whole(probe: Callable[[Portion], Portion | None], portion: Portion) -> Portion | None:
    return probe(portion.portion if isinstance(portion, _FirstRecords) else portion)


def _first_records(chunk: Chunk, count: int) -> Chunk:
    order = {origin.path: number for number, origin in enumerate(chunk.places.origins)}
    of_rows = list(
        zip(chunk.places.origin_ids.tolist(), chunk.places.positions.tolist(), strict=True)
    )
    of_rejects = [(order[reject.source], reject.position) for reject in chunk.rejects]
    places = sorted({*of_rows, *of_rejects}, key=lambda at: (at[0], isinstance(at[1], str), at[1]))
    kept = set(places[:count])
    rows = np.arange(sum(place in kept for place in of_rows))
    rejects = [reject for reject, at in zip(chunk.rejects, of_rejects, strict=True) if at in kept]
    shorter = replace(
        chunk.with_table(chunk.table.slice(0, len(rows)), rows), rejects=tuple(rejects)
    )
    return shorter.counting(records_read=count - chunk.counts["records_read"])
