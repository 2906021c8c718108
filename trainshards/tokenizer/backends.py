"""Other ways to a tokenizer's ids than the tokenizers library. None adds special tokens."""

import importlib
import itertools
import mmap
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from trainshards.core.arrays import Array, Ragged, narrowed
from trainshards.core.garbage import without_collections
from trainshards.kernels import words
from trainshards.tokenizer.sentencepiece_model import CONTROL, USER_DEFINED, parsed, processor_of

# A process may grow by so much before gigatoken starts afresh, and then always by the second.
_MOST_GROWTH_BYTES, _LEAST_GROWTH_BYTES = 208 * 2**20, 64 * 2**20
_BYTE_VALUES = 256
_PAGE_BYTES, _TOP_BITS = 4096, np.uint64(0x8080808080808080)
# So many calls of gigatoken cost what one batch does, and they need no import of awkward.
_MOST_ONE_BY_ONE = 2048
_SAMPLE_TEXTS = 8
_UNASSIGNED = r"[^\p{L}\p{M}\p{N}\p{P}\p{S}\p{Z}\p{Cc}\p{Cf}\p{Co}]"

_BLOCK = 2**10  # characters. The surrogates fill two such blocks, and no text holds one.

_is_known_character = np.zeros(sys.maxunicode + 1, bool)
_blocks_asked: set[int] = set()


class Backend(Protocol):
    """Encodes texts. It may raise anything, for a tokenizer or a text that it cannot take."""

    name: str

    def encode(self, texts: pa.Array) -> Ragged:
        """Gives the ids of each text, in a narrow type."""

    def declines(self, texts: pa.Array) -> Array:
        """Flags the texts for which `encode` may give wrong ids."""
        return np.zeros(len(texts), bool)


def import_libraries() -> None:
    """Imports what most tokenizers need."""
    with without_collections():
        for name in ("tokenizers", "gigatoken"):
            importlib.import_module(name)


