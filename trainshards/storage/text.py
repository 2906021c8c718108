"""From a file's bytes to UTF-8."""

import codecs
import itertools
import json
from collections.abc import Iterator

from trainshards.core.errors import DamagedFileError


def wide_encoding(head: bytes) -> str | None:
    """The codec that a UTF-16 or UTF-32 byte order mark calls for."""
    encoding = json.detect_encoding(head)
    # Its other answers are UTF-8, or guesses from NULs that would take binary files for text.
    return encoding if encoding in ("utf-16", "utf-32") else None


def as_utf8(blocks: Iterator[bytes], path: str) -> Iterator[bytes]:
    """Drops a byte order mark, and converts UTF-16 and UTF-32. Bad characters stay bad."""
    first = next(blocks, b"")
    if (encoding := wide_encoding(first)) is None:
        yield first.removeprefix(codecs.BOM_UTF8)
        yield from blocks
        return
    try:
        for text in codecs.iterdecode(itertools.chain([first], blocks), encoding, "surrogatepass"):
            yield text.encode(errors="surrogatepass")
    except UnicodeDecodeError as error:
        raise DamagedFileError.at(path, f"it is not whole {encoding.upper()}") from error
