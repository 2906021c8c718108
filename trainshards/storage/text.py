"""From a file's bytes to UTF-8."""

import codecs
import itertools
from collections.abc import Iterator

from trainshards.core.errors import DamagedFileError

# UTF-32's little-endian mark starts like UTF-16's.
_WIDE_MARKS = {
    **dict.fromkeys((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    **dict.fromkeys((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
}


def wide_encoding(head: bytes) -> str | None:
    return next((name for mark, name in _WIDE_MARKS.items() if head.startswith(mark)), None)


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
