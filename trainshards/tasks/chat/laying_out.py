"""The steps that pack or pad rows of ids and labels, and lay them out for a trainer."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from trainshards.catalog.records import LONGEST, PLACE, RECORD, records_in
from trainshards.core.arrays import Ragged, narrowed, take_rows
from trainshards.core.chunk import Chunk
from trainshards.core.columns import (
    ATTENTION,
    IGNORED_LABEL,
    LABELS,
    MASK,
    SEQ_LENGTHS_COLUMN,
    columns_of,
    find_column,
    with_columns,
    with_role,
)
from trainshards.core.errors import JobError, UsageError
from trainshards.core.notices import CountNotice
from trainshards.core.sequences import ids_column, row_totals, sequence_lengths
from trainshards.ops.alignment import (
    aligned_columns,
    noting_left_out,
    reject_misaligned,
    require_paddable,
)
from trainshards.ops.origins import compared_with
from trainshards.ops.pack import packed
from trainshards.ops.pad import padded_rows
from trainshards.ops.step import Step
from trainshards.ops.unpack import Unpacking
from trainshards.tasks.chat.kinds import PROMPT_LENGTH, Kind, count_tokens
from trainshards.tasks.chat.layout import (
    IDS,
    UNSHIFTED_LABELS,
    Packs,
    TrainerLayout,
    is_laid_out,
    mask_of_ones,
)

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
            chunk = self._checked(chunk, name)
        if kind is Kind.PAIRS and not self.spec.masks_within_pairs:
            chunk = self._reject_tool_results(chunk)
        if self.is_stored:  # TokenizeChat has counted fresh rows
            for prefix in kind.prefixes:
                chunk = count_tokens(chunk, _trained_flags(chunk.table, prefix))
        if len(kind.ids) == 1 and chunk.table.num_rows:
            chunk = chunk.ending_at(Ragged.from_arrow(chunk.table[kind.ids[0]]).lengths)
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

    def _checked(self, chunk: Chunk, name: str) -> Chunk:
        """Rejects the rows whose ids are missing, too many for `room`, or unlike their labels."""
        require_paddable(find_column(chunk.table, name))
        chunk = reject_misaligned(chunk, name, aligned_columns(chunk.table, name))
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
        rejects = chunk.places.entries(long, reason)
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
        # The ids declare no pad, since the padding here counts as a part of each sequence.
        ids = replace(find_column(chunk.table, IDS.name), pad=None)
        columns = [ids, *aligned_columns(chunk.table, IDS.name)]
        lengths = Ragged.from_arrow(chunk.table[IDS.name]).lengths
        added = (self.spec.unseen_ids - lengths) % (self.pad_multiple or 1)
        arrays = {}
        for column in columns:
            rows = Ragged.from_arrow(chunk.table[column.name])
            if column.role == LABELS:  # or the sequence before would learn to predict the first
                rows = Ragged(np.array(narrowed(rows.values, IGNORED_LABEL)), rows.offsets)
                rows.values[rows.offsets[:-1]] = IGNORED_LABEL
            if self.pad_multiple:
                rows = rows.extended(added, (self.pad_id if column is ids else column.pad) or 0)
            arrays[column] = rows.to_arrow()
        chunk = noting_left_out(chunk.with_table(with_columns(chunk.table, arrays)), columns)
        chunk = chunk.counting(tokens_padded=added.sum())
        length = self.max_length - self.spec.unused_places
        return packed(chunk, IDS.name, length, self.spec.most_sequences)

    def _laid_out(self, chunk: Chunk, kind: Kind) -> Chunk:
        """Makes the final columns, and counts the padding that they add."""
        tokens = sum(len(Ragged.from_arrow(chunk.table[name]).values) for name in kind.ids)
        if self.spec.columns and kind is Kind.CONVERSATIONS:
            chunk = self._for_trainer(chunk)
        elif self.spec.pair_columns and kind is Kind.PAIRS:
            added = self.spec.pair_columns(chunk.table)
            chunk = chunk.with_table(with_columns(chunk.table, added))
        elif self.fit == "pad":
            for name in kind.ids:
                chunk = self._padded(chunk, name)
        places = sum(len(Ragged.from_arrow(chunk.table[name]).values) for name in kind.ids)
        return chunk.counting(tokens_padded=places - tokens)

    def _for_trainer(self, chunk: Chunk) -> Chunk:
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
        made = with_columns(self.spec.table_of(packs, table), entries)
        return compared_with(chunk.with_table(made), table)

    def _padded(self, chunk: Chunk, name: str) -> Chunk:
        """Pads a column of ids, and adds an attention mask, as the pad may be the stop token."""
        table = with_columns(chunk.table, mask_of_ones(name, Ragged.from_arrow(chunk.table[name])))
        ids = replace(find_column(table, name), pad=self.pad_id)
        padded = padded_rows(table, [ids, *aligned_columns(table, name)], self.max_length or 0)
        return chunk.with_table(padded)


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
        made = self.spec.table_of(packs, table)
        if not self.length:  # Unpacking has noted those of packed rows
            chunk = noting_left_out(chunk, [column, *aligned], self.spec.name)
        labelled = Ragged.from_arrow(made[UNSHIFTED_LABELS.name])
        rows = np.flatnonzero(labelled.rows_with(labelled.values != IGNORED_LABEL))
        if len(rows) < made.num_rows:
            chunk = chunk.reporting(_UNTRAINED, made.num_rows - len(rows))
            made = take_rows(made, rows)
        padding = (labelled.lengths - ids.lengths)[rows].sum()
        chunk = compared_with(chunk.ending_at(ids.lengths).with_table(made, rows), table, rows)
        return chunk.counting(tokens_padded=padding)
