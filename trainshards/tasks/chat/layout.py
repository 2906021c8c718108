"""Packs or pads rows of ids and labels, and makes the columns that a trainer reads."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from trainshards.catalog.records import LONGEST, PLACE, RECORD, records_in
from trainshards.core.arrays import Array, Ragged, take_rows
from trainshards.core.chunk import Chunk
from trainshards.core.columns import (
    ATTENTION,
    IGNORED_LABEL,
    LABELS,
    MASK,
    RAGGED,
    SEQ_LENGTHS_COLUMN,
    TOKENS,
    Column,
    columns_of,
    find_column,
    make_table,
    with_columns,
    with_role,
)
from trainshards.core.errors import JobError, UsageError
from trainshards.core.kept_columns import KeptArrays, kept_in, with_kept
from trainshards.core.notices import CountNotice
from trainshards.core.sequences import ids_column, row_totals, sequence_lengths
from trainshards.formats.base import Format
from trainshards.formats.parquet import Parquet
from trainshards.ops.alignment import aligned_columns, noting_left_out
from trainshards.ops.pack import packed
from trainshards.ops.pad import Pad, padded_column
from trainshards.ops.step import Step
from trainshards.ops.unpack import Unpacking, trainers_columns
from trainshards.tasks.chat.kinds import (
    ANSWER,
    PROMPT_LENGTH,
    Kind,
    count_tokens,
    id_and_label_columns,
)

Arrays = dict[Column, pa.Array]
IDS, UNSHIFTED_LABELS = id_and_label_columns()
_TOKENS_PER_PIECE = 2**23
_LAID_OUT = (
    "The input's rows are laid out for a trainer already.\nRun chat without --for and --fit, and "
    "start from that output, which can be laid out for any trainer."
)

# A batch of only such rows would have a loss of 0 / 0.
_UNTRAINED = CountNotice(
    "Rows left out for having nothing to predict, such as the last token of a cut document: "
    "{total}.",
    "rows_untrained",
)


class Packs(NamedTuple):
    """Rows without padding, from which a trainer makes its columns. Each has one or more sequences.

    Attributes:
        labels: The unshifted label of each id, as one flat array.
        seq_lengths: For each row, the lengths of its sequences.
        length: The trainer's sequence length.
    """

    ids: Ragged
    labels: Array
    seq_lengths: Ragged
    is_packed: bool
    length: int
    pad_id: int

    def shifted_labels(self) -> Array:
        """Gives each token the label of the next one. The last token of a sequence gets none."""
        labels = np.roll(self.labels, -1)
        labels[np.cumsum(self.seq_lengths.values) - 1] = IGNORED_LABEL
        return labels

    def labels_within_sequences(self) -> Array:
        """Gives the unshifted labels, without that of each sequence's first token.

        Otherwise the last token of the sequence before it would be trained to predict it.
        """
        labels = self.labels.astype(np.int32)
        labels[np.cumsum(self.seq_lengths.values) - self.seq_lengths.values] = IGNORED_LABEL
        return labels

    def as_they_are(self, values: dict[Column, Array]) -> Arrays:
        """Cuts each flat array, which has a value for each id, into rows without padding."""
        return {column: Ragged(one, self.ids.offsets).to_arrow() for column, one in values.items()}

    def padded(self, values: dict[Column, Array], width: int) -> Arrays:
        """Cuts each flat array into rows, and pads those to `width` with their column's pad."""
        arrays: Arrays = {}
        for column, one in values.items():
            declared = replace(column, pad=self.pad_id) if column.role == TOKENS else column
            arrays |= padded_column(declared, one, self.ids.offsets[:-1], self.ids.lengths, width)
        return arrays


