"""Fits documents of any length into rows of one length, with all their aligned columns."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from trainshards.core.arrays import Array, Ragged, ends_with, gather_ranges, ranks_within
from trainshards.core.chunk import Chunk
from trainshards.core.columns import (
    ATTENTION,
    IGNORED_LABEL,
    LABELS,
    MASK,
    RAGGED,
    SEQ_LENGTHS_COLUMN,
    UNKNOWN,
    Column,
    find_column,
    make_table,
    token_column,
    with_columns,
    with_role,
)
from trainshards.core.errors import JobError, UsageError, require_at_least
from trainshards.core.kept_columns import is_per_sequence, kept_in, with_kept
from trainshards.core.sequences import ids_column
from trainshards.inputs.records.parser import reject_bad_ids
from trainshards.ops.alignment import aligned_columns, noting_left_out, reject_misaligned, with_eods
from trainshards.ops.earlier_fit import PIECES_ENDED, EarlierFit
from trainshards.ops.options import FitOptions
from trainshards.ops.origins import taken_for_tokens
from trainshards.ops.pack import concatenated, packed
from trainshards.ops.pad import padded_column
from trainshards.ops.step import Step

_TOKENS_PER_PIECE = 2**23


@dataclass(frozen=True, kw_only=True)
class Fit(FitOptions, Step):
    """Makes rows of `length` ids from documents. Of other columns, aligned and kept ones stay.

    Without a `column`, it takes the one that holds ids. `eod_id` must be set before it is called.

    Attributes:
        earlier: How the input was fitted, if it is documents that were.
        fim_id: The id that opens an example of fill-in-the-middle, if the tokenizer has one.
        is_foreign: Whether another tool wrote the rows, so that they may be conversations.
        requires_kept: Whether a kept field that the rows cannot hold is an error, or is left out.
    """

    length: int
    eod_id: int | None
    column: str | None
    with_seq_lengths: bool
    padded: bool = True
    # These follow from the input.
    earlier: EarlierFit | None = field(default=None, compare=False)
    fim_id: int | None = field(default=None, compare=False)
    is_foreign: bool = field(default=False, compare=False)
    requires_kept: bool = field(default=False, compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1, length=self.length)
        require_at_least(0, eod_id=self.eod_id)
        if self.with_labels and not self._pads:
            raise UsageError("`with_labels` is for padded rows, and these are not")

    @property
    def _pads(self) -> bool:
        return self.padded and self.fit != "none"

    def __call__(self, chunk: Chunk) -> Iterator[Chunk]:
        """Rejects records with bad ids or masks, and yields the rows in chunks of bounded size."""
        name = self.column or ids_column(chunk.table).name
        chunk = self._checked(taken_for_tokens(chunk, name), name)
        if not chunk.table.num_rows:
            yield chunk
            return
        chunk = self._ended(self._with_fitting_kept(chunk, name), name)
        tokens = len(Ragged.from_arrow(chunk.table[name]).values)
        if self.joins_documents:
            chunk = (packed if self.fit == "pack" else concatenated)(chunk, name, self.length)
        elif self.fit == "window":
            chunk = replace(chunk, places=replace(chunk.places, are_whole=False))
        rows, starts, lengths = self._windows(Ragged.from_arrow(chunk.table[name]).lengths)
        chunk, table = self._counted(chunk, lengths, tokens), chunk.table.combine_chunks()
        chunk = replace(chunk, places=chunk.places.cut(rows, starts, lengths))
        # Windows and padding can make a chunk many times larger, so it goes on in pieces.
        step = len(rows) if self.fit == "none" else max(1, _TOKENS_PER_PIECE // self.length)
        spans = (slice(first, first + step) for first in range(0, len(rows), step))
        every = np.arange(len(rows))
        yield from chunk.divided(
            (self._table(table, name, rows[span], starts[span], lengths[span]), every[span])
            for span in spans
        )

    def _checked(self, chunk: Chunk, name: str) -> Chunk:
        """Rejects records with bad ids or masks, which a user's own steps may have made."""
        ids, aligned = find_column(chunk.table, name), aligned_columns(chunk.table, name)
        if not (ids.is_integer or ids.dtype == UNKNOWN) or len(ids.shape) != 1:
            raise JobError(f"Column {ids.name!r} is {ids.describe()}, not lists of integers.")
        chunk = noting_left_out(chunk, [ids, *aligned])
        chunk = reject_bad_ids(reject_misaligned(chunk, ids.name, aligned), ids.name)
        for column in with_role(aligned, MASK):
            mask = Ragged.from_arrow(chunk.table[column.name])
            is_bad = mask.rows_with((mask.values != 0) & (mask.values != 1))
            flags = Ragged((mask.values != 0).view(np.uint8), mask.offsets).to_arrow()
            declared = replace(column, dtype="int64", aligned_with=name)
            chunk = chunk.with_table(with_columns(chunk.table, {declared: flags}))
            chunk = chunk.rejecting(is_bad, "the loss mask is not a 0 or a 1 for each id")
        return chunk

    def _with_fitting_kept(self, chunk: Chunk, name: str) -> Chunk:
        """Leaves out the kept fields that the rows cannot hold, unless those are required."""
        for column in kept_in(chunk.table, [name]):
            if is_per_sequence(column):
                raise JobError(f"Column {column.name!r} is of packed rows, so Unpack them first.")
            if self.joins_documents and column.shape and not self.requires_kept:
                chunk = chunk.with_table(chunk.table.drop_columns(column.name)).noting(
                    f"Column {column.name!r} is left out, since packed rows hold no kept lists."
                )
        return chunk

    def _ended(self, chunk: Chunk, name: str) -> Chunk:
        """Adds the EODs that are needed. Raises JobError if the documents may not be fitted."""
        assert self.eod_id is not None
        read = Ragged.from_arrow(chunk.table[name])
        added = self._eods_for(read, self.eod_id, chunk.places.are_pieces)
        if self.earlier:
            # A row of one id more than the context gives the labels too.
            context = self.length - 1 if self.padded else self.length
            self.earlier.require_fit_for(read, self.eod_id, context)
            ended = added[self.earlier.open_pieces(read, self.eod_id)].sum()
            chunk = chunk.reporting(PIECES_ENDED, ended)
        table = with_eods(chunk.table, token_column(name), self.eod_id, added)
        ids = Ragged.from_arrow(table[name])
        self._require_whole_examples(ids)
        self._require_whole_conversations(table, name, ids)
        return chunk.with_table(table)

    def _eods_for(self, ids: Ragged, eod_id: int, are_pieces: bool) -> Array:
        """Gives 1 for each sequence that lacks an EOD and would meet other text, and else 0."""
        needs_one = ~ends_with(ids, eod_id) & (self.fit not in ("pad", "window"))
        if are_pieces:
            # A false end is a small harm, so a piece gets one only where nothing else parts it.
            if self.with_seq_lengths and not self.padded:
                needs_one[:] = False
            if self.fit == "pack":
                needs_one &= ids.lengths % self.length != 0
        return needs_one.astype(np.int64)

    def _require_whole_examples(self, ids: Ragged) -> None:
        """Raises JobError if an example of fill-in-the-middle would be cut.

        A middle that lands in another row than its prefix and suffix teaches nothing.
        """
        if self.fim_id is None or self.fit == "none":
            return
        may_be_cut = self._may_be_cut(ids)
        if may_be_cut.any() and (may_be_cut & ids.rows_with(ids.values == self.fim_id)).any():
            raise JobError(
                f"Rows of {self.length:,} ids would cut through examples of fill-in-the-middle.\n"
                "Run lm_corpus or codegeex on the text, with `fim_rate` and this `seq_length` or "
                "`fim_length`. In a pipeline, pack the rows, and give Tokenize their length "
                "as fim_length."
            )

    def _require_whole_conversations(self, table: pa.Table, name: str, ids: Ragged) -> None:
        """Raises JobError if joining another tool's rows would part an answer from its prompt.

        No manifest says what they are. But a document's labels leave out at most its first token.
        """
        if not self.is_foreign or not self.joins_documents:
            return
        for column in with_role(aligned_columns(table, name), LABELS):
            labels = Ragged.from_arrow(table[column.name])
            seconds = labels.offsets[:-1][self._may_be_cut(ids) & (labels.lengths > 1)] + 1
            if (labels.values[seconds] == IGNORED_LABEL).any():
                raise JobError(
                    f"Column {column.name!r} leaves prompts untrained, so these are conversations, "
                    f"and rows of {self.length:,} ids would cut through them.\n"
                    "Use `fit=pack` with a `seq_length` that holds each, or `fit=pad` to keep only "
                    f"their starts. To train on all their tokens, set `columns` to {name}."
                )

    def _may_be_cut(self, ids: Ragged) -> Array:
        return (ids.lengths > self.length) | (self.fit == "concat")

    def _windows(self, totals: Array) -> tuple[Array, Array, Array]:
        """Gives each new row's old row, its start in that, and its length without padding.

        Only `fit=window` goes on past an old row's first `length` ids. Its last window is moved
        back to end with the document, so that it needs no padding.
        """
        lengths = totals if self.fit == "none" else np.minimum(totals, self.length)
        last_starts = totals - lengths if self.fit == "window" else np.zeros_like(totals)
        stride = min(self.sliding_stride, self.length)
        rows, numbers = ranks_within(1 + -(-last_starts // stride))
        return rows, np.minimum(numbers * stride, last_starts[rows]), lengths[rows]

    def _table(
        self, table: pa.Table, name: str, rows: Array, starts: Array, lengths: Array
    ) -> pa.Table:
        """Makes the final rows for some of the windows."""
        ids = replace(token_column(name), pad=self.eod_id if self._pads else None)
        columns: dict[Column, pa.Array] = {}
        for column in (ids, *aligned_columns(table, name)):
            values, offsets = Ragged.from_arrow(table[column.name])
            firsts = offsets[rows] + starts
            if self._pads:
                columns |= padded_column(column, values, firsts, lengths, self.length)
            else:
                columns[column] = gather_ranges(values, firsts, lengths).to_arrow()
        if self.with_labels:
            columns = self._with_labels(columns, lengths)
        if self.with_seq_lengths and self.joins_documents:
            columns[SEQ_LENGTHS_COLUMN] = table[SEQ_LENGTHS_COLUMN.name].take(rows)
        elif self.with_seq_lengths:
            columns[SEQ_LENGTHS_COLUMN] = Ragged.from_matrix(lengths[:, np.newaxis]).to_arrow()
        return with_kept(make_table(columns), kept_in(table, [name]), rows)

    def _counted(self, chunk: Chunk, lengths: Array, tokens: int) -> Chunk:
        """Counts what became of the input's `tokens`, given the rows' lengths without padding."""
        real = lengths.sum()
        kept, padding = min(real, tokens), len(lengths) * self.length - real if self._pads else 0
        chunk = chunk.counting(tokens_kept=kept, tokens_cut=tokens - kept, tokens_padded=padding)
        return chunk.counting(tokens_repeated=real - kept) if self.fit == "window" else chunk

    def _with_labels(
        self, columns: dict[Column, pa.Array], lengths: Array
    ) -> dict[Column, pa.Array]:
        """Adds `attention_mask` and `labels` to padded rows, whose first column holds the ids.

        A label is ignored on padding and where a loss mask is 0, so the loss mask is dropped. The
        ids and the two new columns are declared with the same integer type.
        """
        first, *others = columns
        ids = columns[first].values.to_numpy()
        is_real = (np.arange(self.length) < lengths[:, np.newaxis]).ravel()
        for column in with_role(others, ATTENTION):
            is_real &= columns[column].values.to_numpy() != 0
        trains, labels = is_real, ids
        for column in with_role(others, MASK):
            trains = trains & (columns[column].values.to_numpy() != 0)
        for column in with_role(others, LABELS):
            labels = columns[column].values.to_numpy()
        wide = np.result_type(ids.dtype, labels.dtype, np.int32)
        labels = np.where(trains, labels.astype(wide), wide.type(IGNORED_LABEL))
        attention = is_real.view(np.uint8)
        made = {
            replace(first, dtype=wide.name): ids,
            Column("attention_mask", wide.name, RAGGED, ATTENTION, first.name, 0): attention,
            Column("labels", wide.name, RAGGED, LABELS, first.name, IGNORED_LABEL): labels,
        }
        rows = {c: Ragged.from_matrix(v.reshape(-1, self.length)) for c, v in made.items()}
        rest = {c: columns[c] for c in others if c.role not in (MASK, LABELS, ATTENTION)}
        return {column: one.to_arrow() for column, one in rows.items()} | rest
