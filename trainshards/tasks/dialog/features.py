"""Tokenizes dialogs for Fengshen's T5: [CTSTART] context [CTEND] [KNSTART] knowledge [KNEND]."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainshards.core.arrays import (
    Array,
    Ragged,
    contiguous,
    join_rows,
    narrowed,
    offsets_of,
    ranks_within,
)
from trainshards.core.chunk import Chunk
from trainshards.core.columns import (
    ATTENTION,
    IGNORED_LABEL,
    LABELS,
    PLAIN,
    RAGGED,
    TOKENS,
    UNKNOWN,
    Column,
    find_column,
    make_table,
    with_columns,
)
from trainshards.core.errors import JobError
from trainshards.core.kept_columns import kept_in, with_kept
from trainshards.ops.step import Preloading, Step
from trainshards.ops.text_checks import count_lost, count_markers, count_unknown, reject_long_words
from trainshards.tasks.dialog.options import DialogOptions
from trainshards.tokenizer.encoder import encoder_for
from trainshards.tokenizer.saved import SavedTokenizer

MARKERS = ("[CTSTART]", "[CTEND]", "[SEP]", "[KNSTART]", "[KNEND]")
_KNOWLEDGE_TYPE = 2
_TURNS_AT_ONCE = 2**19


@dataclass(frozen=True, kw_only=True)
class DialogFeatures(DialogOptions, Step, Preloading):
    """Turns `context`, `knowledge` and `target` into the model's four columns."""

    tokenizer: SavedTokenizer
    eos_token_id: int

    def preload(self) -> None:
        """Loads the tokenizer."""
        encoder_for(self.tokenizer).preload()

    def __call__(self, chunk: Chunk) -> Chunk:
        """Cuts the context on the left and the rest on the right. Rejects an empty context."""
        encoder = encoder_for(self.tokenizer)
        chunk = _without_empty_contexts(chunk.with_table(_normalized(chunk.table)))
        chunk = reject_long_words(chunk, encoder, ["context", "knowledge", "target"])
        if not chunk.table.num_rows:
            return chunk
        context = contiguous(chunk.table["context"])

        def start_of(name: str, most: int) -> tuple[Ragged, int]:
            """Gives the first `most` ids of each text in a column, and the count of all its ids."""
            texts, rows, noted = encoder.encode_distinct(chunk.table[name])
            notices.extend(noted)
            return texts.take(rows, most), texts.lengths[rows].sum()

        def each(value: int) -> Ragged:
            return Ragged.from_matrix(narrowed(np.full((len(context), 1), value)))

        # The rows of a chat repeat its earlier turns, so each distinct turn is tokenized once.
        texts, uses, notices = encoder.encode_distinct(context.flatten(), add_special_tokens=True)
        knowledge, knowledge_read = start_of("knowledge", self.max_knowledge_length - 2)
        target, target_read = start_of("target", self.max_target_length - 1)
        room = self.max_seq_length - 4 - knowledge.lengths  # the four markers
        turns, types = _ends_of_contexts(texts, uses, context.value_lengths().to_numpy(), room)
        ids = self.tokenizer.facts["ids"]
        ct_start, ct_end, _, kn_start, kn_end = (each(ids[marker]) for marker in MARKERS)
        input_ids = join_rows(ct_start, turns, ct_end, kn_start, knowledge, kn_end)
        # [CTSTART] has the type of the token after it, and [CTEND] has type 0.
        first_types = np.append(types.values, np.uint8(0))[types.offsets[:-1], np.newaxis]
        token_types = join_rows(Ragged.from_matrix(first_types), types, each(0))
        token_types = token_types.extended(knowledge.lengths + 2, _KNOWLEDGE_TYPE)
        ones = Ragged(np.ones(len(input_ids.values), np.uint8), input_ids.offsets)
        labels = join_rows(target, each(self.eos_token_id))
        columns = {
            Column("input_ids", "int32", RAGGED, TOKENS): input_ids,
            Column("token_types", "int32", RAGGED, PLAIN, "input_ids", 0): token_types,
            Column("attention_mask", "int8", RAGGED, ATTENTION, "input_ids", 0): ones,
            Column("labels", "int32", RAGGED, LABELS, None, IGNORED_LABEL): labels,
        }
        kept = len(turns.values) + len(knowledge.values) + len(target.values)
        cut = texts.lengths[uses].sum() + knowledge_read + target_read - kept
        table = make_table({column: rows.to_arrow() for column, rows in columns.items()})
        table = with_kept(table, kept_in(chunk.table))
        chunk = count_unknown(chunk, encoder, texts.values, knowledge.values, target.values)
        chunk = count_lost(chunk, encoder, chunk.table["target"])
        chunk = count_markers(chunk, encoder, context.flatten(), contiguous(chunk.table["target"]))
        chunk = chunk.counting(tokens_kept=kept, tokens_cut=cut, tokens_padded=0)
        return chunk.with_table(table).rewritten().noting(*notices)


