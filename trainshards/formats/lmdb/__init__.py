"""LMDB as CodeGeeX reads it: the keys "0" to "n-1" and "length", and a pickle for each row."""

import errno
import functools
import os
import pickle
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from trainshards.core.arrays import Array, Ragged
from trainshards.core.columns import Column, as_declared, token_column
from trainshards.core.errors import BadRecordError, DamagedFileError
from trainshards.core.rows import rows_from_table, table_from_cells
from trainshards.formats.base import (
    Format,
    Reader,
    Shard,
    batches_of,
    foreign_layout,
)
from trainshards.formats.lmdb.database import (
    check_whole,
    is_lmdb,
    open_database,
    refuse_sub_databases,
    used_bytes,
)
from trainshards.formats.lmdb.records import PickleLoader, load_plain
from trainshards.formats.shard_files import ShardFolder
from trainshards.formats.token_ranges import TokenFormat
from trainshards.storage.files import InputFile

LOCK_FILE = "lock.mdb"


def _is_tuple(columns: Sequence[Column]) -> bool:
    """Whether rows are pickled as `(ids,)` or `(ids, loss_mask)`. Any other row is a dict."""
    others = [column.name for column in columns[1:]]
    return others in ([], ["loss_mask"]) and all(
        c.is_integer and len(c.shape) == 1 for c in columns
    )


def is_lock_file(name: str) -> bool:
    """Whether LMDB gives this name to the lock of a database, in a folder or as a single file."""
    return name == LOCK_FILE or name.endswith("-lock")


class LMDB(Format):
    """Pickles ids, with or without a loss mask, as a tuple, and any other row as a dict."""

    name = "lmdb"
    prefers_one_shard = True
    database_folder = "{}.lmdb"

    def write(self, folder: ShardFolder, shard: Shard, tables: Iterable[pa.Table]) -> None:
        """Writes a folder with data.mdb and an empty lock.mdb. LMDB's errors become OSError."""
        import lmdb

        path, stats = folder.path / self.database_folder.format(shard.stem), shard.stats
        room = 2**24 + 32 * stats.size + (2**12 + 2**9 * len(stats.columns)) * stats.rows
        path.mkdir(parents=True)
        (path / LOCK_FILE).touch()  # CodeGeeX's trainer looks for it
        count = 0
        try:
            # Every release of lmdb reads the older file format.
            options = {"lock": False, "sync": False, "mode": 0o777, "lib_version": 0}
            with lmdb.open(str(path), room, **options) as database:
                for batch in batches_of(tables, 2**21):
                    keys = map(b"%d".__mod__, range(count, count + batch.num_rows))
                    with database.begin(write=True) as writer:
                        values = _pickles(batch, stats.columns)
                        writer.cursor().putmulti(zip(keys, values, strict=True))
                    count += batch.num_rows
                with database.begin(write=True) as writer:
                    writer.put(b"length", b"%d" % count)
        except lmdb.Error as error:
            # LMDB reports the short write on a full disk as an I/O error.
            is_full = isinstance(error, lmdb.DiskError) or not os.statvfs(path).f_bavail
            raise OSError(errno.ENOSPC if is_full else errno.EIO, str(error), str(path)) from error

    def open(self, files: Sequence[Path], columns: Sequence[Column] | None = None) -> Reader:
        """Opens a database. Without a schema, each record is read as the column `input_ids`."""
        return _LMDBReader(str(files[0]), columns)

    def recognizes(self, head: bytes) -> bool:
        """Looks for LMDB's magic number."""
        return is_lmdb(head)

    def is_likely(self, file: InputFile, head: bytes) -> bool:
        """Goes by the extension."""
        return file.name.endswith((".mdb", ".lmdb")) and file.name != LOCK_FILE

    def side_files(self, path: str) -> list[str]:
        """Names the lock of a database that is a folder, and that of one that is a single file."""
        return [os.path.join(os.path.dirname(path), LOCK_FILE), f"{path}-lock"]


class CodeGeeX(TokenFormat, LMDB):
    """LMDB of ids alone, one folder further down, where CodeGeeX's Ascend trainer looks for it."""

    name = "codegeex"
    database_folder = "{}/ids.lmdb"


LMDB_FORMATS = (LMDB.name, CodeGeeX.name)


def _pickles(table: pa.Table, columns: list[Column]) -> Iterator[bytes]:
    is_tuple = _is_tuple(columns)
    # Arrays first, so that the first mention of NumPy is never inside somebody's text.
    ordered = sorted(columns, key=lambda column: not (column.shape and column.is_number))
    table = as_declared(table, ordered)
    if is_tuple and len(columns) == 1:
        # NumPy is slow to pickle an array, and rows of one size differ only in their ids.
        ids = Ragged.from_arrow(table[0])
        for content in ids.to_binary().to_pylist():
            yield content.join(_around_ids(ids.values.dtype, len(content)))
    else:
        has_arrays = bool(ordered[0].shape and ordered[0].is_number)
        for row in rows_from_table(table):
            yield _pickled(tuple(row.values()) if is_tuple else row, has_arrays)


def _pickled(row: Any, has_arrays: bool) -> bytes:
    value = pickle.dumps(row, protocol=3)
    if has_arrays and np.__version__ >= "2":
        value = value.replace(b"cnumpy._core.", b"cnumpy.core.", 1)  # a name that both know
    return value


@functools.lru_cache(2**12)
def _around_ids(dtype: np.dtype[Any], size: int) -> tuple[bytes, bytes]:
    """Gives what comes before and after the ids in the pickle of `(ids,)`, for `size` bytes."""
    content = b"\xff" * size  # a byte that the end of the pickle lacks
    value = _pickled((np.frombuffer(content, dtype),), has_arrays=True)
    start = value.rindex(content)
    return value[:start], value[start + size :]


class _LMDBReader(Reader):
    """Holds no handle between reads, since one would not survive a fork."""

    reopens_files = True

    def __init__(self, path: str, columns: Sequence[Column] | None) -> None:
        self._is_foreign = not columns
        self._path, self._columns = path, columns or [token_column("input_ids")]
        self._loader = PickleLoader("input_ids", keep_mask=len(self._columns) == 2)
        with open_database(path) as database:
            check_whole(path, database)
            if self._is_foreign:
                refuse_sub_databases(path, database)
            with database.begin() as reader:
                self.rows = database.stat()["entries"] - (reader.get(b"length") is not None)
            self._row_bytes = used_bytes(database) // max(1, self.rows)

    def sizes(self) -> Array:
        return np.broadcast_to(self._row_bytes, self.rows)

    def take(self, indices: Array) -> pa.Table:
        with open_database(self._path) as database, database.begin() as reader:
            values = [reader.get(b"%d" % index, b"") for index in indices.tolist()]
        try:
            return table_from_cells(self._columns, [self._cells(value) for value in values])
        except (BadRecordError, ValueError, TypeError, LookupError) as error:
            problem = f"a row near key {indices[0]} is missing or unreadable"
            if self._is_foreign:
                raise foreign_layout(self._path, 'rows of ids under the keys "0" and up') from error
            raise DamagedFileError.at(self._path, problem) from error

    def _cells(self, value: bytes) -> Sequence[Any]:
        if _is_tuple(self._columns):
            return self._loader.load(value)[: len(self._columns)]
        row = load_plain(value)
        return [row[column.name] for column in self._columns]
