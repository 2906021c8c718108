"""Ragged arrays, moved between Arrow and NumPy without touching single rows."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

Array = npt.NDArray[Any]

_INTEGER_TYPES = ("uint8", "int8", "uint16", "int16", "int32", "int64", "uint64")


class Ragged(NamedTuple):
    """Rows of any length. Row i is `values[offsets[i]:offsets[i + 1]]`, and `offsets[0]` is 0."""

    values: Array
    offsets: Array

    @classmethod
    def from_lengths(cls, values: Array, lengths: npt.ArrayLike) -> "Ragged":
        """Cuts `values` into consecutive rows, without copying or checking them."""
        return cls(values, offsets_of(lengths))

    @classmethod
    def from_rows(cls, rows: list[Array]) -> "Ragged":
        """Copies the rows into one array of their common type, which is uint8 for no rows."""
        values = np.concatenate(rows) if rows else np.empty(0, np.uint8)
        return cls.from_lengths(values, [len(row) for row in rows])

    @classmethod
    def from_matrix(cls, matrix: Array) -> "Ragged":
        """Makes a row of each of the matrix's rows, without copying if it is contiguous."""
        rows, width = matrix.shape
        return cls(matrix.reshape(-1), np.arange(rows + 1, dtype=np.int64) * width)

    @classmethod
    def stacked(cls, parts: Sequence["Ragged"]) -> "Ragged":
        """Puts the rows of the parts one after the other. A single part is not copied."""
        if len(parts) == 1:
            return parts[0]
        values = np.concatenate([part.values for part in parts])
        return cls.from_lengths(values, np.concatenate([part.lengths for part in parts]))

    @classmethod
    def from_arrow(cls, column: pa.Array | pa.ChunkedArray) -> "Ragged":
        """Views a list column as its elements, or a string or binary column as its bytes."""
        array = contiguous(column)
        if is_list(array.type):
            if pa.types.is_fixed_size_list(array.type):
                if not array.null_count:
                    values = array.flatten().to_numpy(zero_copy_only=False)
                    return cls.from_matrix(values.reshape(len(array), array.type.list_size))
                array = array.cast(pa.list_(array.type.value_type))
            offsets = array.offsets.to_numpy().astype(np.int64) if len(array) else offsets_of([])
            return cls(array.flatten().to_numpy(zero_copy_only=False), offsets - offsets[0])
        array = array.cast(pa.large_binary())
        _, offset_buffer, data = array.buffers()
        offsets = np.frombuffer(offset_buffer, np.int64, len(array) + 1, array.offset * 8)
        values = np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]]
        return cls(values, offsets - offsets[0])

    @property
    def lengths(self) -> Array:
        """The number of elements in each row, computed anew on each use."""
        return np.diff(self.offsets)

    def to_arrow(self) -> pa.Array:
        """Gives a list array with 32-bit offsets, so it holds fewer than 2**31 elements."""
        return pa.ListArray.from_arrays(pa.array(self.offsets, pa.int32()), pa.array(self.values))

    def to_binary(self) -> pa.Array:
        """Gives an Arrow binary array whose values are the rows' bytes, as they lie in memory."""
        buffers = [None, self.offsets * self.values.itemsize, np.ascontiguousarray(self.values)]
        return pa.Array.from_buffers(
            pa.large_binary(),
            len(self.offsets) - 1,
            [part if part is None else pa.py_buffer(part) for part in buffers],
        )

    def views(self, rows: list[int]) -> list[Array]:
        """The rows at these indices, as slices that share memory with `values`."""
        values, offsets = self.values, self.offsets.data  # a memoryview gives plain integers
        return [values[offsets[row] : offsets[row + 1]] for row in rows]

    def ranges(self, rows: Array, starts: Array | int, lengths: Array) -> "Ragged":
        """Copies, for each i, `lengths[i]` elements of the row `rows[i]` from `starts[i]` on."""
        return gather_ranges(self.values, self.offsets[rows] + starts, lengths)

    def take(self, rows: Array, most: int | None = None) -> "Ragged":
        """Copies the rows at these indices, each cut to its first `most` elements."""
        lengths = self.lengths[rows]
        return self.ranges(rows, 0, lengths if most is None else np.minimum(lengths, most))

    def extended(self, counts: Array, value: int) -> "Ragged":
        """Appends `counts[i]` times `value` to row i."""
        run = np.full(counts.sum(), value, narrowest_type(value, value))
        return join_rows(self, Ragged.from_lengths(run, counts))

    def rows_with(self, flagged: Array) -> Array:
        """Takes a flag for each element, and flags the rows that have a flagged element."""
        rows = np.zeros(len(self.offsets) - 1, bool)
        rows[np.searchsorted(self.offsets, np.flatnonzero(flagged), side="right") - 1] = True
        return rows


def numbers_in(column: pa.Array | pa.ChunkedArray) -> Ragged:
    """A column of numbers as ragged rows. A single number counts as a row of one."""
    if is_list(column.type):
        return Ragged.from_arrow(column)
    return Ragged.from_matrix(contiguous(column).to_numpy(zero_copy_only=False)[:, np.newaxis])


