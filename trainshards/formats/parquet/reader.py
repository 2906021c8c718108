"""Reads a Parquet file as a shard."""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from trainshards.core.arrays import Array, offsets_of, take_rows
from trainshards.core.arrow_types import plain_table, respelled
from trainshards.core.columns import Column
from trainshards.core.forks import lock_that_forks_wait_for
from trainshards.core.stats import narrow_and_measure
from trainshards.formats.base import BATCH_BYTES, Reader, Spans, take_from_sections
from trainshards.formats.parquet.decoding import Decoder, errors_explained
from trainshards.formats.parquet.nesting import flattened
from trainshards.formats.token_ranges import Stored, path_of
from trainshards.storage import mapped
from trainshards.storage.cached_file import CachedFile

_TAIL_BYTES = 8  # the footer's size and the magic


class ParquetReader(Reader):
    """Reads a file as a shard. Parquet cannot give one row, so recent row groups are cached."""

    def __init__(self, file: Stored, declared: Sequence[Column] = ()) -> None:
        import pyarrow.parquet as pq

        def stream() -> Any:
            return pa.BufferReader(mapped(file)) if isinstance(file, Path) else file.stream()

        self._source, self._identity, self._declared = file, object(), declared
        self._path = path_of(file)
        with errors_explained(self._path):
            self._file = pq.ParquetFile(stream(), pre_buffer=False, page_checksum_verification=True)
            self._decoder = Decoder(self._file, stream())
        groups = [self._file.metadata.row_group(i) for i in range(self._file.num_row_groups)]
        self._starts = offsets_of([group.num_rows for group in groups])
        self._row_bytes = [1 + group.total_byte_size // max(1, group.num_rows) for group in groups]
        self.rows = int(self._starts[-1])

    def check_memory(self) -> None:
        """Raises JobError if reading in order would not stay within the usual memory."""
        self._decoder.check_pages(self._path, range(self._file.num_row_groups))

    def sizes(self) -> Array:
        """Gives each row the average encoded size in its row group."""
        return np.repeat(self._row_bytes, np.diff(self._starts))

    def cuts(self) -> Array:
        """Gives the first row of each row group."""
        return self._starts

    def take(self, indices: Array) -> pa.Table:
        """Reads rows by index. Raises JobError for a column that shards cannot hold."""
        return take_from_sections(self._starts, indices, self._take_from_group)

    def _take_from_group(self, group: int, indices: Array) -> pa.Table:
        def decode() -> pa.Table:
            rows = range(self._starts[group], self._starts[group + 1])
            table = pa.concat_tables(self.tables(rows))
            return narrow_and_measure(plain_table(table, self._path))[0]

        return take_rows(row_groups.get((self._identity, group), decode), indices)

    def extents(self, rows: range) -> list[tuple[CachedFile, range]]:
        """Gives the bytes of all the row groups that these rows reach into."""
        if isinstance(self._source, Path):
            return []
        ends = np.searchsorted(self._starts, [rows[0], rows[-1]], side="right") - 1
        return [(self._source, self._span_of(ends.tolist()))]

    def spans(self, indices: Array) -> Spans:
        """Gives the bytes of the footer, and of these rows' row groups."""
        if not isinstance(self._source, Path):
            return {}
        numbers = np.unique(np.searchsorted(self._starts, indices, side="right") - 1)
        size = self._source.stat().st_size
        footer = range(size - _TAIL_BYTES - self._file.metadata.serialized_size, size)
        spans = [footer, *(self._span_of([number]) for number in numbers.tolist())]
        starts, stops = np.array([(span.start, span.stop) for span in spans]).T
        return {self._path: (starts, stops)}

    def _span_of(self, numbers: list[int]) -> range:
        """Gives the range from the first to the last byte of these row groups."""
        groups = map(self._file.metadata.row_group, numbers)
        chunks = [group.column(n) for group in groups for n in range(group.num_columns)]
        starts = [chunk.dictionary_page_offset or chunk.data_page_offset for chunk in chunks]
        stop = max(at + one.total_compressed_size for at, one in zip(starts, chunks, strict=True))
        return range(min(starts), stop)

    def tables(self, rows: range | None = None) -> Iterator[pa.Table]:
        """Reads in order. A row group is decoded from its start, wherever the rows begin."""
        rows = range(self.rows) if rows is None else rows
        for group, (start, stop) in enumerate(itertools.pairwise(self._starts.tolist())):
            if max(start, rows.start) >= min(stop, rows.stop):
                continue
            step = min(4096, 1 + BATCH_BYTES // self._row_bytes[group])
            with errors_explained(self._path):
                for batch in self._decoder.batches(group, step):
                    first, last = max(rows.start - start, 0), min(rows.stop - start, len(batch))
                    if first < last:
                        table = pa.Table.from_batches([batch.slice(first, last - first)])
                        yield respelled(flattened(table, self._declared))
                    start += len(batch)


MOST_BYTES = 2**30


class _Recent:
    def __init__(self) -> None:
        self._tables: OrderedDict[Hashable, tuple[pa.Table, int]] = OrderedDict()
        self._size, self._lock = 0, lock_that_forks_wait_for()

    def get(self, key: Hashable, decode: Callable[[], pa.Table]) -> pa.Table:
        """Gives a cached table, or decodes and caches it. The latest stays, however large."""
        with self._lock:
            if key in self._tables:
                self._tables.move_to_end(key)
                return self._tables[key][0]
        table = decode()
        with self._lock:
            if key not in self._tables:
                self._tables[key] = table, (size := table.nbytes)
                self._size += size
            while self._size > MOST_BYTES and len(self._tables) > 1:
                self._size -= self._tables.popitem(last=False)[1][1]
        return table


row_groups = _Recent()
