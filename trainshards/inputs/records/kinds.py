"""Decides how a text job cuts a file into records, from what `catalog.detection` finds in it."""

import enum
import json
import re
from collections.abc import Iterable
from typing import NamedTuple

from trainshards.catalog.detection import Content, detect, is_meant
from trainshards.core.display import one_line
from trainshards.core.errors import JobError
from trainshards.formats.arrow import Arrow
from trainshards.formats.parquet import Parquet
from trainshards.inputs.kept_fields import Keep
from trainshards.inputs.languages import tag_for_suffix
from trainshards.inputs.records.parser import Parser
from trainshards.inputs.records.tables import header_of
from trainshards.storage.decoding import HEAD_BYTES, encoding_of
from trainshards.storage.files import InputFile
from trainshards.storage.listing import MISNAMED, Globs
from trainshards.storage.signatures import suffix_of

_STRAY_BYTES = 3  # so few that do not decode are damage, and no other encoding
_TEXT_SUFFIXES = (".txt", ".json", ".zip")  # such a file is an error if it is binary
_UNDECODED = re.compile("[\udc80-\udcff]")
# A line that is one conversation, and not a whole file's array of records.
_LIST_OF_MESSAGES = re.compile(rb'(?i)\s*\[ *\{ *"(role|content|from|value)" *:[^\n]*(\]\s*\n|\Z)')
_INDENTED_OBJECT = re.compile(rb'\s*\{\s*\n\s*"')
_NO_RECORDS = "is not JSON, CSV, Parquet or Arrow. A table must be named .csv or .tsv."
_NOT_TEXT = (
    "is neither Parquet, Arrow nor text. If it is UTF-16 without a byte order mark, set "
    "`encoding` to utf-16-le or utf-16-be.\n`beam-jobs convert` reads shards of any format."
)


class Kind(enum.Enum):
    """How a file is cut into records. The values are words for messages."""

    JSON_LINES = "JSON Lines"
    JSON_STREAM = "JSON"
    JSON_CONTAINER = "nested JSON"
    JSON_GROUPS = "JSON Lines with several records to a line"
    PARQUET = "Parquet"
    ARROW = "Arrow"
    TABLE = "CSV or TSV"
    ARCHIVE = "archives"
    LINES = "lines of text"
    PARAGRAPHS = "documents between blank lines"
    DOCUMENT = "whole documents"


_TEXT_KINDS = {"lines": Kind.LINES, "paragraphs": Kind.PARAGRAPHS}


class Rules(NamedTuple):
    """What a job makes of text that may or may not be records.

    Attributes:
        documents: As for RecordSource.
        source_code: The job is after source files, so all plain text is of one kind.
        split_field: One to read beside the parser's, since the records will be split by it.
        encoding: That of text without a byte order mark. None stands for UTF-8.
        globs: For the members of archives.
        keep: The fields to give as columns beside the parser's.
        read_fields: Those whose values later steps read, and that become no columns.
    """

    documents: str = "lines"
    source_code: bool = False
    split_field: str | None = None
    encoding: str | None = None
    globs: Globs = Globs()
    keep: Keep = Keep()
    read_fields: tuple[str, ...] = ()

    @property
    def beside(self) -> tuple[str, ...]:
        """All the fields that are read beside the parser's."""
        names = (*self.keep.names, *self.read_fields, self.split_field)
        return tuple(dict.fromkeys(filter(None, names)))

    @property
    def text_kind(self) -> Kind:
        """The kind of a file of plain text."""
        return _TEXT_KINDS.get(self.documents, Kind.DOCUMENT)


class RecordFile(NamedTuple):
    """A file to read, and how.

    `is_plain` means uncompressed UTF-8 with newlines, which can be read from the middle. With
    `has_bare_returns`, its first lines end in a lone carriage return. With `is_source_file`, it was
    found among source code, where a file in another encoding is usual.
    """

    file: InputFile
    kind: Kind
    compression: str | None
    is_plain: bool
    has_bare_returns: bool = False
    encoding: str | None = None
    is_source_file: bool = False


class Guess(NamedTuple):
    """What the start of one file shows.

    Attributes:
        source: How to read it, or None if it cannot be read.
        reason: Why it cannot be read.
        error: What follows its path in the message, if the user cannot have meant it to be skipped.
        is_other_data: It cannot be read, but may well be what the user is after, such as a PDF.
        is_metadata: It is one small JSON object, with none of the fields that the job wants.
        has_field: Its start shows a field that the job wants, or it is binary and may have one.
        is_misencoded: So much of it does not decode that the file would be lost.
    """

    file: InputFile
    source: RecordFile | None = None
    reason: str = ""
    error: str = ""
    is_other_data: bool = False
    is_metadata: bool = False
    has_field: bool = False
    is_misencoded: bool = False


_COLUMNAR = {Parquet(): Kind.PARQUET, Arrow(): Kind.ARROW}


