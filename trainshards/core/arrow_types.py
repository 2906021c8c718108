"""Arrow has several types each for strings, bytes and lists. This converts to one of each."""

import json
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainshards.core.arrays import Array, contiguous, holds_null, is_list, offsets_of
from trainshards.core.columns import Column, make_table
from trainshards.core.errors import JobError

_LISTS = (
    pa.ListType,
    pa.LargeListType,
    pa.FixedSizeListType,
    pa.ListViewType,
    pa.LargeListViewType,
)
_HUGGING_FACE_ARRAY = "datasets.features.features.Array"


def plain_column(field: pa.Field, cells: pa.Array | pa.ChunkedArray) -> tuple[Column, pa.Array]:
    """Converts a column of any Arrow type to the plain type that chunks use, and declares it.

    Nulls and narrow integers stay. Raises JobError for a type that shards cannot hold.
    """
    array, shape = _plain(contiguous(cells)), _shape_of(field)
    if shape:
        array = _flat(field.name, array, shape)
    column = Column.from_field(field.with_type(array.type))
    column = replace(column, shape=shape) if shape and column.is_number else column
    if shape and not column.is_number:
        raise JobError(f"Column {field.name!r} has several dimensions, and does not hold numbers.")
    is_narrow = column.is_integer and (not column.shape or pa.types.is_list(array.type))
    return column, array if is_narrow else array.cast(column.arrow_type)


def plain_table(table: pa.Table, path: str) -> pa.Table:
    """Converts every column for a loader. Raises JobError for a null that NumPy cannot give."""
    plain = dict(map(plain_column, table.schema, table.columns))
    for column, array in plain.items():
        lacks_list = column.is_number and column.shape and array.null_count  # it would look empty
        if lacks_list or (column.is_integer and holds_null(array).any()):
            raise JobError(
                f"Column {column.name!r} of {path} holds a null, which NumPy cannot give.\n"
                "beam-jobs convert rejects such rows, and keeps the others."
            )
    return make_table(plain)


def respelled(table: pa.Table) -> pa.Table:
    """Converts a file's columns to plain types, and leaves alone those that shards cannot hold."""
    for place, field in enumerate(table.schema):
        if not _is_described(field):
            field = field.with_metadata(
                {k: v for k, v in (field.metadata or {}).items() if k.startswith(b"ARROW:")}
            )
            array = table.column(place)
            with suppress(JobError):  # it is an error only once the column is wanted
                column, array = plain_column(field, array)
                field = column.field(array.type)
            table = table.set_column(place, field, array)
    return table


def _is_described(field: pa.Field) -> bool:
    """Whether a field has a plain type that agrees with our declaration in its metadata.

    Another tool may change a column's type and leave our metadata on it.
    """
    try:
        declared, found = Column.from_field(field), Column.from_field(field.remove_metadata())
        if declared.is_number and found.is_number and bool(declared.shape) == bool(found.shape):
            return np.can_cast(found.dtype, declared.dtype)
    except (JobError, TypeError, ValueError):
        return False
    return bool(declared.arrow_type == found.arrow_type)


def expanded_size(batch: pa.RecordBatch) -> int:
    """Estimates a batch's bytes once each index into a dictionary is replaced by its text."""
    return sum(map(_expanded_size, batch.columns))


def size_in_a_chunk(stored: int, expanded: int) -> int:
    """The size by which a batch counts towards its chunk: as stored, unless it expands greatly.

    Sizes decide where chunks end, and so the order of a shuffle.
    """
    return expanded if expanded > 4 * stored else stored


