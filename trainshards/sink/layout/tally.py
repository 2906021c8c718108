"""Adds up the receipts: first those of each group of chunks, and then the groups' tallies.

A tally keeps under a hundred bytes for each chunk, and a digest of each input file, so that one
worker can hold the tally of any job.
"""

import itertools
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from trainshards import storage
from trainshards.catalog.digests import joined_pieces
from trainshards.core.arrays import Array
from trainshards.core.chunk import CountKey, LineSpan, Numbering, OwnedCount, is_whole
from trainshards.core.garbage import without_collections
from trainshards.core.rows import DICTS_IN, DICTS_OUT, READ_BEFORE_DICTS
from trainshards.core.stats import merge_stats
from trainshards.core.stretches import Stretch
from trainshards.sink.cases import nearest_cases
from trainshards.sink.funnel import summed
from trainshards.sink.layout.lists import Gathered, gather_drops
from trainshards.sink.layout.pieces import Piece, Pieces
from trainshards.sink.lines import spans_of_portions
from trainshards.sink.rejects import gather_rejects
from trainshards.sink.staging.checks import fullest
from trainshards.sink.staging.chunks import Receipt, Totals, load_receipt
from trainshards.sink.target import Target
from trainshards.storage.locations import Location

_BETWEEN_ADAPTERS = "between ChunksToDicts and DictsToChunks"

CountsByOwner = dict[str, dict[str, int]]


class StretchChunks(NamedTuple):
    """Says that so many neighbouring chunks are of this stretch, and of this early shard."""

    stretch: Stretch | None
    early: str | None
    chunks: int


@dataclass(frozen=True, eq=False)
class SplitChunks:
    """The staged chunks that have rows for one split, in the input's order.

    Attributes:
        sizes: The bytes of each chunk's rows.
        shards: For each chunk, the name of the shard that it is bound for, if it has one.
        numbered: The columns that the sink numbers through.
        origin_bytes: The size of the origins that are staged beside the rows.
        stretches: The stretches of the input that the chunks are from, in order.
    """

    chunks: Pieces
    sizes: Array
    shards: list[str | None]
    numbered: tuple[Numbering, ...]
    origin_bytes: int
    stretches: list[StretchChunks]

    @property
    def rows(self) -> int:
        """The number of rows in the split."""
        return int(self.chunks.rows.sum())


@dataclass(frozen=True, eq=False)
class Tally:
    """The sum of the receipts of neighbouring chunks.

    Attributes:
        group: The number of its first group.
        whole_portions: The number of portions of which no chunk is missing or repeated.
        last_portions: The portions that end a source, in order.
        rejects: The files with the rejected records of its groups.
        drops: Those with the dropped and the flagged ones.
        line_spans: The number of lines in each portion that is a range of a file, in order.
        has_origins: Whether the origin of any row is known.
    """

    group: int
    totals: Totals
    whole_portions: int
    last_portions: list[int]
    rejects: list[Location]
    drops: list[Gathered]
    splits: dict[str, SplitChunks]
    line_spans: list[LineSpan]
    has_origins: bool

    @property
    def early_shards(self) -> set[str]:
        """The names of the early shards that hold its rows."""
        stretches = self.splits["train"].stretches if "train" in self.splits else []
        return {one.early for one in stretches if one.early}


@without_collections()
def tally_group(target: Target, group: int, names: Iterable[str]) -> Tally:
    """Adds up the receipts of these staged chunks, and gathers their rejects into one file."""
    receipts = storage.for_each(target.output, lambda name: load_receipt(target, name), names)
    # The runner gives the names in any order. The keys restore that of the input.
    receipts.sort(key=lambda receipt: (receipt.key, receipt.name))
    portions = itertools.groupby((one.key for one in receipts), lambda key: key.path[0])
    whole = sum(is_whole(list(keys), 1) for _, keys in portions) if target.is_planned else 0
    last = sorted({one.key.path[0] for one in receipts if one.ends_source})
    rejects = gather_rejects(target, group, receipts)
    drops = list(gather_drops(target, group, receipts))
    splits = {split: _chunks_of(split, receipts) for split in {one.split for one in receipts}}
    spans = spans_of_portions([(r.key.path[0], r.line_span) for r in receipts if r.line_span])
    has_origins = any(one.has_origins for one in receipts if one.stats.rows)
    return Tally(group, _added(receipts), whole, last, [rejects], drops, splits, spans, has_origins)


