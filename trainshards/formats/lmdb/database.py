"""Opens an LMDB file for reading, without letting a damaged one crash the process."""

import itertools
import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trainshards.core.display import one_line, plural
from trainshards.core.errors import DamagedFileError, JobError
from trainshards.storage.files import InputFile, kept_copy

_MAGIC = (0xBEEFC0DE).to_bytes(4, "little")
_SUB_DATABASE_BYTES = 48  # the value under a sub-database's name
_KEYS_TRIED = 1000
_META_PAGES_BYTES = 2**17

# lmdb refuses a second handle on a path, so the threads of a process share one. It is closed as
# soon as nobody reads, because a handle does not survive a fork.
_lock = threading.Lock()
_handles: dict[str, Any] = {}
_readers: Counter[str] = Counter()


def is_lmdb(head: bytes) -> bool:
    """Whether a file starts with LMDB's magic number.

    That number follows the page header, which grew with 64 bits and again in LMDB 1.0.
    """
    return _MAGIC in (head[12:16], head[16:20], head[24:28])


@contextmanager
def open_database(path: str) -> Iterator[Any]:
    """Gives a read-only handle. LMDB's errors in the block become DamagedFileError."""
    import lmdb

    with _lock:
        if path not in _handles:
            _handles[path] = _open(path)
        _readers[path] += 1
    try:
        yield _handles[path]
    except lmdb.Error as error:
        raise DamagedFileError.at(path, str(error)) from error
    finally:
        with _lock:
            _readers[path] -= 1
            if not _readers[path]:
                _handles.pop(path).close()


def local_database(file: InputFile) -> str:
    """Gives the path of a local database, or of a local copy of one in a store.

    Only the part in use is copied, since a sparse file may be a terabyte long.
    """
    if file.is_local:
        return file.path

    def download(folder: Path) -> None:
        file.download(folder / file.name, _META_PAGES_BYTES)
        with open_database(str(folder / file.name)) as database:
            size = used_bytes(database)
        file.download(folder / file.name, size)

    return str(kept_copy(repr(file), file.size, download) / file.name)


def used_bytes(database: Any) -> int:
    """Counts the bytes up to the last page in use, which may be far less than the file's size."""
    return int((database.info()["last_pgno"] + 1) * database.stat()["psize"])


def check_whole(path: str, database: Any) -> None:
    """Raises DamagedFileError if the file is cut short, since reading it would end in SIGBUS."""
    import lmdb.verify

    size, expected = os.path.getsize(path), used_bytes(database)
    if expected <= size:
        return
    # A healthy database is short too if its last pages were freed before they were written.
    try:
        is_cut = bool(lmdb.verify.verify(path, subdir=False))
    except lmdb.verify.VerifyError:
        is_cut = True
    if is_cut:
        raise DamagedFileError.at(path, f"it ends here, and should have {expected:,} bytes", size)


def refuse_sub_databases(path: str, database: Any) -> None:
    """Raises JobError for a named sub-database, whose records would pass for one bad value."""
    import lmdb

    with database.begin(buffers=True) as reader:
        # A name sorts before the row numbers or after them.
        for items in (reader.cursor().iternext(), reader.cursor().iterprev()):
            for key, value in itertools.islice(items, _KEYS_TRIED):
                if len(value) != _SUB_DATABASE_BYTES:
                    continue
                try:
                    inner = database.open_db(bytes(key), reader, create=False)
                except lmdb.Error:
                    continue
                name = bytes(key).decode(errors="backslashreplace")
                raise JobError(
                    f"{one_line(path)} holds the sub-database {name!r}, with "
                    f"{plural(reader.stat(inner)['entries'], 'record')}, and only a main database "
                    "is read.\nCopy its records into a database of their own."
                )


def _open(path: str) -> Any:
    import lmdb

    try:
        return lmdb.open(os.fsencode(path), subdir=False, readonly=True, lock=False, max_dbs=1)
    except lmdb.Error as error:
        if "already open" in str(error):
            raise JobError(
                f"{one_line(path)} is open elsewhere in this process. Close it first."
            ) from error
        with open(path, "rb") as file:
            is_32_bit = file.read(16)[12:] == _MAGIC
        is_other = isinstance(error, lmdb.VersionMismatchError) or "data format v" in str(error)
        if is_32_bit or is_other:
            writer = "a 32-bit build" if is_32_bit else "another version"
            raise JobError(
                f"{one_line(path)} was written by {writer} of LMDB.\n"
                "Copy it with mdb_dump there, and mdb_load here."
            ) from error
        raise DamagedFileError.at(path, str(error).removeprefix(f"{path}: "), 0) from error
