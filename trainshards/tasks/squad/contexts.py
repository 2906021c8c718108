"""Tokenizes contexts with their offsets, and finds each answer's first and last token in them.

A context is tokenized word by word, so each distinct word goes to the tokenizer only once.
"""

import bisect
import functools
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from trainshards.core.arrays import Array, Ragged, contiguous, narrowed, offsets_of
from trainshards.tasks.squad.word_cache import WordCache
from trainshards.tokenizer.encoder import Encoder
from trainshards.tokenizer.reference import BYTE_LEVEL_SPACE

_SPACES = [ord(space) for space in " \t\r\n\u202f"]

# What stands for the span of a question that is impossible, or whose answer is not at its offset.
NO_ANSWER, MISPLACED = -1, -2


@dataclass(frozen=True)
class Contexts:
    """Tokenized texts. All offsets count characters from the start of their own text.

    Attributes:
        ids: A row of ids for each text.
        char_starts: Where each of all those tokens starts. `char_ends` has where it ends.
        word_starts: A row for each text, of where its words start. `word_ends` is flat.
        word_tokens: The index of each word's first token, among the tokens of all texts.
    """

    texts: list[str]
    ids: Ragged
    char_starts: Array
    char_ends: Array
    word_starts: Ragged
    word_ends: Array
    word_tokens: Array


def tokenize_contexts(encoder: Encoder, column: pa.ChunkedArray) -> tuple[Contexts, Array]:
    """Tokenizes the distinct texts of a column. Also gives each row's index among them."""
    distinct = contiguous(column).dictionary_encode()
    texts = distinct.dictionary.to_pylist()
    # With a space before and after every text, the changes between space and text come in pairs.
    characters = np.frombuffer(" ".join(["", *texts, ""]).encode("utf-32-le"), np.uint32)
    text_starts = 1 + offsets_of([len(text) + 1 for text in texts])
    is_space = np.isin(characters, _SPACES, kind="table")
    starts, ends = (np.flatnonzero(is_space[1:] != is_space[:-1]) + 1).reshape(-1, 2).T
    tokens = _cache_of(encoder).rows_for(characters, starts, ends)
    ids, token_starts, token_ends = tokens.values.reshape(-1, 3).T
    word_tokens, first_words = tokens.offsets // 3, np.searchsorted(starts, text_starts)
    shifts = np.repeat(text_starts[:-1], np.diff(first_words))
    places = np.repeat((starts - shifts).astype(np.int32), np.diff(word_tokens))
    contexts = Contexts(
        texts,
        Ragged(narrowed(np.ascontiguousarray(ids)), word_tokens[first_words]),
        token_starts + places,
        token_ends + places,
        Ragged(starts - shifts, first_words),
        ends - shifts,
        word_tokens,
    )
    return contexts, distinct.indices.to_numpy()


@functools.cache
def _cache_of(encoder: Encoder) -> WordCache:
    return WordCache(functools.partial(_encoded, encoder))


def _encoded(encoder: Encoder, utf32: list[bytes]) -> Ragged:
    """Tokenizes words. Each gives a row of triples: a token's id, its start and its end."""
    words = [word.decode("utf-32-le") for word in utf32]
    # Byte-level BPE marks the start of a word by the space before it.
    spaces = [encoder.is_byte_level and not word[0].isspace() for word in words]
    spaced = [f" {word}" if space else word for space, word in zip(spaces, words, strict=True)]
    owners, ids, starts, stops = encoder.encode_words(spaced).T
    starts, stops = (np.maximum(0, at - np.array(spaces, bool)[owners]) for at in (starts, stops))
    # A token reaches to the next, over what normalising dropped, such as an accent.
    is_last = np.diff(owners, append=-1) != 0
    word_lengths = np.array(list(map(len, words)), np.int32)
    nexts = np.where(is_last, word_lengths[owners], np.roll(starts, -1))
    # A mark that only starts a word covers no character.
    marks = ["\u2581", BYTE_LEVEL_SPACE] if encoder.stopped_trimming else ["\u2581"]
    is_mark = np.any([ids == encoder.reference.token_to_id(mark) for mark in marks], axis=0)
    ends = np.where(is_mark, starts, np.maximum(nexts, stops))
    triples = np.column_stack([ids, starts, ends]).astype(np.int32).ravel()
    lengths = 3 * np.bincount(owners, minlength=len(words))
    return Ragged.from_lengths(triples, lengths)


def covering_spans(table: pa.Table, contexts: Contexts, rows: Array) -> tuple[Array, Array]:
    """Gives the first and last token of the shortest run that covers each answer's characters.

    `rows` has the index of each question's context.
    """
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
    """Gives each answer's first and last token, as transformers 4.57 finds them.

    That is the first run of the answer's own ids within the words at its offset, or else all of
    those words.
    """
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
    """Gives the indices of the words at an answer's offset, or None if it is not within them.

    A space belongs to the word before it.
    """
    context, word_starts = contexts.texts[row], contexts.word_starts.values
    low, high = contexts.word_starts.offsets[row : row + 2].tolist()
    first = bisect.bisect(word_starts, start, low, high)
    stop = bisect.bisect(word_starts, start + len(text) - 1, low, high)
    if not 0 <= start < len(context) or first == low:
        return None
    words = range(first - 1, stop)
    found = " ".join(context[word_starts[word] : contexts.word_ends[word]] for word in words)
    return words if " ".join(text.split()) in found else None


def _marked(spans: Array, is_there: Array, table: pa.Table) -> tuple[Array, Array]:
    """Replaces the spans of impossible and of misplaced answers with NO_ANSWER and MISPLACED."""
    is_impossible = table["is_impossible"].to_numpy().astype(bool)
    first, last = np.where(is_impossible, NO_ANSWER, np.where(is_there, spans, MISPLACED))
    return first, last
