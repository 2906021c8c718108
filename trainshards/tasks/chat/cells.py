"""Gets a record's lists and objects back from the ways in which tables store them."""

import ast
import json
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

import pyarrow as pa

from trainshards.core.arrays import is_list
from trainshards.core.errors import BadRecordError
from trainshards.inputs.records.parser import Fields
from trainshards.tasks.chat import spellings

_STARTS_LIKE_MESSAGES = re.compile(r"""\s*(\[\s*'?)?\{\s*(["'])(role|content|from|value)\2\s*:""")
_STARTS_LIKE_A_CONVERSATION = re.compile(r"\{'messages':")
_STARTS_LIKE_PARTS = re.compile(r"""\[\{(["'])type\1: *\1text\1""")
_TEXT_FIELDS = ("content", "value", "text", "arguments", "reasoning_content", "description")
_IN_JSON = re.compile(r'".*"|\[\{"type".*\]')
_STRING = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\""""
# What NumPy prints otherwise than Python: its wrapper, and no comma between items.
_NUMPY = re.compile(
    rf"""(?P<kept>{_STRING}|\}})(?P<gap>\s+(?=['"{{]))?"""
    r"""|array\(|,\s*dtype=object\)(?P<next>\s+(?=a))?"""
)


def decoder_for(kind: pa.DataType) -> Callable[[Any], Any]:
    """For Python values of this Arrow type.

    A struct has the fields of all the others in its column as nulls, which a template would print.
    Where the values are too unlike for a struct, `datasets` writes them with Arrow's JSON type.
    """
    if getattr(kind, "extension_name", None) == "arrow.json":
        return _from_json
    if pa.types.is_struct(kind):
        fields = {field.name: decoder_for(field.type) for field in kind}
        return lambda one: one and {n: fields[n](v) for n, v in one.items() if v is not None}
    if pa.types.is_map(kind):
        item = decoder_for(kind.item_type)
        return lambda pairs: {key: item(value) for key, value in pairs or ()}
    if is_list(kind):
        item = decoder_for(kind.value_type)
        return lambda values: values and list(map(item, values))
    return lambda value: value


def _from_json(text: str | None) -> Any:
    try:
        return text and json.loads(text)
    except (ValueError, RecursionError):
        return text


def from_cells(
    record: Fields, lists: Collection[str], texts_or_messages: Collection[str]
) -> Fields:
    """For a row of CSV. Raises BadRecordError where Python printed messages that cannot be read."""
    parsed = dict(record)
    for name, cell in record.items():
        if (name.casefold() in lists and cell) or (
            name.casefold() in spellings.SYSTEM and _STARTS_LIKE_PARTS.match(cell)
        ):
            parsed[name] = _parsed(cell)
        elif name.casefold() not in texts_or_messages:
            continue
        elif _STARTS_LIKE_A_CONVERSATION.match(cell):
            parsed[name] = _parsed(cell)
        elif start := _STARTS_LIKE_MESSAGES.match(cell):
            if _are_all_messages(value := _parsed(cell)):
                parsed[name] = value
            elif isinstance(value, str) and "'" in start[0]:
                raise BadRecordError(
                    f"field {name!r} has messages that cannot be read; save as JSON"
                )
    return parsed


def _parsed(cell: str) -> Any:
    """From JSON, or as pandas and `datasets` print a value. Other text stays as it is."""
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        value = _restored(ast.literal_eval(_NUMPY.sub(_as_python, cell)))
        _require_plain_contents(value)
        return value
    return cell


def _as_python(match: re.Match[str]) -> str:
    return (match["kept"] or "") + ("," if match["gap"] or match["next"] else "")


def _are_all_messages(value: Any) -> bool:
    """Strict, since a cell that only looks like JSON may be an answer."""
    return all(
        isinstance(one, dict) and ("role" in one or {"from", "value"} <= one.keys())
        for one in (value if isinstance(value, list) else [value])
    )


def _restored(value: Any, key: str = "") -> Any:
    """Of a printed Arrow value, in which absent fields are None and the JSON type is text."""
    if isinstance(value, dict):
        return {name: _restored(item, name) for name, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_restored(item) for item in value]
    is_object = isinstance(value, str) and value.startswith('{"') and key not in _TEXT_FIELDS
    return _from_json(value) if is_object else value


def _require_plain_contents(value: Any) -> None:
    """`datasets` prints each content as JSON if some are text and some are parts."""
    messages = [one for one in value if isinstance(one, dict)] if isinstance(value, list) else []
    if len(messages) > 1 and all(_IN_JSON.fullmatch(str(one.get("content"))) for one in messages):
        raise BadRecordError("every message's text may be JSON in quotes; save the file as JSON")
