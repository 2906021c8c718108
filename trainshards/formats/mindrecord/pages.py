"""Lays MindRecord's records out in pages, and keeps the SQLite index of where each row lies."""

import errno
import itertools
import os
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from trainshards.core.arrays import Array, Ragged
from trainshards.core.forks import lock_that_forks_wait_for
from trainshards.formats.mindrecord.header import Header
from trainshards.formats.shard_files import ShardFile

_COLUMNS = (
    "PAGE_ID_RAW",
    "PAGE_OFFSET_RAW",
    "PAGE_OFFSET_RAW_END",
    "ROW_GROUP_ID",
    "PAGE_ID_BLOB",
    "PAGE_OFFSET_BLOB",
    "PAGE_OFFSET_BLOB_END",
)
# Many rows to a statement halve the cost. Old SQLite builds take 999 parameters.
_ROWS_PER_INSERT = 100

_reading = lock_that_forks_wait_for()  # a child would inherit SQLite's mutexes locked


def read_places(content: bytes) -> Array:
    """Reads a sound index into six rows: the page, start and end of raw records, then of blobs."""
    names = ", ".join(name for name in _COLUMNS if name != "ROW_GROUP_ID")
    with tempfile.NamedTemporaryFile() as file:  # Python 3.10's SQLite reads only files
        file.write(content)
        file.flush()
        with _reading, closing(sqlite3.connect(file.name)) as database:
            rows = database.execute(f"SELECT {names} FROM INDEXES ORDER BY ROW_ID")
            return np.fromiter(itertools.chain.from_iterable(rows), np.int64).reshape(-1, 6).T


class IndexWriter:
    """Writes `DATA_PATH.db`, which is whole only after `finish`. Disk failures raise OSError."""

    def __init__(self, data_path: Path) -> None:
        self._path = f"{data_path}.db"
        with self._disk_errors():
            self._database = sqlite3.connect(self._path)
            # The sink syncs the finished file, and throws an unfinished one away.
            self._database.executescript(f"""
                PRAGMA journal_mode=OFF;
                PRAGMA synchronous=OFF;
                CREATE TABLE SHARD_NAME(NAME TEXT NOT NULL);
                CREATE TABLE INDEXES(ROW_ID INTEGER PRIMARY KEY,
                    {", ".join(f"{name} INT NOT NULL" for name in _COLUMNS)});
            """)
            self._database.execute("INSERT INTO SHARD_NAME VALUES(?)", [data_path.name])
            # SQLite numbers a row one past the last, so this placeholder makes it start at 0.
            self._database.execute(f"INSERT INTO INDEXES VALUES(-1{',0' * len(_COLUMNS)})")

    def close(self) -> None:
        """Closes the database, finished or not."""
        self._database.close()

    def add(self, *places: Array | int) -> None:
        """Indexes the next rows. For each of `_COLUMNS`, it takes an array or one value for all."""
        # Parameters are the slow part, so SQLite numbers the rows, and constants are spelled out.
        cells = ("?" if np.ndim(one) else str(one) for one in places)
        one_row = f"(NULL,{','.join(cells)})"
        rows = np.stack([one for one in places if np.ndim(one)], axis=1)
        whole = len(rows) - len(rows) % _ROWS_PER_INSERT
        for some, at_once in ((rows[:whole], _ROWS_PER_INSERT), (rows[whole:], 1)):
            if len(some):
                statement = f"INSERT INTO INDEXES VALUES {','.join([one_row] * at_once)}"
                parameters = some.reshape(-1, at_once * rows.shape[1]).tolist()
                with self._disk_errors():
                    self._database.executemany(statement, parameters)

    def finish(self) -> None:
        """Commits the rows."""
        with self._disk_errors():
            self._database.execute("DELETE FROM INDEXES WHERE ROW_ID = -1")
            self._database.commit()

    @contextmanager
    def _disk_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            if "disk is full" in str(error):  # Python 3.10 gives no error code
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), self._path) from error
            raise OSError(errno.EIO, str(error), self._path) from error


