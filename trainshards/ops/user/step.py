"""What all steps with a user's code share: the set-up, the counts, and the report of a failure."""

import functools
import threading
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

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
from trainshards.ops.origins import compared_with
from trainshards.ops.step import CURRENT_CALL, JOBS_COUNTS, ChunkCall, Step
from trainshards.ops.user.journal import Journal

_FILTERED = "the step filtered it out"

_setting_up = threading.Lock()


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
class UserStep(Step, ABC):
    """Runs a user's code over a chunk, and accounts for every record that the code drops.

    Attributes:
        function: A function of a row or a table, or a `Step` that has such a method.
        name: What messages and the manifest call the step.
        journal: Where the files that the code reads are noted, if they are.
        key: Is the same in all copies of this object, so that a worker sets up only one of them.
        reads_paths: Whether the job has seen that the code asks for the paths of its rows' files.
    """

    method: ClassVar[str]  # that of a `Step` which takes the place of a function
    takes_empty_chunks = True  # so that the manifest lists even a step that no row reaches

    function: Any
    name: str = ""
    journal: Journal | None = None
    key: str = ""
    reads_paths: bool = False

    @abstractmethod
    def apply(self, function: Callable[[Any], Any], chunk: Chunk, call: ChunkCall) -> Outcome:
        """Calls the function for a chunk that has rows."""

    def __call__(self, chunk: Chunk) -> Chunk:
        """Applies the code, drops all rows of rejected records, and counts what is gone."""
        call = ChunkCall(chunk.places, self.reads_paths)
        table, made_from, reasons = self._outcome(chunk, call)
        if reasons and not chunk.places.are_whole:
            raise JobError(
                f"The step {self.name!r} rejects a row, and the rows are no longer whole records.\n"
                "Put it before the step that joins or windows them, or filter the row instead."
            )
        # A record may have several rows. Its first rejected one gives the reason, and all go.
        records = chunk.places.record_ordinals()
        first_rows = {records[row]: row for row in sorted(reasons, reverse=True)}
        bad_rows = list(first_rows.values())
        rejects = chunk.places.entries(bad_rows, [reasons[row] for row in bad_rows])
        is_rejected = np.isin(records, list(first_rows))
        if is_rejected[made_from].any():
            kept = np.flatnonzero(~is_rejected[made_from])
            table, made_from = take_rows(table, kept), made_from[kept]
        is_filtered = ~is_rejected
        is_filtered[made_from] = False
        # A record counts as filtered once none of its rows is left.
        gone = np.setdiff1d(records[is_filtered], records[made_from])
        gone_rows = np.searchsorted(records, gone).tolist() if chunk.places.are_whole else []
        dropped = chunk.places.entries(gone_rows, _FILTERED, self.name)
        for column in columns_of(chunk.table):
            if column.is_auxiliary and len(made_from):
                table = with_columns(table, {column: chunk.table[column.name].take(made_from)})
        done = replace(chunk.with_table(table, made_from), rejects=(*chunk.rejects, *rejects))
        if len(made_from):
            done = compared_with(done, chunk.table, made_from)
        amounts = len(rejects), is_filtered.sum(), len(dropped)
        counts = dict(zip(JOBS_COUNTS, amounts, strict=True))
        done = done.counting_for(self.name, counts | call.counts)
        return done.dropping(dropped)

    def _outcome(self, chunk: Chunk, call: ChunkCall) -> Outcome:
        if not chunk.table.num_rows:
            return Outcome(chunk.table, np.empty(0, np.int64), {})
        with self.journal.watching() if self.journal else nullcontext():
            function = self.function
            if isinstance(function, Step):
                function = getattr(self._ready_step(), self.method)
            before = CURRENT_CALL.set(call)
            try:
                return self.apply(function, chunk, call)
            finally:
                CURRENT_CALL.reset(before)

    def _ready_step(self) -> Step:
        """The copy of the user's step that this process has set up, which it does on first use.

        Runners unpickle a copy for each thread, and Dask even does for each task.
        """
        with _setting_up:
            ready = _ready_copies(self.key)
            if not ready:
                declared = list(self.function.files)
                try:
                    self.function.setup()
                except MemoryError:
                    raise
                except (Exception, SystemExit) as error:
                    details = _traceback(error).rstrip()
                    raise JobError(
                        f"The set-up of the step {self.name!r} failed:\n{details}"
                    ) from None
                if list(self.function.files) != declared:
                    raise JobError(
                        f"The step {self.name!r} sets its `files` in its set-up, which is too late "
                        "for the job to watch them.\nSet them in the class or in `__init__`."
                    )
                ready.append(self.function)
            return ready[0]

    def failure(self, chunk: Chunk, rows: range, problem: Exception | str) -> JobError:
        """Names the step and the record. An exception comes with the function's own traceback."""
        place = place_of(chunk.places.reject(rows.start, ""), chunk.places)
        if len(rows) > 1:
            place = f"the {len(rows):,} rows from {place} on"
        if isinstance(problem, str):
            return JobError(f"The step {self.name!r} failed on {place}: {problem}")
        return JobError(
            f"The step {self.name!r} failed on {place}:\n{_traceback(problem)}"
            "Mend the function, or raise RejectRecord in it to go on without such records."
        )


def _traceback(error: BaseException) -> str:
    """Formats an error of the user's code, without our own frame that called it."""
    frames = error.__traceback__ and error.__traceback__.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))


# Bounded, since a cluster's worker may outlive many runs, and each step may hold a model.
@functools.lru_cache(32)
def _ready_copies(key: str) -> list[Step]:
    return []


def with_meanings_of(made: pa.Table, given: pa.Table) -> pa.Table:
    """Declares the columns that a function `made`, with the roles of those it was `given`.

    A column keeps its role if it keeps its name and its kind of values.
    """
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
