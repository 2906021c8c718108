"""A short cut for pickled lists of integers. Its twin is the evaluator, which reads any pickle."""

import numpy as np

from trainshards.core.arrays import Array
from trainshards.kernels import library


def integers_in(data: bytes) -> Array | None:
    """Those of a list, alone or as a tuple of one, if each fits 32 bits. None for all else."""
    if not library.compiled:
        return None
    values = np.empty(len(data) // 2, np.int32)
    count = library.call("unpickle_integers", data, values)
    return values[:count] if count >= 0 else None
