"""The columns that travel with a document, beside its text."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainshards.core.arrays import Array, Ragged, contiguous
from trainshards.core.chunk import Chunk
from trainshards.core.columns import NUM_WORDS, Column, with_columns, without_auxiliary


def count_words(chunk: Chunk) -> Chunk:
    """Fills in the counts that LoRA's .info needs, of runs between ASCII white space."""
    if not chunk.table.num_rows:
        return chunk
    text = Ragged.from_arrow(chunk.table["text"].fill_null(""))
    starts_word: Array = text.values > ord(" ")
    first_bytes = text.offsets[:-1][text.lengths > 0]
    starts_text = starts_word[first_bytes]
    starts_word[1:] &= text.values[:-1] <= ord(" ")
    starts_word[first_bytes] = starts_text
    counted = np.diff(np.searchsorted(np.flatnonzero(starts_word), text.offsets))
    words = contiguous(pc.coalesce(chunk.table[NUM_WORDS], pa.array(counted)))
    return chunk.with_table(with_columns(chunk.table, {Column(NUM_WORDS, "int64"): words}))


def count_untagged(chunk: Chunk) -> Chunk:
    untagged = np.count_nonzero(~chunk.table["is_tagged"].to_numpy())
    return chunk.with_table(chunk.table.drop_columns("is_tagged")).counting(untagged=untagged)


def drop_auxiliary(chunk: Chunk) -> Chunk:
    return chunk.with_table(without_auxiliary(chunk.table))
