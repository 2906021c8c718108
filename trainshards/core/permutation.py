"""Seeded permutations that are computed, and never stored."""

from collections.abc import Callable
from functools import partial

import numpy as np

from trainshards.core.arrays import Array
from trainshards.core.hashing import mixed

_ROUNDS = 8
_RoundFunction = Callable[[Array, Array], Array]


def rows_at(positions: Array, rows: int, seed: int) -> Array:
    """Returns the row at each position of an endless shuffled order, with a new shuffle each epoch.

    It needs no memory. A Feistel network, keyed by the seed and the epoch, permutes the numbers up
    to a power of four, and is applied again to any result that is too large to be a row.
    """
    return _permuted(positions, rows, seed, backward=False)


def positions_of(values: Array, rows: int, seed: int) -> Array:
    """Undoes `rows_at` within each epoch. A value is a row plus `rows` times its epoch."""
    return _permuted(values, rows, seed, backward=True)


def _permuted(positions: Array, rows: int, seed: int, *, backward: bool) -> Array:
    epochs, values = np.divmod(positions.astype(np.int64), rows)
    distinct, epoch_numbers = np.unique(epochs, return_inverse=True)
    half = max(2, ((rows - 1).bit_length() + 1) // 2)
    mask, rounds = (1 << half) - 1, _round_functions(seed, distinct, half, len(values))
    pending = np.arange(len(values))
    while len(pending):
        own, left, right = epoch_numbers[pending], values[pending] >> half, values[pending] & mask
        if backward:
            for function in reversed(rounds):
                left, right = (right - function(own, left)) & mask, left
        else:
            for function in rounds:
                # A sum, since with exclusive or it would give only even permutations.
                left, right = right, (left + function(own, right)) & mask
        values[pending] = left << half | right
        pending = pending[values[pending] >= rows]
    return values


def _round_functions(seed: int, epochs: Array, half: int, uses: int) -> list[_RoundFunction]:
    """Makes the Feistel network's round functions, which hash an epoch's key with a right half.

    If there are fewer possible arguments than `uses`, the results are looked up in a table.
    """

    def hashed(keys: Array, own: Array, right: Array) -> Array:
        return mixed(right.view(np.uint64) ^ keys[own]).view(np.int64)

    def looked_up(table: Array, own: Array, right: Array) -> Array:
        return table.take(own << half | right)

    keys = mixed(mixed(np.array([seed], np.uint64)) ^ epochs.astype(np.uint64))
    functions: list[_RoundFunction] = []
    for _ in range(_ROUNDS):
        functions.append(partial(hashed, keys := mixed(keys)))
        if len(epochs) << half <= uses:
            table = functions[-1](*np.divmod(np.arange(len(epochs) << half), 1 << half))
            functions[-1] = partial(looked_up, table)
    return functions
