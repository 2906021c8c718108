"""Between the passes: adds the receipts up, and decides which rows go to which shard."""

import itertools
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import NamedTuple

from trainshards.errors import JobError
from trainshards.formats.base import Format
from trainshards.manifest import CREATOR, FORMAT_VERSION, REJECTS, Manifest, describe_file
from trainshards.profile import Profile, merge_profiles
from trainshards.sink.rejects import check_rejects, write_rejects
from trainshards.sink.staging import Receipt
from trainshards.sink.target import Target

_SHARD_BYTES = 2**28
_MAX_DOUBLED_SHARDS = 64
_LARGE_SHARD_BYTES = 2**30
_MAX_NOTICES = 50


class Piece(NamedTuple):
    """Rows `start` to `stop` of a staged chunk."""

    chunk: str
    start: int
    stop: int


@dataclass(frozen=True)
class ShardOrder:
    format: Format
    split: str
    index: int
    count: int
    profile: Profile  # of the whole split
    pieces: list[Piece]

    @property
    def rows(self) -> int:
        return sum(piece.stop - piece.start for piece in self.pieces)


@dataclass(frozen=True)
class Layout:
    """`draft` is the manifest, but for its shards."""

    draft: Manifest
    orders: list[ShardOrder]


def lay_out(target: Target, unordered: Iterable[Receipt]) -> Layout:
    receipts = sorted(unordered, key=lambda receipt: (receipt.key, receipt.name))
    _check_complete(target, receipts)
    profile = merge_profiles(receipt.profile for receipt in receipts)
    counts = Counter(records_read=0, records_rejected=0, rows_written=profile.rows)
    for receipt in receipts:
        counts.update(receipt.counts)
    rejects_path = target.waiting / REJECTS
    reasons = write_rejects(target, receipts, rejects_path)
    check_rejects(counts, reasons, target.max_reject_fraction, rejects_path)

    notices = list(dict.fromkeys(notice for receipt in receipts for notice in receipt.notices))
    if len(notices) > _MAX_NOTICES:
        notices[_MAX_NOTICES:] = [f"... and {len(notices) - _MAX_NOTICES:,} more notices."]
    if target.num_shards and target.num_shards > profile.rows:
        notices.append(
            f"Wrote {profile.rows:,} shards, not {target.num_shards:,}, so that none is empty."
        )
    orders = []
    for format in target.formats:
        format.check(profile)
        usual = 1 if format.prefers_one_shard else even_shard_count(profile.size)
        count = min(target.num_shards or usual, profile.rows)
        orders += [
            ShardOrder(format, "train", index, count, profile, pieces)
            for index, pieces in enumerate(_deal(receipts, count))
        ]
    target.progress.report("laid_out", rows=sum(order.rows for order in orders))
    draft = {
        "creator": CREATOR,
        "format_version": FORMAT_VERSION,
        **target.identity,
        "schema": [asdict(column) for column in profile.columns],
        "counts": dict(counts),
        "reject_reasons": reasons,
        "notices": notices,
        "splits": {"train": {"rows": profile.rows}},
        "formats": [format.name for format in target.formats],
        "files": [describe_file(rejects_path, REJECTS)],
    }
    return Layout(draft, orders)


def even_shard_count(size: int) -> int:
    """A power of two divides evenly among the usual numbers of trainer ranks."""
    doubled = 1 << (max(1, -(-size // _SHARD_BYTES)) - 1).bit_length()
    if doubled <= _MAX_DOUBLED_SHARDS:
        return doubled
    return max(_MAX_DOUBLED_SHARDS, -(-size // _LARGE_SHARD_BYTES))


def _deal(receipts: list[Receipt], count: int) -> Iterator[list[Piece]]:
    """Cuts the rows, in order, into `count` runs that differ by one row at most."""
    filled = [receipt for receipt in receipts if receipt.profile.rows]
    starts = [0, *itertools.accumulate(receipt.profile.rows for receipt in filled)]
    for index in range(count):
        start, stop = starts[-1] * index // count, starts[-1] * (index + 1) // count
        yield [
            Piece(filled[i].name, max(start - starts[i], 0), min(stop, starts[i + 1]) - starts[i])
            for i in range(bisect_right(starts, start) - 1, bisect_right(starts, stop - 1))
        ]


def _check_complete(target: Target, receipts: list[Receipt]) -> None:
    """A runner that loses or repeats an element must not go unnoticed."""
    if target.planned_splits is None:
        return
    last_parts = dict(receipt.key for receipt in receipts if receipt.is_last)
    expected = [
        (split, part)
        for split in range(target.planned_splits)
        for part in range(last_parts.get(split, 0) + 1)
    ]
    if [receipt.key for receipt in receipts] != expected or len(last_parts) < target.planned_splits:
        raise JobError(
            "The runner lost or repeated part of the input, so nothing was published.\n"
            "Run the command again."
        )
