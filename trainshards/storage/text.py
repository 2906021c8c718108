"""From a file's bytes to UTF-8. Nothing is detected: a byte order mark or the user decides."""

import codecs
import itertools
import json
from collections.abc import Iterator
from contextlib import suppress

from trainshards.core.display import one_line
from trainshards.core.errors import DamagedFileError, JobError, UsageError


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
    marked = json.detect_encoding(head)
    # Its other answers are UTF-8 for no mark, or guesses from NULs.
    return {"utf-16": marked, "utf-32": marked, "utf-8-sig": None}.get(marked, named)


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
    if (encoding := encoding_of(first, named)) is None:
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
    """Most encodings take any bytes, and would turn UTF-8 into nonsense without an error."""
    for block in blocks:
        if not block.isascii():
            with suppress(UnicodeDecodeError):
                if not codecs.getincrementaldecoder("utf-8")().decode(block).isascii():
                    raise JobError(
                        f"{one_line(path)} is in UTF-8, and not in {encoding}.\n`encoding` holds "
                        "for all files. Convert the others to UTF-8 with iconv, or read each "
                        "encoding in a job of its own."
                    )
            yield block
            break
        yield block
    yield from blocks


def _errors(encoding: str) -> str:
    return "surrogatepass" if encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
