"""Documents between blank lines, in a file of text or in a range of its bytes.

A document belongs to the range in which the blank line before it starts. So a range skips its
lines up to its first blank one, and reads on past its end up to the next.
"""

from collections.abc import Iterable, Iterator

from trainshards.core.errors import BadRecordError
from trainshards.inputs.records import lines
from trainshards.inputs.records.parser import NOT_UNICODE, Found, PlainText

Lines = Iterable[tuple[int, bytes | None]]

# The last bytes, in UTF-8, of the characters that Python takes for white space, and a BOM.
_ENDS_OF_SPACES = frozenset(b" \t\r\v\f\x1c\x1d\x1e\x1f\x9f\xa0\xa8\xa9\xaf\xbf") | {
    *range(0x80, 0x8B)
}


def paragraph_records(
    own: Lines, later: Lines = (), *, starts_file: bool = True
) -> Iterator[Found]:
    """Yields each document at the number of its first line, and then BLANK at the last line.

    Args:
        own: The numbered lines that start in the range.
        later: The lines after it, numbered from 1 again. Only a document's worth is read.
        starts_file: Whether the range is the first, which needs no blank line to begin.
    """
    document, line_count = _Document() if starts_file else None, 0
    for number, line in own:
        if _is_blank(line):
            yield from document.found() if document else ()
            document = _Document()
        elif document:
            document.add(number, line)
        line_count = number
    if document:
        for number, line in later:
            if _is_blank(line) or document.is_too_large:
                break
            document.add(line_count + number, line)
        yield from document.found()
    yield line_count, lines.BLANK, 0  # the sink needs each range's count to renumber the lines


class _Document:
    """The lines of one document, gathered up to the size limit."""

    def __init__(self) -> None:
        self.is_too_large = False
        self._first_line = 0
        self._content = bytearray()

    def add(self, number: int, line: bytes | None) -> None:
        self._first_line = self._first_line or number
        if line is None or len(self._content) + len(line) > lines.MAX_RECORD_BYTES:
            self.is_too_large, self._content = True, bytearray()
        elif not self.is_too_large:
            self._content += line.removesuffix(b"\r") + b"\n"

    def found(self) -> Iterator[Found]:
        """Yields the document or the reason to reject it, or nothing if it has no line."""
        if self.is_too_large:
            reason = f"{lines.too_large()}; put a blank line between documents"
            yield self._first_line, BadRecordError(reason), 0
        elif size := len(self._content):
            record: PlainText | BadRecordError
            try:
                record = PlainText(str(memoryview(self._content)[:-1], "utf-8"))
            except UnicodeDecodeError:
                record = BadRecordError(NOT_UNICODE)
            self._content = bytearray()
            yield self._first_line, record, size


def _is_blank(line: bytes | None) -> bool:
    if not line:
        return line is not None
    if line[-1] not in _ENDS_OF_SPACES:  # which spares most lines the decoding
        return False
    # Files that were joined keep their byte order marks.
    return line.decode(errors="replace").replace("\ufeff", " ").isspace()
