"""A user's function of an Arrow table."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from trainshards.core.arrays import Array, take_rows
from trainshards.core.chunk import Chunk
from trainshards.core.columns import as_declared, columns_of, concatenated, without_auxiliary
from trainshards.core.errors import JobError, RejectRecord
from trainshards.ops.step import ROW, ChunkCall
from trainshards.ops.user.step import Outcome, UserStep, with_meanings_of


@dataclass(frozen=True)
class TableMap(UserStep):
    """Calls a user's function with a whole table, whose extra column `_row` traces the rows back.

    When the function raises, it is called again on each half of the table, and so on, until the
    rows that it raises for are found.
    """

    method = "process_table"

    def apply(self, function: Callable[[Any], Any], chunk: Chunk, call: ChunkCall) -> Outcome:
        """Widens integers for the function, and puts its rows back in the input's order."""
        table = without_auxiliary(chunk.table)
        # Widened, since arithmetic on the narrow types would overflow.
        table = as_declared(table, [column.bare for column in columns_of(table)])
        table = table.append_column(ROW, pa.array(np.arange(table.num_rows)))
        reasons: dict[int, str] = {}

        def on_rows(rows: range) -> Any:
            counted = call.counts.copy()
            try:
                return function(table.slice(rows.start, len(rows)))
            except Exception as error:
                call.counts = counted  # or else the calls on the halves would count them again
                return error

        parts = list(self._results(chunk, on_rows, range(table.num_rows), reasons))
        parts = [(made, rows) for made, rows in parts if len(rows)]
        if not parts:
            return Outcome(pa.table({}), np.empty(0, np.int64), reasons)
        made, made_from = concatenated([p[0] for p in parts]), np.concatenate([p[1] for p in parts])
        if (np.diff(made_from) < 0).any():
            order = np.argsort(made_from, kind="stable")
            made, made_from = take_rows(made, order), made_from[order]
        return Outcome(made, made_from, reasons)

    def _results(
        self, chunk: Chunk, on_rows: Callable[[range], Any], rows: range, reasons: dict[int, str]
    ) -> Iterator[tuple[pa.Table, Array]]:
        result = on_rows(rows)
        if not isinstance(result, Exception):
            yield self._traced(chunk, result, rows)
            return
        failure = result
        if isinstance(failure, MemoryError):
            raise failure
        if len(rows) == 1 and isinstance(failure, RejectRecord):
            reasons[rows.start] = str(failure) or f"the step {self.name!r} rejected it"
            return
        rejected = len(reasons)
        for half in (rows[: len(rows) // 2], rows[len(rows) // 2 :]) if len(rows) > 1 else ():
            yield from self._results(chunk, on_rows, half, reasons)
        if len(reasons) == rejected or not isinstance(failure, RejectRecord):
            raise self.failure(chunk, rows, failure) from None

    def _traced(self, chunk: Chunk, result: object, rows: range) -> tuple[pa.Table, Array]:
        table = pa.table(result) if isinstance(result, pa.RecordBatch) else result
        if not isinstance(table, pa.Table):
            raise self.failure(
                chunk, rows, f"it gave {type(result).__name__}, not a pyarrow.Table."
            )
        names = [name for name in table.column_names if name != ROW]
        if not names or len(set(names)) < len(names):
            raise self.failure(chunk, rows, f"it gave the columns {names}.")
        made_from = (
            table[ROW].to_numpy() if ROW in table.column_names else np.arange(rows.start, rows.stop)
        )
        is_traced = (
            made_from.dtype.kind in "iu"
            and ((rows.start <= made_from) & (made_from < rows.stop)).all()
        )
        if table.num_rows and not (is_traced and len(made_from) == table.num_rows):
            problem = (
                f"it gave {table.num_rows:,} rows for {len(rows):,}, and nothing shows which is "
                f"which. Keep the column {ROW!r} as it is."
            )
            raise self.failure(chunk, rows, problem)
        try:
            return with_meanings_of(table.select(names), chunk.table), made_from[: table.num_rows]
        except JobError as error:
            raise self.failure(chunk, rows, str(error)) from None
