"""Takes one text out of each line of JSON Lines, without making a Python string of it.

Most of a corpus's bytes are in those texts. What is left of the lines is short, and a JSON parser
can check and read it in one call.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from trainshards.core.arrays import Array, Ragged, gather_ranges
from trainshards.kernels.library import loops, words_of

# By the byte after a backslash: the byte that the two stand for, or 0 if they stand for none.
_ESCAPES = bytes(
    dict(zip(b'"\\/bfnrt', b'"\\/\b\f\n\r\t', strict=True)).get(n, 0) for n in range(256)
)
# By a byte: its value as a hexadecimal digit, or 255.
_DIGITS = bytes(b"0123456789abcdef".find(bytes([n]).lower()) % 256 for n in range(256))


class CutLines(NamedTuple):
    """Lines of JSON, taken apart.

    Attributes:
        texts: Each line's text.
        rest: A JSON array of the lines, with empty strings for those texts. The lines are sound
            only if it can be parsed, and has as many items as there are lines.
        offsets: Where each line starts, and where the last one ends.
    """

    texts: pa.Array
    rest: bytes
    offsets: Array


def cut_texts(lines: bytes, field: str) -> CutLines | None:
    """Takes lines that each end with a newline. Gives None unless each has text in `field`."""
    data = np.frombuffer(lines, np.uint8)
    try:
        out, found = _scan(data, field)
        starts, stops, offsets, text_offsets = found.T.copy()
        texts = Ragged(out, text_offsets).to_binary().view(pa.large_string())
        texts.validate(full=True)  # which checks the UTF-8
    except ValueError:
        return None
    between = gather_ranges(data, stops, np.append(starts[1:], len(data) - 1) - stops)
    return CutLines(texts, b"[%s]" % between.values.tobytes().replace(b"\n", b","), offsets)


def lines_without_text(lines: Ragged, field: str) -> Iterator[int]:
    """Yields the index of each line that lacks text in `field`, or has a broken string."""
    first = 0
    while True:
        try:
            _scan(lines.values[lines.offsets[first] :], field)
            return
        except ValueError as error:
            first += error.args[0] + 1
        yield first - 1


def _scan(data: Array, field: str) -> tuple[Array, Array]:
    """Runs the loop, and gives its `out` and its `found`, after a row of zeros."""
    key = field.encode(errors="surrogateescape")
    # Only the pages that are written take memory. Each line holds its key and seven more bytes.
    out = np.empty(len(data) + 8, np.uint8)
    found = np.empty((len(data) // (len(key) + 7) + 2, 4), np.int64)
    found[0] = 0
    words, out_words = (words_of(one).view("<u8") for one in (data, out))
    count = loops().cut_texts(
        data.data, words, key, _ESCAPES, _DIGITS, out.data, out_words, found[1:].data
    )
    return out, found[: count + 1]