def guess_kind(file: InputFile, parser: Parser, rules: Rules) -> Guess:
    """Detects what a file holds, and decides how this job would cut that into records.

    For files that `is_ordinary_text` passes, the result must depend on their extensions alone.
    """
    all_text = rules.documents == "files"
    found = detect(file, () if all_text else _COLUMNAR, rules.encoding)
    compression, suffix = found.compression, suffix_of(file.path)
    if found.format or found.content is Content.ARCHIVE:
        kind = _COLUMNAR[found.format] if found.format else Kind.ARCHIVE
        source = RecordFile(file, kind, compression, is_plain=compression is None)
        return Guess(file, source, has_field=kind is not Kind.ARCHIVE)
    if found.other:
        error = f"is {found.other}." if is_meant(file) else ""
        return Guess(file, reason=found.other, error=error, is_other_data=True)
    if found.mismatch and not all_text:
        return Guess(file, reason=MISNAMED, error=found.mismatch)
    if found.content is Content.EMPTY:
        return Guess(file, reason="empty")
    if found.content is Content.BINARY or (all_text and "\0" in found.text):
        error = _NOT_TEXT if is_meant(file) or suffix in _TEXT_SUFFIXES else ""
        return Guess(file, reason="binary", error=error)
    head, text_kind = found.utf8, rules.text_kind
    kind = text_kind
    if found.content is Content.TABLE and not all_text:
        kind = _table_kind(head, suffix, parser, rules)
    elif found.content is Content.JSON and not all_text:
        kind = _json_kind(head, suffix, parser, rules)
    is_text = kind is text_kind
    if is_text and rules.documents == "none":
        return Guess(file, reason="holds no such records", error=_NO_RECORDS if file.named else "")
    encoding = encoding_of(found.head, rules.encoding)
    has_bare_returns = b"\n" not in head and b"\r" in head[:-1]
    is_plain = not (compression or encoding or has_bare_returns)
    is_source_file = rules.source_code and is_text and not file.named
    is_sound_utf8 = found.utf8 == found.head
    return Guess(
        file,
        RecordFile(file, kind, compression, is_plain, has_bare_returns, encoding, is_source_file),
        is_metadata=suffix == ".json" and not all_text and _is_metadata(found.text, file, parser),
        has_field=not is_text and _has_field(_names_in(head, kind, suffix), parser),
        is_misencoded=not (is_source_file or is_sound_utf8) and is_misencoded(found.text, kind),
    )


def _is_metadata(text: str, file: InputFile, parser: Parser) -> bool:
    """Whether a file is one small JSON object with none of the fields that the job wants."""
    is_small = file.size < HEAD_BYTES
    if not (is_small and parser.fields) or parser.is_container(text.encode(errors="replace")):
        return False
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return False
    return isinstance(value, dict) and not _has_field(value, parser)


def is_misencoded(text: str, kind: Kind) -> bool:
    """Whether most of what is not ASCII fails to decode, in a document or a tenth of the lines."""
    if text.isascii():
        return False
    undecoded = len(_UNDECODED.findall(text))
    beyond_ascii = len(text) - len(text.encode("ascii", "ignore"))
    if undecoded <= _STRAY_BYTES or 2 * undecoded <= beyond_ascii:
        return False
    if kind is Kind.DOCUMENT:
        return True
    lines = text.splitlines()
    spoilt = sum(bool(_UNDECODED.search(line)) for line in lines)
    return 10 * spoilt >= len(lines)


def encoding_error(path: str, encoding: str | None, more: str = "", remedy: str = "") -> JobError:
    """Makes the error for a file in another encoding. `more` and `remedy` extend its two lines."""
    return JobError(
        f"{one_line(path)} is not in {encoding or 'UTF-8'}{more}.\n"
        "Name the encoding, as in `encoding=gbk` or `encoding=cp1252`. It holds for all files, "
        f"so if they differ, convert some with iconv.{remedy}"
    )


def _names_in(head: bytes, kind: Kind, suffix: str) -> Iterable[str]:
    """Gives the names in the header of a table, or the keys in JSON."""
    if kind is Kind.TABLE:
        return header_of(head, suffix)
    return re.findall(r'"([^"]*)"\s*:', head.decode())


def _has_field(names: Iterable[str], parser: Parser) -> bool:
    wanted = [*parser.fields, *(path.partition(".")[0] for path in parser.fields)]
    return not set(map(str.casefold, names)).isdisjoint(map(str.casefold, wanted))


def _table_kind(head: bytes, suffix: str, parser: Parser, rules: Rules) -> Kind:
    """Reads a file as a table, unless its lines are in a layout that the job knows, headerless."""
    may_be_lines = rules.text_kind is Kind.LINES and parser.is_plain_text(head)
    if may_be_lines and not _has_field(header_of(head, suffix), parser):
        return Kind.LINES
    return Kind.TABLE


def _json_kind(head: bytes, suffix: str, parser: Parser, rules: Rules) -> Kind:
    """Tells how JSON holds its records. Source code and notebooks that look like JSON are text."""
    may_be_a_sentence = rules.text_kind is Kind.PARAGRAPHS and suffix == ".txt"
    if may_be_a_sentence and not _has_field(_names_in(head, Kind.JSON_LINES, suffix), parser):
        return rules.text_kind
    if suffix == ".ipynb" or tag_for_suffix(suffix):
        return rules.text_kind
    if parser.is_container(head):
        return Kind.JSON_CONTAINER
    if parser.takes_lists and _LIST_OF_MESSAGES.match(head):
        return Kind.JSON_LINES
    if re.match(rb"\s*\[\s*(\[\s*)?[{\]]", head) or _INDENTED_OBJECT.match(head):
        return Kind.JSON_STREAM
    return Kind.JSON_GROUPS if parser.is_grouped(head) else Kind.JSON_LINES
