"""Texts to ids. Text that looks like a special token stays text."""

import array
import functools
import itertools
import json
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from trainshards.core.arrays import Array, Ragged, contiguous, join_rows, narrowed
from trainshards.core.errors import JobError
from trainshards.tokenizer.saved import SavedTokenizer
from trainshards.tokenizer.words import WordCache, by_words

_DIFFERS = (
    "fastokens and tokenizers disagree on {}, so the slower tokenizers encoded {}. "
    "`tokenizer_backend` forces either."
)
_AWKWARD = (
    *("", " ", "a  b   \n\n\n\t\tc \r\n" + " " * 23 + "d  ", "I'm it's WE'LL don’t 'd'LL"),
    *("12345678901 3.14e-10 ½²٣", "é e\u0301 ﬁ Å ǅ İß", "中文，日本語。한국어 ไทย العربية हिन्दी"),
    *("👩‍👩‍👧 🇫🇷\ufe0f", "\0\x01\x1c\x7f\x85\xa0\u2003\u2028\u200b\u3000\ufeff\ufffd\U0010ffff"),
    *("=" * 300 + "\n" + "ab" * 300, "x_y.z(a[0]+=b//c);<div>\\n</div>"),
)
_SAMPLE_TEXTS, _SAMPLE_CHARACTERS = 8, 1000
# tokenizers keeps some hundred bytes for each token of a batch.
_BATCH_CHARACTERS = 2**19
_FAST_BATCH_CHARACTERS = 2**21
_WORDS_AT_ONCE = 512

_encoders: dict[tuple[str, bool, bool], "Encoder"] = {}


def encoder_for(
    tokenizer: SavedTokenizer, *, as_slow: bool = False, finds_special: bool = False
) -> "Encoder":
    """Loads a tokenizer once per process.

    Args:
        as_slow: Composes characters for BERT first, as transformers' Python tokenizer did.
        finds_special: Takes text that looks like a special token for that token.
    """
    key = tokenizer.fingerprint, as_slow, finds_special
    if key not in _encoders:
        _encoders[key] = Encoder(tokenizer.definition(), as_slow, finds_special)
    return _encoders[key]


