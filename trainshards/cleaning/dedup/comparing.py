"""Finds the duplicates among the keys, in stages. No task holds more than a share of the keys.

Records that share a band, or a digest, form a bucket. Comparing all of a bucket's records with
each other would take quadratic time, so they are compared with only a few heads, in rounds. The
first round takes the bucket's first record, which settles nearly all. Each later round takes the
first records that are still kept and have not been heads yet.

After each round, one task goes through all the pairs that were found alike so far, in the input's
order, and drops a record if its twin is kept. So no record is ever dropped through a chain.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from trainshards.cleaning.dedup.exchange import Exchange
from trainshards.cleaning.dedup.keys import COPY_OF, ENDING_SIZE, ENDINGS, digests_in, sketches_in
from trainshards.cleaning.dedup.plan import BANDS, ROW_BITS, Comparison
from trainshards.core.arrays import Array, Ragged, ranks_within
from trainshards.kernels import sketches

_HEADS = (1, 4, 4)  # how many a bucket gets in each round
# One changed word changes five shingles, which is much of an answer. Unlike ones share hardly any.
_LIKE_ENDINGS = 0.5
_NEAR_MISSES = 64  # the pairs under the threshold that a task keeps, for the report
_ROW = np.uint64(2**ROW_BITS - 1)
_HALF, _LOWER_HALF = 32, 2**32 - 1  # a pair of numbers travels as one, which sorts quickly


def rounds_for(threshold: float | None) -> range:
    """The rounds that a comparison takes. Equal digests need only one."""
    return range(len(_HEADS) if threshold else 1)


def hash_bands(plan: Comparison, segment: int) -> None:
    """Sends the hashes of a segment's bands and digests to their partitions."""
    entries = []
    for first, file in plan.files_of(segment):
        keys = plan.load(file)
        rows = np.arange(file.rows, dtype=np.uint64) + np.uint64(first - plan.starts[segment])
        is_own = keys[COPY_OF].to_numpy() == 0 if segment >= plan.stored else slice(None)
        entries.append((digests_in(keys)[:, 0] & ~_ROW | rows)[is_own])
        if plan.threshold:
            entries.append(_bands(sketches_in(keys), BANDS, plan.shingles_per_band, rows))
            # Conversations on one long prompt share all those bands, and differ only here.
            entries += (_bands(sketches_in(keys, name), 2, 3, rows) for name in ENDINGS)
    hashes = np.concatenate(entries)
    hashes.sort()
    firsts = [2**64 * number // plan.partitions >> ROW_BITS for number in range(plan.partitions)]
    bounds = np.searchsorted(hashes, np.array(firsts, np.uint64) << np.uint64(ROW_BITS))
    Exchange(plan.target, "bands").send(segment, pa.table({"hash": hashes}), [*bounds, len(hashes)])


def _bands(own: Ragged, count: int, shingles: int, rows: Array) -> Array:
    """Gives the hashes of some sketches' bands, each with the number of its row."""
    has_words = own.lengths > 0
    filled = Ragged(own.values, np.append(own.offsets[:-1][has_words], len(own.values)))
    bands = sketches.band_hashes(filled, count, shingles)
    bands &= ~_ROW
    bands |= rows[has_words, np.newaxis]
    return bands.ravel()


class _Buckets(NamedTuple):
    """The records of some buckets, bucket by bucket, and in the input's order within each."""

    records: Array
    is_first: Array
    was_head: Array

    def only(self, is_wanted: Array) -> "_Buckets":
        """Keeps the flagged buckets."""
        rows = is_wanted[np.cumsum(self.is_first) - 1]
        return _Buckets(*(column[rows] for column in self))

    @property
    def bounds(self) -> Array:
        """Where each bucket starts, and where the last one ends."""
        return np.append(np.flatnonzero(self.is_first), len(self.records))


def pair_up(plan: Comparison, partition: int, round: int) -> None:
    """Chooses the heads of a partition's buckets, and pairs each with the later records there."""
    buckets = _buckets_left(plan, partition, round) if round else _first_buckets(plan, partition)
    records, bounds = buckets.records, buckets.bounds
    owners = np.cumsum(buckets.is_first) - 1
    may_lead = ~buckets.was_head
    if round and len(records):
        may_lead &= ~is_dropped(plan, round - 1, records)
    before: Array = np.cumsum(may_lead) - may_lead
    heads = np.flatnonzero(may_lead & (before - before[bounds[owners]] < _HEADS[round]))

    # The records of finished outputs are never dropped, so they only serve as heads.
    stored = np.bincount(owners[records < plan.starts[plan.stored]], minlength=len(bounds) - 1)
    firsts = np.maximum(heads + 1, (bounds[:-1] + stored)[owners[heads]])
    which, ranks = ranks_within(bounds[owners[heads] + 1] - firsts)
    pairs = _distinct(records[firsts[which] + ranks] << _HALF | records[heads][which])
    later, earlier = pairs >> _HALF, pairs & _LOWER_HALF
    wanted = _distinct(earlier << _HALF | np.searchsorted(plan.starts, later, "right") - 1)
    for name, numbers in (("pairs", pairs), ("wanted", wanted)):
        cuts = np.searchsorted(numbers, plan.starts << _HALF)
        _of_round(plan, name, round).send(partition, pa.table({"pair": numbers}), cuts)

    buckets.was_head[heads] = True
    buckets.was_head[bounds[1:] - 1] = True  # the last record has none after it
    left = buckets.only(np.bincount(owners[~buckets.was_head], minlength=len(bounds) - 1) > 0)
    table = pa.table(left._asdict() if round + 1 in rounds_for(plan.threshold) else {})
    _of_round(plan, "buckets", round).send(partition, table, [0, table.num_rows])


def _first_buckets(plan: Comparison, partition: int) -> _Buckets:
    """Groups a partition's hashes, and keeps the buckets that have a record to judge."""
    hashes, numbers = [np.empty(0, np.uint64)], [np.empty(0, np.int64)]
    for segment, table in Exchange(plan.target, "bands").receive(partition, _segments(plan)):
        entries = table["hash"].to_numpy()
        hashes.append(entries & ~_ROW)
        numbers.append((entries & _ROW).view(np.int64) + plan.starts[segment])
    keys = np.concatenate(hashes)
    order = np.argsort(keys, kind="stable")
    keys = keys[order]
    is_repeat = np.append(False, keys[1:] == keys[:-1])[: len(keys)]
    is_shared = is_repeat | np.roll(is_repeat, -1)
    records = np.concatenate(numbers)[order[is_shared]]
    buckets = _Buckets(records, ~is_repeat[is_shared], np.zeros(len(records), bool))
    return buckets.only(records[buckets.bounds[1:] - 1] >= plan.starts[plan.stored])


def _buckets_left(plan: Comparison, partition: int, round: int) -> _Buckets:
    for _, table in _of_round(plan, "buckets", round - 1).receive(0, _only(partition)):
        return _Buckets(*(column.to_numpy().copy() for column in table.columns))
    return _Buckets(np.empty(0, np.int64), np.empty(0, bool), np.empty(0, bool))


def send_heads(plan: Comparison, segment: int, round: int) -> None:
    """Sends the keys of a segment's heads to the segments that are to be compared with them."""
    wanted = _gathered(_of_round(plan, "wanted", round).receive(segment, range(plan.partitions)))
    receivers, heads = wanted & _LOWER_HALF, wanted >> _HALF
    order, table = np.argsort(receivers, kind="stable"), pa.table({})
    if len(wanted):
        distinct, rows = np.unique(heads, return_inverse=True)
        table = plan.take(segment, distinct).append_column("record", [distinct]).take(rows[order])
    bounds = np.searchsorted(receivers[order], np.arange(len(plan.starts)))
    _of_round(plan, "heads", round).send(segment, table, bounds)


def check_pairs(plan: Comparison, segment: int, round: int) -> None:
    """Compares a segment's records with their heads, and keeps the pairs that are alike."""
    pairs = _gathered(_of_round(plan, "pairs", round).receive(segment, range(plan.partitions)))
    later, earlier = pairs >> _HALF, pairs & _LOWER_HALF
    values, is_exact = np.zeros(len(pairs)), np.zeros(len(pairs), bool)
    if len(pairs):
        distinct, rows = np.unique(later, return_inverse=True)
        own = plan.take(segment, distinct)
        own_digests = digests_in(own)
        for sender, heads in received_heads(plan, segment, round):
            at = np.flatnonzero(
                (earlier >= plan.starts[sender]) & (earlier < plan.starts[sender + 1])
            )
            theirs = np.searchsorted(heads["record"].to_numpy(), earlier[at])
            is_exact[at] = (own_digests[rows[at]] == digests_in(heads)[theirs]).all(axis=1)
            if plan.threshold:
                values[at] = _similarities(own, rows[at], heads, theirs)
    values[is_exact] = 1
    is_wanted = values >= (plan.threshold or 1)
    misses = np.flatnonzero(~is_wanted & (values > 0))
    is_wanted[misses[np.argsort(-values[misses], kind="stable")[:_NEAR_MISSES]]] = True
    columns = {"record": later, "twin": earlier, "value": values, "is_exact": is_exact}
    table = pa.table({name: column[is_wanted] for name, column in columns.items()})
    _of_round(plan, "checked", round).send(segment, table, [0, table.num_rows])


def _similarities(keys: pa.Table, rows: Array, others: pa.Table, other_rows: Array) -> Array:
    """Compares pairs of keys. Conversations that do not end alike get 0."""
    values = sketches.similarities(sketches_in(keys), rows, sketches_in(others), other_rows)
    endings = [[sketches_in(side, name) for name in ENDINGS] for side in (keys, others)]
    own_size, other_size = (np.add(*(one.lengths for one in side)) for side in endings)
    at = np.flatnonzero(own_size[rows] * other_size[other_rows])  # a document has no ending
    for own, other in zip(*endings, strict=True):
        alike = sketches.similarities(own, rows[at], other, other_rows[at], ENDING_SIZE)
        is_absent = own.lengths[rows[at]] + other.lengths[other_rows[at]] == 0
        values[at] *= is_absent | (alike >= _LIKE_ENDINGS)
    return values


def resolve(plan: Comparison, _: int, round: int) -> None:
    """Decides which records go, by all the pairs so far. It holds one bit for each record."""
    bits = np.zeros(plan.starts[-1] // 8 + 1, np.uint8)
    checked = [_of_round(plan, "checked", one) for one in range(round + 1)]
    for segment in _segments(plan):
        if tables := [table for one in checked for _, table in one.receive(0, _only(segment))]:
            pairs = pa.concat_tables(tables)
            pairs = pairs.filter(pairs["value"].to_numpy() >= (plan.threshold or 1))
            sketches.drop_in_order(pairs["record"].to_numpy(), pairs["twin"].to_numpy(), bits)
    _of_round(plan, "dropped", round).send(0, pa.table({"bits": bits}), [0, len(bits)])


def is_dropped(plan: Comparison, round: int, records: Array) -> Array:
    """Flags those of the records that were dropped as of a round."""
    ((_, table),) = _of_round(plan, "dropped", round).receive(0, range(1))
    return (table["bits"].to_numpy()[records >> 3] >> (records & 7) & 1).astype(bool)


def checked_pairs(plan: Comparison, segment: int) -> list[pa.Table]:
    """Gives the tables of `record`, `twin`, `value` and `is_exact` that the rounds have left."""
    exchanges = (_of_round(plan, "checked", round) for round in rounds_for(plan.threshold))
    return [table for one in exchanges for _, table in one.receive(0, _only(segment))]


def received_heads(plan: Comparison, segment: int, round: int) -> Iterator[tuple[int, pa.Table]]:
    """Yields each segment that has sent heads to this one, with their keys and numbers."""
    return _of_round(plan, "heads", round).receive(segment, range(segment + 1))


class Stage(NamedTuple):
    """Tasks that can run side by side, once all those of the stage before are done.

    Attributes:
        unit: What there is a task for: each "segment", each "partition", or the "whole".
        results: The exchanges that each task writes. Without any, tasks are always done again.
    """

    name: str
    work: Callable[[Comparison, int], None]
    unit: str
    results: Sequence[str] = ()

    def tasks_in(self, plan: Comparison) -> int:
        """Counts its tasks."""
        return {"segment": len(plan.segments), "partition": plan.partitions, "whole": 1}[self.unit]

    def run(self, plan: Comparison, lane: int, lanes: int) -> None:
        """Does every `lanes`-th task from `lane` on, unless an earlier run has."""
        results = [Exchange(plan.target, name) for name in self.results]
        for task in range(lane, self.tasks_in(plan), lanes):
            if not (results and all(one.has(task) for one in results)):
                self.work(plan, task)


def stages_for(threshold: float | None) -> Iterator[Stage]:
    """Yields the stages, in order."""
    yield Stage("Bands", hash_bands, "segment", ["bands"])
    for round in rounds_for(threshold):
        for name, work, unit, *results in (
            ("Pair", pair_up, "partition", "pairs", "wanted", "buckets"),
            ("SendHeads", send_heads, "segment", "heads"),
            ("Check", check_pairs, "segment", "checked"),
            ("Resolve", resolve, "whole", "dropped"),
        ):
            of_round = functools.partial(work, round=round)
            yield Stage(f"{name}{round}", of_round, unit, [f"{one}{round}" for one in results])


def _of_round(plan: Comparison, name: str, round: int) -> Exchange:
    return Exchange(plan.target, f"{name}{round}")


def _segments(plan: Comparison) -> range:
    return range(len(plan.segments))


def _only(task: int) -> range:
    return range(task, task + 1)


def _gathered(sections: Iterable[tuple[int, pa.Table]]) -> Array:
    """Joins the pairs from all partitions. Those that share several bands come several times."""
    pairs = [table["pair"].to_numpy() for _, table in sections]
    return _distinct(np.concatenate([np.empty(0, np.int64), *pairs]))


def _distinct(numbers: Array) -> Array:
    """Sorts the numbers in place, and gives each once. NumPy 2's `unique` is slower."""
    numbers.sort()
    return numbers[np.append(True, numbers[1:] != numbers[:-1])[: len(numbers)]]
