"""Finds which of many known texts a record holds, and how much of each.

Each run of five words in a text is a seed, unless it is common. Where a record has a seed, the two
are compared word by word in both directions, past small edits. The result is the weight of the
text's words that were found, so the rest of the record does not count.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainshards.core.arrays import Array, Ragged, offsets_of
from trainshards.kernels.library import indices, loops
from trainshards.kernels.text import batches, single_characters, word_hashes

LEAST_WORDS = 10
"""A record must share so many words with a text. A word of one character counts as half."""

_SEED = 5  # words. The loop has this number built in, and the shift of 13 bits that goes with it.
_MIXER = 0x9E3779B97F4A7C15
_COMMON = 8  # a run of words that more items have is no seed
_SEEDS_PER_BUCKET = 4


class TextIndex(NamedTuple):
    """The texts to search for.

    Attributes:
        words: The hashes of all their words, which `offsets` cuts into texts.
        halves: Each word's size: 1 for a single character, and else 2.
        weights: Each word's share of its text.
        sieve: 64 bits for each bucket, of which each seed sets two. Most lookups end here.
        buckets: The number of each bucket's first seed.
        seeds: Three numbers for each: some bits of its hash, its last word's place, and its text.
    """

    words: Array
    offsets: Array
    halves: Array
    weights: Array
    sieve: Array
    buckets: Array
    seeds: Array


def are_long_enough(texts: Ragged) -> Array:
    """Takes rows of UTF-8, and flags those that have enough words to be searched for."""
    flags = np.zeros(len(texts.lengths), bool)
    for first, batch in batches(texts):
        words = word_hashes(batch)
        halves = np.diff(offsets_of(_halves(words.values))[words.offsets])
        flags[first : first + len(halves)] = halves >= 2 * LEAST_WORDS
    return flags


def index_texts(texts: Ragged, items: Array, groups: Array) -> TextIndex:
    """Indexes rows of UTF-8 that are long enough.

    Each belongs to an item and that to a group, whose numbers never fall. A word weighs 1 / n², if
    n items of its group share a run of five words around it. So an item is told by what is its own.
    """
    words, offsets = word_hashes(texts)
    text_of = np.repeat(np.arange(len(items), dtype=np.uint32), np.diff(offsets))
    hashes, ends = _sorted_runs(words, text_of)
    uses = np.zeros(len(words), np.int32)  # of the run that ends at each word
    uses[ends] = _uses(hashes, items[text_of[ends]], groups[text_of[ends]])

    # The rarest runs of a text are seeds in any case, or a template would hide its items.
    rarest = np.minimum.reduceat(np.where(uses, uses, len(items)), offsets[:-1])
    is_seed = (uses <= np.maximum(rarest, _COMMON)[text_of])[ends] & _starts(hashes, text_of[ends])
    hashes, ends = hashes[is_seed], ends[is_seed]
    table = _table(hashes, ends, text_of[ends])
    del hashes, ends  # each array takes tens of megabytes for a large suite

    for _ in range(_SEED - 1):  # a run's count spreads from its last word to the others
        uses[:-1] = np.maximum(uses[:-1], uses[1:])
    halves = _halves(words)
    weights = halves / uses.astype(np.float32) ** 2
    weights /= np.add.reduceat(weights, offsets[:-1])[text_of]
    return TextIndex(words, offsets, halves, weights, *table)


def overlaps(index: TextIndex, records: Ragged, least: float) -> list[tuple[int, int, float]]:
    """Takes rows of UTF-8. Lists each record and text, with the share found if that is `least`."""
    arrays = [array.data for array in index]
    marks, progress = np.zeros(len(index.words), np.uint8), np.zeros(3 * len(index.offsets))
    rules = _MIXER, 2 * LEAST_WORDS, least, marks.data, progress.data
    found, before = [], 0
    for first, batch in batches(records):
        words, offsets = word_hashes(batch)
        shares = loops().find_overlaps(words.data, indices(offsets), before, *arrays, *rules)
        found += [(first + record, text, share) for (record, text), share in shares.items()]
        before += len(words)
    return found


def _halves(words: Array) -> Array:
    is_single = pc.is_in(pa.array(words), pa.array(single_characters()))
    return 2 - is_single.to_numpy(zero_copy_only=False).view(np.uint8)


def _sorted_runs(words: Array, text_of: Array) -> tuple[Array, Array]:
    """Gives each run's hash as the loop computes it, and its last word's place, sorted by both."""
    keys = words.copy()
    for back in range(1, _SEED):
        keys[back:] ^= words[:-back] << np.uint64(13 * back)
    keys *= np.uint64(_MIXER)
    ends = np.flatnonzero(text_of[_SEED - 1 :] == text_of[: 1 - _SEED]).astype(np.uint32)
    ends += _SEED - 1
    ends = ends[np.argsort(keys[ends], kind="stable")]
    return keys[ends], ends


def _uses(hashes: Array, items: Array, groups: Array) -> Array:
    """Counts for each of the sorted runs how many items of its group have it."""
    runs = np.cumsum(_starts(hashes, groups), dtype=np.int32)
    return np.bincount(runs[_starts(hashes, items)]).astype(np.int32)[runs]


def _starts(*columns: Array) -> Array:
    """Flags the rows that differ from the row before."""
    flags = np.ones(len(columns[0]), bool)
    flags[1:] = np.any([column[1:] != column[:-1] for column in columns], axis=0)
    return flags


def _table(hashes: Array, ends: Array, texts: Array) -> tuple[Array, Array, Array]:
    """Makes the sieve, the buckets and the seeds, from seeds that are sorted by their hashes."""

    def bits_from(lowest: int) -> Array:
        return (hashes >> np.uint64(lowest)).astype(np.uint32)

    count = 4096 + len(hashes) // _SEEDS_PER_BUCKET
    bucket_of = (bits_from(32).astype(np.int64) * count) >> 32
    sieve = np.zeros(count, np.uint64)
    for lowest in (20, 26):
        np.bitwise_or.at(
            sieve,
            bucket_of,
            np.left_shift(1, bits_from(lowest) & 63, dtype=np.uint64, casting="unsafe"),
        )
    buckets = offsets_of(np.bincount(bucket_of, minlength=count)).astype(np.uint32)
    return sieve, buckets, np.column_stack([bits_from(16), ends, texts]).reshape(-1)