class Encoder:
    """Gives the ids of `reference`, a `tokenizers.Tokenizer`, by a faster route where it can."""

    def __init__(self, definition: str, as_slow: bool = False, finds_special: bool = False) -> None:
        from tokenizers import Tokenizer, normalizers

        self._definition = definition
        self.reference = Tokenizer.from_str(definition)
        self.reference.encode_special_tokens = not finds_special
        if as_slow and isinstance(own := self.reference.normalizer, normalizers.BertNormalizer):
            self.reference.normalizer = normalizers.Sequence([normalizers.NFC(), own])
        added = self.reference.get_added_tokens_decoder()
        self._special = {id: token.content for id, token in added.items() if token.special}
        self.special_ids = list(self._special)
        self.model = type(self.reference.model).__name__
        self.is_byte_level = self.model == "BPE" and "ByteLevel" in repr(
            self.reference.pre_tokenizer
        )

    def encode(
        self, texts: Sequence[str], *, add_special_tokens: bool = False, backend: str = "auto"
    ) -> tuple[Ragged, list[str]]:
        """Returns the ids, and notices. "auto" checks its short cuts on a sample of the texts."""
        if backend == "fastokens" and self._fast is None:
            raise JobError("fastokens cannot run this tokenizer. Leave `tokenizer_backend` out.")
        notices = []
        step = max(1, len(texts) // _SAMPLE_TEXTS)
        sample = [text[:_SAMPLE_CHARACTERS] for text in texts[::step]]
        if backend != "tokenizers" and self._fast is not None:
            if backend == "auto" and not self._passes_awkward_strings:
                notices = [_DIFFERS.format("this tokenizer", "everything")]
            elif backend == "auto" and not self._agree(sample, add_special_tokens):
                notices = [_DIFFERS.format("some of the input", "those chunks")]
            else:
                return self._encode_fast(texts, add_special_tokens), []
        elif (
            backend == "auto"
            and self._words
            and self._passes_awkward_strings
            and self._agree(sample, add_special_tokens)
        ):
            return self._encode_fast(texts, add_special_tokens), []
        return self._encode_plainly(texts, add_special_tokens), notices

    def _encode_plainly(self, texts: Sequence[str], add_special_tokens: bool) -> Ragged:
        values, lengths = array.array("I"), []
        for encoding in self._encodings(texts, add_special_tokens):
            values.fromlist(encoding.ids)
            lengths.append(len(encoding))
        return Ragged.from_lengths(narrowed(np.array(values)), lengths)

    def encode_distinct(
        self, texts: pa.Array | pa.ChunkedArray, **options: Any
    ) -> tuple[Ragged, Array, list[str]]:
        """Encodes each distinct text once. Returns their ids, each text's row, and notices."""
        distinct = contiguous(texts).dictionary_encode()
        rows, notices = self.encode(distinct.dictionary.to_pylist(), **options)
        return rows, distinct.indices.to_numpy(), notices

    def encode_words(self, words: Sequence[str]) -> Array:
        """A row for each token: its word's index, its id, and its start and end in that word."""
        rows = [np.empty((0, 4), np.int32)]
        for first in range(0, len(words), _WORDS_AT_ONCE):
            batch = list(words[first : first + _WORDS_AT_ONCE])
            tokenizer = self._guarded if self._needs_guard(batch) else self.reference
            found = tokenizer.encode(batch, is_pretokenized=True, add_special_tokens=False)
            offsets = np.fromiter(itertools.chain.from_iterable(found.offsets), np.int32).reshape(
                -1, 2
            )
            owners, ids = (np.array(numbers, np.int32) for numbers in (found.word_ids, found.ids))
            rows.append(np.column_stack([first + owners, ids, offsets]))
        return np.concatenate(rows, dtype=np.int32)

    def _encodings(self, texts: Sequence[str], add_special_tokens: bool) -> Any:
        """Yields an Encoding of the tokenizers library for each text."""
        for batch in _batches(texts, _BATCH_CHARACTERS):
            tokenizer = self._guarded if self._needs_guard(batch) else self.reference
            yield from tokenizer.encode_batch_fast(batch, add_special_tokens=add_special_tokens)

    def _needs_guard(self, texts: list[str]) -> bool:
        if self.model != "Unigram":
            return False
        joined = unicodedata.normalize("NFKC", "\n".join(texts))
        return any(token in joined for token in self._special.values())

    @functools.cached_property
    def _guarded(self) -> Any:
        """A Unigram model has its special tokens among its pieces, and would find them in text."""
        from tokenizers import Tokenizer, models

        model = json.loads(self._definition)["model"]
        pieces = [
            (f"\0 {piece}" if id in self._special else piece, score)
            for id, (piece, score) in enumerate(model["vocab"])
        ]
        tokenizer = Tokenizer.from_str(self._definition)
        tokenizer.model = models.Unigram(pieces, model["unk_id"], model.get("byte_fallback", False))
        tokenizer.encode_special_tokens = True
        return tokenizer

    @functools.cached_property
    def _fast(self) -> Any:
        if not self.is_byte_level:
            return None
        try:
            import fastokens

            return fastokens.Tokenizer.from_json_str(self._definition)
        except (ImportError, ValueError):  # no build for this machine, or a part that it lacks
            return None

    @functools.cached_property
    def _words(self) -> WordCache | None:
        """For a tokenizer that first cuts at white space and drops it, as BERT's and T5's do."""

        def ids_of(words: list[bytes]) -> Ragged:
            owners, ids = self.encode_words([word.decode() for word in words]).T[:2]
            return Ragged.from_lengths(ids, np.bincount(owners, minlength=len(words)))

        first_step = repr(self.reference.pre_tokenizer).removeprefix("Sequence(pretokenizers=[")
        added = self.reference.get_added_tokens_decoder().values()
        has_phrases = any(token.content.split() != [token.content] for token in added)
        cuts_words = first_step.startswith(("BertPreTokenizer", "WhitespaceSplit"))
        return WordCache(ids_of) if cuts_words and not (has_phrases or self.is_byte_level) else None

    def _encode_by_words(
        self, texts: Sequence[str], cache: WordCache, add_special_tokens: bool
    ) -> Ragged:
        values, offsets = by_words(texts, cache)
        parts = [Ragged(narrowed(values), offsets)]
        if add_special_tokens:
            example = self.reference.encode("a")
            own = [place for place, part in enumerate(example.sequence_ids) if part is not None]
            around = (example.ids[: min(own, default=0)], example.ids[max(own, default=-1) + 1 :])
            before, after = (
                Ragged.from_matrix(np.tile(narrowed(np.array(ids, np.int64)), (len(texts), 1)))
                for ids in around
            )
            parts = [before, *parts, after]
        return join_rows(*parts)

    @functools.cached_property
    def _passes_awkward_strings(self) -> bool:
        texts = [*_AWKWARD, *(f"a {token} b{token}" for token in list(self._special.values())[:20])]
        return self._agree(texts, False) and self._agree(texts, True)

    def _agree(self, texts: Sequence[str], add_special_tokens: bool) -> bool:
        values, offsets = self._encode_fast(texts, add_special_tokens)
        expected = [encoding.ids for encoding in self._encodings(texts, add_special_tokens)]
        return [
            values[start:stop].tolist() for start, stop in itertools.pairwise(offsets)
        ] == expected

    def _encode_fast(self, texts: Sequence[str], add_special_tokens: bool) -> Ragged:
        batches = _batches(texts, _FAST_BATCH_CHARACTERS)
        parts = [self._encode_fast_batch(batch, add_special_tokens) for batch in batches]
        values = np.concatenate([part.values for part in parts])
        return Ragged.from_lengths(values, np.concatenate([part.lengths for part in parts]))

    def _encode_fast_batch(self, texts: list[str], add_special_tokens: bool) -> Ragged:
        if self._words:
            return self._encode_by_words(texts, self._words, add_special_tokens)
        ids, offsets = self._fast.encode_batch_flat(
            list(texts),
            add_special_tokens=add_special_tokens,
            split_special_tokens=self.reference.encode_special_tokens,
        )
        values: Array = np.frombuffer(ids, np.uint32)
        return Ragged(narrowed(values), np.frombuffer(offsets, np.int64))


def _batches(texts: Sequence[str], characters: int) -> Iterator[list[str]]:
    weights = np.cumsum([len(text) + 64 for text in texts]) // characters
    bounds = [0, *(np.flatnonzero(np.diff(weights)) + 1).tolist(), len(texts)]
    return (list(texts[start:stop]) for start, stop in itertools.pairwise(bounds))
