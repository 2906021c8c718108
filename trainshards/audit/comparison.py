"""Finds what two texts share, in time that is in proportion to their length."""

import itertools
import re
from typing import NamedTuple

from trainshards.kernels.text import UNSPACED

_WORD = rf"{UNSPACED.pattern}|(?:(?!{UNSPACED.pattern})[^\W_])+"
_WORDS, _WORDS_AND_SIGNS = re.compile(_WORD), re.compile(rf"{_WORD}|\S")


class Run(NamedTuple):
    """A piece of a text, which the other text has too or not."""

    text: str
    is_shared: bool


def compare_copies(one: str, other: str) -> tuple[list[Run], list[Run]]:
    """Cuts both texts into runs. Any difference of letters or signs counts, but none of spaces."""
    return _compare(one, other, _WORDS_AND_SIGNS, 3, folds=False)


def compare_words(one: str, other: str) -> tuple[list[Run], list[Run]]:
    """Likewise, but by longer runs of words, without their case and punctuation."""
    return _compare(one, other, _WORDS, 5, folds=True)


def _compare(
    one: str, other: str, token: re.Pattern[str], length: int, *, folds: bool
) -> tuple[list[Run], list[Run]]:
    """A token is shared if it lies in `length` tokens that the other text has in a row too."""
    sides = [token.findall(text) for text in (one, other)]
    if folds:
        sides = [list(map(str.casefold, tokens)) for tokens in sides]
    # With these at both ends, the tokens there need no more to be the same than the others do.
    ends = [""] * (length - 1)
    grams = [_grams([*ends, *tokens, *ends], length) for tokens in sides]
    shared = set(grams[0]).intersection(grams[1])
    first, second = (
        _runs(text, token, [gram in shared for gram in own], length)
        for text, own in zip((one, other), grams, strict=True)
    )
    return first, second


def _grams(tokens: list[str], length: int) -> list[tuple[str, ...]]:
    return list(zip(*(tokens[start:] for start in range(length)), strict=False))


def _runs(text: str, token: re.Pattern[str], in_both: list[bool], length: int) -> list[Run]:
    """Cuts a text where its tokens begin or cease to be shared."""
    cuts = [(0, True)]
    for number, found in enumerate(token.finditer(text)):
        is_shared = any(in_both[number : number + length])
        if not number:
            cuts = [(0, is_shared)]
        elif is_shared != cuts[-1][1]:
            cuts.append((found.start(), is_shared))
    pairs = itertools.pairwise([*cuts, (len(text), False)])
    return [Run(text[start:stop], is_shared) for (start, is_shared), (stop, _) in pairs]
