"""Chooses the two segments of each row, A and B.

BERT's script walks through a document. It gathers sentences up to a target length, and makes A of
the first few. B is the rest or, half of the time, text from another document, and then the walk
goes on right after A. So where a pair starts depends on all draws before it.

Here a pair is drawn for every sentence at once, as if one started there. That gives each sentence
a successor, and the pairs that count are those on the path from the first.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from trainshards.core.arrays import Array
from trainshards.core.hashing import mixed
from trainshards.tasks.bert.corpus import TokenizedCorpus
from trainshards.tasks.bert.options import BertOptions

_SENTENCES_AT_ONCE = 2**18
_SHORTEST_TARGET = 2


class Pairs(NamedTuple):
    """For each row, the document of A, and both segments as ranges of the corpus's ids."""

    documents: Array
    a_starts: Array
    a_lengths: Array
    b_starts: Array
    b_lengths: Array
    is_random_next: Array

    def take(self, rows: slice) -> "Pairs":
        """Gives the pairs of these rows."""
        return Pairs(*(column[rows] for column in self))


def draw_pairs(
    corpus: TokenizedCorpus, options: BertOptions, random: np.random.RandomState
) -> Iterator[Pairs]:
    """Makes `dupe_factor` passes over the corpus, and yields their pairs in bounded batches."""
    bounds, document_bounds = corpus.sentence_bounds, corpus.document_bounds
    owners = np.repeat(np.arange(corpus.document_count), np.diff(document_bounds))
    salt = random.randint(2**64, size=1, dtype=np.uint64)
    # The passes lie end to end, so that many over a small corpus still fill a batch.
    place, end = 0, options.dupe_factor * corpus.sentence_count
    while place < end:
        places = np.arange(place, min(end, place + _SENTENCES_AT_ONCE))
        passes, starts = np.divmod(places, corpus.sentence_count)
        documents = owners[starts]
        targets = _target_lengths(passes * corpus.document_count + documents, salt, options)
        stops = _stops(corpus, documents, starts, targets)
        a_stops = starts + 1 + _below(stops - starts - 1, random)
        is_random = (a_stops == stops) | (random.random_sample(len(starts)) < 0.5)
        steps = np.where(is_random, a_stops, stops) - starts

        path = _path(steps)
        place += int(path[-1] + steps[path[-1]])
        documents, starts = documents[path], starts[path]
        a_stops, is_random = a_stops[path], is_random[path]
        a_lengths = bounds[a_stops] - bounds[starts]
        others, random_starts = _random_starts(corpus, documents, starts, a_stops, random)
        random_stops = _stops(corpus, others, random_starts, targets[path] - a_lengths)
        runs_into_a = (others == documents) & (random_starts < starts)
        random_stops = np.where(runs_into_a, np.minimum(random_stops, starts), random_stops)
        b_starts = bounds[np.where(is_random, random_starts, a_stops)]
        b_lengths = bounds[np.where(is_random, random_stops, stops[path])] - b_starts
        pairs = Pairs(documents, bounds[starts], a_lengths, b_starts, b_lengths, is_random)
        yield _truncated(pairs, options.max_pair_length, random)


def _below(limits: Array, random: np.random.RandomState) -> Array:
    """Draws a whole number from 0 to below each limit, and gives 0 for a limit of 0."""
    return (random.random_sample(len(limits)) * limits).astype(np.int64)


def _target_lengths(visits: Array, salt: Array, options: BertOptions) -> Array:
    """Gives the length that each pair aims at, which is the same throughout a visit.

    A visit is one pass over one document. It may span batches, so its target is a hash, not a draw.
    """
    hashes = mixed(np.arange(visits[0], visits[-1] + 1).astype(np.uint64) ^ salt)
    is_short = (hashes >> np.uint64(11)) / 2**53 < options.short_seq_prob
    choices = np.uint64(options.max_pair_length - _SHORTEST_TARGET + 1)
    short = _SHORTEST_TARGET + (mixed(hashes) % choices).astype(np.int64)
    return np.where(is_short, short, options.max_pair_length)[visits - visits[0]]


def _stops(corpus: TokenizedCorpus, documents: Array, starts: Array, targets: Array) -> Array:
    """Finds where each run of sentences reaches its target length, or its document's end."""
    bounds = corpus.sentence_bounds
    reached = np.searchsorted(bounds, bounds[starts] + np.maximum(targets, 1))
    return np.minimum(reached, corpus.document_bounds[documents + 1])


def _path(steps: Array) -> Array:
    """Gives the indices that a walk from 0 lands on, found by doubling the length of its jumps."""
    end = len(steps)
    jumps = np.append(np.minimum(np.arange(end) + steps, end), end)
    path = np.zeros(1, np.int64)
    while path[-1] < end:
        path, jumps = np.concatenate([path, jumps[path]]), jumps[jumps]
    return path[path < end]


def _random_starts(
    corpus: TokenizedCorpus,
    documents: Array,
    starts: Array,
    a_stops: Array,
    random: np.random.RandomState,
) -> tuple[Array, Array]:
    """Draws a document and a sentence at which a random B starts, for each A."""
    if corpus.document_count == 1:
        # Neither in A nor right after it, unless the document has no other sentence.
        avoided = np.minimum(a_stops + 1, corpus.sentence_count) - starts
        choices = corpus.sentence_count - avoided
        drawn = _below(choices, random)
        return documents, drawn + np.where((drawn >= starts) & (choices > 0), avoided, 0)
    others = _below(np.full(len(documents), corpus.document_count - 1), random)
    others += others >= documents
    firsts = corpus.document_bounds[others]
    return others, firsts + _below(corpus.document_bounds[others + 1] - firsts, random)


def _truncated(pairs: Pairs, room: int, random: np.random.RandomState) -> Pairs:
    """Shortens pairs to fit `room`.

    The result is as if the longer segment, or B in a tie, lost a token at either end until both
    fit.
    """
    a_lengths = np.minimum(pairs.a_lengths, np.maximum(room - pairs.b_lengths, (room + 1) // 2))
    b_lengths = np.minimum(pairs.b_lengths, room - a_lengths)
    return pairs._replace(
        a_starts=pairs.a_starts + random.binomial(pairs.a_lengths - a_lengths, 0.5),
        a_lengths=a_lengths,
        b_starts=pairs.b_starts + random.binomial(pairs.b_lengths - b_lengths, 0.5),
        b_lengths=b_lengths,
    )
