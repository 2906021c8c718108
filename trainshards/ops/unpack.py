"""Undoes packing and padding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from trainshards.core.arrays import Ragged, ends_with
from trainshards.core.chunk import Chunk
from trainshards.core.columns import (
    ATTENTION,
    SEQ_ENDS,
    SEQ_LENGTHS,
    SEQ_LENGTHS_COLUMN,
    SEQ_NUMBERS,
    SEQ_STARTS,
    SHIFTED_MASK,
    TARGETS,
    Column,
    columns_of,
    make_table,
    with_role,
)
from trainshards.core.errors import JobError
from trainshards.core.kept_columns import kept_in, of_each_sequence, with_kept
from trainshards.core.sequences import ids_column, row_totals, sequence_lengths, sequences_of
from trainshards.ops.alignment import (
    aligned_columns,
    noting_left_out,
    ranges_of,
    reject_misaligned,
    with_eods,
)
from trainshards.ops.earlier_fit import PIECES_ENDED, EarlierFit
from trainshards.ops.step import Step


@dataclass(frozen=True)
class Unpacking(Step):
    """Takes the padding off, and gives a row for each sequence. Other rows stay as they are.

    Attributes:
        fits: The values of `fit` with which the input's rows were made, as far as they are known.
        to: "sequences"; "documents", which all end with the EOD; or "rows", which stay packed.
        earlier: How the input was fitted, if it is documents that were.
        context: The length of the samples that a trainer will cut from the documents, if known.
    """

    eod_id: int | None
    fits: tuple[str, ...]
    to: str
    earlier: EarlierFit | None = field(default=None, compare=False)  # follows from the input
    context: int | None = field(default=None, compare=False)  # only decides whether it fails

    @property
    def are_joined(self) -> bool:
        """Whether several documents may share one of the input's rows."""
        return "pack" in self.fits or "concat" in self.fits

    @property
    def may_have_pieces(self) -> bool:
        """Whether a document may be spread over several of the input's rows."""
        return self.are_joined or "window" in self.fits

    def __call__(self, chunk: Chunk) -> Chunk:
        """Rejects a record whose sequence lengths do not fit its row."""
        if self.to == "rows":
            is_fitted = self.fits or has_seq_lengths(chunk)
            return self._unpadded(chunk, _without_padding) if is_fitted else chunk
        chunk = self.sequences(chunk)
        if not chunk.table.num_rows:
            return chunk
        ids = ids_column(chunk.table)
        if self.earlier:
            sequences = Ragged.from_arrow(chunk.table[ids.name])
            self.earlier.require_fit_for(sequences, self.eod_id, self.context)
        return self._ended(chunk, ids) if self.to == "documents" else chunk

    def sequences(self, chunk: Chunk) -> Chunk:
        """Gives a row for each sequence, with the tokens that it has."""
        return self._unpadded(chunk, _as_sequences)

    def _unpadded(
        self, chunk: Chunk, make_rows: Callable[[Chunk, list[Column], Ragged], Chunk]
    ) -> Chunk:
        """Finds the lengths of each row's sequences, from which `make_rows` makes the new rows."""
        columns = columns_of(chunk.table)
        recorded = with_role(columns, SEQ_LENGTHS)
        if own := trainers_columns(columns):
            raise JobError(
                f"Column {own[0].name!r} shows that these rows are laid out for one trainer, so "
                "they cannot be fitted anew. Run their job again, or give `format` instead of a "
                "trainer to copy the rows as they are."
            )
        ids = ids_column(chunk.table)
        are_pieces = bool(recorded) or self.may_have_pieces
        if not (are_pieces or with_role(columns, ATTENTION)) and ids.pad is None:
            return chunk
        aligned = aligned_columns(chunk.table, ids.name)
        chunk = noting_left_out(chunk, [ids, *aligned, *recorded])
        chunk, lengths = self._with_lengths(reject_misaligned(chunk, ids.name, aligned), ids)
        if not recorded and self.are_joined:
            lengths = self._cut_at_eod(Ragged.from_arrow(chunk.table[ids.name]), lengths)
        chunk = replace(chunk, places=replace(chunk.places, are_pieces=are_pieces))
        return make_rows(chunk, [replace(ids, pad=None), *aligned], lengths)

    def _with_lengths(self, chunk: Chunk, ids: Column) -> tuple[Chunk, Ragged]:
        """Rejects the rows whose sequence lengths are impossible, and gives those of the rest."""
        lengths = sequence_lengths(chunk.table, ids, self.eod_id)
        is_bad = row_totals(lengths) > Ragged.from_arrow(chunk.table[ids.name]).lengths
        is_bad |= lengths.rows_with(lengths.values < 0) | (row_totals(lengths) == 0)
        if not is_bad.any():
            return chunk, lengths
        chunk = chunk.rejecting(is_bad, "the row is empty, or shorter than its sequences")
        return chunk, sequence_lengths(chunk.table, ids, self.eod_id)

    def _cut_at_eod(self, ids: Ragged, lengths: Ragged) -> Ragged:
        """Finds the sequences of packed rows that do not record them: each ends after an EOD."""
        real = ids.ranges(np.arange(len(ids.lengths)), 0, lengths.values)
        cuts = np.union1d(real.offsets, np.flatnonzero(real.values == self.eod_id) + 1)
        return Ragged(np.diff(cuts), np.searchsorted(cuts, real.offsets))

    def _ended(self, chunk: Chunk, ids: Column) -> Chunk:
        """Appends the EOD to each sequence that lacks it."""
        if self.eod_id is None:
            return chunk
        aligned = aligned_columns(chunk.table, ids.name)
        chunk = reject_misaligned(chunk, ids.name, aligned)
        sequences = Ragged.from_arrow(chunk.table[ids.name])
        added = (~ends_with(sequences, self.eod_id)).astype(np.int64)
        if self.earlier:
            ended = self.earlier.open_pieces(sequences, self.eod_id).sum()
            chunk = chunk.reporting(PIECES_ENDED, ended)
        return chunk.with_table(with_eods(chunk.table, ids, self.eod_id, added))


def trainers_columns(columns: Sequence[Column]) -> list[Column]:
    """Picks the columns that only one trainer's layout has. Rows with any are laid out for good."""
    return with_role(columns, SEQ_STARTS, SEQ_ENDS, SEQ_NUMBERS, SHIFTED_MASK, TARGETS)


def has_seq_lengths(chunk: Chunk) -> bool:
    """Whether the rows record the lengths of their sequences."""
    return bool(with_role(columns_of(chunk.table), SEQ_LENGTHS))


def _without_padding(chunk: Chunk, columns: list[Column], lengths: Ragged) -> Chunk:
    rows = np.arange(chunk.table.num_rows)
    arrays = ranges_of(chunk.table, columns, rows, 0, row_totals(lengths))
    table = make_table(arrays | {SEQ_LENGTHS_COLUMN: lengths.to_arrow()})
    return chunk.ending_at(row_totals(lengths)).with_table(with_kept(table, kept_in(chunk.table)))


def _as_sequences(chunk: Chunk, columns: list[Column], lengths: Ragged) -> Chunk:
    rows, starts, sizes = sequences_of(lengths)
    arrays = ranges_of(chunk.table, columns, rows, starts, sizes)
    kept = of_each_sequence(kept_in(chunk.table), lengths)
    table = with_kept(make_table(arrays), kept)
    return replace(chunk, table=table, places=chunk.places.cut(rows, starts, sizes))
