"""Turns a tokenizer that works like BERT's or T5's into a model for `kernels.words` to run."""

import operator
import re
import sys
import threading
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from trainshards.core.arrays import Array, Ragged, offsets_of
from trainshards.core.garbage import without_collections
from trainshards.kernels import words

_MARK = "▁"
_UNKNOWN_PENALTY = 10.0  # below the lowest score, as in SentencePiece
_MARKS_EACH_WORD = [
    {"type": "WhitespaceSplit"},
    {"type": "Metaspace", "replacement": _MARK, "prepend_scheme": "always", "split": True},
]
_BERTS = "BertNormalizer"
# Each changes a character by itself, unless `joins_neighbours` holds for it or for a neighbour.
_PLAIN_NORMALIZERS = {_BERTS, "Lowercase", "NFC", "NFD", "NFKC", "NFKD"}
# What joins a grapheme and is neither a mark nor a format character: Korean jamo, letters that go
# before or after another, halfwidth voicing marks, the halves of flags, and skin tones.
_JOINING = re.compile(
    "[\u1100-\u11ff\ua960-\ua97f\ud7b0-\ud7ff\u0d4e\u0e33\u0eb3\uff9e\uff9f\U000111c2\U000111c3"
    "\U000113d1\U0001193f\U00011941\U00011a3a\U00011a84-\U00011a89\U00011d46\U00011f02"
    "\U00016d63-\U00016d6a\U0001f1e6-\U0001f1ff\U0001f3fb-\U0001f3ff]"
)


def word_model(tokenizer: Any) -> words.Model | None:
    """Gives the model of a `tokenizers.Tokenizer` that works like BERT's or T5's, and else None."""
    normalizer, cutter = settings_of(tokenizer.normalizer), settings_of(tokenizer.pre_tokenizer)
    steps = [step["type"] for step in normalizer.get("normalizers", [normalizer]) if step]
    # SentencePiece's normalizer goes by graphemes, which are known only for the text as it came.
    if not set(steps[steps[:1] == ["Precompiled"] :]) <= _PLAIN_NORMALIZERS:
        return None
    kind = type(tokenizer.model).__name__
    is_wordpiece = kind == "WordPiece" and cutter == {"type": "BertPreTokenizer"}
    is_unigram = kind == "Unigram" and cutter.get("pretokenizers") == _MARKS_EACH_WORD
    if not (is_wordpiece or is_unigram):
        return None
    alphabet = _Alphabet(tokenizer, has_mark=is_unigram, ends_with_berts=steps[-1:] == [_BERTS])
    has_words = any(one.normalized for one in tokenizer.get_added_tokens_decoder().values())
    # A later step could make Chinese characters that lack the spaces of the others.
    if (has_words and _BERTS in steps[:-1]) or (added := _added(tokenizer, alphabet)) is None:
        return None
    # The tokenizer's own scores may differ in the last bit from those that Python reads in a file.
    with without_collections():
        model = (_wordpiece if is_wordpiece else _unigram)(settings_of(tokenizer.model), alphabet)
    return model and model._replace(added=added)


def _added(
    tokenizer: Any, alphabet: words.Alphabet
) -> tuple[words.Added | None, words.Added | None] | None:
    """Gives `Model.added`, or None if a token has a setting that the loop does not know."""
    tokens = tokenizer.get_added_tokens_decoder()
    skipped = [id for id, one in tokens.items() if one.special and tokenizer.encode_special_tokens]
    found = [one for id, one in tokens.items() if id not in skipped]
    if any(one.single_word or one.lstrip or one.rstrip for one in found):
        return None
    both: list[words.Added | None] = [None, None]
    for is_normalized in {one.normalized for one in found}:
        own = {id: one.content for id, one in tokens.items() if one.normalized == is_normalized}
        if is_normalized:
            pieces = alphabet.symbols_of(list(own.values()))
            # A space could match one of those that are left out around a Chinese character.
            if (pieces.values & 3 == words.SPACE).any() or not pieces.lengths.all():
                return None
            if len(pieces.to_binary().unique()) < len(own):  # there is no telling which one wins
                return None
        else:
            data, offsets = Ragged.from_arrow(pa.array(own.values(), pa.string()))
            pieces = Ragged(data.astype(np.int32), offsets)
        both[is_normalized] = words.Added(words.trie_of((pieces, np.array([*own]))), skipped)
    return both[0], both[1]


