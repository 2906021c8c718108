"""WordPiece and Unigram, on text of any script.

A text first becomes symbols. A symbol is a code point of the normalized text, shifted left by two
bits that hold its kind. Most characters give the same one symbol wherever they stand, so a table
serves. The stretches around the others go to the tokenizer's own normalizer.
"""

import functools
import threading
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from trainshards.core.arrays import Array, Ragged, gather_ranges, join_rows, narrowed, offsets_of
from trainshards.kernels.library import indices, loops
from trainshards.kernels.text import batches

# The kinds of symbol. Unigram's mark starts a word, and letters go on with one. A symbol that is
# alone is a word by itself, and a space parts words and is dropped.
MARK, LETTER, ALONE, SPACE = range(4)
IN_STRETCH = -1

_CACHE_PLACES, _CACHE_SIZE = 2**17, 2**21


class Alphabet(Protocol):
    """What a tokenizer's normalizer and pre-tokenizer make of characters.

    Attributes:
        forms: For each code point, its symbol, or `IN_STRETCH`, or 0 if it is not yet known.
    """

    forms: Array

    def learn(self, points: Array) -> None:
        """Fills in the forms of these code points."""

    def symbols_of(self, texts: Sequence[str]) -> Ragged:
        """Normalizes each text as a whole, and gives its symbols."""


class Added(NamedTuple):
    """Added tokens, which are found before the text between them is cut into words.

    Attributes:
        trie: Their bytes or their symbols, from `trie_of`.
        skipped: The ids of those that stay text. They still hide any token that they overlap.
    """

    trie: Array
    skipped: list[int]


class Model(NamedTuple):
    """A tokenizer's model. It is Unigram if it has scores, and else WordPiece.

    Attributes:
        trie: The pieces, from `trie_of`.
        marks: For Unigram, the bits of `marks_of`.
        scores: Minus infinity, the score of each id, and last that of an unknown character.
        unknown: The id of the unknown token.
        longest: The most characters that WordPiece takes as a word.
        local: Holds each thread's cache of words, which the loop writes without the GIL.
        added: The tokens to find in the text's bytes, and those to find in its symbols, or None.
    """

    alphabet: Alphabet
    trie: Array
    marks: Array
    scores: Array
    unknown: int
    longest: int
    local: threading.local
    added: tuple[Added | None, Added | None] = (None, None)


def code_points(texts: Collection[str]) -> Ragged:
    """Gives a row of int32 for each text."""
    points = np.frombuffer("".join(texts).encode("utf-32-le"), "<i4")
    return Ragged.from_lengths(points, list(map(len, texts)))