@dataclass(frozen=True)
class TrainerLayout:
    """What one trainer reads of conversations, pairs and prompts.

    Attributes:
        format: Its file format, set up with the file names and sizes that it needs.
        fits: The values of `fit` that it takes, with its default first.
        columns: Makes its columns from conversations. With None, they stay as they are.
        padded_fits: The values of `fit` with which its rows are padded.
        kinds: The kinds of rows that it takes.
        prompts: Makes its columns from prompts for RL. With None, they stay as they are.
        masks_within_pairs: Whether it can leave a tool's result within a pair's side untrained.
        unseen_ids: How many of a packed sequence's ids it takes off, before the model sees them.
        unused_places: How much shorter than its sequence length a row must be.
        most_sequences: The most sequences that it takes in a packed row.
        masks_by_pad_id: Whether it takes every token with the pad's id for padding.
        pair_columns: Makes the columns that it needs beside a pair's ids and labels.
        takes_kept: Whether it leaves alone the columns that it does not know.
    """

    name: str
    format: Format
    fits: tuple[str, ...]
    columns: Callable[[Packs], Arrays] | None = None
    padded_fits: tuple[str, ...] = ("pad",)
    kinds: tuple[Kind, ...] = (Kind.CONVERSATIONS,)
    prompts: Callable[[Chunk], Chunk] | None = None
    masks_within_pairs: bool = True
    unseen_ids: int = 0
    unused_places: int = 0
    most_sequences: int | None = None
    masks_by_pad_id: bool = False
    pair_columns: Callable[[pa.Table], Arrays] | None = None
    takes_kept: bool = True

    def kept_of(self, table: pa.Table) -> KeptArrays:
        """Gives the table's kept columns. Raises JobError if the trainer would fail on them."""
        kept = kept_in(table)
        if kept and not self.takes_kept:
            raise JobError(
                f"{self.name} puts every column in its batches, and would fail on "
                f"{next(iter(kept)).name!r}. Make the rows without `keep`."
            )
        return kept

    def pads(self, fit: str | None) -> bool:
        """Whether its rows are padded with this `fit`. None stands for its default."""
        return (fit or self.fits[0]) in self.padded_fits


ANY_TRAINER = TrainerLayout("any trainer", Parquet(), ("none", "pack", "pad"), kinds=tuple(Kind))


