"""How many shards some data gets, and the stretches into which a large input is cut for them.

A stretch is a run of neighbouring portions whose rows make one shard. One worker can then write
that shard while it reads, without waiting for the rows before it to be counted.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trainshards.core.arrays import Array

_SHARD_BYTES = 2**28
_SLOW_SHARDS, _SLOW_SHARD_BYTES = 8, 2**26
_MAX_DOUBLED_SHARDS = 64
_LARGE_SHARD_BYTES = 2**30

# Writing once saves about this much time, so it may cost as much in idle workers.
_MOST_IDLE = 0.15


class Stretch(NamedTuple):
    """One of `count` stretches of an input.

    Attributes:
        portions: How many portions it has.
        size: Their bytes.
        usual_size: The mean of `size` over all the stretches.
        file_bytes: Its share of the size of the input's files, which may be compressed.
    """

    number: int
    count: int  # type: ignore[assignment]
    portions: int
    size: int
    usual_size: int
    file_bytes: float


def even_shard_count(size: int, *, is_slow: bool = False) -> int:
    """Chooses the number of shards for so many bytes.

    Up to 64 it is a power of two, which divides evenly among the usual numbers of trainer ranks.
    One worker writes each shard, so a format that `is_slow` to write gets its first few sooner.
    """
    least = min(_SLOW_SHARDS, -(-size // _SLOW_SHARD_BYTES)) if is_slow else 0
    doubled = 1 << (max(1, least, -(-size // _SHARD_BYTES)) - 1).bit_length()
    if doubled <= _MAX_DOUBLED_SHARDS:
        return doubled
    return max(_MAX_DOUBLED_SHARDS, -(-size // _LARGE_SHARD_BYTES))


def cut_into_stretches(sizes: Array, file_bytes: int) -> list[Stretch]:
    """Groups portions of these sizes into stretches that are as nearly equal as they can be.

    Gives none for a small input, or for one with too few portions, such as one compressed file.
    """
    total = int(sizes.sum())
    wanted = even_shard_count(total)
    middles = np.cumsum(sizes) - sizes / 2
    _, firsts, lengths = np.unique(middles * wanted // total, return_index=True, return_counts=True)
    count = len(firsts)
    if count < max(2, wanted / 2):
        return []
    own = zip(lengths.tolist(), np.add.reduceat(sizes, firsts).tolist(), strict=True)
    return [
        Stretch(number, count, portions, size, total // count, file_bytes * size / total)
        for number, (portions, size) in enumerate(own)
    ]


def keep_busy(stretches: Sequence[Stretch], workers: int) -> bool:
    """Whether so many workers all have work until near the end, if each takes whole stretches."""
    if len(stretches) < workers:
        return False
    usual, largest = stretches[0].usual_size, max(one.size for one in stretches)
    busiest = (math.ceil(len(stretches) / workers) - 1) * usual + largest
    return workers == 1 or busiest <= (1 + _MOST_IDLE) * usual * len(stretches) / workers
