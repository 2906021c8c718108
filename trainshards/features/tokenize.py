"""Text to token ids."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainshards.arrays import Array, Ragged, contiguous, ending_with, join_rows, narrowed
from trainshards.chunk import Chunk
from trainshards.errors import JobError
from trainshards.schema import (
    NUM_WORDS,
    Column,
    find_column,
    token_column,
    with_columns,
    without_asides,
)
from trainshards.tokenizer.encoder import encoder_for
from trainshards.tokenizer.saved import SavedTokenizer


def encode_column(
    chunk: Chunk,
    tokenizer: SavedTokenizer | None,
    column: str,
    output: str,
    *,
    add_special_tokens: bool = False,
    backend: str = "auto",
    prefix: str = "",
) -> Chunk:
    """Puts the ids of `column` in `output`. A row whose text is null keeps the ids that it has."""
    if find_column(chunk.table, column).describe() != "string":
        raise JobError(f"Cannot tokenize column {column!r}: it does not hold strings.")
    has_text = chunk.table[column].is_valid().to_numpy()
    parts = []
    notices: list[str] = []
    if has_text.any():
        if tokenizer is None:
            raise JobError("The input holds text, so it needs --tokenizer.")
        texts = chunk.table[column].drop_null().to_pylist()
        rows, notices = encoder_for(tokenizer).encode(
            [prefix + text for text in texts] if prefix else texts,
            add_special_tokens=add_special_tokens,
            backend=backend,
        )
        lengths = np.zeros(len(has_text), np.int64)
        lengths[has_text] = rows.lengths
        parts.append(Ragged.from_lengths(rows.values, lengths))
    if not has_text.all():
        values, offsets = Ragged.from_arrow(chunk.table[output].fill_null([]))
        parts.append(Ragged(narrowed(values), offsets))
    ids = {token_column(output): join_rows(*parts).to_arrow()}
    return chunk.with_table(with_columns(chunk.table, ids)).noting(*notices)


def tokenize_documents(
    chunk: Chunk,
    tokenizer: SavedTokenizer | None,
    *,
    column: str = "text",
    output: str = "input_ids",
    add_special_tokens: bool = False,
    eod_id: int | None = None,
    backend: str = "auto",
) -> Chunk:
    """Replaces the text with its ids. A document that gives no token is rejected."""
    if not chunk.table.num_rows:
        return chunk
    was_text = (
        chunk.table[column].is_valid().to_numpy() if column in chunk.table.column_names else None
    )
    chunk = encode_column(
        chunk, tokenizer, column, output, add_special_tokens=add_special_tokens, backend=backend
    )
    rows = Ragged.from_arrow(chunk.table[output])
    table = chunk.table if column == output else chunk.table.drop_columns(column)
    if eod_id is not None:
        ended = ending_with(rows, eod_id, always=None if add_special_tokens else was_text)
        table = with_columns(table, {token_column(output): ended.to_arrow()})
    chunk = chunk.with_table(table).rejecting(rows.lengths == 0, "the document has no token")
    return chunk.counting(tokens_read=Ragged.from_arrow(chunk.table[output]).values.size)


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


def drop_asides(chunk: Chunk) -> Chunk:
    return chunk.with_table(without_asides(chunk.table))
