"""Tokenizes a text as a whole, and tells which tokens touch some of its pieces.

A chat's loss mask needs this. Tokenizing each answer by itself would give other ids at its edges.
"""

import functools
import itertools
import json
import re
import unicodedata
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainshards.core.arrays import Array, Ragged, narrowed, offsets_of, ranks_within
from trainshards.core.notices import Notice
from trainshards.tokenizer.encoder import Encoder
from trainshards.tokenizer.word_models import settings_of

# Letters and digits pass any escaping unchanged.
_ALIAS = "Kq4vX9w{}w9Xv4qK"
_ALIAS_START = _ALIAS.partition("{")[0]
_NFC = "NFC()"
_MILD_NORMALIZERS = ("None", "Sequence(normalizers=[])", _NFC)

# SentencePiece writes each space as this mark, and may put one before a text that has none.
_MARK = "▁"
_REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": _MARK}
_PREPEND = {"type": "Prepend", "prepend": _MARK}
_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")
_NEVER_ADDS_UP = 2**30


class SpanEncoder:
    """Encodes a rendered template, in which special tokens become their ids.

    A message's own text must not turn into such tokens. So it goes through `hide` before it is
    rendered.

    Args:
        definition: The content of tokenizer.json.
        also_guarded: Added tokens that are not special, and that `hide` is to keep as text too.
        unguarded: Those that `hide` is to leave alone, so that a text's own become tokens.
    """

    def __init__(
        self, definition: str, also_guarded: Collection[str] = (), unguarded: Collection[str] = ()
    ) -> None:
        self.encoder = Encoder(definition, finds_special=True)
        self.encoder.reference.post_processor = None  # it may trim offsets
        self._added = self.encoder.reference.get_added_tokens_decoder()
        guarded = [
            t.content for t in self._added.values() if t.special or t.content in also_guarded
        ]
        guarded = [token for token in guarded if token not in unguarded]
        self._aliases = {one: _ALIAS.format(n) for n, one in enumerate(guarded) if one.strip()}
        self._swaps = self._aliases | {alias: token for token, alias in self._aliases.items()}
        self._guarded, self._swapped = _any_of(self._aliases), _any_of(self._swaps)
        self._normalizer = repr(self.encoder.reference.normalizer)
        self._adds_marks = _marks_added(self.encoder.reference)
        self._byte_lengths = self._token_lengths()

    @property
    def pattern(self) -> str:
        """A regular expression, for Python and for RE2, that matches what `hide` changes."""
        return self._guarded.pattern

    def preload(self, backend: str) -> None:
        """Loads the likely backend now, if `encode` can use one."""
        if self._byte_lengths is not None:
            self.encoder.preload(backend)

    def hide(self, text: str, but: Collection[str] = ()) -> str:
        """Puts an alias for each guarded token, which `encode` turns back into plain text."""
        return self._guarded.sub(lambda m: m[0] if m[0] in but else self._aliases[m[0]], text)

    def encode(
        self, rows: Sequence[Sequence[str]], backend: str
    ) -> tuple[Ragged, Ragged, list[Notice]]:
        """Gives each row's ids, flags for those that touch a chosen piece, and notices.

        A row is a text in an odd number of pieces, of which the second, the fourth and so on are
        chosen. Where it can, this uses a fast backend and finds the tokens' places from their
        lengths. Other rows go through tokenizers, which gives offsets.
        """
        texts, sizes = _joined(rows)
        quick = np.flatnonzero(self._are_spelled_out(texts)).tolist()
        found: dict[int, tuple[Array, Array]] = {}
        notices: list[Notice] = []
        if quick:
            if len(quick) < len(rows):
                texts, sizes = texts.take(quick), sizes.take(np.array(quick))
            ids, notices = self.encoder.encode(texts, backend=backend)
            flags, adds_up = self._by_lengths(ids, sizes)
            if len(quick) == len(rows) and adds_up.all():
                return ids, Ragged(flags, ids.offsets), notices
            sound = np.flatnonzero(adds_up).tolist()
            views = ids.views(sound), Ragged(flags, ids.offsets).views(sound)
            found = {quick[n]: (one, other) for n, one, other in zip(sound, *views, strict=True)}
        each = [found.get(row) or self._by_offsets(pieces) for row, pieces in enumerate(rows)]
        values, offsets = Ragged.from_rows([ids for ids, _ in each])
        flags = Ragged.from_rows([flags for _, flags in each]).values.astype(bool, copy=False)
        return Ragged(narrowed(values), offsets), Ragged(flags, offsets), notices

    def _token_lengths(self) -> Array | None:
        """Gives each id's length in bytes, or None unless tokens spell a text out byte for byte."""
        if any(token.lstrip or token.rstrip for token in self._added.values()):
            return None
        is_plain = self.encoder.is_byte_level and self._normalizer in _MILD_NORMALIZERS
        if not (is_plain or self._adds_marks):
            return None
        vocabulary = self.encoder.reference.get_vocab(with_added_tokens=False)
        lengths = np.zeros(max([*vocabulary.values(), *self._added]) + 1, np.int32)
        lengths[list(vocabulary.values())] = list(map(len if is_plain else _spelled, vocabulary))
        for id, token in self._added.items():
            lengths[id] = len(token.content.encode()) if is_plain else _spelled(token.content)
        if self._adds_marks and self.encoder.unknown_id is not None:
            lengths[self.encoder.unknown_id] = _NEVER_ADDS_UP
        return lengths

    def _are_spelled_out(self, texts: pa.Array) -> Array:
        """Flags the texts whose tokens should add up to their bytes, with nothing normalized."""
        if self._byte_lengths is None:
            return np.zeros(len(texts), bool)
        flags = np.ones(len(texts), bool)
        for spoiler in [_ALIAS_START, _MARK] if self._adds_marks else [_ALIAS_START]:
            flags &= ~np.asarray(pc.match_substring_regex(texts, spoiler))
        if self._normalizer == _NFC:
            rows = np.flatnonzero(~np.asarray(pc.string_is_ascii(texts)))
            others = texts.take(rows).to_pylist()
            flags[rows] &= np.array([unicodedata.is_normalized("NFC", one) for one in others], bool)
        return flags

    def _by_lengths(self, ids: Ragged, sizes: Ragged) -> tuple[Array, Array]:
        """Marks the tokens by their lengths. Also tells in which rows those lengths add up.

        `sizes` has the number of bytes in each piece of each row.
        """
        assert self._byte_lengths is not None
        lengths = self._byte_lengths.take(ids.values)
        marked = self._with_added_mark(ids)
        lengths[marked] -= 1
        token_bounds = offsets_of(lengths)
        token_stops = token_bounds[1:]
        if len(marked):  # such a mark counts as a part of the character after it
            token_stops = np.maximum(token_stops, token_bounds[:-1] + 1)
        piece_bounds, counts = offsets_of(sizes.values), sizes.lengths
        # A row that does not add up must not move those after it.
        shifts = token_bounds[ids.offsets] - piece_bounds[sizes.offsets]
        adds_up = np.diff(shifts) == 0
        owners, ranks = ranks_within(counts)
        chosen = np.flatnonzero((ranks % 2 == 1) & adds_up[owners])
        starts, stops = (piece_bounds[n] + shifts[owners[chosen]] for n in (chosen, chosen + 1))
        return _touching(token_bounds[:-1], token_stops, starts, stops), adds_up

    def _with_added_mark(self, ids: Ragged) -> Array:
        """Gives the indices of the tokens that start with a mark for which the text has no space.

        It may name too many, and those rows then do not add up.
        """
        if self._adds_marks in (None, "never"):
            return np.empty(0, np.int64)
        is_added = np.isin(ids.values, list(self._added))
        is_first = np.zeros(len(ids.values) + 1, bool)
        if self._adds_marks == "always":  # after each added token too
            is_first[1:] = is_added
        is_first[ids.offsets] = True
        return np.flatnonzero(is_first[:-1] & ~is_added)

    def _by_offsets(self, pieces: Sequence[str]) -> tuple[Array, Array]:
        """Gives one row's ids and marks, by the offsets of the tokenizers library."""
        if any(_ALIAS_START in piece for piece in pieces):
            # The template's tokens take the aliases, and the user's text its own spelling again.
            pieces = [self._swapped.sub(lambda m: self._swaps[m[0]], piece) for piece in pieces]
            encoder, originals = self._with_aliases
            encoding = encoder.encode_one("".join(pieces))
            ids = [originals.get(id, id) for id in encoding.ids]
        else:
            encoding = self.encoder.encode_one("".join(pieces))
            ids = encoding.ids
        offsets = np.fromiter(itertools.chain.from_iterable(encoding.offsets), np.int64)
        bounds = offsets_of(list(map(len, pieces)))
        flags = _touching(offsets[::2], offsets[1::2], bounds[1:-1:2], bounds[2::2])
        return np.array(ids, np.int32), flags

    @functools.cached_property
    def _with_aliases(self) -> tuple[Encoder, dict[int, int]]:
        """An encoder that finds guarded tokens only by their aliases, and each alias's true id."""
        content = json.loads(self.encoder.reference.to_str())
        guarded = [token for token in content["added_tokens"] if token["content"] in self._aliases]
        first_id = max(self.encoder.reference.get_vocab().values()) + 1
        for number, token in enumerate(guarded):
            alias = {"id": first_id + number, "content": self._aliases[token["content"]]}
            content["added_tokens"].append(token | alias | {"special": False})
            token["special"] = True
        encoder = Encoder(json.dumps(content))
        alias_ids = (encoder.reference.token_to_id(self._aliases[t["content"]]) for t in guarded)
        return encoder, dict(zip(alias_ids, (token["id"] for token in guarded), strict=True))


