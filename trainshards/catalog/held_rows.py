"""The rows that were fetched ahead and lie in memory, for a process that is about to read them."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

Cells = dict[str, list[Any]]


class HeldRun(NamedTuple):
    """The cells of some neighbouring rows, which are numbered through all shards."""

    rows: range
    cells: Cells


class HeldRows:
    """A data set's runs in memory, in a set for each window of each loop that fetches ahead.

    Attributes:
        asked: The number of rows that this process has looked for, whether they were here or not.
    """

    def __init__(self) -> None:
        self.asked = 0
        self._windows: dict[Hashable, dict[str, dict[int, Any]]] = {}

    def put(self, window: Hashable, runs: Iterable[HeldRun]) -> None:
        """Replaces the runs of a window. With none, it is forgotten."""
        columns: dict[str, dict[int, Any]] = {}
        for run in runs:
            for name, cells in run.cells.items():
                columns.setdefault(name, {}).update(zip(run.rows, cells, strict=True))
        if columns:
            self._windows[window] = columns
        else:
            self._windows.pop(window, None)

    def find(self, rows: list[int], names: list[str]) -> tuple[Cells, Sequence[int]]:
        """Gives the cells of these rows, and the slots that are left empty for lack of a row."""
        self.asked += len(rows)
        windows = list(self._windows.values())
        if not windows:
            return {name: [None] * len(rows) for name in names}, range(len(rows))
        found = {name: list(map(windows[-1][name].get, rows)) for name in names}
        missing = [slot for slot, cell in enumerate(found[names[0]]) if cell is None]
        for earlier in windows[:-1]:
            for slot in missing:
                for name in names:
                    found[name][slot] = earlier[name].get(rows[slot])
            missing = [slot for slot in missing if found[names[0]][slot] is None]
        return found, missing
