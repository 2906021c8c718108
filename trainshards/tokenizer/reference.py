"""Texts to ids by the tokenizers library alone, against which each faster backend is checked."""

import array
import functools
import itertools
import json
import re
import string
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from trainshards.core.arrays import Array, Ragged, narrowed
from trainshards.core.errors import JobError
from trainshards.core.garbage import without_collections
from trainshards.tokenizer.special_tokens import tokens_around

# tokenizers keeps some hundred bytes for each token of a batch.
_BATCH_CHARACTERS = 2**19
_WORD_BATCH_CHARACTERS = 2**15
_TEXT_CHARACTERS = 64  # what each text costs it beside its content
# Only a Unigram model has a list for its vocabulary. Within a string, the quotes would be escaped.
_UNIGRAM = re.compile(r'"vocab"\s*:\s*\[')

BYTE_LEVEL_SPACE = "\u0120"
# Short ones too, since WordPiece gives one UNK for a word that it cannot spell.
_TRIAL_WORDS = ("a", "b", "1", "WordWord12\u6e21\xa0" + "a".join(string.punctuation) + "b")

# Texts on which two implementations of a tokenizer are likely to differ.
AWKWARD_TEXTS = (
    *("", " ", "a  b   \n\n\n\t\tc \r\n" + " " * 23 + "d  ", "I'm it's WE'LL don’t 'd'LL"),
    *("12345678901 3.14e-10 ½²٣", "é e\u0301 ﬁ Å ǅ İß", "中文，日本語。한국어 ไทย العربية हिन्दी"),
    *("👩‍👩‍👧 🇫🇷\ufe0f", "\0\x01\x1c\x7f\x85\xa0\u2003\u2028\u200b\u3000\ufeff\ufffd"),
    *("\U0010ffff", "=" * 300 + "\n" + "ab" * 300, "x_y.z(a[0]+=b//c);<div>\\n</div>"),
)


class ReferenceEncoder:
    """Wraps the tokenizers library. `definition` is the text of a tokenizer.json.

    `encoder_for` explains the other arguments.

    Attributes:
        reference: The `tokenizers.Tokenizer`.
        model: The kind of its model, such as "BPE", "Unigram" or "WordPiece".
        stopped_trimming: Whether offsets are left untrimmed, against what the tokenizer asks.
    """

    def __init__(self, definition: str, as_slow: bool, finds_special: bool) -> None:
        from tokenizers import Tokenizer, normalizers

        self._definition = definition
        if not finds_special and _UNIGRAM.search(definition):
            with without_collections():
                self.reference, self.unknown_id = _load_guarded(definition)
        else:
            self.reference = Tokenizer.from_str(definition)
        self.reference.encode_special_tokens = not finds_special
        own = self.reference.normalizer
        if as_slow and isinstance(own, normalizers.BertNormalizer):
            self.reference.normalizer = normalizers.Sequence([normalizers.NFC(), own])
        added = self.reference.get_added_tokens_decoder()
        self._special = {id: token.content for id, token in added.items() if token.special}
        self.special_ids = list(self._special)
        self.model = type(self.reference.model).__name__
        pre_tokenizer = repr(self.reference.pre_tokenizer)
        self.is_byte_level = self.model == "BPE" and "ByteLevel" in pre_tokenizer
        self.stopped_trimming = False
        with suppress(JobError), as_job_error():  # without an UNK, it may fail on the trial
            self.stopped_trimming = _stop_harmful_trimming(self.reference, self.is_byte_level)

    @functools.cached_property
    def unknown_id(self) -> int | None:
        """The id for what the model cannot spell. GPT-2 names an UNK token, but never gives it."""
        if self.model == "Unigram":
            return json.loads(self._definition)["model"]["unk_id"]
        token = self.reference.model.unk_token
        return self.reference.token_to_id(token) if token else None

    @functools.cached_property
    def around(self) -> tuple[Array, Array]:
        """The special tokens that the tokenizer puts before a text, and those after it."""
        before, after = tokens_around(self._definition)
        return narrowed(np.array(before, np.int64)), narrowed(np.array(after, np.int64))

    def encode_one(self, text: str) -> Any:
        """Gives an Encoding of the tokenizers library, with offsets and no special tokens added."""
        with as_job_error():
            return self.reference.encode(text, add_special_tokens=False)

    def share_lost(self, texts: Sequence[str]) -> float:
        """Gives the share of the texts' letters and digits that no token covers, or only UNK."""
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
        """Encodes each word by itself.

        Gives a row for each token: its word's index, its id, and its start and end in that word.
        """
        rows, first = [np.empty((0, 4), np.int32)], 0
        for batch in _batches(words, _WORD_BATCH_CHARACTERS):
            with as_job_error():
                found = self.reference.encode(batch, is_pretokenized=True, add_special_tokens=False)
            offsets = np.fromiter(itertools.chain.from_iterable(found.offsets), np.int32)
            owners, ids = (np.array(numbers, np.int32) for numbers in (found.word_ids, found.ids))
            rows.append(np.column_stack([first + owners, ids, offsets.reshape(-1, 2)]))
            first += len(batch)
        return np.concatenate(rows, dtype=np.int32)

    def _by_reference(self, texts: pa.Array) -> Ragged:
        """Gives the ids of each text, without special tokens around them."""
        values, lengths = array.array("I"), []
        for batch in _batches(texts.to_pylist(), _BATCH_CHARACTERS):
            with as_job_error():
                encodings = self.reference.encode_batch_fast(batch, add_special_tokens=False)
            for encoding in encodings:
                values.fromlist(encoding.ids)
                lengths.append(len(encoding))
        return Ragged.from_lengths(narrowed(np.array(values)), lengths)


