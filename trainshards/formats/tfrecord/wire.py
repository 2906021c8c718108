"""Protobuf's wire format, for many messages at once."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from trainshards.core.arrays import Array, Ragged
from trainshards.kernels.library import indices, loops

_USUAL_FIELDS = 12  # of a message. With more, the messages are walked twice.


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
    found = np.empty((3, len(at)), np.int64)
    loops().delimited_fields(data.data, indices(at), indices(stops), found.data)
    return found[0], found[1], found[2]


def repeated(data: Array, starts: Array, stops: Array) -> tuple[Spans, Array]:
    """The payloads of field 1, in order, and a flag on each message that holds anything else."""
    is_other = np.zeros(len(starts), np.uint8)
    messages = data.data, indices(starts), indices(stops)
    count, found = _USUAL_FIELDS * len(starts) + 1, np.empty((3, 0), np.int64)
    while count > found.shape[1]:
        found = np.empty((3, count), np.int64)
        count = loops().repeated_fields(*messages, found.data, is_other.data)
    return Spans(*found[:, :count]), is_other.view(bool)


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
