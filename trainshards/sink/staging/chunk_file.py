"""The file format of staged rows: a series of sections, and then an index.

A section is an Arrow stream with some of the rows, or a note such as the chunk's receipt. The index
gives each section's end and CRC, so a range of rows is read and checked without the rest. The CRCs
stand in for an fsync: a file that a crash has damaged is noticed, and made again.
"""

import functools
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from trainshards import storage
from trainshards.core.arrays import Array
from trainshards.core.errors import JobError
from trainshards.storage.checksums import crc32c
from trainshards.storage.locations import Location

_ENTRY_BYTES = 24  # where a section's rows and bytes end, and its CRC


class ChunkFileBuilder:
    """Lays out a file as a list of buffers, without copying what Arrow writes.

    Readers find a section by the numbers of its rows. If `ends` are given, they find it by those
    rising numbers instead, of which each section has one.

    Attributes:
        buffers: The file's content.
        name_ending: What the file's name must end with, for `ChunkFile` to find the index.
    """

    closed = False  # Arrow writes to this object, and asks it as it would a file

    def __init__(
        self, tables: Iterable[pa.Table], notes: Sequence[bytes] = (), ends: Sequence[int] = ()
    ) -> None:
        self.buffers: list[Any] = []
        self._size = self._crc = rows = 0
        entries: list[tuple[int, int, int]] = []
        for section in (*tables, *notes):
            self._crc = 0
            if isinstance(section, bytes):
                self.write(section)
            else:
                with pa.ipc.new_stream(pa.PythonFile(self, mode="w"), section.schema) as writer:
                    writer.write_table(section)
                rows = ends[len(entries)] if ends else rows + section.num_rows
            entries.append((rows, self._size, self._crc))
        index = np.array(entries, "<i8").tobytes()
        self.buffers.append(index)
        # A reader finds the index by the name alone, which saves a request to an object store.
        self.name_ending = f"{self._size:x}-{len(entries):x}-{crc32c(index):08x}"

    def write(self, buffer: Any) -> None:
        """Keeps a reference to the buffer, and adds it to the current section's CRC."""
        self.buffers.append(buffer)
        self._size += len(buffer)
        self._crc = crc32c(buffer, self._crc)


class DamagedChunkError(JobError):
    """A staged chunk is missing or damaged. The next run makes it again."""


class ChunkFile:
    """Reads a staged file. It removes one that is damaged, so that the next run makes it again."""

    def __init__(self, path: Location) -> None:
        self._path = path
        try:
            start, count, crc = (int(field, 16) for field in path.name.split("-")[-3:])
        except ValueError:
            raise self._damaged() from None
        index = self._read(range(start, start + count * _ENTRY_BYTES))
        if crc32c(index) != crc:
            raise self._damaged()
        entries = np.concatenate([[0, 0, 0], index.view("<i8")]).reshape(-1, 3)
        self._rows, self._bytes, self._crcs = entries.T

    def rows(self, start: int, stop: int) -> pa.Table:
        """Reads and checks only the sections that hold these rows. `stop` is exclusive."""
        skipped = start - self._rows[self._section_of(start)]
        return self.sections_over(start, stop).slice(skipped, stop - start)

    def sections_over(self, start: int, stop: int) -> pa.Table:
        """Reads the whole of each section that reaches into this range."""
        sections = self._sections(self._section_of(start), int(np.searchsorted(self._rows, stop)))
        tables = [pa.ipc.open_stream(pa.py_buffer(section)).read_all() for section in sections]
        return pa.concat_tables(tables)

    def _section_of(self, row: int) -> int:
        return int(np.searchsorted(self._rows, row, side="right")) - 1

    def note(self, place_from_end: int) -> bytes:
        """Reads a note, counted from the end of the file: 1 is the last."""
        number = len(self._rows) - 1 - place_from_end
        return self._sections(number, number + 1)[0].tobytes()

    def check(self) -> None:
        """Reads every section, and raises DamagedChunkError if a CRC is wrong."""
        self._sections(0, len(self._rows) - 1)

    def _sections(self, first: int, stop: int) -> list[Array]:
        content = self._read(range(self._bytes[first], self._bytes[stop]))
        sections = np.split(content, self._bytes[first + 1 : stop] - self._bytes[first])
        if list(map(crc32c, sections)) != self._crcs[first + 1 : stop + 1].tolist():
            raise self._damaged()
        return sections

    def _read(self, span: range) -> Array:
        with suppress(FileNotFoundError):
            if len(content := storage.read_range(self._path, span)) == len(span):
                return content
        raise self._damaged()

    def _damaged(self) -> DamagedChunkError:
        storage.remove(self._path)
        return DamagedChunkError(
            f"The staged chunk {self._path} is missing or damaged.\n"
            "Run the command again to make it anew."
        )


@functools.lru_cache(1024)
def open_cached(path: Location) -> ChunkFile:
    """Opens a file, and keeps its index for later reads. The name holds that index's CRC."""
    return ChunkFile(path)
