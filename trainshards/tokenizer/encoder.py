"""Turns texts into ids. Text that looks like a special token stays text.

The tokenizers library defines the right ids, and a faster backend is trusted only as far as it
agrees. It is compared on awkward strings when it is loaded, and then on a sample of each batch. Any
text on which it fails goes to tokenizers.
"""

import functools
import json
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainshards.core.arrays import Array, Ragged, contiguous, surrounded
from trainshards.core.errors import JobError
from trainshards.core.garbage import without_collections
from trainshards.core.notices import BackendUsed, Notice
from trainshards.kernels import library
from trainshards.tokenizer.backends import (
    Backend,
    CompiledWords,
    Fastokens,
    Gigatoken,
    SentencePiece,
)
from trainshards.tokenizer.pieces import PIECE_CHARACTERS, Cutter
from trainshards.tokenizer.reference import (
    AWKWARD_TEXTS,
    ReferenceEncoder,
    as_job_error,
    batch_bounds,
)
from trainshards.tokenizer.saved import SavedTokenizer
from trainshards.tokenizer.sentencepiece_model import EXACT_FILE
from trainshards.tokenizer.special_tokens import definition_for_text
from trainshards.tokenizer.word_models import word_model

_DIFFERS = (
    "{} and tokenizers disagree on {}, so the slower tokenizers encoded {}. "
    "`tokenizer_backend` forces either."
)
_NO_CHOICE = "Only {} gives this tokenizer's exact ids, so `tokenizer_backend` has no effect."
_NO_DROPOUT = (
    "The tokenizer's BPE dropout of {} is turned off, also in the saved copy, so that a text "
    "always gives the same ids."
)
_SAMPLE_TEXTS, _SAMPLE_BYTES = 8, 1000
_FAST_BATCH_BYTES = 10 * 2**20  # a usual portion, since each call of gigatoken takes 0.5 ms
_REFERENCE = "tokenizers"
_LIBRARIES: dict[str, Callable[[str, bool], Backend]] = {  # the faster first
    Gigatoken.name: Gigatoken,
    Fastokens.name: Fastokens,
}

Texts: TypeAlias = Sequence[str] | pa.Array | pa.ChunkedArray
_Route = Callable[[pa.Array], Ragged]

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
    if key in _encoders:
        return _encoders[key]
    definition = definition_for_text(tokenizer)
    changed = _without_leading_space(definition) if mid_text else definition
    has_model = "encoded_by" in tokenizer.facts and not finds_special
    if changed is None and not has_model:  # it adds no space, so the usual encoder serves
        encoder = encoder_for(tokenizer, as_slow=as_slow, finds_special=finds_special)
    else:
        encoder = Encoder(changed or definition, as_slow, finds_special)
        if has_model:
            content = tokenizer.content_of(EXACT_FILE)
            encoder.only_backend = SentencePiece(content, encoder.reference, mid_text)
        if "dropout_turned_off" in tokenizer.facts:
            encoder.notices.append(_NO_DROPOUT.format(tokenizer.facts["dropout_turned_off"]))
    _encoders[key] = encoder
    return encoder


