"""Finds what two texts share, for the report to mark. Long texts take time in proportion."""

import difflib
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from trainshards.kernels.text import UNSPACED

_WORD = rf"{UNSPACED.pattern}|(?:(?!{UNSPACED.pattern})[^\W_])+"
_WORDS, _WORDS_AND_SIGNS = re.compile(_WORD), re.compile(rf"{_WORD}|\S")
_COPY_GRAM, _WORD_GRAM = 3, 5  # so many tokens in a row must be the same, to count as shared
_MOST_ALIGNED = 5000  # tokens, since difflib may take quadratic time

_Grams = list[tuple[str, ...]]


class Run(NamedTuple):
    """A piece of a text, which the other text has too or not."""

    text: str
    is_shared: bool


def compare_copies(texts: Sequence[str]) -> list[list[Run]]:
    """Cuts two texts into runs. Any difference of letters or signs counts, but none of spaces."""
    grams = [_grams(_WORDS_AND_SIGNS.findall(text), _COPY_GRAM) for text in texts]
    shared = _anywhere(*grams) if max(map(len, grams)) > _MOST_ALIGNED else _in_order(*grams)
    return [_runs(*side, _WORDS_AND_SIGNS, _COPY_GRAM) for side in zip(texts, shared, strict=True)]


def compare_words(texts: Sequence[str]) -> list[list[Run]]:
    """Cuts two texts into runs, by their words without case or punctuation, in any order."""
    grams = [_grams(list(map(str.casefold, _WORDS.findall(text))), _WORD_GRAM) for text in texts]
    return [_runs(*side, _WORDS, _WORD_GRAM) for side in zip(texts, _anywhere(*grams), strict=True)]


def _grams(tokens: list[str], length: int) -> _Grams:
    """Pads both ends, so that each token lies in `length` of the n-grams."""
    padded = [""] * (length - 1) + tokens + [""] * (length - 1)
    return list(zip(*(padded[start:] for start in range(length)), strict=False))


def _anywhere(one: _Grams, other: _Grams) -> list[list[bool]]:
    shared = set(one).intersection(other)
    return [[gram in shared for gram in side] for side in (one, other)]


def _in_order(one: _Grams, other: _Grams) -> list[list[bool]]:
    shared = [[False] * len(one), [False] * len(other)]
    for *starts, size in difflib.SequenceMatcher(None, one, other).get_matching_blocks():
        for flags, start in zip(shared, starts, strict=True):
            flags[start : start + size] = [True] * size
    return shared


def _runs(text: str, shared_grams: list[bool], token: re.Pattern[str], length: int) -> list[Run]:
    """Cuts a text where its tokens begin or cease to lie in a shared n-gram."""
    cuts = [(0, True)]
    for number, found in enumerate(token.finditer(text)):
        is_shared = any(shared_grams[number : number + length])
        if not number:
            cuts = [(0, is_shared)]
        elif is_shared != cuts[-1][1]:
            cuts.append((found.start(), is_shared))
    pairs = itertools.pairwise([*cuts, (len(text), False)])
    return [Run(text[start:stop], is_shared) for (start, is_shared), (stop, _) in pairs]
