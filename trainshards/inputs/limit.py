"""Cuts a plan short for `limit`, by reading as far as it goes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from trainshards.core.chunk import Chunk
from trainshards.inputs.plan import Split


@dataclass(frozen=True)
class _FirstRecords:
    split: Split
    records: int

    @property
    def size(self) -> int:
        return self.split.size

    def read(self) -> Iterator[Chunk]:
        room = self.records
        for chunk in self.split.read():
            if chunk.counts["records_read"] >= room:
                yield _first_records(chunk, room)
                return
            room -= chunk.counts["records_read"]
            yield chunk


def limited(splits: Sequence[Split], limit: int | None) -> Sequence[Split]:
    """Keeps the first `limit` records, rejected ones included. None keeps them all."""
    if limit is None:
        return splits
    for index, split in enumerate(splits):
        last = _FirstRecords(split, limit)
        limit -= sum(chunk.counts["records_read"] for chunk in last.read())
        if not limit:
            return [*splits[:index], last]
    return splits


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
