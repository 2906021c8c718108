"""MindRecord's packing of integer arrays.

A packed row is its element count (u32, big-endian), a 2-bit width code per element (four to a
byte, highest bits first), and each value in 1, 2, 4 or 8 little-endian bytes. Its size in bytes
stands before it, as a u64.
"""

import numpy as np

from trainshards.core.arrays import Array, Ragged, numbers_at, offsets_of
from trainshards.kernels.library import indices, integers, loops, words_of


def pack(rows: Ragged, size_type: str) -> Ragged:
    """Gives a row of bytes for each row: its size, as "<u8" or ">u8", and then the packed row."""
    values = integers(rows.values)
    # Values are stored with a sign, so an unsigned one may take twice its size.
    most = len(values) * min(8, 2 * values.itemsize) + len(values) // 4 + 16 * len(rows.offsets)
    data, offsets = np.empty(most, np.uint8), np.zeros(len(rows.offsets), np.int64)
    is_big_endian = size_type.startswith(">")
    loops().pack_rows(
        values, indices(rows.offsets), is_big_endian, data.data, words_of(data), offsets.data
    )
    return Ragged(data[: offsets[-1]], offsets)


def unpack(data: Array, starts: Array, sizes: Array) -> Ragged:
    """Decodes the packed rows at `data[start:start + size]`. Raises ValueError on damage.

    `data` must also hold the size before each row. The values are int32 if all of them fit that.
    """
    if sizes.min(initial=4) < 4:
        raise ValueError("an integer array has no count")
    counts = numbers_at(data, starts, ">u4")
    if (counts > sizes).any():
        raise ValueError("an integer array is shorter than its count")
    offsets = offsets_of(counts)
    rows = (data.data, words_of(data), indices(starts), indices(sizes), offsets.data)
    try:
        try:
            values: Array = np.empty(offsets[-1], np.int32)
            loops().unpack_rows(*rows, values.data, False)
        except OverflowError:
            values = np.empty(offsets[-1], np.int64)
            loops().unpack_rows(*rows, values.data, True)
    except IndexError:
        raise ValueError("an integer array's widths disagree with its size") from None
    return Ragged(values, offsets)
