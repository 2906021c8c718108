"""Reads an object whose rows cannot be found without all of it, from a copy in the cache."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa

from trainshards.core.arrays import Array
from trainshards.core.errors import JobError
from trainshards.formats.base import Reader
from trainshards.storage.cached_file import CachedFile
from trainshards.storage.stamps import Stamp, stamp_of

R = TypeVar("R")
_readers: "weakref.WeakSet[CopiedReader]" = weakref.WeakSet()


class _Copy(NamedTuple):
    """An open copy, with the stamp that it had when it was checked."""

    path: Path
    stamp: Stamp | None
    reader: Reader

    def is_intact(self) -> bool:
        return stamp_of(self.path) == self.stamp


class CopiedReader(Reader):
    """Passes each call on to the reader of a local copy, which it renews if evicted or damaged."""

    def __init__(self, file: CachedFile, open_copy: Callable[[Path], Reader]) -> None:
        self._file, self._open_copy = file, open_copy
        self._opened: _Copy | None = None
        self.rows = self._with_copy(lambda reader: reader.rows)
        _readers.add(self)

    def sizes(self) -> Array:
        """As its format gives them."""
        return self._with_copy(lambda reader: reader.sizes())

    def take(self, indices: Array) -> pa.Table:
        """As its format gives them."""
        return self._with_copy(lambda reader: reader.take(indices))

    def cells(self, indices: list[int]) -> dict[str, list[Any]]:
        """As its format gives them."""
        return self._with_copy(lambda reader: reader.cells(indices))

    def _with_copy(self, read: Callable[[Reader], R]) -> R:
        copy = self._opened
        if copy and copy.is_intact():
            with suppress(FileNotFoundError, JobError):  # the copy may be at fault, so check it
                return read(copy.reader)
        while True:
            path = self._file.local_copy()
            stamp = stamp_of(path)
            try:
                if stamp:
                    self._opened = copy = _Copy(path, stamp, self._open_copy(path))
                    _close_evicted()
                    return read(copy.reader)
            except (FileNotFoundError, JobError):
                if stamp_of(path) == stamp:  # or else somebody has evicted it just now
                    raise


def _close_evicted() -> None:
    """A file that is mapped keeps its room on the disk."""
    for reader in list(_readers):
        copy = reader._opened
        if copy and not copy.is_intact():
            reader._opened = None
