"""Deals positions to sources so that each gets its share of the tokens, whatever its rows' lengths.

Each source is a tape that runs at the speed of its weight, and a row's turn comes when the middle
of the row passes. The rows of all sources, in the order of their turns, are the mixture. So at any
point each source is within half a row of its share.

That needs the length of every earlier row. The first rows of each source are measured, because one
long document among few would upset the shares. The later ones count with the source's mean length,
around which their deviations cancel out. Any position can therefore be computed by itself.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from trainshards.core.arrays import Array, offsets_of, ranks_within

_BLOCK = 256  # positions that are put in order together
_MOST_ROWS = 2.0**57  # of one source, so that the sum over a few dozen still fits int64


class RowLengths:
    """The tokens in a source's rows, in the order in which it gives them.

    `measured` has those of its first rows, and each later row counts as `mean`.
    """

    def __init__(self, measured: Array, mean: float) -> None:
        self._before, self.mean = offsets_of(measured), mean
        self._middles = self._before[:-1] + measured / 2

    @property
    def measured(self) -> Array:
        """The lengths of the first rows."""
        return np.diff(self._before)

    def in_groups(self, size: int) -> "RowLengths":
        """The lengths with each `size` rows taken as one."""
        return RowLengths(np.diff(self._before[::size]), size * self.mean)

    def tokens_in(self, rows: Array) -> Array:
        """The number of tokens in the first so many rows."""
        measured = np.minimum(rows, len(self._middles))
        return self._before[measured] + (rows - measured) * self.mean

    def rows_passed(self, tokens: Array) -> Array:
        """The number of rows whose middle lies before so many tokens."""
        later = np.clip(np.ceil((tokens - self._before[-1]) / self.mean - 0.5), 0, _MOST_ROWS)
        return np.searchsorted(self._middles, tokens) + later.astype(np.int64)


class TokenInterleaving:
    """Says which source each position of a mixture belongs to, as `Interleaving` does for rows.

    `phases` maps a position to the sources' weights from there on, and must have position 0.
    """

    def __init__(
        self, phases: Mapping[int, Sequence[float]], lengths: Sequence[RowLengths]
    ) -> None:
        self._firsts = sorted(phases)
        self._phases: list[_Phase] = []
        for first in self._firsts:
            taken = self.counts(first) if first else np.zeros(len(lengths), np.int64)
            self._phases.append(_Phase(phases[first], lengths, taken))

    def counts(self, stop: int) -> Array:
        """How many of the positions before `stop` each source gets."""
        number = max(0, int(np.searchsorted(self._firsts, stop)) - 1)
        block, rest = divmod(stop - self._firsts[number], _BLOCK)
        before, sources, _ = self._phases[number].blocks(np.array([block]))
        return before[0] + np.bincount(sources[0, :rest], minlength=before.shape[1])

    def places(self, positions: Array) -> tuple[Array, Array]:
        """For each position, its source, and how many earlier positions went to that source."""
        sources, ranks = np.empty_like(positions), np.empty_like(positions)
        numbers = np.searchsorted(self._firsts, positions, side="right") - 1
        for number in np.unique(numbers).tolist():
            slots = np.flatnonzero(numbers == number)
            blocks, offsets = np.divmod(positions[slots] - self._firsts[number], _BLOCK)
            blocks, rows = np.unique(blocks, return_inverse=True)
            _, own_sources, own_ranks = self._phases[number].blocks(blocks)
            sources[slots], ranks[slots] = own_sources[rows, offsets], own_ranks[rows, offsets]
        return sources, ranks


class _Phase:
    """A stretch with one set of weights. Its sources have given `taken` rows before it."""

    def __init__(
        self, weights: Sequence[float], lengths: Sequence[RowLengths], taken: Array
    ) -> None:
        # Rounded, so that 3 and 7 give the very same order as 0.3 and 0.7.
        self._speeds = [float(f"{weight / sum(weights):.12g}") for weight in weights]
        self._lengths, self._taken = lengths, taken
        self._starts = [own.tokens_in(rows) for own, rows in zip(lengths, taken, strict=True)]

    def blocks(self, numbers: Array) -> tuple[Array, Array, Array]:
        """For each block, the sources' counts before it, and its positions' sources and ranks."""
        before, after = np.split(self._counts(np.append(numbers, numbers + 1) * _BLOCK), 2)
        groups, ranks = ranks_within((after - before).ravel())
        blocks, sources = np.divmod(groups, len(self._speeds))
        ranks += before.ravel()[groups]
        turns = np.empty(len(ranks))
        for source in np.unique(sources).tolist():
            lengths, own = self._lengths[source], ranks[sources == source]
            middles = (lengths.tokens_in(own) + lengths.tokens_in(own + 1)) / 2
            turns[sources == source] = (middles - self._starts[source]) / self._speeds[source]
        order = np.lexsort((turns, blocks)).reshape(-1, _BLOCK)
        return before, sources[order], ranks[order]

    def _counts(self, stops: Array) -> Array:
        """For each stop, how many rows each source has given when the phase has that many."""
        stops = stops + self._taken.sum()
        # Positive floats are ordered as their bits are, so this ends at two neighbouring times.
        early = np.zeros(len(stops), np.int64)
        late = np.full(len(stops), 2.0**100).view(np.int64)
        while (late - early > 1).any():
            middle = early + (late - early) // 2
            counts = self._counts_at(middle.view(np.float64))
            is_late = np.minimum(counts, stops + 1).sum(axis=0) > stops
            early, late = np.where(is_late, early, middle), np.where(is_late, middle, late)
        counts, next_counts = (self._counts_at(time.view(np.float64)) for time in (early, late))
        # Rows whose turns come at the same time go in the order of their sources.
        tied = np.minimum(np.cumsum(next_counts - counts, axis=0), stops - counts.sum(axis=0))
        return (counts + np.diff(tied, axis=0, prepend=0)).T

    def _counts_at(self, times: Array) -> Array:
        """A row for each source, with the number of its rows whose turn has come."""
        tapes = zip(self._lengths, self._starts, self._speeds, strict=True)
        counts = [lengths.rows_passed(start + times * speed) for lengths, start, speed in tapes]
        return np.maximum(counts, self._taken[:, np.newaxis])
