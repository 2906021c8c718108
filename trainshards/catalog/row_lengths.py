"""Measures the rows of a mixture's source, in tokens."""

from collections.abc import Sequence

import numpy as np

from trainshards.catalog.dataset import Dataset
from trainshards.core.columns import ATTENTION, SEQ_LENGTHS, TOKENS, with_role
from trainshards.core.permutation import rows_at
from trainshards.core.sequences import ids_among, token_counts
from trainshards.core.token_interleaving import RowLengths

# Packed rows are nearly equally long, so fewer tell as much.
_ROWS_MEASURED, _PACKED_ROWS_MEASURED = 2**14, 2**10
_ROWS_AT_ONCE = 2**8


def holds_documents(dataset: Dataset) -> bool:
    """Whether its rows are a language model's text, and not conversations or a task's examples."""
    if dataset.settings.get("objective") == "causal_lm":
        return True
    others = len(dataset.schema) - len(with_role(dataset.schema, SEQ_LENGTHS, ATTENTION))
    return others == 1 and ids_among(dataset.schema) is not None


def are_equally_full(datasets: Sequence[Dataset], lengths: Sequence[RowLengths]) -> bool:
    """Whether all are packed so alike that shares of their rows are shares of their tokens."""
    means = [one.mean for one in lengths]
    return all(map(_is_packed, datasets)) and max(means) <= 1.01 * min(means)


def _is_packed(dataset: Dataset) -> bool:
    is_padded = any(column.pad is not None for column in with_role(dataset.schema, TOKENS))
    was_joined = dataset.settings.get("fit") in ("pack", "concat")
    return bool(with_role(dataset.schema, SEQ_LENGTHS)) or (is_padded and was_joined)


def measure_rows(dataset: Dataset, seed: int) -> RowLengths:
    """Reads the first rows that the source gives with this seed, and finds the mean of all."""
    ids = ids_among(dataset.schema)
    assert ids
    is_packed = _is_packed(dataset)
    count = _PACKED_ROWS_MEASURED if is_packed else _ROWS_MEASURED
    # In their stored order, each is read once and neighbours are read together.
    rows, places = np.unique(rows_at(np.arange(count), len(dataset), seed), return_inverse=True)
    tables = map(dataset._table_of, np.array_split(rows, -(-len(rows) // _ROWS_AT_ONCE)))
    eod_id = dataset.settings.get("eod_id")
    lengths = np.maximum(1, np.concatenate([token_counts(table, eod_id) for table in tables]))
    is_padded = ids.pad is not None or with_role(dataset.schema, ATTENTION)
    if len(rows) == len(dataset) or is_packed or is_padded:
        return RowLengths(lengths[places], float(lengths.mean()))
    # A few very long documents can hold much of a corpus, so a sample would misjudge it.
    readers = map(dataset._reader, range(len(dataset._shards)))
    total = sum(reader.elements_in(ids.name) for reader in readers)
    return RowLengths(lengths[places], max(1, total / len(dataset)))
