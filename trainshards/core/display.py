"""How names and sizes from the input are written in messages."""

import re

# Control characters, line separators, the marks that reorder text, and lone surrogates.
UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def one_line(text: str) -> str:
    """Escapes what could start a line or control a terminal, so that a name cannot forge output."""
    return UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def plural(count: int, noun: str) -> str:
    """Gives the count with its noun, as in `1 row` and `2,048 rows`. It only ever adds an s."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def as_size(size: float) -> str:
    """Formats a number of bytes in binary units, as in `1.5 MiB`."""
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:,.0f} {unit}" if unit == "bytes" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:,.1f} TiB"