def _load_guarded(definition: str) -> tuple[Any, int | None]:
    """Loads a Unigram tokenizer in which no text can spell a special token. Also gives its UNK.

    Such a model has its special tokens among its pieces, and would find them in text. They are
    renamed before it is loaded, since a second model would take hundreds of megabytes.
    """
    from tokenizers import Tokenizer

    content = orjson.loads(definition)
    model, added = content.pop("model"), content.get("added_tokens", [])
    for token in added:
        if token["special"] and token["id"] < len(model["vocab"]):
            model["vocab"][token["id"]][0] = f"\0 {token['content']}"
    unknown, renamed = model["unk_id"], orjson.dumps({"model": model})
    del model
    # Added tokens take their ids from the model that they are loaded with, and then keep them.
    ids = {token["content"]: token["id"] for token in added}
    content["model"] = {"type": "WordLevel", "vocab": ids, "unk_token": ""}
    tokenizer = Tokenizer.from_buffer(orjson.dumps(content))
    tokenizer.model = Tokenizer.from_buffer(renamed).model
    return tokenizer, unknown


@contextmanager
def as_job_error() -> Iterator[None]:
    """Turns the failure of a tokenizing library into a JobError, and lets an interrupt pass.

    Such a failure is a bare Exception, or a Rust panic, whose class cannot be imported.
    """
    try:
        yield
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise JobError(
            f"The tokenizer cannot encode a text of the input: {error}\n"
            "Choose a tokenizer that knows all its characters, or has an UNK token."
        ) from error


def _batches(texts: Sequence[str], characters: int) -> Iterator[list[str]]:
    sizes = np.array([_TEXT_CHARACTERS + len(text) for text in texts], np.int64)
    return (list(texts[start:stop]) for start, stop in batch_bounds(sizes, characters))


def batch_bounds(sizes: Array, most: int) -> Iterator[tuple[int, int]]:
    """Gives the start and stop of each batch of about `most` in size. There is at least one."""
    weights = np.cumsum(sizes) // most
    return itertools.pairwise([0, *(np.flatnonzero(np.diff(weights)) + 1).tolist(), len(sizes)])


def _stop_harmful_trimming(tokenizer: Any, spaces_words: bool) -> bool:
    """Turns off the trimming of offsets if that loses letters, and says whether it did.

    Trimming moves a token's start past its leading space. Where the tokenizer added that space
    itself, the text has a letter in its place.

    Args:
        tokenizer: A `tokenizers.Tokenizer`, which is changed in place.
        spaces_words: Whether the words that it gets have a space before them.
    """
    processor = tokenizer.post_processor
    state = b"" if processor is None else processor.__getstate__()
    untrimmed = state.replace(b'"trim_offsets":true', b'"trim_offsets":false')
    if untrimmed == state:
        return False
    words = [f" {word}" if spaces_words else word for word in _TRIAL_WORDS]

    def encoded_with(settings: bytes) -> Any:
        processor.__setstate__(settings)
        tokenizer.post_processor = processor
        return tokenizer.encode(words, is_pretokenized=True, add_special_tokens=False)

    whole, trimmed = encoded_with(untrimmed), encoded_with(state)
    tokens = zip(whole.tokens, whole.word_ids, whole.offsets, trimmed.offsets, strict=True)
    loses_letters = any(
        token.startswith(BYTE_LEVEL_SPACE) and words[word][start:later].strip()
        for token, word, (start, _), (later, _) in tokens
    )
    if loses_letters:
        encoded_with(untrimmed)
    return loses_letters
