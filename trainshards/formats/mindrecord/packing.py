"""MindRecord's packing of integer arrays, for many rows at once.

A packed row is its element count (u32, big-endian), a 2-bit width code per element (four to a
byte, highest bits first), and each value in 1, 2, 4 or 8 little-endian bytes.
"""

import numpy as np

from trainshards.arrays import Array, Ragged, gather_ranges, join_rows, offsets_of, value_range

_CODES_IN_BYTE = ((np.arange(256)[:, np.newaxis] >> [6, 4, 2, 0]) & 3).astype(np.uint8)
_WIDTH_OF_BYTE = (1 << _CODES_IN_BYTE).sum(axis=1).astype(np.uint8)
_SIGNED_LIMITS = (2**7, 2**15, 2**31)


def pack(rows: Ragged) -> list[Ragged]:
    """Returns the bytes of each row's count, codes and values. No row may be empty.

    Every value is widened to the batch's widest, and one mask then drops the bytes not needed.
    """
    values, lengths = rows.values, rows.lengths
    low, high = value_range(values)
    limits = [limit for limit in _SIGNED_LIMITS if high >= limit or low < -limit]
    width = 2 ** len(limits)
    magnitudes = values ^ (values >> (8 * values.itemsize - 1)) if low < 0 else values

    codes = np.zeros(len(values), np.uint8)
    keep = np.ones(len(values), f"<u{width}")  # a flag for each byte of each widened value
    for code, limit in enumerate(limits):
        is_wider = (magnitudes >= limit).view(np.uint8)
        codes += is_wider
        further_bytes = int.from_bytes(bytes(2**code) + b"\1" * 2**code, "little")
        keep |= np.multiply(is_wider, further_bytes, dtype=keep.dtype)
    data = values.astype(f"<i{width}").view(np.uint8)
    if limits:
        data = np.compress(keep.view(bool), data)

    spare = -lengths % 4
    aligned = join_rows(
        Ragged(codes, rows.offsets), Ragged.from_lengths(np.zeros(spare.sum(), np.uint8), spare)
    )
    # The product gathers four 2-bit codes, one from each byte, into the top byte.
    code_bytes = (aligned.values.view("<u4") * np.uint32(0x40100401) >> 24).astype(np.uint8)
    code_offsets = aligned.offsets // 4
    sizes = np.add.reduceat(_WIDTH_OF_BYTE.take(code_bytes), code_offsets[:-1], dtype=np.int64)
    return [
        as_bytes(lengths, ">u4"),
        Ragged(code_bytes, code_offsets),
        Ragged.from_lengths(data, sizes - spare),
    ]


def unpack(data: Array, starts: Array, sizes: Array) -> Ragged:
    """Decodes the packed rows at `data[start:start + size]`. Raises ValueError on damage."""
    if (sizes < 4).any():
        raise ValueError("an integer array has no count")
    lengths = numbers_at(data, starts, ">u4")
    code_sizes = (lengths + 3) // 4
    value_sizes = sizes - 4 - code_sizes
    if (value_sizes < lengths).any():
        raise ValueError("an integer array is shorter than its count")
    code_bytes = gather_ranges(data, starts + 4, code_sizes)
    aligned = _CODES_IN_BYTE.view(np.uint32).take(code_bytes.values).view(np.uint8)
    widths = np.uint8(1) << gather_ranges(aligned, code_bytes.offsets[:-1] * 4, lengths).values
    row_offsets, byte_offsets = offsets_of(lengths), offsets_of(widths)
    if not np.array_equal(np.diff(byte_offsets[row_offsets]), value_sizes):
        raise ValueError("an integer array's widths disagree with its size")
    packed = gather_ranges(data, starts + 4 + code_sizes, value_sizes).values
    # Read eight bytes at each value, then shift out the neighbours and extend the sign.
    backed = np.concatenate([packed, np.zeros(8, np.uint8)])
    values = np.ndarray(len(packed), "<i8", backed.data, strides=(1,))[byte_offsets[:-1]]
    excess = np.uint8(64) - (widths << 3)
    values <<= excess
    values >>= excess
    return Ragged(values, row_offsets)


def as_bytes(numbers: Array, dtype: str) -> Ragged:
    """A row of bytes for each number."""
    return Ragged.from_matrix(numbers.astype(dtype)[:, np.newaxis].view(np.uint8))


def numbers_at(data: Array, starts: Array, dtype: str) -> Array:
    width = np.dtype(dtype).itemsize
    return data[starts[:, np.newaxis] + np.arange(width)].view(dtype)[:, 0].astype(np.int64)
