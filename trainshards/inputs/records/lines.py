"""From a file's bytes to lines, in linear time and bounded memory."""

import codecs
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO

from trainshards.core.errors import BadRecordError
from trainshards.inputs.records.parser import Found
from trainshards.storage.compression import BLOCK_BYTES

BLANK = object()
MAX_RECORD_BYTES = 2**27
_LINES_AT_ONCE = 2**12  # of a block; if it has more, they may be mostly blank
_SPARSE = 32


def too_large() -> BadRecordError:
    """The reason to reject a record above MAX_RECORD_BYTES."""
    return BadRecordError(f"the record is larger than {MAX_RECORD_BYTES // 2**20} MiB")


def range_blocks(file: BinaryIO, start: int, stop: int) -> Iterator[bytes]:
    """The lines that start from byte `start` up to `stop`, whole."""
    position = file.seek(max(0, start - 1))
    in_earlier_line, ends_line = start > 0, True
    while position < stop and (block := file.read(min(BLOCK_BYTES, stop - position))):
        is_first = position == start == 0
        position += len(block)
        ends_line = block.endswith(b"\n")
        if in_earlier_line:
            _, newline, block = block.partition(b"\n")
            in_earlier_line = not newline
        yield block.removeprefix(codecs.BOM_UTF8) if is_first else block
    while not (in_earlier_line or ends_line) and (block := file.read(BLOCK_BYTES // 16)):
        rest, newline, _ = block.partition(b"\n")
        ends_line = bool(newline)
        yield rest


def numbered_lines(
    blocks: Iterable[bytes], blank: bytes = b" \t\r\n", *, at_returns: bool = True
) -> Iterator[tuple[int, bytes | None]]:
    """Counts from 1, and gives None for a line above the size limit.

    Lines that hold only `blank` characters are left out where they are many, but never the last.
    With `at_returns`, a lone carriage return ends a line too.
    """
    parts: list[bytes] = []
    size = number = 0
    for block in _without_bare_returns(blocks) if at_returns else blocks:
        first, *others = block.split(b"\n", _LINES_AT_ONCE)
        size += len(first)
        parts = [*parts, first] if size <= MAX_RECORD_BYTES else []
        if not others:
            continue
        number += 1
        yield number, b"".join(parts) if size <= MAX_RECORD_BYTES else None
        whole_lines, newline, rest = others.pop().rpartition(b"\n")
        yield from enumerate(others, number + 1)
        number += len(others)
        if newline:
            yield from _filled_lines(whole_lines, number + 1, blank)
            number += whole_lines.count(b"\n") + 1
        parts, size = [rest], len(rest)
    if size:
        yield number + 1, b"".join(parts) if size <= MAX_RECORD_BYTES else None


def whole_lines(blocks: Iterable[bytes]) -> Iterator[bytes | None]:
    """About a block at a time, cut at a line's end. A line above the size limit is None."""
    parts: list[bytes | memoryview] = []
    size = 0
    for block in blocks:
        first, last = block.find(b"\n"), block.rfind(b"\n") + 1
        size += first if last else len(block)
        if not last:
            parts = [*parts, block] if size <= MAX_RECORD_BYTES else []
            continue
        if size <= MAX_RECORD_BYTES:
            yield b"".join([*parts, memoryview(block)[:last]])
        else:
            yield from (None, block[first + 1 : last])
        parts, size = [block[last:]], len(block) - last
    if size:
        yield b"".join(parts) if size <= MAX_RECORD_BYTES else None


def parsed(
    numbered: Iterable[tuple[int, bytes | None]], parse: Callable[[bytes], Any]
) -> Iterator[Found]:
    """Gives BLANK for a blank line, and the BadRecordError for one that cannot be parsed."""
    for number, line in numbered:
        if line is None:
            yield number, too_large(), 0
        elif not line or line.isspace():
            yield number, BLANK, 0
        else:
            try:
                yield number, parse(line), len(line)
            except BadRecordError as error:
                yield number, error, 0


def _filled_lines(text: bytes, number: int, blank: bytes) -> Iterator[tuple[int, bytes]]:
    """Those that are not blank, and the last. It takes no time for each of the others."""
    filled = len(text.translate(None, blank))
    if filled * _SPARSE > len(text):
        yield from enumerate(text.split(b"\n"), number)
        return
    last, counted = text.rfind(b"\n") + 1, 0
    for match in re.finditer(b"[^%s][^\n]*" % blank, text[:last]) if filled else ():
        start = text.rfind(b"\n", 0, match.start()) + 1
        number, counted = number + text.count(b"\n", counted, start), start
        yield number, text[start : match.end()]
    yield number + text.count(b"\n", counted), text[last:]


def _without_bare_returns(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """A carriage return ends a line by itself too, as it does for Python's text files."""
    held = b""
    for block in blocks:
        block, held = held + block, b""
        if b"\r" in block:
            if block.endswith(b"\r"):
                block, held = block[:-1], b"\r"
            if block.count(b"\r") > block.count(b"\r\n"):
                block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        yield block
    yield b"\n" if held else b""


def whole(blocks: Iterable[bytes], limit: int) -> bytes | None:
    """Returns None if there are more than `limit` bytes."""
    parts, size = [], 0
    for block in blocks:
        parts.append(block)
        if (size := size + len(block)) > limit:
            return None
    return b"".join(parts)
