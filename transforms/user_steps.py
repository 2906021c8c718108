"""Transforms that run the user's own code."""

import itertools
import uuid
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import apache_beam as beam
import pyarrow as pa

from trainshards.core.errors import UsageError
from trainshards.ops.step import Step as OwnStep
from trainshards.ops.user.digest import digest_of
from trainshards.ops.user.rows import RowFilter, RowMap
from trainshards.ops.user.step import UserStep
from trainshards.ops.user.tables import TableMap
from transforms.base import PlannedStep, Step, StepNode
from transforms.shipping import Snapshot, label_of

Row = dict[str, Any]


class UserTransform(Step):
    """A transform whose work is a function or a `Step` of the user's."""

    def __init__(self, work: UserStep, version: str | int | None) -> None:
        if not (callable(work.function) or isinstance(self, ApplyStep)):
            raise UsageError(f"{type(self).__name__} takes a function, got {work.function!r}")
        super().__init__(work)
        self.version = version

    def default_label(self) -> str:
        """Names the function."""
        return f"{type(self).__name__}({label_of(self.work.function)})"

    def expand(self, chunks: beam.PCollection) -> beam.PCollection:
        """Gives the step a name that no other has."""
        node = StepNode(self, [chunks])
        taken = {other.name for other in node.graph.all(StepNode)}
        name = self._name()
        choices = itertools.chain([name], (f"{name} {number}" for number in itertools.count(2)))
        node.name = next(choice for choice in choices if choice not in taken)
        return node.add()

    def _name(self) -> str:
        """The label that the user gave, or else the function's name. Never a line's number."""
        if not self.label.startswith(self.default_label()):
            return self.label
        function = getattr(self.work.function, "func", self.work.function)  # of a partial
        name = getattr(function, "__name__", type(function).__name__)
        return type(self).__name__ if name == "<lambda>" else name

    def work_at(self, node: PlannedStep) -> UserStep:
        """Names the step. Under `beam_jobs.run`, the workers get the function as it is now."""
        function = self.work.function
        sent = Snapshot(function, node.name) if node.graph.is_deferred else function
        return replace(self.work, name=node.name, function=sent, key=uuid.uuid4().hex)

    def describe(self, work: UserStep) -> dict[str, Any]:
        """The function counts by its version, or else by its digest."""
        entry = self.description({"version": self.version}) | {"name": work.name}
        code = digest_of(self.work.function) if self.version is None else None
        return entry | {"transform": type(self).__name__, "code": code}


class ApplyStep(UserTransform):
    """Runs a `Step` of your own, as in `ApplyStep(NoSpam())`.

    Args:
        step: An instance of your subclass of `Step`. Messages and the manifest call it by the
            transform's label if you give one, and otherwise by its class.
    """

    def __init__(self, step: OwnStep) -> None:
        if not isinstance(step, OwnStep):
            raise UsageError(f"ApplyStep takes an instance of a subclass of Step, got {step!r}")
        name = type(step).__name__
        kinds: list[type[UserStep]] = [RowMap, TableMap]
        defined = [
            k for k in kinds if getattr(type(step), k.method) is not getattr(OwnStep, k.method)
        ]
        if len(defined) != 1:
            raise UsageError(f"{name} must define either process or process_table")
        if not isinstance(step.files, list | tuple):
            raise UsageError(f"the files of {name} must be a list of paths, got {step.files!r}")
        super().__init__(defined[0](step), step.version)


class MapRows(UserTransform):
    """Replaces each row with what your function returns for it.

    A row is a dict of Python numbers, strings, bytes and lists. The function must always give the
    same result for the same row. It may raise `RejectRecord` to reject the row's record. Any other
    exception stops the job, with a message that names the step and the record.

    Args:
        function: Takes a row and returns a dict, with the same keys for every row.
        version: Stands for the function in the output's fingerprint, so change it whenever the rows
            would change. By default, a digest of the function's code and of the values that it uses
            decides whether earlier work can be reused.
    """

    def __init__(self, function: Callable[[Row], Row], *, version: str | int | None = None) -> None:
        super().__init__(RowMap(function), version)


class FilterRows(UserTransform):
    """Keeps the rows for which your function is true, and counts the others as filtered.

    A row is a dict of Python numbers, strings, bytes and lists. The function must always give the
    same result for the same row. It may raise `RejectRecord` to reject the row's record. Any other
    exception stops the job, with a message that names the step and the record.

    Args:
        predicate: Takes a row and returns whether to keep it.
        version: Stands for the function in the output's fingerprint, so change it whenever the rows
            would change. By default, a digest of the function's code and of the values that it uses
            decides whether earlier work can be reused.
    """

    def __init__(
        self, predicate: Callable[[Row], Any], *, version: str | int | None = None
    ) -> None:
        super().__init__(RowFilter(predicate), version)


class MapTables(UserTransform):
    """Replaces each Arrow table of many rows with what your function returns for it.

    This is much faster than `MapRows`. The table has an extra last column, `_row`, which identifies
    each row. A function that drops, repeats or reorders rows must keep that column. Dropped rows
    count as filtered, and the others are put back in the input's order.

    If the function raises, it is called again on halves of the table until the rows at fault are
    found. With `RejectRecord` their records are rejected, and any other exception stops the job.

    Args:
        function: Takes a `pyarrow.Table` and returns one. It must always give the same result for
            the same table.
        version: Stands for the function in the output's fingerprint, so change it whenever the rows
            would change. By default, a digest of the function's code and of the values that it uses
            decides whether earlier work can be reused.
    """

    def __init__(
        self, function: Callable[[pa.Table], pa.Table], *, version: str | int | None = None
    ) -> None:
        super().__init__(TableMap(function), version)
