"""Texts to ids. Text that looks like a special token stays text."""

import array
import functools
import itertools
import json
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from trainshards.arrays import Array, Ragged, contiguous, narrowed
from trainshards.errors import JobError
from trainshards.tokenizer.saved import SavedTokenizer

BACKENDS = ("auto", "fastokens", "tokenizers")

_DIFFERS = (
    "fastokens and tokenizers disagree on {}, so the slower tokenizers encoded {}. "
    "--tokenizer_backend forces either."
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
        """Returns the ids, and notices. "auto" checks fastokens on a sample of the texts."""
        if backend == "fastokens" and self._fast is None:
            raise JobError("fastokens cannot run this tokenizer. Leave --tokenizer_backend out.")
        notices = []
        if backend != "tokenizers" and self._fast is not None:
            step = max(1, len(texts) // _SAMPLE_TEXTS)
            sample = [text[:_SAMPLE_CHARACTERS] for text in texts[::step]]
            if backend == "auto" and not self._passes_awkward_strings:
                notices = [_DIFFERS.format("this tokenizer", "everything")]
            elif backend == "auto" and not self._agree(sample, add_special_tokens):
                notices = [_DIFFERS.format("some of the input", "those chunks")]
            else:
                return self._encode_fast(texts, add_special_tokens), []
        values, lengths = array.array("I"), []
        for encoding in self.encodings(texts, add_special_tokens):
            values.fromlist(encoding.ids)
            lengths.append(len(encoding))
        return Ragged.from_lengths(narrowed(np.array(values)), lengths), notices

    def encode_distinct(
        self, texts: pa.Array | pa.ChunkedArray, **options: Any
    ) -> tuple[Ragged, Array, list[str]]:
        """Encodes each distinct text once. Returns their ids, each text's row, and notices."""
        distinct = contiguous(texts).dictionary_encode()
        rows, notices = self.encode(distinct.dictionary.to_pylist(), **options)
        return rows, distinct.indices.to_numpy(), notices

    def encodings(
        self, texts: Sequence[str], add_special_tokens: bool = False, *, offsets: bool = False
    ) -> Any:
        """Yields an Encoding of the tokenizers library for each text."""
        method = "encode_batch" if offsets else "encode_batch_fast"
        weights = np.cumsum([len(text) + 64 for text in texts]) // _BATCH_CHARACTERS
        bounds = [0, *(np.flatnonzero(np.diff(weights)) + 1).tolist(), len(texts)]
        for start, stop in itertools.pairwise(bounds):
            batch = list(texts[start:stop])
            tokenizer = self._guarded if self._needs_guard(batch) else self.reference
            yield from getattr(tokenizer, method)(batch, add_special_tokens=add_special_tokens)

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
    def _passes_awkward_strings(self) -> bool:
        texts = [*_AWKWARD, *(f"a {token} b{token}" for token in list(self._special.values())[:20])]
        return self._agree(texts, False) and self._agree(texts, True)

    def _agree(self, texts: Sequence[str], add_special_tokens: bool) -> bool:
        values, offsets = self._encode_fast(texts, add_special_tokens)
        expected = [encoding.ids for encoding in self.encodings(texts, add_special_tokens)]
        return [
            values[start:stop].tolist() for start, stop in itertools.pairwise(offsets)
        ] == expected

    def _encode_fast(self, texts: Sequence[str], add_special_tokens: bool) -> Ragged:
        ids, offsets = self._fast.encode_batch_flat(
            list(texts),
            add_special_tokens=add_special_tokens,
            split_special_tokens=self.reference.encode_special_tokens,
        )
        values: Array = np.frombuffer(ids, np.uint32)
        return Ragged(narrowed(values), np.frombuffer(offsets, np.int64))
