"""Sets the end of each document aside for validation."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from trainshards.core.arrays import Array, Ragged, ends_with, take_rows
from trainshards.core.chunk import Chunk
from trainshards.core.columns import SEQ_LENGTHS, Column, columns_of, with_columns, with_role
from trainshards.core.errors import JobError
from trainshards.core.sequences import ids_column
from trainshards.formats.bin import NUM_WORDS
from trainshards.ops.alignment import (
    aligned_columns,
    reject_misaligned,
    with_eods,
)
from trainshards.ops.validation import VALIDATION, ValidationSplit

_MANY_DOCUMENTS = (
    "`split_by=tail` cut each of several documents in two. `split_by=content` keeps them whole."
)


@dataclass(frozen=True)
class TailSplit(ValidationSplit):
    """The share is rounded up, and a document's first token always stays.

    Where several documents end with `eod_id`, their starts get it too, or they would run together.
    """

    eod_id: int | None = field(default=None, compare=False)  # follows from the steps above

    def _sides(self, chunk: Chunk) -> Iterator[Chunk]:
        if not chunk.table.num_rows:
            yield chunk
            return
        ids = ids_column(chunk.table)
        if ids.pad is not None or with_role(columns_of(chunk.table), SEQ_LENGTHS):
            raise JobError("`split_by=tail` needs documents, and these rows are padded or packed.")
        columns = [ids, *aligned_columns(chunk.table, ids.name)]
        chunk = reject_misaligned(chunk, ids.name, columns[1:])
        lengths = Ragged.from_arrow(chunk.table[ids.name]).lengths
        # Rounded first, since 30 * 0.1 is above 3.
        tails = np.ceil(np.round(lengths * self.fraction, 6)).astype(np.int64)
        heads = np.maximum(lengths - tails, np.minimum(lengths, 1))
        cut = np.flatnonzero(heads < lengths)
        every = np.arange(len(heads))
        starts, _ = _ranges(chunk.table, columns, every, np.zeros_like(heads), heads)
        if self.eod_id is not None and not _is_only_record(chunk):
            had_eod = ends_with(Ragged.from_arrow(chunk.table[ids.name]), self.eod_id)
            added = (had_eod & (heads < lengths)).astype(np.int64)
            starts = with_eods(starts, ids, self.eod_id, added)
        sides = [(starts, every), _ranges(chunk.table, columns, cut, heads[cut], lengths[cut])]
        if len(cut) > 1:
            chunk = chunk.noting(_MANY_DOCUMENTS)
        train, validation = chunk.divided(sides)
        yield train
        yield replace(validation, split=VALIDATION)


def _is_only_record(chunk: Chunk) -> bool:
    is_whole_input = chunk.ends_source and not any(chunk.key.path) and all(chunk.key.is_last)
    return is_whole_input and chunk.table.num_rows == 1


def _ranges(
    table: pa.Table, columns: list[Column], rows: Array, starts: Array, stops: Array
) -> tuple[pa.Table, Array]:
    lists = {column: Ragged.from_arrow(table[column.name]) for column in columns}
    arrays = {c: one.ranges(rows, starts, stops - starts).to_arrow() for c, one in lists.items()}
    if NUM_WORDS.name in table.column_names:  # the words are shared as the tokens are
        lengths = np.maximum(lists[columns[0]].lengths[rows], 1)
        words = table[NUM_WORDS.name].to_numpy()[rows]
        shares = words * stops // lengths - words * starts // lengths
        arrays[NUM_WORDS] = pa.array(shares)
    return with_columns(take_rows(table, rows), arrays), rows
