"""Finds how many tokens the rows of a mixture's source have, reading as few of them as it can."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa

from trainshards.catalog.dataset import Dataset
from trainshards.core.arrays import Array
from trainshards.core.columns import ATTENTION, SEQ_LENGTHS, TOKENS, with_role
from trainshards.core.errors import JobError
from trainshards.core.sequences import ids_among, token_counts
from trainshards.core.token_interleaving import RowLengths
from trainshards.formats import format_named
from trainshards.storage.files import kept_copy
from trainshards.version import __version__

# Padded and packed rows are alike in length, so a sample tells much. A few very long documents
# can hold much of a corpus, and their lengths are cheap to find.
_PACKED_ROWS_MEASURED, _PADDED_ROWS_MEASURED, _DOCUMENTS_MEASURED = 2**10, 2**14, 2**20
_ROWS_AT_ONCE = 2**8
_PLACES_SAMPLED = 64


def is_packed(dataset: Dataset) -> bool:
    """Whether several documents may share one of its rows."""
    is_padded = any(column.pad is not None for column in with_role(dataset.schema, TOKENS))
    was_joined = dataset.settings.get("fit") in ("pack", "concat")
    return bool(with_role(dataset.schema, SEQ_LENGTHS)) or (is_padded and was_joined)


def measure_rows(
    dataset: Dataset,
    first_rows: Callable[[int], Array],
    read: Callable[[Array], pa.Table],
    *,
    in_blocks: bool,
) -> RowLengths:
    """Measures the first rows that a source gives, and finds the mean of all.

    Args:
        dataset: The source, which must have a column of ids.
        first_rows: Gives the indices of the first so many rows of the source's order.
        read: Reads the source's rows at some indices.
        in_blocks: Whether that order goes by blocks of neighbouring rows.
    """
    ids = ids_among(dataset.schema)
    assert ids
    if is_packed(dataset):
        count = _PACKED_ROWS_MEASURED
    elif ids.pad is not None or with_role(dataset.schema, ATTENTION):
        count = _PADDED_ROWS_MEASURED
    else:
        count = min(_DOCUMENTS_MEASURED, max(_PADDED_ROWS_MEASURED, 4 * len(dataset)))
        return _of_documents(dataset, ids.name, first_rows(count), in_blocks)

    def lengths_at(indices: Array) -> tuple[Array, float]:
        """Reads the rows, since padding does not show in an index. It also gives their mean."""
        # In their stored order, each is read once and neighbours are read together.
        rows, places = np.unique(indices, return_inverse=True)
        tables = map(read, np.array_split(rows, -(-len(rows) // _ROWS_AT_ONCE)))
        eod_id = dataset.settings.get("eod_id")
        lengths = np.maximum(1, np.concatenate([token_counts(table, eod_id) for table in tables]))
        return lengths[places], float(lengths.mean())

    if not in_blocks:
        return RowLengths(*lengths_at(first_rows(count)))
    # The first blocks may be unlike the rest, so the mean is of short runs from all over the data.
    middles = len(dataset) * np.arange(1, 2 * _PLACES_SAMPLED, 2) // (2 * _PLACES_SAMPLED)
    run = count // _PLACES_SAMPLED
    _, mean = lengths_at(
        (middles[:, np.newaxis] + np.arange(run) - run // 2).ravel() % len(dataset)
    )
    # Packed rows differ too little for every host to fetch the first blocks of all the others.
    first = np.empty(0, np.int64) if is_packed(dataset) else lengths_at(first_rows(count))[0]
    return RowLengths(first, mean)


def measured_once(dataset: Dataset, order: object, measure: Callable[[], RowLengths]) -> RowLengths:
    """Gives what `measure` does for this order of the rows, and calls it once on each machine."""

    def save(folder: Path) -> None:
        lengths = measure()
        np.savez(folder / "lengths.npz", measured=lengths.measured, mean=lengths.mean)

    shards, eod_id = [shard.identity for shard in dataset._shards], dataset.settings.get("eod_id")
    identity = repr((__version__, shards, dataset.schema, is_packed(dataset), eod_id, order))
    with np.load(kept_copy(identity, 8 * _DOCUMENTS_MEASURED, save) / "lengths.npz") as saved:
        return RowLengths(saved["measured"], float(saved["mean"]))


def _of_documents(dataset: Dataset, column: str, rows: Array, in_blocks: bool) -> RowLengths:
    """Finds the lengths of all the rows, and keeps those of `rows`."""
    shard = dataset._shards[0]
    lacks_index = not format_named(shard.format).holds_only_ids
    if in_blocks and shard.cached and lacks_index:
        shortest, longest = dataset._lengths.get(column, (0, None))
        if shortest == longest:
            return RowLengths(np.full(len(rows), max(1, longest)), float(max(1, longest)))
        if sum(one.size for one in dataset._shards) > shard.cached[0].cache.limit:
            raise JobError(
                f"{dataset.path} is larger than its cache, and all of it would be fetched to count "
                f"its tokens, since {shard.format} has no index of them.\nPack it, convert it to "
                "megatron, or set `shares_of=rows`."
            )
    order = np.argsort(rows)
    bounds = np.searchsorted(rows[order], dataset._starts)
    measured, total = np.empty(len(rows), np.int64), 0
    for number, start in enumerate(dataset._starts[:-1]):
        lengths = np.maximum(1, dataset._reader(number).lengths_of(column))
        own = order[bounds[number] : bounds[number + 1]]
        measured[own] = lengths[rows[own] - start]
        total += int(lengths.sum())
    return RowLengths(measured, total / len(dataset))
