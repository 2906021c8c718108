"""Reads plain text in which each line is a record, a whole block at once where it can."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainshards.core.errors import BadRecordError
from trainshards.inputs.records import lines
from trainshards.inputs.records.parser import NOT_UNICODE, Found, PlainText, SoleText
from trainshards.inputs.records.runs import TextRun

_SMALLEST_RUN = 2**12  # in bytes; fewer take longer in Arrow than line by line


def line_records(blocks: Iterable[bytes], wanted: SoleText | None) -> Iterator[Found]:
    """Yields each line, or BLANK for a blank one. If only texts are `wanted`, it yields runs."""
    is_bare = wanted and wanted.takes_bare_text

    def read(block: bytes) -> Iterable[Found]:
        found = _as_run(block) if is_bare and len(block) >= _SMALLEST_RUN else None
        return found or lines.parsed(lines.numbered_lines([block], at_returns=False), _text_line)

    return lines.by_blocks(lines.without_bare_returns(blocks), read)


def _as_run(block: bytes) -> list[Found] | None:
    """Gives None if a line is not UTF-8, or if all are blank."""
    try:
        whole = pa.array([block.removesuffix(b"\n")], pa.large_binary()).cast(pa.large_string())
    except pa.ArrowInvalid:
        return None
    texts = pc.split_pattern(whole, "\n").flatten()
    count, sizes = len(texts), pc.binary_length(texts).to_numpy()
    is_space = pc.ascii_is_space(texts).to_numpy(zero_copy_only=False)
    kept = np.flatnonzero((sizes > 0) & ~is_space)
    if not len(kept):
        return None
    texts = texts if len(kept) == count else texts.take(kept)
    if b"\r" in block:  # only before a newline, and only once
        texts = pc.ascii_rtrim(texts, "\r")
    run = TextRun(texts, sizes[kept], [None] * len(kept), {}, back=count - 1 - kept)
    return [(count, run, len(block))]


def _text_line(line: bytes) -> PlainText:
    try:
        return PlainText(line.decode().removesuffix("\r"))
    except UnicodeDecodeError:
        raise BadRecordError(NOT_UNICODE) from None
