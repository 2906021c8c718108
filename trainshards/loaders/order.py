"""The one endless order of rows that all ranks of a training share."""

from typing import NamedTuple

import numpy as np

from trainshards.catalog.streaming import RowRun
from trainshards.core.arrays import Array
from trainshards.core.permutation import rows_at
from trainshards.loaders.block_order import BlockOrder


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
            places = _as_if_never_grown(positions[own], epoch)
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


def _as_if_never_grown(positions: Array, epoch: Epoch) -> Array:
    """Moves positions to where they would lie if every epoch had had as many rows as this one."""
    return positions - epoch.start + epoch.number * epoch.rows
