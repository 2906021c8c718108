"""Parquet. Arrays are flat lists, with their shape in the field's metadata."""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from trainshards.core.arrays import Array, take_rows
from trainshards.core.arrow_types import plain_table, respelled
from trainshards.core.columns import Column, as_declared, concatenated, make_table
from trainshards.core.errors import JobError
from trainshards.core.forks import lock_that_forks_wait_for
from trainshards.core.stats import narrow_and_measure
from trainshards.core.whole_records import record_among
from trainshards.formats.base import (
    BATCH_BYTES,
    Format,
    Reader,
    Shard,
    Spans,
    batches_of,
    take_from_sections,
)
from trainshards.formats.parquet.decoding import Decoder, errors_explained
from trainshards.formats.parquet.nesting import flattened, nested
from trainshards.formats.sections import Section, cells_from_sections
from trainshards.formats.shard_files import ShardFolder
from trainshards.formats.token_ranges import Stored, path_of
from trainshards.storage import mapped
from trainshards.storage.files import InputFile

# Before widening, so a row group takes up to eight times this in memory.
_ROW_GROUP_BYTES = 4 * 2**20
_TAIL_BYTES = 8  # the footer's size and the magic
MOST_BYTES = 2**30  # of the decoded row groups that a process keeps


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


class ParquetReader(Reader):
    """Reads a file as a shard. Parquet cannot give one row, so recent row groups are cached."""

    def __init__(self, file: Stored, declared: Sequence[Column] = ()) -> None:
        def stream() -> Any:
            return pa.BufferReader(mapped(file)) if isinstance(file, Path) else file.stream()

        self._source, self._identity, self._declared = file, object(), declared
        self._path, self._record = path_of(file), record_among(declared)
        with errors_explained(self._path):
            self._decoder = Decoder(self._path, stream(), stream())
        self._starts = self._decoder.starts
        self.rows = int(self._starts[-1])

    def check_memory(self) -> None:
        """Raises JobError if reading in order would not stay within the usual memory."""
        self._decoder.check_pages(range(len(self._decoder.groups)), self._decoder.schema.names)

    def sizes(self) -> Array:
        """Gives each row the average size in its row group."""
        return np.repeat(self._decoder.row_bytes, np.diff(self._starts))

    def cuts(self) -> Array:
        """Gives the first row of each row group."""
        return self._starts

    def take(self, indices: Array) -> pa.Table:
        """Reads rows by index. Raises JobError for a column that shards cannot hold."""
        return take_from_sections(
            self._starts, indices, lambda group, rows: take_rows(self._section(group).table, rows)
        )

    def cells(self, indices: list[int]) -> dict[str, list[Any]]:
        """Copies the rows out of their decoded row groups."""
        return cells_from_sections(self._starts.data, indices, self._section)

    def _section(self, group: int) -> Section:
        return row_groups.get((self._identity, group), lambda: self._decoded(group))

    def _decoded(self, group: int) -> Section:
        # Each batch is narrowed while it is in the CPU's cache, so the group is never held wide.
        tables = [
            narrow_and_measure(table if self._record else plain_table(table, self._path))[0]
            for table in self.tables(range(self._starts[group], self._starts[group + 1]))
        ]
        return Section(narrow_and_measure(concatenated(tables))[0], copies=True)

    def spans(self, indices: Array) -> Spans:
        """Gives the bytes of these rows' row groups, and of a local file's footer."""
        numbers = np.unique(np.searchsorted(self._starts, indices, side="right") - 1)
        spans = [self._span_of(self._decoder.groups[number]) for number in numbers.tolist()]
        if isinstance(self._source, Path):
            size = self._source.stat().st_size
            spans.append((size - _TAIL_BYTES - self._decoder.file.metadata.serialized_size, size))
        else:  # one request for all, although some writers put metadata between the groups
            spans = [(spans[0][0], spans[-1][1])]
        starts, stops = np.array(spans).T
        return {self._path: (starts, stops)}

    def _span_of(self, group: Any) -> tuple[int, int]:
        """Gives the start and the stop of a row group's bytes."""
        chunks = list(map(group.column, range(group.num_columns)))
        starts = [chunk.dictionary_page_offset or chunk.data_page_offset for chunk in chunks]
        stop = max(at + one.total_compressed_size for at, one in zip(starts, chunks, strict=True))
        return min(starts), stop

    def tables(self, rows: range | None = None) -> Iterator[pa.Table]:
        """Reads in order. A row group is decoded from its start, wherever the rows begin."""
        rows = range(self.rows) if rows is None else rows
        for group, (start, stop) in enumerate(itertools.pairwise(self._starts.tolist())):
            if max(start, rows.start) >= min(stop, rows.stop):
                continue
            with errors_explained(self._path):
                for batch in self._decoder.batches(group, BATCH_BYTES):
                    first, last = max(rows.start - start, 0), min(rows.stop - start, len(batch))
                    if first < last:
                        table = pa.Table.from_batches([batch.slice(first, last - first)])
                        yield self._as_columns(table)
                    start += len(batch)

    def _as_columns(self, table: pa.Table) -> pa.Table:
        if self._record:
            return make_table({self._record: table.to_struct_array()})
        return respelled(flattened(table, self._declared))


class _Recent:
    def __init__(self) -> None:
        self._tables: OrderedDict[Hashable, tuple[Section, int]] = OrderedDict()
        self._size, self._lock = 0, lock_that_forks_wait_for()

    def get(self, key: Hashable, decode: Callable[[], Section]) -> Section:
        """Gives a cached table, or decodes and caches it. The latest stays, however large."""
        with self._lock:
            if key in self._tables:
                self._tables.move_to_end(key)
                return self._tables[key][0]
        section = decode()
        with self._lock:
            if key not in self._tables:
                self._tables[key] = section, (size := section.table.nbytes)
                self._size += size
            while self._size > MOST_BYTES and len(self._tables) > 1:
                self._size -= self._tables.popitem(last=False)[1][1]
        return section


row_groups = _Recent()
