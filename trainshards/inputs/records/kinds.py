"""Tells what a file holds, from its first bytes and, where they leave doubt, its name."""

import enum
import re
from dataclasses import dataclass, replace
from typing import NamedTuple

from trainshards.inputs.languages import tag_for_suffix
from trainshards.inputs.records.parser import Parser
from trainshards.inputs.records.tables import header_of
from trainshards.storage import signatures
from trainshards.storage.compression import unpacked_head
from trainshards.storage.files import InputFile
from trainshards.storage.listing import MISNAMED
from trainshards.storage.signatures import TABLE_SUFFIXES, suffix_of
from trainshards.storage.text import wide_encoding

_LONG_LINE = 2**13
_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".jsonlines")
_DATA_SUFFIXES = (*_JSON_LINES_SUFFIXES, ".parquet", ".arrow")
_STARTS_LIKE_JSON = re.compile(rb'\s*(\[\s*)?\{\s*"')
_OBJECT_LINE = re.compile(rb'^\{\s*"', re.MULTILINE)
_INDENTED_OBJECT = re.compile(rb'\s*\{\s*\n\s*"')
_NOT_TEXT = (
    "is neither Parquet, Arrow nor text in UTF-8, or in UTF-16 with a byte order mark.\n"
    "Convert it, or leave it out. `beam-jobs convert` reads shards of any format."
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


_KNOWN_LAYOUTS = (Kind.JSON_CONTAINER, Kind.JSON_GROUPS)


class Rules(NamedTuple):
    """What a job makes of text that may or may not be records.

    Attributes:
        documents: As for RecordSource.
        source_code: The job is after source files, so scripts and CSV files are its documents.
        split_field: One to read beside the parser's, since the records will be split by it.
    """

    documents: str = "lines"
    source_code: bool = False
    split_field: str | None = None

    @property
    def text_kind(self) -> Kind:
        """The kind of a file of plain text."""
        kinds = {"lines": Kind.LINES, "paragraphs": Kind.PARAGRAPHS}
        return kinds.get(self.documents, Kind.DOCUMENT)


@dataclass(frozen=True)
class RecordFile:
    """`is_plain` means uncompressed UTF-8 with newlines, which can be read from the middle.

    With `has_bare_returns`, its first lines end in a lone carriage return.
    """

    file: InputFile
    kind: Kind
    compression: str | None
    is_plain: bool
    has_bare_returns: bool = False


@dataclass(frozen=True)
class Guess:
    """What one file seems to be. The files around it settle any doubt.

    Attributes:
        source: How to read it, or None if it cannot be read.
        in_doubt: It may be a document, or metadata, that only looks like records.
        has_field: Its start shows a field that the job wants.
        reason: Why it would be skipped.
        error: What follows its path in the message, if the user cannot have meant it to be skipped.
    """

    file: InputFile
    source: RecordFile | None = None
    in_doubt: bool = False
    has_field: bool = False
    reason: str = ""
    error: str = ""


def guess_kind(file: InputFile, parser: Parser, rules: Rules) -> Guess:
    """Reads the start of the file."""
    compression, head = unpacked_head(file)
    suffix, all_text = suffix_of(file.path), rules.documents == "files"
    if kind := _binary_kind(file.path, head, all_text):
        return Guess(file, RecordFile(file, kind, compression, compression is None))
    if other := signatures.other_kind(file.path, head):
        is_meant = file.named or suffix in _DATA_SUFFIXES
        return Guess(file, reason=other, error=f"is {other}." if is_meant else "")
    encoding = wide_encoding(head)
    head = head.decode(encoding, "ignore").encode() if encoding else head
    if not (head := head.removeprefix("\ufeff".encode())):
        error = None if file.size or all_text else signatures.wrongly_empty(file.path)
        return Guess(file, reason=MISNAMED if error else "empty", error=error or "")
    # A stray NUL spoils only its own record.
    is_table = signatures.is_table(file.path, head) and not rules.source_code
    if b"\0" in head and (all_text or not (is_table or _OBJECT_LINE.match(head.lstrip()))):
        is_meant = file.named or suffix in (*_DATA_SUFFIXES, *TABLE_SUFFIXES, ".json", ".zip")
        return Guess(file, reason="binary", error=_NOT_TEXT if is_meant and not all_text else "")
    has_bare_returns = b"\r" in head[:-1] and b"\n" not in head
    is_plain = not (compression or encoding or has_bare_returns)
    text = RecordFile(file, rules.text_kind, compression, is_plain, has_bare_returns)
    if all_text:
        return Guess(file, text)
    guess = _table(text, head, parser, rules) or _json(text, head, parser) or Guess(file, text)
    if error := signatures.broken_promise(file.path, head, guess.source != text, bool(compression)):
        as_text = text if suffix == ".json" else None
        return Guess(file, as_text, reason=MISNAMED, error=error)
    return guess


def is_source_code(path: str) -> bool:
    """Goes by the suffix alone. Markdown does not count."""
    return (suffix := suffix_of(path)) != ".md" and bool(tag_for_suffix(suffix))


def _binary_kind(path: str, head: bytes, all_text: bool) -> Kind | None:
    if signatures.is_archive(path, head):
        return Kind.ARCHIVE
    if all_text:
        return None
    if re.match(b"PAR1" if suffix_of(path) == ".parquet" else rb"PAR1[\x15\0]", head):
        return Kind.PARQUET
    return Kind.ARROW if signatures.is_arrow(head) else None


def _table(text: RecordFile, head: bytes, parser: Parser, rules: Rules) -> Guess | None:
    suffix = suffix_of(text.file.path)
    if rules.source_code or suffix not in TABLE_SUFFIXES or _STARTS_LIKE_JSON.match(head):
        return None
    has_field = not parser.fields or not set(header_of(head, suffix)).isdisjoint(parser.fields)
    if text.kind is Kind.LINES and not has_field and parser.is_plain_text(head):
        return None  # it may have no header at all
    in_doubt = not (has_field or text.file.named)
    return Guess(text.file, replace(text, kind=Kind.TABLE), in_doubt, has_field)


def _json(text: RecordFile, head: bytes, parser: Parser) -> Guess | None:
    suffix = suffix_of(text.file.path)
    if (kind := _json_kind(head, suffix, parser)) is None:
        return None
    has_field = any(
        re.search(rb'"%s"\s*:' % re.escape(name.encode()), head) for name in parser.fields
    )
    if text.kind is Kind.PARAGRAPHS and suffix == ".txt" and not has_field:
        return None  # a sentence may be JSON
    is_data = text.file.named or suffix in _DATA_SUFFIXES or kind in _KNOWN_LAYOUTS
    in_doubt = not (is_data or text.compression or _holds_records(head, has_field))
    return Guess(text.file, replace(text, kind=kind), in_doubt, has_field)


def _holds_records(head: bytes, has_field: bool) -> bool:
    """Several objects in lines, or an array of those with a wanted field. Not one lone object."""
    is_long_line = len(head) > _LONG_LINE and b"\n" not in head[:_LONG_LINE]
    is_array = head.lstrip().startswith(b"[")
    return len(re.findall(rb'(?m)^\{ *"', head)) > 1 or (has_field and (is_array or is_long_line))


def _json_kind(head: bytes, suffix: str, parser: Parser) -> Kind | None:
    object_lines = len(_OBJECT_LINE.findall(head))
    # The first line may be the broken one.
    mostly_objects = object_lines > 0 and 2 * object_lines >= len(head.strip().splitlines())
    is_named_json = suffix in (".json", *_JSON_LINES_SUFFIXES)
    if suffix == ".ipynb" or tag_for_suffix(suffix):
        return None
    if not (is_named_json or mostly_objects or _STARTS_LIKE_JSON.match(head)):
        return None
    if parser.is_container(head):
        return Kind.JSON_CONTAINER
    if re.match(rb"\s*\[\s*[{\]]", head) or _INDENTED_OBJECT.match(head):
        return Kind.JSON_STREAM
    return Kind.JSON_GROUPS if parser.is_grouped(head) else Kind.JSON_LINES
