"""Packs or pads rows of ids and labels, and gives them the columns that a trainer reads."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from trainshards.catalog.records import LONGEST, PLACE, RECORD, records_in
from trainshards.core.arrays import Array, Ragged, join_rows, narrowed, take_rows
from trainshards.core.chunk import Chunk
from trainshards.core.columns import (
    ATTENTION,
    IGNORED_LABEL,
    RAGGED,
    SEQ_ENDS,
    SEQ_LENGTHS_COLUMN,
    SEQ_NUMBERS,
    SEQ_STARTS,
    SHIFTED_MASK,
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
from trainshards.core.sequences import row_totals
from trainshards.formats.base import Format
from trainshards.formats.parquet import Parquet
from trainshards.ops.alignment import aligned_columns, noting_left_out
from trainshards.ops.pack import packed
from trainshards.ops.pad import Pad, padded_column
from trainshards.ops.unpack import Unpacking
from trainshards.tasks.chat.kinds import Kind, id_and_label_columns
from trainshards.tasks.chat.prompts import ANSWER, PROMPT_LENGTH

Arrays = dict[Column, pa.Array]
IDS, UNSHIFTED_LABELS = id_and_label_columns()
_TOKENS_PER_PIECE = 2**23
_LAID_OUT = (
    "The input's rows are laid out for a trainer already.\nRun chat without --for and --fit, and "
    "start from that output, which can be laid out for any trainer."
)


class Packs(NamedTuple):
    """Rows without padding. One that is not packed holds a single sequence.

    Attributes:
        labels: Unshifted, for each of the ids.
        length: The trainer's sequence length.
    """

    ids: Ragged
    labels: Array
    seq_lengths: Ragged
    is_packed: bool
    length: int
    pad_id: int

    def shifted_labels(self) -> Array:
        """Each token's label is the next one's. The last of a sequence has none."""
        labels = np.roll(self.labels, -1)
        labels[np.cumsum(self.seq_lengths.values) - 1] = IGNORED_LABEL
        return labels

    def labels_within_sequences(self) -> Array:
        """Unshifted. A sequence's first token has none, as the one before would be taught it."""
        labels = self.labels.astype(np.int32)
        labels[np.cumsum(self.seq_lengths.values) - self.seq_lengths.values] = IGNORED_LABEL
        return labels

    def as_they_are(self, values: dict[Column, Array]) -> Arrays:
        """Columns with a value for each id."""
        return {column: Ragged(one, self.ids.offsets).to_arrow() for column, one in values.items()}

    def padded(self, values: dict[Column, Array], width: int) -> Arrays:
        """The same, each filled up with its pad."""
        arrays: Arrays = {}
        for column, one in values.items():
            declared = replace(column, pad=self.pad_id) if column.role == TOKENS else column
            arrays |= padded_column(declared, one, self.ids.offsets[:-1], self.ids.lengths, width)
        return arrays


@dataclass(frozen=True)
class TrainerLayout:
    """What a trainer reads.

    Attributes:
        format: With the file names and sizes that it needs.
        fits: The values of `fit` that it takes, the usual one first.
        columns: Makes its columns. None leaves them as they are.
        padded_fits: Those with which it gets padding.
        kinds: The kinds of rows that it takes.
        prompts: Gives prompts for RL its columns. None leaves them as they are.
        masks_within_pairs: Whether it can leave a tool's result within a pair's side untrained.
        unseen_ids: How many of a packed sequence's ids it takes off, before the model sees them.
        unused_places: How much shorter than its sequence length a row must be.
        most_sequences: In a packed row.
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
        """The table's kept columns. Raises JobError if the trainer would fail on them."""
        kept = kept_in(table)
        if kept and not self.takes_kept:
            raise JobError(
                f"{self.name} puts every column in its batches, and would fail on "
                f"{next(iter(kept)).name!r}. Make the rows without `keep`."
            )
        return kept

    def pads(self, fit: str | None) -> bool:
        """Whether it gets padding with this `fit`, or with its usual one."""
        return (fit or self.fits[0]) in self.padded_fits


ANY_TRAINER = TrainerLayout("any trainer", Parquet(), ("none", "pack", "pad"), kinds=tuple(Kind))


