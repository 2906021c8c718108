"""What a column is declared to hold, and what it is for.

Integers travel in the narrowest type that holds them, because memory traffic decides a job's
speed. The type that readers see rides along as metadata of the Arrow field, and so does the role.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, reduce
from typing import Any

import numpy as np
import pyarrow as pa

from trainshards.core.arrays import converted, is_list
from trainshards.core.errors import JobError

RAGGED = (-1,)
IGNORED_LABEL = -100
UNKNOWN = "null"  # the dtype of a column that has shown only empty lists so far

# The roles. docs/pipelines.md says what each means to the steps, the loaders and describe.
PLAIN, METADATA = "plain", "metadata"
TOKENS, LABELS, TARGETS = "tokens", "labels", "targets"
MASK, ATTENTION, POSITIONS, SEQ_LENGTHS = "mask", "attention", "positions", "seq_lengths"
EXCLUDED, SPAN_START, SPAN_END, NO_SPAN = "excluded", "span_start", "span_end", "no_span"
SHIFTED_MASK = "shifted_mask"
SEQ_STARTS, SEQ_ENDS, SEQ_NUMBERS = "seq_starts", "seq_ends", "seq_numbers"
MESSAGES, WHOLE_RECORD = "messages", "record"
ROLES = (
    *(PLAIN, METADATA, TOKENS, LABELS, TARGETS, MASK, ATTENTION, POSITIONS, SEQ_LENGTHS),
    *(EXCLUDED, SPAN_START, SPAN_END, NO_SPAN, SHIFTED_MASK, SEQ_STARTS, SEQ_ENDS, SEQ_NUMBERS),
    *(MESSAGES, WHOLE_RECORD),
)
AUXILIARY = "auxiliary"  # a role that only our own steps give

_STRUCT = "struct:"
_ARROW_TYPES = {"string": pa.string(), "bytes": pa.binary(), UNKNOWN: pa.null()}


@dataclass(frozen=True)
class Column:
    """A column's type, and its meaning.

    Attributes:
        dtype: A NumPy name, "string" or "bytes". Whole records may also have a `struct_dtype`.
        shape: Empty for a scalar. An array is held as a flat list, and one dimension may be -1.
        role: One of ROLES.
        aligned_with: The column for each of whose elements this one has an element.
        pad: The value that fills a short row.
    """

    name: str
    dtype: str
    shape: tuple[int, ...] = ()
    role: str = PLAIN
    aligned_with: str | None = None
    pad: int | None = None

    @classmethod
    def from_field(cls, field: pa.Field) -> "Column":
        """Reads the declaration from an Arrow field's metadata, or else infers it from the type."""
        metadata = field.metadata or {}
        if b"dtype" in metadata and b"shape" in metadata:
            shape, meaning = _parsed(metadata[b"shape"]), _parsed(metadata.get(b"meaning", b"[]"))
            return cls(field.name, metadata[b"dtype"].decode(), shape, *meaning)
        element = field.type.value_type if is_list(field.type) else field.type
        if (dtype := _dtype_name(element)) is None:
            raise JobError(
                f"Column {field.name!r} has type {field.type}. Shards hold numbers, strings, "
                "bytes and lists of those."
            )
        return cls(field.name, dtype, RAGGED if is_list(field.type) else ())

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Column":
        """Reads an entry of a manifest's schema."""
        return cls(**{**data, "shape": tuple(data["shape"])})

    @property
    def meaning(self) -> tuple[str, str | None, int | None]:
        """The role, the alignment and the pad, in the order of the fields."""
        return self.role, self.aligned_with, self.pad

    @property
    def bare(self) -> "Column":
        """The same name and type, without a role, an alignment or a pad."""
        return Column(self.name, self.dtype, self.shape)

    @property
    def is_auxiliary(self) -> bool:
        """Whether it is hidden from users. See `auxiliary`."""
        return self.role == AUXILIARY

    @property
    def is_integer(self) -> bool:
        """Whether its elements are integers, signed or not. Booleans are not."""
        return "int" in self.dtype

    @property
    def is_number(self) -> bool:
        """Whether its elements are integers, floats or booleans."""
        return self.dtype not in _ARROW_TYPES and not self.dtype.startswith(_STRUCT)

    @property
    def struct_schema(self) -> pa.Schema | None:
        """The fields of each value, if the column holds rows of Parquet or Arrow."""
        return _schema_in(self.dtype) if self.dtype.startswith(_STRUCT) else None

    @property
    def arrow_type(self) -> pa.DataType:
        """The declared type, not the narrowed one. An array of any shape is a flat list."""
        if self.struct_schema:
            return pa.struct(self.struct_schema)
        element = pa.from_numpy_dtype(self.dtype) if self.is_number else _ARROW_TYPES[self.dtype]
        return pa.list_(element) if self.shape else element

    def field(self, held_as: pa.DataType | None = None) -> pa.Field:
        """Makes an Arrow field with this declaration as metadata.

        `held_as` is the type in memory, if that is narrower than the declared one.
        """
        metadata = {"dtype": self.dtype, "shape": json.dumps(self.shape)}
        if self != self.bare:
            metadata["meaning"] = json.dumps(self.meaning)
        return pa.field(self.name, held_as or self.arrow_type, metadata=metadata)

    def merged(self, other: "Column") -> "Column":
        """The column that holds the values of both, and keeps the meaning that they share."""
        if self == other:
            return self
        dtypes = {self.dtype, other.dtype} - {UNKNOWN}
        if self.struct_schema and self.arrow_type == other.arrow_type:
            dtypes = {min(dtypes)}  # they differ only in their notes
        if len(dtypes) == 2 and self.is_number and other.is_number:
            common = np.result_type(*dtypes)
            # NumPy joins int64 and uint64 as float64, which would round ids.
            exact = common.kind != "f" or not (self.is_integer and other.is_integer)
            dtypes = {common.name} if exact else dtypes
        shapes = zip(self.shape, other.shape, strict=False)
        shape = tuple(mine if mine == theirs else -1 for mine, theirs in shapes)
        dtypes = dtypes or {UNKNOWN}
        if len(dtypes) != 1 or len(self.shape) != len(other.shape) or shape.count(-1) > 1:
            raise JobError(
                f"Column {self.name!r} is {self.describe()} in some rows "
                f"and {other.describe()} in others."
            )
        role, aligned_with, pad = (
            mine if mine == theirs else None
            for mine, theirs in zip(self.meaning, other.meaning, strict=True)
        )
        shared: tuple[Any, ...] = (role or PLAIN, aligned_with, pad)
        return Column(self.name, dtypes.pop(), shape, *shared)

    def describe(self) -> str:
        """The type as messages show it, such as `string` or `int64[-1]`."""
        if self.struct_schema:
            return str(self.arrow_type)
        return f"{self.dtype}{list(self.shape) or ''}"


