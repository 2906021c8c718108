"""What every step that tokenizes checks: words too long to take, and what would spoil training."""

import functools
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainshards.core.arrays import Array, Ragged, contiguous, is_list, offsets_of
from trainshards.core.chunk import Chunk
from trainshards.core.errors import JobError
from trainshards.tokenizer.encoder import Encoder
from trainshards.tokenizer.pieces import LongWordError

TEXTS_WITH = "texts_with "
"""The start of a count's name. The rest is the first marker in each text that it counts."""

_SAMPLES, _SAMPLE_BYTES = 32, 200
_STRETCH_BYTES = 2**13
# Each count of lost text, with the count that it is a part of and the words for its share.
_LOSSES = {
    "tokens_unknown": ("tokens_encoded", "tokens are [UNK]"),
    "answers_with_unknown": ("answers_found", "answers hold [UNK]"),
    "text_bytes_lost": ("text_bytes", "text, judged by a sample, is unknown to the tokenizer"),
}
_CHAT_MARKERS = (
    *("<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|eot_id|>", "<|start|>"),
    *("<|system|>", "<|user|>", "<|assistant|>", "<|START_OF_TURN_TOKEN|>"),
    *("<start_of_turn>", "<end_of_turn>", "<\uff5cUser\uff5c>", "<\uff5cAssistant\uff5c>"),
    *("[INST]", "[/INST]"),
)


def reject_long_words(chunk: Chunk, encoder: Encoder, columns: Sequence[str]) -> Chunk:
    """Rejects the records with a word that is too long for the tokenizer.

    The columns hold texts, or lists of texts.
    """
    for name in columns:
        texts, owners = contiguous(chunk.table[name]), np.arange(chunk.table.num_rows)
        if is_list(texts.type):
            texts, owners = texts.flatten(), pc.list_parent_indices(texts).to_numpy()
        is_bad = np.zeros(chunk.table.num_rows, bool)
        is_bad[owners[has_long_word(texts, encoder)]] = True
        chunk = chunk.rejecting(is_bad, encoder.cutter.refusal)
    return chunk


def has_long_word(texts: pa.Array | pa.ChunkedArray, encoder: Encoder) -> Array:
    """Flags the texts with a word that is too long for the tokenizer."""
    texts, uses = _distinct(texts)
    sizes = pc.binary_length(texts).fill_null(0).to_numpy()
    flags = np.zeros(len(uses), bool)
    for index in np.flatnonzero(sizes > encoder.cutter.most_bytes):
        try:
            list(encoder.cutter.pieces(texts[index].as_py()))
        except LongWordError:
            flags[uses == index] = True
    return flags


def count_unknown(chunk: Chunk, encoder: Encoder, *ids: Array) -> Chunk:
    """Counts `tokens_unknown` among `tokens_encoded`, if the tokenizer has an UNK to give."""
    if encoder.unknown_id is None:
        return chunk
    unknown = sum(np.count_nonzero(part == encoder.unknown_id) for part in ids)
    return chunk.counting(tokens_unknown=unknown, tokens_encoded=sum(map(len, ids)))


def count_lost(chunk: Chunk, encoder: Encoder, texts: pa.Array | pa.ChunkedArray) -> Chunk:
    """Estimates `text_bytes_lost` among `text_bytes`, from a sample.

    Few UNK tokens can hide much: T5 gives one for a whole sentence, and a BPE may give none.
    Call `count_unknown` first, since this reads its count.
    """
    if encoder.is_byte_level:
        return chunk
    texts = _distinct(texts)[0].drop_null()
    if not len(texts):
        return chunk
    bounds, share = offsets_of(pc.binary_length(texts).to_numpy()), 0.0
    if bounds[-1] and (encoder.unknown_id is None or chunk.counts["tokens_unknown"]):
        share = encoder.share_lost(list(_samples(texts, bounds)))
    return chunk.counting(text_bytes=bounds[-1], text_bytes_lost=round(share * bounds[-1]))


