"""Transforms that run the user's own code."""

import functools
import itertools
import os
import pickle
import sys
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from types import ModuleType
from typing import Any

import apache_beam as beam
import cloudpickle
import pyarrow as pa

from trainshards.core.errors import UsageError
from trainshards.ops.step import PATH_METHODS, Step
from trainshards.ops.user.digest import Reach
from trainshards.ops.user.journal import declared_files
from trainshards.ops.user.modules import is_users_own
from trainshards.ops.user.rows import RowFilter, RowMap
from trainshards.ops.user.step import UserStep
from trainshards.ops.user.tables import TableMap
from transforms.base import PlannedStep, StepNode, StepTransform
from transforms.graph import Graph

Row = dict[str, Any]


class _UserNode(StepNode):
    """A user's step in a pipeline."""

    @functools.cached_property
    def reach(self) -> Reach:
        """The code and the values that the step can reach, as they are when it is planned."""
        return Reach(self.transform.work.function)

    @property
    def reads_paths(self) -> bool:
        return self.reach.names_any(PATH_METHODS)


class UserTransform(StepTransform):
    """A transform whose work is a function or a `Step` of the user's."""

    def __init__(self, work: UserStep, version: str | int | None) -> None:
        if isinstance(work.function, Step) != isinstance(self, ApplyStep):
            raise UsageError(f"{type(self).__name__} takes a function. For a Step, use ApplyStep")
        if not callable(work.function) and not isinstance(self, ApplyStep):
            raise UsageError(f"{type(self).__name__} takes a function, got {work.function!r}")
        super().__init__(work)
        self.version = version

    def default_label(self) -> str:
        """Names the function."""
        return f"{type(self).__name__}({label_of(self.work.function)})"

    def expand(self, chunks: beam.PCollection) -> beam.PCollection:
        """Gives the step a name that no other has."""
        taken = {other.name for other in Graph.of(chunks.pipeline).all(StepNode)}
        name = self._name()
        choices = itertools.chain([name], (f"{name} {number}" for number in itertools.count(2)))
        return _UserNode(self, chunks, next(one for one in choices if one not in taken)).add()

    def _name(self) -> str:
        """The label that the user gave, or else the function's name. Never a line's number."""
        if not self.label.startswith(self.default_label()):
            return self.label
        function = getattr(self.work.function, "func", self.work.function)  # of a partial
        name = getattr(function, "__name__", type(function).__name__)
        return type(self).__name__ if name == "<lambda>" else name

    def work_at(self, node: PlannedStep) -> UserStep:
        """Names the step. Under `beam_jobs.run`, the workers get the function as it is now."""
        function, own = self.work.function, node.node
        assert isinstance(own, _UserNode)
        sent = Snapshot(function, node.name, own.reach) if node.graph.is_deferred else function
        key = uuid.uuid4().hex
        return replace(
            self.work, name=node.name, function=sent, key=key, reads_paths=own.reads_paths
        )

    def describe(self, work: UserStep) -> dict[str, Any]:
        """The code counts by its version or its digest, and declared files by their content."""
        reach: Reach = work.function.reach
        files = declared_files(reach.steps)
        digests = {f"digest of {path}": digest for path, digest in files.items()}
        entry = self.description({"version": self.version, **digests}) | {"name": work.name}
        code = reach.digest() if self.version is None else None
        return entry | {"transform": type(self).__name__, "code": code}


class ApplyStep(UserTransform):
    """Runs a `Step` of your own, as in `ApplyStep(NoSpam())`.

    Args:
        step: An instance of your subclass of `Step`. Messages and the manifest call it by the
            transform's label if you give one, and otherwise by its class.
        version: Stands for the step in the output's fingerprint, so change it whenever the rows
            would change. By default, a digest of the class and of the object's attributes does.
    """

    def __init__(self, step: Step, *, version: str | int | None = None) -> None:
        if not isinstance(step, Step):
            raise UsageError(f"ApplyStep takes an instance of a subclass of Step, got {step!r}")
        name = type(step).__name__
        kinds: list[type[UserStep]] = [RowMap, TableMap]
        defined = [k for k in kinds if getattr(type(step), k.method) is not getattr(Step, k.method)]
        if len(defined) != 1:
            raise UsageError(f"{name} must define either process or process_table")
        super().__init__(defined[0](step), version)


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


class Snapshot:
    """Holds a function as it is now, pickled together with the user's own modules.

    If those went by name, a worker would import them anew, and miss what the program has set in
    them. A snapshot unpickles as the function itself, so a worker never sees this class.

    Attributes:
        reach: The code and the values that the function can reach.
    """

    def __init__(self, function: Callable[[Any], Any], step: str, reach: Reach) -> None:
        self.reach = reach
        own = [
            module
            for name, module in list(sys.modules.items())
            if str(getattr(module, "__dict__", {}).get("__file__")).endswith(".py")
            and module.__name__ == name
            and is_users_own(name)
        ]
        # A module may hold what cannot be pickled, such as a lock. It then has to go by name.
        with suppress(Exception):
            self._content = _pickled_with(function, own)
            pickle.loads(self._content)
            return
        try:
            self._content = cloudpickle.dumps(function)
        except (TypeError, AttributeError, pickle.PicklingError) as error:
            raise UsageError(
                f"the step {step!r} cannot be sent to the workers: {error}. "
                "Make such a value inside the function, or in the `setup` of a Step."
            ) from error

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._content,)


def _pickled_with(value: Any, modules: list[ModuleType]) -> bytes:
    """Pickles a value with the code and the data that it uses from these modules."""
    with ExitStack() as registered:
        for module in modules:
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                registered.callback(cloudpickle.unregister_pickle_by_value, module)
        return cloudpickle.dumps(value)


def label_of(function: Callable[..., Any]) -> str:
    """Returns a function's name for a transform's label. A lambda goes by its file and line."""
    name = getattr(function, "__name__", type(function).__name__)
    if name != "<lambda>":
        return name
    code = function.__code__
    return f"<lambda at {os.path.basename(code.co_filename)}:{code.co_firstlineno}>"
