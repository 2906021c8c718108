"""Several data sets as one, in set shares."""

import bisect
import copy
import functools
import math
import numbers
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from trainshards.catalog.compatibility import (
    check_settings,
    common_columns,
    common_lengths,
    common_tokenizer,
)
from trainshards.catalog.dataset import Dataset, as_dataset
from trainshards.catalog.manifest import shared_settings
from trainshards.catalog.measuring import is_packed, measure_rows, measured_once
from trainshards.catalog.records import RecordOrder
from trainshards.catalog.shares import are_equally_full, record_order, rows_per_record, usual_shares
from trainshards.core.arrays import Array, offsets_of
from trainshards.core.block_order import BlockOrder, RowRun, check_blocks
from trainshards.core.columns import Column
from trainshards.core.errors import JobError, UsageError, require_at_least
from trainshards.core.hashing import derived_seeds
from trainshards.core.interleaving import Interleaving
from trainshards.core.permutation import rows_at
from trainshards.core.sequences import ids_among
from trainshards.core.token_interleaving import RowLengths, TokenInterleaving
from trainshards.storage.locations import PathLike, locate

Weights = Mapping[Any, float]  # by path or by Dataset
Phases = tuple[tuple[int, tuple[float, ...]], ...]  # rows, each with the weights from there on

SHARES = ("tokens", "records", "rows")
_MOST_ROWS = 2**56
_TOY_TOKENS = 10_000
_BLOCK_ROWS, _MOST_ROWS_KEPT = 2**14, 2**20


class MixedSource(NamedTuple):
    """What a mixture takes from one source.

    Attributes:
        path: The path that the source was opened with.
        rows: The number of the mixture's rows that come from it.
        tokens: The number of tokens in those rows, without padding. Far into a long mixture,
            rows are counted with the source's mean length.
        epochs: How many times the source is read. Above 1, its rows repeat.
    """

    path: str
    rows: int
    tokens: int
    epochs: float


def mix(
    weights: Weights,
    seed: int = 0,
    *,
    shares_of: str | None = None,
    rows: int | None = None,
    schedule: Mapping[int, Weights] | None = None,
    split: str = "train",
    columns: Sequence[str] | None = None,
    block_size: int | None = None,
    hosts: int = 1,
) -> "Mixture":
    """Mixes several data sets in set shares, without copying them.

    For example, `mix({"out/code": 0.3, "out/web": 0.7})` takes 30% of its tokens from `out/code`.

    Args:
        weights: A dict from each source to its share. A source is a path, or a data set
            from `trainshards.open`. The weights need not add up to 1.
        seed: The seed of the order in which each source gives its rows.
        shares_of: What the weights are shares of: "tokens", without padding, "records" or "rows".
            The default is tokens for documents, packed or not, records for conversations, and
            rows for anything else.
        rows: The number of rows in the mixture. By default, it ends as soon as every source has
            been read whole, so the sources that end sooner repeat.
        schedule: Changes the weights during the training. It is a dict from the index of a row to
            the weights that hold from that row on. That index is a training step times the global
            batch size. Later weights may name new sources, and a source that they leave out pauses.
        split: The split to read from each source that is given as a path.
        columns: The names of the columns to read. The default is all of them.
        block_size: Shuffles each source by blocks of this many neighbouring rows, as `TrainSampler`
            does with a data set. With it, sources in an object store are fetched ahead of their use
            and need only a small cache.
        hosts: The number of machines that train, each of which then fetches only its ranks' share.
            It needs `block_size`. The sources take turns by that many rows at a time, so keep the
            number when you resume on other machines.

    Returns:
        A `Mixture`, which can be used wherever a `Dataset` can.

    Raises:
        JobError: The sources differ in their tokenizer, end-of-document id, columns or row width.
            Or some document is so long that the shares of the tokens would be off by over a point.
    """
    if shares_of not in (None, *SHARES):
        raise UsageError(f"shares_of must be one of {SHARES}, got {shares_of!r}")
    require_at_least(0, seed=seed)
    check_blocks(block_size, hosts)
    require_at_least(1, rows=rows, **{f"the schedule's row {row!r}": row for row in schedule or ()})
    phases = {row: _by_source(own) for row, own in sorted({0: weights, **(schedule or {})}.items())}
    keys = list(dict.fromkeys(key for phase in phases.values() for key in phase))
    shares = {row: [phase.get(key, 0) for key in keys] for row, phase in phases.items()}
    datasets = [as_dataset(key, split) for key in keys]
    return Mixture(datasets, shares, seed, rows, columns, shares_of, block_size, hosts)


