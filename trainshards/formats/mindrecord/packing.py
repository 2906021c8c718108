"""MindRecord's packing of integer arrays, for many rows at once.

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
    value_range,
)

_CODES_IN_BYTE = ((np.arange(256)[:, np.newaxis] >> [6, 4, 2, 0]) & 3).astype(np.uint8)
_WIDTH_OF_BYTE = (1 << _CODES_IN_BYTE).sum(axis=1).astype(np.uint8)
_WIDTHS_IN_BYTE = (np.uint8(1) << _CODES_IN_BYTE).view(np.uint32)[:, 0]
_SIGNED_LIMITS = (2**7, 2**15, 2**31)
_MIN_PADDED_WIDTH = 256
_LOW_BYTES = np.array([2**8 - 1, 2**16 - 1, 2**32 - 1, 2**64 - 1], np.uint64)


def pack(rows: Ragged) -> list[Ragged]:
    """Returns the parts of each row's bytes, to be joined. No row may be empty."""
    low, high = value_range(rows.values)
    limits = [limit for limit in _SIGNED_LIMITS if high >= limit or low < -limit]

    def encode(values: Array) -> Array:
        words = values.astype(f"<u{2 ** len(limits)}")
        if not limits:
            return words
        codes = _width_codes(values, limits, low)
        if low < 0:
            words &= _LOW_BYTES.astype(words.dtype).take(codes)
        widths = codes + np.uint8(1) + (codes >> 1) if len(limits) < 3 else np.uint8(1) << codes
        return _back_to_back(words, widths)

    code_bytes, sizes = _four_to_a_byte(
        Ragged(_width_codes(rows.values, limits, low), rows.offsets)
    )
    parts = [as_bytes(rows.lengths, ">u4"), code_bytes]
    padding = _padding_lengths(rows) if limits else None
    if padding is None:
        return [*parts, Ragged.from_lengths(encode(rows.values), sizes)]
    # Padding is often half of all values, and needs encoding only once.
    pad = encode(rows.values[rows.offsets[1:][[padding.argmax()]] - 1]).tobytes()
    starts, lengths = np.append(rows.offsets[:-1], 0), rows.lengths - padding
    # Some spare values at the end save `_back_to_back` a copy.
    body = gather_ranges(rows.values, starts, np.append(lengths, -lengths.sum() % 4)).values
    body_sizes = sizes - padding * len(pad)
    tail = np.frombuffer(pad * int(padding.sum()), np.uint8)
    return [
        *parts,
        Ragged.from_lengths(encode(body)[: body_sizes.sum()], body_sizes),
        Ragged.from_lengths(tail, padding * len(pad)),
    ]


def _width_codes(values: Array, limits: list[int], low: int) -> Array:
    magnitudes = values ^ (values >> (8 * values.itemsize - 1)) if low < 0 else values
    codes = np.zeros(len(values), np.uint8)
    for limit in limits:
        codes += (magnitudes >= limit).view(np.uint8)
    return codes


def _four_to_a_byte(codes: Ragged) -> tuple[Ragged, Array]:
    """Returns each row's code bytes, and the size of its values."""
    spare = -codes.lengths % 4
    aligned = join_rows(codes, Ragged.from_lengths(np.zeros(spare.sum(), np.uint8), spare))
    # The product gathers four 2-bit codes, one from each byte, into the top byte.
    packed = (aligned.values.view("<u4") * np.uint32(0x40100401) >> 24).astype(np.uint8)
    offsets = aligned.offsets // 4
    sizes = np.add.reduceat(_WIDTH_OF_BYTE.take(packed), offsets[:-1], dtype=np.int64)
    return Ragged(packed, offsets), sizes - spare


def _padding_lengths(rows: Ragged) -> Array | None:
    """How often each row ends in the pad: the commonest last value of long, equal rows."""
    lengths = rows.lengths
    width = int(lengths[0])
    if width < _MIN_PADDED_WIDTH or (lengths != width).any():
        return None
    last_values, counts = np.unique(rows.values[width - 1 :: width], return_counts=True)
    # NumPy strips the trailing zeros of a byte string, faster than any other search from the end.
    bodies = (rows.values != last_values[counts.argmax()]).view(f"S{width}").tolist()
    padding = width - np.array([len(body) for body in bodies])
    return padding if padding.sum() > len(rows.values) // 8 else None


def _back_to_back(words: Array, widths: Array) -> Array:
    """Joins the low `width` bytes of each word, whose other bytes are zero.

    Neighbours merge until they fill eight bytes. Each is then stored whole where it starts, and
    the next overwrites its unused end. That takes half the time of a mask over the bytes.
    """
    if spare := -len(words) % 4:
        words, widths = (np.append(a, np.zeros(spare, a.dtype)) for a in (words, widths))
    while words.itemsize < 8:
        bits = 8 * words.itemsize
        pairs, pair_widths = words.view(f"<u{bits // 4}"), widths.view("<u2")
        first_widths = pair_widths.astype(np.uint8)
        words = pairs >> pairs.dtype.type(bits)
        words <<= first_widths * np.uint8(8)
        words |= pairs & pairs.dtype.type(2**bits - 1)
        widths = first_widths + (pair_widths >> 8).astype(np.uint8)
    starts = offsets_of(widths)
    data = np.empty(starts[-1] + 8, np.uint8)
    np.ndarray(starts[-1] + 1, "<u8", data.data, strides=(1,))[starts[:-1]] = words
    return data[:-8]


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
    aligned = _WIDTHS_IN_BYTE.take(code_bytes.values).view(np.uint8)
    widths = gather_ranges(aligned, code_bytes.offsets[:-1] * 4, lengths).values
    row_offsets, byte_offsets = offsets_of(lengths), offsets_of(widths)
    if not np.array_equal(np.diff(byte_offsets[row_offsets]), value_sizes):
        raise ValueError("an integer array's widths disagree with its size")
    packed = gather_ranges(data, starts + 4 + code_sizes, value_sizes).values
    backed = np.concatenate([np.zeros(8, np.uint8), packed])
    return Ragged(_values_ending_at(backed, byte_offsets[1:], widths), row_offsets)


def unpack_one(data: Array, start: int, size: int) -> Array:
    """`unpack` for one long row, in a tenth of the calls. Eight bytes must come before it."""
    length = int.from_bytes(data.data[start : start + 4], "big")
    first, stop = start + 4 + (length + 3) // 4, start + size
    if not 0 < length <= stop - first:
        raise ValueError("an integer array is shorter than its count")
    widths = _WIDTHS_IN_BYTE.take(data[start + 4 : first]).view(np.uint8)[:length]
    ends = np.cumsum(widths, dtype=np.intp)
    if ends[-1] != stop - first:
        raise ValueError("an integer array's widths disagree with its size")
    return _values_ending_at(data[first - 8 : stop], ends, widths)


def _values_ending_at(backed: Array, ends: Array, widths: Array) -> Array:
    """The eight bytes that end with a value have it at the top, so one shift extends its sign."""
    values: Array = np.ndarray(len(backed) - 7, "<i8", backed.data, strides=(1,))[ends]
    values >>= np.uint8(64) - (widths << 3)
    return values
