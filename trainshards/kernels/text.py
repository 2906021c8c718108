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
    ends, symbols, row = np.zeros(len(offsets), np.int64), _symbols(), 0
    while True:
        row, point = loops().hash_words(
            data.data, indices(offsets), row, symbols.data, hashes.data, ends.data
        )
        if point < 0:
            return Ragged(hashes[: ends[-1]], ends)
        _learn(symbols, point)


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
    block = range(point - point % _BLOCK, point - point % _BLOCK + _BLOCK)
    symbols[block.start : block.stop] = np.array([_symbol(chr(one)) for one in block], np.uint64)


def _symbol(character: str) -> int:
    if _LEFT_OUT.match(character):
        return _IGNORED
    if unicodedata.category(character)[0] not in "LNM":
        return _PARTS_WORDS
    plain = _LEFT_OUT.sub("", unicodedata.normalize("NFKD", character).casefold())
    if not plain:
        return _IGNORED
    number = int.from_bytes(hashlib.sha256(plain.encode()).digest()[:8], "little") | 1 << 63
    # A word by itself must take three bytes or more, or else its hash would have no room.
    return number & ~1 if UNSPACED.match(plain) else number | 1
