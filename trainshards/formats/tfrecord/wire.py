"""Protobuf's wire format, for many messages at once."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from trainshards.core.arrays import Array, Ragged, narrowed, offsets_of

LONGEST_VARINT = 10


def tag_of(field: int) -> int:
    """Of a length-delimited field."""
    return field << 3 | 2


class Spans(NamedTuple):
    """Where some payloads lie, and which message each belongs to."""

    owners: Array
    starts: Array
    stops: Array


def delimited(data: Array, at: Array, stops: Array) -> tuple[Array, Array, Array]:
    """The tag, start and stop of the field at each place. The tag is 0 if it does not fit."""
    sizes, starts, goes_on = np.zeros(len(at), np.int64), at + 1, np.ones(len(at), bool)
    for shift in (0, 7, 14, 21):
        byte = data.take(starts, mode="clip")
        sizes |= ((byte & 127) * goes_on).astype(np.int64) << shift
        starts += goes_on
        goes_on &= byte >= 128
        if not goes_on.any():
            break
    ends = starts + sizes
    return data.take(at, mode="clip") * (~goes_on & (ends <= stops)), starts, ends


def repeated(data: Array, starts: Array, stops: Array) -> tuple[Spans, Array]:
    """The payloads of field 1, in order, and a flag on each message that holds anything else."""
    is_other = np.zeros(len(starts), bool)
    owners = np.flatnonzero(starts < stops)
    at, found = starts[owners], [np.empty((3, 0), np.int64)]
    while len(owners):
        tags, first, at = delimited(data, at, stops[owners])
        fits = tags == tag_of(1)
        is_other[owners[~fits]] = True
        found.append(np.stack([owners, first, at]))
        goes_on = fits & (at < stops[owners])
        owners, at = owners[goes_on], at[goes_on]
    spans = np.concatenate(found, axis=1)
    order = np.argsort(spans[0], kind="stable")
    return Spans(*spans.take(order[~is_other[spans[0, order]]], axis=1)), is_other


def decode_varints(packed: Ragged) -> tuple[Ragged, Array]:
    """Also flags the rows with a varint that is too long. No row may end inside one."""
    data = packed.values
    none = np.zeros(len(packed.offsets) - 1, bool)
    if data.max(initial=0) < 128:
        return packed, none
    ends = np.flatnonzero(data < 128)
    widths = np.empty_like(ends)
    widths[0] = ends[0] + 1
    np.subtract(ends[1:], ends[:-1], out=widths[1:])
    widest = int(widths.max())
    values = (
        _short_varints(data, ends, widths) if widest <= 4 else _long_varints(data, ends, widths)
    )
    rows = Ragged(narrowed(values), np.searchsorted(ends, packed.offsets))
    return rows, rows.rows_with(widths > LONGEST_VARINT) if widest > LONGEST_VARINT else none


def _short_varints(data: Array, ends: Array, widths: Array) -> Array:
    """Reads the four bytes that end with each, shifts out the strangers, and closes the gaps."""
    backed = np.concatenate([np.zeros(3, np.uint8), data])
    words: Array = np.ndarray(len(data), "<u4", backed.data, strides=(1,))[ends]
    words >>= np.uint8(32) - (widths.astype(np.uint8) << 3)
    words = (words & 0x007F007F) | (words & 0x7F007F00) >> 1
    return (words & 0x3FFF) | (words >> 16) << 14


def _long_varints(data: Array, ends: Array, widths: Array) -> Array:
    """From the last byte, which holds the highest bits, back to the first."""
    values: Array = data.take(ends).astype(np.int64)
    for back in range(1, min(widths.max(), LONGEST_VARINT)):
        longer = np.flatnonzero(widths > back)
        values[longer] = values.take(longer) << 7 | data.take(ends.take(longer) - back) & 127
    return values


def encode_varints(rows: Ragged) -> Ragged:
    """Gives each row's integers as packed varints. A negative one takes ten bytes."""
    values = narrowed(rows.values)
    values = values.astype(np.int64).view(np.uint64) if values.min(initial=0) < 0 else values
    widest = -(-int(values.max(initial=0)).bit_length() // 7)
    if widest <= 1:
        return Ragged(values.astype(np.uint8), rows.offsets)
    groups, widths = [], np.ones(len(values), np.uint8)
    for _ in range(widest):
        rest = values >> values.dtype.type(7)
        goes_on = (rest > 0).view(np.uint8)
        groups.append(values.astype(np.uint8) & 127 | goes_on * np.uint8(128))
        widths += goes_on
        values = rest
    starts = offsets_of(widths)
    packed = np.empty(starts[-1] + widest, np.uint8)
    # Last groups first. One that a number lacks lands on a later number, which then writes over it.
    for place in reversed(range(widest)):
        packed[place:][starts[:-1]] = groups[place]
    return Ragged(packed[: starts[-1]], starts[rows.offsets])


def header(field: int, size: int) -> bytes:
    """The tag and the length that come before a payload of `size` bytes."""
    written = bytearray([tag_of(field)])
    while size > 127:
        written.append(size & 127 | 128)
        size >>= 7
    return bytes([*written, size])


def with_headers(parts: list[Ragged], header_for: Callable[[int], bytes]) -> list[Ragged]:
    """Puts before each row's parts what their size calls for. Rows have few distinct sizes."""
    bounds = sum((part.offsets for part in parts[1:]), parts[0].offsets)
    distinct = pa.array(np.diff(bounds)).dictionary_encode()
    headers = pa.array(map(header_for, distinct.dictionary.to_pylist()), pa.large_binary())
    return [Ragged.from_arrow(headers.take(distinct.indices)), *parts]


def wrapped(field: int, parts: list[Ragged]) -> list[Ragged]:
    """Puts a tag and a length before each row's parts."""
    return with_headers(parts, functools.partial(header, field))
