"""Adds receipts up: first those of each group of chunks, and then the groups' tallies.

A tally keeps under a hundred bytes of each chunk, and a digest of each input file, so that one
worker can hold that of any job.
"""

import itertools
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np

from trainshards import storage
from trainshards.core.arrays import Array
from trainshards.core.chunk import CountKey, FilePiece, Numbering
from trainshards.core.keys import is_whole
from trainshards.core.notices import Notice
from trainshards.core.stats import TableStats, merge_stats
from trainshards.inputs.digests import joined_pieces
from trainshards.sink.layout.pieces import Piece, Pieces
from trainshards.sink.layout.rejects import GroupRejects, gather_rejects
from trainshards.sink.staging.chunks import Receipt, load_receipt
from trainshards.sink.staging.widths import Width, fullest
from trainshards.sink.target import Target

T = TypeVar("T")


class Arrived(NamedTuple):
    """Neighbouring portions of one source, each of which came whole and once."""

    portions: range
    ends_source: bool


@dataclass(frozen=True, eq=False)
class SplitTally:
    """The chunks that have rows for one split of the output, each with its size and its shard."""

    stats: TableStats
    numbered: tuple[Numbering, ...]
    chunks: Pieces
    sizes: Array
    shards: list[str | None]


@dataclass(frozen=True, eq=False)
class Tally:
    """The sum of the receipts of neighbouring chunks. `group` is the number of its first group."""

    group: int
    stats: TableStats
    counts: Counter[CountKey]
    notices: tuple[Notice, ...]
    widths: tuple[Width, ...]
    arrived: list[Arrived]
    rejects: list[GroupRejects]
    splits: dict[str, SplitTally]
    file_pieces: list[FilePiece]


def tally_group(target: Target, group: int, names: Iterable[str]) -> Tally:
    """Reads the receipts of these staged chunks, and gathers their rejects."""
    receipts = storage.for_each(target.output, lambda name: load_receipt(target, name), names)
    receipts.sort(key=lambda receipt: (receipt.key, receipt.name))
    wholes = list(_whole_chunks(receipts))
    return Tally(
        group,
        merge_stats(receipt.stats for receipt in receipts),
        _summed(receipt.counts for receipt in receipts),
        _distinct(receipt.notices for receipt in receipts),
        fullest(width for receipt in receipts for width in receipt.widths),
        _joined(_whole_portions(receipts)) if target.is_planned else [],
        [gather_rejects(target, group, receipts)],
        {
            split: _split_tally([(one, whole) for one, whole in wholes if one.split == split])
            for split in {receipt.split for receipt in receipts}
        },
        joined_pieces(piece for receipt in receipts for piece in receipt.file_pieces),
    )


def add_tallies(unordered: Iterable[Tally], records: int = 0) -> Tally:
    """Adds up the tallies of all groups. `records` were read by the output's earlier parts."""
    tallies = sorted(unordered, key=lambda tally: tally.group)
    splits: dict[str, list[SplitTally]] = {}
    for tally in tallies:
        for split, own in tally.splits.items():
            splits.setdefault(split, []).append(replace(own, chunks=own.chunks.after(records)))
        records += tally.counts["records_read"]
    return Tally(
        0,
        merge_stats(tally.stats for tally in tallies),
        _summed(tally.counts for tally in tallies),
        _distinct(tally.notices for tally in tallies),
        fullest(width for tally in tallies for width in tally.widths),
        _joined(one for tally in tallies for one in tally.arrived),
        [one for tally in tallies for one in tally.rejects],
        {split: _split_total(splits[split]) for split in sorted(splits)},
        [piece for tally in tallies for piece in tally.file_pieces],
    )


def _whole_chunks(receipts: Sequence[Receipt]) -> Iterator[tuple[Receipt, Piece]]:
    records = 0
    for _, of_chunk in itertools.groupby(receipts, lambda receipt: receipt.key.path[:2]):
        own = list(of_chunk)
        yield from ((one, Piece(one.name, 0, one.stats.rows, records)) for one in own)
        records += sum(one.counts["records_read"] for one in own)


def _split_tally(chunks: list[tuple[Receipt, Piece]]) -> SplitTally:
    receipts = [receipt for receipt, _ in chunks if receipt.stats.rows]
    return SplitTally(
        merge_stats(receipt.stats for receipt in receipts),
        _distinct(receipt.numbered for receipt in receipts),
        Pieces.of([whole for receipt, whole in chunks if receipt.stats.rows]),
        np.array([receipt.stats.size for receipt in receipts], np.int64),
        [receipt.shard and sys.intern(receipt.shard) for receipt in receipts],
    )


def _split_total(tallies: list[SplitTally]) -> SplitTally:
    return SplitTally(
        merge_stats(tally.stats for tally in tallies),
        _distinct(tally.numbered for tally in tallies),
        Pieces(np.concatenate([tally.chunks.fields for tally in tallies])),
        np.concatenate([tally.sizes for tally in tallies]),
        [shard for tally in tallies for shard in tally.shards],
    )


def _whole_portions(receipts: Sequence[Receipt]) -> Iterator[Arrived]:
    for portion, of_portion in itertools.groupby(receipts, lambda receipt: receipt.key.path[0]):
        own = list(of_portion)
        if is_whole([receipt.key for receipt in own], 1):
            yield Arrived(range(portion, portion + 1), own[0].ends_source)


def _joined(runs: Iterable[Arrived]) -> list[Arrived]:
    joined: list[Arrived] = []
    for run in runs:
        if joined and not joined[-1].ends_source and joined[-1].portions.stop == run.portions.start:
            joined[-1] = run._replace(portions=range(joined[-1].portions.start, run.portions.stop))
        else:
            joined.append(run)
    return joined


def _summed(counts: Iterable[dict[CountKey, int]]) -> Counter[CountKey]:
    total: Counter[CountKey] = Counter()
    for one in counts:
        total.update(one)  # unlike +, this keeps a count of 0
    return total


def _distinct(tuples: Iterable[tuple[T, ...]]) -> tuple[T, ...]:
    return tuple(dict.fromkeys(itertools.chain.from_iterable(tuples)))
