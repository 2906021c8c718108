"""Gives documents the columns that a fine-tuning trainer reads of conversations."""

from dataclasses import dataclass, field

import numpy as np

from trainshards.core.arrays import Ragged, take_rows
from trainshards.core.chunk import Chunk
from trainshards.core.columns import IGNORED_LABEL, LABELS, MASK, make_table, with_role
from trainshards.core.kept_columns import with_kept
from trainshards.core.notices import CountNotice
from trainshards.core.sequences import ids_column, sequence_lengths
from trainshards.ops.alignment import aligned_columns, noting_left_out
from trainshards.ops.unpack import Unpacking
from trainshards.tasks.chat.layout import UNSHIFTED_LABELS, Packs, TrainerLayout

# A batch of only such rows would have a loss of 0 / 0.
_UNTRAINED = CountNotice(
    "Rows left out for having nothing to predict, such as the last token of a cut document: "
    "{total}.",
    "rows_untrained",
)


@dataclass(frozen=True)
class TextLayout:
    """Every token is trained, unless the rows have labels or a loss mask that say otherwise.

    Attributes:
        trainer: The name by which the user chose `wanted`.
        length: The most ids in a packed row. With None, each sequence gets a row of its own.
        eod_id: It pads the packed rows.
    """

    trainer: str
    wanted: TrainerLayout = field(compare=False)
    length: int | None
    eod_id: int | None = None

    def __call__(self, chunk: Chunk) -> Chunk:
        """Takes any padding off, and counts the padding that the trainer's rows have instead."""
        chunk = Unpacking(self.eod_id, (), "rows" if self.length else "sequences")(chunk)
        if not chunk.table.num_rows:
            return chunk
        table, column = chunk.table, ids_column(chunk.table)
        ids, aligned = Ragged.from_arrow(table[column.name]), aligned_columns(table, column.name)
        labels = ids.values.astype(np.int64)
        for one in with_role(aligned, LABELS, MASK):
            values = Ragged.from_arrow(table[one.name]).values
            labels = values if one.role == LABELS else np.where(values, labels, IGNORED_LABEL)
        lengths = sequence_lengths(table, column, self.eod_id)
        packs = Packs(ids, labels, lengths, bool(self.length), self.length or 0, self.eod_id or 0)
        assert self.wanted.columns
        made = with_kept(make_table(self.wanted.columns(packs)), self.wanted.kept_of(table))
        if not self.length:  # Unpacking has noted those of packed rows
            chunk = noting_left_out(chunk, [column, *aligned], self.wanted.name)
        labelled = Ragged.from_arrow(made[UNSHIFTED_LABELS.name])
        rows = np.flatnonzero(labelled.rows_with(labelled.values != IGNORED_LABEL))
        if untrained := made.num_rows - len(rows):
            made = take_rows(made, rows)
            chunk = chunk.counting(rows_untrained=untrained).noting(_UNTRAINED)
        padding = (labelled.lengths - ids.lengths)[rows].sum()
        return chunk.with_table(made, rows).counting(tokens_padded=padding)
