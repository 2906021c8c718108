"""The step from rows of conversations to rows of ids and labels."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainshards.catalog.records import with_records
from trainshards.core.arrays import Array, Ragged, narrowed
from trainshards.core.chunk import Chunk, with_ends
from trainshards.core.columns import IGNORED_LABEL, Column, columns_of, find_column, make_table
from trainshards.core.display import one_line
from trainshards.core.errors import BadRecordError, JobError
from trainshards.core.hashing import hash_of
from trainshards.core.kept_columns import with_kept
from trainshards.core.notices import CountNotice
from trainshards.formats.parquet.nesting import messages_as_text
from trainshards.ops.step import Preloading, Step
from trainshards.ops.text_checks import count_unknown
from trainshards.tasks.chat.conversation import Conversation
from trainshards.tasks.chat.kinds import (
    ANSWER,
    IS_GOOD,
    PROMPT,
    PROMPT_LENGTH,
    Kind,
    count_tokens,
    id_and_label_columns,
)
from trainshards.tasks.chat.options import LengthOptions, MaskOptions
from trainshards.tasks.chat.reading.parser import COLUMNS, LABEL, REFERENCE, conversation_of
from trainshards.tasks.chat.rendering.renderer import (
    RENDER_NOTICES,
    Rendered,
    require_drops_allowed,
)
from trainshards.tasks.chat.rendering.template import ChatTemplate
from trainshards.tasks.chat.tokenizing.encoder import ChatEncoder, Sequences, chat_encoder
from trainshards.tasks.chat.tokenizing.lengths import LENGTH_NOTICES, Limit
from trainshards.tokenizer.saved import SavedTokenizer

_READ = (*COLUMNS, LABEL.name, REFERENCE.name)
_CHARACTERS_PER_PIECE = 2**22
_ROWS_TOGETHER = 512
_WITH_TOKENS, _NO_REFERENCE = "records_with_special_tokens", "prompts_without_answer"
_LONG_REFERENCE = "answers_of_several_lines"
_NOTICES = {
    **RENDER_NOTICES,
    **LENGTH_NOTICES,
    _WITH_TOKENS: "Warning: special tokens in a message stay text, so the model sees their pieces, "
    "and they open no turn. Records that have some: {total}. `special_tokens` "
    "names those that are meant as tokens.",
    _NO_REFERENCE: "Warning: some prompts have no reference answer, so a reward cannot compare "
    "with one. Prompts: {total}.",
    _LONG_REFERENCE: "Warning: some reference answers have several lines, as worked solutions do. "
    "A reward that compares results needs the bare result. Prompts: {total}.",
}


@dataclass
class _Batch:
    """Consecutive rows of a chunk, rendered. Its dicts count the rows from the batch's first.

    Attributes:
        hashes: For each conversation, the hashes of its first question and of its last row's text.
    """

    rows: range
    kind: Kind
    conversations: dict[int, Conversation] = field(default_factory=dict)
    rendered: dict[int, Rendered] = field(default_factory=dict)
    rejects: dict[int, str] = field(default_factory=dict)
    hashes: dict[int, tuple[int, int]] = field(default_factory=dict)


@dataclass(frozen=True)
class ChatEncoding(Step, Preloading):
    """The work of `TokenizeChat`. Other columns are copied to each row of their conversation."""

    tokenizer: SavedTokenizer
    template: ChatTemplate
    masks: MaskOptions
    limits: LengthOptions
    backend: str = field(compare=False)

    def preload(self) -> None:
        """Loads the tokenizer, and compiles the template."""
        encoder = chat_encoder(self.tokenizer, self.template, self.masks, self.backend)
        encoder.spans.preload(self.backend)

    def __call__(self, chunk: Chunk) -> Iterator[Chunk]:
        """Yields pieces of bounded size, since a template may repeat a conversation many times."""
        encoder = chat_encoder(self.tokenizer, self.template, self.masks, self.backend)
        keeps_input = self.limits.too_long == "drop_turns"
        for index, batch, is_last in with_ends(_batches(chunk.table, encoder, keeps_input)):
            table = chunk.table[batch.rows.start : batch.rows.stop]
            piece = chunk.piece(index, is_last).with_table(table, np.array(batch.rows))
            yield self._encoded(piece, batch, encoder)

    def _encoded(self, chunk: Chunk, batch: _Batch, encoder: ChatEncoder) -> Chunk:
        """Tokenizes a batch, applies the length limit, and counts what happened."""
        self._check_drops(chunk, batch)
        rows = encoder.encode([one.rows for one in batch.rendered.values()], list(batch.rendered))
        rejects, counts = batch.rejects, Counter[str]()
        if self.limits.max_length:
            limit = Limit(self.limits.max_length, rejects, counts)
            rows = self._limited(rows, limit, batch, encoder)
        if batch.kind is Kind.PAIRS:
            rows = _with_one_prompt(rows, rejects)
        chunk, rows = _rejecting(chunk, rows, rejects)
        kept = [owner for owner in batch.rendered if owner not in rejects]
        counts.update(name for owner in kept for name in batch.rendered[owner].counts)
        if batch.kind is Kind.PROMPTS:
            references = [batch.conversations[n].reference or "" for n in kept]
            counts[_NO_REFERENCE] = references.count("")
            counts[_LONG_REFERENCE] = sum("\n" in one.strip() for one in references)
        counts = +counts  # without the zeros, which need no notice
        chunk = count_unknown(chunk, encoder.spans.encoder, rows.ids.values)
        chunk = count_tokens(chunk, rows.is_trained).counting(**counts)
        counted = (CountNotice(text, name) for name, text in _NOTICES.items() if name in counts)
        chunk = chunk.noting(*encoder.notices, *counted)
        return _with_rows(chunk, rows, batch)

    def _check_drops(self, chunk: Chunk, batch: _Batch) -> None:
        """Raises JobError if the template dropped something that the user has not allowed."""
        first_rows = {n: row for row, one in reversed(batch.rendered.items()) for n in one.counts}
        files = {n: one_line(chunk.places.reject(row, "").source) for n, row in first_rows.items()}
        is_for_rl = batch.kind is Kind.PROMPTS
        dropper = "The trainer for RL, or the chat template," if is_for_rl else "The chat template"
        require_drops_allowed(files, self.masks.allow_dropping, dropper)

    def _limited(
        self, rows: Sequences, limit: Limit, batch: _Batch, encoder: ChatEncoder
    ) -> Sequences:
        if batch.kind is Kind.PROMPTS:
            if self.limits.too_long != "reject":
                raise JobError("A prompt for RL is never shortened, so leave `too_long` out.")
            return limit.reject(rows, "the prompt", "raise `max_length`")
        if self.limits.too_long == "reject":
            return limit.reject(rows)
        if self.limits.too_long == "cut":
            return limit.cut(rows, batch.kind is Kind.PAIRS, encoder.turn_ids)
        keeps_the_end = batch.kind is not Kind.CONVERSATIONS or self.masks.train_on == "last"
        return limit.drop_turns(rows, batch.conversations, encoder, keeps_the_end)


def _kind_of(table: pa.Table) -> Kind:
    """Tells from the columns of `ReadChats` what its rows are. Raises JobError for mixed kinds."""
    if REFERENCE.name in table.column_names:
        return Kind.PROMPTS
    if LABEL.name in table.column_names:
        return Kind.LABELLED
    if "rejected" not in table.column_names or pa.types.is_null(table["rejected"].type):
        return Kind.CONVERSATIONS
    pair_count = pc.sum(pc.greater(pc.binary_length(table["rejected"]), 0)).as_py() or 0
    if 0 < pair_count < table.num_rows:
        raise JobError(
            "The input has both preference pairs and plain conversations, whose columns differ.\n"
            "Run the job for each kind apart, or set `task=sft` to train on the chosen answers."
        )
    return Kind.PAIRS if pair_count else Kind.CONVERSATIONS


def _batches(table: pa.Table, encoder: ChatEncoder, keeps_input: bool) -> Iterator[_Batch]:
    """Renders the rows of a table, in batches of bounded size.

    Only `keeps_input` and prompts for RL keep the conversations themselves, since so many small
    objects slow the garbage collector.
    """
    if find_column(table, "messages").describe() != "string":
        raise JobError("Column 'messages' must hold each conversation as JSON text.")
    absent, kind = pa.nulls(table.num_rows, pa.string()), _kind_of(table)
    columns = [table[name] if name in table.column_names else absent for name in _READ]
    first, size, batch = 0, 0, _Batch(range(0), kind)
    for row, found in enumerate(_rendered(columns, kind, encoder)):
        if size > _CHARACTERS_PER_PIECE:
            yield replace(batch, rows=range(first, row))
            first, size, batch = row, 0, _Batch(range(0), kind)
        if isinstance(found, BadRecordError):
            batch.rejects[row - first] = str(found)
            continue
        read, conversation, rendered = found
        if conversation is not read and conversation != read:
            rendered = rendered._replace(counts=rendered.counts | {_WITH_TOKENS})
        batch.rendered[row - first] = rendered
        texts = list(map("".join, rendered.rows))
        batch.hashes[row - first] = hash_of(read.first_question), hash_of(texts[-1])
        if keeps_input or kind is Kind.PROMPTS:
            batch.conversations[row - first] = conversation
        size += sum(map(len, texts))
    yield replace(batch, rows=range(first, table.num_rows))


def _rendered(
    columns: list[pa.Array], kind: Kind, encoder: ChatEncoder
) -> Iterator[tuple[Conversation, Conversation, Rendered] | BadRecordError]:
    """Yields each row's conversation as it is read, as `hidden` makes it, and as it is rendered.

    A row that is to be rejected gives the error instead.
    """
    for first in range(0, len(columns[0]), _ROWS_TOGETHER):
        block = [one[first : first + _ROWS_TOGETHER] for one in columns]
        may_hide = _may_hold_tokens(block[: len(COLUMNS)], encoder)
        found: list[tuple[Conversation, Conversation] | BadRecordError] = []
        for hides, *cells in zip(may_hide, *(one.to_pylist() for one in block), strict=True):
            try:
                read = conversation_of(*cells)
                found.append((read, encoder.hidden(read) if hides else read))
            except BadRecordError as error:
                found.append(error)
        sound = [one for one in found if isinstance(one, tuple)]
        if kind is Kind.PROMPTS:
            results = encoder.render_prompts(sound)
        else:
            results = encoder.render_all([hidden for _, hidden in sound])
        for one in found:
            if isinstance(one, BadRecordError):
                yield one
            else:
                result = next(results)
                yield result if isinstance(result, BadRecordError) else (*one, result)


def _may_hold_tokens(columns: list[pa.Array], encoder: ChatEncoder) -> list[bool]:
    """Flags the rows whose JSON may hold a special token, so that the others need no search."""
    # JSON's escapes may spell a token too. Each pattern by itself starts with one character, as a
    # rule, and RE2 then searches many times faster.
    patterns = encoder.spans.pattern, r"\\(?:u[0-9a-fA-F]{2}[1-9a-fA-F]|u00[2-7]|/)"
    matches = (
        pc.match_substring_regex(column, pattern).fill_null(False)
        for column in columns
        for pattern in patterns
    )
    return np.logical_or.reduce([np.asarray(one) for one in matches]).tolist()


def _with_one_prompt(rows: Sequences, rejects: dict[int, str]) -> Sequences:
    """Makes both sides of each pair trained from the same token on, and rejects equal sides.

    A token that spans the border between prompt and answer may differ between the sides.
    """
    bounds, ids = rows.ids.offsets.tolist(), rows.ids.values
    is_trained = rows.is_trained.values.copy()
    for pair, owner in enumerate(rows.owners[::2].tolist()):
        chosen, rejected = (slice(*bounds[row : row + 2]) for row in (2 * pair, 2 * pair + 1))
        shared = min(len(ids[chosen]), len(ids[rejected]))
        differs = np.flatnonzero(ids[chosen][:shared] != ids[rejected][:shared])
        if not len(differs) and len(ids[chosen]) == len(ids[rejected]):
            rejects[owner] = "the two sides of the pair are equal in all the tokens that are kept"
            continue
        firsts = [int(is_trained[side].argmax()) for side in (chosen, rejected)]
        start = min(*firsts, *differs[:1].tolist())
        for side, first in zip((chosen, rejected), firsts, strict=True):
            is_trained[side][start:first] = True
    return rows._replace(is_trained=Ragged(is_trained, rows.ids.offsets))


def _rejecting(chunk: Chunk, rows: Sequences, rejects: dict[int, str]) -> tuple[Chunk, Sequences]:
    """Lists each rejected record once, and leaves out all its rows, also those that were fine."""
    if not rejects:
        return chunk, rows
    ordinals = chunk.places.record_ordinals()
    firsts = {ordinals[row]: row for row in sorted(rejects, reverse=True)}
    bad_rows = sorted(firsts.values())
    listed = chunk.places.entries(bad_rows, [rejects[row] for row in bad_rows])
    is_kept = ~np.isin(ordinals[rows.owners], list(firsts))
    return replace(chunk, rejects=chunk.rejects + listed), rows.taken(np.flatnonzero(is_kept))


def _with_rows(chunk: Chunk, rows: Sequences, batch: _Batch) -> Chunk:
    """Replaces the conversations with their rows. The two sides of a pair become one row."""
    sides = 2 if batch.kind is Kind.PAIRS else 1
    owners, columns = rows.owners[::sides], dict[Column, pa.Array]()
    for number, prefix in enumerate(batch.kind.prefixes):
        side = rows.taken(np.arange(number, len(rows.owners), sides)) if sides > 1 else rows
        ids = narrowed(side.ids.values, IGNORED_LABEL)
        labels = np.where(side.is_trained.values, ids, ids.dtype.type(IGNORED_LABEL))
        id_column, label_column = id_and_label_columns(prefix)
        columns[id_column] = side.ids.to_arrow()
        columns[label_column] = Ragged(labels, side.ids.offsets).to_arrow()
    if batch.kind is Kind.LABELLED:
        columns[IS_GOOD] = chunk.table[LABEL.name].take(owners)
    if batch.kind is Kind.PROMPTS:  # as TRL's GRPOTrainer reads them
        prompts = [batch.conversations[owner] for owner in owners.tolist()]
        columns[PROMPT] = pa.array([messages_as_text(one.messages) for one in prompts], pa.string())
        columns[ANSWER] = pa.array([one.reference for one in prompts], pa.string())
        columns[PROMPT_LENGTH] = pa.array(rows.ids.lengths, pa.int32())
    others = {c: chunk.table[c.name] for c in columns_of(chunk.table) if c.name not in _READ}
    chunk = chunk.with_table(with_kept(make_table(columns), others, owners), owners)
    return with_records(chunk, _entries(rows, batch, sides)) if len(owners) else chunk


def _entries(rows: Sequences, batch: _Batch, sides: int) -> Array:
    """Makes each row's entry for the side file of records.

    That is two hashes, the row's place among those of its record, and the longest one's length.
    """
    owners = rows.owners[::sides]
    hashes = np.array([batch.hashes[owner] for owner in owners.tolist()], np.uint64)
    longest = np.zeros(len(batch.rows), np.int64)
    np.maximum.at(longest, rows.owners, rows.ids.lengths)
    places = np.arange(len(owners)) - np.searchsorted(owners, owners)
    return np.column_stack([hashes.view(np.int64), places, longest[owners]])
