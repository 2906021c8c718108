"""The one endless order of rows that all ranks of a training share.

A position counts the rows that all ranks together have read. The row at a position is computed from
the seed, so nothing is stored, and the order knows nothing of ranks, batches or shards.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from trainshards.catalog.streaming import RowRun
from trainshards.core.arrays import Array
from trainshards.core.hashing import derived_seeds, mixed
from trainshards.core.permutation import positions_of, rows_at

_BLOCKS_PER_WINDOW = 8


class Epoch(NamedTuple):
    """One permutation of the first `rows` rows, which begins at the position `start`."""

    number: int
    start: int
    rows: int


class Order:
    """Gives the row at each position of a training: one permutation after another.

    Args:
        rows: The number of rows in the data.
        seed: The seed of the permutations.
        block_size: If given, the permutations are those of `BlockOrder`.
        is_shuffled: Whether epoch 0 keeps the data's own order.
        first: The epoch in which the training resumes. It has fewer rows than the later ones if
            rows were appended after it began. The order knows no position before it.
    """

    def __init__(
        self, rows: int, seed: int, block_size: int | None, is_shuffled: bool, first: Epoch
    ) -> None:
        self._rows, self._seed, self._is_shuffled, self._first = rows, seed, is_shuffled, first
        self._blocks: dict[int, BlockOrder] = {}
        if block_size:
            self._blocks = {n: BlockOrder(n, block_size, seed) for n in (first.rows, rows)}

    def epoch_at(self, position: int) -> Epoch:
        """Gives the epoch that a position lies in."""
        end = self._first.start + self._first.rows
        if position < end:
            return self._first
        later = (position - end) // self._rows
        return Epoch(self._first.number + 1 + later, end + later * self._rows, self._rows)

    def rows_at(self, positions: Array) -> Array:
        """Gives the row at each of the positions."""
        end = self._first.start + self._first.rows
        is_first = positions < end
        found = np.empty_like(positions)
        for epoch, own in ((self._first, is_first), (self.epoch_at(end), ~is_first)):
            # These are the positions that the rows would have if all epochs were of this size.
            places = positions[own] - epoch.start + epoch.number * epoch.rows
            if self._is_shuffled and epoch.number == 0:
                found[own] = places
            elif self._blocks:
                found[own] = self._blocks[epoch.rows].rows_at(places)
            else:
                found[own] = rows_at(places, epoch.rows, self._seed)
        return found

    def window_of(self, position: int) -> int:
        """Gives the number of a position's window of blocks. Windows count through all epochs."""
        epoch = self.epoch_at(position)
        within = self._blocks[epoch.rows].window_of(position - epoch.start)
        later = epoch.number - self._first.number
        if not later:
            return within
        first_windows = self._blocks[self._first.rows].windows
        return first_windows + (later - 1) * self._blocks[self._rows].windows + within

    def runs_in(self, window: int) -> list[RowRun]:
        """Gives the runs of rows in a window that `window_of` has numbered."""
        first, later = self._blocks[self._first.rows], self._blocks[self._rows]
        if window < first.windows:
            return first.runs_in(self._first.number * first.windows + window)
        return later.runs_in((self._first.number + 1) * later.windows + window - first.windows)


class BlockOrder:
    """A shuffled order that reads from only a few places at a time, so that a small cache serves.

    In each epoch the rows form a ring, which is cut into blocks, starting at a seeded row. The full
    blocks are permuted, and a short one comes last. A block's turn is its place in that order.
    Each eight turns are a window, whose rows are permuted among themselves. Positions and windows
    count on through all epochs.
    """

    def __init__(self, rows: int, block_size: int, seed: int) -> None:
        self._rows, self._size = rows, min(block_size, rows)
        self._full_blocks, self._blocks = rows // self._size, -(-rows // self._size)
        self._window_rows = _BLOCKS_PER_WINDOW * self._size
        self.windows = -(-rows // self._window_rows)
        self._ring_seed, self._block_seed, self._row_seed = derived_seeds(seed, 3)

    def window_of(self, position: int) -> int:
        """Gives the number of the window that a position lies in."""
        epoch, place = divmod(position, self._rows)
        return epoch * self.windows + place // self._window_rows

    def rows_at(self, positions: Array) -> Array:
        """Gives the row at each of the positions. Each epoch has every row once."""
        epochs, places = np.divmod(positions.astype(np.int64), self._rows)
        windows, within = np.divmod(places, self._window_rows)
        sizes = np.minimum(self._window_rows, self._rows - windows * self._window_rows)
        for size in np.unique(sizes).tolist():  # an epoch's last window may be short
            own = sizes == size
            numbers = epochs[own] * self.windows + windows[own]
            within[own] = rows_at(numbers * size + within[own], size, self._row_seed)
        turns, offsets = np.divmod(windows * self._window_rows + within, self._size)
        blocks = self._moved(rows_at, turns, epochs)
        return (self._first_rows(epochs) + blocks * self._size + offsets) % self._rows

    def runs_in(self, window: int) -> list[RowRun]:
        """Gives a window's blocks as runs of rows. One that wraps round the ring makes two."""
        epoch, number = divmod(window, self.windows)
        stop = min(self._blocks, (number + 1) * _BLOCKS_PER_WINDOW)
        turns = np.arange(number * _BLOCKS_PER_WINDOW, stop)
        epochs = np.full(len(turns), epoch)
        blocks, runs = self._moved(rows_at, turns, epochs), []
        # A block may share cached bytes with its neighbours in the ring. Those are worth keeping
        # if the neighbour's turn is still to come.
        before, after = (
            (self._moved(positions_of, (blocks + step) % self._blocks, epochs) >= stop).tolist()
            for step in (-1, 1)
        )
        starts = (self._first_rows(epochs) + blocks * self._size) % self._rows
        stops = starts + np.minimum(self._size, self._rows - blocks * self._size)
        for start, end, *keeps in zip(starts.tolist(), stops.tolist(), before, after, strict=True):
            if end <= self._rows:
                runs.append(RowRun(range(start, end), *keeps))
            else:
                runs.append(RowRun(range(start, self._rows), keeps_start=keeps[0]))
                runs.append(RowRun(range(end - self._rows), keeps_end=keeps[1]))
        return runs

    def _first_rows(self, epochs: Array) -> Array:
        """Gives the row at which each epoch's first block starts."""
        hashes = mixed(np.uint64(self._ring_seed) ^ epochs.astype(np.uint64))
        return (hashes % np.uint64(self._rows)).astype(np.int64)

    def _moved(
        self, permute: Callable[[Array, int, int], Array], numbers: Array, epochs: Array
    ) -> Array:
        """Maps turns to blocks with `rows_at`, or back with `positions_of`."""
        full, moved = self._full_blocks, numbers.copy()
        own = numbers < full  # the short block keeps its place
        moved[own] = permute(epochs[own] * full + numbers[own], full, self._block_seed)
        return moved
