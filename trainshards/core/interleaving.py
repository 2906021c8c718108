"""Deals positions to sources by their weights, evenly, as a pure function of the position.

The sources are the leaves of a Huffman tree. Each fork deals the positions that reach it to its two
sides as a line is drawn on a grid, so it is never more than half a row from its true share. The
errors of the forks above a source shrink with their weights, and add up to about one row.
"""

import heapq
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from trainshards.core.arrays import Array

_MOST_PARTS = 2**31  # so that a product of two such numbers fits int64


@dataclass(frozen=True)
class _Fork:
    """A node of the tree. Of its first n positions, `(n * share + start) // parts` go left."""

    left: "_Fork | int"
    right: "_Fork | int"
    share: int
    parts: int
    start: int

    def to_left(self, counts: Array) -> Array:
        rounds, rest = np.divmod(counts, self.parts)
        return rounds * self.share + (rest * self.share + self.start) // self.parts


class Interleaving:
    """Says which source each position of a mixture belongs to.

    `phases` maps a position to the sources' weights from there on, and must have position 0. A
    phase makes up for the rounding in those before it, and does not depend on later ones.
    """

    def __init__(self, phases: Mapping[int, Sequence[float]]) -> None:
        self._firsts = sorted(phases)
        self._roots: list[_Fork | int] = []
        self._taken_before = [np.zeros(len(phases[0]), np.int64)]
        owed = [Fraction(0)] * len(phases[0])
        for first, stop in itertools.pairwise([*self._firsts, None]):
            assert first is not None
            # By their decimal digits, so that 0.3 is three tenths.
            weights = [Fraction(str(weight)) for weight in phases[first]]
            shares = [weight / sum(weights) for weight in weights]
            self._roots.append(_tree(shares, owed))
            if stop is not None:
                self._taken_before.append(self.counts(stop))
                taken = (self._taken_before[-1] - self._taken_before[-2]).tolist()
                owed = [
                    o + s * (stop - first) - t for o, s, t in zip(owed, shares, taken, strict=True)
                ]

    def counts(self, stop: int) -> Array:
        """How many of the positions before `stop` each source gets."""
        phase = max(0, int(np.searchsorted(self._firsts, stop)) - 1)
        counts = self._taken_before[phase].copy()
        pending = [(self._roots[phase], np.array([stop - self._firsts[phase]]))]
        for node, count in pending:
            if isinstance(node, int):
                counts[node] += count[0]
            else:
                pending += [(node.left, left := node.to_left(count)), (node.right, count - left)]
        return counts

    def places(self, positions: Array) -> tuple[Array, Array]:
        """For each position, its source, and how many earlier positions went to that source."""
        sources, ranks = np.empty_like(positions), np.empty_like(positions)
        phases = np.searchsorted(self._firsts, positions, side="right") - 1
        for phase in np.unique(phases).tolist():
            slots = np.flatnonzero(phases == phase)
            pending = [(self._roots[phase], slots, positions[slots] - self._firsts[phase])]
            for node, slots, before in pending:
                if isinstance(node, int):
                    sources[slots], ranks[slots] = node, self._taken_before[phase][node] + before
                elif len(slots):
                    left = node.to_left(before)
                    goes_left = node.to_left(before + 1) > left
                    pending.append((node.left, slots[goes_left], left[goes_left]))
                    pending.append((node.right, slots[~goes_left], (before - left)[~goes_left]))
        return sources, ranks


def _tree(shares: list[Fraction], owed: list[Fraction]) -> _Fork | int:
    """Builds the Huffman tree. `owed` is how many rows each source is behind its true share."""
    heap: list[tuple[Fraction, int, Fraction, _Fork | int]] = [
        (share, source, owed[source], source) for source, share in enumerate(shares) if share
    ]
    heapq.heapify(heap)
    while len(heap) > 1:
        (a, first, owed_a, left), (b, _, owed_b, right) = heapq.heappop(heap), heapq.heappop(heap)
        share = (a / (a + b)).limit_denominator(_MOST_PARTS)
        parts = _MOST_PARTS // share.denominator * share.denominator
        start = int(parts * (Fraction(1, 2) + owed_a - share * (owed_a + owed_b)))
        fork = _Fork(left, right, int(share * parts), parts, min(max(start, 0), parts - 1))
        heapq.heappush(heap, (a + b, first, owed_a + owed_b, fork))
    return heap[0][3]
