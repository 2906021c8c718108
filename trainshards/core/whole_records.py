"""The column that carries each record with all its fields.

It holds a line of JSON with its newline, or else a row of Parquet or Arrow as a struct.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from trainshards.core.arrays import contiguous
from trainshards.core.columns import (
    WHOLE_RECORD,
    Column,
    columns_of,
    struct_dtype,
    with_columns,
    with_role,
)
from trainshards.core.errors import JobError

RECORD = Column("record", "string", role=WHOLE_RECORD)

_FEATURES = b"huggingface"  # where `datasets` notes which columns are images or class labels


def record_among(columns: Iterable[Column]) -> Column | None:
    """Finds the column of whole records, if there is one."""
    return next(iter(with_role(columns, WHOLE_RECORD)), None)


def record_of_rows(schema: pa.Schema) -> Column:
    """Declares the column for rows of this schema. It drops notes that are about just one file."""
    features = (schema.metadata or {}).get(_FEATURES)
    own = pa.schema(list(schema), features and {_FEATURES: features})
    return replace(RECORD, dtype=struct_dtype(own))


def with_fields(table: pa.Table, fields: Mapping[str, pa.Array]) -> pa.Table:
    """Adds fields of numbers or strings to the table's whole records, if it has any.

    All that a record had stays as it is. Raises JobError if it has such a field already.
    """
    if not (fields and (column := record_among(columns_of(table)))):
        return table
    records, schema = contiguous(table[column.name]), column.struct_schema
    for name in fields:
        if name in schema.names if schema else _is_in_a_line(name, records):
            raise JobError(
                f"A step adds the field {name!r}, which some records have already.\n"
                "Give the new field another name, as with `fasttext_names`, to keep both."
            )
    if not schema:
        return with_columns(table, {column: _extended_lines(records, fields)})
    for name, values in fields.items():
        schema = schema.append(pa.field(name, values.type))
    rows = pa.StructArray.from_arrays([*records.flatten(), *fields.values()], fields=list(schema))
    return with_columns(table, {replace(column, dtype=struct_dtype(schema)): rows})


def _is_in_a_line(name: str, lines: pa.Array) -> bool:
    """Parses only the lines that hold the name in quotes somewhere."""
    spellings = {json.dumps(name), json.dumps(name, ensure_ascii=False)}
    likely = (lines.filter(pc.match_substring(lines, one)).to_pylist() for one in spellings)
    return any(name in json.loads(line) for some in likely for line in some)


def _extended_lines(lines: pa.Array, fields: Mapping[str, pa.Array]) -> pa.Array:
    # Only white space can follow the closing brace.
    unclosed = pc.binary_slice(pc.ascii_rtrim_whitespace(lines).cast(pa.large_binary()), 0, -1)
    parts: list[Any] = [unclosed]
    for name, values in fields.items():
        # One call encodes all the values. JSON escapes a line break, so that can part them.
        texts = json.dumps(values.to_pylist(), separators=("\n", ":"))[1:-1].split("\n")
        parts += [f",{json.dumps(name)}:", pa.array(texts, unclosed.type)]
    parts = [pa.scalar(p, unclosed.type) if type(p) is str else p for p in (*parts, "}\n", "")]
    return pc.binary_join_element_wise(*parts).view(pa.large_string())
