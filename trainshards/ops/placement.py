"""Decides which tokens of which documents go to which row. It looks at their lengths alone."""

import bisect
from dataclasses import dataclass

import numpy as np

from trainshards.core.arrays import Array, Ragged, offsets_of, ranks_within


@dataclass(frozen=True)
class Placement:
    """Row i is `lengths[i]` tokens from `starts[i]` on, and begins in document `documents[i]`.

    Attributes:
        boundaries: Where each sequence starts and the last ends, if a row may hold several.
        moves: The ranges in which the tokens are rearranged first, if they are.
        owners: The document of each range of `moves`.
    """

    starts: Array
    lengths: Array
    documents: Array
    boundaries: Array | None = None
    moves: tuple[Array, Array] | None = None
    owners: Array | None = None

    def sequence_lengths(self) -> Ragged:
        """Gives, for each row, the length of each sequence in it."""
        if self.boundaries is None:
            return Ragged.from_matrix(self.lengths[:, np.newaxis])
        cuts = np.union1d(self.boundaries, self.starts)
        return Ragged(np.diff(cuts), np.searchsorted(cuts, np.append(self.starts, cuts[-1])))

    def sequence_documents(self) -> Ragged:
        """For each row, the document of each sequence in it. The rows must have `boundaries`."""
        assert self.boundaries is not None
        lengths = self.sequence_lengths()
        starts = offsets_of(lengths.values)[:-1]
        ranges = np.searchsorted(self.boundaries, starts, side="right") - 1
        return Ragged(ranges if self.owners is None else self.owners[ranges], lengths.offsets)


def cut(ids: Ragged, width: int) -> Placement:
    """Gives each document one row, and cuts off what does not fit."""
    lengths = np.minimum(ids.lengths, width)
    return Placement(ids.offsets[:-1], lengths, np.arange(len(lengths)))


def keep(ids: Ragged, _: int) -> Placement:
    """Gives each document one row of its own length."""
    return Placement(ids.offsets[:-1], ids.lengths, np.arange(len(ids.lengths)))


def slide(ids: Ragged, width: int, stride: int) -> Placement:
    """Covers each document with windows that start `stride` ids apart.

    The last window is moved back to end with the document, so that it needs no padding.
    """
    stride = min(stride, width)
    last_starts = np.maximum(ids.lengths - width, 0)
    documents, numbers = ranks_within(1 + -(-last_starts // stride))
    starts = ids.offsets[documents] + np.minimum(numbers * stride, last_starts[documents])
    return Placement(starts, np.minimum(ids.lengths, width)[documents], documents)


def concatenate(ids: Ragged, width: int) -> Placement:
    """Joins all documents end to end, and cuts them into full rows."""
    starts = np.arange(0, len(ids.values), width)
    documents = np.searchsorted(ids.offsets, starts, side="right") - 1
    return Placement(starts, np.minimum(len(ids.values) - starts, width), documents, ids.offsets)


def pack(ids: Ragged, width: int, most: int | None = None) -> Placement:
    """Packs whole documents into rows, with at most `most` sequences in each.

    A document that is longer than a row is first cut into full rows and a remainder. The rows are
    in the order of their first pieces, which keeps as much of the input's order as packing allows.
    """
    documents, numbers = ranks_within(-(-ids.lengths // width))
    starts = ids.offsets[documents] + numbers * width
    lengths = np.minimum(ids.offsets[documents + 1] - starts, width)
    bins = _best_fit(lengths, width, most or width)
    # Sort the pieces by the first piece of their bin, which puts each row's pieces together.
    first_pieces = np.unique(bins, return_index=True)[1]
    order = np.argsort(first_pieces[bins], kind="stable")
    first_pieces.sort()
    row_starts = np.flatnonzero(np.isin(order, first_pieces))
    packed = Ragged.from_lengths(ids.values, np.add.reduceat(lengths[order], row_starts))
    moves = (starts[order], lengths[order])
    return Placement(
        packed.offsets[:-1],
        packed.lengths,
        documents[first_pieces],
        offsets_of(lengths[order]),
        moves,
        documents[order],
    )


def _best_fit(lengths: Array, capacity: int, most: int) -> Array:
    """Gives each piece's bin, by best fit decreasing.

    From the longest down, each piece goes to the fullest bin that has room for it.
    """
    bins = np.empty(len(lengths), np.int64)
    with_room: list[tuple[int, int]] = []  # (room left, bin), sorted
    members: list[int] = []  # the number of pieces in each bin
    order = np.argsort(-lengths, kind="stable")
    for piece, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        place = bisect.bisect_left(with_room, (length, 0))
        if place == len(with_room):
            with_room.append((capacity, len(members)))
            members.append(0)
        room, chosen = with_room.pop(place)
        bins[piece] = chosen
        members[chosen] += 1
        if room > length and members[chosen] < most:
            bisect.insort(with_room, (room - length, chosen))
    return bins
