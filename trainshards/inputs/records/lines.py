"""From a file's bytes to lines, in linear time and bounded memory."""

import codecs
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from trainshards.core.errors import BadRecordError
from trainshards.storage.compression import BLOCK_BYTES

MAX_RECORD_BYTES = 2**27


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


def split_lines(blocks: Iterable[bytes]) -> Iterator[bytes | None]:
    """Yields None for a line above the size limit."""
    parts: list[bytes] = []
    size = 0
    for block in blocks:
        first, *others = block.split(b"\n")
        size += len(first)
        parts = [*parts, first] if size <= MAX_RECORD_BYTES else []
        if others:
            yield b"".join(parts) if size <= MAX_RECORD_BYTES else None
            parts = [others.pop()]
            size = len(parts[0])
            yield from others
    if size:
        yield b"".join(parts) if size <= MAX_RECORD_BYTES else None


def whole(blocks: Iterable[bytes], limit: int) -> bytes | None:
    """Returns None if there are more than `limit` bytes."""
    parts, size = [], 0
    for block in blocks:
        parts.append(block)
        if (size := size + len(block)) > limit:
            return None
    return b"".join(parts)
