"""Rows of integers as protobuf's packed varints, and back."""

import numpy as np

from trainshards.core.arrays import Array, Ragged, narrowed
from trainshards.kernels.library import indices, integers, loops, words_of


def encode(rows: Ragged) -> Ragged:
    """Gives a row of bytes for each row of integers. A negative integer takes ten bytes."""
    values = narrowed(rows.values)
    if values.dtype == np.uint8 and values.max(initial=0) < 128:
        return Ragged(values, rows.offsets)  # each is its own varint
    widest = min(10, 2 * values.itemsize) if values.dtype.kind == "u" else 10
    data = np.empty(widest * len(values) + 8, np.uint8)
    offsets = np.zeros(len(rows.offsets), np.int64)
    loops().encode_varints(integers(values), indices(rows.offsets), words_of(data), offsets.data)
    return Ragged(data[: offsets[-1]], offsets)


def decode(packed: Ragged) -> tuple[Ragged, Array]:
    """Gives the integers in each row of bytes, and flags the rows with a varint that is too long.

    The caller has checked that no row ends inside a varint.
    """
    data, is_too_long = packed.values, np.zeros(len(packed.offsets) - 1, np.uint8)
    if data.max(initial=0) < 128:
        return packed, is_too_long.view(bool)  # each byte is a whole varint
    offsets = np.zeros(len(packed.offsets), np.int64)
    rows, results = (data.data, indices(packed.offsets)), (offsets.data, is_too_long.data)
    try:  # most token ids fit 16 bits, and a narrow array is filled much faster
        values: Array = np.empty(len(data), np.uint16)
        loops().decode_varints(*rows, values.data, False, *results)
    except OverflowError:
        values = np.empty(len(data), np.int64)
        loops().decode_varints(*rows, values.data, True, *results)
    return Ragged(narrowed(values[: offsets[-1]]).copy(), offsets), is_too_long.view(bool)
