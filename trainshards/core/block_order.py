"""Orders that read from only a few places at a time, so that a small cache can serve them.

A position is a place in an order, which goes on through one epoch after another. Each epoch is cut
into **windows** of positions, whose rows are fetched together. The positions take turns among
**lanes**: with n lanes, position p lies in lane p % n. Each lane has rows of its own in a window,
so a host that reads only one lane fetches only that lane's rows.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from trainshards.core.arrays import Array
from trainshards.core.errors import UsageError, require_at_least
from trainshards.core.hashing import derived_seeds, mixed
from trainshards.core.permutation import positions_of, rows_at

BLOCKS_PER_LANE = 8  # in a window


def check_blocks(block_size: int | None, hosts: int) -> None:
    """Raises UsageError unless these arguments of a sampler or a mixture go together."""
    require_at_least(1, block_size=block_size, hosts=hosts)
    if hosts > 1 and not block_size:
        raise UsageError("hosts shares out blocks of rows, so it needs block_size")


class RowRun(NamedTuple):
    """Rows to fetch. The flags tell whether the rows before and after them are to be read later."""

    rows: range
    keeps_start: bool = False
    keeps_end: bool = False


class WindowOrder(ABC):
    """An order of so many rows, in which each lane reads `lane_rows` of them in a full window.

    Attributes:
        windows: The number of windows in an epoch. The last may be short.
    """

    def __init__(self, rows: int, lane_rows: int, lanes: int) -> None:
        self._rows, self._lanes, self._window_rows = rows, lanes, lanes * lane_rows
        self.windows = -(-rows // self._window_rows)

    @abstractmethod
    def rows_at(self, positions: Array) -> Array:
        """Gives the row at each of the positions. Each epoch has every row once."""

    @abstractmethod
    def runs_in(self, window: int, lanes: Collection[int] = (0,)) -> list[RowRun]:
        """Gives the rows that these lanes read in a window."""

    def window_of(self, position: int) -> int:
        """Gives the number of a position's window. Windows count on through all epochs."""
        epoch, place = divmod(position, self._rows)
        return epoch * self.windows + place // self._window_rows

    def _places_of(self, window: int) -> range:
        """Gives a window's places in its epoch."""
        start = window % self.windows * self._window_rows
        return range(start, min(self._rows, start + self._window_rows))

    def _lanes_of_places(self, window: int, lanes: Collection[int]) -> list[int]:
        """Renumbers lanes from the start of a window's epoch, which may lie in any of them."""
        start = window // self.windows * self._rows
        return [(lane - start) % self._lanes for lane in lanes]

    def _share_at(self, places: Any) -> tuple[Any, Any]:
        """Gives the start and the size of the stretch of a window that each place's lane owns."""
        starts, lanes = places - places % self._window_rows, places % self._lanes
        least, rest = np.divmod(np.minimum(self._window_rows, self._rows - starts), self._lanes)
        return starts + lanes * least + np.minimum(lanes, rest), least + (lanes < rest)

    def _shares_in(self, window: int, lanes: Collection[int]) -> Iterator[range]:
        """Yields the stretches of a window that these lanes own."""
        places = self._places_of(window)
        for lane in self._lanes_of_places(window, lanes):
            if lane < len(places):
                start, size = self._share_at(places[lane])
                yield range(start, start + size)

    def _shuffled_in_lanes(self, positions: Array, seed: int) -> Array:
        """Gives each position another rank among those of its lane and its window."""
        epochs, places = np.divmod(positions, self._rows)
        windows, within = np.divmod(places, self._window_rows)
        ranks, lanes = np.divmod(within, self._lanes)
        numbers = (epochs * self.windows + windows) * self._lanes + lanes
        _, sizes = self._share_at(places)
        for size in np.unique(sizes).tolist():
            own = sizes == size
            ranks[own] = rows_at(numbers[own] * size + ranks[own], size, seed)
        return ranks


