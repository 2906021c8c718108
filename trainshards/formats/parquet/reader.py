"""Reads a Parquet file as a shard, and keeps the row groups that it has decoded."""

import functools
import itertools
import os
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from trainshards import storage
from trainshards.core.arrays import Array, take_rows
from trainshards.core.arrow_types import plain_table, respelled
from trainshards.core.columns import Column, concatenated, make_table
from trainshards.core.forks import lock_that_forks_wait_for
from trainshards.core.stats import narrow_and_measure
from trainshards.core.whole_records import record_among
from trainshards.formats.base import BATCH_BYTES, Reader, Spans, take_from_sections
from trainshards.formats.parquet.decoding import Decoder, errors_explained
from trainshards.formats.parquet.nesting import flattened
from trainshards.formats.sections import Section, cells_from_sections
from trainshards.formats.token_ranges import Stored, path_of

MOST_BYTES = 2**30  # of the decoded row groups that a process keeps
THREADS = min(8, os.cpu_count() or 1)  # that decode row groups side by side
_TAIL_BYTES = 8  # the footer's size and the magic
_DECODED_AT_ONCE = 2**21  # bytes, before the integers are narrowed


class ParquetReader(Reader):
    """Reads a file as a shard. Parquet cannot give one row, so recent row groups are cached."""

    def __init__(self, file: Stored, declared: Sequence[Column] = ()) -> None:
        self._source, self._identity, self._declared = file, object(), declared
        self._path, self._record = path_of(file), record_among(declared)
        with errors_explained(self._path):
            # One map serves all streams, so they show the same file even if it is replaced.
            self._open_stream: Callable[[], Any] = (
                functools.partial(pa.BufferReader, storage.mapped(file))
                if isinstance(file, Path)
                else file.stream
            )
            self._decoder = Decoder(self._path, self._open_stream(), self._open_stream())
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
        row_groups.rows_used += len(indices)
        unread = indices

        def section(group: int) -> Section:
            nonlocal unread
            if found := row_groups.find((self._identity, group)):
                return found
            if len(unread) > 1:
                self._decode_together(self._groups_of(np.array(unread)))
                unread = []
            return self._section(group)

        return cells_from_sections(self._starts.data, indices, section)

    def _groups_of(self, indices: Array) -> list[int]:
        return list(np.unique(np.searchsorted(self._starts, indices, side="right") - 1).tolist())

    def _decode_together(self, groups: list[int]) -> None:
        """Brings row groups into the cache side by side, if it has room for them all."""
        absent = [group for group in groups if not row_groups.find((self._identity, group))]
        if len(absent) > 1 and sum(map(self._size_of, absent)) < MOST_BYTES / 2:
            list(storage.ahead(self._section, absent, THREADS))

    def _size_of(self, group: int) -> int:
        """Gives about the bytes of a row group, before its integers are narrowed."""
        return int(self._decoder.row_bytes[group] * self._decoder.groups[group].num_rows)

    def _section(self, group: int) -> Section:
        return row_groups.get((self._identity, group), lambda: self._decoded(group))

    def _decoded(self, group: int) -> Section:
        """Decodes a row group. Any thread may call it."""
        tables = []
        with errors_explained(self._path):
            decoder = self._decoder.on(self._open_stream(), self._open_stream())
            # Each batch is narrowed while it is in the CPU's cache, so no group is held wide.
            for batch in decoder.batches(group, _DECODED_AT_ONCE):
                table = self._as_columns(pa.Table.from_batches([batch]))
                table = table if self._record else plain_table(table, self._path)
                tables.append(narrow_and_measure(table)[0])
        return Section(concatenated(tables).combine_chunks(), copies=True)

    def spans(self, indices: Array) -> Spans:
        """Gives the bytes of these rows' row groups, and of a local file's footer."""
        spans = [self._span_of(self._decoder.groups[group]) for group in self._groups_of(indices)]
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
    """The row groups that this process has used last. Its readers count the `rows_used`."""

    def __init__(self) -> None:
        self._tables: OrderedDict[Hashable, tuple[Section, int]] = OrderedDict()
        self._size, self._lock = 0, lock_that_forks_wait_for()
        self.rows_used, self._rows_expected = 0, 0.0
        self._has_overflowed = False

    @property
    def is_too_small(self) -> bool:
        """Whether groups are dropped with nearly all their rows unused, as in a large shuffle."""
        return self._has_overflowed and self.rows_used < self._rows_expected

    def find(self, key: Hashable) -> Section | None:
        """Gives a table if it is cached."""
        try:  # each step is atomic, and a lock would cost more than both
            self._tables.move_to_end(key)
            return self._tables[key][0]
        except KeyError:
            return None

    def get(self, key: Hashable, decode: Callable[[], Section]) -> Section:
        """Gives a cached table, or decodes and caches it. The latest stays, however large."""
        if found := self.find(key):
            return found
        section = decode()
        with self._lock:
            # A rank that reads in order uses its share of a group, and a shuffle a row or two.
            rows = section.table.num_rows
            self._rows_expected += max(rows / 64, min(4, rows / 4))
            if key not in self._tables:
                self._tables[key] = section, (size := section.table.nbytes)
                self._size += size
            while self._size > MOST_BYTES and len(self._tables) > 1:
                self._size -= self._tables.popitem(last=False)[1][1]
                self._has_overflowed = True
        return section


row_groups = _Recent()
