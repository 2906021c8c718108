"""A short cut for the pickles that hold most rows of ids: lists of small integers."""

from collections.abc import Sequence

import numpy as np

from trainshards.core.arrays import Ragged, offsets_of
from trainshards.kernels import library


def rows_in(pickles: Sequence[bytes | memoryview]) -> Ragged | None:
    """Gives a row for each pickle, if each is a list of 32-bit integers, or a tuple of one such.

    Otherwise it gives None, and the caller evaluates the pickles. That is also the faster way if
    the loops are not compiled.
    """
    if not library.compiled:
        return None
    data, bounds = b"".join(pickles), offsets_of(list(map(len, pickles)))
    values, offsets = np.empty(len(data) // 2, np.int32), np.zeros_like(bounds)
    try:
        library.compiled.unpickle_rows(data, bounds.data, values.data, offsets.data)
    except (ValueError, IndexError):
        return None
    return Ragged(values[: offsets[-1]], offsets)
