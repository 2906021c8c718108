"""The base class of every step, whether it is ours or a user's."""

import operator
from collections import Counter
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from os import PathLike
from typing import Any, NoReturn, SupportsIndex

import pyarrow as pa

from trainshards.core.chunk import Places
from trainshards.core.errors import UsageError

ROW = "_row"
"""The column of a user's table that gives each row's number in its chunk."""

JOBS_COUNTS = ("records_rejected", "rows_filtered", "records_filtered")
"""The counts that the job keeps for every step of a user's."""

PATH_METHODS = ("source_file", "source_files")
"""The methods by which a step learns the path of a row's file."""

_MOST_COUNTERS = 1000


class Preloading:
    """A step of ours whose model can be loaded once, for all the workers that are forked later."""

    def preload(self) -> None:
        """Loads the model. It must start no thread, since a fork would lose that."""
        raise NotImplementedError


class Step:
    """A step of your own, with a set-up, files and counters. `ApplyStep` puts it in a pipeline.

    A subclass defines either `process` or `process_table`. For example::

        class NoSpam(Step):
            files = ["spam.bin"]

            def setup(self):
                self.model = fasttext.load_model("spam.bin")

            def process(self, row):
                (label,), _ = self.model.predict(row["text"].replace("\\n", " "))
                self.count(label)
                return label != "__label__spam"

    The workers get a pickled copy of the object, so keep only settings in it until `setup`. It must
    always give the same result for the same row. On Dask and Dataflow, several threads may call one
    copy at once.

    Attributes:
        files: The files or folders that decide its rows. If the content of one changes, earlier
            work is not reused. The job notices what Python opens by itself, so this is for files
            that compiled code opens. Set it before `setup`. The launcher and every worker must have
            them under these paths.
    """

    files: Sequence[str | PathLike[str]] = ()

    def setup(self) -> None:
        """Runs once in each worker process, before the first row that the worker gives the step."""

    def process(self, row: dict[str, Any]) -> dict[str, Any] | bool:
        """Returns the new row, or True to keep the row and False to filter it out.

        A row is a dict of Python numbers, strings, bytes and lists. Raise `RejectRecord` to reject
        its record. Any other exception stops the job.
        """
        raise NotImplementedError

    def process_table(self, table: pa.Table) -> pa.Table:
        """Returns the new rows for an Arrow table of many, by the rules of `MapTables`.

        This is much faster than `process`, and lets a model work in batches.
        """
        raise NotImplementedError

    def count(self, name: str, amount: SupportsIndex = 1) -> None:
        """Adds a whole number to a counter, which the summary and the manifest show.

        Counts are staged with their rows, so the totals are exact after a resume or a retry. What a
        call of `process_table` has counted is dropped if the call raises.
        """
        counts = _current("count").counts
        if name not in counts:
            if not isinstance(name, str) or name in JOBS_COUNTS:
                raise ValueError(f"a counter's name is a string other than {JOBS_COUNTS}: {name!r}")
            if len(counts) == _MOST_COUNTERS:
                raise ValueError(f"a step may have {_MOST_COUNTERS:,} counters")
        counts[name] += operator.index(amount)

    def source_file(self) -> str:
        """Within `process`, returns the path of the input file that the row comes from."""
        call = _current("source_file")
        _require_sources(call)
        if call.row is None:
            raise RuntimeError("within process_table, call source_files(table)")
        return call.places.origins[call.places.origin_ids[call.row]].path

    def source_files(self, table: pa.Table) -> list[str]:
        """Within `process_table`, returns the path of each row's input file."""
        call = _current("source_files")
        _require_sources(call)
        places = call.places
        paths = [origin.path for origin in places.origins]
        return [paths[number] for number in places.origin_ids[table[ROW].to_numpy()].tolist()]

    def __rrshift__(self, label: object) -> NoReturn:
        """Explains `"label" >> step`, which Python would refuse for the types of its operands."""
        refuse_as_transform(self)


def refuse_as_transform(step: Step) -> NoReturn:
    """Raises UsageError for a step that is used where Beam needs a transform."""
    name = type(step).__name__
    raise UsageError(f"{name} is a Step and not a Beam transform, so write ApplyStep({name}(...))")


@dataclass
class ChunkCall:
    """What a step can ask about the chunk that it is working on, and what it has counted in it."""

    places: Places
    may_read_paths: bool
    row: int | None = None
    counts: Counter[str] = field(default_factory=Counter)


# Not an attribute of the step, since threads share a step and each has a chunk of its own.
CURRENT_CALL: ContextVar[ChunkCall | None] = ContextVar("call", default=None)


def _require_sources(call: ChunkCall) -> None:
    if not call.may_read_paths:
        raise RuntimeError(
            "the job could not see that this step asks for a row's file, and so may have skipped "
            "copies of files. Write `self.source_file` or `self.source_files` in the step's class"
        )
    if not call.places.are_whole:
        raise RuntimeError(
            "a row may now hold records of several files, so put this step before the one that "
            "packs, joins or windows them"
        )


def _current(method: str) -> ChunkCall:
    call = CURRENT_CALL.get()
    if call is None:
        raise RuntimeError(f"call {method} within process or process_table, in their own thread")
    return call
