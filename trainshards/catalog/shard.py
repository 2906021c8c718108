"""Opens one shard, wherever it lies, and notices if its files change while it is read."""

import itertools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa

from trainshards.catalog.origins import Placed
from trainshards.core.arrays import Array, contiguous
from trainshards.core.columns import Column, auxiliary_names, make_table, with_columns
from trainshards.core.display import one_line
from trainshards.core.errors import DamagedFileError, JobError
from trainshards.formats import format_named
from trainshards.formats.base import Reader
from trainshards.formats.plugins import fault_of_reader, is_plug_in, mistake
from trainshards.storage.cached_file import CachedFile
from trainshards.storage.checksums import crc32c_of_file
from trainshards.storage.files import InputFile, Stamp, local_paths, stamp_of
from trainshards.storage.locations import Location

BlockPlace = tuple[Location, int]  # the file with the checksums of a file's blocks, and their start

R = TypeVar("R")
_readers: "weakref.WeakSet[CopiedReader]" = weakref.WeakSet()


def check_file(file: InputFile, checksum: int, copy: Location | None = None) -> None:
    """Reads all of a file, or its copy. Raises DamagedFileError unless it has this CRC-32C."""
    if crc32c_of_file(copy or file.location) != checksum:
        raise DamagedFileError.at(file.path, "its checksum is not the manifest's")


class FileWatch:
    """Checks that a path still has the bytes that it had when `file` was looked up.

    That usually takes one `stat`. If the file's times have changed, as they also do on `chmod`, on
    another machine's copy, or when a job writes the same bytes again, its checksum decides. A file
    without a checksum then counts as changed.
    """

    def __init__(self, file: InputFile, checksum: int | None) -> None:
        self._file, self._path, self._checksum = file, file.path, checksum
        self._accepted: Stamp | None = None

    def check(self, *, is_mapped: bool = False) -> None:
        """Raises DamagedFileError if the file has changed.

        With `is_mapped`, the file may have been removed or replaced since the last check, because
        a memory map goes on showing the old one.
        """
        now = stamp_of(self._path)
        if self._accepted:
            if now == self._accepted:
                return
            if is_mapped and (now is None or now.inode != self._accepted.inode):
                return
        if now is None or not self._has_old_bytes(now):
            raise DamagedFileError(
                f"{one_line(self._path)} changed while it was being read, so its rows may not be "
                "those that were opened.\nOpen the data again, and do not overwrite data in use."
            )
        self._accepted = now

    def _has_old_bytes(self, now: Stamp) -> bool:
        file = self._file
        if now.size != file.size:
            return False
        # Machines that share a file agree on its times, but not always on its inode.
        if str(now.modified_at) == file.version and now.changed_at == file.changed_at:
            return True
        return self._checksum is not None and crc32c_of_file(file.location) == self._checksum


@contextmanager
def unchanged(watches: list[FileWatch]) -> Iterator[None]:
    """Checks the files before and after a block. A change replaces any error that it caused."""
    for watch in watches:
        watch.check()
    try:
        yield
    finally:
        for watch in watches:
            watch.check()


