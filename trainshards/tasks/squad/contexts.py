"""Tokenizes contexts word by word, and each distinct word once."""

import functools
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from trainshards.core.arrays import Array, Ragged, contiguous, narrowed, offsets_of
from trainshards.tokenizer.encoder import Encoder
from trainshards.tokenizer.trimming import BYTE_LEVEL_SPACE
from trainshards.tokenizer.words import WordCache

_SPACES = [ord(space) for space in " \t\r\n\u202f"]


@dataclass(frozen=True)
class Contexts:
    """A row of `ids` and of `word_starts` for each text. Offsets count characters in the text.

    `word_tokens` gives each word's first token, among the tokens of all texts.
    """

    texts: list[str]
    ids: Ragged
    char_starts: Array
    char_ends: Array
    word_starts: Ragged
    word_ends: Array
    word_tokens: Array


def tokenize_contexts(encoder: Encoder, column: pa.ChunkedArray) -> tuple[Contexts, Array]:
    """Returns the distinct contexts, and each row's place among them."""
    distinct = contiguous(column).dictionary_encode()
    texts = distinct.dictionary.to_pylist()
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
    """For each word, its tokens as triples of an id, a start and an end."""
    words = [word.decode("utf-32-le") for word in utf32]
    # Byte-level BPE marks the start of a word by the space before it.
    spaces = [encoder.is_byte_level and not word[0].isspace() for word in words]
    spaced = [f" {word}" if space else word for space, word in zip(spaces, words, strict=True)]
    owners, ids, starts, stops = encoder.encode_words(spaced).T
    starts, stops = (np.maximum(0, at - np.array(spaces, bool)[owners]) for at in (starts, stops))
    # A token reaches to the next, over what normalising dropped, such as an accent.
    is_last = np.diff(owners, append=-1) != 0
    nexts = np.where(
        is_last, np.array(list(map(len, words)), np.int32)[owners], np.roll(starts, -1)
    )
    # A mark that only starts a word covers no character.
    marks = ["\u2581", BYTE_LEVEL_SPACE] if encoder.stopped_trimming else ["\u2581"]
    is_mark = np.any([ids == encoder.reference.token_to_id(mark) for mark in marks], axis=0)
    ends = np.where(is_mark, starts, np.maximum(nexts, stops))
    triples = np.column_stack([ids, starts, ends]).astype(np.int32).ravel()
    lengths = 3 * np.bincount(owners, minlength=len(words))
    return Ragged.from_lengths(triples, lengths)
