"""Parquet. Arrays are flat lists, with their shape in the field's metadata."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa

from trainshards.core.arrays import Array, offsets_of, take_rows
from trainshards.core.columns import Column, as_declared
from trainshards.core.errors import DamagedFileError
from trainshards.core.profile import narrow_and_profile
from trainshards.formats.base import Format, Reader, Shard, slices, take_from_parts
from trainshards.formats.shard_files import ShardFolder
from trainshards.storage import mapped

# Before widening, so a row group takes up to eight times this in memory.
_ROW_GROUP_BYTES = 4 * 2**20
_BATCH_BYTES = 2**20


class Parquet(Format):
    """Compresses with Zstandard, and gives each page a checksum."""

    name = "parquet"

    def write(self, folder: ShardFolder, shard: Shard, tables: Iterable[pa.Table]) -> None:
        """Widens integers to their declared type. Roles are not stored in the file."""
        import pyarrow.parquet as pq

        columns = [column.bare for column in shard.profile.columns]
        schema = pa.schema([column.field() for column in columns])
        # On lists of tokens, a dictionary and statistics take twice the time and save no room.
        scalars = [column.name for column in columns if not column.shape]
        options = {"use_dictionary": scalars, "write_statistics": scalars, "compression": "zstd"}
        with (
            folder.create(f"{shard.stem}.parquet") as file,
            pq.ParquetWriter(
                pa.PythonFile(file, mode="w"), schema, write_page_checksum=True, **options
            ) as writer,
        ):
            for table in tables:
                for group in slices(table, _ROW_GROUP_BYTES):
                    writer.write_table(as_declared(group, columns))

    def open(self, files: Sequence[Path], columns: Sequence[Column] | None = None) -> Reader:
        """Ignores `columns`, since the file has a schema. Reading checks any page checksums."""
        return _ParquetReader(files[0])


class _ParquetReader(Reader):
    """Parquet cannot give one row, so `take` keeps the row groups that it has decoded."""

    def __init__(self, path: Path) -> None:
        import pyarrow.parquet as pq

        self._path = path
        with self._damage_reported():
            source = pa.BufferReader(mapped(path))
            self._file = pq.ParquetFile(source, pre_buffer=False, page_checksum_verification=True)
        groups = [self._file.metadata.row_group(i) for i in range(self._file.num_row_groups)]
        self._starts = offsets_of([group.num_rows for group in groups])
        self._row_bytes = [1 + group.total_byte_size // max(1, group.num_rows) for group in groups]
        self._decoded: dict[int, pa.Table] = {}
        self.rows = int(self._starts[-1])

    def sizes(self) -> Array:
        return np.repeat(self._row_bytes, np.diff(self._starts))

    def cuts(self) -> Array:
        return self._starts

    def take(self, indices: Array) -> pa.Table:
        return take_from_parts(self._starts, indices, self._take_from_group)

    def _take_from_group(self, group: int, indices: Array) -> pa.Table:
        if group not in self._decoded:
            rows = range(self._starts[group], self._starts[group + 1])
            self._decoded[group] = narrow_and_profile(pa.concat_tables(self.tables(rows)))[0]
        return take_rows(self._decoded[group], indices)

    def tables(self, rows: range | None = None) -> Iterator[pa.Table]:
        rows = range(self.rows) if rows is None else rows
        for group, (start, stop) in enumerate(itertools.pairwise(self._starts.tolist())):
            if max(start, rows.start) >= min(stop, rows.stop):
                continue
            step = min(4096, 1 + _BATCH_BYTES // self._row_bytes[group])
            with self._damage_reported():
                for batch in self._file.iter_batches(step, [group], use_threads=False):
                    first, last = max(rows.start - start, 0), min(rows.stop - start, len(batch))
                    if first < last:
                        yield pa.Table.from_batches([batch.slice(first, last - first)])
                    start += len(batch)

    @contextmanager
    def _damage_reported(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            if getattr(error, "errno", None) or isinstance(error, MemoryError):
                raise
            raise DamagedFileError.at(str(self._path), str(error).strip().rstrip(".")) from error
