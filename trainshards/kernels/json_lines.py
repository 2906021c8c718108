"""A short cut from JSON Lines to a column of text. Its twin is the reader of single lines."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from trainshards.core.arrays import Array, Ragged
from trainshards.kernels import library

_SHORTEST_LINE = len('{"":"a"}')
_SPARE_BYTES = 8
_LONGEST_NAME = 255


class JsonTexts(NamedTuple):
    """For each line: its text, its size, and the start and stop of its id, which are 0 for none."""

    texts: pa.Array
    sizes: Array
    id_bounds: Array


def texts_in(
    lines: bytes, field: str, id_fields: Sequence[str], unless: Sequence[str]
) -> JsonTexts | None:
    """None unless each line is a sound object with text in `field`, and no field of `unless`."""
    names = [name.encode(errors="surrogatepass") for name in (field, *id_fields, *unless)]
    if not library.compiled or names[0] in names[1:] or len(names[0]) > _LONGEST_NAME:
        return None
    listed = b"".join(bytes([len(name)]) + name for name in names)
    out = np.empty(len(lines) + _SPARE_BYTES, np.uint8)
    found = np.empty((len(lines) // _SHORTEST_LINE, 4), np.int64)
    if (count := library.call("json_texts", lines, listed, len(id_fields), out, found)) <= 0:
        return None
    found = found[:count].copy()
    offsets = np.concatenate([[0], found[:, 1]])
    texts = Ragged(out[: offsets[-1]], offsets).to_binary().view(pa.large_string())
    return JsonTexts(texts, found[:, 0], found[:, 2:])
