"""A hash of integers that never changes, since stored splits and sample orders rest on it."""

import numpy as np

from trainshards.core.arrays import Array


def mixed(numbers: Array) -> Array:
    """Scrambles each number of a uint64 array, with the output function of SplitMix64."""
    numbers = numbers + np.uint64(0x9E3779B97F4A7C15)
    numbers ^= numbers >> np.uint64(30)
    numbers *= np.uint64(0xBF58476D1CE4E5B9)
    numbers ^= numbers >> np.uint64(27)
    numbers *= np.uint64(0x94D049BB133111EB)
    numbers ^= numbers >> np.uint64(31)
    return numbers


def derived_seeds(seed: int, count: int) -> list[int]:
    """Independent seeds for `count` uses, from the one that the user gave."""
    return mixed(mixed(np.array([seed], np.uint64)) + np.arange(count, dtype=np.uint64)).tolist()