SEQ_LENGTHS_COLUMN = Column("seq_lengths", "int32", RAGGED, SEQ_LENGTHS)


def struct_dtype(schema: pa.Schema) -> str:
    """Spells any Arrow schema as a dtype, in hexadecimal, so that a manifest can hold it."""
    return f"{_STRUCT}{schema.serialize().to_pybytes().hex()}"


@lru_cache(16)
def _schema_in(dtype: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(bytes.fromhex(dtype.removeprefix(_STRUCT))))


def auxiliary(name: str, dtype: str, shape: tuple[int, ...] = ()) -> Column:
    """Declares a column that travels with the rows, unseen by users, for a later step or format.

    Its name gets a prefix, so that it leaves the plain name free for a column of the user's.
    """
    return Column(f"auxiliary:{name}", dtype, shape, AUXILIARY)


def ordinary_names(table: pa.Table) -> list[str]:
    """The names of the columns that users see, which are all but the auxiliary ones."""
    return without_auxiliary(table).column_names


def auxiliary_names(table: pa.Table) -> list[str]:
    """The names of the auxiliary columns. The others may have any Arrow type."""
    meanings = ((field.name, (field.metadata or {}).get(b"meaning")) for field in table.schema)
    return [name for name, meaning in meanings if meaning and _parsed(meaning)[0] == AUXILIARY]


