"""Extracts the part of a tokenizer that handles plain ASCII, for `kernels.words` to run."""

import json
import string
from typing import Any

import numpy as np

from trainshards.core.arrays import Array
from trainshards.kernels.words import WORD_START, Model, trie_of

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
    """Gives the model of a `tokenizers.Tokenizer` that works like BERT's or T5's, and else None."""
    added = tokenizer.get_added_tokens_decoder()
    # The loop does not look for added tokens in the text.
    if not (tokenizer.encode_special_tokens and all(token.special for token in added.values())):
        return None
    # The tokenizer's own scores may differ in the last bit from those that Python reads in a file.
    content = json.loads(tokenizer.to_str())
    model, cutter, normalizer = content["model"], content["pre_tokenizer"], content["normalizer"]
    steps = normalizer.get("normalizers", [normalizer]) if normalizer else []
    if not {step["type"] for step in steps} <= _PLAIN_NORMALIZERS:
        return None
    if model["type"] == "WordPiece" and cutter == {"type": "BertPreTokenizer"}:
        return _wordpiece(model, _symbols(tokenizer))
    if model["type"] == "Unigram" and (cutter or {}).get("pretokenizers") == _MARKS_EACH_WORD:
        return _unigram(model, _symbols(tokenizer), set(added))
    return None


def _symbols(tokenizer: Any) -> Array:
    """For each byte, the one ASCII character that the normalizer makes of it, or else 0."""
    symbols = np.zeros(256, np.uint8)
    normalize = tokenizer.normalizer.normalize_str if tokenizer.normalizer else str
    for character in _SPACES + _VISIBLE:
        normal = normalize(character)
        if len(normal) == 1 and normal in _SPACES + _VISIBLE:
            symbols[ord(character)] = ord(normal)
    return symbols


def _flags(characters: str) -> Array:
    """For each byte, 1 if it is one of the characters."""
    return np.array([chr(byte) in characters for byte in range(256)], np.uint8)


def _is_plain(piece: str) -> bool:
    return piece.isascii() and piece.isprintable()


def _wordpiece(model: dict[str, Any], symbols: Array) -> Model | None:
    """Converts a WordPiece model, for which each punctuation mark is a word by itself."""
    prefix, vocabulary = model["continuing_subword_prefix"], model["vocab"]
    if model["unk_token"] not in vocabulary:
        return None
    firsts = {piece: id for piece, id in vocabulary.items() if _is_plain(piece)}
    laters = {p.removeprefix(prefix): id for p, id in vocabulary.items() if p.startswith(prefix)}
    trie = trie_of(firsts, {piece: id for piece, id in laters.items() if _is_plain(piece)})
    is_letter = _flags(string.digits + string.ascii_letters)
    unknown, longest = vocabulary[model["unk_token"]], model["max_input_chars_per_word"]
    return Model(symbols, _flags(_SPACES), is_letter, trie, np.empty(0), unknown, longest)


def _unigram(model: dict[str, Any], symbols: Array, special: set[int]) -> Model | None:
    """Converts a Unigram model. Its `special` ids are left out, so that no text can spell them."""
    if model["unk_id"] is None or model["byte_fallback"]:
        return None
    pieces = {
        piece.replace(_MARK, WORD_START): id
        for id, (piece, _) in enumerate(model["vocab"])
        if _is_plain(piece.removeprefix(_MARK)) and id not in special
    }
    scores = np.array([score for _, score in model["vocab"]], np.float64)
    scores = np.append(scores, scores.min() - _UNKNOWN_PENALTY)
    trie = trie_of(pieces, {})
    return Model(symbols, _flags(_SPACES), _flags(_VISIBLE), trie, scores, model["unk_id"], 0)
