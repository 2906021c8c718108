"""Undoes packing and padding."""

from dataclasses import dataclass, replace

import numpy as np

from trainshards.core.arrays import Ragged, offsets_of
from trainshards.core.chunk import Chunk
from trainshards.core.columns import (
    ATTENTION,
    SEQ_ENDS,
    SEQ_LENGTHS,
    SEQ_NUMBERS,
    SEQ_STARTS,
    SHIFTED_MASK,
    TARGETS,
    columns_of,
    make_table,
    with_role,
)
from trainshards.core.errors import JobError
from trainshards.core.sequences import ids_column, row_totals, sequence_lengths
from trainshards.ops.fit import noting_left_out
from trainshards.ops.pad import aligned_columns, reject_misaligned


@dataclass(frozen=True)
class Unpacking:
    """Gives a row for each sequence, without padding. Other rows stay as they are."""

    eod_id: int | None

    def __call__(self, chunk: Chunk) -> Chunk:
        """Rejects a record whose sequence lengths do not fit its row."""
        if not chunk.table.num_rows:
            return chunk
        ids, columns = ids_column(chunk.table), columns_of(chunk.table)
        if own := with_role(columns, SEQ_STARTS, SEQ_ENDS, SEQ_NUMBERS, SHIFTED_MASK, TARGETS):
            raise JobError(
                f"Column {own[0].name!r} shows that these rows are laid out for one trainer, so "
                "they cannot be fitted anew. Run their job again."
            )
        recorded = with_role(columns, SEQ_LENGTHS)
        if not (recorded or with_role(columns, ATTENTION)) and ids.pad is None:
            return chunk
        aligned = aligned_columns(chunk.table, ids.name)
        chunk = noting_left_out(chunk, [ids, *aligned, *recorded])
        chunk = reject_misaligned(chunk, ids.name, aligned)
        lengths = sequence_lengths(chunk.table, ids, self.eod_id)
        is_bad = row_totals(lengths) > Ragged.from_arrow(chunk.table[ids.name]).lengths
        is_bad |= lengths.rows_with(lengths.values < 0) | (row_totals(lengths) == 0)
        if is_bad.any():
            chunk = chunk.rejecting(is_bad, "the row is empty, or shorter than its sequences")
            lengths = sequence_lengths(chunk.table, ids, self.eod_id)

        rows = np.repeat(np.arange(len(lengths.lengths)), lengths.lengths)
        before = offsets_of(lengths.values)
        starts = before[:-1] - before[lengths.offsets[rows]]
        rows, starts, sizes = (one[lengths.values > 0] for one in (rows, starts, lengths.values))
        arrays = {
            column: Ragged.from_arrow(chunk.table[column.name]).ranges(rows, starts, sizes)
            for column in (replace(ids, pad=None), *aligned)
        }
        chunk = replace(chunk, places=replace(chunk.places, are_pieces=bool(recorded)))
        return chunk.with_table(make_table({c: a.to_arrow() for c, a in arrays.items()}), rows)
