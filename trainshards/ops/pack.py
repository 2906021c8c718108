"""Packs whole sequences into rows without padding, and records where each ends."""

from dataclasses import replace

import numpy as np

from trainshards.core.arrays import Ragged, gather_ranges, narrowed
from trainshards.core.chunk import Chunk
from trainshards.core.columns import (
    IGNORED_LABEL,
    LABELS,
    SEQ_LENGTHS_COLUMN,
    find_column,
    make_table,
)
from trainshards.core.kept_columns import kept_in, per_sequence, with_kept
from trainshards.ops import placement
from trainshards.ops.alignment import aligned_columns, noting_left_out


def packed(
    chunk: Chunk, column: str, length: int, most: int | None = None, *, keeps_labels: bool = False
) -> Chunk:
    """Packs the sequences in `column` into rows of up to `length` ids and `most` sequences.

    No sequence may be empty, or longer than `length`.

    Unless it `keeps_labels`, the first label of each sequence is ignored, since the sequence before
    it would learn to predict it. A kept field becomes a list with a value for each sequence.
    """
    columns = [find_column(chunk.table, column), *aligned_columns(chunk.table, column)]
    chunk = noting_left_out(chunk, columns)
    rows = placement.pack(Ragged.from_arrow(chunk.table[column]), length, most)
    assert rows.moves and rows.boundaries is not None
    arrays = {}
    for one in columns:
        values = gather_ranges(Ragged.from_arrow(chunk.table[one.name]).values, *rows.moves).values
        if one.role == LABELS and not keeps_labels:
            values = np.array(narrowed(values, IGNORED_LABEL))
            values[rows.boundaries[:-1]] = IGNORED_LABEL
        arrays[one] = Ragged.from_lengths(values, rows.lengths).to_arrow()
    arrays[SEQ_LENGTHS_COLUMN] = rows.sequence_lengths().to_arrow()
    chunk = replace(chunk, places=replace(chunk.places, are_whole=False))
    kept = per_sequence(kept_in(chunk.table, [column]), rows.sequence_documents())
    return chunk.with_table(with_kept(make_table(arrays), kept), rows.documents)
