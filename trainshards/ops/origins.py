"""Keeps the origins true across code that may have changed the tokens in any way."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainshards.core.arrays import Array, Ragged, holds_null
from trainshards.core.chunk import Chunk
from trainshards.core.columns import TOKENS, columns_of, find_column
from trainshards.core.origins import ROW_END
from trainshards.core.sequences import ids_among


def compared_with(chunk: Chunk, before: pa.Table, made_from: Array | None = None) -> Chunk:
    """Corrects a chunk's origins, after a user's function or a trainer's layout made its table.

    A row keeps its spans if it has only gained or lost tokens at its end.

    Args:
        before: The table that the code was given.
        made_from: For each new row, its row in that table, if they are not the same.
    """
    every = np.arange(chunk.table.num_rows)
    rows = every if made_from is None else made_from
    old, new = _tokens_in(before), _tokens_in(chunk.table)
    if old is None:  # the rows of a record that was cut as text have no place among its tokens
        is_piece = np.bincount(rows)[rows] > 1
        return chunk.rewritten(is_piece) if is_piece.any() else chunk
    if new is None:
        return chunk.rewritten()
    shared = np.minimum(old.lengths[rows], new.lengths)
    old_part, new_part = old.ranges(rows, 0, shared), new.ranges(every, 0, shared)
    is_new = old_part.rows_with(old_part.values != new_part.values)
    is_as_long = old.lengths[rows] == new.lengths
    origins = chunk.places.row_origins().rewritten(is_new, new.lengths)
    origins = origins.cut(
        every, np.zeros_like(every), np.where(is_new | is_as_long, ROW_END, shared)
    )
    return replace(chunk, places=replace(chunk.places, sequences=origins))


def taken_for_tokens(chunk: Chunk, name: str) -> Chunk:
    """Corrects a chunk's origins, before a step treats this column as the rows' tokens.

    Unless it has that role already, any spans so far are those of another column.
    """
    column, origins = find_column(chunk.table, name), chunk.places.sequences
    if column.role == TOKENS or not column.shape or origins is None:
        return chunk
    lengths = pc.list_value_length(chunk.table[name]).fill_null(0).to_numpy()
    origins = origins.rewritten(np.ones(len(lengths), bool), lengths)
    return replace(chunk, places=replace(chunk.places, sequences=origins))


def _tokens_in(table: pa.Table) -> Ragged | None:
    ids = ids_among(columns_of(table))
    if ids is None or holds_null(table[ids.name]).any():
        return None
    return Ragged.from_arrow(table[ids.name])
