"""The one endless order of rows that all ranks of a training share.

A position counts the rows that all ranks together have read. The row at a position is computed from
the seed, so nothing is stored, and the order knows nothing of ranks, batches or shards.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from trainshards.catalog.mixture import Mixture
from trainshards.core.arrays import Array
from trainshards.core.block_order import BlockOrder, MixtureOrder, RowRun, StoredOrder, WindowOrder
from trainshards.core.permutation import rows_at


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
        block_size: If given, the permutations are those of `core/block_order.py`.
        is_shuffled: Whether epoch 0 keeps the data's own order.
        first: The epoch in which the training resumes. It has fewer rows than the later ones if
            rows were appended after it began. The order knows no position before it.
        lanes: The number of lanes among which the blocks are shared out.
        mixture: The data, if it is a mixture. Its own blocks and lanes then hold.
    """

    def __init__(
        self,
        rows: int,
        seed: int,
        block_size: int | None,
        is_shuffled: bool,
        first: Epoch,
        lanes: int = 1,
        mixture: Mixture | None = None,
    ) -> None:
        self._rows, self._seed, self._is_shuffled, self._first = rows, seed, is_shuffled, first
        if mixture is not None:
            block_size, lanes = mixture._block_size, mixture._lanes
        self.lanes = lanes

        def in_windows(epoch: Epoch, size: int) -> WindowOrder:
            if mixture is not None:
                return MixtureOrder(epoch.rows, size, seed, lanes, mixture._runs_among)
            if is_shuffled and epoch.number == 0:
                return StoredOrder(epoch.rows, size, lanes)
            return BlockOrder(epoch.rows, size, seed, lanes)

        # The order of the first epoch, and that of all the later ones.
        epochs = first, self.epoch_at(first.start + first.rows)
        self._windowed = [in_windows(epoch, block_size) for epoch in epochs] if block_size else []

    @property
    def has_windows(self) -> bool:
        """Whether the rows come in windows of blocks, which can be fetched ahead."""
        return bool(self._windowed)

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
        for is_later, epoch in enumerate((self._first, self.epoch_at(end))):
            own = is_first != is_later
            places = positions[own] + _shift_of(epoch)
            if self._windowed:
                found[own] = self._windowed[is_later].rows_at(places)
            elif self._is_shuffled and epoch.number == 0:
                found[own] = places
            else:
                found[own] = rows_at(places, epoch.rows, self._seed)
        return found

    def dealt(self, starts: Array, stride: int, slots: range) -> Array:
        """Gives the positions that some of the slots of a step get, as a row for each step.

        A step has `stride` positions from its start on, and as many slots, which the ranks take one
        batch after another. The positions are dealt out lane by lane. So the neighbouring ranks of
        a host read the same lanes in every step, and a step has the same rows on any ranks.
        """
        phases, numbers = np.unique(starts % self.lanes, return_inverse=True)
        lanes = ((phase + np.arange(stride)) % self.lanes for phase in phases)
        offsets = [np.argsort(own, kind="stable")[slots.start : slots.stop] for own in lanes]
        return starts[:, np.newaxis] + np.array(offsets)[numbers]

    def lanes_of(self, start: int, stride: int, slots: range) -> list[int]:
        """Gives the lanes that these slots read in any of the steps from `start` on."""
        starts = np.unique((start + stride * np.arange(self.lanes)) % self.lanes)
        lanes: list[int] = np.unique(self.dealt(starts, stride, slots) % self.lanes).tolist()
        return lanes

    def window_of(self, position: int) -> int:
        """Gives the number of a position's window of blocks. Windows count through all epochs."""
        first, later = self._windowed
        epoch = self.epoch_at(position)
        if epoch == self._first:
            return first.window_of(position - epoch.start)
        before = first.windows + (epoch.number - self._first.number - 1) * later.windows
        return before + later.window_of(position - epoch.start)

    def runs_in(self, window: int, lanes: Collection[int] = (0,)) -> list[RowRun]:
        """Gives the runs of rows that some lanes have in a window that `window_of` has numbered."""
        order, epoch = self._windowed[0], self._first
        if window >= order.windows:
            window -= order.windows
            order, epoch = self._windowed[1], self.epoch_at(epoch.start + epoch.rows)
        shifted = [(lane + _shift_of(epoch)) % self.lanes for lane in lanes]
        return order.runs_in(epoch.number * order.windows + window, shifted)


def _shift_of(epoch: Epoch) -> int:
    """Gives how much later an epoch would begin if all the earlier ones had been of its size."""
    return epoch.number * epoch.rows - epoch.start
