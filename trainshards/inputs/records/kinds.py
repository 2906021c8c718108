"""Tells what a file holds, from its first bytes and, where they leave doubt, its name."""

import enum
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from trainshards.core.display import one_line
from trainshards.core.errors import JobError
from trainshards.inputs.kept_fields import Keep
from trainshards.inputs.languages import tag_for_suffix
from trainshards.inputs.records.parser import Parser
from trainshards.inputs.records.tables import header_of
from trainshards.storage import signatures
from trainshards.storage.compression import HEAD_BYTES, unpacked_head
from trainshards.storage.files import InputFile
from trainshards.storage.globs import Globs
from trainshards.storage.listing import MISNAMED
from trainshards.storage.signatures import TABLE_SUFFIXES, suffix_of
from trainshards.storage.text import encoding_of, start_of_text

_STRAY_BYTES = 3  # so few that do not decode are damage, and no other encoding
_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".jsonlines")
_DATA_SUFFIXES = (*_JSON_LINES_SUFFIXES, ".parquet", ".arrow")
_TEXT_SUFFIXES = (".txt", ".json", *TABLE_SUFFIXES)
_UNDECODED = re.compile("[\udc80-\udcff]")
_STARTS_LIKE_JSON = re.compile(rb'\s*(\[\s*)?\{\s*"')
_OBJECT_LINE = re.compile(rb'^\{\s*"', re.MULTILINE)
# A line that is one conversation, and not a whole file's array of records.
_LIST_OF_MESSAGES = re.compile(rb'(?i)\s*\[ *\{ *"(role|content|from|value)" *:[^\n]*(\]\s*\n|\Z)')
_INDENTED_OBJECT = re.compile(rb'\s*\{\s*\n\s*"')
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


class Rules(NamedTuple):
    """What a job makes of text that may or may not be records.

    Attributes:
        documents: As for RecordSource.
        source_code: The job is after source files, so all plain text is of one kind.
        split_field: One to read beside the parser's, since the records will be split by it.
        encoding: That of text without a byte order mark. None stands for UTF-8.
        globs: For the members of archives.
        keep: The fields to give as columns beside the parser's.
    """

    documents: str = "lines"
    source_code: bool = False
    split_field: str | None = None
    encoding: str | None = None
    globs: Globs = Globs()
    keep: Keep = Keep()

    @property
    def text_kind(self) -> Kind:
        """The kind of a file of plain text."""
        kinds = {"lines": Kind.LINES, "paragraphs": Kind.PARAGRAPHS}
        return kinds.get(self.documents, Kind.DOCUMENT)


@dataclass(frozen=True)
class RecordFile:
    """`is_plain` means uncompressed UTF-8 with newlines, which can be read from the middle.

    With `has_bare_returns`, its first lines end in a lone carriage return. With
    `is_source_file`, it was found among source code, where a file in another encoding is usual.
    """

    file: InputFile
    kind: Kind
    compression: str | None
    is_plain: bool
    has_bare_returns: bool = False
    encoding: str | None = None
    is_source_file: bool = False


@dataclass(frozen=True)
class Guess:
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


def guess_kind(file: InputFile, parser: Parser, rules: Rules) -> Guess:
    """Reads the start of the file."""
    compression, head = unpacked_head(file)
    suffix, all_text = suffix_of(file.path), rules.documents == "files"
    if kind := _binary_kind(file.path, head, all_text):
        return Guess(
            file,
            RecordFile(file, kind, compression, compression is None),
            has_field=kind is not Kind.ARCHIVE,
        )
    if other := signatures.other_kind(file.path, head):
        is_meant = file.named or suffix in _DATA_SUFFIXES
        error = f"is {other}." if is_meant else ""
        return Guess(file, reason=other, error=error, is_other_data=True)
    encoding, text = encoding_of(head, rules.encoding), start_of_text(head, rules.encoding)
    if not (head := text.encode(errors="replace")):
        error = (None if file.size or all_text else signatures.wrongly_empty(file.path)) or ""
        return Guess(file, reason=MISNAMED if error else "empty", error=error)
    # A stray NUL spoils only its own record.
    has_lines = signatures.is_table(file.path, head) or _OBJECT_LINE.match(head.lstrip())
    if b"\0" in head and (all_text or not has_lines):
        is_meant = file.named or suffix in (*_DATA_SUFFIXES, *_TEXT_SUFFIXES, ".zip")
        return Guess(file, reason="binary", error=_NOT_TEXT if is_meant else "")
    kind = rules.text_kind
    if not all_text:
        kind = (
            _table_kind(head, suffix, parser, rules)
            or _json_kind(head, suffix, parser, rules)
            or kind
        )
        is_records = kind is not rules.text_kind
        if broken := signatures.broken_promise(file.path, head, is_records, bool(compression)):
            return Guess(file, reason=MISNAMED, error=broken)
    if rules.documents == "none" and kind is rules.text_kind:
        error = (
            "is not JSON, CSV, Parquet or Arrow. A table must be named .csv or .tsv."
            if file.named
            else ""
        )
        return Guess(file, reason="holds no such records", error=error)
    has_bare_returns = b"\r" in head[:-1] and b"\n" not in head
    is_plain = not (compression or encoding or has_bare_returns)
    is_source_file = rules.source_code and kind is rules.text_kind and not file.named
    return Guess(
        file,
        RecordFile(file, kind, compression, is_plain, has_bare_returns, encoding, is_source_file),
        is_metadata=suffix == ".json" and not all_text and _is_metadata(text, file, parser),
        has_field=kind is not rules.text_kind and _has_field(_names_in(head, kind, suffix), parser),
        is_misencoded=not is_source_file and is_misencoded(text, kind),
    )


