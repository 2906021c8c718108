"""Turns a record of any input into one line of JSON, without loss."""

import codecs
import itertools
import json
import math
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import orjson
import pyarrow as pa

from trainshards.core.errors import BadRecordError, JobError
from trainshards.inputs.records.parser import NOT_UNICODE

_LINE_BREAK = re.compile(rb"[\r\n][ \t\r\n]*")


class Verbatim(NamedTuple):
    """A record that was JSON, with the bytes that it had."""

    record: Any
    content: bytes


def of_line(record: Any, line: bytes) -> Verbatim:
    """Keeps all of a line of JSON Lines but its byte order mark and its line end."""
    return Verbatim(record, line.removeprefix(codecs.BOM_UTF8).rstrip(b"\r"))


def of_value(record: Any, text: str) -> Verbatim | BadRecordError:
    """Puts a JSON value on one line. No string holds a line break, so none is changed."""
    try:
        return Verbatim(record, _LINE_BREAK.sub(b"", text.encode()))
    except UnicodeEncodeError:
        return BadRecordError(NOT_UNICODE)


def as_line(fields: Any, found: Any, path: str) -> bytes:
    """Gives a record as a JSON object and a newline.

    `found` is what the reader gave, and `fields` is the dict that the parser made of it. Raises
    JobError for a value that JSON cannot hold.
    """
    if type(found) is Verbatim:
        if type(found.record) is dict:
            return found.content + b"\n"
        (name,) = fields  # a bare list has become the one field of an object
        return b"{%s:%s}\n" % (orjson.dumps(name), found.content)
    try:
        line = orjson.dumps(fields, option=orjson.OPT_APPEND_NEWLINE)
        if b"null" not in line:  # which is also what orjson writes for NaN
            return line
    except TypeError:
        pass
    exact = {name: _exact(value, name, path) for name, value in fields.items()}
    try:
        return orjson.dumps(exact, option=orjson.OPT_APPEND_NEWLINE)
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
    if type(value).__name__ in ("date", "datetime", "Timestamp", "time"):
        return value.isoformat()
    try:
        # Some writers of Parquet give text no type of its own.
        return value.decode() if isinstance(value, bytes) else orjson.Fragment(orjson.dumps(value))
    except (TypeError, UnicodeDecodeError):
        raise JobError(
            f"JSON cannot hold the field {field!r} of {path}, which has {type(value).__name__} "
            "values.\nRemove that column first."
        ) from None


def joined(parts: Sequence[bytes | pa.Array]) -> pa.Array:
    """Makes one array of single lines and of arrays of them."""
    arrays = [pa.array([], pa.large_string())]
    for are_single, run in itertools.groupby(parts, lambda part: type(part) is bytes):
        own = list(run)
        arrays += [pa.array(own, pa.large_string())] if are_single else own
    return pa.concat_arrays(arrays)
