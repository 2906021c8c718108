"""Chooses the tokens that the model must predict, and hides most of them."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trainshards.core.arrays import Array, narrowed, offsets_of
from trainshards.tasks.bert.options import SPECIAL_TOKENS, BertOptions
from trainshards.tokenizer.encoder import Encoder

_SHARE_MASKED, _SHARE_RANDOM = 0.8, 0.1  # the rest stay as they are


@dataclass(frozen=True)
class Vocabulary:
    """What pairing and masking need of a tokenizer.

    Attributes:
        ids: All ids of the vocabulary in order, in the narrowest type that holds them.
        continues_word: For each id, whether it is a piece such as ##ing.
    """

    cls: int
    sep: int
    mask: int
    ids: Array
    continues_word: Array


@functools.cache
def vocabulary_of(encoder: Encoder) -> Vocabulary:
    """Finds the special ids and the pieces that continue a word, once in each process."""
    ids, prefix = encoder.reference.get_vocab(), encoder.reference.model.continuing_subword_prefix
    continues_word = np.zeros(max(ids.values()) + 1, bool)
    continues_word[[id for piece, id in ids.items() if piece.startswith(prefix)]] = True
    cls, sep, mask = (ids[token] for token in SPECIAL_TOKENS)
    return Vocabulary(cls, sep, mask, narrowed(np.unique(list(ids.values()))), continues_word)


class Predictions(NamedTuple):
    """The tokens to predict, as matrices whose rows are in order of position and padded with 0."""

    positions: Array
    ids: Array
    weights: Array


def mask_rows(
    ids: Array,
    lengths: Array,
    is_text: Array,
    vocabulary: Vocabulary,
    options: BertOptions,
    random: np.random.RandomState,
) -> Predictions:
    """Chooses the tokens to predict, and hides them in the matrix `ids`, in place.

    `lengths` include the special tokens. `is_text` flags the other tokens, which may be chosen.
    """
    quotas = np.rint(lengths * options.masked_lm_prob).astype(np.int64)
    quotas = np.clip(quotas, 1, options.most_predictions)
    continues = None
    if options.do_whole_word_mask:
        continues = vocabulary.continues_word.take(ids) & is_text
        continues[:, 1:] &= is_text[:, :-1]  # a segment may start within a word
    places = _choose(is_text, continues, quotas, random)

    labels, draws = ids.take(places), random.random_sample(len(places))
    shown = np.where(draws < _SHARE_MASKED, ids.dtype.type(vocabulary.mask), labels)
    swapped = np.flatnonzero(draws >= 1 - _SHARE_RANDOM)
    shown[swapped] = vocabulary.ids[random.randint(len(vocabulary.ids), size=len(swapped))]
    ids.put(places, shown)

    row_starts = np.arange(len(ids) + 1) * ids.shape[1]
    counts = np.diff(np.searchsorted(places, row_starts))
    is_used = np.arange(options.most_predictions) < counts[:, np.newaxis]
    positions = np.zeros(is_used.shape, np.min_scalar_type(ids.shape[1] - 1))
    positions[is_used] = places - np.repeat(row_starts[:-1], counts)
    targets = np.zeros(is_used.shape, ids.dtype)
    targets[is_used] = labels
    return Predictions(positions, targets, is_used.astype(np.float32))


def _choose(
    is_text: Array, continues: Array | None, quotas: Array, random: np.random.RandomState
) -> Array:
    """Draws each row's quota of tokens, and gives their sorted indices in the flattened matrix.

    `continues` flags the pieces that go with the one before them. Without it, each token is a word.
    Each row draws words without replacement, and passes over those that would exceed its quota. All
    rows draw in step, and drop out as they fill their quota or run out of words.
    """
    starts_word = is_text if continues is None else is_text & ~continues
    words = np.flatnonzero(starts_word)
    bounds = np.searchsorted(words, np.arange(len(is_text) + 1) * is_text.shape[1])
    firsts, words_left = bounds[:-1], np.diff(bounds)
    sizes = None if continues is None else _word_sizes(continues)
    is_chosen = np.zeros(is_text.size, bool)
    while len(firsts):
        picks = firsts + (random.random_sample(len(firsts)) * words_left).astype(np.int64)
        words_left = words_left - 1
        # As in a Fisher-Yates shuffle, the row's last word takes the place of the drawn one.
        drawn, words[picks] = words[picks], words[firsts + words_left]
        taken = 1 if sizes is None else sizes[drawn]
        fits = taken <= quotas
        is_chosen[drawn] = fits
        quotas = quotas - taken * fits
        goes_on = (quotas > 0) & (words_left > 0)
        if not goes_on.all():
            firsts, words_left, quotas = firsts[goes_on], words_left[goes_on], quotas[goes_on]
    places = np.flatnonzero(is_chosen)
    if sizes is None:
        return places
    bounds = offsets_of(sizes[places])
    return np.repeat(places - bounds[:-1], sizes[places]) + np.arange(bounds[-1])


def _word_sizes(continues: Array) -> Array:
    """Gives the number of pieces of each word, at its first piece in the flattened matrix."""
    flat = continues.reshape(-1)
    edges = np.flatnonzero(flat[1:] != flat[:-1])  # no row starts or ends within a word
    sizes = np.ones(len(flat), np.int32)
    sizes[edges[::2]] += edges[1::2] - edges[::2]
    return sizes
