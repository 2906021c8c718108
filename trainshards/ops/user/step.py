"""What all steps with a user's function share: the account, and the report of a failure."""

import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from trainshards.core.arrays import Array, contiguous, is_list, take_rows
from trainshards.core.chunk import Chunk
from trainshards.core.columns import (
    Column,
    columns_of,
    make_table,
    with_columns,
)
from trainshards.core.conventions import with_usual_roles
from trainshards.core.errors import JobError
from trainshards.core.kept_columns import is_per_sequence
from trainshards.inputs.places import place_of
from trainshards.ops.user.journal import Journal


class Outcome(NamedTuple):
    """What a function made of a chunk.

    Attributes:
        table: The new rows, with the auxiliary columns still to be added.
        made_from: For each of them, in rising order, the row that it was made from.
        reasons: By row, why its record is rejected.
    """

    table: pa.Table
    made_from: Array
    reasons: Mapping[int, str]


@dataclass(frozen=True)
class UserStep(ABC):
    """`name` is the one that messages and the manifest give the step.

    With a `journal`, it notes the files that the function reads.
    """

    function: Callable[[Any], Any]
    name: str = ""
    journal: Journal | None = None

    @abstractmethod
    def apply(self, chunk: Chunk) -> Outcome:
        """Runs the function over a chunk that has rows."""

    def __call__(self, chunk: Chunk) -> Chunk:
        """Applies the function, drops all rows of rejected records, and counts what is gone."""
        nothing = Outcome(chunk.table, np.empty(0, np.int64), {})
        with self.journal.watching() if self.journal else nullcontext():
            table, made_from, reasons = self.apply(chunk) if chunk.table.num_rows else nothing
        if reasons and not chunk.places.are_whole:
            raise JobError(
                f"The step {self.name!r} rejects a row, and the rows are no longer whole records.\n"
                "Put it before the step that joins or windows them, or filter the row instead."
            )
        records = chunk.places.record_ordinals()
        first_rows = {records[row]: row for row in sorted(reasons, reverse=True)}
        rejects = [chunk.places.reject(row, reasons[row]) for row in first_rows.values()]
        is_rejected = np.isin(records, list(first_rows))
        if is_rejected[made_from].any():
            kept = np.flatnonzero(~is_rejected[made_from])
            table, made_from = take_rows(table, kept), made_from[kept]
        is_filtered = ~is_rejected
        is_filtered[made_from] = False
        counts = {"records_rejected": len(rejects), "rows_filtered": is_filtered.sum()}
        # A record counts as filtered once none of its rows is left.
        gone = np.setdiff1d(records[is_filtered], records[made_from])
        counts["records_filtered"] = len(gone) if chunk.places.are_whole else 0
        for column in columns_of(chunk.table):
            if column.is_auxiliary and len(made_from):
                table = with_columns(table, {column: chunk.table[column.name].take(made_from)})
        done = replace(chunk.with_table(table, made_from), rejects=(*chunk.rejects, *rejects))
        return done.counting(records_filtered=counts["records_filtered"]).counting_for(
            self.name, counts
        )

    def failure(self, chunk: Chunk, rows: range, problem: Exception | str) -> JobError:
        """Names the step and the record. An exception comes with the function's own traceback."""
        place = place_of(chunk.places.reject(rows.start, ""), chunk.places)
        if len(rows) > 1:
            place = f"the {len(rows):,} rows from {place} on"
        if isinstance(problem, str):
            return JobError(f"The step {self.name!r} failed on {place}: {problem}")
        frames = problem.__traceback__ and problem.__traceback__.tb_next
        details = "".join(traceback.format_exception(type(problem), problem, frames))
        return JobError(
            f"The step {self.name!r} failed on {place}:\n{details}"
            "Mend the function, or raise RejectRecord in it to go on without such records."
        )


def with_meanings_of(made: pa.Table, given: pa.Table) -> pa.Table:
    """Takes the types from what a function made, and the meaning from the columns it was given."""
    before = {column.name: column for column in columns_of(given)}
    columns, declared = {}, []
    for name in made.column_names:
        array = contiguous(made[name])
        array = array.dictionary_decode() if pa.types.is_dictionary(array.type) else array
        column, old = Column.from_field(pa.field(name, array.type)), before.get(name)
        if old and (old.is_number, bool(old.shape)) == (column.is_number, is_list(array.type)):
            shape = old.shape if _fills(array, old.shape) else column.shape
            column = replace(old, dtype=column.dtype, shape=shape)
            if column.aligned_with in (None, *made.column_names) or is_per_sequence(column):
                declared.append(name)
            else:
                column = column.bare
        columns[column] = array.cast(column.arrow_type)
    return with_usual_roles(make_table(columns), declared)


def _fills(array: pa.Array, shape: tuple[int, ...]) -> bool:
    if not shape:
        return True
    lengths, fixed = array.value_lengths().fill_null(0).to_numpy(), abs(int(np.prod(shape)))
    return not (lengths % fixed if -1 in shape else lengths != fixed).any()