def trie_of(*roots: tuple[Ragged, Array]) -> Array:
    """Makes a trie of pieces, which are rows of int32 with an id each.

    The first of `roots` goes under node 1. WordPiece has the pieces that go on with a word under 2.

    It is a hash table, since a node may have children all over Unicode. A node is a row of four
    numbers: its parent, or 0 in a free row; the code point that leads to it; bits that rule out
    most children that it lacks; and the id of the piece that ends there, or -1.
    """
    most_nodes = 3 + sum(len(pieces.values) for pieces, _ in roots)
    # Unlike `zeros`, `full` asks for huge pages, which suit a table that is read at random.
    trie = np.full((1 << (most_nodes * 9 // 8).bit_length(), 4), 0, np.int32)
    trie[:3] = -1, 0, 0, -1
    for root, ((points, offsets), ids) in enumerate(roots, 1):
        loops().add_pieces(points.data, indices(offsets), indices(ids), root, trie.data)
    return trie


def marks_of(trie: Array) -> Array:
    """Makes a Bloom filter of a trie's nodes. It fits the processor's cache, where a trie may not.

    A common Chinese character has so many children that its own bits rule out none.
    """
    marks = np.zeros(max(1, len(trie) // 4), np.uint8)
    loops().mark_nodes(trie.data, marks.data)
    return marks


def encode(texts: Ragged, model: Model) -> Ragged:
    """Takes rows of valid UTF-8, and gives their ids in a narrow type."""
    if not hasattr(model.local, "cache"):
        model.local.cache = np.zeros(_CACHE_PLACES, np.int32), np.zeros(_CACHE_SIZE, np.int32)
    parts = [_encode_batch(batch, model) for _, batch in batches(texts)]
    return Ragged.stacked(parts or [_encode_batch(texts, model)])


def _encode_batch(texts: Ragged, model: Model) -> Ragged:
    def encode_sections(sections: Ragged) -> Ragged:
        symbols = _symbols(sections, model.alphabet)
        return _around(model.added[1], symbols, functools.partial(_encode_symbols, model=model))

    return _around(model.added[0], texts, encode_sections)


def _around(added: Added | None, rows: Ragged, encode: Callable[[Ragged], Ragged]) -> Ragged:
    """Gives the added tokens in the rows their ids, and has `encode` do the sections between."""
    if added is None:
        return encode(rows)
    values, offsets = rows
    found = np.empty((len(values), 3), np.int64)  # only the pages that are written take memory
    count = loops().find_pieces(values.data, indices(offsets), added.trie.data, found.data)
    starts, stops, ids = found[:count][~np.isin(found[:count, 2], added.skipped)].T
    if not len(ids):
        return encode(rows)
    # A section ends at a token or at its row's end.
    before = np.searchsorted(starts, offsets)  # the number of tokens before each row
    firsts, lasts = (
        np.insert(stops, before[:-1], offsets[:-1]),
        np.insert(starts, before[1:], offsets[1:]),
    )
    tokens = Ragged.from_lengths(narrowed(ids), np.insert(np.ones_like(ids), before[1:], 0))
    joined = join_rows(encode(gather_ranges(values, firsts, lasts - firsts)), tokens)
    return Ragged(joined.values, joined.offsets[before + np.arange(len(offsets))])


def _encode_symbols(rows: Ragged, model: Model) -> Ragged:
    symbols, bounds = rows
    # With Unigram, each word's mark may take an id of its own.
    ids, offsets = np.empty(2 * len(symbols), np.int32), np.zeros(len(bounds), np.int64)
    most = 2 + np.diff(bounds).max(initial=0)
    paths = np.empty(most), np.empty(most, np.int64)
    scratch = (array.data for array in (*model.local.cache, *paths))
    loops().encode_words(symbols.data, indices(bounds), model, *scratch, ids.data, offsets.data)
    return Ragged(np.array(narrowed(ids[: offsets[-1]])), offsets)


def _symbols(texts: Ragged, alphabet: Alphabet) -> Ragged:
    """Normalizes rows of UTF-8, and gives their symbols."""
    data, bounds = texts
    # Only the pages that are written take memory.
    symbols, offsets = np.empty(len(data), np.int32), np.zeros(len(bounds), np.int64)
    stretches = np.empty((len(data) // 2 + len(bounds), 4), np.int64)
    while True:
        is_new = np.zeros(len(alphabet.forms), np.uint8)
        arrays = (array.data for array in (alphabet.forms, is_new, symbols, offsets, stretches))
        count = loops().look_up_characters(data.data, indices(bounds), *arrays)
        if count >= 0:
            break
        alphabet.learn(np.flatnonzero(is_new.view(bool)))
    looked_up = Ragged(symbols[: offsets[-1]], offsets)
    if not count:
        return looked_up
    starts, stops, firsts, lasts = stretches[:count].T
    distinct = gather_ranges(data, starts, stops - starts).to_binary().dictionary_encode()
    normal = alphabet.symbols_of([text.decode() for text in distinct.dictionary.to_pylist()])
    return _replaced(looked_up, firsts, lasts, normal.take(distinct.indices.to_numpy()))


def _replaced(rows: Ragged, starts: Array, stops: Array, new: Ragged) -> Ragged:
    """Puts a row of `new` in the place of each range of the values. No range is empty."""
    values, offsets = rows
    # The ranges take turns: old values up to the next start, and then a new row.
    firsts, lengths = np.empty((2, 2 * len(starts) + 1), np.int64)
    firsts[::2] = np.append(0, stops)
    lengths[::2] = np.append(starts, len(values)) - firsts[::2]
    firsts[1::2], lengths[1::2] = len(values) + new.offsets[:-1], new.lengths
    joined = gather_ranges(np.concatenate([values, new.values]), firsts, lengths).values
    growth = offsets_of(new.lengths - (stops - starts))
    return Ragged(joined, offsets + growth[np.searchsorted(starts, offsets)])
