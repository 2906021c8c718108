"""Where the sequences lie in rows that were packed or padded."""

import numpy as np
import pyarrow as pa

from trainshards.core.arrays import Array, Ragged, offsets_of
from trainshards.core.columns import (
    ATTENTION,
    PLAIN,
    SEQ_LENGTHS,
    SEQ_NUMBERS,
    TOKENS,
    Column,
    columns_of,
    ordinary_names,
    with_role,
)
from trainshards.core.errors import JobError


def ids_among(columns: list[Column]) -> Column | None:
    """Finds the column of token ids by its role, or else its type. Returns None if in doubt."""
    lists = [c for c in columns if c.is_integer and len(c.shape) == 1 and not c.is_auxiliary]
    found = with_role(lists, TOKENS) or with_role(lists, PLAIN)
    return found[0] if len(found) == 1 else None


def ids_column(table: pa.Table) -> Column:
    """Finds the table's one column of token ids, or raises JobError."""
    if (column := ids_among(columns_of(table))) is None:
        names = ", ".join(ordinary_names(table))
        raise JobError(f"This needs one column of token ids, and the rows have: {names}.")
    return column


def sequence_lengths(table: pa.Table, ids: Column, eod_id: int | None) -> Ragged:
    """For each row, the length of each sequence in it. What is left of the row is padding."""
    columns = columns_of(table)
    for column in with_role(columns, SEQ_LENGTHS):
        lengths, offsets = Ragged.from_arrow(table[column.name])
        return Ragged(lengths.astype(np.int64), offsets)
    rows = Ragged.from_arrow(table[ids.name])
    masks = [c for c in with_role(columns, ATTENTION, SEQ_NUMBERS) if c.aligned_with == ids.name]
    if masks:
        lengths = _lengths_to_last(Ragged.from_arrow(table[masks[0].name]), 0)
    elif ids.pad is not None:
        # A document keeps the EOD that ends it.
        lengths = np.minimum(_lengths_to_last(rows, ids.pad) + (ids.pad == eod_id), rows.lengths)
    else:
        lengths = rows.lengths
    return Ragged.from_matrix(lengths[:, np.newaxis])


def sequences_of(lengths: Ragged) -> tuple[Array, Array, Array]:
    """Returns the row, start and length of each sequence that `sequence_lengths` found.

    Empty sequences are left out.
    """
    rows = np.repeat(np.arange(len(lengths.lengths)), lengths.lengths)
    before = offsets_of(lengths.values)
    starts = before[:-1] - before[lengths.offsets[rows]]
    is_filled = lengths.values > 0
    return rows[is_filled], starts[is_filled], lengths.values[is_filled]


def token_counts(table: pa.Table, eod_id: int | None) -> Array:
    """Counts each row's tokens, without padding. Rows that have no column of ids count 0."""
    if (ids := ids_among(columns_of(table))) is None:
        return np.zeros(table.num_rows, np.int64)
    return row_totals(sequence_lengths(table, ids, eod_id))


def row_totals(rows: Ragged) -> Array:
    """The sum of each row."""
    return np.diff(offsets_of(rows.values)[rows.offsets])


def _lengths_to_last(rows: Ragged, pad: int) -> Array:
    """Measures each row without the run of `pad` at its end."""
    is_real = np.append(rows.values != pad, False)
    run_ends = np.append(0, np.flatnonzero(is_real[:-1] & ~is_real[1:]) + 1)
    starts, stops = rows.offsets[:-1], rows.offsets[1:]
    last_ends = run_ends[np.searchsorted(run_ends, stops, side="right") - 1]
    return np.maximum(np.where(is_real[stops - 1], stops, last_ends) - starts, 0)
