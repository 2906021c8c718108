"""Tells what a file holds, from its first bytes and, where they leave doubt, its name."""

import enum
import os
import re
from dataclasses import dataclass, replace

from trainshards.core.errors import JobError
from trainshards.inputs.languages import tag_for_suffix
from trainshards.inputs.records.parser import Parser
from trainshards.storage.compression import unpacked_head
from trainshards.storage.files import InputFile, for_each_file
from trainshards.storage.listing import Listing
from trainshards.storage.text import wide_encoding

_LONG_LINE = 2**13
_COMPRESSED_SUFFIX = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$")
_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".jsonlines")
_STARTS_LIKE_JSON = re.compile(rb'\s*(\[\s*)?\{\s*"')
_OBJECT_LINE = re.compile(rb'^\{\s*"', re.MULTILINE)
_INDENTED_OBJECT = re.compile(rb'\s*\{\s*\n\s*"')


class Kind(enum.Enum):
    """How a file is cut into records. The values are words for messages."""

    JSON_LINES = "JSON Lines"
    JSON_STREAM = "JSON"
    JSON_CONTAINER = "nested JSON"
    PARQUET = "Parquet"
    LINES = "lines of text"
    DOCUMENT = "whole documents"


@dataclass(frozen=True)
class RecordFile:
    """`is_plain` means uncompressed UTF-8 with newlines, which can be read from the middle."""

    file: InputFile
    kind: Kind
    compression: str | None
    is_plain: bool
    has_bare_returns: bool = False


def suffix_of(path: str) -> str:
    """In lower case, looking past a compression's: `.jsonl` for `a.JSONL.gz`."""
    return os.path.splitext(_COMPRESSED_SUFFIX.sub("", path))[1].lower()


def classify(listing: Listing, parser: Parser, text_kind: Kind, all_text: bool) -> list[RecordFile]:
    """Leaves out, and lists as skipped, the files that are empty or binary."""
    outcomes = for_each_file(
        lambda file: _classify(file, parser, text_kind, all_text), listing.files
    )
    found = []
    for file, outcome in zip(listing.files, outcomes, strict=True):
        if isinstance(outcome, str):
            listing.skipped[outcome].append(file.path)
        else:
            found.append(outcome)
    # In a folder of source code, package.json is one more document.
    has_code = any(is_source_code(file.file.path) for file, _ in found)
    return [
        replace(file, kind=text_kind) if has_code and in_doubt else file for file, in_doubt in found
    ]


def is_source_code(path: str) -> bool:
    """Goes by the suffix alone. Markdown does not count."""
    return (suffix := suffix_of(path)) != ".md" and bool(tag_for_suffix(suffix))


def _classify(
    file: InputFile, parser: Parser, text_kind: Kind, all_text: bool
) -> tuple[RecordFile, bool] | str:
    """The file and whether its kind is in doubt, or the reason to skip it."""
    compression, head = unpacked_head(file)
    encoding = wide_encoding(head)
    head = head.decode(encoding, "ignore").encode() if encoding else head
    head = head.removeprefix("\ufeff".encode())
    suffix = suffix_of(file.path)
    is_data = file.named or suffix in (*_JSON_LINES_SUFFIXES, ".parquet")
    if not head:
        return "empty"
    if not all_text and re.match(rb"PAR1[\x15\0]" if suffix != ".parquet" else b"PAR1", head):
        return RecordFile(file, Kind.PARQUET, compression, compression is None), False
    # A stray NUL spoils only its own line of JSON.
    if b"\0" in head and (all_text or not _OBJECT_LINE.match(head.lstrip())):
        if (is_data or suffix == ".json") and not all_text:
            raise JobError(
                f"{file.path} is neither Parquet nor text in UTF-8, or in UTF-16 with a byte "
                "order mark.\nConvert it, or leave it out."
            )
        return "binary"
    bare_returns = b"\r" in head[:-1] and b"\n" not in head
    is_plain = not (compression or encoding or bare_returns)
    kind = None if all_text else _json_kind(head, suffix, parser)
    in_doubt = kind not in (None, Kind.JSON_CONTAINER) and not (
        is_data or compression or _holds_records(head, parser)
    )
    return RecordFile(file, kind or text_kind, compression, is_plain, bare_returns), in_doubt


def _holds_records(head: bytes, parser: Parser) -> bool:
    """Several objects in lines, or an array of those with a wanted field. Not one lone object."""
    has_field = any(
        re.search(rb'"%s"\s*:' % re.escape(name.encode()), head) for name in parser.fields
    )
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
    is_stream = re.match(rb"\s*\[\s*[{\]]", head) or _INDENTED_OBJECT.match(head)
    return Kind.JSON_STREAM if is_stream else Kind.JSON_LINES