class BlockOrder(WindowOrder):
    """Shuffles blocks of neighbouring rows, and then the rows within each eight blocks.

    In each epoch the rows form a ring, which is cut into blocks, starting at a seeded row. The full
    blocks are permuted, and a short one comes last. A block's turn is its place in that order.
    Each lane has eight turns of a window, and permutes their rows among themselves.
    """

    def __init__(self, rows: int, block_size: int, seed: int, lanes: int = 1) -> None:
        self._size = min(block_size, rows)
        super().__init__(rows, BLOCKS_PER_LANE * self._size, lanes)
        self._full_blocks, self._blocks = rows // self._size, -(-rows // self._size)
        self._ring_seed, self._block_seed, self._row_seed = derived_seeds(seed, 3)

    def rows_at(self, positions: Array) -> Array:
        """Gives the row at each of the positions. Each epoch has every row once."""
        positions = positions.astype(np.int64)
        epochs, places = np.divmod(positions, self._rows)
        places = self._share_at(places)[0] + self._shuffled_in_lanes(positions, self._row_seed)
        turns, offsets = np.divmod(places, self._size)
        blocks = self._moved(rows_at, turns, epochs)
        return (self._first_rows(epochs) + blocks * self._size + offsets) % self._rows

    def runs_in(self, window: int, lanes: Collection[int] = (0,)) -> list[RowRun]:
        """Gives the lanes' blocks as runs of rows. One that wraps round the ring makes two."""
        size, runs = self._size, []
        # Only in an epoch's last window can a lane own a part of a block.
        pieces = [
            (turn, range(max(share.start, turn * size), min(share.stop, (turn + 1) * size)))
            for share in self._shares_in(window, lanes)
            for turn in range(share.start // size, -(-share.stop // size))
        ]
        turns = np.array([turn for turn, _ in pieces], np.int64)
        epochs = np.full(len(turns), window // self.windows)
        blocks = self._moved(rows_at, turns, epochs)
        # A block may share cached bytes with its neighbours in the ring. Those are worth keeping
        # if one of these lanes is still to read the neighbour.
        others = np.append(blocks - 1, blocks + 1) % self._blocks
        their_turns = self._moved(positions_of, others, np.tile(epochs, 2))
        before, after = self._are_later(their_turns, window, lanes).reshape(2, -1).tolist()
        shifts = (self._first_rows(epochs) + (blocks - turns) * size).tolist()
        for (_, places), shift, *keeps in zip(pieces, shifts, before, after, strict=True):
            start = (places.start + shift) % self._rows
            end = start + len(places)
            if end <= self._rows:
                runs.append(RowRun(range(start, end), *keeps))
            else:
                runs.append(RowRun(range(start, self._rows), keeps_start=keeps[0]))
                runs.append(RowRun(range(end - self._rows), keeps_end=keeps[1]))
        return runs

    def _are_later(self, turns: Array, window: int, lanes: Collection[int]) -> Array:
        """Tells which turns these lanes have after a window, taking all windows to be full."""
        windows, own = np.divmod(turns // BLOCKS_PER_LANE, self._lanes)
        is_own = np.isin(own, self._lanes_of_places(window, lanes))
        return is_own & (windows > window % self.windows)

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


class StoredOrder(WindowOrder):
    """Keeps the rows in their order. Several lanes read neighbouring blocks side by side."""

    def rows_at(self, positions: Array) -> Array:
        """Gives the row at each of the positions."""
        places = positions % self._rows
        return self._share_at(places)[0] + places % self._window_rows // self._lanes

    def runs_in(self, window: int, lanes: Collection[int] = (0,)) -> list[RowRun]:
        """Gives a block for each of the lanes."""
        return list(map(RowRun, self._shares_in(window, lanes)))


class MixtureOrder(WindowOrder):
    """Reads a mixture whose own order has windows and lanes, without leaving either.

    The first epoch keeps the mixture's order. The later ones shuffle each lane within each window.

    Args:
        runs_among: Gives the stored rows that a range of the mixture's rows has in some lanes.
    """

    def __init__(
        self,
        rows: int,
        block_size: int,
        seed: int,
        lanes: int,
        runs_among: Callable[[range, Collection[int]], list[RowRun]],
    ) -> None:
        super().__init__(rows, BLOCKS_PER_LANE * block_size, lanes)
        self._seed, self._runs_among = seed, runs_among

    def rows_at(self, positions: Array) -> Array:
        """Gives the index in the mixture for each of the positions."""
        places, is_later = positions % self._rows, positions >= self._rows
        later = places[is_later]
        firsts = later - later % self._window_rows + later % self._lanes
        ranks = self._shuffled_in_lanes(positions[is_later], self._seed)
        places[is_later] = firsts + ranks * self._lanes
        return places

    def runs_in(self, window: int, lanes: Collection[int] = (0,)) -> list[RowRun]:
        """Gives the sources' stored rows, and not indices in the mixture."""
        return self._runs_among(self._places_of(window), self._lanes_of_places(window, lanes))