class Encoder(ReferenceEncoder):
    """Gives the same ids as the tokenizers library, through a faster backend where one agrees.

    Attributes:
        notices: What the user should hear whenever it encodes.
        cutter: Cuts long texts into pieces.
        only_backend: If it is set, it defines the ids that `encode` gives, and not tokenizers.
    """

    def __init__(self, definition: str, as_slow: bool = False, finds_special: bool = False) -> None:
        super().__init__(definition, as_slow, finds_special)
        self.notices: list[str] = []
        self.only_backend: Backend | None = None
        self._libraries: dict[str, Backend | None] = {}
        self._loading = threading.Lock()
        self.cutter = Cutter(self.encode_one, self.model == "Unigram")

    def encode(
        self, texts: Texts, *, add_special_tokens: bool = False, backend: str = "auto"
    ) -> tuple[Ragged, list[Notice]]:
        """Returns the ids, and notices. "auto" checks its short cuts on a sample of the texts."""
        rows, notices = self._encode_bare(_as_array(texts), backend)
        return self.framed(rows) if add_special_tokens else rows, [*self.notices, *notices]

    def framed(self, rows: Ragged) -> Ragged:
        """Puts the tokenizer's special tokens, such as [CLS] and [SEP], around each row."""
        return surrounded(rows, *self.around)

    def encode_distinct(
        self, texts: pa.Array | pa.ChunkedArray, **options: Any
    ) -> tuple[Ragged, Array, list[Notice]]:
        """Encodes each distinct text once. Returns their ids, each text's row, and notices."""
        distinct = contiguous(texts).dictionary_encode()
        rows, notices = self.encode(distinct.dictionary, **options)
        return rows, distinct.indices.to_numpy(), notices

    def preload(self, backend: str = "auto") -> None:
        """Loads the likely backend, but runs none, since fastokens would start a thread."""
        if not (self.only_backend or self._by_words) and backend in ("auto", Gigatoken.name):
            self._loaded(Gigatoken.name)

    def _encode_bare(self, texts: pa.Array, backend: str) -> tuple[Ragged, list[Notice]]:
        """Gives the ids without special tokens around them, and the notices of this call."""
        if self.only_backend:
            name = self.only_backend.name
            said = [] if backend == "auto" else [_NO_CHOICE.format(name)]
            return self.only_backend.encode(texts), [*said, BackendUsed(name)]
        fast, notices = self._backend_for(texts, backend)
        used: set[str] = set()
        if fast:
            route = functools.partial(self._encode_fast, fast, used=used)
            rows = self._cutting_long(texts, route, _FAST_BATCH_BYTES)
        else:
            rows = self._encode_plainly(texts)
        return rows, [*notices, *map(BackendUsed, sorted(used or {_REFERENCE}))]

    def _backend_for(self, texts: pa.Array, name: str) -> tuple[Backend | None, list[str]]:
        """Chooses the backend for these texts, or None for tokenizers. Also gives any notice."""
        if name == _REFERENCE:
            return None, []
        if name != "auto":
            forced = self._loaded(name)
            if forced is None:
                raise JobError(f"{name} cannot run this tokenizer. Leave `tokenizer_backend` out.")
            return forced, []
        best, differing = self._best_backend
        if best is None:
            notices = [_DIFFERS.format(one, "this tokenizer", "everything") for one in differing]
            return None, notices[:1]
        step = 1 + len(texts) // _SAMPLE_TEXTS
        chosen = (texts[n].as_buffer() for n in range(0, len(texts), step))
        sample = [bytes(text[:_SAMPLE_BYTES]).decode(errors="ignore") for text in chosen]
        if self._agrees(best, sample, used=set()):
            return best, []
        return None, [_DIFFERS.format(best.name, "some of the input", "those chunks")]

    def _cutting_long(self, texts: pa.Array, route: _Route, most_bytes: int) -> Ragged:
        """Encodes the texts with `route`. Those of more than `most_bytes` go to it in pieces."""
        parts, start = [], 0
        for long in np.flatnonzero(pc.binary_length(texts).to_numpy() > most_bytes).tolist():
            parts += [route(texts[start:long]), self._encode_in_pieces(texts[long].as_py(), route)]
            start = long + 1
        return Ragged.stacked([*parts, route(texts[start:])])

    def _encode_in_pieces(self, text: str, route: _Route) -> Ragged:
        ids = [
            route(_as_array([text[start:stop]])).values[repeated:]
            for start, stop, repeated in self.cutter.pieces(text)
        ]
        return Ragged.from_matrix(np.concatenate(ids)[np.newaxis])

    def _encode_plainly(self, texts: pa.Array) -> Ragged:
        """Encodes with the tokenizers library alone."""
        return self._cutting_long(texts, self._by_reference, PIECE_CHARACTERS)

    def _loaded(self, name: str) -> Backend | None:
        """Loads one of the libraries for BPE, once. None if it cannot run this tokenizer here."""
        with self._loading:
            if name not in self._libraries and self.model == "BPE":
                finds_special = not self.reference.encode_special_tokens
                self._libraries[name] = None
                with suppress(JobError), as_job_error(), without_collections():
                    self._libraries[name] = _LIBRARIES[name](self._definition, finds_special)
            return self._libraries.get(name)

    @functools.cached_property
    def _by_words(self) -> Backend | None:
        model = word_model(self.reference) if library.compiled else None
        return CompiledWords(model) if model else None

    @functools.cached_property
    def _best_backend(self) -> tuple[Backend | None, list[str]]:
        """The fastest backend that passes on awkward strings, or the names of those that fail."""
        special = list(self._special.values())[:20]
        texts = [*AWKWARD_TEXTS, *(f"a {token} b{token}" for token in special)]
        # One added token for each combination of settings, which libraries may treat differently.
        added = self.reference.get_added_tokens_decoder().values()
        kinds = {(t.special, t.single_word, t.lstrip, t.rstrip, t.normalized): t for t in added}
        texts += [f"x{t.content}1 {t.content}\n\n{t.content} y" for t in kinds.values()]
        candidates: Iterable[Backend | None] = map(self._loaded, _LIBRARIES)  # loaded as needed
        if self._by_words:
            candidates = [self._by_words]
        differing = []
        for backend in filter(None, candidates):
            used: set[str] = set()
            if not self._agrees(backend, texts, used=used):
                differing.append(backend.name)
            elif backend.name in used:  # or else it left every text to the reference
                return backend, []
            self._libraries.pop(backend.name, None)
        return None, [] if self._by_words else differing

    def _agrees(self, backend: Backend, texts: list[str], *, used: set[str]) -> bool:
        """Whether a backend gives the same ids for these texts as tokenizers does."""
        try:
            found = self._encode_fast(backend, _as_array(texts), used=used)
            expected = self._by_reference(_as_array(texts))
        except JobError:  # a tokenizer without an UNK may still know all of the input
            return False
        return all(map(np.array_equal, found, expected))

    def _encode_fast(self, backend: Backend, texts: pa.Array, *, used: set[str]) -> Ragged:
        """Encodes with a backend, and adds to `used` the name of each that gave some of the ids."""
        sizes = pc.binary_length(texts).to_numpy()
        batches = (texts[start:stop] for start, stop in batch_bounds(sizes, _FAST_BATCH_BYTES))
        return Ragged.stacked([self._encode_batch(backend, batch, used) for batch in batches])

    def _encode_batch(self, backend: Backend, texts: pa.Array, used: set[str]) -> Ragged:
        """Encodes the texts that a backend declines with tokenizers, and offers it the others."""
        is_declined = backend.declines(texts)
        if not is_declined.any():
            return self._fast_or_plainly(backend, texts, used)
        used.add(_REFERENCE)
        parts = [self._encode_plainly(texts.filter(is_declined))]
        if not is_declined.all():
            parts.append(self._fast_or_plainly(backend, texts.filter(~is_declined), used))
        return Ragged.stacked(parts).take(np.argsort(np.argsort(~is_declined, kind="stable")))

    def _fast_or_plainly(self, backend: Backend, texts: pa.Array, used: set[str]) -> Ragged:
        """Encodes with a backend. If that fails, it narrows down the texts that need tokenizers."""
        with suppress(JobError), as_job_error():
            rows = backend.encode(texts)
            used.add(backend.name)
            return rows
        if len(texts) <= 1:
            used.add(_REFERENCE)
            return self._encode_plainly(texts)
        step = 1 + len(texts) // 32
        groups = (texts[first : first + step] for first in range(0, len(texts), step))
        return Ragged.stacked([self._fast_or_plainly(backend, group, used) for group in groups])


def _as_array(texts: Texts) -> pa.Array:
    if isinstance(texts, pa.Array | pa.ChunkedArray):
        return contiguous(texts).cast(pa.large_string())
    return pa.array(texts, pa.large_string())


def _without_leading_space(definition: str) -> str | None:
    """Changes a tokenizer.json so that it puts no space before a text. None if it needs no change.

    Many tokenizers add such a space, which is wrong in the middle of a document.
    """
    content = json.loads(definition)
    steps = [*_steps(content.get("normalizer")), *_steps(content.get("pre_tokenizer"))]
    if any(step["type"] == "WhitespaceSplit" for step in steps):  # each word needs its space
        return None
    before = json.dumps(steps)
    for step in steps:
        if step["type"] == "Prepend":
            step["prepend"] = ""
        elif step["type"] == "Metaspace":
            step["prepend_scheme"] = "never"
        elif step.get("add_prefix_space"):
            step["add_prefix_space"] = False
    return None if json.dumps(steps) == before else json.dumps(content)


def _steps(step: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    """Yields a normalizer or a pre-tokenizer, and all those that it is a sequence of."""
    if step:
        yield step
        for inner in step.get("normalizers") or step.get("pretokenizers") or ():
            yield from _steps(inner)
