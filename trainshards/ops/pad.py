"""Cuts and pads rows to one length: a column of ids, and all that are aligned with it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from trainshards.core.arrays import Array, Ragged, holds, narrowed, pad_rows
from trainshards.core.chunk import Chunk
from trainshards.core.columns import (
    RAGGED,
    SEQ_LENGTHS,
    Column,
    columns_of,
    find_column,
    with_columns,
    with_role,
)
from trainshards.core.errors import JobError, UsageError, require_at_least
from trainshards.core.sequences import ids_among
from trainshards.ops.alignment import (
    aligned_columns,
    reject_misaligned,
    require_paddable,
    unaligned_columns,
)
from trainshards.ops.step import Step


def padded_windows(values: Array, starts: Array, lengths: Array, width: int, pad: int) -> Array:
    """A matrix whose row i is `lengths[i]` values from `starts[i]` on, and then `pad`."""
    # A piece of a chunk needs only its own range of the values.
    first = starts.min(initial=len(values))
    values = values[first : starts.max(initial=0) + width]
    if values.dtype.kind != "f":
        values = narrowed(values, pad)
    return pad_rows(values, starts - first, lengths, width, pad)


def padded_column(
    column: Column, values: Array, starts: Array, lengths: Array, width: int
) -> dict[Column, pa.Array]:
    """Makes a column of padded rows as `padded_windows` does, with the column's own pad value.

    The column's declared type is widened if it cannot hold that value.
    """
    pad = column.pad or 0
    fits = column.dtype.startswith("float") or (column.is_integer and holds(column.dtype, pad, pad))
    declared = replace(column, dtype=column.dtype if fits else "int64", shape=RAGGED, pad=pad)
    matrix = padded_windows(values, starts, lengths, width, pad)
    return {declared: Ragged.from_matrix(matrix).to_arrow()}


def padded_rows(table: pa.Table, columns: Sequence[Column], width: int) -> pa.Table:
    """Cuts or pads each row of these columns to `width`, each with its own pad value."""
    padded: dict[Column, pa.Array] = {}
    for column in columns:
        rows = Ragged.from_arrow(table[column.name])
        kept = np.minimum(rows.lengths, width)
        padded |= padded_column(column, rows.values, rows.offsets[:-1], kept, width)
    return with_columns(table, padded)


@dataclass(frozen=True)
class Pad(Step):
    """Cuts or pads `column` on the right, with the columns aligned with it and those in `also`."""

    length: int
    pad_id: int
    column: str
    also: Mapping[str, int]

    def __post_init__(self) -> None:
        require_at_least(1, length=self.length)
        require_at_least(0, pad_id=self.pad_id)
        require_at_least(-(2**63), **self.also)
        if self.column in self.also:
            raise UsageError(f"{self.column!r} is both the column of ids and in `also`")

    def __call__(self, chunk: Chunk) -> Chunk:
        """Rejects records with nulls or misaligned columns, and counts the tokens that it cuts."""
        pads = {self.column: self.pad_id, **self.also}
        named = [replace(find_column(chunk.table, name), pad=pad) for name, pad in pads.items()]
        aligned = [c for c in aligned_columns(chunk.table, self.column) if c.name not in pads]
        for column in named:
            require_paddable(column)
        chunk = reject_misaligned(chunk.rejecting_nulls(self.also), self.column, aligned)
        lengths = Ragged.from_arrow(chunk.table[self.column]).lengths
        others = unaligned_columns(chunk.table, [*named, *aligned])
        if with_role(others, SEQ_LENGTHS) and (lengths > self.length).any():
            raise JobError("Cutting packed rows would make their sequence lengths false.")
        for column in others:
            if column.shape and column.role != SEQ_LENGTHS:
                chunk = chunk.noting(
                    f"Column {column.name!r} is not padded, since it is not aligned with "
                    f"{self.column!r}. DeclareColumn aligns it."
                )
        ids = ids_among(columns_of(chunk.table))
        if ids and ids.name in (column.name for column in (*named, *aligned)):
            tokens = Ragged.from_arrow(chunk.table[ids.name]).lengths
            chunk = chunk.ending_at(np.minimum(tokens, self.length))
        chunk = chunk.with_table(padded_rows(chunk.table, [*named, *aligned], self.length))
        return count_fitted(chunk, lengths, self.length)


def count_fitted(chunk: Chunk, lengths: Array, width: int) -> Chunk:
    """Counts the tokens kept, cut and padded when rows of these lengths are made `width` long."""
    kept = np.minimum(lengths, width).sum()
    return chunk.counting(
        tokens_kept=kept, tokens_cut=lengths.sum() - kept, tokens_padded=width * len(lengths) - kept
    )
