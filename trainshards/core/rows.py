"""Turns dicts, one per row, into a chunk and back."""

import itertools
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa

from trainshards.core.arrays import Array, Ragged, holds, is_list, value_range
from trainshards.core.chunk import Chunk, Places, Reject
from trainshards.core.columns import UNKNOWN, Column, as_declared, columns_of, make_table
from trainshards.core.conventions import with_usual_roles
from trainshards.core.errors import BadRecordError, JobError
from trainshards.core.origins import RowOrigins
from trainshards.core.reached import as_read

Row = Mapping[str, Any]

# From these counts the sink tells how many of the rows that left as dicts came back.
DICTS_IN, DICTS_OUT, READ_BEFORE_DICTS = "dicts_in", "dicts_out", "records_read_before_dicts"
REJECTS_LOGGED = "rejects_logged"

_SOURCE = "a PCollection of dicts"
_SAMPLE_ROWS = 4096


def chunk_from_rows(rows: Sequence[Row]) -> Chunk:
    """Makes a chunk of dicts, and rejects those whose fields or types differ from most others'."""
    columns = [usual_column(name, rows) or Column(name, UNKNOWN) for name in usual_names(rows)]
    parsed, positions, rejects = [], [], []
    for position, row in enumerate(rows, 1):
        try:
            parsed.append(parse_row(row, columns, allow_others=False))
            positions.append(position)
        except BadRecordError as error:
            rejects.append(Reject(_SOURCE, "record", position, str(error)))
    # These positions count within a batch, which nobody could find again.
    places = Places.within(_SOURCE, "record", positions)
    places = replace(places, sequences=RowOrigins.unknown(len(positions)))
    table = with_usual_roles(table_from_parsed(parsed))
    return as_read(Chunk(table, places, tuple(rejects), Counter({"records_read": len(rows)})))


def account_of(chunk: Chunk) -> Chunk:
    """Strips a chunk of its rows, so that its counts reach the sink while they go on as dicts."""
    counts = chunk.counts.copy()
    counts[READ_BEFORE_DICTS] += counts.pop("records_read", 0)
    counts[DICTS_OUT] += chunk.table.num_rows if chunk.places.are_whole else 0
    counts[REJECTS_LOGGED] += len(chunk.rejects)
    empty = chunk.with_table(pa.table({}), np.empty(0, np.int64))
    return replace(empty, counts=counts, split="train", shard=None, numbered=())


def usual_names(sample: Sequence[Row]) -> list[str]:
    """The fields that at least half of the rows have, in the order of their first use."""
    uses = Counter(name for row in sample for name in row if isinstance(name, str))
    return [name for name, count in uses.items() if 2 * count >= len(sample)]


def usual_column(name: str, sample: Sequence[Row]) -> Column | None:
    """Infers a field's type from a sample of rows, or returns None if no row has a usable value.

    The commonest type wins, so that a stray value is rejected and does not spoil the column.
    Integers become floats if more than one value in a hundred is a float.
    """
    cells = []
    for row in sample[:_SAMPLE_ROWS]:
        with suppress(BadRecordError):
            cells.append(_parse(name, row.get(name)))
    columns = Counter(column for column, _ in cells)
    usual = max(columns, key=lambda c: (c.dtype != UNKNOWN, columns[c]), default=None)
    if usual is None or not usual.is_number:
        return usual
    # JSON writes a whole float as an integer, and a small hash as it does a signed number.
    floats = [c for c in columns if _kind(c) == "f" and c.shape == usual.shape]
    if usual.is_integer and 100 * sum(columns[c] for c in floats) > len(cells):
        usual = floats[0]
    elif usual.is_integer and any(column.dtype == "uint64" for column in columns):
        is_signed = any(c.is_integer and value.min(initial=0) < 0 for c, value in cells)
        usual = replace(usual, dtype="int64" if is_signed else "uint64")
    if len(usual.shape) < 2:
        return usual
    shapes = [value.shape for c, value in cells if len(c.shape) == len(usual.shape)]
    return replace(usual, shape=_inner_shape(shapes) or usual.shape)


