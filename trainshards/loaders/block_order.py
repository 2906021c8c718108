"""A shuffled order that stays in a few places at a time, so that a small cache serves it.

In each epoch the rows form a ring, which is cut into blocks from a seeded row on. The full blocks
are permuted, and a short one comes last. Each eight blocks are a window, whose rows are permuted.
Like the plain order, it is arithmetic on the position, and knows nothing of ranks or of shards.
"""

from collections.abc import Callable

import numpy as np

from trainshards.catalog.streaming import RowRun
from trainshards.core.arrays import Array
from trainshards.core.hashing import derived_seeds, mixed
from trainshards.core.permutation import positions_of, rows_at

_BLOCKS_PER_WINDOW = 8


class BlockOrder:
    """Positions and windows count through all epochs."""

    def __init__(self, rows: int, block_size: int, seed: int) -> None:
        self._rows, self._size = rows, min(block_size, rows)
        self._full_blocks, self._blocks = rows // self._size, -(-rows // self._size)
        self._window_rows = _BLOCKS_PER_WINDOW * self._size
        self.windows = -(-rows // self._window_rows)
        self._ring_seed, self._block_seed, self._row_seed = derived_seeds(seed, 3)

    def window_of(self, position: int) -> int:
        """The one that a position lies in."""
        epoch, place = divmod(position, self._rows)
        return epoch * self.windows + place // self._window_rows

    def rows_at(self, positions: Array) -> Array:
        """Each epoch has every row once."""
        epochs, places = np.divmod(positions.astype(np.int64), self._rows)
        windows, within = np.divmod(places, self._window_rows)
        sizes = np.minimum(self._window_rows, self._rows - windows * self._window_rows)
        for size in np.unique(sizes).tolist():
            own = sizes == size
            numbers = epochs[own] * self.windows + windows[own]
            within[own] = rows_at(numbers * size + within[own], size, self._row_seed)
        turns, offsets = np.divmod(windows * self._window_rows + within, self._size)
        blocks = self._moved(rows_at, turns, epochs)
        return (self._first_rows(epochs) + blocks * self._size + offsets) % self._rows

    def runs_in(self, window: int) -> list[RowRun]:
        """Its blocks. One that goes round the end of the ring is two runs."""
        epoch, number = divmod(window, self.windows)
        stop = min(self._blocks, (number + 1) * _BLOCKS_PER_WINDOW)
        turns = np.arange(number * _BLOCKS_PER_WINDOW, stop)
        epochs = np.full(len(turns), epoch)
        blocks, runs = self._moved(rows_at, turns, epochs), []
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
        hashes = mixed(np.uint64(self._ring_seed) ^ epochs.astype(np.uint64))
        return (hashes % np.uint64(self._rows)).astype(np.int64)

    def _moved(
        self, permute: Callable[[Array, int, int], Array], numbers: Array, epochs: Array
    ) -> Array:
        """From turns to blocks, or back. The short block keeps its place."""
        full, moved = self._full_blocks, numbers.copy()
        own = numbers < full
        moved[own] = permute(epochs[own] * full + numbers[own], full, self._block_seed)
        return moved