class Gigatoken(Backend):
    """The gigatoken library, which runs byte-level BPE and SentencePiece's BPE."""

    name = "gigatoken"

    def __init__(self, definition: str, finds_special: bool) -> None:
        content = orjson.loads(definition)
        vocabulary, added = content["model"]["vocab"], content["added_tokens"]
        self._size = 1 + max([*vocabulary.values(), *(token["id"] for token in added)])
        self._type = np.min_scalar_type(self._size + _BYTE_VALUES)
        if not finds_special:  # it has no switch for that
            content["added_tokens"] = [token for token in added if not token["special"]]
        is_byte_level = b"ByteLevel" in orjson.dumps(content["pre_tokenizer"])
        if _has_ignored_settings(content, is_byte_level):
            raise ValueError("gigatoken would ignore a setting")
        lacking = []
        if is_byte_level:
            from tokenizers.pre_tokenizers import ByteLevel

            # It needs every byte. Those that are made up here give themselves away by their ids.
            lacking = sorted(set(ByteLevel.alphabet()) - vocabulary.keys())
            vocabulary |= {byte: self._size + number for number, byte in enumerate(lacking)}
        self._lacks_bytes = bool(lacking)
        self._definition, self._in_use = orjson.dumps(content), threading.Lock()
        del content, vocabulary  # so that the library can use their memory
        import_libraries()  # now, or their memory would count as growth
        self._start()
        self._most_bytes = _resident_bytes() + _MOST_GROWTH_BYTES

    def _start(self) -> None:
        from gigatoken.gigatoken_rs import load_hf_json

        self._tokenizer = load_hf_json(self._definition)

    def encode(self, texts: pa.Array) -> Ragged:
        """Encodes the texts. The library is reloaded at times, since its cache is unbounded."""
        with self._in_use:
            if _resident_bytes() > self._most_bytes:
                del self._tokenizer
                self._start()
                self._most_bytes = max(self._most_bytes, _resident_bytes() + _LEAST_GROWTH_BYTES)
            encode = self._one_by_one if len(texts) <= _MOST_ONE_BY_ONE else self._as_batch
            rows = encode(Ragged.from_arrow(texts))
        if self._lacks_bytes and rows.values.max(initial=0) >= self._size:
            raise ValueError("the vocabulary lacks a byte of the text")
        return rows

    def _one_by_one(self, texts: Ragged) -> Ragged:
        content, encode = texts.values.data, self._tokenizer.encode
        bounds = itertools.pairwise(texts.offsets.tolist())
        rows = [encode(bytes(content[start:stop])).astype(self._type) for start, stop in bounds]
        return Ragged.from_lengths(np.frombuffer(b"".join(rows), self._type), list(map(len, rows)))

    def _as_batch(self, texts: Ragged) -> Ragged:
        with without_collections():
            import awkward as ak

        content = ak.contents.NumpyArray(texts.values, parameters={"__array__": "byte"})
        batch = ak.contents.ListOffsetArray(
            ak.index.Index64(texts.offsets), content, parameters={"__array__": "bytestring"}
        )
        found = self._tokenizer.encode_batch(ak.Array(batch), parallel=False).layout
        rows = Ragged(found.content.data.astype(self._type), found.offsets.data)
        # The few texts that the encoder compares with tokenizers never come this way.
        sample = np.arange(0, len(texts.offsets) - 1, 1 + len(texts.offsets) // _SAMPLE_TEXTS)
        if not all(map(np.array_equal, rows.take(sample), self._one_by_one(texts.take(sample)))):
            raise ValueError("a batch gives other ids than its single texts")
        return rows

    def declines(self, texts: pa.Array) -> Array:
        """Flags the texts with a recent character, since its tables are newer than tokenizers'."""
        rows = Ragged.from_arrow(texts)
        beyond_ascii = str(_beyond_ascii(rows.values).data, "utf-8")
        is_new = _are_new(np.frombuffer(beyond_ascii.encode("utf-32-le"), "<u4"))
        if not is_new.any():
            return super().declines(texts)
        starts_new: Array = rows.values >= 0xC0  # the first byte of each of those characters
        starts_new[starts_new.copy()] = is_new
        return rows.rows_with(starts_new)


def _has_ignored_settings(content: dict[str, Any], is_byte_level: bool) -> bool:
    """Whether the tokenizer has a setting that gigatoken would silently ignore."""
    added = content["added_tokens"]
    strips = any(token["lstrip"] or token["rstrip"] for token in added)
    return bool(
        any(token["single_word"] for token in added)
        or (strips and any(token["content"] != token["content"].strip() for token in added))
        or (content["model"].get("ignore_merges") and not is_byte_level)
    )


def _beyond_ascii(content: Array) -> Array:
    """Gives the bytes from 0x80 on. It passes over pages of ASCII eight bytes at a time."""
    pages, rest = np.split(content, [len(content) - len(content) % _PAGE_BYTES])
    pages = pages.reshape(-1, _PAGE_BYTES)
    has_any = np.bitwise_or.reduce(pages.view(np.uint64), axis=1) & _TOP_BITS != 0
    if 2 * has_any.sum() < len(has_any):
        content = np.concatenate([pages[has_any].ravel(), rest])
    found: Array = content[content >= 0x80]
    return found


def _are_new(codes: Array) -> Array:
    """Flags the characters that are from a recent version of Unicode, or from none.

    Libraries disagree on whether such a one is a letter. RE2 is asked, whose tables are the oldest.
    """
    flags: Array = ~_is_known_character.take(codes)
    # Asking is slow to start, so it covers the neighbours too, which later texts will bring.
    if blocks := sorted(set(np.unique(codes[flags] // _BLOCK).tolist()) - _blocks_asked):
        asked = (np.array(blocks)[:, np.newaxis] * _BLOCK + np.arange(_BLOCK)).ravel()
        characters = pa.array(list(map(chr, asked.tolist())))
        _is_known_character[asked] = ~np.asarray(pc.match_substring_regex(characters, _UNASSIGNED))
        _blocks_asked.update(blocks)
        return _are_new(codes)
    return flags


class Fastokens(Backend):
    """The fastokens library, which runs BPE with more kinds of pre-tokenizer than gigatoken."""

    name = "fastokens"

    def __init__(self, definition: str, finds_special: bool) -> None:
        import fastokens

        self._tokenizer = fastokens.Tokenizer.from_json_str(definition)
        self._finds_special = finds_special

    def encode(self, texts: pa.Array) -> Ragged:
        """Encodes the texts, which the library takes only as Python's strings."""
        ids, offsets = self._tokenizer.encode_batch_flat(
            texts.to_pylist(),
            add_special_tokens=False,
            split_special_tokens=not self._finds_special,
        )
        values: Array = np.frombuffer(ids, np.uint32)
        return Ragged(narrowed(values), np.frombuffer(offsets, np.int64))

    def declines(self, texts: pa.Array) -> Array:
        """Flags the texts that spell a byte's token, which it may take for that token."""
        return np.asarray(pc.match_substring_regex(texts, "<0x[0-9A-F]{2}>"))


class CompiledWords(Backend):
    """Our own loop, for a tokenizer that works like BERT's or T5's."""

    name = "compiled words"

    def __init__(self, model: words.Model) -> None:
        self._model = model

    def encode(self, texts: pa.Array) -> Ragged:
        """Encodes the texts straight from their bytes."""
        return words.encode(Ragged.from_arrow(texts), self._model)


def _resident_bytes() -> int:
    with suppress(OSError):  # only Linux tells
        return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
    return 0


class SentencePiece(Backend):
    """The sentencepiece library, for a model that tokenizer.json only approximates.

    It defines the right ids, so it is compared with nothing, and nothing takes over from it.

    Args:
        content: The bytes of the model's file.
        reference: The `tokenizers.Tokenizer` for the same model, which knows the added tokens.
        mid_text: For texts that go on from another, and so must not be given a leading space.
    """

    name = "sentencepiece"

    def __init__(self, content: bytes, reference: Any, mid_text: bool) -> None:
        model = parsed(content)
        for id, token in reference.get_added_tokens_decoder().items():
            # Text that looks like a special token stays text.
            if token.special and id < len(model.pieces) and model.pieces[id].type == USER_DEFINED:
                model.pieces[id].type = CONTROL
        if mid_text:
            model.normalizer_spec.add_dummy_prefix = False
        self._processor = processor_of(model)

    def encode(self, texts: pa.Array) -> Ragged:
        """Encodes each text whole, since a Unigram model breaks ties by a sum over all of it."""
        rows = [np.array(self._processor.encode(text.as_py()), np.int32) for text in texts]
        ids = np.concatenate([np.empty(0, np.int32), *rows])
        return Ragged.from_lengths(narrowed(ids), list(map(len, rows)))