def _expanded_size(array: pa.Array) -> int:
    kind = array.type
    if pa.types.is_dictionary(kind) and not pa.types.is_primitive(kind.value_type):
        values = array.dictionary
        try:
            is_view = values.type in (pa.string_view(), pa.binary_view())
            lengths = pc.binary_length(values.cast(pa.large_binary()) if is_view else values)
        except pa.ArrowNotImplementedError:  # they are no texts
            return _expanded_size(values) * len(array) // max(1, len(values))
        return int(pc.sum(lengths.take(array.indices)).as_py() or 0)
    if len(array) and (pa.types.is_string_view(kind) or pa.types.is_binary_view(kind)):
        # A slice's `nbytes` counts the texts of the whole array. Each view begins with its length.
        views = np.frombuffer(array.buffers()[1], "<i4", 4 * len(array), 16 * array.offset)
        return 16 * len(array) + int(views[::4].clip(0).sum(dtype=np.int64))
    if pa.types.is_struct(kind):
        return sum(map(_expanded_size, array.flatten()))
    if is_list(kind) and not pa.types.is_primitive(kind.value_type):
        return _expanded_size(array.flatten())
    return int(array.nbytes)


def _plain(array: pa.Array) -> pa.Array:
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        return array.storage.cast(pa.bool_()) if kind == pa.bool8() else _plain(array.storage)
    if pa.types.is_dictionary(kind):
        return _plain(array.dictionary).take(array.indices)
    if pa.types.is_run_end_encoded(kind):
        return _plain(pc.run_end_decode(array))
    if pa.types.is_string_view(kind):
        return array.cast(pa.string())
    if pa.types.is_binary_view(kind) or pa.types.is_fixed_size_binary(kind):
        return array.cast(pa.binary())
    is_usual = is_list(kind) and pa.types.is_primitive(kind.value_type)
    if is_usual or not isinstance(kind, _LISTS) or pa.types.is_map(kind):
        return array
    # Arrow's own cast misreads a list view whose rows are out of order.
    return _lists(_plain(array.flatten()), _lengths(array), array.is_null())


def _shape_of(field: pa.Field) -> tuple[int, ...] | None:
    """The shape of a field of tensors or nested lists, if its type or its metadata gives one."""
    kind, metadata = field.type, field.metadata or {}
    if isinstance(kind, pa.FixedShapeTensorType):
        if (order := kind.permutation or []) != sorted(order):
            raise JobError(f"Column {field.name!r} is a tensor whose dimensions are permuted.")
        return tuple(kind.shape)
    # Unless `datasets` is imported, its types are only named in the metadata.
    name = metadata.get(b"ARROW:extension:name", b"").decode()
    if getattr(kind, "extension_name", name).startswith(_HUGGING_FACE_ARRAY):
        stated = metadata.get(b"ARROW:extension:metadata") or kind.__arrow_ext_serialize__()
        return tuple(-1 if size is None else size for size in json.loads(stated)[0])
    inner = []
    while isinstance(kind, _LISTS) and pa.types.is_fixed_size_list(kind := kind.value_type):
        inner.append(kind.list_size)
    return (-1, *inner) if inner and not isinstance(kind, _LISTS) else None


def _flat(name: str, array: pa.Array, shape: tuple[int, ...]) -> pa.Array:
    """Flattens each row's lists of lists to one list. A row with a null list in it becomes null."""
    for size in shape[1:]:
        if not is_list((inner := array.flatten()).type):
            break
        if not pc.all(pc.equal(pc.list_value_length(inner), size), min_count=0).as_py():
            raise JobError(f"Column {name!r} does not have the shape {shape} that it declares.")
        bounds = offsets_of(_lengths(array))
        lengths = np.diff(offsets_of(_lengths(inner))[bounds])
        is_short = pa.array(lengths != size * np.diff(bounds))
        array = _lists(inner.flatten(), lengths, pc.or_(array.is_null(), is_short))
    return array


def _lengths(lists: pa.Array) -> Array:
    return pc.list_value_length(lists).fill_null(0).to_numpy()


def _lists(values: pa.Array, lengths: Array, is_null: pa.Array) -> pa.Array:
    offsets = pa.array(offsets_of(lengths), pa.int32())
    return pa.ListArray.from_arrays(offsets, values, mask=is_null if is_null.true_count else None)
