"""The side file that tells which record each row of conversations came from.

A template may make several rows of one conversation, and a shuffle parts them. With this file, a
mixture still takes whole records, and a later split still keeps a prompt's answers together.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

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
_BLOCK_ROWS, _MOST_ROWS_KEPT = 2**12, 2**23
RECORD = auxiliary("record", "int64", (_WIDTH,))


class RecordsFile(Format):
    """Four little-endian int64 for each row of a split, in the rows' order."""

    name = "records"
    is_beside_shards = True

    def takes(self, column: Column) -> bool:
        """Takes only the auxiliary column RECORD."""
        return column == RECORD

    def write(self, folder: ShardFolder, shard: Shard, tables: Iterable[pa.Table]) -> None:
        """Writes the entries one after another, without a header."""
        with folder.create(f"{shard.stem}.i64") as file:
            for table in tables:
                file.write(Ragged.from_arrow(table[RECORD.name]).values.astype("<i8"))

    def open(self, files: Sequence[Path], columns: Sequence[Column] | None = None) -> Reader:
        """Is never called, since the file is no shard. `read_records` reads it."""
        raise NotImplementedError


def read_records(shard: StoredShard, rows: range) -> Array:
    """Reads the entries for some rows of a shard that has this side file, as a matrix."""
    assert shard.records
    file, first = shard.records
    with file.open() as stream:
        stream.seek(8 * _WIDTH * (first + rows.start))
        return np.frombuffer(stream.read(8 * _WIDTH * len(rows)), "<i8").reshape(len(rows), _WIDTH)


def records_in(table: pa.Table) -> Array | None:
    """Gives the entries of a table's rows as a matrix, or None if it has no such column."""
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
        self._blocks: dict[int, Array] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_blocks": {}}

    def rows_at(self, ranks: Array) -> Array:
        """The rows at these places of the order, which begins anew after each epoch."""
        epochs = -(-_BLOCK_ROWS // len(self._rows))  # of a small data set, several make a block
        blocks, within = np.divmod(ranks, epochs * len(self._rows))
        rows = np.empty(len(ranks), np.int64)
        for number in np.unique(blocks).tolist():
            rows[blocks == number] = self._block(number, epochs)[within[blocks == number]]
        return rows

    def rows_in(self, records: int) -> int:
        """The number of rows that the first so many records of the order have."""
        epochs, rest = divmod(records, self.count)
        last = rows_at(epochs * self.count + np.arange(rest), self.count, self._seed)
        sizes = np.diff(self._starts, append=len(self._rows))
        return epochs * len(self._rows) + int(sizes[last].sum())

    def _block(self, number: int, epochs: int) -> Array:
        if (block := self._blocks.get(number)) is None:
            ranks = np.arange(number * epochs * self.count, (number + 1) * epochs * self.count)
            records = rows_at(ranks, self.count, self._seed)
            sizes = np.diff(self._starts, append=len(self._rows))
            block = gather_ranges(self._rows, self._starts[records], sizes[records]).values
            recent = list(self._blocks.items())[-max(1, _MOST_ROWS_KEPT // len(block)) :]
            self._blocks = dict([*recent, (number, block)])
        return block


def _starts_of_runs(*columns: Array) -> Array:
    changes = np.logical_or.reduce([column[1:] != column[:-1] for column in columns])
    return np.flatnonzero(np.append(True, changes))
