"""From a file's bytes to lines, in linear time and bounded memory."""

import codecs
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, BinaryIO

from trainshards.core.errors import BadRecordError
from trainshards.inputs.records.parser import Found

BLANK = object()  # stands for a record where a line is blank
MAX_RECORD_BYTES = 2**27
READ_BYTES = 2**22  # large, since cutting a block into texts takes dozens of NumPy's calls
_TAIL_BYTES = 2**16  # read at a time past a range's end


def too_large() -> BadRecordError:
    """The reason to reject a record above MAX_RECORD_BYTES."""
    return BadRecordError(f"the record is larger than {MAX_RECORD_BYTES // 2**20} MiB")


def range_blocks(file: BinaryIO, start: int, stop: int, size: int | None = None) -> Iterator[bytes]:
    """Yields the lines whose first byte lies from `start` up to `stop`, `size` bytes at a time.

    It skips the end of a line that began earlier, and reads on past `stop` to finish its last one.
    So neighbouring ranges give each line exactly once.
    """
    size = size or READ_BYTES
    position = file.seek(max(0, start - 1))
    in_earlier_line, ends_line = start > 0, True
    while position < stop and (block := file.read(min(size, stop - position))):
        is_first = position == start == 0
        position += len(block)
        ends_line = block.endswith(b"\n")
        if in_earlier_line:
            _, newline, block = block.partition(b"\n")
            in_earlier_line = not newline
        yield block.removeprefix(codecs.BOM_UTF8) if is_first else block
    while not (in_earlier_line or ends_line) and (block := file.read(min(size, _TAIL_BYTES))):
        rest, newline, _ = block.partition(b"\n")
        ends_line = bool(newline)
        yield rest


def numbered_lines(
    blocks: Iterable[bytes], *, at_returns: bool = True
) -> Iterator[tuple[int, bytes | None]]:
    """Yields each line with its number, from 1. A line above the size limit is None.

    With `at_returns`, a lone carriage return ends a line too.
    """
    count = 0
    for text in whole_lines(without_bare_returns(blocks) if at_returns else blocks):
        lines: Sequence[bytes | None] = [None] if text is None else text.split(b"\n")
        if lines[-1] == b"":  # what follows the last newline
            lines = lines[:-1]
        yield from enumerate(lines, count + 1)
        count += len(lines)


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


def by_blocks(blocks: Iterable[bytes], read: Callable[[bytes], Iterable[Found]]) -> Iterator[Found]:
    """Has `read` take whole lines a block at a time, and numbers what it finds through the file.

    `read` numbers from 1, and must end with the number of the block's last line.
    """
    return numbered_through(
        [(1, too_large(), 0)] if block is None else read(block) for block in whole_lines(blocks)
    )


def numbered_through(parts: Iterable[Iterable[Found]]) -> Iterator[Found]:
    """Joins parts that are each numbered from 1, and end with the number of their last line."""
    before = 0
    for part in parts:
        number = 0
        for number, record, size in part:
            yield before + number, record, size
        before += number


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


def without_bare_returns(blocks: Iterable[bytes]) -> Iterator[bytes]:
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