def _inner_shape(shapes: list[tuple[int, ...]]) -> tuple[int, ...] | None:
    """Finds the shape of arrays that vary in one dimension other than the first, if they do."""
    commonest = [Counter(sizes).most_common(1)[0] for sizes in zip(*shapes, strict=True)]
    shape = tuple(size if 100 * count >= 99 * len(shapes) else -1 for size, count in commonest)
    return shape if shape.count(-1) == 1 and shape[0] > 0 and 0 not in shape else None


def why_unusable(name: str, sample: Sequence[Row]) -> str:
    """Says what is wrong with the first value of a field that `usual_column` found no type for."""
    try:
        _parse(name, next((row[name] for row in sample if row.get(name) is not None), None))
    except BadRecordError as error:
        return str(error)
    return f"field {name!r} is missing or null"


def parse_row(row: Row, columns: Sequence[Column], *, allow_others: bool) -> tuple[Any, ...]:
    """Checks a dict against the columns, and returns its cells for `table_from_parsed`.

    Raises BadRecordError if it does not fit. A number may be wider than its column says, but a
    float does not fit among integers.
    """
    cells = [_parse(column.name, row.get(column.name)) for column in columns]
    for place, (usual, (found, value)) in enumerate(zip(columns, cells, strict=True)):
        if found != usual:
            cells[place] = _fitted(found, value, usual), value
    if len(row) > len(cells) and not allow_others:
        other = next(name for name in row if all(name != column.name for column in columns))
        raise BadRecordError(f"the record has a field that most lack, {str(other)[:80]!r}")
    return tuple(cells)


def _fitted(found: Column, value: Any, usual: Column) -> Column:
    """The type of a cell that is not the usual one. Raises BadRecordError if they do not mix."""
    if len(found.shape) == len(usual.shape) > 1:
        if any(size not in (-1, own) for size, own in zip(usual.shape, value.shape, strict=True)):
            raise BadRecordError(
                f"field {usual.name!r} is not {usual.describe()}, as in others; an array may vary "
                "in one dimension, so pad the rest, or leave it out with `columns`"
            )
        found = replace(found, shape=usual.shape)
    kinds = _kind(found), _kind(usual)
    if kinds == ("i", "f"):
        fits = _floats_hold(value)
    elif kinds == ("i", "i") and (found.dtype == "uint64") != (usual.dtype == "uint64"):
        fits = holds("uint64" if usual.dtype == "uint64" else "int64", *value_range(value))
        found = replace(found, dtype="uint64" if usual.dtype == "uint64" else "int64")
    else:
        fits = UNKNOWN in kinds or kinds[0] == kinds[1]
    if not fits or len(found.shape) != len(usual.shape):
        raise BadRecordError(f"field {usual.name!r} is not {usual.describe()}, as in others")
    return found


def _floats_hold(integers: Array) -> bool:
    return max(map(abs, value_range(integers))) <= 2**53


def _kind(column: Column) -> str:
    return np.dtype(column.dtype).kind.replace("u", "i") if column.is_number else column.dtype


def rows_from_table(table: pa.Table) -> Iterator[dict[str, Any]]:
    """Yields a dict for each row. Lists of numbers come as NumPy arrays of the declared type."""
    columns = columns_of(table)
    declared = as_declared(table, columns)
    cells = [_cells(column, declared[column.name]) for column in columns]
    for row in zip(*cells, strict=True):
        yield dict(zip(table.column_names, row, strict=True))


def table_from_cells(columns: Sequence[Column], rows: Sequence[Sequence[Any]]) -> pa.Table:
    """Makes a table of rows that have a value for each column.

    Raises ValueError or TypeError if a value does not fit.
    """
    cells = zip(columns, zip(*rows, strict=True), strict=True)
    return make_table({column: _as_array(column, values) for column, values in cells})


def _as_array(column: Column, values: Sequence[Any]) -> pa.Array:
    if not column.is_number:
        return pa.array([list(v) for v in values] if column.shape else values, column.arrow_type)
    if not column.shape:
        return pa.array(np.array(values, column.dtype))
    return Ragged.from_rows([np.asarray(v, column.dtype).reshape(-1) for v in values]).to_arrow()