def _by_source(weights: Weights) -> dict[Dataset | PathLike, float]:
    if not isinstance(weights, Mapping):
        raise UsageError(f"weights must be a dict of paths and numbers, got {weights!r}")
    found: dict[Dataset | PathLike, float] = {}
    for source, weight in weights.items():
        if not isinstance(weight, numbers.Real) or not 0 <= float(weight) < math.inf:
            raise UsageError(f"the weight of {source} must be a number from 0 up, got {weight!r}")
        if isinstance(source, Mixture):
            raise UsageError("a mixture cannot be a source. Multiply the weights instead")
        key = str(locate(source)) if isinstance(source, str | os.PathLike) else source
        if key in found:
            raise UsageError(f"{source} is given twice")
        found[key] = float(weight)
    if not any(found.values()):
        raise UsageError("some source must have a weight above 0")
    return found


class Mixture(Dataset):
    """A `Dataset` whose rows come from several sources in set shares. `trainshards.mix` makes one.

    The sources take turns, so the first n rows have the right shares for any n. Each source gives
    its rows in a seeded random order, and starts on a new order when it runs out. A mixture is
    therefore shuffled already. Which row lies at an index depends only on the sources, the weights,
    the seed, and any `block_size` and `hosts`.

    Attributes:
        shares_of: What the weights are shares of, which is "tokens", "records" or "rows".
    """

    is_shuffled = True

    def __init__(
        self,
        datasets: list[Dataset],
        phases: dict[int, list[float]],
        seed: int,
        rows: int | None,
        columns: Sequence[str] | None,
        shares_of: str | None = None,
        block_size: int | None = None,
        hosts: int = 1,
    ) -> None:
        self._datasets, self._block_size, self._lanes = datasets, block_size, hosts
        self._sizes = np.array([len(dataset) for dataset in datasets])
        self._firsts = offsets_of(self._sizes)
        self._seeds = derived_seeds(seed, len(datasets))
        self._block_orders = [
            BlockOrder(len(dataset), block_size, own, hosts)
            for dataset, own in zip(datasets, self._seeds, strict=True)
            if block_size
        ]
        self._blocks: dict[int, Array] = {}
        self._last_block = 0
        tokenizer, self._schema = common_tokenizer(datasets), common_columns(datasets, columns)
        shards = [shard for dataset in datasets for shard in dataset._shards]
        super().__init__(" + ".join(dataset.path for dataset in datasets), shards, None, columns)
        self.settings = shared_settings([dataset.settings for dataset in datasets])
        self.tokenizer, self._lengths = tokenizer, common_lengths(datasets, self.schema)
        check_settings(datasets)
        self.shares_of = shares_of or usual_shares(datasets)
        self._orders: list[RecordOrder | None] = [None] * len(datasets)
        if self.shares_of == "records":
            self._orders = list(map(record_order, datasets, self._seeds))
        if block_size and any(self._orders):
            raise UsageError(
                "a source has several rows to a record, which block_size would part. Set "
                "`shares_of=rows`, or write the mixture out with `beam-jobs mix` and stream that"
            )
        self._interleaving = self._interleaving_for(phases)
        self._length = rows or self._rows_to_read_all(phases)
        if self._length > _MOST_ROWS:
            raise UsageError(f"a mixture has at most 2**56 rows, not {self._length:,}")
        paths = [dataset.path for dataset in datasets]
        if len(phases) == 1 and (fault := uneven(self, len(self), phases[0], paths, bool(rows))):
            raise JobError(
                f"{fault}\nMake the mixture longer, pack the sources to one length first, or set "
                "`shares_of=rows`."
            )

    def _interleaving_for(
        self, phases: Mapping[int, Sequence[float]]
    ) -> Interleaving | TokenInterleaving:
        """Deals out turns. A turn is one row for each lane, so that the lanes keep in step."""
        phases = {-(-row // self._lanes): own for row, own in sorted(phases.items())}
        if self.shares_of == "records":
            sizes = list(map(rows_per_record, self._datasets, self._orders))
            phases = {row: np.multiply(own, sizes).tolist() for row, own in phases.items()}
        if self.shares_of == "tokens":
            self._require_ids()
            if not are_equally_full(self._datasets, self._row_lengths):
                turns = [lengths.in_groups(self._lanes) for lengths in self._row_lengths]
                return TokenInterleaving(phases, turns)
        return Interleaving(phases)

    def _dealt(self, phases: Phases) -> "Mixture":
        """Gives a copy with other weights, which need not measure the sources again."""
        other = copy.copy(self)
        other._readers, other._checks = self._readers, self._checks
        other._interleaving = self._interleaving_for(dict(phases))
        return other

    def _counts(self, rows: int) -> Array:
        """Counts the rows that each source gives among the mixture's first so many."""
        turns, rest = divmod(rows, self._lanes)
        whole = self._interleaving.counts(turns)
        begun = self._interleaving.counts(turns + 1) - whole if rest else 0
        return whole * self._lanes + begun * rest

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        return f"<Mixture of {len(self):,} rows, {self.columns}, from {self.path}>"

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_blocks": {}}

    @functools.cached_property
    def sources(self) -> list[MixedSource]:
        """A list of what the mixture takes from each source, in the order in which they were given.

        Each entry has the source's `path`, the number of `rows` taken from it, the `tokens` in
        those rows without padding, and `epochs`, which is how many times the source is read. Far
        into a long mixture, rows are counted with the source's mean length.
        """
        counts = self._counts(len(self))
        taken = zip(self._datasets, counts.tolist(), self._tokens_in(counts), strict=True)
        return [MixedSource(one.path, rows, tokens, rows / len(one)) for one, rows, tokens in taken]

    @functools.cached_property
    def _row_lengths(self) -> list[RowLengths]:
        return list(map(self._measured, range(len(self._datasets))))

    def _measured(self, source: int) -> RowLengths:
        dataset = self._datasets[source]

        def read(indices: Array) -> pa.Table:
            # The mixture's own readers do it, so that what they check and decode serves its rows.
            return self._table_of(self._firsts[source] + indices, dataset.schema)

        def first_rows(count: int) -> Array:
            if self._block_size:
                return self._rows_of(source, np.arange(count))
            return rows_at(np.arange(count), len(dataset), self._seeds[source])

        measure = functools.partial(
            measure_rows, dataset, first_rows, read, in_blocks=bool(self._block_size)
        )
        if not dataset._shards[0].keeps_copies:
            return measure()
        return measured_once(dataset, (self._seeds[source], self._block_size, self._lanes), measure)

    def _tokens_in(self, counts: Array) -> list[int]:
        """Counts the tokens that each source has given, once it has given so many rows."""
        if not self._has_ids:
            return [0] * len(counts)
        pairs = zip(self._row_lengths, counts, strict=True)
        return [round(float(lengths.tokens_in(rows))) for lengths, rows in pairs]

    @property
    def _has_ids(self) -> bool:
        return all(ids_among(dataset.schema) for dataset in self._datasets)

    def _require_ids(self) -> None:
        if not self._has_ids:
            raise JobError(f"{self.path} has no column of token ids to count.")

    def _stored_rows(self, positions: Array) -> Array:
        """Where the rows at these positions lie among those of all sources, one after another."""
        turns, lanes = np.divmod(positions, self._lanes)
        sources, ranks = self._interleaving.places(turns)
        ranks = ranks * self._lanes + lanes
        for number in np.unique(sources).tolist():
            own = sources == number
            ranks[own] = self._firsts[number] + self._rows_of(number, ranks[own])
        return ranks

    def _rows_of(self, source: int, ranks: Array) -> Array:
        """Gives the indices in a source of the rows at these places of its order."""
        if self._block_orders:
            return self._block_orders[source].rows_at(ranks)
        if order := self._orders[source]:
            return order.rows_at(ranks)
        return rows_at(ranks, int(self._sizes[source]), self._seeds[source])

    @property
    def _is_fetched_ahead(self) -> bool:
        return bool(self._block_size) and super()._is_fetched_ahead

    def _runs_among(self, indices: range, lanes: Collection[int] | None = None) -> list[RowRun]:
        """Gives every window of a source that has any of these rows.

        A small source stays long in one window. Naming that again keeps it in the cache.
        """
        lanes = range(self._lanes) if lanes is None else lanes
        runs: list[RowRun] = []
        taken = map(
            range, self._counts(indices.start).tolist(), self._counts(indices.stop).tolist()
        )
        for source, ranks in enumerate(taken):
            order, dataset = self._block_orders[source], self._datasets[source]
            if not (ranks and dataset._is_fetched_ahead):
                continue
            own = [RowRun(range(len(dataset)))]
            if len(ranks) <= len(dataset):  # or else it is so small that it repeats here
                windows = range(order.window_of(ranks[0]), order.window_of(ranks[-1]) + 1)
                own = [run for window in windows for run in order.runs_in(window, lanes)]
            first = int(self._firsts[source])
            runs += (r._replace(rows=range(first + r.rows.start, first + r.rows.stop)) for r in own)
        return runs

    def _stored(self, indices: list[int]) -> list[int]:
        """Maps indices to stored rows. It keeps blocks, since one row costs as much as many."""
        size = len(self) if len(self) <= _MOST_ROWS_KEPT else _BLOCK_ROWS
        first, last = min(indices, default=0) // size, max(indices, default=0) // size
        is_nearby = abs(first - self._last_block) <= 1
        self._last_block = last
        if first != last or not is_nearby:
            return self._stored_rows(np.array(indices)).tolist()
        block, start = self._block(first, size).data, first * size
        return [block[index - start] for index in indices]

    def _block(self, number: int, size: int) -> Array:
        if (block := self._blocks.get(number)) is None:
            parts = np.array_split(number * size + np.arange(size), -(-size // _BLOCK_ROWS))
            block = np.concatenate([self._stored_rows(part) for part in parts])
            self._blocks = {number: block}
        return block

    def _stored_columns(self) -> Sequence[Column]:
        return self._schema

    def _rows_to_read_all(self, phases: dict[int, list[float]]) -> int:
        """Finds the length at which every source has been read whole.

        That is at least the schedule's last change. A source that the schedule stops need not end.
        """
        last = max(phases)
        goes_on = np.array(phases[last]) > 0
        counts = self._counts
        return first_length(last, lambda rows: bool((counts(rows) >= self._sizes)[goes_on].all()))


def datasets_of(mixture: Mixture) -> list[Dataset]:
    """Gives a mixture's sources, in order."""
    return mixture._datasets


def uneven(
    mixture: Mixture, rows: int, weights: list[float], names: Sequence[str], is_chosen: bool
) -> str | None:
    """Says which share of the tokens in so many rows is off by over a point, if any is.

    It allows for the rounding of rows where the user chose their number, where they are packed, and
    in a toy.
    """
    if not isinstance(mixture._interleaving, TokenInterleaving):
        return None
    tokens = np.array(mixture._tokens_in(mixture._counts(rows)), float)
    found, wanted = tokens / tokens.sum(), np.divide(weights, sum(weights))
    is_rounded = is_chosen or tokens.sum() < _TOY_TOKENS or all(map(is_packed, mixture._datasets))
    worst = int(np.argmax(np.abs(found - wanted)))
    if abs(found[worst] - wanted[worst]) <= 0.01 + (2 * mixture._lanes / rows if is_rounded else 0):
        return None
    return (
        f"{names[worst]} would give {found[worst]:.1%} of the tokens, and not "
        f"{wanted[worst]:.1%}, since some documents are long beside the whole mixture."
    )


def first_length(after: int, is_enough: Callable[[int], bool]) -> int:
    """Finds the first number of rows that is enough, or one beyond the limit."""
    step = 1
    while after + step <= _MOST_ROWS and not is_enough(after + step):
        after, step = after + step, 16 * step
    lengths = range(after + 1, min(after + step, _MOST_ROWS + 1))
    return lengths.start + bisect.bisect_left(lengths, True, key=is_enough)
