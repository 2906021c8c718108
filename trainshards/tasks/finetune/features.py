"""Tokenizes and pads pairs of a context and its completion, as LoRA's GPT-2 trainer takes them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from trainshards.core.arrays import Array, Ragged, contiguous, ends_with, join_rows, narrowed
from trainshards.core.chunk import Chunk, Numbering
from trainshards.core.columns import (
    RAGGED,
    Column,
    auxiliary,
    make_table,
    token_column,
    with_columns,
)
from trainshards.core.conventions import with_usual_roles
from trainshards.core.errors import UsageError
from trainshards.core.kept_columns import kept_in, require_free, with_kept
from trainshards.formats.jsonl import JsonLines
from trainshards.ops.pad import count_fitted, padded_windows
from trainshards.ops.step import Preloading, Step
from trainshards.ops.text_checks import reject_long_words
from trainshards.ops.tokenize import encode_column
from trainshards.tasks.finetune.options import LayoutOptions
from trainshards.tokenizer.encoder import encoder_for
from trainshards.tokenizer.saved import SavedTokenizer

_LENGTH = auxiliary("length", "int64")

REFERENCE_COLUMNS = (
    auxiliary("context", "string"),
    auxiliary("completion", "string"),
    auxiliary("cate", "int8"),  # -1 outside WebNLG
)


@dataclass(frozen=True)
class PairEncoding(Step, Preloading):
    """Tokenizes both sides of each pair, and keeps their texts in columns for `References`."""

    tokenizer: SavedTokenizer | None
    bos_id: int | None = None
    eos_id: int | None = None
    backend: str = field(default="auto", compare=False)

    def preload(self) -> None:
        """Loads the tokenizer."""
        if self.tokenizer:
            encoder_for(self.tokenizer).preload(self.backend)

    def __call__(self, chunk: Chunk) -> Chunk:
        """Puts a space before the completion, and any BOS after the context, as LoRA does."""
        if self.tokenizer:
            sides = ["context_text", "completion_text"]
            chunk = reject_long_words(chunk, encoder_for(self.tokenizer), sides)
        if not chunk.table.num_rows:
            return chunk
        columns, references = {}, []
        for side, prefix, end in (("context", "", self.bos_id), ("completion", " ", self.eos_id)):
            texts = chunk.table[f"{side}_text"]
            chunk = encode_column(
                chunk, self.tokenizer, f"{side}_text", side, backend=self.backend, prefix=prefix
            )
            rows = Ragged.from_arrow(chunk.table[side])
            references.append(self._texts(texts, chunk.table[side], prefix))
            if end is not None:
                needs_end = texts.is_valid().to_numpy() | ~ends_with(rows, end)
                rows = rows.extended(needs_end.astype(np.int64), end)
            columns[token_column(side)] = rows.to_arrow()
            chunk = chunk.counting(tokens_read=len(rows.values))
        if self.tokenizer:
            seen = contiguous(chunk.table["cate"].cast(pa.int8()).fill_null(-1))
            columns |= dict(zip(REFERENCE_COLUMNS, (*references, seen), strict=True))
        return chunk.with_table(with_kept(make_table(columns), kept_in(chunk.table))).rewritten()

    def _texts(self, texts: pa.ChunkedArray, ids: pa.ChunkedArray, prefix: str) -> pa.Array:
        """Gives one side's texts, and decodes the ids of the rows that came without text."""
        if not (self.tokenizer and texts.null_count):
            return contiguous(texts)
        decode = encoder_for(self.tokenizer).reference.decode
        pairs = zip(texts.to_pylist(), ids.to_pylist(), strict=True)
        known = self.tokenizer.facts["vocab_size"]
        return pa.array(
            decode([id for id in row if id < known]).removeprefix(prefix) if text is None else text
            for text, row in pairs
        )


def _drop_untrainable(chunk: Chunk, nothing_to_learn: Array, for_training: bool) -> Chunk:
    """Counts the flagged rows, and for training rejects them."""
    chunk = chunk.counting(empty_masks=nothing_to_learn.sum())
    reason = "no token of the completion is left to train on; `mode=eval` keeps such rows"
    return chunk.rejecting(nothing_to_learn, reason) if for_training else chunk


