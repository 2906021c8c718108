"""Parses JSON: one value, or a stream of them that is not laid out a value to a line."""

import codecs
import json
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from trainshards.core.errors import BadRecordError, DamagedFileError
from trainshards.inputs.records import lines
from trainshards.inputs.records.parser import NOT_UNICODE

_SPACE = re.compile(r"[ \t\r\n\ufeff]*")
_COMMA = re.compile(r"[ \t\r\n]*,[ \t\r\n]*")
_LONGEST_LITERAL = 16  # an error this near the end of the buffer may only mean that it ends
# Turns each digit into 0, and all else but the point into a space.
_DIGITS_AS_ZEROS = re.sub(rb"[1-9]", b"0", re.sub(rb"[^0-9.]", b" ", bytes(range(256))))
_LONG_INTEGER = b" " + b"0" * 19


def parse_json(data: bytes) -> Any:
    """Parses one value, with orjson where it can. Bad input raises BadRecordError."""
    import orjson  # reading shards does not need it

    try:
        value = orjson.loads(data)
        if not may_be_rounded([value], data):
            return value
    except orjson.JSONDecodeError:
        pass
    # orjson refuses NaN, which Python writes, and the byte order mark of a file that was appended.
    try:
        return _DECODER.decode(data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise BadRecordError(NOT_UNICODE) from None
    except RecursionError:
        raise BadRecordError("the JSON is nested too deeply") from None
    except ValueError as error:
        raise BadRecordError("the line is not valid JSON") from error


def may_be_rounded(values: Iterable[Any], data: bytes) -> bool:
    """Whether values parsed from `data` may hold an integer beyond 64 bits, which orjson rounds.

    To save time, `data` is searched only if they hold a list or a huge float, at any depth.
    """
    left = list(values)
    for value in left:
        if (kind := type(value)) is str:
            continue
        if kind is dict:
            left += value.values()
        elif kind is list or (kind is float and abs(value) >= 2**63):
            digits = data.translate(_DIGITS_AS_ZEROS)
            # Without the space, the search skips through text many times faster.
            return _LONG_INTEGER[1:] in digits and _LONG_INTEGER in digits
    return False


def _as_float(text: str) -> float | int:
    """Parses a float. One such as 1e999 becomes a huge integer, so as not to pass for infinity."""
    return number if math.isfinite(number := float(text)) else 2**1024


_DECODER = json.JSONDecoder(parse_float=_as_float)


class JsonStream:
    """Yields the elements of top-level arrays, and other top-level values, each with its size.

    There is no telling where a broken value ends, so one makes the whole file damaged.
    """

    def __init__(self, blocks: Iterator[bytes], path: str) -> None:
        self._texts = codecs.iterdecode(blocks, "utf-8", "surrogateescape")
        self._path = path
        self._decode = _DECODER.raw_decode
        self._text, self._position, self._lines_dropped = "", 0, 0

    def __iter__(self) -> Iterator[tuple[Any, int]]:
        while self._peek():
            if not self._take("["):
                yield self._value()
                continue
            while not self._take("]"):
                yield self._value()
                yield from self._plain_elements()
                if not self._take(",") and self._peek() != "]":
                    raise self._damaged("expected , or ]", self._position)

    def _plain_elements(self) -> Iterator[tuple[Any, int]]:
        """Yields an array's next elements, until one is broken or comes near the buffer's end."""
        text, end = self._text, len(self._text) - _LONGEST_LITERAL
        with suppress(RecursionError, ValueError):  # `_value` will meet it too, and explain it
            while comma := _COMMA.match(text, self._position):
                value, stop = self._decode(text, comma.end())
                if stop >= end:
                    return
                self._position = stop
                yield value, stop - comma.end()

    def last_text(self, size: int) -> str:
        """The text of the value that was just yielded with this size."""
        return self._text[self._position - size : self._position]

    def _peek(self) -> str:
        """Skips white space and gives the next character, which is empty at the end."""
        while True:
            self._position = _SPACE.match(self._text, self._position).end()  # type: ignore[union-attr]
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def _take(self, character: str) -> bool:
        found = self._peek() == character
        self._position += found
        return found

    def _value(self) -> tuple[Any, int]:
        """Parses the next value, and reads on for as long as it may go beyond the buffer."""
        self._peek()
        while True:
            try:
                value, end = self._decode(self._text, self._position)
            except json.JSONDecodeError as error:
                at_end = error.pos > len(self._text) - _LONGEST_LITERAL
                if (at_end or error.msg.startswith("Unterminated")) and self._read_more():
                    continue
                raise self._damaged(error.msg.lower().removesuffix(" at"), error.pos) from error
            except (RecursionError, ValueError) as error:
                raise self._damaged("too deep, or too long a number", self._position) from error
            if end < len(self._text) - _LONGEST_LITERAL or not self._read_more():
                size, self._position = end - self._position, end
                return value, size

    def _read_more(self) -> bool:
        """Doubles the unparsed text, so that a long value takes linear time. False at the end."""
        left = len(self._text) - self._position
        if left > lines.MAX_RECORD_BYTES:
            raise self._damaged(str(lines.too_large()), self._position)
        more, size = [], 0
        while size <= left and (text := next(self._texts, None)) is not None:
            more.append(text)
            size += len(text)
        if more:
            self._lines_dropped += self._text.count("\n", 0, self._position)
            self._text, self._position = "".join([self._text[self._position :], *more]), 0
        return bool(more)

    def _damaged(self, problem: str, position: int) -> DamagedFileError:
        line = self._lines_dropped + self._text.count("\n", 0, position) + 1
        return DamagedFileError.at(self._path, f"its JSON breaks off in line {line:,} ({problem})")