@dataclass
class _Page:
    page_id: int
    page_type: str
    page_type_id: int
    shard_id: int
    start_row_id: int = 0
    end_row_id: int = 0
    page_size: int = 0  # the bytes in use
    row_group_ids: list[dict[str, int]] = field(default_factory=list)


class PageWriter:
    """Writes one data file and its index.

    A row group is one blob page, and a stretch of one raw page. A group ends when either page is
    full, so memory use does not grow with the file and batch sizes do not show in the bytes. A page
    that begins with a record larger than itself takes the room of as many page ids as that needs.
    """

    def __init__(self, file: ShardFile, index: IndexWriter, header: Header) -> None:
        self._file, self._index, self._header = file, index, header
        self._pages: list[_Page] = []
        self._rows = self._groups = self._bytes_saved = 0
        self._next_id = header.first_page
        self._room: dict[int, int] = {}  # in bytes, by a page's id

    def finish(self) -> None:
        """Writes the header, which lists the pages, and commits the index."""
        pages = [dict(sorted(vars(page).items())) for page in self._pages]
        self._file.seek(0)
        self._file.write(self._header.to_bytes(pages, self._bytes_saved))
        self._index.finish()

    def append(self, blobs: Ragged, raws: Ragged, bytes_saved: int) -> None:
        """Takes a blob record and a raw record for each row, and starts pages as they fill."""
        self._bytes_saved += bytes_saved
        start, rows = 0, len(blobs.offsets) - 1
        if rows and not self._pages:
            # The raw page comes first, so that the file ends with a blob page and no hole.
            self._raw = self._add_page("RAW_DATA", 0, raws, 0)
            self._blob = self._start_group(blobs, 0)
        while start < rows:
            raw_stop = self._rows_that_fit(self._raw, raws, start)
            stop = min(raw_stop, self._rows_that_fit(self._blob, blobs, start))
            if stop > start:
                self._write_rows(blobs, raws, start, stop)
                start = stop
                continue
            if raw_stop == start:
                self._raw = self._add_page("RAW_DATA", self._raw.page_id + 1, raws, start)
            self._blob = self._start_group(blobs, start)

    def _rows_that_fit(self, page: _Page, records: Ragged, start: int) -> int:
        limit = records.offsets[start] + self._room[page.page_id] - page.page_size
        return int(np.searchsorted(records.offsets, limit, side="right")) - 1

    def _write_rows(self, blobs: Ragged, raws: Ragged, start: int, stop: int) -> None:
        at_raw = self._write_records(self._raw, raws, start, stop)
        at_blob = self._write_records(self._blob, blobs, start, stop)
        raw = self._raw.page_id, at_raw[:-1], at_raw[1:]
        blob = self._blob.page_id, at_blob[:-1], at_blob[1:]
        self._index.add(*raw, self._blob.page_type_id, *blob)
        self._rows += stop - start
        self._blob.end_row_id = self._rows

    def _write_records(self, page: _Page, records: Ragged, start: int, stop: int) -> Array:
        """Returns the records' offsets in the page, and the offset just past them."""
        bounds = records.offsets[start : stop + 1]
        self._file.seek(self._header.page_start(page.page_id) + page.page_size)
        self._file.write(records.values[bounds[0] : bounds[-1]].data)
        offsets: Array = bounds - bounds[0] + page.page_size
        page.page_size = int(offsets[-1])
        return offsets

    def _start_group(self, blobs: Ragged, first: int) -> _Page:
        self._raw.row_group_ids.append({"id": self._groups, "offset": self._raw.page_size})
        page = self._add_page("BLOB_DATA", self._groups, blobs, first)
        page.start_row_id = page.end_row_id = self._rows
        page.row_group_ids.append({"id": 0, "offset": 0})
        self._groups += 1
        return page

    def _add_page(self, page_type: str, page_type_id: int, records: Ragged, first: int) -> _Page:
        """Begins a page that has room for the record `first`."""
        size = int(records.offsets[first + 1] - records.offsets[first])
        span = max(self._header.page_span, -(-size // self._header.page_size))
        self._pages.append(_Page(self._next_id, page_type, page_type_id, self._header.shard_id))
        self._room[self._next_id] = span * self._header.page_size
        self._next_id += span
        return self._pages[-1]
