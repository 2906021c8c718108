"""The rows that were fetched ahead and lie in memory, for a process that is about to read them."""

import itertools
import operator
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from trainshards.core.arrays import Array, Ragged

Cells = dict[str, list[Any]]


class HeldRun(NamedTuple):
    """Some neighbouring rows, numbered through all shards. Each column has them in pieces."""

    rows: range
    columns: dict[str, list[Ragged]]


class _HeldColumn:
    """One column of a window's rows.

    A row is cut out only when it is asked for. An array that was made long before has left the
    CPU's cache, and takes longer to touch than a new one takes to make.
    """

    def __init__(self, pieces: list[tuple[int, Ragged]]) -> None:
        """Takes each piece with its first row. They may overlap, as those of two epochs do."""
        self._firsts: list[int] = []
        # Each is a first row, a stop, values and offsets. The empty one is for rows before all.
        self._pieces: list[tuple[int, int, Array, Any]] = [(0, 0, *Ragged.from_rows([]))]
        for first, (values, offsets) in sorted(pieces, key=operator.itemgetter(0)):
            stop = first + len(offsets) - 1
            if stop > self._pieces[-1][1]:
                self._firsts.append(first)
                self._pieces.append((first, stop, values, offsets.data))  # it gives plain integers

    def find(self, rows: list[int]) -> list[Array | None]:
        """Gives a view of each row, or None for one that it lacks."""
        firsts, pieces, cells = self._firsts, self._pieces, []
        for row in rows:
            first, stop, values, bounds = pieces[bisect_right(firsts, row)]
            at = row - first
            cells.append(values[bounds[at] : bounds[at + 1]] if row < stop else None)
        return cells


class HeldRows:
    """A data set's runs in memory, in a set for each window of each loop that fetches ahead.

    Attributes:
        asked: The number of rows that this process has looked for, whether they were here or not.
    """

    def __init__(self) -> None:
        self.asked = 0
        self._windows: dict[Hashable, dict[str, _HeldColumn]] = {}

    def put(self, window: Hashable, runs: Iterable[HeldRun]) -> None:
        """Replaces the runs of a window. With none, it is forgotten."""
        columns = defaultdict[str, list[tuple[int, Ragged]]](list)
        for run in runs:
            for name, pieces in run.columns.items():
                counts = (len(piece.offsets) - 1 for piece in pieces)
                firsts = itertools.accumulate(counts, initial=run.rows.start)
                columns[name] += zip(firsts, pieces, strict=False)
        if columns:
            self._windows[window] = {name: _HeldColumn(own) for name, own in columns.items()}
        else:
            self._windows.pop(window, None)

    def find(self, rows: list[int], names: list[str]) -> tuple[Cells, Sequence[int]]:
        """Gives the cells of these rows, and the slots that are left empty for lack of a row."""
        self.asked += len(rows)
        windows = list(self._windows.values())
        if not windows:
            return {name: [None] * len(rows) for name in names}, range(len(rows))
        found = {name: windows[-1][name].find(rows) for name in names}
        missing = [slot for slot, cell in enumerate(found[names[0]]) if cell is None]
        for earlier in windows[:-1] if missing else ():
            for name in names:
                cells = earlier[name].find([rows[slot] for slot in missing])
                for slot, cell in zip(missing, cells, strict=True):
                    found[name][slot] = cell
            missing = [slot for slot in missing if found[names[0]][slot] is None]
        return found, missing
