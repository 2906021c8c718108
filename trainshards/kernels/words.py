"""WordPiece and Unigram for plain ASCII, which is most of English and of code.

A text is cut into stretches, each a word with the white space after it. A stretch is plain if the
model knows all of its bytes. The others are left to the caller, who has the tokenizers library.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from trainshards.core.arrays import Array, Ragged, offsets_of
from trainshards.kernels.library import indices, loops

WORD_START = "\0"  # stands for the mark that a Unigram model puts before each word

_CACHED_WORDS = 2**14


class Model(NamedTuple):
    """A tokenizer's model, for ASCII alone. It is Unigram if it has scores, and else WordPiece.

    Attributes:
        symbols: For each byte, what it is normalized to, or 0 if it is not plain.
        is_space: For each symbol, 1 if it parts words and is dropped.
        is_letter: For each symbol, 1 if it joins others in a word. The rest stand alone.
        trie: The pieces, from `trie_of`.
        scores: The score of each id, and last that of an unknown character.
        unknown: The id of the unknown token.
        longest: The most characters that WordPiece takes as a word.
    """

    symbols: Array
    is_space: Array
    is_letter: Array
    trie: Array
    scores: Array
    unknown: int
    longest: int


class PlainIds(NamedTuple):
    """The result of `encode`.

    Attributes:
        rows: For each text, the ids of its plain stretches.
        others: For each other stretch: its start and stop among all the bytes, the number of its
            text, and how many of all the plain ids come before it.
    """

    rows: Ragged
    others: Array


def trie_of(firsts: Mapping[str, int], laters: Mapping[str, int]) -> Array:
    """Makes a trie of the pieces that start a word, under node 0, and of the others, under node 1.

    A node is a row of four numbers: `low`, `high`, `base` and the id of the piece that ends there,
    or -1. For each symbol in `range(low, high)`, its child is node `base + symbol`. Where no piece
    goes on with such a symbol, the child is an empty node.
    """
    pieces = [*firsts, *laters]
    data = np.frombuffer("".join(pieces).encode("ascii"), np.uint8)
    texts = Ragged.from_lengths(data, list(map(len, pieces)))
    lengths = texts.lengths
    # All pieces descend together, one level at a time.
    nodes = np.repeat([0, 1], [len(firsts), len(laters)])
    levels, count = [], 2
    for depth in range(lengths.max(initial=0)):
        rows = np.flatnonzero(lengths > depth)
        symbols = data[texts.offsets[rows] + depth].astype(np.int64)
        parents, which = np.unique(nodes[rows], return_inverse=True)
        low, high = np.full(len(parents), 128), np.zeros(len(parents), np.int64)
        np.minimum.at(low, which, symbols)
        np.maximum.at(high, which, symbols + 1)
        places = count + offsets_of(high - low)
        bases, count = places[:-1] - low, places[-1]
        nodes[rows] = bases[which] + symbols
        levels.append((parents, np.column_stack([low, high, bases])))
    trie = np.tile(np.array([0, 0, 0, -1], np.int32), (count, 1))
    for parents, links in levels:
        trie[parents, :3] = links
    trie[nodes, 3] = [*firsts.values(), *laters.values()]
    trie[:2, 3] = -1  # an empty piece matches nothing
    return trie


def encode(texts: Ragged, model: Model | None) -> PlainIds:
    """Encodes the plain stretches of rows of UTF-8. Without a model, no stretch is plain."""
    data, bounds = texts
    cuts = _stretch_bounds(texts)
    if model is None:
        starts, stops = cuts[:-1], cuts[1:]
        rows = Ragged(np.empty(0, np.int32), np.zeros_like(bounds))
        places = np.zeros_like(starts)
    else:
        symbols = np.frombuffer(data.tobytes().translate(model.symbols.tobytes()), np.uint8)
        others = np.unique(np.searchsorted(cuts, np.flatnonzero(symbols == 0), "right") - 1)
        starts, stops = cuts[others], cuts[others + 1]
        # A plain range goes from a text's start or another stretch's end to the next of either.
        firsts = np.sort(np.concatenate([bounds[:-1], stops]))
        lasts = np.sort(np.concatenate([starts, bounds[1:]]))
        ids, offsets = _encode_ranges(symbols, firsts, lasts, model)
        rows = Ragged(ids, offsets[np.searchsorted(firsts, bounds)])
        places = offsets[np.searchsorted(lasts, starts, "right")]
    owners = np.searchsorted(bounds, starts, "right") - 1
    return PlainIds(rows, np.column_stack([starts, stops, owners, places]))


def _stretch_bounds(texts: Ragged) -> Array:
    """Where each stretch starts, and where the last one ends."""
    data, bounds = texts
    is_space = (data == ord(" ")) | (data == ord("\n"))
    is_start = np.zeros(len(data) + 1, bool)
    # A word that starts beyond ASCII may combine with the space before it.
    is_start[1:-1] = is_space[:-1] & ~is_space[1:] & (data[1:] < 128)
    is_start[bounds] = True
    return np.flatnonzero(is_start)


def _encode_ranges(symbols: Array, starts: Array, stops: Array, model: Model) -> Ragged:
    """Gives a row of ids for each range of normalized text."""
    # With Unigram, each word's mark may take an id of its own.
    ids, offsets = np.empty(2 * len(symbols), np.int32), np.zeros(len(starts) + 1, np.int64)
    cache = np.zeros((_CACHED_WORDS, 4), np.int64)
    most = 2 + (stops - starts).max(initial=0)
    paths = np.empty(most), np.empty((most, 2), np.int32)
    scratch = (array.data for array in (cache, *paths))
    loops().encode_words(
        symbols.data, indices(starts), indices(stops), model, *scratch, ids.data, offsets.data
    )
    return Ragged(ids[: offsets[-1]], offsets)