@dataclass(frozen=True)
class ChatLayout:
    """Lays out the rows of `chat`, fresh or stored. No sequence is cut, or gains a trained token.

    Attributes:
        trainer: The name by which the user chose `wanted`.
        pad_multiple: What the length of each sequence of a pack is padded to a multiple of.
        is_stored: Whether the rows come from an output, and so may be packed or padded already.
        others: The trainers that the user could have chosen, by name.
    """

    trainer: str | None
    wanted: TrainerLayout = field(compare=False)
    fit: str
    max_length: int | None
    pad_id: int | None
    pad_multiple: int | None = None
    is_stored: bool = field(default=False, compare=False)
    others: Mapping[str, TrainerLayout] = field(default_factory=dict, compare=False)

    def __post_init__(self) -> None:
        name, fits = self.wanted.name, self.wanted.fits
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
        if self.pad_multiple and (
            (self.max_length or 0) % self.pad_multiple or (self.room or 0) < 2
        ):
            raise UsageError("`max_length` must be a multiple of `pad_multiple`, and above it")

    def unused(self) -> Iterator[tuple[str, str]]:
        """Leaves `pad_multiple` out of the fingerprint while it is off."""
        if not self.pad_multiple:
            yield "pad_multiple", "while it is off"

    @property
    def room(self) -> int | None:
        """The most tokens that a conversation may have."""
        if not self.max_length:
            return None
        seen = self.max_length - self.wanted.unused_places - self.wanted.unseen_ids
        return seen - seen % (self.pad_multiple or 1) + self.wanted.unseen_ids

    @property
    def pads(self) -> bool:
        """Whether it needs a pad id."""
        return self.wanted.pads(self.fit) or bool(self.pad_multiple)

    def __call__(self, chunk: Chunk) -> Iterator[Chunk]:
        """Rejects a row that is too long. Padding makes a chunk larger, so it goes on in pieces."""
        if not chunk.table.num_rows:
            yield chunk
            return
        kind = self._kind_of(chunk.table)
        if kind is Kind.PROMPTS:
            yield self._with_prompts(chunk)
            return
        if self.is_stored:
            chunk = _as_sequences(chunk, kind)
        for name in kind.ids:
            chunk = self._within_room(chunk, name)
        if kind is Kind.PAIRS and not self.wanted.masks_within_pairs:
            chunk = self._without_steps(chunk)
        if self.is_stored:
            chunk = _counted(chunk, kind)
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
        kind = Kind.of(columns_of(table))
        if kind not in self.wanted.kinds:
            takers = " or ".join(name for name, one in self.others.items() if kind in one.kinds)
            tasks = "rl" if Kind.PROMPTS in self.wanted.kinds else "sft"
            raise JobError(
                f"{self.wanted.name} reads no {kind.value}. Choose {takers}, or run chat with "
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
        return self.wanted.prompts(chunk) if self.wanted.prompts else chunk

    def _within_room(self, chunk: Chunk, name: str) -> Chunk:
        find_column(chunk.table, name)
        chunk = chunk.rejecting_nulls([name])
        lengths = Ragged.from_arrow(chunk.table[name]).lengths
        chunk = chunk.rejecting(lengths == 0, "a row is empty")
        if not (self.room and chunk.table.num_rows):
            return chunk
        lengths = Ragged.from_arrow(chunk.table[name]).lengths
        if not self.is_stored:
            return chunk.rejecting(
                lengths > self.room, f"a row is longer than {self.room:,} tokens"
            )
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

    def _without_steps(self, chunk: Chunk) -> Chunk:
        for prefix in Kind.PAIRS.prefixes if chunk.table.num_rows else ():
            labels = Ragged.from_arrow(chunk.table[f"{prefix}labels"])
            is_trained = labels.values != IGNORED_LABEL
            begins = is_trained & ~np.roll(is_trained, 1)
            chunk = chunk.rejecting(
                row_totals(Ragged(begins, labels.offsets)) > 1,
                f"a side of the pair has a tool's result, which {self.wanted.name} would train on",
            )
        return chunk

    def _packed(self, chunk: Chunk) -> Chunk:
        assert self.max_length
        if self.is_stored:  # for a later mixture, whose weights are shares of the records
            entries = records_in(chunk.table)
            count = chunk.table.num_rows if entries is None else (entries[:, PLACE] == 0).sum()
            chunk = chunk.counting(records_packed=count)
        if self.pad_multiple:
            lengths = Ragged.from_arrow(chunk.table[IDS.name]).lengths
            added = (self.wanted.unseen_ids - lengths) % self.pad_multiple
            ids = replace(find_column(chunk.table, IDS.name), pad=self.pad_id)
            longer = {
                replace(one, pad=None) if one is ids else one: _extended(chunk.table, one, added)
                for one in (ids, *aligned_columns(chunk.table, IDS.name))
            }
            chunk = chunk.with_table(with_columns(chunk.table, longer))
            chunk = chunk.counting(tokens_padded=added.sum())
        length = self.max_length - self.wanted.unused_places
        return packed(chunk, IDS.name, length, self.wanted.most_sequences)

    def _laid_out(self, chunk: Chunk, kind: Kind) -> Chunk:
        tokens = sum(len(Ragged.from_arrow(chunk.table[name]).values) for name in kind.ids)
        if self.wanted.columns and kind is Kind.CONVERSATIONS:
            chunk = self._for_trainer(chunk, self.wanted.columns)
        elif self.wanted.pair_columns and kind is Kind.PAIRS:
            added = self.wanted.pair_columns(chunk.table)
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
        seq_lengths = (
            Ragged.from_arrow(table[SEQ_LENGTHS_COLUMN.name])
            if is_packed
            else Ragged.from_matrix(ids.lengths[:, np.newaxis])
        )
        packs = Packs(ids, labels, seq_lengths, is_packed, self.max_length or 0, self.pad_id or 0)
        chunk = noting_left_out(
            chunk, [IDS, UNSHIFTED_LABELS, SEQ_LENGTHS_COLUMN], self.wanted.name
        )
        entries = {RECORD: table[RECORD.name]} if RECORD.name in table.column_names else {}
        made = make_table(columns(packs) | entries)
        return chunk.with_table(with_kept(made, self.wanted.kept_of(table)))

    def _padded(self, chunk: Chunk, name: str) -> Chunk:
        """The pad is often the stop token, so a mask tells them apart."""
        mask = mask_of_ones(name, Ragged.from_arrow(chunk.table[name]))
        pad = Pad(self.max_length or 0, self.pad_id or 0, name, {})
        table = pad(chunk.with_table(with_columns(chunk.table, mask))).table
        return chunk.with_table(table)


def mask_of_ones(name: str, ids: Ragged) -> Arrays:
    """The attention mask of the column of ids with this name, whose rows have no padding."""
    mask = Column(name.replace(IDS.name, "attention_mask"), "int32", RAGGED, ATTENTION, name, 0)
    return {mask: Ragged(np.ones(len(ids.values), np.uint8), ids.offsets).to_arrow()}


def is_laid_out(columns: Sequence[Column]) -> bool:
    """Whether `chat`'s rows have one trainer's own columns, and so cannot be laid out anew."""
    kind = Kind.of(columns)
    if kind is Kind.PROMPTS:
        return ANSWER.name not in (column.name for column in columns)
    if kind is Kind.CONVERSATIONS:
        return bool(with_role(columns, SEQ_STARTS, SEQ_ENDS, SEQ_NUMBERS, SHIFTED_MASK))
    return bool(with_role(columns, ATTENTION))


def _as_sequences(chunk: Chunk, kind: Kind) -> Chunk:
    """Gives stored rows as `chat` had them before it packed or padded them."""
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


def _counted(chunk: Chunk, kind: Kind) -> Chunk:
    """Counts the tokens as TokenizeChat does."""
    tokens = trained = 0
    for prefix in kind.prefixes if chunk.table.num_rows else ():
        values, offsets = Ragged.from_arrow(chunk.table[f"{prefix}labels"])
        is_trained = values != IGNORED_LABEL
        tokens += len(values)
        trained += int(is_trained.sum() - is_trained[offsets[:-1]].sum())
    return chunk.counting(tokens_kept=tokens, tokens_trained=trained, tokens_cut=0, tokens_padded=0)


def _extended(table: pa.Table, column: Column, added: Array) -> pa.Array:
    """Appends so many pads to each row of a column."""
    pads = np.repeat(narrowed(np.array([column.pad or 0])), added.sum())
    rows = Ragged.from_arrow(table[column.name])
    return join_rows(rows, Ragged.from_lengths(pads, added)).to_arrow()
