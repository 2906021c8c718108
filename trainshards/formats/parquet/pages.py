"""Reads the headers of a column's pages, which tell what decoding them will take."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, BinaryIO, NamedTuple

# Fields of a PageHeader, and the types of Thrift's compact protocol that it uses.
_SIZE, _STORED_SIZE, _DATA, _DICTIONARY, _DATA_V2 = 2, 3, 5, 7, 8
_INTEGERS, _BINARY, _STRUCT = (4, 5, 6), 8, 12
_DICTIONARY_ENCODINGS = (2, 8)


class Page(NamedTuple):
    """`size` is in bytes, unpacked. With `holds_indices`, its values point into the dictionary."""

    size: int
    values: int
    is_dictionary: bool
    holds_indices: bool


def pages_of(stream: BinaryIO, chunk: Any) -> Iterator[Page]:
    """Takes a column chunk's metadata. It ends at a damaged header, which Arrow then reports."""
    position = chunk.dictionary_page_offset or chunk.data_page_offset
    stop = position + chunk.total_compressed_size
    with suppress(LookupError, TypeError, ValueError, OverflowError, RecursionError):
        while 0 < position < stop:
            stream.seek(position)
            header = _struct(stream)
            position = stream.tell() + header[_STORED_SIZE]
            own = header.get(_DATA) or header.get(_DATA_V2) or header[_DICTIONARY]
            is_dictionary, encoding = _DICTIONARY in header, own[4 if _DATA_V2 in header else 2]
            holds_indices = encoding in _DICTIONARY_ENCODINGS and not is_dictionary
            yield Page(int(header[_SIZE]), int(own[1]), is_dictionary, holds_indices)


def _struct(stream: BinaryIO) -> dict[int, Any]:
    """The integers, which are never negative here, and the structs, by their field's number."""
    fields: dict[int, Any] = {}
    number = 0
    while tag := stream.read(1)[0]:
        step, kind = divmod(tag, 16)
        number = number + step if step else _varint(stream) // 2
        if kind in _INTEGERS:
            fields[number] = _varint(stream) // 2
        elif kind == _STRUCT:
            fields[number] = _struct(stream)
        elif kind == _BINARY:
            stream.read(min(_varint(stream), 2**24))  # statistics
        elif kind > 2:  # 1 and 2 are true and false
            raise ValueError("not a page header")
    return fields


def _varint(stream: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = stream.read(1)[0]
        value |= (byte & 127) << shift
        if byte < 128:
            return value
    raise ValueError("not a page header")
