"""Reads from an Arrow file's metadata what its compressed batches will take once unpacked.

PyArrow unpacks a batch whole, and does not tell its size first. The numbers of the fields here are
those of Message.fbs and File.fbs in Arrow's specification.
"""

import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

_HEADER_TYPE, _HEADER, _BODY_BYTES = 1, 2, 3  # of a Message
_DICTIONARY, _BATCH = 2, 3  # types of header, and the lists of a Footer
_DATA = 1  # of a DictionaryBatch
_BUFFERS, _COMPRESSION = 2, 3  # of a RecordBatch
_CONTINUATION = b"\xff" * 4
_END_OF_FILE = len(b"sizeARROW1")
_MOST_METADATA = 2**27


def unpacked_sizes(file: Any, is_stream: bool) -> Iterator[int]:
    """One for each batch or dictionary, which is 0 if it is not compressed.

    It ends at damaged metadata, which PyArrow then reports.
    """
    with suppress(struct.error, ValueError, OverflowError, OSError):
        if is_stream:
            position = 0
            while True:
                size, position = _message_at(file, position)
                yield from size
        for position in _positions(file):
            yield from _message_at(file, position)[0]


class _Table:
    """A table of a FlatBuffer, which the offset at `at` points to."""

    def __init__(self, data: bytes, at: int = 0) -> None:
        self._data = data
        self._start = at + self._read("I", at)
        self._fields = self._start - self._read("i", self._start)

    def place(self, field: int) -> int:
        """Where a field lies, or 0 if it is absent."""
        entry = 4 + 2 * field
        offset = (
            self._read("H", self._fields + entry) if entry < self._read("H", self._fields) else 0
        )
        return offset and self._start + offset

    def number(self, field: int, code: str) -> int:
        return self.place(field) and self._read(code, self.place(field))

    def table(self, field: int) -> "_Table":
        return _Table(self._data, self.place(field))

    def structs(self, field: int, layout: str) -> Iterator[tuple[int, ...]]:
        if not self.place(field):
            return iter(())
        start = self.place(field) + self.number(field, "I") + 4
        size = self._read("I", start - 4) * struct.calcsize(layout)
        return struct.iter_unpack(layout, self._data[start : start + size])

    def _read(self, code: str, at: int) -> int:
        return int(struct.unpack_from(f"<{code}", self._data, at)[0])


def _positions(file: Any) -> list[int]:
    """Those of the messages that the footer lists."""
    file.seek(-_END_OF_FILE, 2)
    (size,) = struct.unpack("<I", file.read(4))
    file.seek(-_END_OF_FILE - size, 2)
    footer = _Table(file.read(size))
    return [block[0] for kind in (_DICTIONARY, _BATCH) for block in footer.structs(kind, "<qqq")]


def _message_at(file: Any, position: int) -> tuple[list[int], int]:
    """The unpacked size of a message, unless it is a schema, and the position of the next."""
    file.seek(position)
    start = file.read(4)
    (size,) = struct.unpack("<I", file.read(4) if start == _CONTINUATION else start)
    message = _Table(file.read(min(size, _MOST_METADATA)))
    body = file.tell()
    end = body + message.number(_BODY_BYTES, "Q")
    kind = message.number(_HEADER_TYPE, "B")
    if kind not in (_DICTIONARY, _BATCH):
        return [], end
    batch = message.table(_HEADER)
    batch = batch.table(_DATA) if kind == _DICTIONARY else batch
    total = 0
    for offset, stored in batch.structs(_BUFFERS, "<qq") if batch.place(_COMPRESSION) else ():
        if stored:  # it starts with its unpacked size, or with -1 if it is stored as it is
            file.seek(body + offset)
            total += max(stored, struct.unpack("<q", file.read(8))[0])
    return [total], end