def _joined(rows: Sequence[Sequence[str]]) -> tuple[pa.Array, Ragged]:
    """Gives each row's text, and the sizes of its pieces in bytes."""
    pieces = Ragged.from_arrow(pa.array(itertools.chain.from_iterable(rows), pa.large_string()))
    sizes = Ragged.from_lengths(pieces.lengths, list(map(len, rows)))
    texts = Ragged(pieces.values, pieces.offsets[sizes.offsets])
    return texts.to_binary().view(pa.large_string()), sizes


def _marks_added(tokenizer: Any) -> str | None:
    """For a BPE like Llama 2's or Gemma's, tells where it adds a mark: never, first or always.

    It gives None unless writing spaces as marks is all else that the tokenizer does to a text.
    """
    model = tokenizer.model
    if not getattr(model, "byte_fallback", False) or model.token_to_id(_MARK) is None:
        return None
    if model.continuing_subword_prefix or model.end_of_word_suffix:
        return None
    normalizer, cutter = settings_of(tokenizer.normalizer), settings_of(tokenizer.pre_tokenizer)
    steps = [step for step in normalizer.get("normalizers", [normalizer]) if step]
    added = tokenizer.get_added_tokens_decoder().values()
    if not steps and cutter.get("type") == "Metaspace" and cutter["replacement"] == _MARK:
        scheme = str(cutter["prepend_scheme"])
    elif cutter and (cutter["type"] != "Split" or cutter["behavior"] == "Removed"):
        return None
    elif steps == [_REPLACE]:
        scheme = "never"
    elif steps == [_PREPEND, _REPLACE] and not any(token.normalized for token in added):
        scheme = "always"
    else:
        return None
    # Such a token may also come from spaces, and the start of a text could then not be told.
    is_unclear = scheme != "never" and any(_MARK in token.content for token in added)
    return None if is_unclear else scheme


def _spelled(token: str) -> int:
    """The number of bytes of text that a token of such a BPE stands for."""
    return 1 if _BYTE_TOKEN.fullmatch(token) else len(token.replace(_MARK, " ").encode())


def _touching(token_starts: Array, token_stops: Array, starts: Array, stops: Array) -> Array:
    """Flags the tokens that overlap one of the ranges. Both are in order."""
    is_filled = stops > starts
    firsts = np.searchsorted(token_stops, starts[is_filled], side="right")
    ends = np.searchsorted(token_starts, stops[is_filled], side="left")
    bounds = np.maximum.accumulate(np.column_stack([firsts, ends]).ravel())
    runs = np.diff(bounds, prepend=0, append=len(token_starts))
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs)


def _any_of(tokens: Collection[str]) -> re.Pattern[str]:
    """Compiles a pattern that matches the longest of the tokens. With none, it matches nothing."""
    by_length = sorted(tokens, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, by_length)) or r"[^\s\S]")
