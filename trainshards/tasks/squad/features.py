"""Turns questions and their contexts into windows of one length, for extractive models."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainshards.core.arrays import Array, Ragged, contiguous
from trainshards.core.chunk import Chunk, Numbering
from trainshards.core.columns import RAGGED, Column, make_table, require_text, with_columns
from trainshards.core.conventions import with_usual_roles
from trainshards.core.errors import UsageError
from trainshards.core.kept_columns import kept_in, require_free, with_kept
from trainshards.core.notices import Notice
from trainshards.ops.step import Preloading, Step
from trainshards.ops.text_checks import count_markers, count_unknown
from trainshards.tasks.squad.contexts import (
    MISPLACED,
    NO_ANSWER,
    Contexts,
    covering_spans,
    legacy_spans,
    tokenize_contexts,
)
from trainshards.tasks.squad.options import SquadOptions
from trainshards.tasks.squad.windows import LaidOutRows, RowTemplate, Windows, cut_windows
from trainshards.tokenizer.encoder import Encoder, encoder_for
from trainshards.tokenizer.saved import SavedTokenizer

MINDSPORE_NAMES = {
    "attention_mask": "input_mask",
    "token_type_ids": "segment_ids",
    "unique_id": "unique_ids",
}
_FIRST_UNIQUE_ID = 10**9
_TOKENS_PER_PIECE = 2**22
_MOST_BYTES_COPIED = 2**28
_LIKE_ROBERTA = ("roberta", "longformer", "bart")
# Columns that only this step sees: where each question's tokens and its context's lie, and its
# answer's span. As columns, they lose their rows together with a rejected record.
_WORKING = ("question_row", "context_row", "first_token", "last_token")
_READ = ("id", "question", "context", "answers", "answer_text", "answer_start", "is_impossible")
_MASKS = ("attention_mask", "token_type_ids", "p_mask", "is_max_context")
_PER_CONTEXT_TOKEN = {"char_starts": -1, "char_ends": -1, "is_max_context": 0}


@dataclass(frozen=True, kw_only=True)
class SquadFeatures(SquadOptions, Step, Preloading):
    """Turns each question into windows over its context."""

    tokenizer: SavedTokenizer

    @property
    def is_training(self) -> bool:
        """Whether the rows are for training. If not, they also get what decoding needs."""
        return self.mode == "train"

    def __post_init__(self) -> None:
        super().__post_init__()
        encoder, template = self._encoder(), self._template()
        if self.max_query_length + template.size >= self.max_seq_length:
            raise UsageError(
                f"max_seq_length {self.max_seq_length} leaves no room for the context beside "
                f"max_query_length {self.max_query_length} and {template.size} special tokens"
            )
        is_known = encoder.model == "WordPiece" or self.tokenizer.facts["kind"] in _LIKE_ROBERTA
        if self.legacy and (template.pads_left or not is_known):
            raise UsageError(
                "legacy features are reproduced only for BERT's and RoBERTa's tokenizers"
            )

    def preload(self) -> None:
        """Loads the tokenizer."""
        self._encoder().preload()

    def __call__(self, chunk: Chunk) -> Iterator[Chunk]:
        """Yields the windows in chunks of bounded size.

        It rejects an empty question or context, and for training an answer that is misplaced.
        """
        chunk = _without_long_texts(_with_defaults(chunk), self._encoder().cutter.most_bytes)
        if chunk.table.num_rows:
            chunk, questions, contexts = self._prepared(chunk)
        if chunk.table.num_rows and not self.is_training:
            chunk = self._without_too_many_copies(chunk, questions, contexts)
        if not chunk.table.num_rows:
            yield chunk
            return
        table, template = chunk.table, self._template()
        context_rows = table["context_row"].to_numpy()
        questions, windows = self._cut(table, questions, contexts)
        chunk = self._with_counts(chunk, windows, questions)

        def piece(batch: Windows) -> tuple[pa.Table, Array]:
            first_tokens = contexts.ids.offsets[context_rows[batch.questions]] + batch.starts
            rows = template.rows(self.max_seq_length, questions, batch, first_tokens)
            made = self._table(table, contexts, rows, batch)
            return with_kept(made, kept_in(table, _READ), batch.questions), batch.questions

        row_ids = Numbering(self._name("unique_id"), "row", _FIRST_UNIQUE_ID)
        batches = windows.in_batches(1 + _TOKENS_PER_PIECE // self.max_seq_length)
        if not self.is_training:  # each row then has a copy of its context
            sizes = pc.binary_length(table["context"]).to_numpy()
            batches = (one for big in batches for one in big.by_weight(sizes, _MOST_BYTES_COPIED))
        yield from chunk.rewritten().numbering(row_ids).divided(map(piece, batches))

    def _cut(
        self, table: pa.Table, questions: Ragged, contexts: Contexts
    ) -> tuple[Ragged, Windows]:
        """Cuts each question to its limit, and its context into the windows that fit beside it."""
        questions = questions.take(table["question_row"].to_numpy(), self.max_query_length)
        totals = contexts.ids.lengths[table["context_row"].to_numpy()]
        room = self.max_seq_length - self._template().size - questions.lengths
        step = np.full_like(room, self.doc_stride)
        if not self.legacy:  # a stride above the window's length would skip text
            step = np.minimum(step, room)
        return questions, cut_windows(totals, room, step)

    def _without_too_many_copies(
        self, chunk: Chunk, questions: Ragged, contexts: Contexts
    ) -> Chunk:
        """Rejects a question whose windows would hold too many copies of its context.

        Each window has the whole context for decoding, so they grow with the square of its length.
        """
        windows = np.bincount(self._cut(chunk.table, questions, contexts)[1].questions)
        copied = windows * pc.binary_length(chunk.table["context"]).to_numpy()
        reason = (
            f"a copy of the context in each window comes to over {_MOST_BYTES_COPIED >> 20} MiB; "
            "longer windows with a longer stride need fewer"
        )
        return chunk.rejecting(copied > _MOST_BYTES_COPIED, reason)

    def _encoder(self) -> Encoder:
        return encoder_for(self.tokenizer, as_slow=True, finds_special=self.legacy)

    def _template(self) -> RowTemplate:
        return RowTemplate.of(self.tokenizer, self._encoder())

    def _name(self, name: str) -> str:
        return MINDSPORE_NAMES.get(name, name) if self.mindspore_names else name

    def _prepared(self, chunk: Chunk) -> tuple[Chunk, Ragged, Contexts]:
        """Tokenizes, adds the working columns, and rejects the questions that give no row."""
        table, encoder = chunk.table, self._encoder()
        if encoder.model == "WordPiece":  # it goes word by word anyway, so the word cache serves
            asked, question_rows = tokenize_contexts(encoder, table["question"])
            questions, notices = asked.ids, list[Notice]()
        else:
            questions, question_rows, notices = encoder.encode_distinct(table["question"])
        contexts, context_rows = tokenize_contexts(encoder, table["context"])
        first, last = np.full((2, table.num_rows), NO_ANSWER)
        if self.is_training and self.legacy:
            first, last = legacy_spans(encoder, table, contexts, context_rows)
        elif self.is_training:
            first, last = covering_spans(table, contexts, context_rows)
        require_free(kept_in(table), _WORKING)
        working = zip(_WORKING, (question_rows, context_rows, first, last), strict=True)
        table = with_columns(table, {Column(n, "int64"): pa.array(v) for n, v in working})
        chunk = chunk.with_table(table).noting(*notices)
        chunk = _count_unknown(chunk, encoder, questions, contexts)
        if not self.legacy:
            chunk = count_markers(chunk, encoder, table["question"], pa.array(contexts.texts))
        for name, is_bad, reason in (
            ("question_row", questions.lengths == 0, "the question is empty"),
            ("context_row", contexts.ids.lengths == 0, "the context is empty"),
        ):
            chunk = chunk.rejecting(is_bad[chunk.table[name].to_numpy()], reason)
        is_misplaced = chunk.table["first_token"].to_numpy() == MISPLACED
        reason = "the first answer is missing, has no numeric offset, or is not at its offset"
        return chunk.rejecting(is_misplaced, reason), questions, contexts

    def _with_counts(self, chunk: Chunk, windows: Windows, questions: Ragged) -> Chunk:
        """Counts the tokens kept, cut, repeated and padded, and the answers in no window."""
        first, last = (chunk.table[name].to_numpy() for name in ("first_token", "last_token"))
        is_held = np.zeros(len(first), bool)
        is_held[windows.questions[windows.hold(first, last)]] = True
        real = (
            windows.lengths + questions.lengths[windows.questions] + self._template().size
        ).sum()
        kept = windows.tokens_covered() + len(questions.values)
        return chunk.counting(
            tokens_kept=kept,
            tokens_cut=windows.totals.sum() - windows.tokens_covered(),
            tokens_repeated=real - kept,
            tokens_padded=len(windows.starts) * self.max_seq_length - real,
            answers_in_no_window=((first >= 0) & ~is_held).sum(),
            impossible_questions=chunk.table["is_impossible"].to_numpy().sum(),
        )

    def _table(
        self, source: pa.Table, contexts: Contexts, rows: LaidOutRows, batch: Windows
    ) -> pa.Table:
        """Makes the columns for a batch of windows, whose questions are rows of `source`."""

        def of_question(name: str) -> pa.Array:
            return contiguous(source[name]).take(batch.questions)

        first, last = (source[name].to_numpy() for name in ("first_token", "last_token"))
        is_held = batch.hold(first, last)
        is_impossible = of_question("is_impossible").to_numpy(zero_copy_only=False)
        shift = rows.context_starts - batch.starts
        hidden_ids = self._encoder().special_ids if self.legacy else []
        numbers = rows.inputs(contexts.ids.values, hidden_ids) | {
            "cls_index": rows.cls_index,
            "is_impossible": (~is_held if self.is_training else is_impossible).astype(np.uint8),
            "start_positions": np.where(is_held, first[batch.questions] + shift, rows.cls_index),
            "end_positions": np.where(is_held, last[batch.questions] + shift, rows.cls_index),
            "example_index": of_question("example_index").to_numpy(),
            "unique_id": np.zeros(len(shift), np.int64),
        }
        texts = {"qas_id": of_question("id")}
        if not self.is_training:
            numbers["char_starts"] = rows.of_tokens(contexts.char_starts, -1)
            numbers["char_ends"] = rows.of_tokens(contexts.char_ends, -1)
            numbers["is_max_context"] = rows.of_places(batch.is_max_context(), 0)
            texts |= {name: of_question(name) for name in ("context", "answers")}
        columns = dict(self._column(name, values) for name, values in numbers.items())
        columns |= {Column(name, "string"): text for name, text in texts.items()}
        return with_usual_roles(make_table(columns))

    def _column(self, name: str, values: Array) -> tuple[Column, pa.Array]:
        dtype = "int8" if name in _MASKS else "int32"
        if values.ndim == 1:
            dtype = "int64"
            if not self.mindspore_names:
                return Column(name, dtype), pa.array(values)
        # MindSpore's BERT takes single numbers as arrays of one.
        matrix = Ragged.from_matrix(values.reshape(len(values), -1))
        column = Column(self._name(name), dtype, RAGGED)
        if name in _PER_CONTEXT_TOKEN:
            column = replace(column, aligned_with="input_ids", pad=_PER_CONTEXT_TOKEN[name])
        return column, matrix.to_arrow()


def _without_long_texts(chunk: Chunk, most_bytes: int) -> Chunk:
    """Rejects huge texts, since each is held with its offsets and all its windows at once."""
    for name in ("question", "context"):
        is_long = pc.binary_length(chunk.table[name]).to_numpy() > most_bytes
        chunk = chunk.rejecting(is_long, f"the {name} is larger than {most_bytes >> 20} MiB")
    return chunk


def _count_unknown(chunk: Chunk, encoder: Encoder, questions: Ragged, contexts: Contexts) -> Chunk:
    """Counts the unknown tokens in the distinct texts, and the answers that hold one."""
    chunk = count_unknown(chunk, encoder, questions.values, contexts.ids.values)
    rows, first, last = (chunk.table[name].to_numpy() for name in _WORKING[1:])
    is_found = first >= 0
    if encoder.unknown_id is None or not is_found.any():
        return chunk
    unknown = np.flatnonzero(contexts.ids.values == encoder.unknown_id)
    bounds = contexts.ids.offsets[rows[is_found]] + np.array([first, last + 1])[:, is_found]
    before, up_to_end = np.searchsorted(unknown, bounds)
    return chunk.counting(
        answers_found=is_found.sum(), answers_with_unknown=(before < up_to_end).sum()
    )


def _with_defaults(chunk: Chunk) -> Chunk:
    """Adds the columns that a user's own rows may lack: all but `id`, `question` and `context`."""
    table, count = chunk.table, chunk.table.num_rows
    for name in ("id", "question", "context"):
        require_text(table, name)
    optional = {"answers", "answer_text", "answer_start", "is_impossible", "example_index"}
    missing = optional.difference(table.column_names)
    if not missing:
        return chunk
    texts = [""] * count if "answer_text" in missing else table["answer_text"].to_pylist()
    defaults = {
        Column("answer_text", "string"): texts,
        Column("answers", "string"): [json.dumps([text] if text else []) for text in texts],
        Column("answer_start", "int64"): [-1] * count,
        Column("is_impossible", "bool"): [False] * count,
        Column("example_index", "int64"): chunk.places.record_ordinals(),
    }
    added = {c: pa.array(values) for c, values in defaults.items() if c.name in missing}
    numbered = [Numbering("example_index", "record")] if "example_index" in missing else []
    return chunk.with_table(with_columns(table, added)).numbering(*numbered)
