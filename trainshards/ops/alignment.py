"""The columns that have a value for each id, and so are cut, padded and packed with the ids."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainshards.core.arrays import Array, Ragged, join_rows, narrowed
from trainshards.core.chunk import Chunk
from trainshards.core.columns import (
    ATTENTION,
    MASK,
    METADATA,
    POSITIONS,
    UNKNOWN,
    Column,
    columns_of,
    with_columns,
)
from trainshards.core.errors import JobError


def require_paddable(column: Column) -> None:
    """Raises JobError unless the column holds flat lists of numbers."""
    if len(column.shape) != 1 or not (column.is_number or column.dtype == UNKNOWN):
        raise JobError(f"Cannot pad column {column.name!r}: it is {column.describe()}.")


def aligned_columns(table: pa.Table, name: str) -> list[Column]:
    """Finds the columns that are aligned with column `name`.

    A loss mask that names no column counts as aligned with any.
    """
    return [
        column
        for column in columns_of(table)
        if column.name != name
        and (column.aligned_with == name or (column.role == MASK and not column.aligned_with))
    ]


def unaligned_columns(table: pa.Table, fitted: Sequence[Column]) -> list[Column]:
    """Finds the columns other than the `fitted` ones, but for kept fields and auxiliary columns."""
    names = {column.name for column in fitted}
    return [
        c
        for c in columns_of(table)
        if c.name not in names and c.role != METADATA and not c.is_auxiliary
    ]


def reject_misaligned(chunk: Chunk, name: str, aligned: Sequence[Column]) -> Chunk:
    """Rejects the records in which an aligned column is not as long as column `name`."""
    chunk = chunk.rejecting_nulls([name, *(column.name for column in aligned)])
    for column in aligned:
        require_paddable(column)
        own, theirs = (pc.list_value_length(chunk.table[one]) for one in (column.name, name))
        differs = pc.not_equal(own, theirs).to_numpy()
        chunk = chunk.rejecting(differs, f"{column.name!r} and {name!r} differ in length")
    return chunk


def noting_left_out(chunk: Chunk, kept: Sequence[Column], reader: str | None = None) -> Chunk:
    """Adds a notice for each column that is left out, because it is not among `kept`.

    The first of `kept` holds the ids. The notice says that the column is not aligned with them, or
    if `reader` names a trainer, that this trainer does not read it.
    """
    for column in unaligned_columns(chunk.table, kept):
        remedy = " DeclareColumn aligns it." if column.shape else ""
        why = f"it is not aligned with {kept[0].name!r}.{remedy}"
        why = f"{reader} does not read it." if reader else why
        chunk = chunk.noting(f"Column {column.name!r} is left out, since {why}")
    return chunk


def ranges_of(
    table: pa.Table, columns: Sequence[Column], rows: Array, starts: Array | int, lengths: Array
) -> dict[Column, pa.Array]:
    """Takes the same ranges of each column: `lengths[i]` values of `rows[i]`, from `starts[i]`."""
    lists = {column: Ragged.from_arrow(table[column.name]) for column in columns}
    return {column: one.ranges(rows, starts, lengths).to_arrow() for column, one in lists.items()}


def with_eods(table: pa.Table, ids: Column, eod_id: int, added: Array) -> pa.Table:
    """Appends `added` EODs to each row of ids, 0 or 1, and extends the aligned columns to match."""
    if not added.any():
        return table
    lists = {ids: Ragged.from_arrow(table[ids.name]).extended(added, eod_id)}
    for column in aligned_columns(table, ids.name):
        lists[column] = _beside_eod(column, Ragged.from_arrow(table[column.name]), added)
    return with_columns(table, {column: rows.to_arrow() for column, rows in lists.items()})


def _beside_eod(column: Column, rows: Ragged, added: Array) -> Ragged:
    """Extends an aligned column for the EODs that were `added` to the ids, 0 or 1 to a row.

    Such an EOD is a real token in the next position, and is not trained on.
    """
    if column.is_integer:
        rows = Ragged(narrowed(rows.values), rows.offsets)
    if column.role == POSITIONS:
        last = rows.values[rows.offsets[1:][added > 0] - 1].astype(np.int64)
        return join_rows(rows, Ragged.from_lengths(narrowed(last + 1), added))
    return rows.extended(added, 1 if column.role == ATTENTION else column.pad or 0)
