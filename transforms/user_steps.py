"""Transforms that run a function of the user's own."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

import apache_beam as beam
import pyarrow as pa

from trainshards.core.errors import UsageError
from trainshards.ops.user.digest import digest_of
from trainshards.ops.user.rows import RowFilter, RowMap
from trainshards.ops.user.step import UserStep
from trainshards.ops.user.tables import TableMap
from transforms.base import Step, StepNode
from transforms.beam_internals import label_of
from transforms.shipping import Snapshot

Row = dict[str, Any]


class _UserTransform(Step):
    kind: ClassVar[Callable[..., UserStep]]

    def __init__(self, function: Callable[[Any], Any], version: str | int | None) -> None:
        if not callable(function):
            raise UsageError(f"{type(self).__name__} takes a function, got {function!r}")
        super().__init__(type(self).kind(function))
        self._version = version

    def default_label(self) -> str:
        return f"{type(self).__name__}({label_of(self.work.function)})"

    def expand(self, chunks: beam.PCollection) -> beam.PCollection:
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

    def work_at(self, node: StepNode) -> UserStep:
        """Names the step. Under `beam_jobs.run`, the workers get the function as it is now."""
        function = self.work.function
        sent = Snapshot(function, node.name) if node.graph.is_deferred else function
        return replace(self.work, name=node.name, function=sent)

    def describe(self, work: UserStep) -> dict[str, Any]:
        """The function counts by its version, or else by its digest."""
        entry = self.description({"version": self._version}) | {"name": work.name}
        code = digest_of(self.work.function) if self._version is None else None
        return entry | {"transform": type(self).__name__, "code": code}


class MapRows(_UserTransform):
    """Replaces each row with what a function makes of it.

    A row is a dict of Python numbers, strings, bytes and lists. The function may raise
    RejectRecord; any other exception stops the job, naming the step and the record.

    Args:
        function: Gives a dict with the same keys for every row. It must give the same result for
            the same row.
        version: Stands for the function in the output's fingerprint. By default a digest of its
            code and of the values that it uses does.
    """

    kind = RowMap

    def __init__(self, function: Callable[[Row], Row], *, version: str | int | None = None) -> None:
        super().__init__(function, version)


class FilterRows(_UserTransform):
    """Keeps the rows for which a function is true, and counts the others as filtered.

    Rows, exceptions and `version` are as for MapRows.
    """

    kind = RowFilter

    def __init__(
        self, predicate: Callable[[Row], Any], *, version: str | int | None = None
    ) -> None:
        super().__init__(predicate, version)


class MapTables(_UserTransform):
    """Replaces each Arrow table of some thousand rows with what a function makes of it.

    The table's last column, `_row`, shows which row is which. A function that drops or repeats
    rows must keep it. Rows that it drops count as filtered, and the others keep their order.

    If it raises, it is called on halves of the table until the rows at fault are found: with
    RejectRecord their records are rejected, and with any other exception the job stops.
    `version` is as for MapRows.
    """

    kind = TableMap

    def __init__(
        self, function: Callable[[pa.Table], pa.Table], *, version: str | int | None = None
    ) -> None:
        super().__init__(function, version)
