"""Takes one text out of each line of JSON Lines, without making a Python string of it.

Most of a corpus's bytes are in those texts. What is left of the lines is short, and a JSON parser
can check and read it in one call.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from trainshards.core.arrays import Array, Ragged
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
        offsets: Where each line starts, and where the last one ends.
        is_odd: Flags each line that has no text to take, or has a broken string.
        texts: The text of each of the other lines.
        rest: A JSON array of those lines, with empty strings for their texts. They are sound only
            if it can be parsed, and has as many items as there are texts.
    """

    offsets: Array
    is_odd: Array
    texts: pa.Array
    rest: bytes


def cut_texts(lines: bytes, field: str) -> CutLines | None:
    """Takes the text in `field` out of lines that each end with a newline.

    Gives None if a text is not UTF-8, or if most lines are too short to have one.
    """
    data, key = np.frombuffer(lines, np.uint8), field.encode(errors="surrogateescape")
    # Only the pages that are written take memory. A line with a text has its key and over 7 bytes.
    out, rest = np.empty(len(data) + 8, np.uint8), np.empty(len(data), np.uint8)
    offsets, text_offsets = np.empty((2, len(data) // (len(key) + 7) + 2), np.int64)
    offsets[0] = text_offsets[0] = 0
    words, out_words = (words_of(one).view("<u8") for one in (data, out))
    results = out.data, out_words, rest.data, offsets[1:].data, text_offsets[1:].data
    try:
        count, size = loops().cut_texts(data.data, words, key, _ESCAPES, _DIGITS, *results)
    except IndexError:
        return None
    text_offsets = text_offsets[: count + 1]
    is_odd = text_offsets[1:] == text_offsets[:-1]
    texts = Ragged(out, text_offsets[np.append(True, ~is_odd)])
    if not _are_utf8(texts):
        return None
    array = b"[%s]" % rest[:size][:-1].data
    return CutLines(offsets[: count + 1], is_odd, texts.to_binary().view(pa.large_string()), array)


def _are_utf8(texts: Ragged) -> bool:
    """Checks texts that are not empty. As one string, many short ones take a tenth of the time."""
    joined = Ragged(texts.values, texts.offsets[[0, -1]]).to_binary().view(pa.large_string())
    try:
        joined.validate(full=True)
    except pa.ArrowInvalid:
        return False
    return not (texts.values[texts.offsets[:-1]] & 0xC0 == 0x80).any()  # no character is divided