def joins_neighbours(character: str) -> bool:
    """Whether a character may share a grapheme with a neighbour, combine with it, or swap places.

    One that Python does not know may do so too.
    """
    category = unicodedata.category(character)
    if category[0] == "M" or category in ("Cf", "Cn") or _JOINING.match(character):
        return True
    first = unicodedata.normalize("NFKD", character)[0]
    # The consonant that starts a Korean syllable combines with nothing before it.
    return first != character and not "\u1100" <= first <= "\u115f" and joins_neighbours(first)


class _Alphabet:
    """A `words.Alphabet` that asks the tokenizer about each character when it first meets it."""

    def __init__(self, tokenizer: Any, has_mark: bool, ends_with_berts: bool) -> None:
        self._ends_with_berts = ends_with_berts
        self.forms = np.zeros(sys.maxunicode + 1, np.int32)
        self._normalize = tokenizer.normalizer.normalize_str if tokenizer.normalizer else str
        self._cut, self._has_mark = tokenizer.pre_tokenizer.pre_tokenize_str, has_mark
        self._symbols = np.zeros_like(self.forms)  # of the characters of normalized text

    def learn(self, points: Array) -> None:
        self.forms[points] = [self._form(chr(point)) for point in points.tolist()]

    def symbols_of(self, texts: Sequence[str]) -> Ragged:
        points, offsets = words.code_points(list(map(self._normalize, texts)))
        new = np.unique(points[self._symbols[points] == 0])
        self.learn(new)
        self._symbols[new] = [self._symbol(chr(point)) for point in new.tolist()]
        symbols = self._symbols[points]
        if not self._ends_with_berts:
            return Ragged(symbols, offsets)
        # A Chinese character loses its spaces as in `_form`, or else no added token could match it.
        alone = points << 2 | words.ALONE
        spaced = np.flatnonzero((self.forms[points] == alone) & (symbols != alone))
        is_kept = np.ones(len(points), bool)
        symbols[spaced], is_kept[spaced - 1], is_kept[spaced + 1] = alone[spaced], False, False
        return Ragged(symbols[is_kept], offsets_of(is_kept)[offsets])

    def _form(self, character: str) -> int:
        normal = self._normalize(character)
        if joins_neighbours(character) or any(map(joins_neighbours, normal)):
            return words.IN_STRETCH
        if len(normal) == 1:
            return self._symbol(normal)
        # BERT's normalizer puts spaces around each Chinese character.
        if len(normal) == 3 and normal[::2] == "  " and self._kind(normal[1]) == words.LETTER:
            return ord(normal[1]) << 2 | words.ALONE
        return words.IN_STRETCH

    def _symbol(self, character: str) -> int:
        return ord(character) << 2 | self._kind(character)

    def _kind(self, character: str) -> int:
        """Tells a normalized character's kind from the words that it makes between two letters."""
        if self._has_mark and character == _MARK:
            return words.MARK
        return (words.LETTER, words.SPACE, words.ALONE)[len(self._cut(f"a{character}a")) - 1]


def settings_of(part: Any) -> dict[str, Any]:
    """Gives what tokenizer.json would hold for a part of a tokenizer, which may be None."""
    return {} if part is None else orjson.loads(part.__getstate__())


def _wordpiece(model: dict[str, Any], alphabet: words.Alphabet) -> words.Model | None:
    prefix, vocabulary = model["continuing_subword_prefix"], model["vocab"]
    if model["unk_token"] not in vocabulary:
        return None
    laters = {p.removeprefix(prefix): id for p, id in vocabulary.items() if p.startswith(prefix)}
    unknown, longest = vocabulary[model["unk_token"]], model["max_input_chars_per_word"]
    roots = ((words.code_points(one), np.array([*one.values()])) for one in (vocabulary, laters))
    trie = words.trie_of(*roots)
    marks, scores = np.empty(0, np.uint8), np.empty(0)
    return words.Model(alphabet, trie, marks, scores, unknown, longest, threading.local())


def _unigram(model: dict[str, Any], alphabet: words.Alphabet) -> words.Model | None:
    if model["unk_id"] is None or model["byte_fallback"]:
        return None
    pieces, scores = (list(map(operator.itemgetter(n), model["vocab"])) for n in (0, 1))
    trie = words.trie_of((words.code_points(pieces), np.arange(len(pieces))))
    all_scores = np.array([-np.inf, *scores, min(scores) - _UNKNOWN_PENALTY], np.float64)
    marks = words.marks_of(trie)
    return words.Model(alphabet, trie, marks, all_scores, model["unk_id"], 0, threading.local())
