"""Makes rows of one length."""

from collections.abc import Mapping

import numpy as np

from trainshards.core.arrays import Array, Ragged, gather_ranges, holds, narrowed
from trainshards.core.chunk import Chunk
from trainshards.core.columns import RAGGED, UNKNOWN, Column, find_column, with_columns
from trainshards.core.errors import JobError


def padded_windows(values: Array, starts: Array, lengths: Array, width: int, pad: int) -> Array:
    """A matrix whose row i is `lengths[i]` values from `starts[i]` on, and then `pad`."""
    # A piece of a chunk needs only its own stretch of the values.
    first = starts.min(initial=len(values))
    values = values[first : starts.max(initial=0) + width]
    if values.dtype.kind != "f":
        values = narrowed(values, pad)
    backed = np.concatenate([values, np.full(width, pad, values.dtype)])
    # Each row is two ranges: its values, and the rest from the run of pads.
    ranges = np.column_stack([starts - first, np.full_like(starts, len(values))]).reshape(-1)
    sizes = np.column_stack([lengths, width - lengths]).reshape(-1)
    return gather_ranges(backed, ranges, sizes).values.reshape(-1, width)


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
    return count_fitted(chunk.with_table(with_columns(chunk.table, padded)), lengths[0], length)


def count_fitted(chunk: Chunk, lengths: Array, width: int) -> Chunk:
    kept = np.minimum(lengths, width).sum()
    return chunk.counting(
        tokens_kept=kept, tokens_cut=lengths.sum() - kept, tokens_padded=width * len(lengths) - kept
    )


def _paddable(column: Column, pad: int) -> Column:
    """The column's declared type after padding: widened if the pad does not fit it."""
    if len(column.shape) != 1 or not (column.is_number or column.dtype == UNKNOWN):
        raise JobError(f"Cannot pad column {column.name!r}: it is {column.describe()}.")
    fits = column.dtype.startswith("float") or (column.is_integer and holds(column.dtype, pad, pad))
    return Column(column.name, column.dtype if fits else "int64", RAGGED)
