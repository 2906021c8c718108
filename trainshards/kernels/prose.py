"""Counts in each text what the quality rules ask about, and the signs of its language."""

import functools
import string
import unicodedata
from typing import NamedTuple

import numpy as np

from trainshards.core.arrays import Array, Ragged, offsets_of
from trainshards.kernels import prose_cutting as bits
from trainshards.kernels import prose_words
from trainshards.kernels.library import indices, loops

MOST_BYTES = 2**22
"""How much of a text is measured. Each byte takes up to 100 of memory."""

_POINTS = 0x20001  # nearly all later code points are Chinese characters, like the last of these
_FIRST_LEAD_OF_MARKS = 0xCC  # in UTF-8
_HANGUL_LETTERS = range(0x1100, 0x1200)
_QUOTES = "'\"”“`‘´’‚,„»«「」『』（）〔〕【】《》〈〉⟦⟧"
_MARKS = "…,:;!?¿؟¡()[]{}<>_#*&。？！，、；：～·।،۔؛٪"
_CURRENCIES = "$£¥฿" + "".join(map(chr, range(0x20A0, 0x20C0)))


class Measures(NamedTuple):
    """An array of counts for each field, with an element for each text. Lengths are in characters.

    Attributes:
        code_runs: Runs between white space that look like code, such as `f(x)`, `a_b` or `=`.
        words: These include marks of punctuation, which `proper_words` leaves out.
        stop_words: How many of the eight occur.
        english_words: Common words that few other languages have.
        foreign_signs: Two for each word that is common in another language or has a letter beyond
            ASCII, and one for each other word that ends as few English words do. Endings are not
            looked at if more than a fifth of the words are `english_words`.
        not_ascii_length: That of the words with a letter beyond ASCII.
        lines: These include blank ones, which `filled_lines` leaves out.
        code_lines: Those that start or end as code does, such as with `import`, `//` or `{`.
        short_lines: Those of at most 30 characters.
        ngram_lengths: A row for each n from 2 to 10. Up to 4, it has the length of all occurrences
            of the most frequent n-gram. From 5 on, it has that of the words in repeated n-grams.
    """

    length: Array
    code_runs: Array
    hashes: Array
    ellipses: Array
    words: Array
    proper_words: Array
    proper_length: Array
    words_with_letter: Array
    stop_words: Array
    english_words: Array
    foreign_signs: Array
    not_ascii_length: Array
    lines: Array
    bullet_lines: Array
    ellipsis_lines: Array
    sentence_lines: Array
    short_lines: Array
    code_lines: Array
    line_breaks: Array
    filled_lines: Array
    repeated_lines: Array
    repeated_lines_length: Array
    paragraphs: Array
    repeated_paragraphs: Array
    repeated_paragraphs_length: Array
    ngram_lengths: Array


def measure(texts: Ragged, with_ngrams: bool = True) -> Measures:
    """Takes rows of valid UTF-8. Without the n-grams it is faster, and their lengths are 0.

    A letter and its accents count as one character, however they are encoded.
    """
    data, offsets = texts = _composed(texts)
    single = len(Measures._fields) - 1
    out = np.zeros((len(offsets) - 1, single + 9), np.int64)
    # Only the pages that are written take memory.
    most = min(int(texts.lengths.max(initial=0)), MOST_BYTES) + 4
    room = (
        np.zeros(most, np.uint32),
        np.empty(most, np.uint8),
        np.empty((most, 4), np.uint32),
        np.empty((most, 2), np.uint32),
        np.empty(most, np.uint64),
        np.empty((most, 4), np.uint32),
        np.empty(2 << most.bit_length(), np.uint64),
    )
    arrays = (array.data for array in (_kinds(), _lexicon(), _odd_endings(), *room, out))
    loops().measure_texts(data.data, indices(offsets), MOST_BYTES, with_ngrams, *arrays)
    return Measures._make([*out.T[:single], out.T[single:]])


def _composed(texts: Ragged) -> Ragged:
    """Puts the texts into Unicode's form NFC. Only those that may have a mark are decoded."""
    data, offsets = texts
    leads = np.flatnonzero(data[offsets[0] : offsets[-1]] >= _FIRST_LEAD_OF_MARKS) + offsets[0]
    marks = leads[_starts_of_marks()[data[leads], data[leads + 1]]]
    rows = np.unique(np.searchsorted(offsets, marks, "right") - 1)
    changed = {}
    for row, view in zip(rows.tolist(), texts.views(rows), strict=True):
        text = str(view.data, "utf-8")
        if (normal := unicodedata.normalize("NFC", text)) != text:
            changed[row] = np.frombuffer(normal.encode(), np.uint8)
    if not changed:
        return texts
    pieces, start, lengths = [], offsets[0], texts.lengths.copy()
    for row, content in changed.items():
        pieces += [data[start : offsets[row]], content]
        start, lengths[row] = offsets[row + 1], len(content)
    return Ragged(np.concatenate([*pieces, data[start : offsets[-1]]]), offsets_of(lengths))


