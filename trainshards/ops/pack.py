"""Joins sequences into rows without padding, and records where each ends.

The columns that are aligned with the ids are joined with them, and a kept field becomes a list with
a value for each sequence. Other columns are left out. No sequence may be empty.
"""

import bisect
from dataclasses import replace

import numpy as np

from trainshards.core.arrays import Array, Ragged, offsets_of, ranks_within
from trainshards.core.chunk import Chunk
from trainshards.core.columns import SEQ_LENGTHS_COLUMN, find_column, make_table
from trainshards.core.kept_columns import kept_in, per_sequence, with_kept
from trainshards.ops.alignment import aligned_columns


def concatenated(chunk: Chunk, column: str, width: int) -> Chunk:
    """Joins all the sequences in `column` end to end, and cuts them into rows of `width` ids."""
    bounds = Ragged.from_arrow(chunk.table[column]).offsets
    row_bounds = np.append(np.arange(0, bounds[-1], width), bounds[-1])
    cuts = np.union1d(bounds, row_bounds)
    owners = np.searchsorted(bounds, cuts[:-1], side="right") - 1
    lengths = Ragged(np.diff(cuts), np.searchsorted(cuts, row_bounds))
    return _joined(chunk, column, lengths, owners, cuts[:-1] - bounds[owners], keeps_order=True)


def packed(chunk: Chunk, column: str, width: int, most: int | None = None) -> Chunk:
    """Packs the sequences in `column` whole, into rows of up to `width` ids and `most` sequences.

    One that is longer than a row is first cut into full rows and a remainder. The rows are in the
    order of their first pieces, which keeps as much of the input's order as packing allows.
    """
    totals = Ragged.from_arrow(chunk.table[column]).lengths
    owners, numbers = ranks_within(-(-totals // width))
    starts = numbers * width
    lengths = np.minimum(totals[owners] - starts, width)
    bins = _best_fit(lengths, width, most or width)
    # Sort the pieces by the first piece of their bin, which puts each row's pieces together.
    first_pieces = np.unique(bins, return_index=True)[1][bins]
    order = np.argsort(first_pieces, kind="stable")
    by_row = Ragged.from_lengths(lengths[order], np.unique(first_pieces, return_counts=True)[1])
    return _joined(chunk, column, by_row, owners[order], starts[order])


def _joined(
    chunk: Chunk,
    column: str,
    lengths: Ragged,
    owners: Array,
    starts: Array,
    keeps_order: bool = False,
) -> Chunk:
    """Makes new rows of pieces of the old ones.

    Args:
        lengths: For each new row, the length of each piece in it.
        owners: The old row of each piece.
        starts: Where each piece starts in that row.
        keeps_order: Whether all tokens stay in their order, which spares a copy.
    """
    table, offsets = chunk.table, offsets_of(lengths.values)[lengths.offsets]
    arrays = {}
    for one in (find_column(table, column), *aligned_columns(table, column)):
        rows = Ragged.from_arrow(table[one.name])
        if not keeps_order:
            rows = rows.ranges(owners, starts, lengths.values)
        arrays[one] = Ragged(rows.values, offsets).to_arrow()
    arrays[SEQ_LENGTHS_COLUMN] = lengths.to_arrow()
    kept = per_sequence(kept_in(table, [column]), Ragged(owners, lengths.offsets))
    places = chunk.places.cut(owners, starts, lengths.values).joined(lengths)
    return replace(chunk, table=with_kept(make_table(arrays), kept), places=places)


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
