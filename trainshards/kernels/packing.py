"""MindRecord's packing of integer arrays.

A packed row is its element count (u32, big-endian), a 2-bit width code per element (four to a
byte, highest bits first), and each value in 1, 2, 4 or 8 little-endian bytes.
"""

import numpy as np

from trainshards.core.arrays import (
    Array,
    Ragged,
    as_bytes,
    gather_ranges,
    join_rows,
    numbers_at,
    offsets_of,
)
from trainshards.kernels import library
from trainshards.kernels.library import TOO_NARROW, call, indices, typed

_SHIFTS = np.array([6, 4, 2, 0], np.uint8)
_DISAGREES = "an integer array's widths disagree with its size"


def pack(rows: Ragged, size_type: str) -> Ragged:
    """Gives each row's bytes after their number, whose type is "<u8" or ">u8"."""
    if not library.compiled:
        return _pack_in_numpy(rows, size_type)
    values, kind = typed(rows.values)
    most = len(values) * min(8, 2 * values.itemsize) + len(values) // 4 + 24 * len(rows.offsets)
    data, offsets = np.empty(most, np.uint8), np.empty(len(rows.offsets), np.int64)
    is_big_endian = int(size_type.startswith(">"))
    size = call("pack_rows", values, kind, indices(rows.offsets), is_big_endian, data, offsets)
    assert size >= 0
    return Ragged(data[:size], offsets)


def _pack_in_numpy(rows: Ragged, size_type: str) -> Ragged:
    values = rows.values.astype("<i8")
    codes = np.searchsorted([2**7, 2**15, 2**31], values ^ values >> 63, "right").astype(np.uint8)
    widths = np.uint8(1) << codes
    body = values.view(np.uint8).reshape(-1, 8)[np.arange(8, dtype=np.uint8) < widths[:, None]]
    in_fours = Ragged(codes, rows.offsets).extended(-rows.lengths % 4, 0)
    code_bytes = np.bitwise_or.reduce(in_fours.values.reshape(-1, 4) << _SHIFTS, axis=1)
    packed = join_rows(
        as_bytes(rows.lengths, ">u4"),
        Ragged(code_bytes, in_fours.offsets // 4),
        Ragged(body, offsets_of(widths)[rows.offsets]),
    )
    return join_rows(as_bytes(packed.lengths, size_type), packed)


def unpack(data: Array, starts: Array, sizes: Array) -> Ragged:
    """Decodes the packed rows at `data[start:start + size]`. Raises ValueError on damage."""
    if (sizes < 4).any():
        raise ValueError("an integer array has no count")
    lengths = numbers_at(data, starts, ">u4")
    if (sizes - 4 - (lengths + 3) // 4 < lengths).any():
        raise ValueError("an integer array is shorter than its count")
    offsets = offsets_of(lengths)
    if not library.compiled:
        return Ragged(_unpack_in_numpy(data, starts, sizes, lengths), offsets)
    for dtype in (np.int32, np.int64):
        values: Array = np.empty(offsets[-1], dtype)
        count = call("unpack_rows", data, indices(starts), indices(sizes), values, values.itemsize)
        if count != TOO_NARROW:
            break
    if count < 0:
        raise ValueError(_DISAGREES)
    return Ragged(values, offsets)


def _unpack_in_numpy(data: Array, starts: Array, sizes: Array, lengths: Array) -> Array:
    code_sizes = (lengths + 3) // 4
    code_bytes = gather_ranges(data, starts + 4, code_sizes)
    codes = (code_bytes.values[:, np.newaxis] >> _SHIFTS & 3).ravel()
    widths = np.uint8(1) << gather_ranges(codes, 4 * code_bytes.offsets[:-1], lengths).values
    body = gather_ranges(data, starts + 4 + code_sizes, sizes - 4 - code_sizes)
    if not np.array_equal(offsets_of(widths)[offsets_of(lengths)], body.offsets):
        raise ValueError(_DISAGREES)
    words = np.zeros((len(widths), 8), np.uint8)
    words[np.arange(8, dtype=np.uint8) < widths[:, np.newaxis]] = body.values
    spare_bits = 64 - 8 * widths
    return words.view("<i8")[:, 0] << spare_bits >> spare_bits  # which extends the sign