@dataclass(frozen=True)
class StoredShard:
    """A shard's files, with all that is needed to open them in any process.

    Attributes:
        columns: As they were declared. A manifest gives them, as it does the next three.
        rows: The number of rows.
        checksums: The CRC-32C of each file.
        block_places: For each file, where the checksums of its blocks lie.
        cached: Its files and any index, if it is read from a store through the cache.
        as_documents: Whether the sequences of a document, in another tool's files, are one row.
        records: The side file that tells its rows' records, and the number of its first row there.
        origins: The side files with its rows' origins, if its output has such.
        keeps_copies: Whether many processes read all of it at random, as the job `mix` does. They
            then share what is slow to work out, such as decoded Parquet, from the start.
    """

    format: str
    files: tuple[InputFile, ...]
    split: str = "train"
    columns: tuple[Column, ...] | None = None
    rows: int | None = None
    checksums: tuple[int, ...] = ()
    block_places: tuple[BlockPlace | None, ...] = ()
    cached: tuple[CachedFile, ...] = ()
    as_documents: bool = False
    records: tuple[InputFile, int] | None = None
    origins: tuple[Placed, ...] = ()
    keeps_copies: bool = False

    @property
    def path(self) -> str:
        """The path of its first file, by which messages name the shard."""
        return self.files[0].path

    @property
    def size(self) -> int:
        """The bytes of all its files."""
        return sum(file.size for file in self.files)

    @property
    def identity(self) -> str:
        """Tells the shard, as it was when it was found, from any other."""
        return repr((self.files, [file.stamp for file in self.files], self.columns))

    @property
    def is_local(self) -> bool:
        """Whether it lies on this machine, and not in an object store."""
        return self.files[0].is_local

    @property
    def is_ours(self) -> bool:
        """Whether a manifest lists it, and so declares its columns."""
        return self.rows is not None

    def origin_files(self) -> tuple[Placed, ...]:
        """Gives its side files of origins. Raises JobError if it has none."""
        if not self.origins:
            why = (
                "an earlier release began its output, or its rows came from ordinary Beam "
                "transforms"
                if self.is_ours
                else "no manifest of beam-jobs lists it"
            )
            raise JobError(f"{one_line(self.path)} has no origins, since {why}.")
        return self.origins

    def watches(self) -> list[FileWatch]:
        """Makes a watch for each local file. What comes from a store is checked as it arrives."""
        if self.cached or not self.is_local:
            return []
        return [FileWatch(*pair) for pair in itertools.zip_longest(self.files, self.checksums)]

    def open(self, watches: list[FileWatch] | None = None) -> Reader:
        """Opens it. Raises DamagedFileError if a file has changed, or it has too few or many rows.

        Args:
            watches: What `watches` gave, if the caller goes on checking the files as it reads.
        """
        with unchanged(watches or self.watches()):
            return self._open()

    def _open(self) -> Reader:
        format, reader = format_named(self.format), None
        # A copy of a streamed shard would lie outside the cache and its limit.
        if self.keeps_copies or (self.is_local and not self.cached):
            files = self.cached or local_paths(self.files)
            reader = format.open_unpacked(files, self.columns, self.identity, self.keeps_copies)
        if reader is None and self.cached:
            reader = format.stream(self.cached, self.columns)
        if reader is None and self.cached and len(self.files) == 1:
            reader = CopiedReader(self.cached[0], lambda path: self._open_local([path]))
        reader = reader or self._open_local(local_paths(self.files))
        if self.rows not in (None, reader.rows):
            problem = f"it has {reader.rows:,} rows, and its manifest says {self.rows:,}"
            raise DamagedFileError.at(self.path, problem)
        return reader.by_documents() if self.as_documents else reader

    def _open_local(self, paths: list[Path]) -> Reader:
        format = format_named(self.format)
        reader = format.open(paths, self.columns)
        if is_plug_in(format) and (problem := fault_of_reader(reader, self.rows, self.columns)):
            self.check_contents()  # since damage can mislead a sound reader
            raise mistake(format, problem)
        return reader

    def check_contents(self) -> None:
        """Raises DamagedFileError if a file fails its checksum. Foreign shards have none."""
        for file, path, checksum in zip(
            self.files, local_paths(self.files), self.checksums, strict=False
        ):
            check_file(file, checksum, path)

    def as_declared(self, table: pa.Table) -> pa.Table:
        """Undoes what the format did to the columns' order and types. Integers stay narrow."""
        if self.columns is None:
            return table
        arrays = {column: contiguous(table[column.name]) for column in self.columns}
        auxiliary = table.select(auxiliary_names(table))
        declared = {c: a if c.is_integer else a.cast(c.arrow_type) for c, a in arrays.items()}
        return with_columns(auxiliary, declared) if auxiliary.num_columns else make_table(declared)


class _Copy(NamedTuple):
    """An open copy, with the stamp that it had when it was checked."""

    path: Path
    stamp: Stamp | None
    reader: Reader

    def is_intact(self) -> bool:
        return stamp_of(self.path) == self.stamp


class CopiedReader(Reader):
    """Reads an object that cannot be streamed, from a whole copy in the cache.

    It fetches the copy again if that was evicted or damaged.
    """

    def __init__(self, file: CachedFile, open_copy: Callable[[Path], Reader]) -> None:
        self._file, self._open_copy = file, open_copy
        self._opened: _Copy | None = None
        self.rows = self._with_copy(lambda reader: reader.rows)
        _readers.add(self)

    def sizes(self) -> Array:
        """Asks the copy's reader."""
        return self._with_copy(lambda reader: reader.sizes())

    def take(self, indices: Array) -> pa.Table:
        """Asks the copy's reader."""
        return self._with_copy(lambda reader: reader.take(indices))

    def cells(self, indices: list[int]) -> dict[str, list[Any]]:
        """Asks the copy's reader."""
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
    """Drops the readers of evicted copies, since a mapped file keeps its room on the disk."""
    for reader in list(_readers):
        copy = reader._opened
        if copy and not copy.is_intact():
            reader._opened = None
