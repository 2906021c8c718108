"""Tells what an input file holds. Every job, and `trainshards.open`, goes by this one answer."""

import codecs
import enum
import re
from collections.abc import Collection
from typing import NamedTuple

from trainshards.catalog.origins import SUFFIX as ORIGINS_SUFFIX
from trainshards.formats.base import Format
from trainshards.storage import signatures
from trainshards.storage.decoding import HEAD_BYTES, compression_of, read_blocks, start_of_text
from trainshards.storage.files import InputFile
from trainshards.storage.signatures import JSON_SUFFIXES, TABLE_SUFFIXES, suffix_of

# A file with such an extension is data, so it is never skipped for being unreadable.
_DATA_SUFFIXES = (*JSON_SUFFIXES[1:], *TABLE_SUFFIXES, ".parquet", ".arrow", ".feather")
_SUFFIXES_OF_RECORDS = {*JSON_SUFFIXES, *TABLE_SUFFIXES}
# Neither JSON nor a byte order mark, nor a binary format's mark, which has a control character.
_ORDINARY_START = re.compile(rb"(?!\s*[\[{]|\xef\xbb\xbf)[^\0-\x08\x0e-\x1f]{6}")
_STARTS_LIKE_JSON = re.compile(rb'\s*(\[\s*)?\{\s*"')
_OBJECT = re.compile(rb'\s*\{\s*"')
_OBJECT_LINE = re.compile(rb'\{(?<=\n\{)\s*"')  # a search is fast if it starts with a rare byte
_LINE_OF_TEXT = re.compile(rb"\s*[^\0\s][^\0\r\n]*(\r|\n|\Z)")


class Content(enum.Enum):
    """What a file holds, once it is unpacked."""

    SHARD = enum.auto()  # one of the binary formats
    ARCHIVE = enum.auto()
    OTHER = enum.auto()  # a well-known kind that no job reads, such as PDF
    BINARY = enum.auto()
    EMPTY = enum.auto()
    JSON = enum.auto()
    TABLE = enum.auto()
    TEXT = enum.auto()


class Detected(NamedTuple):
    """What the start of a file shows.

    Attributes:
        format: The format that can read it, among those that were asked.
        head: The start of its unpacked content.
        text: The same, decoded. Each byte that does not fit is a lone surrogate.
        utf8: The text in UTF-8, with a question mark for each such byte.
        other: What it is and what to do with it, if its content is OTHER.
        mismatch: What follows its path in an error, if its extension says something else.
    """

    content: Content
    compression: str | None = None
    format: Format | None = None
    head: bytes = b""
    text: str = ""
    utf8: bytes = b""
    other: str = ""
    mismatch: str = ""


def detect(file: InputFile, formats: Collection[Format], encoding: str | None = None) -> Detected:
    """Reads the start of a file, and goes by its bytes, or by its name where they leave doubt.

    Args:
        file: The file.
        formats: Those that the caller can read. Where several claim a file, the first gets it.
        encoding: That of text without a byte order mark. None stands for UTF-8.
    """
    # A side file of origins is Parquet, and must not be taken for rows where no manifest lists it.
    formats = () if file.path.endswith(ORIGINS_SUFFIX) else formats
    binary = [format for format in formats if not format.is_text]
    with file.open() as stream:
        head = stream.read(HEAD_BYTES)
        # The formats come first, since bare ids or a record's length can look like anything.
        for format in binary:
            if format.claims(file, head):
                return Detected(Content.SHARD, None, format)
        if compression := compression_of(head):
            stream.seek(0)
            head = next(read_blocks(stream, file.path, compression, HEAD_BYTES), b"")
    for format in binary if compression else ():
        if format.recognizes(head):
            return Detected(Content.SHARD, compression, format)
    if signatures.is_archive(file.path, head):
        return Detected(Content.ARCHIVE, compression)
    found = _by_content(file, head, compression, encoding)
    # A web page or a pickle that is named .parquet gets a better error than "damaged".
    if found.mismatch or (found.other and suffix_of(file.path) in _DATA_SUFFIXES):
        return found
    for format in binary:
        if format.is_likely(file, head):
            return Detected(Content.SHARD, compression, format)
    for format in formats if found.content is Content.JSON else ():
        if format.is_text and format.recognizes(found.utf8):
            return found._replace(format=format)
    return found


def is_ordinary_text(file: InputFile) -> bool:
    """Whether a file starts with lines of UTF-8 in which nothing bears on what it is.

    Only their names tell two such files apart, so a caller may detect one for many. This quick
    look errs towards False. A new rule about the content of a text must make it say False too.
    """
    if suffix_of(file.path) in _SUFFIXES_OF_RECORDS:
        return False
    head = file.head(HEAD_BYTES)
    if b"\0" in head or b"\n" not in head or not _ORDINARY_START.match(head):
        return False
    if compression_of(head) or signatures.other_kind(file.path, head) or _OBJECT_LINE.search(head):
        return False
    try:
        return head.isascii() or bool(codecs.utf_8_decode(head))  # which leaves a cut character
    except UnicodeDecodeError:
        return False


def is_meant(file: InputFile) -> bool:
    """Whether the user surely takes a file for data, so that it must be read or be an error."""
    return file.named or suffix_of(file.path) in _DATA_SUFFIXES


def _by_content(
    file: InputFile, head: bytes, compression: str | None, encoding: str | None
) -> Detected:
    """Tells what a file is that no format has claimed."""
    if other := signatures.other_kind(file.path, head):
        return Detected(Content.OTHER, compression, other=other)
    text = start_of_text(head, encoding)
    start = text.encode(errors="replace")
    content, mismatch = _kind_of_text(start, suffix_of(file.path)), ""
    if not file.size:
        mismatch = signatures.wrongly_empty(file.path)
    elif content not in (Content.EMPTY, Content.BINARY):
        # Browsers unpack a download and keep its name. Records show that nothing else happened.
        may_be_unpacked = bool(compression) or content is not Content.TEXT
        mismatch = signatures.name_mismatch(file.path, start, may_be_unpacked)
    return Detected(content, compression, None, head, text, start, mismatch=mismatch)


def _kind_of_text(start: bytes, suffix: str) -> Content:
    if not start:
        return Content.EMPTY
    is_table = suffix in TABLE_SUFFIXES
    # Among records, a stray NUL spoils only its own.
    if b"\0" in start and not (_OBJECT.match(start) or (is_table and _LINE_OF_TEXT.match(start))):
        return Content.BINARY
    if suffix in JSON_SUFFIXES or _STARTS_LIKE_JSON.match(start):
        return Content.JSON
    if is_table:
        return Content.TABLE
    objects = len(_OBJECT_LINE.findall(start))  # the first line may be the broken one
    if objects and 2 * objects >= len(start.strip().splitlines()):
        return Content.JSON
    return Content.TEXT
