"""Chooses what the lists of drops show of a record's value. They must not show its text."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainshards.cleaning.where.values import Values, flags_of
from trainshards.core.arrays import Array
from trainshards.core.field_paths import Absent

_LONGEST_VALUE = 200
_LONGEST_NAME = 40  # bytes, as in "Creative Commons Attribution 4.0"
# A short word such as "en", or a URL, which a text may well hold by chance.
_LABEL = re.compile(r"^(?:[!-~]{0,15}|[a-z0-9]+://[^ \t\r\n]+)$")
_ONE_WORD = re.compile(r"[!-~]*")


def shown(values: Values, records: Array) -> Array:
    """These records' values as dropped.jsonl holds them. A text that spells a number stays one."""
    own: Array = values.objects[records]
    is_plain = values.are(int, float)[records]
    is_plain[is_plain] = np.isfinite(values.numbers[records[is_plain]])
    own[~is_plain] = list(map(_short, own[~is_plain]))
    return own


def _short(value: Any) -> Any:
    if value is None or isinstance(value, Absent):
        return None
    return value if isinstance(value, bool) else str(value)[:_LONGEST_VALUE]


def give_text_away(
    values: Values, records: Array, texts: pa.Array, *, are_conversations: bool
) -> Array:
    """Flags those of these records whose value is running text, or holds a part of their own.

    `texts` has each record's text, or a null if the rows no longer hold it.
    """
    suspects = values.are(str, list, dict)[records]
    if not are_conversations:  # a label may be a whole turn, but is no part of a long document
        is_label = pc.match_substring_regex(values.texts.take(records), _LABEL.pattern)
        is_long = pc.greater(pc.binary_length(texts).take(records), _LONGEST_VALUE)
        suspects &= ~(flags_of(is_label) & flags_of(is_long))
    own = records[suspects]
    suspects[suspects] = [
        any(_is_text(string.strip(), text) for string in _strings_in(value))
        for value, text in zip(values.objects[own], texts.take(own).to_pylist(), strict=True)
    ]
    return suspects


def _is_text(string: str, text: str | None) -> bool:
    if _LABEL.match(string):
        return bool(string) and string in map(str.strip, (text or "").splitlines())
    # Reading may have changed a text, so a long one is withheld even if it is not found.
    is_long = len(string.encode(errors="replace")) > _LONGEST_NAME
    if text is None or "\n" in string or (is_long and not _ONE_WORD.fullmatch(string)):
        return True
    return string in text or text.strip() in string


def _strings_in(value: Any) -> Iterator[str]:
    left = [value]
    for one in left:
        if isinstance(one, str | bytes):
            yield one if isinstance(one, str) else one.decode(errors="replace")
        elif isinstance(one, dict | list | tuple):
            left += one.values() if isinstance(one, dict) else one
