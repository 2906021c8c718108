"""Finds each first answer's first and last token in its context."""

import bisect

import numpy as np
import pyarrow as pa

from trainshards.core.arrays import Array, offsets_of
from trainshards.tasks.squad.contexts import Contexts
from trainshards.tokenizer.encoder import Encoder

NO_ANSWER, MISPLACED = -1, -2


def covering_spans(
    _: Encoder, table: pa.Table, contexts: Contexts, rows: Array
) -> tuple[Array, Array]:
    """The smallest run of tokens that covers the answer's characters."""
    starts, texts = table["answer_start"].to_numpy(), table["answer_text"].to_pylist()
    is_there = np.array(
        [
            start >= 0 and contexts.texts[row][start : start + len(text)].split() == text.split()
            for row, start, text in zip(rows.tolist(), starts.tolist(), texts, strict=True)
        ]
    )
    # Offsets count through all contexts, so that one search serves every question.
    bases = offsets_of([len(text) + 1 for text in contexts.texts])
    shifts = np.repeat(bases[:-1], contexts.ids.lengths)
    starts = bases[rows] + starts * is_there
    ends = np.minimum(starts + [len(text) for text in texts], bases[rows + 1] - 1)
    first = np.searchsorted(np.maximum.accumulate(contexts.char_ends + shifts), starts, "right")
    last = np.searchsorted(np.maximum.accumulate(contexts.char_starts + shifts), ends) - 1
    spans = np.array([first, last]) - contexts.ids.offsets[rows]
    return _marked(spans, is_there & (first <= last) & (starts < ends), table)


def legacy_spans(
    encoder: Encoder, table: pa.Table, contexts: Contexts, rows: Array
) -> tuple[Array, Array]:
    """The first run of tokens like the answer's within its words, or else all of those words."""
    answer_ids, answer_rows, _ = encoder.encode_distinct(table["answer_text"])
    spans, is_there = np.zeros((2, len(rows)), np.int64), np.zeros(len(rows), bool)
    answers = zip(table["answer_start"].to_pylist(), table["answer_text"].to_pylist(), strict=True)
    for number, (row, (start, text)) in enumerate(zip(rows.tolist(), answers, strict=True)):
        if (words := _words_around(contexts, row, start, text)) is None:
            continue
        first, stop = contexts.word_tokens[[words.start, words.stop]].tolist()
        found = contexts.ids.values[first:stop].tolist()
        bounds = answer_ids.offsets[answer_rows[number] :][:2]
        wanted = answer_ids.values[bounds[0] : bounds[1]].tolist()
        for place in range(len(found) if wanted else 0):
            if found[place : place + len(wanted)] == wanted:
                first, stop = first + place, first + place + len(wanted)
                break
        spans[:, number], is_there[number] = (first, stop - 1), True
    return _marked(spans - contexts.ids.offsets[rows], is_there, table)


def _words_around(contexts: Contexts, row: int, start: int, text: str) -> range | None:
    """None if the answer is nowhere within them. A space belongs to the word before it."""
    context, word_starts = contexts.texts[row], contexts.word_starts.values
    low, high = contexts.word_starts.offsets[row : row + 2].tolist()
    first, stop = (
        bisect.bisect(word_starts, at, low, high) for at in (start, start + len(text) - 1)
    )
    if not 0 <= start < len(context) or first == low:
        return None
    words = range(first - 1, stop)
    found = " ".join(context[word_starts[word] : contexts.word_ends[word]] for word in words)
    return words if " ".join(text.split()) in found else None


def _marked(spans: Array, is_there: Array, table: pa.Table) -> tuple[Array, Array]:
    is_impossible = table["is_impossible"].to_numpy().astype(bool)
    first, last = np.where(is_impossible, NO_ANSWER, np.where(is_there, spans, MISPLACED))
    return first, last
