"""Measures the rows of a mixture's source, in tokens."""

from collections.abc import Sequence

import numpy as np

from trainshards.catalog.dataset import Dataset
from trainshards.core.columns import ATTENTION, METADATA, SEQ_LENGTHS, TOKENS, with_role
from trainshards.core.permutation import rows_at
from trainshards.core.sequences import ids_among, token_counts
from trainshards.core.token_interleaving import RowLengths

# Padded and packed rows are alike in length, so a sample tells much. A few very long documents
# can hold much of a corpus, and their lengths are cheap to find.
_PACKED_ROWS_MEASURED, _PADDED_ROWS_MEASURED, _DOCUMENTS_MEASURED = 2**10, 2**14, 2**20
_ROWS_AT_ONCE = 2**8


def holds_documents(dataset: Dataset) -> bool:
    """Whether its rows are a language model's text, and not conversations or a task's examples."""
    if dataset.settings.get("objective") == "causal_lm":
        return True
    others = len(dataset.schema) - len(with_role(dataset.schema, SEQ_LENGTHS, ATTENTION, METADATA))
    return others == 1 and ids_among(dataset.schema) is not None


def are_equally_full(datasets: Sequence[Dataset], lengths: Sequence[RowLengths]) -> bool:
    """Whether all are packed so alike that shares of their rows are shares of their tokens."""
    means = [one.mean for one in lengths]
    return all(map(is_packed, datasets)) and max(means) <= 1.01 * min(means)


def is_packed(dataset: Dataset) -> bool:
    """Whether several documents may share one of its rows."""
    is_padded = any(column.pad is not None for column in with_role(dataset.schema, TOKENS))
    was_joined = dataset.settings.get("fit") in ("pack", "concat")
    return bool(with_role(dataset.schema, SEQ_LENGTHS)) or (is_padded and was_joined)


def measure_rows(dataset: Dataset, seed: int) -> RowLengths:
    """Measures the first rows that the source gives with this seed, and finds the mean of all."""
    ids = ids_among(dataset.schema)
    assert ids
    if is_packed(dataset):
        return _by_sample(dataset, seed, _PACKED_ROWS_MEASURED)
    if ids.pad is not None or with_role(dataset.schema, ATTENTION):
        return _by_sample(dataset, seed, _PADDED_ROWS_MEASURED)
    count = min(_DOCUMENTS_MEASURED, max(_PADDED_ROWS_MEASURED, 4 * len(dataset)))
    rows = rows_at(np.arange(count), len(dataset), seed)
    order = np.argsort(rows)
    bounds = np.searchsorted(rows[order], dataset._starts)
    measured, total = np.empty(count, np.int64), 0
    for shard, start in enumerate(dataset._starts[:-1]):
        lengths = np.maximum(1, dataset._reader(shard).lengths_of(ids.name))
        own = order[bounds[shard] : bounds[shard + 1]]
        measured[own] = lengths[rows[own] - start]
        total += int(lengths.sum())
    return RowLengths(measured, total / len(dataset))


def _by_sample(dataset: Dataset, seed: int, count: int) -> RowLengths:
    # In their stored order, each is read once and neighbours are read together.
    rows, places = np.unique(rows_at(np.arange(count), len(dataset), seed), return_inverse=True)
    tables = map(dataset._table_of, np.array_split(rows, -(-len(rows) // _ROWS_AT_ONCE)))
    eod_id = dataset.settings.get("eod_id")
    lengths = np.maximum(1, np.concatenate([token_counts(table, eod_id) for table in tables]))
    return RowLengths(lengths[places], float(lengths.mean()))
