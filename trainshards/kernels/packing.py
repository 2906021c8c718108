"""Rows of integers as bytes: packed as in MindRecord, as protobuf's varints, or pickled.

A packed row of MindRecord is its element count (u32, big-endian), a 2-bit width code per element
(four to a byte, highest bits first), and each value in 1, 2, 4 or 8 little-endian bytes. Its size
in bytes stands before it, as a u64.
"""

from collections.abc import Sequence

import numpy as np

from trainshards.core.arrays import Array, Ragged, narrowed, numbers_at, offsets_of
from trainshards.kernels import library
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


def encode_varints(rows: Ragged) -> Ragged:
    """Gives a row of bytes for each row of integers. A negative integer takes ten bytes."""
    values = narrowed(rows.values)
    if values.dtype == np.uint8 and values.max(initial=0) < 128:
        return Ragged(values, rows.offsets)  # each is its own varint
    widest = min(10, 2 * values.itemsize) if values.dtype.kind == "u" else 10
    data = np.empty(widest * len(values) + 8, np.uint8)
    offsets = np.zeros(len(rows.offsets), np.int64)
    loops().encode_varints(integers(values), indices(rows.offsets), words_of(data), offsets.data)
    return Ragged(data[: offsets[-1]], offsets)


def decode_varints(packed: Ragged) -> tuple[Ragged, Array]:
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


def unpickle_lists(pickles: Sequence[bytes | memoryview]) -> Ragged | None:
    """Gives a row for each pickle, if each is a list of 32-bit integers, or a tuple of one such.

    Otherwise it gives None, and the caller evaluates the pickles. That is also the faster way if
    the loops are not compiled.
    """
    if not library.compiled:
        return None
    data, bounds = b"".join(pickles), offsets_of(list(map(len, pickles)))
    values, offsets = np.empty(len(data) // 2, np.int32), np.zeros_like(bounds)
    try:
        library.compiled.unpickle_rows(data, bounds.data, values.data, offsets.data)
    except (ValueError, IndexError):
        return None
    return Ragged(values[: offsets[-1]], offsets)
