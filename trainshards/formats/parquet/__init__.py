"""Parquet. Arrays are flat lists, with their shape in the field's metadata."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import pyarrow as pa

from trainshards.core.columns import Column, as_declared
from trainshards.core.errors import JobError
from trainshards.core.whole_records import record_among
from trainshards.formats.base import BATCH_BYTES, Format, Reader, Shard, batches_of, slices
from trainshards.formats.parquet.nesting import nested
from trainshards.formats.parquet.reader import ParquetReader
from trainshards.formats.parquet.unpacked import UnpackedParquet
from trainshards.formats.shard_files import ShardFolder
from trainshards.formats.token_ranges import Stored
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
    writes_early = True
    holds_messages = True
    is_slow_to_write = True

    def write(self, folder: ShardFolder, shard: Shard, tables: Iterable[pa.Table]) -> None:
        """Writes one file, with integers in their declared type. It does not store roles."""
        import pyarrow.parquet as pq

        if record := record_among(shard.stats.columns):
            return _write_records(folder, shard, record, tables)
        columns = [column.bare for column in shard.stats.columns]
        empty = pa.schema([column.field() for column in columns]).empty_table()
        schema = nested(empty, shard.stats.columns, self.with_structs).schema
        # On lists, statistics take time and help nobody.
        scalars = [
            column.name for column in columns if not column.shape and column.name in schema.names
        ]
        # A dictionary leaves Zstandard a quarter of the bytes of the ids, and so it is faster to
        # write and to read. Small row groups repeat too few ids for that.
        ids = [f"{c.name}.list.element" for c in columns if c.shape and c.is_integer]
        indexed = scalars if self.most_rows_per_group else scalars + ids
        options = {"use_dictionary": indexed, "write_statistics": scalars, "compression": "zstd"}
        with (
            folder.create(f"{shard.stem}.parquet") as file,
            pq.ParquetWriter(
                pa.PythonFile(file, mode="w"), schema, write_page_checksum=True, **options
            ) as writer,
        ):
            for group in batches_of(tables, _ROW_GROUP_BYTES):
                # Small arrays reuse the last group's memory, and a large one would be mapped anew.
                pieces = pa.concat_tables(slices(group, BATCH_BYTES))
                rows = nested(as_declared(pieces, columns), shard.stats.columns, self.with_structs)
                writer.write_table(rows, self.most_rows_per_group)

    def open(self, files: Sequence[Stored], columns: Sequence[Column] | None = None) -> Reader:
        """Reads the footer. Rows are then read a row group at a time, and checked if possible."""
        return ParquetReader(files[0], columns or ())

    stream = open

    def open_unpacked(
        self, files: Sequence[Stored], columns: Sequence[Column] | None, identity: str, now: bool
    ) -> Reader:
        """Reads the footer. The copy holds the decoded row groups."""
        return UnpackedParquet(files[0], columns or (), identity, now)

    def recognizes(self, head: bytes) -> bool:
        """Looks for the magic bytes, and for what follows them, since text may start with PAR1."""
        return head.startswith((b"PAR1\x15", b"PAR1\0"))

    def is_likely(self, file: InputFile, head: bytes) -> bool:
        """Goes by the extension, or by the magic bytes alone if the file is not text."""
        return file.name.endswith(".parquet") or (head.startswith(b"PAR1") and b"\0" in head)


def _write_records(
    folder: ShardFolder, shard: Shard, record: Column, tables: Iterable[pa.Table]
) -> None:
    """Writes whole records as the rows that they were."""
    import pyarrow.parquet as pq

    schema, options = record.struct_schema, {"compression": "zstd", "write_page_checksum": True}
    try:
        with (
            folder.create(f"{shard.stem}.parquet") as file,
            pq.ParquetWriter(pa.PythonFile(file, mode="w"), schema, **options) as writer,
        ):
            for group in batches_of(tables, _ROW_GROUP_BYTES):
                writer.write_table(pa.table(group[record.name].flatten(), schema=schema))
    except pa.ArrowNotImplementedError as error:
        raise JobError(f"Parquet cannot hold these records: {error}") from None
