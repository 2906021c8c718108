"""Parquet. Arrays are flat lists, with their shape in the field's metadata."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa

from trainshards.errors import DamagedFileError
from trainshards.formats.base import Format, Shard, slices
from trainshards.formats.shard_files import ShardFolder
from trainshards.schema import as_declared

# Before widening, so a row group takes up to eight times this in memory.
_ROW_GROUP_BYTES = 4 * 2**20


class Parquet(Format):
    name = "parquet"

    def write(self, folder: ShardFolder, shard: Shard, tables: Iterable[pa.Table]) -> None:
        import pyarrow.parquet as pq

        columns = shard.profile.columns
        schema = pa.schema([column.field() for column in columns])
        with (
            folder.create(f"{shard.stem}.parquet") as file,
            pq.ParquetWriter(
                pa.PythonFile(file, mode="w"), schema, write_page_checksum=True
            ) as writer,
        ):
            for table in tables:
                for group in slices(table, _ROW_GROUP_BYTES):
                    writer.write_table(as_declared(group, columns))

    def read(self, path: Path) -> Iterator[pa.Table]:
        import pyarrow.parquet as pq

        with open(path, "rb") as file:
            try:
                reader = pq.ParquetFile(file, page_checksum_verification=True)
                for group in range(reader.num_row_groups):
                    yield reader.read_row_group(group, use_threads=False)
            except (pa.ArrowInvalid, OSError) as error:
                raise DamagedFileError.at(str(path), str(error).strip().rstrip(".")) from error