def _is_metadata(text: str, file: InputFile, parser: Parser) -> bool:
    if (
        file.size >= HEAD_BYTES
        or not parser.fields
        or parser.is_container(text.encode(errors="replace"))
    ):
        return False
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return False
    return isinstance(value, dict) and not _has_field(value, parser)


def is_misencoded(text: str, kind: Kind) -> bool:
    """Whether most of what is not ASCII fails to decode, in a document or a tenth of the lines."""
    undecoded = 0 if text.isascii() else len(_UNDECODED.findall(text))
    beyond_ascii = len(text) - len(text.encode("ascii", "ignore"))
    if undecoded <= _STRAY_BYTES or 2 * undecoded <= beyond_ascii:
        return False
    if kind is Kind.DOCUMENT:
        return True
    lines = text.splitlines()
    spoilt = sum(bool(_UNDECODED.search(line)) for line in lines)
    return 10 * spoilt >= len(lines)


def encoding_error(path: str, encoding: str | None, more: str = "", remedy: str = "") -> JobError:
    """For a file that would be lost. `more` and `remedy` are added to its two parts."""
    return JobError(
        f"{one_line(path)} is not in {encoding or 'UTF-8'}{more}.\n"
        "Name the encoding, as in `encoding=gbk` or `encoding=cp1252`. It holds for all files, "
        f"so if they differ, convert some with iconv.{remedy}"
    )


def _names_in(head: bytes, kind: Kind, suffix: str) -> Iterable[str]:
    """The header of a table, or the keys in JSON."""
    if kind is Kind.TABLE:
        return header_of(head, suffix)
    return re.findall(r'"([^"]*)"\s*:', head.decode())


def _has_field(names: Iterable[str], parser: Parser) -> bool:
    wanted = [*parser.fields, *(path.partition(".")[0] for path in parser.fields)]
    return not set(map(str.casefold, names)).isdisjoint(map(str.casefold, wanted))


def _binary_kind(path: str, head: bytes, all_text: bool) -> Kind | None:
    if signatures.is_archive(path, head):
        return Kind.ARCHIVE
    if all_text:
        return None
    if re.match(b"PAR1" if suffix_of(path) == ".parquet" else rb"PAR1[\x15\0]", head):
        return Kind.PARQUET
    return Kind.ARROW if signatures.is_arrow(head) else None


def _table_kind(head: bytes, suffix: str, parser: Parser, rules: Rules) -> Kind | None:
    if suffix not in TABLE_SUFFIXES or _STARTS_LIKE_JSON.match(head):
        return None
    if rules.text_kind is Kind.LINES and parser.is_plain_text(head):
        # Lines in a layout that the job knows have no header.
        return Kind.TABLE if _has_field(header_of(head, suffix), parser) else None
    return Kind.TABLE


def _json_kind(head: bytes, suffix: str, parser: Parser, rules: Rules) -> Kind | None:
    may_be_a_sentence = rules.text_kind is Kind.PARAGRAPHS and suffix == ".txt"
    if may_be_a_sentence and not _has_field(_names_in(head, Kind.JSON_LINES, suffix), parser):
        return None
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
    if parser.takes_lists and _LIST_OF_MESSAGES.match(head):
        return Kind.JSON_LINES
    if re.match(rb"\s*\[\s*(\[\s*)?[{\]]", head) or _INDENTED_OBJECT.match(head):
        return Kind.JSON_STREAM
    return Kind.JSON_GROUPS if parser.is_grouped(head) else Kind.JSON_LINES
