"""The side file that tells which record each row of conversations came from.

A template may make several rows of one conversation, and a shuffle parts them. With this file, a
mixture still takes whole records, and a later split still keeps a prompt's answers together.
"""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from trainshards.catalog.shard import StoredShard
from trainshards.core.arrays import Array, Ragged, gather_ranges
from trainshards.core.chunk import Chunk
from trainshards.core.columns import Column, auxiliary, with_columns
from trainshards.core.permutation import rows_at
from trainshards.formats.base import Format, Reader, Shard
from trainshards.formats.shard_files import ShardFolder

# For each row: the hashes of its record's first question and of the whole record, its place among
# that record's rows, and the number of tokens in the longest of them.
OPENING, KEY, PLACE, LONGEST = range(4)
_WIDTH = 4
RECORD = Column(auxiliary("record"), "int64", (_WIDTH,))


class RecordsFile(Format):
    """Four little-endian int64 for each row of a split, in the rows' order."""

    name = "records"
    is_beside_shards = True

    def takes(self, column: str) -> bool:
        """Takes only the auxiliary column RECORD."""
        return column == RECORD.name

    def write(self, folder: ShardFolder, shard: Shard, tables: Iterable[pa.Table]) -> None:
        """The file has no header."""
        with folder.create(f"{shard.stem}.i64") as file:
            for table in tables:
                file.write(Ragged.from_arrow(table[RECORD.name]).values.astype("<i8"))

    def open(self, files: Sequence[Path], columns: Sequence[Column] | None = None) -> Reader:
        """It is no shard, so `read_records` reads it."""
        raise NotImplementedError


def read_records(shard: StoredShard, rows: range) -> Array:
    """The entries for some rows of a shard that has them, as a matrix."""
    assert shard.records
    file, first = shard.records
    with file.open() as stream:
        stream.seek(8 * _WIDTH * (first + rows.start))
        return np.frombuffer(stream.read(8 * _WIDTH * len(rows)), "<i8").reshape(len(rows), _WIDTH)


def records_in(table: pa.Table) -> Array | None:
    """The entries of its rows, if it has them."""
    if RECORD.name not in table.column_names:
        return None
    return Ragged.from_arrow(table[RECORD.name]).values.astype(np.int64).reshape(-1, _WIDTH)


def with_records(chunk: Chunk, entries: Array) -> Chunk:
    """Adds the entries to the rows, and groups these for a split by their first questions."""
    table = with_columns(chunk.table, {RECORD: Ragged.from_matrix(entries).to_arrow()})
    places = replace(chunk.places, group_hashes=entries[:, OPENING].astype(np.uint64))
    return replace(chunk, table=table, places=places)


class RecordOrder:
    """A seeded order of a data set's rows, in which those of one record follow one another.

    Attributes:
        count: The number of records. Copies of a record count as several.
    """

    def __init__(self, entries: Array, seed: int) -> None:
        keys, places = entries[:, KEY], entries[:, PLACE]
        # The nth copy of each of a record's rows belongs to the nth copy of the record.
        alike = np.lexsort((places, keys))
        firsts = _starts_of_runs(keys[alike], places[alike])
        copies = np.empty(len(keys), np.int64)
        copies[alike] = np.arange(len(keys)) - np.repeat(firsts, np.diff(firsts, append=len(keys)))
        self._rows, self._seed = np.lexsort((places, copies, keys)), seed
        self._starts = _starts_of_runs(keys[self._rows], copies[self._rows])
        self.count = len(self._starts)

    def rows_at(self, ranks: Array) -> Array:
        """The rows at these places of the order, which begins anew after each epoch."""
        epochs, within = np.divmod(ranks, len(self._rows))
        rows = np.empty(len(ranks), np.int64)
        for epoch in np.unique(epochs).tolist():
            rows[epochs == epoch] = _epoch(self, epoch)[within[epochs == epoch]]
        return rows


@functools.lru_cache(64)
def _epoch(order: RecordOrder, number: int) -> Array:
    records = rows_at(number * order.count + np.arange(order.count), order.count, order._seed)
    sizes = np.diff(order._starts, append=len(order._rows))
    return gather_ranges(order._rows, order._starts[records], sizes[records]).values


def _starts_of_runs(*columns: Array) -> Array:
    changes = np.logical_or.reduce([column[1:] != column[:-1] for column in columns])
    return np.flatnonzero(np.append(True, changes))
