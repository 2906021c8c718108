"""Parquet. Arrays are flat lists, with their shape in the field's metadata."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import pyarrow as pa

from trainshards.core.columns import Column, as_declared
from trainshards.formats.base import Format, Reader, Shard, batches_of
from trainshards.formats.parquet.nesting import nested
from trainshards.formats.parquet.reader import ParquetReader
from trainshards.formats.shard_files import ShardFolder
from trainshards.formats.token_ranges import Stored
from trainshards.storage.cached_file import CachedFile as CachedFile
from trainshards.storage.files import InputFile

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
        """Writes one file, with integers in their declared type. It does not store roles."""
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
            for group in batches_of(tables, _ROW_GROUP_BYTES):
                rows = nested(as_declared(group, columns), shard.stats.columns, self.with_structs)
                writer.write_table(rows, self.most_rows_per_group)

    def open(self, files: Sequence[Stored], columns: Sequence[Column] | None = None) -> Reader:
        """Reads the footer. Rows are then read a row group at a time, and checked if possible."""
        return ParquetReader(files[0], columns or ())

    stream = open

    def recognizes(self, head: bytes) -> bool:
        """Looks for the magic bytes, and for what follows them, since text may start with PAR1."""
        return head.startswith((b"PAR1\x15", b"PAR1\0"))

    def is_likely(self, file: InputFile, head: bytes) -> bool:
        """Goes by the extension, or by the magic bytes alone if the file is not text."""
        return file.name.endswith(".parquet") or (head.startswith(b"PAR1") and b"\0" in head)
