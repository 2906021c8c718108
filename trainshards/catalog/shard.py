"""One shard that a format's reader can open."""

import itertools
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from trainshards.catalog.copied import CopiedReader
from trainshards.catalog.watch import FileWatch, unchanged
from trainshards.core.arrays import contiguous
from trainshards.core.columns import (
    Column,
    auxiliary_names,
    make_table,
    with_columns,
)
from trainshards.core.errors import DamagedFileError
from trainshards.formats import FORMATS
from trainshards.formats.base import Reader
from trainshards.formats.megatron import MegatronReader
from trainshards.storage.cached_file import CachedFile
from trainshards.storage.checksums import crc32c_of_file
from trainshards.storage.files import InputFile, local_paths
from trainshards.storage.locations import Location

BlockPlace = tuple[Location, int]  # the file with the checksums of a file's blocks, and their start


def check_file(file: InputFile, checksum: int, copy: Location | None = None) -> None:
    """Reads all of a file, or its copy. Raises DamagedFileError unless it has this CRC-32C."""
    if crc32c_of_file(copy or file.location) != checksum:
        raise DamagedFileError.at(file.path, "its checksum is not the manifest's")


@dataclass(frozen=True)
class StoredShard:
    """A manifest gives `rows`, `checksums`, `block_places` and the `columns` as they were declared.

    With `cached`, which has its files and any index, it is read through a cache. With
    `as_documents`, the sequences of each document in another tool's Megatron files are one row.
    `records` is the side file that tells its rows' records, with the number of its first row there.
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

    @property
    def path(self) -> str:
        """The path of its first file, by which messages name the shard."""
        return self.files[0].path

    @property
    def is_ours(self) -> bool:
        """Whether a manifest lists it, and so declares its columns."""
        return self.rows is not None

    def watches(self) -> list[FileWatch]:
        """One for each of its local files. What comes from a store is checked as it arrives."""
        if self.cached or not isinstance(self.files[0].location, Path):
            return []
        return [FileWatch(*pair) for pair in itertools.zip_longest(self.files, self.checksums)]

    def open(self, watches: list[FileWatch] | None = None) -> Reader:
        """Raises DamagedFileError if a file has changed, or its rows are not the manifest's.

        Args:
            watches: What `watches` gave, if the caller goes on checking the files as it reads.
        """
        with unchanged(watches or self.watches()):
            return self._open()

    def _open(self) -> Reader:
        format = FORMATS[self.format]
        reader = format.stream(self.cached, self.columns) if self.cached else None
        if reader is None and self.cached and len(self.files) == 1:
            reader = CopiedReader(self.cached[0], lambda path: format.open([path], self.columns))
        reader = reader or format.open(local_paths(self.files), self.columns)
        if self.rows not in (None, reader.rows):
            problem = f"it has {reader.rows:,} rows, and its manifest says {self.rows:,}"
            raise DamagedFileError.at(self.path, problem)
        if self.as_documents and isinstance(reader, MegatronReader):
            return reader.by_documents()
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
