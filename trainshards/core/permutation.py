"""Seeded permutations that are computed, and never stored."""

import numpy as np

from trainshards.core.arrays import Array
from trainshards.core.hashing import mixed

_ROUNDS = 8


def rows_at(positions: Array, rows: int, seed: int) -> Array:
    """The global order: one permutation of the rows after another, for ever.

    It is a pure function that needs no memory: a Feistel network, keyed by the seed and the epoch,
    is applied again until its result is a row.
    """
    epochs, values = (part.astype(np.uint64) for part in np.divmod(positions, rows))
    keys = mixed(mixed(np.array([seed], np.uint64)) ^ epochs)
    half = np.uint64(max(2, ((rows - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    pending = np.arange(len(values))
    while len(pending):
        left, right, key = values[pending] >> half, values[pending] & mask, keys[pending]
        for _ in range(_ROUNDS):
            key = mixed(key)
            # A sum, since with exclusive or it would give only even permutations.
            left, right = right, (left + mixed(right ^ key)) & mask
        values[pending] = left << half | right
        pending = pending[values[pending] >= rows]
    return values.astype(np.int64)
