"""The rules of Gopher and FineWeb, with the thresholds and the order that datatrove gives them."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from trainshards.core.arrays import Array
from trainshards.kernels.prose import Measures


class Rule(NamedTuple):
    """A bound on one number that is measured of a text.

    Attributes:
        name: Its name in dropped.jsonl.
        reason: What is wrong with a text that breaks it.
        value: Gives the number for each text.
        threshold: The highest value that passes, or with `is_minimum` the lowest.
        for_any_language: It needs no words, and so holds beyond English.
    """

    name: str
    reason: str
    value: Callable[[Measures], Array]
    threshold: float
    is_minimum: bool = False
    for_any_language: bool = False

    def margins(self, values: Array) -> Array:
        """How far each value is from breaking the rule. It is negative if it does."""
        return values - self.threshold if self.is_minimum else self.threshold - values


def share(part: Array, whole: Array) -> Array:
    """Divides counts, and gives 0 for a share of nothing."""
    return part / np.maximum(whole, 1)


def _ngram_rules() -> Iterator[Rule]:
    def covered(n: int) -> Callable[[Measures], Array]:
        return lambda m: share(m.ngram_lengths[n - 2], m.length)

    for n, threshold in enumerate((0.2, 0.18, 0.16), 2):
        reason = f"one phrase of {n} words is too much of the text"
        yield Rule(f"gopher_top_{n}_gram", reason, covered(n), threshold)
    for n, threshold in enumerate((0.15, 0.14, 0.13, 0.12, 0.11, 0.1), 5):
        reason = f"repeated phrases of {n} words are too much of the text"
        yield Rule(f"gopher_repeated_{n}_grams", reason, covered(n), threshold)


GOPHER_QUALITY = (
    Rule("gopher_min_words", "it has too few words", lambda m: m.proper_words, 50, is_minimum=True),
    Rule("gopher_max_words", "it has too many words", lambda m: m.proper_words, 100_000),
    Rule(
        "gopher_min_word_length",
        "its words are too short",
        lambda m: share(m.proper_length, m.proper_words),
        3,
        is_minimum=True,
    ),
    Rule(
        "gopher_max_word_length",
        "its words are too long",
        lambda m: share(m.proper_length, m.proper_words),
        10,
    ),
    Rule("gopher_hashes", "it has too many hash signs", lambda m: share(m.hashes, m.words), 0.1),
    Rule("gopher_ellipses", "it has too many ellipses", lambda m: share(m.ellipses, m.words), 0.1),
    Rule(
        "gopher_bullet_lines",
        "too many lines start with a bullet",
        lambda m: share(m.bullet_lines, m.lines),
        0.9,
    ),
    Rule(
        "gopher_ellipsis_lines",
        "too many lines end with an ellipsis",
        lambda m: share(m.ellipsis_lines, m.lines),
        0.3,
    ),
    Rule(
        "gopher_words_with_letter",
        "too few words have a letter",
        lambda m: share(m.words_with_letter, m.words),
        0.8,
        is_minimum=True,
    ),
    Rule(
        "gopher_stop_words", "it has too few stop words", lambda m: m.stop_words, 2, is_minimum=True
    ),
)

GOPHER_REPETITION = (
    Rule(
        "gopher_repeated_paragraphs",
        "too many paragraphs are repeats",
        lambda m: share(m.repeated_paragraphs, m.paragraphs),
        0.3,
        for_any_language=True,
    ),
    Rule(
        "gopher_repeated_paragraph_characters",
        "repeated paragraphs are too much of the text",
        lambda m: share(m.repeated_paragraphs_length, m.length),
        0.2,
        for_any_language=True,
    ),
    Rule(
        "gopher_repeated_lines",
        "too many lines are repeats",
        lambda m: share(m.repeated_lines, m.filled_lines),
        0.3,
        for_any_language=True,
    ),
    Rule(
        "gopher_repeated_line_characters",
        "repeated lines are too much of the text",
        lambda m: share(m.repeated_lines_length, m.length),
        0.2,
        for_any_language=True,
    ),
    *_ngram_rules(),
)

FINEWEB = (
    Rule(
        "fineweb_sentence_lines",
        "too few lines end like a sentence",
        lambda m: share(m.sentence_lines, m.filled_lines),
        0.12,
        is_minimum=True,
    ),
    Rule(
        "fineweb_short_lines",
        "too many lines are short",
        lambda m: share(m.short_lines, m.filled_lines),
        0.67,
    ),
    Rule(
        "fineweb_repeated_line_characters",
        "repeated lines are too much of the text",
        lambda m: share(m.repeated_lines_length, m.length - m.line_breaks),
        0.01,
    ),
    Rule(
        "fineweb_line_breaks",
        "it has too many line breaks for its words",
        lambda m: share(m.line_breaks, m.words),
        0.3,
    ),
)

RULES = {"gopher": (*GOPHER_QUALITY, *GOPHER_REPETITION), "fineweb": FINEWEB}

# Good answers are often short, or repeat a phrase in each item of a list. This bound is far looser
# than those for web pages, and is meant for a model's answer that has got stuck in a loop.
LOOPING_ANSWER = Rule(
    "looping_answer",
    "an answer keeps repeating itself",
    lambda m: share(np.maximum(m.ngram_lengths[-1], m.repeated_lines_length), m.length),
    0.5,
)
