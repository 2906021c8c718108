"""Gives a loader the rows of an Arrow file of lists of numbers, as slices of the file's map."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from trainshards.core.arrays import Array


class NotInPlaceError(Exception):
    """A batch's rows cannot simply be viewed, since it holds a null or Arrow had to convert it."""


def are_lists_of_numbers(schema: pa.Schema) -> bool:
    """Whether `MappedLists` can read all the columns."""
    return all(
        isinstance(kind, pa.ListType | pa.LargeListType)
        and (pa.types.is_integer(kind.value_type) or pa.types.is_floating(kind.value_type))
        for kind in schema.types
    )


class MappedLists:
    """Keeps the place of each row in the whole file, so that reading it is a single slice.

    Shuffled rows nearly all lie in different batches, and finding each row's batch would take as
    long as copying the row. A batch's places are noted when the first of its rows is asked for.

    Args:
        content: The file's bytes.
        schema: Its columns.
        starts: The first row of each batch, and then the number of all rows.
    """

    def __init__(self, content: Array, schema: pa.Schema, starts: Sequence[int]) -> None:
        self._starts = starts
        self._unread = set(np.flatnonzero(np.diff(starts)).tolist())
        self._columns = {}
        for field in schema:
            dtype = pa.array([], field.type.value_type).to_numpy().dtype
            values = np.frombuffer(content, dtype, len(content) // dtype.itemsize)
            firsts, stops = np.zeros((2, starts[-1]), np.min_scalar_type(len(values)))
            self._columns[field.name] = values, firsts.data, stops.data  # they give plain integers

    def cells(
        self, indices: list[int], batch: Callable[[int], pa.RecordBatch]
    ) -> dict[str, list[Any]]:
        """Gives the rows by column, or raises NotInPlaceError. `batch` gives a checked batch."""
        if self._unread:
            for number in self._unread & {bisect_right(self._starts, i) - 1 for i in indices}:
                self._note_places(number, batch(number))
        return {
            name: [values[firsts[index] : stops[index]] for index in indices]
            for name, (values, firsts, stops) in self._columns.items()
        }

    def _note_places(self, number: int, batch: pa.RecordBatch) -> None:
        rows = slice(*self._starts[number : number + 2])
        for name, array in zip(batch.schema.names, batch.columns, strict=True):
            values, firsts, stops = self._columns[name]
            if array.null_count or array.values.null_count:
                raise NotInPlaceError
            if len(own := array.values.to_numpy()):
                place, rest = divmod(own.ctypes.data - values.ctypes.data, values.itemsize)
                if rest or not 0 <= place <= len(values) - len(own):
                    raise NotInPlaceError
                bounds = place + array.offsets.to_numpy().astype(np.int64)
                np.asarray(firsts)[rows], np.asarray(stops)[rows] = bounds[:-1], bounds[1:]
        self._unread.discard(number)
