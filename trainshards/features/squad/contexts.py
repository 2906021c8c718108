"""Tokenizes contexts word by word, and each distinct word once."""

import array
import weakref
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from trainshards.arrays import Array, Ragged, contiguous, gather_ranges, narrowed, offsets_of
from trainshards.tokenizer.encoder import Encoder

_SPACES = [ord(space) for space in " \t\r\n\u202f"]
_MOST_WORDS_KEPT = 2**19
# For each word in UTF-32: its tokens, as int32 triples of an id, a start and an end.
_known_words: weakref.WeakKeyDictionary[Encoder, dict[bytes, bytes]] = weakref.WeakKeyDictionary()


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
    words = gather_ranges(characters, starts, ends - starts).to_binary().dictionary_encode()
    vocabulary, uses = _tokens_of(encoder, words.dictionary.to_pylist()), words.indices.to_numpy()
    tokens = vocabulary.ranges(uses, 0, vocabulary.lengths[uses])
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


def _tokens_of(encoder: Encoder, words: list[bytes]) -> Ragged:
    if len(known := _known_words.setdefault(encoder, {})) > _MOST_WORDS_KEPT:
        known = _known_words[encoder] = {}
    new = [word for word in words if word not in known]
    texts = [word.decode("utf-32-le") for word in new]
    # Byte-level BPE marks the start of a word by the space before it.
    spaced = [" " * (encoder.is_byte_level and not text[0].isspace()) + text for text in texts]
    word_mark = encoder.reference.token_to_id("\u2581")
    encodings = encoder.encodings(spaced, offsets=True)
    for word, text, given, encoding in zip(new, texts, spaced, encodings, strict=True):
        triples, end, shift = array.array("i"), len(text), len(given) - len(text)
        # From the back, so that a token reaches over what normalising dropped, such as an accent.
        for id, (start, stop) in zip(encoding.ids[::-1], encoding.offsets[::-1], strict=True):
            start = max(0, start - shift)
            triples.extend((start if id == word_mark else max(end, stop - shift), start, id))
            end = start
        known[word] = triples[::-1].tobytes()
    found = [known[word] for word in words]
    return Ragged.from_lengths(
        np.frombuffer(b"".join(found), np.int32), [len(f) // 4 for f in found]
    )
