"""Parquet. Arrays are flat lists, with their shape in the field's metadata."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from trainshards.core.columns import Column, as_declared
from trainshards.formats.base import Format, Reader, Shard, slices
from trainshards.formats.parquet.nesting import nested
from trainshards.formats.parquet.reader import ParquetReader
from trainshards.formats.shard_files import ShardFolder
from trainshards.storage.cached_file import CachedFile

# Before widening, so a row group takes up to eight times this in memory.
_ROW_GROUP_BYTES = 4 * 2**20


@dataclass(frozen=True)
class Parquet(Format):
    """Compresses with Zstandard, and gives each page a checksum.

    Attributes:
        with_structs: Whether columns such as `a.b` become the fields of a struct `a`.
    """

    most_rows_per_group: int | None = None
    with_structs: bool = False

    name = "parquet"
    holds_messages = True

    def write(self, folder: ShardFolder, shard: Shard, tables: Iterable[pa.Table]) -> None:
        """Widens integers to their declared type. Roles are not stored in the file."""
        import pyarrow.parquet as pq

        columns = [column.bare for column in shard.stats.columns]
        empty = pa.schema([column.field() for column in columns]).empty_table()
        schema = nested(empty, shard.stats.columns, self.with_structs).schema
        # On lists of tokens, a dictionary and statistics take twice the time and save no room.
        scalars = [
            column.name for column in columns if not column.shape and column.name in schema.names
        ]
        options = {"use_dictionary": scalars, "write_statistics": scalars, "compression": "zstd"}
        with (
            folder.create(f"{shard.stem}.parquet") as file,
            pq.ParquetWriter(
                pa.PythonFile(file, mode="w"), schema, write_page_checksum=True, **options
            ) as writer,
        ):
            for table in tables:
                for group in slices(table, _ROW_GROUP_BYTES):
                    rows = nested(
                        as_declared(group, columns), shard.stats.columns, self.with_structs
                    )
                    writer.write_table(rows, self.most_rows_per_group)

    def open(self, files: Sequence[Path], columns: Sequence[Column] | None = None) -> Reader:
        """Reading checks any page checksums."""
        return ParquetReader(files[0], columns or ())

    def stream(self, files: Sequence[CachedFile], columns: Sequence[Column] | None) -> Reader:
        """Fetches the footer, and then a row group at a time."""
        return ParquetReader(files[0], columns or ())