@dataclass(frozen=True, kw_only=True)
class PairLayout(LayoutOptions):
    """Pads pairs into the columns of LoRA's FT_Dataset, for the job and for the loader."""

    max_seq_length: int

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.max_eval_length < self.max_seq_length:
            raise UsageError(
                f"max_eval_length ({self.max_eval_length}) must be below max_seq_length "
                f"({self.max_seq_length}), to leave room for the query"
            )

    def arrays(self, context: Ragged, completion: Ragged) -> dict[str, Array]:
        """Gives a matrix for each column, except that `query_len` has one number for each row."""
        width, count = self.max_seq_length, len(context.lengths)

        def virtual(first: int, length: int, step: int) -> Ragged:
            ids = narrowed(first + step * np.arange(length))
            return Ragged.from_matrix(np.tile(ids, (count, 1)))

        def rows(tokens: Ragged, skip: Array | int, lengths: Array) -> Array:
            starts = np.minimum(tokens.offsets[:-1] + skip, tokens.offsets[1:])
            return padded_windows(tokens.values, starts, np.clip(lengths, 0, width), width, 0)

        prefix = virtual(self.prefix_cursor, self.prefix_len, 1)
        infix = virtual(self.infix_cursor, self.infix_len, 1)
        inputs = join_rows(prefix, context, infix, completion)
        # Virtual tokens lie beyond the vocabulary, so the targets have zeros in their place.
        blank_prefix, blank_infix = virtual(0, self.prefix_len, 0), virtual(0, self.infix_len, 0)
        targets = join_rows(blank_prefix, context, blank_infix, completion)
        conditions = inputs.lengths - completion.lengths  # the tokens before the completion
        query_lengths = np.minimum(conditions, width - self.max_eval_length)

        predicted = np.arange(1, width + 1)  # the place in the input of each target
        trains = predicted >= conditions[:, np.newaxis]
        if self.joint_lm:
            context_ends = (self.prefix_len + context.lengths)[:, np.newaxis]
            trains |= (predicted >= self.prefix_len) & (predicted < context_ends)
        trains &= predicted < np.minimum(inputs.lengths, width)[:, np.newaxis]
        return {
            "query": rows(inputs, conditions - query_lengths, query_lengths),
            "query_len": query_lengths,
            "input": rows(inputs, 0, inputs.lengths),
            "target": rows(targets, 1, targets.lengths - 1),
            "mask": trains.astype(np.float32),
        }


@dataclass(frozen=True, kw_only=True)
class PairPadding(PairLayout, Step):
    """Lays out each pair of a chunk. For training, one that leaves nothing to learn is rejected."""

    for_training: bool

    def __call__(self, chunk: Chunk) -> Chunk:
        """Replaces the two sides with padded columns, and adds an `id` for the sink to number."""
        sides = [Ragged.from_arrow(chunk.table[side]) for side in ("context", "completion")]
        arrays = {"id": np.arange(chunk.table.num_rows), **self.arrays(*sides)}
        columns = {}
        for name, array in arrays.items():
            dtype = "float32" if name == "mask" else "int64"
            if array.ndim == 1:
                columns[Column(name, dtype)] = pa.array(array)
            else:
                columns[Column(name, dtype, RAGGED)] = Ragged.from_matrix(array).to_arrow()
        lengths = sides[0].lengths + sides[1].lengths + self.prefix_len + self.infix_len
        columns[_LENGTH] = pa.array(lengths)  # as a column, it loses the rejected rows too
        require_free(kept_in(chunk.table), list(arrays))
        table = with_columns(chunk.table.drop_columns(["context", "completion"]), columns)
        chunk = chunk.with_table(with_usual_roles(table))
        chunk = _drop_untrainable(chunk, ~arrays["mask"].any(axis=1), self.for_training)
        chunk = count_fitted(chunk, chunk.table[_LENGTH.name].to_numpy(), self.max_seq_length)
        chunk = chunk.with_table(chunk.table.drop_columns(_LENGTH.name))
        return chunk.numbering(Numbering("id", "row"))


@dataclass(frozen=True)
class CompletionCheck(Step):
    """For pairs that are not padded: counts empty completions, and rejects them for training."""

    for_training: bool

    def __call__(self, chunk: Chunk) -> Chunk:
        """Counts the empty completions as `empty_masks`, and changes no row that it keeps."""
        is_empty = Ragged.from_arrow(chunk.table["completion"]).lengths == 0
        return _drop_untrainable(chunk, is_empty, self.for_training)


class References(JsonLines):
    """Writes the texts behind the rows, line for line, as LoRA's scoring reads them."""

    name = "references"
    is_beside_shards = True

    def takes(self, column: Column) -> bool:
        """Takes only the auxiliary columns of references, and no ordinary column."""
        return column in REFERENCE_COLUMNS

    def objects(self, table: pa.Table, columns: list[Column]) -> Iterator[dict[str, Any]]:
        """Gives LoRA's keys, with `cate` only for the records of WebNLG."""
        cells = (table[column.name].to_pylist() for column in REFERENCE_COLUMNS)
        for context, completion, seen in zip(*cells, strict=True):
            category = {} if seen < 0 else {"cate": bool(seen)}
            yield {"context": context, "completion": completion, **category}
