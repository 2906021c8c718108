"""A tokenizer's model for plain ASCII, as the compiled loop takes it, where its steps allow one."""

import json
import string
from typing import Any

import numpy as np

from trainshards.core.arrays import Array
from trainshards.kernels.words import ALONE, LETTER, OTHER, SPACE, WORD_START, Model, trie_of

_SPACES = " \n\t\r"
_VISIBLE = string.digits + string.ascii_letters + string.punctuation
_MARK = "▁"
_UNKNOWN_PENALTY = 10.0  # below the lowest score, as in SentencePiece
_MARKS_EACH_WORD = [
    {"type": "WhitespaceSplit"},
    {"type": "Metaspace", "replacement": _MARK, "prepend_scheme": "always", "split": True},
]
# Each changes an ASCII character alone, or a run of spaces to a space.
_PLAIN_NORMALIZERS = {"BertNormalizer", "Precompiled", "Lowercase", "NFC", "NFD", "NFKC", "NFKD"}


def ascii_model(tokenizer: Any) -> Model | None:
    """Takes a `tokenizers.Tokenizer`. None unless it is of BERT's or T5's kind."""
    added = tokenizer.get_added_tokens_decoder()
    if not (tokenizer.encode_special_tokens and all(token.special for token in added.values())):
        return None
    # Its own copy of the scores, which may differ in the last bit from Python's reading of a file.
    content = json.loads(tokenizer.to_str())
    model, cutter, normalizer = content["model"], content["pre_tokenizer"], content["normalizer"]
    steps = normalizer.get("normalizers", [normalizer]) if normalizer else []
    if not {step["type"] for step in steps} <= _PLAIN_NORMALIZERS:
        return None
    if model["type"] == "WordPiece" and cutter == {"type": "BertPreTokenizer"}:
        return _wordpiece(model, _tables(tokenizer, alone=string.punctuation))
    if model["type"] == "Unigram" and (cutter or {}).get("pretokenizers") == _MARKS_EACH_WORD:
        return _unigram(model, _tables(tokenizer, alone=""), set(added))
    return None


def _tables(tokenizer: Any, alone: str) -> Array:
    """Asks the normalizer what it makes of each character."""
    classes, symbols = np.full(256, OTHER, np.uint8), np.zeros(256, np.uint8)
    for character in _SPACES + _VISIBLE:
        normal = (
            tokenizer.normalizer.normalize_str(character) if tokenizer.normalizer else character
        )
        if len(normal) == 1 and normal in _SPACES + _VISIBLE:
            kind = SPACE if normal in _SPACES else ALONE if normal in alone else LETTER
            classes[ord(character)], symbols[ord(character)] = kind, ord(normal)
    return np.concatenate([classes, symbols])


def _is_plain(piece: str) -> bool:
    return piece.isascii() and piece.isprintable()


def _wordpiece(model: dict[str, Any], tables: Array) -> Model | None:
    prefix, vocabulary = model["continuing_subword_prefix"], model["vocab"]
    if model["unk_token"] not in vocabulary:
        return None
    firsts = {piece: id for piece, id in vocabulary.items() if _is_plain(piece)}
    laters = {p.removeprefix(prefix): id for p, id in vocabulary.items() if p.startswith(prefix)}
    trie = trie_of(firsts, {piece: id for piece, id in laters.items() if _is_plain(piece)})
    unknown, longest = vocabulary[model["unk_token"]], model["max_input_chars_per_word"]
    return Model(trie, tables, np.empty(0), unknown, longest)


def _unigram(model: dict[str, Any], tables: Array, special: set[int]) -> Model | None:
    """The special tokens are among its pieces, and must not be found in text."""
    if model["unk_id"] is None or model["byte_fallback"]:
        return None
    pieces = {
        piece.replace(_MARK, WORD_START): id
        for id, (piece, _) in enumerate(model["vocab"])
        if _is_plain(piece.removeprefix(_MARK)) and id not in special
    }
    scores = np.array([score for _, score in model["vocab"]], np.float64)
    scores = np.append(scores, scores.min() - _UNKNOWN_PENALTY)
    return Model(trie_of(pieces, {}), tables, scores, model["unk_id"], 0)
