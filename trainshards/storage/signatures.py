"""What a file's name says about it, and the first bytes of well-known files that no job reads."""

import functools
import os
import re
import tarfile

TABLE_SUFFIXES = (".csv", ".tsv")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson", ".jsonlines")
COMPRESSIONS = "gz|gzip|zst|zstd|bz2|xz"  # their extensions, for use within a pattern
COMPRESSED_SUFFIX = re.compile(rf"\.({COMPRESSIONS})$")

_AS_CSV = "save it as CSV UTF-8"
_AS_TEXT = "extract its text first"
_AS_RECORDS = "export it as Parquet or JSON Lines"
_UNPACK = "unpack it first"

# Zip and OLE hold many kinds of file, so there the name decides.
_CONTAINER = rb"PK\x03\x04|\xd0\xcf\x11\xe0"
_BY_SUFFIX = {
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls"), ("an Excel workbook", _AS_CSV)),
    **dict.fromkeys((".ods", ".numbers"), ("a spreadsheet", _AS_CSV)),
    **dict.fromkeys((".docx", ".doc", ".odt", ".pptx", ".epub"), ("a document", _AS_TEXT)),
    **dict.fromkeys((".npz", ".pt", ".pth"), ("a file of arrays", _AS_RECORDS)),
}
_BY_START = {
    rb"%PDF-\d": ("a PDF file", _AS_TEXT),
    rb"7z\xbc\xaf\x27\x1c": ("a 7-Zip archive", _UNPACK),
    rb"Rar!\x1a\x07": ("a RAR archive", _UNPACK),
    rb"\x04\x22\x4d\x18": ("compressed with LZ4", _UNPACK),
    rb"\xff\x06\0\0sNaPpY": ("compressed with Snappy", _UNPACK),
    rb"\x93NUMPY": ("a NumPy array", _AS_RECORDS),
    rb"\x89HDF\r\n": ("an HDF5 file", _AS_RECORDS),
    rb"SQLite format 3\0": ("an SQLite database", _AS_RECORDS),
    rb"Obj\x01": ("an Avro file", _AS_RECORDS),
    rb"ORC[\0-\x1f].*\0": ("an ORC file", _AS_RECORDS),
    rb"FEA1.*\0": ("a Feather file of version 1", _AS_RECORDS),
    rb"\x80[\x02-\x05].*\0": ("a Python pickle", _AS_RECORDS),
}
_ANY_START = re.compile(b"|".join([_CONTAINER, *_BY_START]), re.DOTALL)
_NEVER_TEXT = {
    *_BY_SUFFIX,
    *(".parquet", ".arrow", ".feather", ".tfrecord", ".tfrecords", ".mindrecord", ".mdb", ".lmdb"),
    *(".zip", ".tar", ".tgz", ".7z", ".rar", ".npy", ".pdf"),
}
_JSON_LINE = re.compile(rb'(?m)^[ \t]*[{["]')
_SERVERS_ERROR = re.compile(rb'\s*\{\s*"error"\s*:\s*("[^"\n]*"|\{[^{}]*\})\s*\}\s*')
_NEVER_EMPTY = re.compile(rf"(?i)\.(parquet|arrow|feather|zip|tar|tgz|{COMPRESSIONS})$")
_WEB_PAGE = re.compile(rb"(?i)\s*<(!doctype html|html|head|\?xml)")


@functools.lru_cache(1)  # each check of a file asks again
def suffix_of(path: str) -> str:
    """Gives the extension in lower case, past a compression's: `.jsonl` for `a.JSONL.gz`."""
    return _last_of(path.rpartition("/")[2].lstrip(".").partition(".")[1:])


@functools.lru_cache(256)  # the files of an input have few endings
def _last_of(ending: tuple[str, ...]) -> str:
    return os.path.splitext(COMPRESSED_SUFFIX.sub("", "".join(["name", *ending])))[1].lower()


def other_kind(path: str, head: bytes) -> str | None:
    """Says what a file is and what to do with it, if it is of a known kind that no job reads."""
    if not _ANY_START.match(head):
        return None
    known = _BY_SUFFIX.get(suffix_of(path)) if re.match(_CONTAINER, head) else None
    matches = (kind for start, kind in _BY_START.items() if re.match(start, head, re.DOTALL))
    return "; ".join(known or next(matches, ())) or None


def is_archive(path: str, head: bytes) -> bool:
    """Whether it is a tar file, or a zip file that is named so. Many other formats are zips too."""
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return suffix_of(path) in (".zip", "")
    if b"\0" not in head[: tarfile.BLOCKSIZE]:  # which spares any text the slow check
        return False
    try:
        tarfile.TarInfo.frombuf(head[: tarfile.BLOCKSIZE], "utf-8", "replace")
    except tarfile.HeaderError:
        return False
    return True


def wrongly_empty(path: str) -> str:
    """Words the error for an empty file, if files with its extension are never empty."""
    if match := _NEVER_EMPTY.search(path):
        return f"is empty, which a {match[0]} file never is.\nDownload it again, or delete it."
    return ""


def name_mismatch(path: str, text: bytes, may_be_unpacked: bool) -> str:
    """Words the error for a file of text whose extension says otherwise, as after a bad download.

    Args:
        path: The file's path.
        text: The start of its unpacked content.
        may_be_unpacked: Whether to overlook an extension such as .gz.
    """
    suffix, is_page = suffix_of(path), _WEB_PAGE.match(text)
    if suffix in JSON_SUFFIXES:
        is_error = is_page or (suffix != ".json" and _SERVERS_ERROR.fullmatch(text))
        fits = not is_error and bool(_JSON_LINE.search(text) or text.isspace())
    else:
        fits = suffix not in _NEVER_TEXT and not (is_page and suffix in TABLE_SUFFIXES)
    if fits:
        packed = COMPRESSED_SUFFIX.search(path)
        if may_be_unpacked or not packed:
            return ""
        suffix = packed[0]
    start = text[:40].decode(errors="replace")
    content = "a web page" if is_page else f"text that starts with {start!r}"
    return f"is named {suffix}, and holds {content}.\nDownload it again, or rename it."