def add_tallies(unordered: Iterable[Tally], records: int = 0) -> Tally:
    """Adds up the tallies of all groups. The output's earlier parts have read `records`."""
    tallies = sorted(unordered, key=lambda tally: tally.group)
    splits: dict[str, list[SplitChunks]] = {}
    for tally in tallies:
        # A group has counted its records from 0, since it could not know how many came before.
        for split, own in tally.splits.items():
            splits.setdefault(split, []).append(replace(own, chunks=own.chunks.after(records)))
        records += tally.totals.counts.get("records_read", 0)
    return Tally(
        0,
        _added([tally.totals for tally in tallies]),
        sum(tally.whole_portions for tally in tallies),
        [one for tally in tallies for one in tally.last_portions],
        [one for tally in tallies for one in tally.rejects],
        [one for tally in tallies for one in tally.drops],
        {split: _concatenated(splits[split]) for split in sorted(splits)},
        [one for tally in tallies for one in tally.line_spans],
        any(tally.has_origins for tally in tallies),
    )


def _added(parts: Sequence[Totals]) -> Totals:
    counts: Counter[CountKey] = Counter()
    for part in parts:
        counts.update(part.counts)  # unlike +, this keeps a count of 0
    return Totals(
        merge_stats(part.stats for part in parts),
        counts,
        tuple(dict.fromkeys(notice for part in parts for notice in part.notices)),
        fullest(width for part in parts for width in part.widths),
        joined_pieces(piece for part in parts for piece in part.file_pieces),
        summed(*(part.funnel for part in parts)),
        nearest_cases(case for part in parts for case in part.cases),
    )


def _chunks_of(split: str, receipts: Sequence[Receipt]) -> SplitChunks:
    """Lists a split's chunks, given the receipts of all splits in order."""
    own, pieces, records = [], [], 0
    # Steps may have cut a chunk into several, which all number their records from its start.
    for _, of_chunk in itertools.groupby(receipts, lambda receipt: receipt.key.path[:2]):
        first_record = records
        for receipt in of_chunk:
            records += receipt.counts["records_read"]
            if receipt.split == split and receipt.stats.rows:
                own.append(receipt)
                pieces.append(Piece(receipt.name, 0, receipt.stats.rows, first_record))
    stretches = Counter((receipt.stretch, receipt.early) for receipt in own)
    return SplitChunks(
        Pieces.of(pieces),
        np.array([receipt.stats.size for receipt in own], np.int64),
        [receipt.shard and sys.intern(receipt.shard) for receipt in own],
        tuple(dict.fromkeys(one for receipt in own for one in receipt.numbered)),
        sum(receipt.origin_bytes for receipt in own),
        [StretchChunks(*which, chunks) for which, chunks in stretches.items()],
    )


def _concatenated(parts: list[SplitChunks]) -> SplitChunks:
    return SplitChunks(
        Pieces(np.concatenate([part.chunks.fields for part in parts])),
        np.concatenate([part.sizes for part in parts]),
        [shard for part in parts for shard in part.shards],
        tuple(dict.fromkeys(one for part in parts for one in part.numbered)),
        sum(part.origin_bytes for part in parts),
        [one for part in parts for one in part.stretches],
    )


def sort_counts(
    added: Mapping[CountKey, int], rows: int
) -> tuple[dict[str, int], CountsByOwner, CountsByOwner]:
    """Sorts the counts into those of the whole, of each user's step, and of a mixture's sources."""
    totals = Counter(records_read=0, records_rejected=0, records_filtered=0, rows_written=rows)
    owned: dict[str, CountsByOwner] = {"step": {}, "source": {}}
    for key, count in added.items():
        if isinstance(key, OwnedCount):
            owned[key.kind].setdefault(key.owner, {})[key.name] = count
        else:
            totals[key] += count
    # A row that left as a dict and came back is not a new record. One that stayed away is filtered.
    left, came = totals.pop(DICTS_OUT, 0), totals.pop(DICTS_IN, 0)
    totals["records_read"] += totals.pop(READ_BEFORE_DICTS, 0) - came
    if left > came:
        totals["records_filtered"] += left - came
        owned["step"][_BETWEEN_ADAPTERS] = {"records_filtered": left - came}
    return dict(totals), owned["step"], owned["source"]
