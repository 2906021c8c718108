"""From a file's stored bytes to its content: decompressed, and for text converted to UTF-8.

The first bytes tell the compression, and a file that is cut short is always an error. An encoding
is never guessed: a byte order mark or the user decides.
"""

import codecs
import gzip
import itertools
import json
import lzma
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, BinaryIO

import pyarrow as pa

from trainshards.core.display import one_line
from trainshards.core.errors import DamagedFileError, JobError, UsageError
from trainshards.storage.files import InputFile

if sys.version_info >= (3, 14):
    from compression import zstd as zstd
else:
    from backports import zstd as zstd

BLOCK_BYTES = 2**20
HEAD_BYTES = 2**14

_DAMAGE = (OSError, EOFError, zstd.ZstdError, zlib.error, lzma.LZMAError, pa.ArrowInvalid)
# The other answers of `json.detect_encoding` are UTF-8 for no mark, or guesses from NULs.
_MARKED = {"utf-16": "utf-16", "utf-32": "utf-32", "utf-8-sig": None}
_MAGIC = {
    "gzip": rb"\x1f\x8b\x08",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "xz": rb"\xfd7zXZ\x00",
}
_ANY_MAGIC = re.compile(b"|".join(b"(?P<%s>%s)" % (n.encode(), m) for n, m in _MAGIC.items()))


def compression_of(head: bytes) -> str | None:
    """Names the compression whose mark starts `head`, or gives None."""
    match = _ANY_MAGIC.match(head)
    return match.lastgroup if match else None


def unpacked_head(file: InputFile) -> tuple[str | None, bytes]:
    """A file's compression, and the start of its content."""
    with file.open() as stream:
        head = stream.read(HEAD_BYTES)
        if compression := compression_of(head):
            stream.seek(0)
            head = next(read_blocks(stream, file.path, compression, HEAD_BYTES), b"")
    return compression, head


def read_blocks(
    file: BinaryIO, path: str, compression: str | None, size: int = BLOCK_BYTES
) -> Iterator[bytes]:
    """Yields the content, at most `size` bytes at a time. `compression` may also be "zlib"."""
    if compression is None:
        yield from iter(lambda: file.read(size), b"")
        return
    try:
        if compression == "xz":
            yield from _xz_blocks(file, size)
            return
        stream = _unpacking(file, compression)
        yield from iter(lambda: stream.read(size), b"")
    except _DAMAGE as error:
        if getattr(error, "errno", None):  # the disk's fault, and not the file's
            raise
        problem = f"its {compression} data is cut short or corrupt"
        raise DamagedFileError.at(path, problem, file.tell()) from error


def _unpacking(file: BinaryIO, compression: str) -> Any:
    if compression == "gzip":
        return gzip.GzipFile(fileobj=file)
    if compression == "zstd":  # Arrow's reader refuses the large windows of `zstd --long`
        return zstd.ZstdFile(file, options={zstd.DecompressionParameter.window_log_max: 31})
    # Python's bz2 and xz files take a damaged member for the end.
    borrowed = pa.PythonFile(_Borrowed(file), mode="r")
    return pa.CompressedInputStream(borrowed, compression.replace("zlib", "gzip"))


class _Borrowed:
    """Lends a file to Arrow, which would otherwise close it."""

    closed = False

    def __init__(self, file: BinaryIO) -> None:
        self.read = file.read

    def close(self) -> None:
        pass


def _xz_blocks(file: BinaryIO, size: int) -> Iterator[bytes]:
    """Decompresses each member of an xz file in turn. Raises EOFError if one is cut short."""
    data = b""
    while data := data or file.read(size):
        data = data.lstrip(b"\0")  # members may be padded
        if not data:
            continue
        member = lzma.LZMADecompressor()
        while not member.eof:
            if member.needs_input and not (data := data or file.read(size)):
                raise EOFError
            if block := member.decompress(data, size):
                yield block
            data = b""
        data = member.unused_data


def codec_named(encoding: str | None) -> str | None:
    """Python's name for an encoding of text, or None for UTF-8. Raises UsageError for others."""
    try:
        "a".encode(encoding or "utf-8")
    except (LookupError, ValueError):
        raise UsageError(
            f"there is no `encoding` {encoding!r}. Give one of Python's, such as gbk or cp1252"
        ) from None
    name = codecs.lookup(encoding or "utf-8").name
    return None if name.startswith("utf-8") else name


def encoding_of(head: bytes, named: str | None) -> str | None:
    """The codec that a byte order mark calls for, or else the named one. None stands for UTF-8."""
    return _MARKED.get(json.detect_encoding(head), named)


def start_of_text(head: bytes, named: str | None) -> str:
    """Decodes the start of a file. Each byte that does not fit becomes a lone surrogate."""
    encoding = encoding_of(head, named) or "utf-8"
    try:
        text = codecs.getincrementaldecoder(encoding)(_errors(encoding)).decode(head)
    except UnicodeError:
        text = "\udcff" * len(head)
    return text.removeprefix("\ufeff")


def as_utf8(blocks: Iterator[bytes], path: str, named: str | None = None) -> Iterator[bytes]:
    """Drops a byte order mark, and converts other encodings. Bad characters stay bad."""
    first = next(blocks, b"")
    encoding = encoding_of(first, named)
    if encoding is None:
        yield first.removeprefix(codecs.BOM_UTF8)
        yield from blocks
        return
    blocks = itertools.chain([first], blocks)
    if _errors(encoding) == "surrogateescape":
        blocks = _refusing_utf8(blocks, path, encoding)
    try:
        for text in codecs.iterdecode(blocks, encoding, _errors(encoding)):
            yield text.encode(errors="surrogatepass")
    except UnicodeError as error:
        raise DamagedFileError.at(path, f"it is not whole {encoding.upper()}") from error


def _refusing_utf8(blocks: Iterator[bytes], path: str, encoding: str) -> Iterator[bytes]:
    """Passes the blocks on, and raises JobError if the first that is not ASCII is valid UTF-8.

    Most encodings take any bytes, and would turn UTF-8 into nonsense without an error.
    """
    is_ascii = True
    for block in blocks:
        if is_ascii and not block.isascii():
            is_ascii = False
            with suppress(UnicodeDecodeError):
                if not codecs.getincrementaldecoder("utf-8")().decode(block).isascii():
                    raise JobError(
                        f"{one_line(path)} is in UTF-8, and not in {encoding}.\n`encoding` holds "
                        "for all files. Convert the others to UTF-8 with iconv, or read each "
                        "encoding in a job of its own."
                    )
        yield block


def _errors(encoding: str) -> str:
    """The error handler that turns what does not decode into lone surrogates."""
    return "surrogatepass" if encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
