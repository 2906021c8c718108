"""From a file's bytes to lines, in linear time and bounded memory."""

import codecs
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO

from trainshards.core.errors import BadRecordError
from trainshards.inputs.records.parser import Found
from trainshards.storage.decoding import BLOCK_BYTES

BLANK = object()  # stands for a record where a line is blank
MAX_RECORD_BYTES = 2**27
_LINES_AT_ONCE = 2**12  # of a block; if it has more, they may be mostly blank
_SPARSE = 32  # a text is nearly all blank if no more than one byte in so many is not


def too_large() -> BadRecordError:
    """The reason to reject a record above MAX_RECORD_BYTES."""
    return BadRecordError(f"the record is larger than {MAX_RECORD_BYTES // 2**20} MiB")


def range_blocks(file: BinaryIO, start: int, stop: int) -> Iterator[bytes]:
    """Yields in blocks the lines whose first byte lies from `start` up to `stop`.

    It skips the end of a line that began earlier, and reads on past `stop` to finish its last one.
    So neighbouring ranges give each line exactly once.
    """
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
    """Yields each line with its number, from 1. A line above the size limit is None.

    Lines that hold only `blank` characters are left out where they are many, but never the last.
    With `at_returns`, a lone carriage return ends a line too.
    """
    number = 1
    for text in whole_lines(_without_bare_returns(blocks) if at_returns else blocks):
        if text is None:
            yield number, None
            number += 1
            continue
        *lines, rest = text.split(b"\n", _LINES_AT_ONCE)
        yield from enumerate(lines, number)
        number += len(lines)
        if rest:
            rest = rest.removesuffix(b"\n")
            yield from _filled_lines(rest, number, blank)
            number += rest.count(b"\n") + 1


def whole_lines(blocks: Iterable[bytes]) -> Iterator[bytes | None]:
    """Cuts the blocks anew so that each ends with a line. A line above the size limit is None."""
    parts: list[bytes | memoryview] = []
    size = 0
    for block in blocks:
        first, last = block.find(b"\n"), block.rfind(b"\n") + 1
        size += first if last else len(block)  # of the line that was begun in earlier blocks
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
    """Parses each line. A blank one gives BLANK, and a bad one gives its BadRecordError."""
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
    """Yields the lines of `text`, of which the first has this `number`.

    If the text is nearly all blank, it jumps over the blank lines but the last, so that millions of
    them cost no time.
    """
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
    """Turns each lone carriage return into a newline, as Python's text files do."""
    held = b""
    for block in blocks:
        block, held = held + block, b""
        if b"\r" in block:
            if block.endswith(b"\r"):  # its newline may start the next block
                block, held = block[:-1], b"\r"
            if block.count(b"\r") > block.count(b"\r\n"):
                block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        yield block
    yield b"\n" if held else b""


def whole(blocks: Iterable[bytes], limit: int) -> bytes | None:
    """Joins the blocks, or gives None if they come to more than `limit` bytes."""
    parts, size = [], 0
    for block in blocks:
        parts.append(block)
        size += len(block)
        if size > limit:
            return None
    return b"".join(parts)
