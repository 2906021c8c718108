"""Keeps a record of any input whole and without loss: as a line of JSON, or as a row of Arrow."""

import codecs
import itertools
import json
import math
import re
from collections.abc import Sequence
from datetime import date, time
from decimal import Decimal
from typing import Any, NamedTuple

import orjson
import pyarrow as pa

from trainshards.core.arrays import is_list
from trainshards.core.columns import concatenated, make_table
from trainshards.core.display import one_line
from trainshards.core.errors import BadRecordError, JobError
from trainshards.core.whole_records import RECORD, record_of_rows
from trainshards.inputs.records.parser import NOT_UNICODE

_LINE_BREAK = re.compile(rb"[\r\n][ \t\r\n]*")
_USE_PARQUET = "`format=parquet` keeps the types of Parquet and Arrow."


class Row(NamedTuple):
    """A row of Parquet or Arrow."""

    batch: pa.RecordBatch
    number: int


class Verbatim(NamedTuple):
    """A record, and what it was in its file: JSON without a line break, or a row."""

    record: Any
    content: bytes | Row


def of_line(record: Any, line: bytes) -> Verbatim:
    """Keeps all of a line of JSON Lines but its byte order mark and its line end."""
    return Verbatim(record, line.removeprefix(codecs.BOM_UTF8).rstrip(b"\r"))


def of_value(record: Any, text: str) -> Verbatim | BadRecordError:
    """Puts a JSON value on one line. No string holds a line break, so none is changed."""
    try:
        return Verbatim(record, _LINE_BREAK.sub(b"", text.encode()))
    except UnicodeEncodeError:
        return BadRecordError(NOT_UNICODE)


def as_row(found: Any, path: str) -> Row:
    """Gives the row of what a reader found. Raises JobError if its file has no rows."""
    if type(found) is Verbatim and type(found.content) is Row:
        return found.content
    raise JobError(
        f"{one_line(path)} is neither Parquet nor Arrow, so its fields have no types to keep.\n"
        "`format=jsonl` holds any record."
    )


def as_line(found: Any, fields: Any, path: str) -> bytes:
    """Gives what a reader found as a JSON object and a newline.

    `fields` is the dict that the parser made of it. Raises JobError if JSON cannot hold a value.
    """
    if type(found) is Verbatim and type(found.content) is bytes:
        if type(found.record) is dict:
            return found.content + b"\n"
        (name,) = fields  # a bare list has become the one field of an object
        return b"{%s:%s}\n" % (orjson.dumps(name), found.content)
    options = orjson.OPT_APPEND_NEWLINE | orjson.OPT_PASSTHROUGH_DATETIME
    try:
        line = orjson.dumps(fields, option=options)
        if b"null" not in line:  # which is also what orjson writes for NaN
            return line
    except TypeError:
        pass
    exact = {name: _exact(value, name, path) for name, value in fields.items()}
    try:
        return orjson.dumps(exact, option=options)
    except TypeError:
        raise BadRecordError(NOT_UNICODE) from None


def _exact(value: Any, field: str, path: str) -> Any:
    """Replaces what orjson would refuse or change, within the value of a record's field."""
    if value is None or isinstance(value, str | bool):
        return value
    if isinstance(value, dict):
        return {str(key): _exact(item, field, path) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_exact(item, field, path) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else orjson.Fragment(json.dumps(value))
    if isinstance(value, int | Decimal):
        return orjson.Fragment(str(value))
    if isinstance(value, date | time):
        return value.isoformat()
    try:
        # Some writers of Parquet give text no type of its own.
        return value.decode() if isinstance(value, bytes) else orjson.Fragment(orjson.dumps(value))
    except (TypeError, UnicodeDecodeError):
        raise JobError(
            f"JSON cannot hold the field {field!r} of {one_line(path)}, whose values are "
            f"{type(value).__name__}.\n{_USE_PARQUET}"
        ) from None


def for_python(batch: pa.RecordBatch, path: str, *, is_written: bool) -> pa.RecordBatch:
    """Readies rows for `to_pylist`, since Python has no nanoseconds and no dict with a name twice.

    Raises JobError if those dicts are to be written, and would lose something.
    """
    if is_written and len(set(batch.schema.names)) < batch.num_columns:
        raise JobError(f"{one_line(path)} has several columns of one name. Rename them first.")
    for place, field in enumerate(batch.schema):
        if (kind := _in_microseconds(field.type)) != field.type:
            try:
                batch = batch.set_column(place, field.name, batch[place].cast(kind, is_written))
            except pa.ArrowInvalid:
                raise JobError(
                    f"The field {field.name!r} of {one_line(path)} would lose its nanoseconds.\n"
                    + _USE_PARQUET
                ) from None
    return batch


def _in_microseconds(kind: pa.DataType) -> pa.DataType:
    if "[ns" not in str(kind):
        return kind
    if pa.types.is_struct(kind):
        return pa.struct([one.with_type(_in_microseconds(one.type)) for one in kind])
    if pa.types.is_map(kind):
        return pa.map_(_in_microseconds(kind.key_type), _in_microseconds(kind.item_type))
    if is_list(kind):
        return pa.large_list(_in_microseconds(kind.value_type))
    if pa.types.is_timestamp(kind):
        return pa.timestamp("us", kind.tz)
    return {pa.time64("ns"): pa.time64("us"), pa.duration("ns"): pa.duration("us")}.get(kind, kind)


def table_of(parts: Sequence[bytes | pa.Array | Row]) -> pa.Table:
    """Makes the column of whole records: of single lines and arrays of lines, or else of rows.

    Raises JobError if the rows have different types.
    """
    tables = []
    for _, alike in itertools.groupby(parts, lambda p: id(p.batch if type(p) is Row else type(p))):
        run: list[Any] = list(alike)
        if type(run[0]) is Row:
            batch = run[0].batch
            rows = batch.to_struct_array()
            if len(run) < len(rows):
                rows = rows.take([row.number for row in run])
            tables.append(make_table({record_of_rows(batch.schema): rows}))
        else:
            arrays = [pa.array(run, pa.large_string())] if type(run[0]) is bytes else run
            tables.append(make_table({RECORD: pa.chunked_array(arrays)}))
    return concatenated(tables).combine_chunks()
