"""Cuts a long text into pieces, at places where that changes no id.

Tokenizing takes up to 250 bytes of memory for each byte of text. No rule says where every tokenizer
may be cut, so each place is tried out on the text around it.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from trainshards.core.errors import JobError

PIECE_CHARACTERS = 2**18
_REACH = 256
_STRIDE = 2**14
_BEFORE_SPACE = re.compile(r"(?<=\S)\s")
_LIKELY_BREAKS = (re.compile(r"\s"), re.compile(r"[\W\d_]"))


class LongWordError(JobError):
    """A text has a stretch that cannot be cut, and is too long to tokenize at once."""


class TextPiece(NamedTuple):
    """A range of a text. Its first `repeated` tokens only show the tokenizer what comes before."""

    start: int
    stop: int
    repeated: int


@dataclass(frozen=True)
class Cutter:
    """Finds the places at which to cut, by asking the tokenizer itself where its words end.

    Attributes:
        encode: Gives a text's Encoding, with offsets and without special tokens.
        is_unigram: Such a model needs more memory, and breaks ties by a sum over the whole word.
    """

    encode: Callable[[str], Any]
    is_unigram: bool

    @property
    def most_bytes(self) -> int:
        """The size up to which no word is refused."""
        return 2**20 if self.is_unigram else 2**22

    @property
    def refusal(self) -> str:
        """The reason for rejecting a text that has a longer word."""
        return (
            f"the text runs for more than {self.most_bytes >> 20} MiB without a place where the "
            "tokenizer ends a word; cut it into several records, or put in some spaces"
        )

    def pieces(self, text: str) -> Iterator[TextPiece]:
        """Yields overlapping pieces whose ids, less the repeated ones, are the text's ids.

        Raises LongWordError if a stretch of more than `most_bytes` has no place to cut.
        """
        start = repeated = 0
        while found := self._next_cut(text, start + PIECE_CHARACTERS):
            yield TextPiece(start, found[0], repeated)
            start, repeated = found[0] - _REACH, found[1]
        yield TextPiece(start, len(text), repeated)

    def _next_cut(self, text: str, first: int) -> tuple[int, int] | None:
        """Finds a safe place from about `first` on, or None if the text ends before one.

        Also gives the number of tokens in the overlap before that place.
        """
        passed = 0
        for start in range(first, len(text), _STRIDE):
            likely = (pattern.search(text, start, start + _STRIDE) for pattern in _LIKELY_BREAKS)
            for near in (start, *(match.start() for match in likely if match)):
                with suppress(JobError):  # a tokenizer without an UNK may fail on half a word
                    for place in self._breaks_near(text, near)[:4]:
                        if repeated := self._tokens_before(text, place):
                            return place, repeated
            passed += len(text[start : start + _STRIDE].encode())
            if passed > self.most_bytes:
                raise LongWordError(f"Cannot tokenize a text: {self.refusal}.")
        return None

    def _breaks_near(self, text: str, near: int) -> list[int]:
        """Lists the ends of words around a place, the nearest first."""
        start = near - _REACH
        window = self.encode(text[start : near + _REACH])
        words = window.word_ids
        pairs = zip(window.offsets, words, words[1:], strict=False)
        ends = [start + end for (_, end), word, following in pairs if word != following]
        if not (ends or self.is_unigram):  # Llama 2's tokenizer takes a whole text for one word
            ends = [match.start() for match in _BEFORE_SPACE.finditer(text, start, near + _REACH)]
        return sorted(ends, key=lambda end: abs(end - near))

    def _tokens_before(self, text: str, place: int) -> int:
        """Counts the overlap's tokens before a place. Gives 0 if a cut there may change an id."""
        tails = []
        # A tokenizer that counts, as in groups of three digits, gives itself away when shifted.
        for start in (place - _REACH + 1, place - _REACH):
            before, both = (self.encode(text[start:stop]).ids for stop in (place, place + _REACH))
            if both[: len(before)] != before:
                return 0
            tails.append(both[len(before) :])
        return len(before) if tails[0] and tails[0] == tails[1] else 0
