"""What a set of rows holds, in numbers that add up across chunks.

Formats choose their token type and page size from this, before any shard is written.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import pyarrow as pa

from trainshards.core.arrays import Ragged, contiguous, narrowest_type, numbers_in, value_range
from trainshards.core.columns import Column, columns_of, make_table
from trainshards.core.errors import JobError


@dataclass(frozen=True)
class ColumnStats:
    """The range of a column's values, if they are integers, and of its rows' lengths.

    A length counts a list's elements or a string's bytes.
    """

    column: Column
    low: int = 0
    high: int = 0
    shortest: int = 1
    longest: int = 1

    def merged(self, other: "ColumnStats") -> "ColumnStats":
        """Covers both. Raises JobError if the types clash, or if floats would round integers."""
        column = self.column.merged(other.column)
        if not column.is_integer and max(self.high, other.high, -self.low, -other.low) > 2**53:
            raise JobError(
                f"Column {column.name!r} has floats, and integers that floats would round."
            )
        return ColumnStats(
            column,
            min(self.low, other.low),
            max(self.high, other.high),
            min(self.shortest, other.shortest),
            max(self.longest, other.longest),
        )


@dataclass(frozen=True)
class TableStats:
    """The number of some rows, their size, and the ranges in each column.

    `size` is in bytes, with integers at their narrowest, which is close to what shards take.
    """

    rows: int = 0
    size: int = 0
    by_column: tuple[ColumnStats, ...] = ()

    @property
    def columns(self) -> list[Column]:
        """The declarations alone, in the table's order."""
        return [entry.column for entry in self.by_column]

    def of(self, name: str) -> ColumnStats:
        """The column must exist: an unknown name raises StopIteration."""
        return next(entry for entry in self.by_column if entry.column.name == name)

    def only(self, columns: list[Column]) -> "TableStats":
        """Keeps only these columns. `rows` and `size` stay as they are."""
        return replace(self, by_column=tuple(e for e in self.by_column if e.column in columns))

    def merged(self, other: "TableStats") -> "TableStats":
        """Adds both up. Raises JobError if both have rows and their columns do not agree."""
        if not self.rows or not other.rows:
            return self if self.rows else other
        mine, theirs = (sorted(column.name for column in side.columns) for side in (self, other))
        if mine != theirs:
            raise JobError(f"Some rows have the columns {mine} and others {theirs}.")
        by_column = tuple(entry.merged(other.of(entry.column.name)) for entry in self.by_column)
        return TableStats(self.rows + other.rows, self.size + other.size, by_column)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "TableStats":
        """Undoes `dataclasses.asdict`, after a round trip through JSON."""

        def entry(column: dict[str, Any], **numbers: int) -> ColumnStats:
            return ColumnStats(Column.from_json(column), **numbers)

        return cls(data["rows"], data["size"], tuple(entry(**item) for item in data["by_column"]))


def merge_stats(parts: Iterable[TableStats]) -> TableStats:
    """Adds up the stats of several tables, and ignores those that have no rows."""
    return reduce(TableStats.merged, parts, TableStats())


def narrow_and_measure(table: pa.Table) -> tuple[pa.Table, TableStats]:
    """Narrows the integers and measures the table in one pass, since both need the ranges."""
    if not table.num_rows:
        return pa.table({}), TableStats()
    results = [_narrow(column, contiguous(table[column.name])) for column in columns_of(table)]
    narrow = make_table({entry.column: array for array, entry in results})
    return narrow, TableStats(narrow.num_rows, narrow.nbytes, tuple(entry for _, entry in results))


def _narrow(column: Column, array: pa.Array) -> tuple[pa.Array, ColumnStats]:
    if column.struct_schema:
        return array, ColumnStats(column)
    rows = numbers_in(array) if column.is_number else Ragged.from_arrow(array)
    low = high = 0
    if column.is_integer:
        low, high = value_range(rows.values)
        values = rows.values.astype(narrowest_type(low, high), copy=False)
        array = Ragged(values, rows.offsets).to_arrow() if column.shape else pa.array(values)
    return array, ColumnStats(column, low, high, int(rows.lengths.min()), int(rows.lengths.max()))
