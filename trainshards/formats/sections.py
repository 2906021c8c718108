"""Gives a loader single rows of the tables that a shard consists of, without calling Arrow."""

import copy
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa

from trainshards.core.arrays import Ragged, contiguous, is_list
from trainshards.core.rows import flat_cells


class Section:
    """A table that is ready to give single rows.

    Shuffled rows nearly all lie in different tables, and a `take` from each would cost many times
    as much as copying the row.

    Args:
        table: Rows in plain types, with one chunk for each column.
        copies: Whether to copy each row. A view keeps its whole table in memory.
    """

    def __init__(self, table: pa.Table, *, copies: bool) -> None:
        self.table = table
        self.getters = {
            name: _getter(contiguous(table[name]), copies) for name in table.column_names
        }


def _getter(array: pa.Array, copies: bool) -> Callable[[int], Any]:
    """Makes a function that gives a row's cell, as `flat_cells` does."""
    if not is_list(array.type):
        return lambda row: array[row].as_py()
    element = array.type.value_type
    if array.values.null_count or not (
        pa.types.is_integer(element) or pa.types.is_floating(element)
    ):
        # NumPy cannot view these in place.
        return lambda row: copy.copy(flat_cells(array.slice(row, 1))[0])
    values, offsets = Ragged.from_arrow(array)
    bounds = offsets.data  # a memoryview gives plain integers
    if copies:
        return lambda row: values[bounds[row] : bounds[row + 1]].copy()
    return lambda row: values[bounds[row] : bounds[row + 1]]


def cells_from_sections(
    starts: Sequence[int], indices: list[int], section: Callable[[int], Section]
) -> dict[str, list[Any]]:
    """Does the work of `Reader.cells`. It asks for each section once, and holds one at a time.

    `section(i)` holds the rows from `starts[i]` on.
    """
    cells: dict[str, list[Any]] = defaultdict(lambda: [None] * len(indices))
    start = stop = 0
    for slot in sorted(range(len(indices)), key=indices.__getitem__):
        index = indices[slot]
        if index >= stop:
            number = bisect_right(starts, index) - 1
            start, stop, getters = starts[number], starts[number + 1], section(number).getters
        for name, get in getters.items():
            cells[name][slot] = get(index - start)
    return dict(cells)
