"""Tells files that are no records by their first bytes, and what a file's name promises."""

import os
import re
import tarfile

TABLE_SUFFIXES = (".csv", ".tsv")
# A file, a stream, and a stream from before Arrow 0.15.
ARROW_START = rb"ARROW1\0\0|\xff{4}...\0\x10\0\0\0|...\0\x10\0{5}\x0a\0"

COMPRESSED_SUFFIX = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$")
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
_NEVER_TEXT = {
    *_BY_SUFFIX,
    *(".parquet", ".arrow", ".feather", ".tfrecord", ".tfrecords", ".mindrecord", ".mdb", ".lmdb"),
    *(".zip", ".tar", ".tgz", ".7z", ".rar", ".npy", ".pdf"),
}
_JSON_LINE = re.compile(rb'(?m)^[ \t]*[{["]')
_SERVERS_ERROR = re.compile(rb'\s*\{\s*"error"\s*:\s*("[^"\n]*"|\{[^{}]*\})\s*\}\s*')
_NEVER_EMPTY = re.compile(r"(?i)\.(parquet|arrow|feather|zip|tar|tgz|gz|zstd?|bz2|xz)$")
_WEB_PAGE = re.compile(rb"(?i)\s*<(!doctype html|html|head|\?xml)")


def suffix_of(path: str) -> str:
    """In lower case, looking past a compression's: `.jsonl` for `a.JSONL.gz`."""
    return os.path.splitext(COMPRESSED_SUFFIX.sub("", path))[1].lower()


def other_kind(path: str, head: bytes) -> str | None:
    """Says what a file is and what to do with it, if it is of a known kind that no job reads."""
    known = _BY_SUFFIX.get(suffix_of(path)) if re.match(_CONTAINER, head) else None
    matches = (kind for start, kind in _BY_START.items() if re.match(start, head, re.DOTALL))
    return "; ".join(known or next(matches, ())) or None


def is_archive(path: str, head: bytes) -> bool:
    """Whether it is a tar file, or a zip file that is named so. Many other formats are zips too."""
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return suffix_of(path) in (".zip", "")
    try:
        tarfile.TarInfo.frombuf(head[: tarfile.BLOCKSIZE], "utf-8", "replace")
    except tarfile.HeaderError:
        return False
    return True


def is_table(path: str, text: bytes) -> bool:
    """Whether it is named as CSV or TSV, and starts with a line of text."""
    return suffix_of(path) in TABLE_SUFFIXES and bool(
        re.match(rb"\s*[^\0\s][^\0\r\n]*(\r|\n|\Z)", text)
    )


def is_arrow(head: bytes) -> bool:
    """Whether it starts as Arrow's file format does, or as its stream format does."""
    return bool(re.match(ARROW_START, head, re.DOTALL))


def wrongly_empty(path: str) -> str | None:
    """For a file of no bytes: says so if no file of its format is empty."""
    if match := _NEVER_EMPTY.search(path):
        return f"is empty, which a {match[0]} file never is.\nDownload it again, or delete it."
    return None


def broken_promise(path: str, text: bytes, is_records: bool, is_compressed: bool) -> str | None:
    """Says how a file that starts with `text` differs from what its name promises, if it does."""
    suffix, is_page = suffix_of(path), _WEB_PAGE.match(text)
    if suffix in (".json", ".jsonl", ".ndjson", ".jsonlines"):
        is_error = is_page or (suffix != ".json" and _SERVERS_ERROR.fullmatch(text))
        is_kept = not is_error and bool(_JSON_LINE.search(text) or text.isspace())
    else:
        is_kept = suffix not in _NEVER_TEXT and not (is_page and suffix in TABLE_SUFFIXES)
    # Browsers unpack a download and keep its name. Records show that nothing else happened.
    if is_kept and not (is_compressed or is_records):
        packed = COMPRESSED_SUFFIX.search(path)
        is_kept, suffix = not packed, packed[0] if packed else suffix
    if is_kept:
        return None
    start = text[:40].decode(errors="replace")
    content = "a web page" if is_page else f"text that starts with {start!r}"
    return f"is named {suffix}, and holds {content}.\nDownload it again, or rename it."