def flat_cells(array: pa.ChunkedArray) -> list[Any]:
    """Gives a value for each row. Lists of numbers come as flat NumPy views, not copies."""
    if not (is_list(array.type) and pa.types.is_primitive(array.type.value_type)):
        return list(array.to_pylist())
    values, offsets = Ragged.from_arrow(array)
    return [values[start:stop] for start, stop in itertools.pairwise(offsets.tolist())]


def _cells(column: Column, array: pa.ChunkedArray) -> list[Any]:
    if not (column.shape and column.is_number):
        return list(array.to_pylist())
    return [cell.reshape(column.shape).copy() for cell in flat_cells(array)]


def _parse(name: str, value: Any) -> tuple[Column, Any]:
    if value is None:
        raise BadRecordError(f"field {name!r} is missing or null")
    is_sequence = isinstance(value, list | tuple)
    for kind, dtype in ((str, "string"), (bytes, "bytes")):
        if isinstance(value, kind):
            return Column(name, dtype), _encoded(name, value)
        if is_sequence and value and all(isinstance(item, kind) for item in value):
            return Column(name, dtype, (-1,)), [_encoded(name, item) for item in value]
    if is_sequence and not value:
        return Column(name, UNKNOWN, (-1,)), np.empty(0, bool)
    array = _numbers(name, value)
    return Column(name, array.dtype.name, (-1, *array.shape[1:]) if array.ndim else ()), array


def _encoded(name: str, value: Any) -> Any:
    try:
        return value.encode() if isinstance(value, str) else value
    except UnicodeEncodeError:
        raise BadRecordError(f"field {name!r} is not valid Unicode") from None


def _numbers(name: str, value: Any) -> Array:
    try:
        array = np.asarray(value)
    except ValueError:
        raise BadRecordError(f"field {name!r} holds lists of uneven length") from None
    # NumPy makes floats or objects of integers that share no type.
    if array.dtype.kind == "O" or (
        array.dtype == np.float64
        and isinstance(value, list | tuple)
        and (np.abs(array) >= 2**53).any()
    ):
        array = _exactly(name, np.asarray(value, object))
    if array.dtype.kind not in "biuf" or array.itemsize > 8:
        raise BadRecordError(f"field {name!r} is not numbers, a string or bytes")
    return array


def _exactly(name: str, objects: Array) -> Array:
    """Gives numbers a type that changes none of them. Other objects stay as they are."""
    items = [
        item.item() if isinstance(item, np.generic | np.ndarray) and not item.ndim else item
        for item in objects.flat
    ]
    if not all(isinstance(item, int | float) for item in items):
        return objects
    integers = [item for item in items if isinstance(item, int)]
    if len(integers) == len(items):
        for dtype in ("int64", "uint64"):
            if holds(dtype, min(items, default=0), max(items, default=0)):
                return np.array(items, dtype).reshape(objects.shape)
    if all(abs(item) <= sys.float_info.max and float(item) == item for item in integers):
        return np.array(items, np.float64).reshape(objects.shape)
    raise BadRecordError(
        f"field {name!r} holds numbers that no one type of 64 bits holds; write them as strings"
    )


def table_from_parsed(rows: Sequence[Sequence[tuple[Column, Any]]]) -> pa.Table:
    """Makes a table of the results of `parse_row`. A column's type holds all its cells."""
    return make_table(dict(_build_column(cells) for cells in zip(*rows, strict=True)))


def _build_column(cells: Sequence[tuple[Column, Any]]) -> tuple[Column, pa.Array]:
    kinds = dict.fromkeys(column for column, _ in cells)
    column = reduce(Column.merged, kinds)
    if len(kinds) > 1 and not all(
        _floats_hold(value) for own, value in cells if own.is_integer and not column.is_integer
    ):
        raise JobError(f"Column {column.name!r} has floats, and integers that floats would round.")
    return column, _as_array(column, [value for _, value in cells])
