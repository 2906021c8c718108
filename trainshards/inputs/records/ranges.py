"""Finds the records in a file or in a range of it, by the reader for the file's kind."""

import functools
import json
import threading
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from trainshards.core.display import one_line
from trainshards.core.errors import BadRecordError, DamagedFileError, JobError
from trainshards.core.notices import Notice
from trainshards.inputs.plan import work_of
from trainshards.inputs.records import lines
from trainshards.inputs.records.columnar import arrow_records, parquet_records
from trainshards.inputs.records.json_lines import json_records, json_runs
from trainshards.inputs.records.json_values import JsonStream, parse_json
from trainshards.inputs.records.kinds import Kind, RecordFile, Rules, encoding_error, is_misencoded
from trainshards.inputs.records.lines import BLANK
from trainshards.inputs.records.members import member_files
from trainshards.inputs.records.paragraphs import paragraph_records
from trainshards.inputs.records.parser import (
    NOT_UNICODE,
    Found,
    Parser,
    PlainText,
    SoleText,
)
from trainshards.inputs.records.runs import in_runs
from trainshards.inputs.records.tables import table_records
from trainshards.inputs.records.text_lines import line_records
from trainshards.inputs.records.whole import of_value
from trainshards.storage.decoding import as_utf8, read_blocks

DOCUMENT_UNIT = "file"

_parsing = threading.Lock()  # so that threads do not each parse the same nested JSON

_MAX_CONTAINER_BYTES = 2**30
_BY_LINE = (Kind.JSON_LINES, Kind.LINES, Kind.PARAGRAPHS, Kind.TABLE)
_UNITS = {**dict.fromkeys(_BY_LINE, "line"), Kind.DOCUMENT: DOCUMENT_UNIT}
_DEEPEST_ARCHIVE = 3
_LARGEST_REJECT = 2**16  # a book is too much to lose for a few bytes that do not decode
_RECORD_BYTES = 256  # the size that a record is taken to have beside its texts


