"""A uniform shuffle of all rows, as a pure function of a seed and the chunks' sizes.

Each chunk is permuted when it is staged. A uniform interleaving of the chunks then gives a uniform
permutation of the whole, in which any run of rows is one range of each chunk.

The interleaving is drawn by halving: each row of a block goes to the front or the back half by the
toss of a coin, until a block is small enough to permute in memory. A shard draws only the blocks
that it touches. RandomState is the generator whose stream NumPy promises never to change.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from trainshards.core.arrays import Array
from trainshards.core.chunk import ChunkKey

WINDOW_BYTES = 2**27  # the rows that are put in order in memory at once
SECTION_BYTES = 2**17  # the least that is read for one row

_BLOCK_ROWS = 2**20


class Window(NamedTuple):
    """A stretch of the shuffled rows that fits in memory.

    To get it, join rows `starts[i]` to `stops[i]` of each chunk `chunks[i]`, and take them in
    `order`.
    """

    chunks: Array
    starts: Array
    stops: Array
    order: Array


def random_stream(*numbers: int) -> np.random.RandomState:
    """Makes a generator that the numbers alone determine. Each must fit 64 unsigned bits."""
    return np.random.RandomState(np.array([len(numbers), *numbers], "<u8").view("<u4"))


def order_within_chunk(seed: int, key: ChunkKey, rows: int) -> Array:
    """Permutes a chunk's rows in a way that depends only on the seed, the key and their number."""
    return random_stream(seed, *key.path).permutation(rows)


def usual_window(rows: int, size: int) -> int:
    """Estimates the bytes in one of the `windows` of a split with that many rows and bytes."""
    return min(WINDOW_BYTES, _BLOCK_ROWS * size // rows)


def windows(seed: int, sizes: Array, rows: range, most_rows: int) -> Iterator[Window]:
    """Yields the range `rows` of the shuffled order, in windows of at most `most_rows`.

    `sizes` has the number of rows in each chunk. The order is the same however it is cut into
    ranges and windows, so it does not depend on the number of shards.
    """
    for first, starts, labels in _blocks(seed, 1, 0, np.zeros_like(sizes), sizes, rows):
        skipped, stop = max(0, rows.start - first), min(len(labels), rows.stop - first)
        starts = starts + np.bincount(labels[:skipped], minlength=len(sizes))
        for window in np.array_split(labels[skipped:stop], -(-(stop - skipped) // most_rows)):
            counts = np.bincount(window, minlength=len(sizes))
            chunks, order = np.flatnonzero(counts), np.empty(len(window), np.int64)
            # The nth position that is labelled with a chunk takes that chunk's nth row.
            order[np.argsort(window, kind="stable")] = np.arange(len(window))
            yield Window(chunks, starts[chunks], (starts + counts)[chunks], order)
            starts = starts + counts


def _blocks(
    seed: int, node: int, first: int, starts: Array, counts: Array, rows: range
) -> Iterator[tuple[int, Array, Array]]:
    """Yields the blocks that overlap `rows`, below one node of the tree of halvings.

    The node covers the positions from `first` on. It holds `counts[i]` rows of chunk i, from
    `starts[i]` on. For each block this gives its first position, where it starts in each chunk, and
    the chunk that each of its positions takes a row from.
    """
    total = int(counts.sum())
    if max(first, rows.start) >= min(first + total, rows.stop):
        return
    # Each node has a stream of its own, so a worker can skip the branches that it does not need.
    random = random_stream(seed, node)
    if total <= _BLOCK_ROWS:
        yield first, starts, random.permutation(np.repeat(np.arange(len(counts)), counts))
        return
    # Only the number of heads matters for a chunk, since its rows are in a random order already.
    front = random.binomial(counts, 0.5)
    yield from _blocks(seed, 2 * node, first, starts, front, rows)
    yield from _blocks(
        seed, 2 * node + 1, first + int(front.sum()), starts + front, counts - front, rows
    )
