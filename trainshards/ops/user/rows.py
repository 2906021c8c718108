"""A user's function of one row, which is a dict of plain Python values."""

import bisect
import functools
import reprlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from trainshards.core.arrays import contiguous, holds_null, take_rows
from trainshards.core.chunk import Chunk
from trainshards.core.columns import UNKNOWN, Column, columns_of, concatenated, without_auxiliary
from trainshards.core.errors import JobError, RejectRecord
from trainshards.core.rows import flat_cells
from trainshards.formats.base import slices
from trainshards.ops.step import ChunkCall, Step
from trainshards.ops.user.step import Outcome, UserStep, with_meanings_of

_BATCH_BYTES = 2**20  # as Python objects, ids take twenty times that
_FILTERED = object()
_UNFIT = (pa.ArrowException, OverflowError, UnicodeError, JobError)


@dataclass(frozen=True)
class _RowStep(UserStep):
    method = "process"

    def results(
        self, function: Callable[[Any], Any], chunk: Chunk, call: ChunkCall, reasons: dict[int, str]
    ) -> Iterator[dict[int, Any]]:
        """Yields batches of results by row. The rows that are rejected go to `reasons`."""
        first = 0
        for batch in slices(without_auxiliary(chunk.table), _BATCH_BYTES):
            names, results = batch.column_names, {}
            cells = zip(*map(_python_values, batch.columns), strict=True)
            for row, values in enumerate(cells, first):
                call.row = row
                try:
                    results[row] = function(dict(zip(names, values, strict=True)))
                except RejectRecord as error:
                    reasons[row] = str(error) or f"the step {self.name!r} rejected it"
                except MemoryError:
                    raise
                except Exception as error:
                    raise self.failure(chunk, range(row, row + 1), error) from None
            first += batch.num_rows
            yield results


@dataclass(frozen=True)
class RowFilter(_RowStep):
    """Keeps the rows for which the function is true."""

    def apply(self, function: Callable[[Any], Any], chunk: Chunk, call: ChunkCall) -> Outcome:
        """Filters the rows. A result that is an array, an iterator or a dict is a JobError."""
        reasons: dict[int, str] = {}
        kept = []
        for results in self.results(function, chunk, call, reasons):
            for row, result in results.items():
                if isinstance(result, np.ndarray | Iterator | Mapping):
                    problem = f"it gave {type(result).__name__}, not True or False."
                    raise self.failure(chunk, range(row, row + 1), problem)
                if result:
                    kept.append(row)
        rows = np.array(kept, np.int64)
        return Outcome(take_rows(without_auxiliary(chunk.table), rows), rows, reasons)


@dataclass(frozen=True)
class RowMap(_RowStep):
    """Replaces each row with the dict that the function gives."""

    def apply(self, function: Callable[[Any], Any], chunk: Chunk, call: ChunkCall) -> Outcome:
        """Maps the rows. Results that differ in their keys or their types are a JobError."""
        reasons: dict[int, str] = {}
        tables, made_from, names = list[pa.Table](), list[int](), list[str]()
        before = {column.name: column for column in columns_of(chunk.table)}
        is_step = isinstance(self.function, Step)
        function = functools.partial(_row_for_verdict, function) if is_step else function
        for results in self.results(function, chunk, call, reasons):
            results = {row: result for row, result in results.items() if result is not _FILTERED}
            if not results:
                continue
            for row, result in results.items():
                if problem := _problem_with(result, names):
                    raise self.failure(chunk, range(row, row + 1), problem)
                names = names or list(result)
            arrays = [self._column(chunk, results, name, before.get(name)) for name in names]
            tables.append(with_meanings_of(pa.table(arrays, names), chunk.table))
            made_from += results
        try:
            table = concatenated(tables) if tables else pa.table({})
        except JobError as error:
            raise self.failure(chunk, range(chunk.table.num_rows), str(error)) from None
        return Outcome(table, np.array(made_from, np.int64), reasons)

    def _column(
        self, chunk: Chunk, results: dict[int, Any], name: str, old: Column | None
    ) -> pa.Array:
        values = [result[name] for result in results.values()]
        with suppress(*_UNFIT):
            return _as_array(name, values, old)
        # Halving finds the first value that does not go with those before it.
        first = bisect.bisect_left(
            range(len(values)), True, key=lambda n: not _fits(name, values[: n + 1])
        )
        row = list(results)[first]
        raise self.failure(
            chunk,
            range(row, row + 1),
            f"it gave {name!r} the value {reprlib.repr(values[first])}. A column holds numbers, "
            "valid Unicode, bytes or flat lists of those, and one kind of them in all rows.",
        )


def _row_for_verdict(process: Callable[[Any], Any], row: dict[str, Any]) -> Any:
    """Calls a Step's `process`, which may also say True or False. None is a forgotten `return`."""
    result = process(row)
    if isinstance(result, bool | np.bool_):
        return row if result else _FILTERED
    return result


def _python_values(column: pa.ChunkedArray) -> list[Any]:
    """Converts a column to Python values, faster than Arrow does for lists of numbers."""
    if holds_null(column).any():
        return list(column.to_pylist())
    return [cell.tolist() if type(cell) is np.ndarray else cell for cell in flat_cells(column)]


def _problem_with(result: Any, names: list[str]) -> str | None:
    if not isinstance(result, Mapping):
        return (
            f"it gave {type(result).__name__}, not a dict. To drop rows, use FilterRows, or "
            "return False from a Step's process."
        )
    if not names:
        is_named = result and all(isinstance(name, str) for name in result)
        return (
            None if is_named else "it gave a dict that is empty, or has keys that are not strings."
        )
    if len(result) != len(names) or not all(name in result for name in names):
        return f"it gave the columns {list(result)}, and {names} for earlier rows."
    return None


def _as_array(name: str, values: list[Any], old: Column | None) -> pa.Array:
    """Makes a column of Python values. It keeps its `old` type if that holds them."""
    if len({type(value) for value in values}.intersection((str, bytes))) > 1:
        raise JobError("Arrow would make bytes of the strings")
    array = contiguous(pa.array(values))
    new = Column.from_field(pa.field(name, array.type))
    if old and (
        new.dtype == UNKNOWN
        or (new.is_integer and old.is_integer)
        or (new.dtype == "float64" and old.dtype.startswith("float"))
    ):
        with suppress(pa.ArrowException):
            return array.cast(old.arrow_type)
    return array


def _fits(name: str, values: list[Any]) -> bool:
    try:
        _as_array(name, values, None)
    except _UNFIT:
        return False
    return True