class FileRange(NamedTuple):
    """A whole file, or the `span` of its bytes or of Parquet's row groups.

    Nested JSON cannot be cut by bytes, so there a span stands for that share of its records.
    `until` is the byte at which the span ends, so that a store does not send the next one too.
    """

    source: RecordFile
    size: int
    span: range | None = None
    until: int | None = None

    @property
    def path(self) -> str:
        """The path of the whole file, as rejects name it."""
        return self.source.file.path

    @property
    def unit(self) -> str:
        """What a position counts: a line, a record or a file."""
        return _UNITS.get(self.source.kind, "record")

    @property
    def first_byte(self) -> int | None:
        """Where its lines are counted from, or None unless it is a span of a file of lines."""
        return self.span.start if self.span and self.unit == "line" else None

    def sections(
        self, file: BinaryIO, parser: Parser, rules: Rules, notices: list[Notice], depth: int = 1
    ) -> Iterator[tuple["FileRange", Iterator[Found]]]:
        """Yields the range itself, or each member of an archive, with its records.

        It adds the members that it skips to `notices`.
        """
        if self.source.kind is not Kind.ARCHIVE:
            yield self, self.records(file, parser, rules)
            return
        if depth > _DEEPEST_ARCHIVE:
            raise JobError(
                f"{one_line(self.path)} lies {depth} archives deep. Unpack the outer ones first."
            )
        for member in member_files(self.source, file, parser, rules, notices):
            with member.file.open() as content:
                whole = FileRange(member, member.file.size)
                yield from whole.sections(content, parser, rules, notices, depth + 1)

    def records(self, file: BinaryIO, parser: Parser, rules: Rules) -> Iterator[Found]:
        """Yields each record with its position and size. A blank line may give BLANK.

        Positions count from 1, and lines from the start of the span. A record has the fields that
        the parser and the rules want. For a parser with a `sole_text`, many records may come as
        one TextRun.
        """
        if self.source.kind is Kind.DOCUMENT:  # first, since such files come by the million
            text = lines.whole(_blocks(self.source, file), lines.MAX_RECORD_BYTES)
            return iter([(1, document_in(self.source, text), len(text or b""))])
        is_whole, wanted = parser.keeps_records, parser.sole_text
        wanted = wanted and wanted._replace(beside=rules.beside, kept=rules.keep.names)
        match self.source.kind:
            case Kind.JSON_LINES | Kind.LINES:
                return self._lines(file, wanted, is_whole)
            case Kind.PARAGRAPHS:
                return self._paragraphs(file)
            case Kind.JSON_STREAM:
                return in_runs(self._streamed(file, is_whole), wanted)
            case Kind.JSON_CONTAINER:
                return self._contained(parser)
            case Kind.JSON_GROUPS:
                return self._ungrouped(file, parser)
            case Kind.TABLE:
                content = functools.partial(_blocks, self.source, file)
                return in_runs(table_records(content, self.path, parser, rules.keep.names), wanted)
            case Kind.ARROW:
                return arrow_records(self.source, file, parser, rules)
            case Kind.ARCHIVE:
                raise AssertionError("only its members have records")
            case Kind.PARQUET:
                return parquet_records(self.source, file, self.span, parser, rules)

    def _streamed(self, file: BinaryIO, is_whole: bool) -> Iterator[Found]:
        stream = JsonStream(_blocks(self.source, file), self.path)
        for number, (value, size) in enumerate(stream, 1):
            yield number, of_value(value, stream.last_text(size)) if is_whole else value, size

    def _lines(
        self, file: BinaryIO, wanted: SoleText | None = None, is_whole: bool = False
    ) -> Iterator[Found]:
        if self.span:
            blocks = lines.range_blocks(file, self.span.start, self.span.stop)
        else:
            blocks = _blocks(self.source, file)
        if self.source.kind is Kind.LINES:
            return line_records(blocks, wanted)
        if wanted and not self.source.has_bare_returns:
            return json_runs(blocks, wanted)
        numbered = lines.numbered_lines(blocks, at_returns=self.source.has_bare_returns)
        return json_records(numbered, is_whole)

    def _paragraphs(self, file: BinaryIO) -> Iterator[Found]:
        if not (span := self.span):
            return paragraph_records(lines.numbered_lines(_blocks(self.source, file)))
        own = lines.numbered_lines(lines.range_blocks(file, span.start, span.stop))
        # Only the end of one document is wanted from these, so they come in small blocks.
        later = lines.numbered_lines(
            lines.range_blocks(file, span.stop, self.source.file.size, 2**14)
        )
        return paragraph_records(own, later, starts_file=not span.start)

    def _ungrouped(self, file: BinaryIO, parser: Parser) -> Iterator[Found]:
        groups = (group for _, group, _ in self._lines(file) if group is not BLANK)
        records = (record for group in groups for record in parser.ungroup(group))
        for number, record in enumerate(records, 1):
            yield number, record, _RECORD_BYTES + _text_size(record)

    def _contained(self, parser: Parser) -> Iterator[Found]:
        """Yields this range's share of the records in a file of nested JSON."""
        with _parsing:
            records, usual_size = _unpacked(self.source, parser)
        whole = work_of(self.source.file, self.source.compression)
        span = self.span or range(whole)
        for index in range(len(records) * span.start // whole, len(records) * span.stop // whole):
            yield index + 1, records[index], usual_size + _text_size(records[index])


def _text_size(record: Any) -> int:
    """The length of a record's texts. Records may share a long one, which each row repeats."""
    values = record.values() if type(record) is dict else ()
    return sum(len(text) for text in values if type(text) is str)


def _blocks(source: RecordFile, file: BinaryIO) -> Iterator[bytes]:
    """The file's content from its start, decompressed and in UTF-8."""
    path = source.file.path
    file.seek(0)
    return as_utf8(read_blocks(file, path, source.compression), path, source.encoding)


@functools.lru_cache(1)
def _unpacked(source: RecordFile, parser: Parser) -> tuple[list[Any], int]:
    """Parses a file of nested JSON, and gives its records and their average size."""
    path = source.file.path
    with source.file.open() as file:
        content = lines.whole(_blocks(source, file), _MAX_CONTAINER_BYTES)
    if content is None:
        raise JobError(f"{one_line(path)} is one JSON value of over 1 GiB. Split it into files.")
    try:
        records = list(parser.unpack(_parse_container(content)))
    except json.JSONDecodeError as error:
        problem = f"its JSON breaks off in line {error.lineno:,}, column {error.colno:,}"
        raise DamagedFileError.at(path, problem) from error
    except (BadRecordError, LookupError, TypeError, ValueError, RecursionError) as error:
        raise DamagedFileError.at(path, f"it is not laid out as expected ({error})") from error
    return records, len(content) // max(1, len(records))


def _parse_container(content: bytes) -> Any:
    try:
        return parse_json(content)
    except BadRecordError:
        # Bad bytes then spoil only their own records, and bad syntax tells its place.
        return json.loads(content.decode(errors="surrogateescape"))


def document_in(source: RecordFile, content: bytes | None) -> PlainText | BadRecordError:
    """Makes one record of a whole file. Raises JobError if it seems to be in another encoding."""
    if content is None:
        return BadRecordError(f"{lines.too_large()}; `documents=lines` reads it line by line")
    try:
        if b"\r" not in content:  # a search for one byte is many times faster than one for two
            return PlainText(content.decode())
        line_end = b"\r\n" if b"\n" in content else b"\r"
        return PlainText(content.replace(line_end, b"\n").decode())
    except UnicodeDecodeError:
        # The plan saw only its start, which may have been ASCII.
        text = content.decode(errors="surrogateescape")
        is_large = len(content) > _LARGEST_REJECT
        if not source.is_source_file and (is_large or is_misencoded(text, source.kind)):
            raise encoding_error(source.file.path, source.encoding) from None
        return BadRecordError(NOT_UNICODE.replace("UTF-8", source.encoding or "UTF-8"))
