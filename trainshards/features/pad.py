"""Makes rows of one length."""

from collections.abc import Mapping

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from trainshards.arrays import Array, Ragged, holds, narrowed
from trainshards.chunk import Chunk
from trainshards.errors import JobError
from trainshards.schema import RAGGED, UNKNOWN, Column, find_column, with_columns


def padded_windows(values: Array, starts: Array, lengths: Array, width: int, pad: int) -> Array:
    """A matrix whose row i is `lengths[i]` values from `starts[i]` on, and then `pad`."""
    if values.dtype.kind != "f":
        values = narrowed(values, pad)
    backed = np.concatenate([values, np.zeros(width, values.dtype)])
    matrix: Array = sliding_window_view(backed, width)[starts]
    counter = np.min_scalar_type(width)
    matrix[np.arange(width, dtype=counter) >= lengths.astype(counter)[:, np.newaxis]] = pad
    return matrix


def pad_chunk(chunk: Chunk, length: int, pads: Mapping[str, int]) -> Chunk:
    """Cuts or pads each column of `pads` on the right. Tokens are counted in the first."""
    if not chunk.table.num_rows:
        return chunk
    if "loss_mask" in chunk.table.column_names and "loss_mask" not in pads:
        pads = {**pads, "loss_mask": 0}
    padded, lengths = {}, []
    for name, pad in pads.items():
        column = _paddable(find_column(chunk.table, name), pad)
        rows = Ragged.from_arrow(chunk.table[name])
        lengths.append(rows.lengths)
        kept = np.minimum(rows.lengths, length)
        matrix = padded_windows(rows.values, rows.offsets[:-1], kept, length, pad)
        padded[column] = Ragged.from_matrix(matrix).to_arrow()
    tokens_kept = np.minimum(lengths[0], length).sum()
    return chunk.with_table(with_columns(chunk.table, padded)).counting(
        tokens_kept=tokens_kept,
        tokens_cut=lengths[0].sum() - tokens_kept,
        tokens_padded=length * chunk.table.num_rows - tokens_kept,
    )


def _paddable(column: Column, pad: int) -> Column:
    """The column's declared type after padding: widened if the pad does not fit it."""
    if len(column.shape) != 1 or not (column.is_number or column.dtype == UNKNOWN):
        raise JobError(f"Cannot pad column {column.name!r}: it is {column.describe()}.")
    fits = column.dtype.startswith("float") or (column.is_integer and holds(column.dtype, pad, pad))
    return Column(column.name, column.dtype if fits else "int64", RAGGED)