def is_dialog(columns: Collection[str]) -> bool:
    """Whether rows have the columns of this recipe, whoever made them."""
    return {"token_types", "labels"} <= set(columns)


def default_eos_id(tokenizer: SavedTokenizer) -> int:
    """Gives the EOS id of the model's config, or else the tokenizer's EOS or SEP."""
    named = tokenizer.facts["model"].get("eos_token_id", [])
    named = named if isinstance(named, list) else [named]
    return named[0] if named else tokenizer.id_of("eos", "sep", remedy="Set `eos_token_id`.")


def _ends_of_contexts(
    texts: Ragged, uses: Array, turn_counts: Array, room: Array
) -> tuple[Ragged, Ragged]:
    """Gives the last `room` tokens of each row's turns, and the speaker of each token.

    `texts` has the ids of the distinct turns, and `uses` the index among those of every row's every
    turn. The rows go in batches, which bounds the memory.
    """
    bounds, step = offsets_of(turn_counts), max(1, _TURNS_AT_ONCE // int(turn_counts.max()))
    parts = []
    for start in range(0, len(room), step):
        stop = min(start + step, len(room))
        own_uses = uses[bounds[start] : bounds[stop]]
        parts.append(_last_tokens(texts, own_uses, turn_counts[start:stop], room[start:stop]))
    tokens, types, lengths = map(np.concatenate, zip(*parts, strict=True))
    return Ragged.from_lengths(tokens, lengths), Ragged.from_lengths(types, lengths)


def _last_tokens(
    texts: Ragged, uses: Array, turn_counts: Array, room: Array
) -> tuple[Array, Array, Array]:
    """Does that for one batch. Gives the tokens, their speakers and the length of each row."""
    rows, turns = ranks_within(turn_counts)
    lengths, bounds = texts.lengths[uses], offsets_of(turn_counts)
    ends = offsets_of(lengths)
    later = ends[bounds[1:]][rows] - ends[1:]  # for each turn, the tokens after it in its row
    kept = np.clip(room[rows] - later, 0, lengths)
    tokens = texts.ranges(uses, lengths - kept, kept)
    types = np.repeat((turns % 2).astype(np.uint8), kept)
    return tokens.values, types, np.diff(tokens.offsets[bounds])


def _normalized(table: pa.Table) -> pa.Table:
    """Makes `context` a list of texts and `knowledge` one text, whichever a user's step gave."""
    if "knowledge" not in table.column_names:
        table = table.append_column("knowledge", pa.array([""] * table.num_rows))
    for name in ("context", "knowledge", "target"):
        column = find_column(table, name)
        if column.dtype not in ("string", UNKNOWN) or (name == "target" and column.shape):
            raise JobError(f"Column {name!r} does not hold strings.")
        cells = contiguous(table[name])
        cells = cells.cast(pa.list_(pa.string())) if column.dtype == UNKNOWN else cells
        if name == "context" and not column.shape:
            cells = pa.ListArray.from_arrays(np.arange(len(cells) + 1), cells)
        elif name == "knowledge" and column.shape:
            cells = pc.binary_join(cells, " ")
        shape = RAGGED if name == "context" else ()
        table = with_columns(table, {Column(name, "string", shape): cells})
    return table


def _without_empty_contexts(chunk: Chunk) -> Chunk:
    context = contiguous(chunk.table["context"])
    turns = context.flatten()
    is_shared = pa.types.is_dictionary(turns.type)
    texts = turns.dictionary if is_shared else turns
    has_text = pc.and_(pc.invert(pc.utf8_is_space(texts)), pc.greater(pc.binary_length(texts), 0))
    has_text = has_text.take(turns.indices) if is_shared else has_text
    turn_counts = context.value_lengths().to_numpy()
    flags = Ragged.from_lengths(has_text.to_numpy(zero_copy_only=False), turn_counts)
    return chunk.rejecting(~flags.rows_with(flags.values), "the context is empty")