def without_auxiliary(table: pa.Table) -> pa.Table:
    """Keeps the columns that users see, in their order and without copying."""
    return table.drop_columns(auxiliary_names(table))


def token_column(name: str) -> Column:
    """Declares a column of lists of token ids."""
    return Column(name, "int64", RAGGED, TOKENS)


def with_role(columns: Iterable[Column], *roles: str) -> list[Column]:
    """Selects the columns that have one of the roles, in the order of the roles."""
    return sorted((c for c in columns if c.role in roles), key=lambda c: roles.index(c.role))


def columns_of(table: pa.Table) -> list[Column]:
    """The declaration of each column, auxiliary ones included."""
    return [Column.from_field(field) for field in table.schema]


def make_table(columns: Mapping[Column, pa.Array]) -> pa.Table:
    """Makes a table whose metadata has these declarations. Each array keeps its own type."""
    schema = pa.schema([column.field(array.type) for column, array in columns.items()])
    return pa.Table.from_arrays(list(columns.values()), schema=schema)


def with_columns(table: pa.Table, columns: Mapping[Column, pa.Array]) -> pa.Table:
    """Replaces each column where it stands, or adds it at the end."""
    for column, array in columns.items():
        field = column.field(array.type)
        if column.name in table.column_names:
            table = table.set_column(table.column_names.index(column.name), field, array)
        else:
            table = table.append_column(field, array)
    return table


def redeclared(table: pa.Table, columns: Iterable[Column]) -> pa.Table:
    """Gives some of a table's columns new declarations, and leaves their values as they are."""
    return with_columns(table, {column: table[column.name] for column in columns})


def find_column(table: pa.Table, name: str) -> Column:
    """Raises JobError, listing the table's columns, if there is none of that name."""
    if name not in table.column_names:
        raise JobError(f"There is no column {name!r}. The columns are {table.column_names}.")
    return Column.from_field(table.schema.field(name))


def require_text(table: pa.Table, name: str) -> None:
    """Raises JobError unless the table has this column, with one string in each row."""
    if find_column(table, name).describe() != "string":
        raise JobError(f"Cannot tokenize column {name!r}: it does not hold strings.")


def as_declared(table: pa.Table, columns: list[Column]) -> pa.Table:
    """Widens a table to the types that readers expect."""
    return make_table({one: converted(table[one.name], one.arrow_type) for one in columns})


def concatenated(tables: list[pa.Table]) -> pa.Table:
    """Joins tables of one schema, whose integers may have been narrowed differently."""
    if any(table.schema != tables[0].schema for table in tables):
        columns = [
            reduce(Column.merged, same) for same in zip(*map(columns_of, tables), strict=True)
        ]
        held = [_common_type([table[c.name].type for table in tables], c) for c in columns]
        schema = pa.schema([c.field(kind) for c, kind in zip(columns, held, strict=True)])
        try:
            tables = [table.cast(schema) for table in tables]
        except pa.ArrowInvalid as error:
            raise JobError(f"A column has types that no one type holds: {error}") from error
    return pa.concat_tables(tables)


def _common_type(kinds: list[pa.DataType], column: Column) -> pa.DataType:
    names = {_dtype_name(kind.value_type if is_list(kind) else kind) for kind in kinds}
    if column.is_integer and names.isdisjoint({"uint64", UNKNOWN}):
        return replace(column, dtype=np.result_type(*names).name).arrow_type
    return column.arrow_type


@lru_cache(1024)
def _parsed(array: bytes) -> tuple[Any, ...]:
    """Parses a JSON array. It is cached, since every step reads every chunk's declarations."""
    return tuple(json.loads(array))


def _dtype_name(element: pa.DataType) -> str | None:
    if pa.types.is_dictionary(element):
        return _dtype_name(element.value_type)
    if element in (pa.string(), pa.large_string()):
        return "string"
    if element in (pa.binary(), pa.large_binary()):
        return "bytes"
    if pa.types.is_null(element):
        return UNKNOWN
    if pa.types.is_integer(element) or pa.types.is_boolean(element):
        return str(element)
    return f"float{element.bit_width}" if pa.types.is_floating(element) else None
