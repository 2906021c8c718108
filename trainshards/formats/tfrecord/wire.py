"""Protobuf's wire format, for many messages at once."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from trainshards.core.arrays import Array, Ragged


def tag_of(field: int) -> int:
    """Gives the tag of a length-delimited field with this number."""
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


def header(field: int, size: int) -> bytes:
    """The tag and the length that come before a payload of `size` bytes."""
    written = bytearray([tag_of(field)])
    while size > 127:
        written.append(size & 127 | 128)
        size >>= 7
    return bytes([*written, size])


def with_headers(parts: list[Ragged], header_for: Callable[[int], bytes]) -> list[Ragged]:
    """Puts a header before each row's parts, made only once for each distinct size."""
    bounds = sum((part.offsets for part in parts[1:]), parts[0].offsets)
    distinct = pa.array(np.diff(bounds)).dictionary_encode()
    headers = pa.array(map(header_for, distinct.dictionary.to_pylist()), pa.large_binary())
    return [Ragged.from_arrow(headers.take(distinct.indices)), *parts]


def wrapped(field: int, parts: list[Ragged]) -> list[Ragged]:
    """Puts a tag and a length before each row's parts."""
    return with_headers(parts, functools.partial(header, field))
