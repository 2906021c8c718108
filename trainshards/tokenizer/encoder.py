"""Texts to ids. Text that looks like a special token stays text."""

import array
import functools
import itertools
import json
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import pyarrow as pa

from trainshards.core.arrays import Array, Ragged, contiguous, join_rows, narrowed
from trainshards.core.errors import JobError
from trainshards.tokenizer.leading_space import without_leading_space
from trainshards.tokenizer.pieces import PIECE_CHARACTERS, Cutter
from trainshards.tokenizer.saved import SavedTokenizer
from trainshards.tokenizer.trimming import stop_harmful_trimming
from trainshards.tokenizer.wordpiece import AsciiWordPiece
from trainshards.tokenizer.words import WordCache, by_words

_DIFFERS = (
    "fastokens and tokenizers disagree on {}, so the slower tokenizers encoded {}. "
    "`tokenizer_backend` forces either."
)
_NO_DROPOUT = (
    "The tokenizer's BPE dropout of {} is turned off, also in the saved copy, so that a text "
    "always gives the same ids."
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
_WORD_BATCH_CHARACTERS = 2**15
_NO_TOKEN = 2**32 - 1

_encoders: dict[tuple[str, bool, bool, bool], "Encoder"] = {}


def encoder_for(
    tokenizer: SavedTokenizer,
    *,
    as_slow: bool = False,
    finds_special: bool = False,
    mid_text: bool = False,
) -> "Encoder":
    """Loads a tokenizer once per process.

    Args:
        as_slow: Composes characters for BERT first, as transformers' Python tokenizer did.
        finds_special: Takes text that looks like a special token for that token.
        mid_text: For texts that go on from another, and so must not be given a leading space.
    """
    key = tokenizer.fingerprint, as_slow, finds_special, mid_text
    if key not in _encoders:
        definition = tokenizer.definition()
        changed = without_leading_space(definition) if mid_text else definition
        if changed is None:
            _encoders[key] = encoder_for(tokenizer, as_slow=as_slow, finds_special=finds_special)
            return _encoders[key]
        _encoders[key] = Encoder(changed, as_slow, finds_special)
        if dropout := tokenizer.facts.get("dropout_turned_off"):
            _encoders[key].notices.append(_NO_DROPOUT.format(dropout))
    return _encoders[key]


class Encoder:
    """Gives the ids of `reference`, a `tokenizers.Tokenizer`, by a faster route where it can.

    Attributes:
        stopped_trimming: Whether offsets are left untrimmed, against what the tokenizer asks.
        notices: What the user should hear whenever it encodes.
        cutter: Cuts long texts into pieces.
    """

    def __init__(self, definition: str, as_slow: bool = False, finds_special: bool = False) -> None:
        from tokenizers import Tokenizer, normalizers

        self._definition = definition
        self.reference = Tokenizer.from_str(definition)
        self.reference.encode_special_tokens = not finds_special
        if as_slow and isinstance(own := self.reference.normalizer, normalizers.BertNormalizer):
            self.reference.normalizer = normalizers.Sequence([normalizers.NFC(), own])
        added = self.reference.get_added_tokens_decoder()
        self.notices: list[str] = []
        self._special = {id: token.content for id, token in added.items() if token.special}
        self.special_ids = list(self._special)
        self.model = type(self.reference.model).__name__
        self.is_byte_level = self.model == "BPE" and "ByteLevel" in repr(
            self.reference.pre_tokenizer
        )
        self.stopped_trimming = False
        with suppress(JobError), _explained():  # without an UNK, it may fail on the trial
            self.stopped_trimming = stop_harmful_trimming(self.reference, self.is_byte_level)
        self.cutter = Cutter(self.encode_one, self.model == "Unigram")

    @functools.cached_property
    def unknown_id(self) -> int | None:
        """The id for what the model cannot spell. GPT-2 names an UNK token, but never gives it."""
        if self.model == "Unigram":
            return json.loads(self._definition)["model"]["unk_id"]
        token = self.reference.model.unk_token
        return self.reference.token_to_id(token) if token else None

    def encode(
        self, texts: Sequence[str], *, add_special_tokens: bool = False, backend: str = "auto"
    ) -> tuple[Ragged, list[str]]:
        """Returns the ids, and notices. "auto" checks its short cuts on a sample of the texts."""
        if backend == "fastokens" and self._fast is None:
            raise JobError("fastokens cannot run this tokenizer. Leave `tokenizer_backend` out.")
        is_fast, notices = self._may_go_fast(texts, add_special_tokens, backend)
        route = self._encode_fast if is_fast else self._encode_plainly
        if max(map(len, texts), default=0) <= PIECE_CHARACTERS:
            return route(texts, add_special_tokens), self.notices + notices
        parts = []
        for is_long, run in itertools.groupby(texts, lambda text: len(text) > PIECE_CHARACTERS):
            if is_long:
                parts += [self._encode_in_pieces(text, route, add_special_tokens) for text in run]
            else:
                parts.append(route(list(run), add_special_tokens))
        return _stacked(parts), self.notices + notices

    def _may_go_fast(
        self, texts: Sequence[str], add_special_tokens: bool, backend: str
    ) -> tuple[bool, list[str]]:
        if backend != "auto" or not (self._fast or self._words):
            return backend == "fastokens", []
        step = max(1, len(texts) // _SAMPLE_TEXTS)
        sample = [text[:_SAMPLE_CHARACTERS] for text in texts[::step]]
        if not self._passes_awkward_strings:
            notice = _DIFFERS.format("this tokenizer", "everything")
        elif not self._agree(sample, add_special_tokens):
            notice = _DIFFERS.format("some of the input", "those chunks")
        else:
            return True, []
        return False, [notice] if self._fast else []

    def _encode_in_pieces(
        self, text: str, route: Callable[[list[str], bool], Ragged], add_special_tokens: bool
    ) -> Ragged:
        pieces = self.cutter.pieces(text)
        ids = [route([text[start:stop]], False).values[skip:] for start, stop, skip in pieces]
        if add_special_tokens:
            ids = [self.around[0], *ids, self.around[1]]
        return Ragged.from_matrix(np.concatenate(ids)[np.newaxis])

    @functools.cached_property
    def around(self) -> tuple[Array, Array]:
        """The special tokens before a text, and those after it."""
        text = self.reference.encode("", add_special_tokens=False)
        text.pad(1, pad_id=_NO_TOKEN)
        ids = np.array(self.reference.post_process(text).ids)
        place = np.argmax(ids == _NO_TOKEN)
        return narrowed(ids[:place]), narrowed(ids[place + 1 :])

    def encode_one(self, text: str) -> Any:
        """Gives an Encoding of the tokenizers library, with offsets and no special tokens added."""
        with _explained():
            return self._tokenizer_for([text]).encode(text, add_special_tokens=False)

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

    def share_lost(self, texts: Sequence[str]) -> float:
        """The share of their letters and digits that no token covers, or only UNK."""
        lost = total = 0
        with suppress(JobError):  # half a word may be more than a tokenizer without an UNK can take
            for text in texts:
                found = self.encode_one(text)
                is_lost = np.fromiter(map(str.isalnum, text), bool, len(text))
                total += int(is_lost.sum())
                for id, (start, stop) in zip(found.ids, found.offsets, strict=True):
                    if id != self.unknown_id:
                        is_lost[start:stop] = False
                lost += int(is_lost.sum())
        return lost / max(1, total)

    def encode_words(self, words: Sequence[str]) -> Array:
        """A row for each token: its word's index, its id, and its start and end in that word."""
        rows, first = [np.empty((0, 4), np.int32)], 0
        for batch in _batches(words, _WORD_BATCH_CHARACTERS):
            with _explained():
                found = self._tokenizer_for(batch).encode(
                    batch, is_pretokenized=True, add_special_tokens=False
                )
            offsets = np.fromiter(itertools.chain.from_iterable(found.offsets), np.int32).reshape(
                -1, 2
            )
            owners, ids = (np.array(numbers, np.int32) for numbers in (found.word_ids, found.ids))
            rows.append(np.column_stack([first + owners, ids, offsets]))
            first += len(batch)
        return np.concatenate(rows, dtype=np.int32)

    def _encodings(self, texts: Sequence[str], add_special_tokens: bool) -> Any:
        """Yields an Encoding of the tokenizers library for each text."""
        for batch in _batches(texts, _BATCH_CHARACTERS):
            with _explained():
                found = self._tokenizer_for(batch).encode_batch_fast(
                    batch, add_special_tokens=add_special_tokens
                )
            yield from found

    def _tokenizer_for(self, texts: list[str]) -> Any:
        if self.model != "Unigram" or not self.reference.encode_special_tokens:
            return self.reference
        joined = unicodedata.normalize("NFKC", "\n".join(texts))
        needs_guard = any(token in joined for token in self._special.values())
        return self._guarded if needs_guard else self.reference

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
        tokenizer.post_processor = self.reference.post_processor
        return tokenizer

    @functools.cached_property
    def _fast(self) -> Any:
        if not self.is_byte_level:
            return None
        try:
            import fastokens

            return fastokens.Tokenizer.from_json_str(self._definition)
        except BaseException as error:  # no build for this machine, or a part that it lacks
            _raise_if_interrupt(error)
            return None

    @functools.cached_property
    def _words(self) -> WordCache | None:
        """For a tokenizer that first cuts at white space and drops it, as BERT's and T5's do."""
        first_step = repr(self.reference.pre_tokenizer).removeprefix("Sequence(pretokenizers=[")
        added = self.reference.get_added_tokens_decoder().values()
        has_phrases = any(token.content.split() != [token.content] for token in added)
        cuts_words = first_step.startswith(("BertPreTokenizer", "WhitespaceSplit"))
        if not cuts_words or has_phrases or self.is_byte_level:
            return None
        return WordCache(self._ids_of_words)

    @functools.cached_property
    def _ascii(self) -> AsciiWordPiece | None:
        return AsciiWordPiece(self.reference) if AsciiWordPiece.suits(self.reference) else None

    def _ids_of_words(self, words: list[bytes]) -> Ragged:
        parts, others = [], np.arange(len(words))
        if self._ascii:
            rows, is_other = self._ascii.encode(Ragged.from_arrow(pa.array(words, pa.binary())))
            parts, others = [rows], np.flatnonzero(is_other)
        owners, ids = self.encode_words([words[row].decode() for row in others.tolist()]).T[:2]
        lengths = np.bincount(others[owners], minlength=len(words))
        return join_rows(*parts, Ragged.from_lengths(ids, lengths))

    def _encode_by_words(
        self, texts: Sequence[str], cache: WordCache, add_special_tokens: bool
    ) -> Ragged:
        values, offsets = by_words(texts, cache)
        parts = [Ragged(narrowed(values), offsets)]
        if add_special_tokens:
            before, after = (
                Ragged.from_matrix(np.tile(ids, (len(texts), 1))) for ids in self.around
            )
            parts = [before, *parts, after]
        return join_rows(*parts)

    @functools.cached_property
    def _passes_awkward_strings(self) -> bool:
        texts = [*_AWKWARD, *(f"a {token} b{token}" for token in list(self._special.values())[:20])]
        adds_tokens = self.reference.post_processor is not None
        return self._agree(texts, False) and (not adds_tokens or self._agree(texts, True))

    def _agree(self, texts: Sequence[str], add_special_tokens: bool) -> bool:
        try:
            values, offsets = self._encode_fast(texts, add_special_tokens)
            expected = [encoding.ids for encoding in self._encodings(texts, add_special_tokens)]
        except JobError:  # a tokenizer without an UNK may still know all of the input
            return False
        return [
            values[start:stop].tolist() for start, stop in itertools.pairwise(offsets)
        ] == expected

    def _encode_fast(self, texts: Sequence[str], add_special_tokens: bool) -> Ragged:
        batches = _batches(texts, _FAST_BATCH_CHARACTERS)
        return _stacked([self._fast_or_plainly(batch, add_special_tokens) for batch in batches])

    def _fast_or_plainly(self, texts: list[str], add_special_tokens: bool) -> Ragged:
        """The reference takes over just the texts on which the short cut fails."""
        try:
            return self._encode_fast_batch(texts, add_special_tokens)
        except BaseException as error:
            _raise_if_interrupt(error)
        if len(texts) <= 1:
            return self._encode_plainly(texts, add_special_tokens)
        step = 1 + len(texts) // 32
        groups = (texts[first : first + step] for first in range(0, len(texts), step))
        return _stacked([self._fast_or_plainly(group, add_special_tokens) for group in groups])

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


def _raise_if_interrupt(error: BaseException) -> None:
    """A panic in Rust is no Exception, and its class cannot be imported."""
    if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
        raise error


@contextmanager
def _explained() -> Iterator[None]:
    """The tokenizers library raises bare Exceptions."""
    try:
        yield
    except BaseException as error:
        _raise_if_interrupt(error)
        raise JobError(
            f"The tokenizer cannot encode a text of the input: {error}\n"
            "Choose a tokenizer that knows all its characters, or has an UNK token."
        ) from error


def _stacked(parts: list[Ragged]) -> Ragged:
    if len(parts) == 1:
        return parts[0]
    values = np.concatenate([part.values for part in parts])
    return Ragged.from_lengths(values, np.concatenate([part.lengths for part in parts]))


def _batches(texts: Sequence[str], characters: int) -> Iterator[list[str]]:
    weights = np.cumsum([len(text) + 64 for text in texts]) // characters
    bounds = [0, *(np.flatnonzero(np.diff(weights)) + 1).tolist(), len(texts)]
    return (list(texts[start:stop]) for start, stop in itertools.pairwise(bounds))