@dataclass(frozen=True)
class ChatLayout(Step):
    """Lays out the rows of `chat`, fresh or stored. No sequence is cut, or gains a trained token.

    Attributes:
        trainer: The name by which the user chose the trainer.
        spec: What that trainer reads.
        pad_multiple: What the length of each sequence of a pack is padded to a multiple of.
        others: The trainers that the user could have chosen, by name, for an error's advice.
        is_stored: Whether the rows come from an output, and so may be packed or padded already.
    """

    trainer: str | None
    spec: TrainerLayout = field(compare=False)
    fit: str
    max_length: int | None
    pad_id: int | None
    pad_multiple: int | None = None
    others: Mapping[str, TrainerLayout] = field(default_factory=dict, compare=False)
    is_stored: bool = field(default=False, compare=False)

    def __post_init__(self) -> None:
        name, fits = self.spec.name, self.spec.fits
        if self.fit not in fits:
            raise UsageError(f"for {name}, `fit` must be {' or '.join(fits)}, got {self.fit!r}")
        if self.fit != "none" and not self.max_length:
            raise UsageError(
                f"`fit={self.fit}` needs `max_length`"
                if self.trainer is None
                else f"for {name} with `fit={self.fit}`, set `max_length` to its sequence length"
            )
        if self.pad_multiple and self.fit != "pack":
            raise UsageError("`pad_multiple` pads the sequences of a pack, so it needs `fit=pack`")
        length, room = self.max_length or 0, self.room or 0
        if self.pad_multiple and (length % self.pad_multiple or room < 2):
            raise UsageError("`max_length` must be a multiple of `pad_multiple`, and above it")

    def unused(self) -> Iterator[tuple[str, str]]:
        """Yields `pad_multiple` while it is off, so that older outputs keep their fingerprint."""
        if not self.pad_multiple:
            yield "pad_multiple", "while it is off"

    @property
    def room(self) -> int | None:
        """The most tokens that a conversation may have."""
        if not self.max_length:
            return None
        seen = self.max_length - self.spec.unused_places - self.spec.unseen_ids
        return seen - seen % (self.pad_multiple or 1) + self.spec.unseen_ids

    @property
    def pads(self) -> bool:
        """Whether it adds any padding, and so needs a pad id."""
        return self.spec.pads(self.fit) or bool(self.pad_multiple)

    def __call__(self, chunk: Chunk) -> Iterator[Chunk]:
        """Rejects the rows that are too long, and packs, pads and lays out the others.

        Padding makes a chunk larger, so the result comes in pieces.
        """
        kind = self._kind_of(chunk.table)
        if kind is Kind.PROMPTS:
            yield self._with_prompts(chunk)
            return
        if self.is_stored:
            chunk = _as_sequences(chunk, kind)
        for name in kind.ids:
            chunk = self._reject_too_long(chunk, name)
        if kind is Kind.PAIRS and not self.spec.masks_within_pairs:
            chunk = self._reject_tool_results(chunk)
        if self.is_stored:  # TokenizeChat has counted fresh rows
            for prefix in kind.prefixes:
                chunk = count_tokens(chunk, _trained_flags(chunk.table, prefix))
        if self.fit == "pack" and chunk.table.num_rows:
            chunk = self._packed(chunk)
        if not chunk.table.num_rows:
            yield chunk
            return
        rows = np.arange(chunk.table.num_rows)
        step = max(1, _TOKENS_PER_PIECE // (self.max_length or 1)) if self.pads else len(rows)
        spans = (slice(first, first + step) for first in rows[::step].tolist())
        for piece in chunk.divided((chunk.table[span], rows[span]) for span in spans):
            yield self._laid_out(piece, kind)

    def _kind_of(self, table: pa.Table) -> Kind:
        """Tells the kind of the rows. Raises JobError if the trainer or `fit` cannot take it."""
        kind = Kind.of(columns_of(table))
        if kind not in self.spec.kinds:
            takers = " or ".join(name for name, one in self.others.items() if kind in one.kinds)
            tasks = "rl" if Kind.PROMPTS in self.spec.kinds else "sft"
            raise JobError(
                f"{self.spec.name} reads no {kind.value}. Choose {takers}, or run chat with "
                f"`task={tasks}`."
            )
        if kind is not Kind.CONVERSATIONS and self.fit == "pack":
            raise JobError(f"{kind.value.capitalize()} cannot be packed. Set `fit=none`.")
        return kind

    def _with_prompts(self, chunk: Chunk) -> Chunk:
        if self.fit != "none":
            raise JobError("Prompts for RL hold no ids to pad. Set `fit=none`.")
        is_long = chunk.table[PROMPT_LENGTH.name].to_numpy() > (self.room or np.inf)
        chunk = chunk.rejecting(is_long, f"the prompt is longer than {self.room or 0:,} tokens")
        if is_laid_out(columns_of(chunk.table)):
            raise JobError(_LAID_OUT)
        return self.spec.prompts(chunk) if self.spec.prompts else chunk

    def _reject_too_long(self, chunk: Chunk, name: str) -> Chunk:
        """Rejects the rows whose column `name` is null, empty or longer than `room`."""
        find_column(chunk.table, name)
        chunk = chunk.rejecting_nulls([name])
        lengths = Ragged.from_arrow(chunk.table[name]).lengths
        chunk = chunk.rejecting(lengths == 0, "a row is empty")
        if not (self.room and chunk.table.num_rows):
            return chunk
        lengths = Ragged.from_arrow(chunk.table[name]).lengths
        if not self.is_stored:
            reason = f"a row is longer than {self.room:,} tokens"
            return chunk.rejecting(lengths > self.room, reason)
        if (entries := records_in(chunk.table)) is not None:
            lengths = np.maximum(lengths, entries[:, LONGEST])  # a record's rows go together
        reason = (
            f"the conversation is longer than {self.room:,} tokens, and is never cut here; give a "
            "greater length, or shorten it where it is tokenized, with chat's too_long"
        )
        # The conversations of a stored pack share its place, so `rejecting` would take them all.
        long, kept = np.flatnonzero(lengths > self.room), np.flatnonzero(lengths <= self.room)
        if not len(long):
            return chunk
        rejects = tuple(chunk.places.reject(row, reason) for row in long.tolist())
        chunk = replace(chunk, rejects=chunk.rejects + rejects)
        return chunk.with_table(take_rows(chunk.table, kept), kept)

    def _reject_tool_results(self, chunk: Chunk) -> Chunk:
        """Rejects the pairs with an untrained gap in a side, which is a tool's result."""
        reason = f"a side of the pair has a tool's result, which {self.spec.name} would train on"
        for prefix in Kind.PAIRS.prefixes:
            is_trained, offsets = _trained_flags(chunk.table, prefix)
            begins = is_trained & ~np.roll(is_trained, 1)
            chunk = chunk.rejecting(row_totals(Ragged(begins, offsets)) > 1, reason)
        return chunk

    def _packed(self, chunk: Chunk) -> Chunk:
        """Packs whole conversations into rows, after padding each for `pad_multiple`."""
        assert self.max_length
        if self.is_stored:  # for a later mixture, whose weights are shares of the records
            entries = records_in(chunk.table)
            count = chunk.table.num_rows if entries is None else (entries[:, PLACE] == 0).sum()
            chunk = chunk.counting(records_packed=count)
        if self.pad_multiple:
            lengths = Ragged.from_arrow(chunk.table[IDS.name]).lengths
            added = (self.spec.unseen_ids - lengths) % self.pad_multiple
            # The ids declare no pad, since this padding counts as a part of each sequence.
            ids = replace(find_column(chunk.table, IDS.name), pad=None)
            pads = {one: one.pad for one in aligned_columns(chunk.table, IDS.name)}
            longer = {
                one: Ragged.from_arrow(chunk.table[one.name]).extended(added, pad or 0).to_arrow()
                for one, pad in ({ids: self.pad_id} | pads).items()
            }
            chunk = chunk.with_table(with_columns(chunk.table, longer))
            chunk = chunk.counting(tokens_padded=added.sum())
        length = self.max_length - self.spec.unused_places
        return packed(chunk, IDS.name, length, self.spec.most_sequences)

    def _laid_out(self, chunk: Chunk, kind: Kind) -> Chunk:
        """Makes the final columns, and counts the padding that they add."""
        tokens = sum(len(Ragged.from_arrow(chunk.table[name]).values) for name in kind.ids)
        if self.spec.columns and kind is Kind.CONVERSATIONS:
            chunk = self._for_trainer(chunk, self.spec.columns)
        elif self.spec.pair_columns and kind is Kind.PAIRS:
            added = self.spec.pair_columns(chunk.table)
            chunk = chunk.with_table(with_columns(chunk.table, added))
        elif self.fit == "pad":
            for name in kind.ids:
                chunk = self._padded(chunk, name)
        places = sum(len(Ragged.from_arrow(chunk.table[name]).values) for name in kind.ids)
        return chunk.counting(tokens_padded=places - tokens)

    def _for_trainer(self, chunk: Chunk, columns: Callable[[Packs], Arrays]) -> Chunk:
        table, is_packed = chunk.table, self.fit == "pack"
        ids = Ragged.from_arrow(table[IDS.name])
        labels = Ragged.from_arrow(table[find_column(table, UNSHIFTED_LABELS.name).name]).values
        if is_packed:
            seq_lengths = Ragged.from_arrow(table[SEQ_LENGTHS_COLUMN.name])
        else:
            seq_lengths = Ragged.from_matrix(ids.lengths[:, np.newaxis])
        packs = Packs(ids, labels, seq_lengths, is_packed, self.max_length or 0, self.pad_id or 0)
        chunk = noting_left_out(chunk, [IDS, UNSHIFTED_LABELS, SEQ_LENGTHS_COLUMN], self.spec.name)
        entries = {RECORD: table[RECORD.name]} if RECORD.name in table.column_names else {}
        made = make_table(columns(packs) | entries)
        return chunk.with_table(with_kept(made, self.spec.kept_of(table)))

    def _padded(self, chunk: Chunk, name: str) -> Chunk:
        """Pads a column of ids, and adds an attention mask, as the pad may be the stop token."""
        mask = mask_of_ones(name, Ragged.from_arrow(chunk.table[name]))
        pad = Pad(self.max_length or 0, self.pad_id or 0, name, {})
        # Only Pad's table is taken, since its counts would count the tokens a second time.
        table = pad(chunk.with_table(with_columns(chunk.table, mask))).table
        return chunk.with_table(table)


def mask_of_ones(name: str, ids: Ragged) -> Arrays:
    """Makes the attention mask for the column of ids with this name, whose rows have no padding."""
    mask = Column(name.replace(IDS.name, "attention_mask"), "int32", RAGGED, ATTENTION, name, 0)
    return {mask: Ragged(np.ones(len(ids.values), np.uint8), ids.offsets).to_arrow()}


def is_laid_out(columns: Sequence[Column]) -> bool:
    """Whether `chat`'s rows have one trainer's own columns, and so cannot be laid out anew."""
    kind = Kind.of(columns)
    if kind is Kind.PROMPTS:
        return ANSWER.name not in (column.name for column in columns)
    if kind is Kind.CONVERSATIONS:
        return bool(trainers_columns(columns))
    return bool(with_role(columns, ATTENTION))


def _as_sequences(chunk: Chunk, kind: Kind) -> Chunk:
    """Undoes the packing or padding of stored rows. Raises JobError if they are a trainer's own."""
    columns = columns_of(chunk.table)
    masks = with_role(columns, ATTENTION)
    if is_laid_out(columns):
        raise JobError(_LAID_OUT)
    if kind is not Kind.CONVERSATIONS:
        return chunk
    if UNSHIFTED_LABELS.name not in chunk.table.column_names:
        raise JobError("Conversations are laid out with their labels, so add those to `columns`.")
    entries = chunk.table[RECORD.name] if RECORD.name in chunk.table.column_names else None
    stored = chunk.table.num_rows + len(chunk.rejects)
    chunk = Unpacking(None, (), "sequences").sequences(chunk)
    chunk = chunk.counting(records_read=chunk.table.num_rows + len(chunk.rejects) - stored)
    table = chunk.table.drop_columns([mask.name for mask in masks])
    if entries is not None and len(entries) == table.num_rows:  # they were only padded
        table = with_columns(table, {RECORD: entries})
    return replace(chunk, table=table, places=replace(chunk.places, are_pieces=False))


def _trained_flags(table: pa.Table, prefix: str) -> Ragged:
    labels = Ragged.from_arrow(table[f"{prefix}labels"])
    return Ragged(labels.values != IGNORED_LABEL, labels.offsets)


@dataclass(frozen=True)
class TextLayout(Step):
    """Trains every token, unless the rows have labels or a loss mask that say otherwise.

    Attributes:
        trainer: The name by which the user chose the trainer.
        spec: What that trainer reads.
        length: The most ids in a packed row. With None, each sequence gets a row of its own.
        eod_id: The id that ends a document, which also pads the packed rows.
    """

    trainer: str
    spec: TrainerLayout = field(compare=False)
    length: int | None
    eod_id: int | None = None

    def __call__(self, chunk: Chunk) -> Chunk:
        """Takes any padding off, makes the trainer's columns, and counts the padding in those."""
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
        assert self.spec.columns
        made = with_kept(make_table(self.spec.columns(packs)), self.spec.kept_of(table))
        if not self.length:  # Unpacking has noted those of packed rows
            chunk = noting_left_out(chunk, [column, *aligned], self.spec.name)
        labelled = Ragged.from_arrow(made[UNSHIFTED_LABELS.name])
        rows = np.flatnonzero(labelled.rows_with(labelled.values != IGNORED_LABEL))
        untrained = made.num_rows - len(rows)
        if untrained:
            made = take_rows(made, rows)
            chunk = chunk.counting(rows_untrained=untrained).noting(_UNTRAINED)
        padding = (labelled.lengths - ids.lengths)[rows].sum()
        return chunk.with_table(made, rows).counting(tokens_padded=padding)