def describe_losses(counts: Mapping[str, int], digits: int, **limits: float) -> str:
    """Words the shares of lost text that are above their limits, or gives "" if none is.

    `limits` has a share for each count to look at. `digits` is the number of decimals to show.
    """
    return ", and ".join(
        f"{counts[part] / counts[whole]:.{digits}%} of the {what}"
        for part, (whole, what) in _LOSSES.items()
        if part in limits and counts.get(part, 0) > limits[part] * counts.get(whole, 0)
    )


def check_unknown(counts: Mapping[str, int], allowed: float) -> None:
    """Raises JobError if the tokenizer lost more than the share `allowed` of a run's text."""
    if losses := describe_losses(counts, 1, tokens_unknown=allowed, text_bytes_lost=allowed):
        raise JobError(
            f"{losses}, more than `max_unknown_fraction` {allowed:g} allows.\n"
            "A model cannot learn that text. Choose a tokenizer that was made for it, or raise "
            "`max_unknown_fraction` if the model is bound to this one."
        )


def _samples(texts: pa.Array | pa.ChunkedArray, bounds: Array) -> Iterator[str]:
    """Yields short stretches of the texts, at even steps through all their bytes."""
    for place in np.linspace(0, bounds[-1], _SAMPLES, endpoint=False, dtype=np.int64).tolist():
        index = int(np.searchsorted(bounds, place, side="right")) - 1
        content = memoryview(texts[index].as_buffer())[place - bounds[index] :]
        yield bytes(content[:_SAMPLE_BYTES]).decode(errors="ignore")


def count_markers(chunk: Chunk, encoder: Encoder, *columns: pa.Array | pa.ChunkedArray) -> Chunk:
    """Counts the texts with a chat marker or a special token that stays text."""
    found: Counter[str] = Counter()
    for texts, _ in map(_distinct, columns):
        # Starting a search costs more than a short text does, so neighbours are searched as one.
        data, offsets = Ragged.from_arrow(texts)
        step = 1 + _STRETCH_BYTES * len(texts) // max(_STRETCH_BYTES, len(data))
        joined = Ragged(data, np.append(offsets[:-1:step], len(data))).to_binary()
        is_marked = _has_marker(joined.view(pa.large_string()), encoder)
        if is_marked.any():
            suspects = texts.filter(np.repeat(is_marked, step)[: len(texts)])
            pattern = f"(?P<marker>{'|'.join(_patterns(encoder))})"
            firsts = pc.extract_regex(suspects.filter(_has_marker(suspects, encoder)), pattern)
            found.update(pc.struct_field(firsts, "marker").to_pylist())
    return chunk.counting(**{TEXTS_WITH + marker: count for marker, count in found.items()})


def _has_marker(texts: pa.Array | pa.ChunkedArray, encoder: Encoder) -> Array:
    flags = np.zeros(len(texts), bool)
    for pattern in _patterns(encoder):
        flags |= np.asarray(pc.match_substring_regex(texts, pattern).fill_null(False))
    return flags


def _distinct(texts: pa.Array | pa.ChunkedArray) -> tuple[pa.Array | pa.ChunkedArray, Array]:
    """Gives the texts to check, once each if they are a dictionary, and each cell's index there."""
    if pa.types.is_dictionary(texts.type):
        return contiguous(texts).dictionary, contiguous(texts).indices.to_numpy()
    return texts, np.arange(len(texts))


@functools.cache
def _patterns(encoder: Encoder) -> list[str]:
    """Makes regular expressions that find the chat markers and the tokenizer's special tokens.

    There is one for each first character, since RE2 then searches many times faster.
    """
    added = encoder.reference.get_added_tokens_decoder().values()
    markers = {*_CHAT_MARKERS, *(token.content for token in added)}
    markers -= {token.content for token in added if not token.special}
    by_start: dict[str, list[str]] = {}
    for marker in sorted(markers, reverse=True):
        # Others could be ordinary text. In the name of a count, "@" marks a user's step.
        if marker[0] in "<[" and "@" not in marker:
            by_start.setdefault(marker[0], []).append(re.escape(marker[1:]))
    return [f"{re.escape(start)}(?:{'|'.join(rests)})" for start, rests in by_start.items()]