def offsets_of(lengths: npt.ArrayLike) -> Array:
    """The running total as int64, with a leading 0: [2, 3] gives [0, 2, 5]."""
    offsets = np.concatenate([[0], lengths], dtype=np.int64, casting="unsafe")
    return np.cumsum(offsets, out=offsets)


def contiguous(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Gives one plain array, and copies only if the column has several chunks."""
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def converted(column: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray:
    """Casts a column. With a slice of lists, Arrow alone would cast the rows behind it too."""
    if column.type != kind and pa.types.is_list(column.type):
        own = (
            pa.concat_arrays([one]) if one.offsets[-1].as_py() < len(one.values) else one
            for one in column.chunks
            if len(one)
        )
        column = pa.chunked_array(own, column.type)
    return column.cast(kind)


def is_list(kind: pa.DataType) -> bool:
    """Whether an Arrow type is a list, a large list or a list of a fixed size."""
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def holds_null(column: pa.ChunkedArray) -> Array:
    """Flags the rows that are null, or are lists with a null."""
    array = contiguous(column)
    if not (array.null_count or (is_list(array.type) and array.values.null_count)):
        return np.zeros(len(array), bool)
    flags = array.is_null().to_numpy(zero_copy_only=False, writable=True)
    if is_list(array.type) and (elements := array.flatten()).null_count:
        owners = np.repeat(np.arange(len(array)), pc.list_value_length(array).fill_null(0))
        flags[owners[elements.is_null().to_numpy(zero_copy_only=False)]] = True
    return flags


def gather_ranges(values: Array, starts: Array, lengths: Array) -> Ragged:
    """Copies `values[start:start + length]` for each range. Ranges may overlap."""
    offsets = offsets_of(lengths)
    if not offsets[-1]:
        return Ragged(np.empty(0, values.dtype), offsets)
    # Arrow copies a string in a twentieth of the time that it takes for a list view. So each range
    # becomes a string, and the stretches between them, which may run backwards, are never taken.
    bounds = np.empty(2 * len(starts) + 2, np.int64)
    bounds[1:-1:2] = starts
    np.add(starts, lengths, out=bounds[2:-1:2], casting="unsafe")
    bounds[0], bounds[-1] = 0, min(len(values), 3 * offsets[-1])  # Arrow reserves half of this
    if lengths.min() < 0 or bounds.min() < 0 or bounds.max() > len(values):
        raise IndexError("a range lies outside its values")
    strings = Ragged(values, bounds).to_binary().take(np.arange(1, len(bounds) - 1, 2))
    return Ragged(np.frombuffer(strings.buffers()[2], values.dtype, offsets[-1]), offsets)


def pad_rows(values: Array, starts: Array, lengths: Array, width: int, pad: int) -> Array:
    """Row i is `lengths[i]` values from `starts[i]` on, and then `pad`, which must fit the type."""
    # Each row is gathered from two ranges: its own values, and a part of one row of padding.
    source = np.concatenate([np.full(width, pad, values.dtype), values])
    firsts = np.column_stack([width + starts, np.zeros_like(starts)]).ravel()
    sizes = np.column_stack([lengths, width - lengths]).ravel()
    return gather_ranges(source, firsts, sizes).values.reshape(len(starts), width)


def take_rows(table: pa.Table, indices: Array) -> pa.Table:
    """The rows at these indices. It is faster than Arrow's `take`, which copies lists slowly."""

    def take(column: pa.ChunkedArray) -> pa.Array:
        array = contiguous(column)
        is_list_of_numbers = pa.types.is_list(array.type) and (
            pa.types.is_integer(array.type.value_type)
            or pa.types.is_floating(array.type.value_type)
        )
        if not (is_list_of_numbers and len(indices)) or array.null_count or array.values.null_count:
            return array.take(indices)
        offsets = array.offsets.to_numpy()
        starts = offsets[indices]
        rows = gather_ranges(array.values.to_numpy(), starts, offsets[indices + 1] - starts)
        return rows.to_arrow().cast(array.type)

    return pa.Table.from_arrays(list(map(take, table.columns)), schema=table.schema)


def join_rows(*parts: Ragged) -> Ragged:
    """Concatenates the parts row by row: row i of the result is row i of each part in turn."""
    if len(parts) == 1:
        return parts[0]
    dtype = np.result_type(*(part.values.dtype for part in parts))
    parts = tuple(Ragged(values.astype(dtype, copy=False), offsets) for values, offsets in parts)
    nothing = pa.scalar(b"", pa.large_binary())
    joined = Ragged.from_arrow(
        pc.binary_join_element_wise(*(part.to_binary() for part in parts), nothing)
    )
    return Ragged(joined.values.view(dtype), joined.offsets // dtype.itemsize)


def surrounded(rows: Ragged, before: Array, after: Array) -> Ragged:
    """Puts the same values around every row, in a third of the time that `join_rows` takes."""
    dtype = np.result_type(rows.values, before, after)
    between = np.concatenate([after, before], dtype=dtype)
    if not len(between):
        return rows
    # With an empty row at each end, every row lies between two separators.
    offsets = np.concatenate([[0], rows.offsets, rows.offsets[-1:]])
    strings = Ragged(rows.values.astype(dtype, copy=False), offsets).to_binary()
    whole = pa.LargeListArray.from_arrays([0, len(strings)], strings)
    joined = pc.binary_join(whole, pa.scalar(between.tobytes(), pa.large_binary()))
    values = Ragged.from_arrow(joined).values.view(dtype)
    added = np.arange(0, len(rows.offsets) * len(between), len(between))
    return Ragged(values[len(after) : len(values) - len(before)], rows.offsets + added)


def repeated_where(flags: Array, values: Array) -> Ragged:
    """A row for each flag, which holds the values if it is set, and is empty otherwise."""
    return Ragged.from_lengths(np.tile(values, int(flags.sum())), flags * len(values))


def ends_with(rows: Ragged, token: int) -> Array:
    """Flags the rows whose last element is this token."""
    flags = rows.lengths > 0
    flags[flags.copy()] = rows.values[rows.offsets[1:][flags] - 1].astype(np.int64) == token
    return flags


def ranks_within(counts: Array) -> tuple[Array, Array]:
    """Numbers the members of groups of these sizes, and returns each one's group and rank.

    For the sizes [2, 0, 1], the groups are [0, 0, 2] and the ranks are [0, 1, 0].
    """
    groups = np.repeat(np.arange(len(counts)), counts)
    return groups, np.arange(len(groups)) - offsets_of(counts)[groups]


def value_range(values: Array) -> tuple[int, int]:
    """Returns a lower and an upper bound of the integers. The range always includes 0."""
    if values.dtype.kind == "i" and values.dtype.isnative:
        # Seen as unsigned, a negative number is huge, so one pass usually finds both ends.
        high = int(values.view(f"u{values.itemsize}").max(initial=0))
        if high < 2 ** (8 * values.itemsize - 1):
            return 0, high
    return 0 if values.dtype.kind == "u" else int(values.min(initial=0)), int(values.max(initial=0))


def narrowest_type(low: int, high: int) -> np.dtype[Any]:
    """The smallest integer type that holds every value from `low` to `high`."""
    return next(np.dtype(name) for name in _INTEGER_TYPES if holds(name, low, high))


def holds(dtype: str, low: int, high: int) -> bool:
    """Whether an integer type can represent every value from `low` to `high`, inclusive."""
    least, most = _limits(dtype)
    return least <= low and high <= most


@functools.cache
def _limits(dtype: str) -> tuple[int, int]:
    return np.iinfo(dtype).min, np.iinfo(dtype).max


def narrowed(values: Array, *also: int) -> Array:
    """The same integers, in the smallest type that holds them and `also`."""
    bounds = (*value_range(values), *also)
    return values.astype(narrowest_type(min(bounds), max(bounds)), copy=False)


class RaggedBuilder:
    """Gathers rows of integers, and narrows them while they are still in the CPU's cache."""

    def __init__(self) -> None:
        self._narrow: list[Array] = []
        self._pending: list[Array] = []
        self._pending_size = 0
        self._lengths: list[int] = []

    def append(self, row: Array) -> None:
        """Adds a row. It is not copied at once, so the caller must not change it afterwards."""
        self._pending.append(row)
        self._lengths.append(len(row))
        self._pending_size += len(row)
        if self._pending_size > 2**15:
            self._flush()

    def extend(self, rows: Ragged) -> None:
        """Appends several rows."""
        self._flush()
        self._narrow.append(narrowed(rows.values))
        self._lengths += rows.lengths.tolist()

    def finish(self) -> Ragged:
        """Returns all rows so far, in one integer type that holds them."""
        self._flush()
        values = np.concatenate([np.empty(0, np.uint8), *self._narrow])
        return Ragged.from_lengths(values, self._lengths)

    def _flush(self) -> None:
        if self._pending:
            self._narrow.append(narrowed(np.concatenate([np.empty(0, np.uint8), *self._pending])))
        self._pending, self._pending_size = [], 0


def as_bytes(numbers: Array, dtype: str) -> Ragged:
    """Encodes each number as `dtype`, and gives its bytes as one row."""
    return Ragged.from_matrix(numbers.astype(dtype)[:, np.newaxis].view(np.uint8))


def numbers_at(data: Array, starts: Array, dtype: str) -> Array:
    """Reads one `dtype` at each byte offset, aligned or not, and gives them as int64."""
    return at_each_byte(data, dtype)[starts].astype(np.int64)


def at_each_byte(data: Array, dtype: str) -> Array:
    """A view of bytes whose element i is the `dtype` that starts at `data[i]`."""
    count = max(0, len(data) - np.dtype(dtype).itemsize + 1)
    return np.ndarray(count, dtype, data.data, strides=(1,))
