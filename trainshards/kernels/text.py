"""The words of texts, as hashes by which texts are compared.

A word is a run of letters and digits, without its case and its accents. Each character of a script
that writes no spaces, such as Chinese, Japanese or Thai, is a word by itself. Stored keys rest on
these hashes, so a change here needs a new `METHOD` in `cleaning/dedup/keys.py`.
"""

import functools
import hashlib
import itertools
import re
import unicodedata
from collections.abc import Iterator

import numpy as np

from trainshards.core.arrays import Array, Ragged
from trainshards.kernels.library import indices, loops

# A code point's symbol is one of these, or else the hash of its plain form. That hash is odd for a
# letter, and even for a character that is a word by itself.
_PARTS_WORDS, _IGNORED, _NOT_YET_KNOWN = 0, 2, 4
# A character such as ß or 한 stands for several letters. Its symbol is then the hash of those as a
# word, and its factor moves the word so far past them, so both spellings give the same hash.
_FACTORS = np.zeros(0x110000, np.uint32)
_BLOCK = 128  # code points that are looked up together
_BATCH_BYTES = 2**19

# Thai and Lao, Myanmar, Khmer, kana, and the Chinese characters.
UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff]"
)
# Accents, the optional vowels of Hebrew and Arabic, and what is invisible within a word.
_LEFT_OUT = re.compile(
    "[\u0300-\u036f\u0591-\u05bd\u05bf\u05c1\u05c2\u0640\u064b-\u065f\u3099\u309a"
    "\xad\u200c\u200d\u2060\ufe00-\ufe0f\ufeff]"
)


def batches(texts: Ragged) -> Iterator[tuple[int, Ragged]]:
    """Yields runs of rows whose words fit the processor's cache, each with its first row."""
    data, offsets = texts
    cuts = np.searchsorted(offsets, np.arange(_BATCH_BYTES, len(data), _BATCH_BYTES))
    for start, stop in itertools.pairwise(sorted({0, *cuts.tolist(), len(offsets) - 1})):
        own = offsets[start : stop + 1]
        yield start, Ragged(data[own[0] : own[-1]], own - own[0])


def word_hashes(texts: Ragged) -> Ragged:
    """Takes rows of valid UTF-8, and gives each row's words as uint64.

    Equal words have equal hashes. Those of similar words share bits, so mix them before use.
    """
    data, offsets = texts
    # Only the pages that are written take memory.
    hashes = np.empty(len(data) // 2 + len(offsets) + 1, np.uint64)
    ends, row = np.zeros(len(offsets), np.int64), 0
    tables = _symbols().data, _FACTORS.data
    while True:
        row, point = loops().hash_words(
            data.data, indices(offsets), row, *tables, hashes.data, ends.data
        )
        if point < 0:
            return Ragged(hashes[: ends[-1]], ends)
        _learn(_symbols(), point)


def single_characters() -> Array:
    """The hashes of the words of one character, for all texts that this process has hashed."""
    return _symbols()[_symbols() > _NOT_YET_KNOWN]


@functools.cache
def _symbols() -> Array:
    """The symbol of each code point. Looking all of them up would take seconds, so few are yet."""
    symbols = np.full(0x110000, _NOT_YET_KNOWN, np.uint64)
    _learn(symbols, 0)
    return symbols


def _learn(symbols: Array, point: int) -> None:
    for one in range(point - point % _BLOCK, point - point % _BLOCK + _BLOCK):
        # Another thread may be hashing. It takes a factor for a sign that the symbol is there.
        symbols[one], _FACTORS[one] = _symbol(chr(one))


def _symbol(character: str) -> tuple[int, int]:
    """Gives a character's symbol and its factor."""
    if _LEFT_OUT.match(character):
        return _IGNORED, 0
    if unicodedata.category(character)[0] not in "LNM":
        return _PARTS_WORDS, 0
    plain = _LEFT_OUT.sub("", unicodedata.normalize("NFKD", character).casefold())
    if not plain:
        return _IGNORED, 0
    # A word by itself must take three bytes or more, or else its hash would have no room.
    if UNSPACED.match(plain):
        return _hash(plain) & ~1, 0
    word = functools.reduce(lambda word, letter: word * 5 + (_hash(letter) | 1), plain[:9], 0)
    return word % 2**64, 5 ** len(plain[:9]) if plain[1:] else 0


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little") | 1 << 63
