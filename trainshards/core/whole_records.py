"""The column that carries each record with all its fields, as a line of JSON with its newline."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from trainshards.core.arrays import contiguous
from trainshards.core.columns import WHOLE_RECORD, Column, columns_of, with_columns, with_role
from trainshards.core.errors import JobError

RECORD = Column("record", "string", role=WHOLE_RECORD)


def record_among(columns: Iterable[Column]) -> Column | None:
    """Finds the column of whole records, if there is one."""
    return next(iter(with_role(columns, WHOLE_RECORD)), None)


def with_fields(table: pa.Table, fields: Mapping[str, pa.Array]) -> pa.Table:
    """Adds fields of numbers or strings to the table's whole records, if it has any.

    The bytes that a record had stay as they are. Raises JobError if it has such a field already.
    """
    if not (fields and (column := record_among(columns_of(table)))):
        return table
    lines = contiguous(table[column.name])
    # Only white space can follow the closing brace, which is the last one.
    parts: list[Any] = [pc.utf8_slice_codeunits(pc.ascii_rtrim_whitespace(lines), 0, -1)]
    for name, values in fields.items():
        _require_new(lines, name)
        # One call encodes all the values. JSON escapes a line break, so that can part them.
        texts = json.dumps(values.to_pylist(), separators=("\n", ":"))[1:-1].split("\n")
        parts += [f",{json.dumps(name)}:", pa.array(texts, lines.type)]
    typed = [pa.scalar(one, lines.type) if type(one) is str else one for one in (*parts, "}\n", "")]
    return with_columns(table, {column: pc.binary_join_element_wise(*typed)})


def _require_new(lines: pa.Array, name: str) -> None:
    spellings = {json.dumps(name), json.dumps(name, ensure_ascii=False)}
    for spelling in spellings:
        for line in lines.filter(pc.match_substring(lines, spelling)).to_pylist():
            if name in json.loads(line):
                raise JobError(
                    f"A step adds the field {name!r}, which some records have already.\n"
                    "Give the new field another name, so that both can be written."
                )