@functools.cache
def _starts_of_marks() -> Array:
    """Flags the first two bytes of each character that may combine with the one before it."""
    flags = np.zeros((256, 256), bool)
    for point in (*np.flatnonzero(np.isin(_categories(), ["Mn", "Mc"])), *_HANGUL_LETTERS):
        flags[tuple(chr(point).encode()[:2])] = True
    return flags


@functools.cache
def _categories() -> Array:
    return np.array(list(map(unicodedata.category, map(chr, range(_POINTS)))), "U2")


@functools.cache
def _kinds() -> Array:
    """The kind of each code point, in the bits that the loops name."""
    categories = _categories()
    kinds = np.full(_POINTS, bits.NOT_PUNCTUATION, np.uint16)
    icon = bits.ICON | bits.PREFIX | bits.SUFFIX
    for names, kind in (
        (["Lu", "Lt"], bits.LETTER | bits.NOT_ASCII | bits.UPPER),
        (["Ll", "Lm", "Lo"], bits.LETTER | bits.NOT_ASCII | bits.LOWER | bits.BEFORE_STOP),
        (["Zs", "Zl", "Zp"], bits.SPACE),
        (["So"], icon),
    ):
        kinds[np.isin(categories, names)] |= kind
    kinds[:128] &= ~np.uint16(bits.NOT_ASCII)
    punctuation = string.punctuation + "—–…“”„’«»´《》「」【】（）、，。：；？！～►━"
    kinds[categories == "Cc"] = kinds[list(map(ord, punctuation))] = 0
    for characters, kind in (
        ("\t\n\v\f\r\x1c\x1d\x1e\x1f\x85", bits.SPACE),
        (string.digits, bits.DIGIT | bits.BEFORE_STOP),
        (_QUOTES + _MARKS + "—–", bits.PREFIX | bits.SUFFIX),
        (_QUOTES + _MARKS + "%²-+|", bits.BEFORE_STOP),
        (_QUOTES, bits.QUOTE),
        (_CURRENCIES + "§%=", bits.PREFIX),
        (_CURRENCIES + "%+", bits.AFTER_NUMBER),
        ("…►━", icon),
        ("-–—~:<>=/", bits.JOINER),
        (".!?‼‽⁇⁈⁉。．！？", bits.ENDS_SENTENCE),
        ("={}\\", bits.OF_CODE),
    ):
        kinds[list(map(ord, characters))] |= kind
    return kinds


@functools.cache
def _lexicon() -> Array:
    """A hash table of the words that the loops look for."""
    listed = [(word, 1 << bit) for bit, word in enumerate(prose_words.STOP_WORDS.split())]
    for words, entry in (
        (f"{prose_words.ENGLISH} {prose_words.ENGLISH.title()}", bits.ENGLISH),
        (prose_words.ENGLISH.upper(), bits.ENGLISH),
        (f"{prose_words.FOREIGN} {prose_words.FOREIGN.title()}", bits.FOREIGN),
        (prose_words.SHARED, bits.SHARED),
        (prose_words.KEYWORDS, bits.KEYWORD),
        (prose_words.ABBREVIATIONS, bits.ABBREVIATION),
        (f"{prose_words.CONTRACTING} {prose_words.CONTRACTING.title()}", bits.CONTRACTS),
        (prose_words.WHOLE, bits.WHOLE),
        (prose_words.UNITS, bits.UNIT),
    ):
        listed += [(word, entry) for word in words.split()]
    points = np.array([ord(one) for word, _ in listed for one in word], np.uint32)
    offsets = offsets_of([len(word) for word, _ in listed])
    entries, lexicon = np.array([entry for _, entry in listed]), np.zeros(2**15, np.uint64)
    loops().enter_words(points.data, indices(offsets), indices(entries), lexicon.data)
    return lexicon


@functools.cache
def _odd_endings() -> Array:
    """Flags the pairs of letters in which few English words end, by five bits of each letter."""
    odd = np.ones((32, 32), np.uint8)
    for first, second in map(tuple, prose_words.ENDINGS.split()):
        odd[ord(first) & 31, ord(second) & 31] = 0
    return odd.reshape(-1)
