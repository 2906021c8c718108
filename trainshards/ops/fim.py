"""Fill in the middle: moves the middle of a document to its end, for a model to learn to infill.

The two orders are those of Bavarian et al. (2022), as StarCoder and Megatron's forks have them:

    PSM   <prefix> prefix <suffix> suffix <middle> middle
    SPM   <prefix> <suffix> suffix <middle> prefix middle

A document that is longer than a row is first cut into sections that fit one, and each section is
rearranged by itself. The paper calls that context-level FIM.
"""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainshards.core.arrays import Array, Ragged, join_rows, offsets_of, repeated_where
from trainshards.core.columns import Column
from trainshards.core.errors import UsageError
from trainshards.core.hashing import mixed, row_hashes
from trainshards.core.notices import Notice
from trainshards.ops.options import FimOptions
from trainshards.tokenizer.encoder import Encoder, encoder_for
from trainshards.tokenizer.saved import SavedTokenizer

FIM_TOKENS = ("fim_prefix", "fim_suffix", "fim_middle")  # their keys among a tokenizer's ids

_SALT = 0x66696D  # so that the documents chosen are not those of a split with the same seed
_SLACK = 4  # ids that the two cuts may add to a section, by parting words
_USUAL_TOKEN_BYTES = 3


class FimRows(NamedTuple):
    """The ids of some texts, the number of rows that each gave, and how many were rearranged."""

    rows: Ragged
    row_counts: Array
    rearranged: int
    notices: list[Notice]


@dataclass(frozen=True, kw_only=True)
class Fim(FimOptions):
    """Tokenizes texts and rearranges some. The seed and its own text decide each one's fate."""

    seed: int

    def encode(
        self,
        tokenizer: SavedTokenizer,
        cells: pa.ChunkedArray,
        special: bool,
        backend: str,
        room: int | None = None,
    ) -> FimRows:
        """Gives a row for each text, or several if it is rearranged and has over `room` ids."""
        texts = cells.to_pylist()
        is_chosen = self._draws(texts)[0] < self.fim_rate
        owners, encoder = np.arange(len(texts)), encoder_for(tokenizer)
        framing = sum(map(len, encoder.around)) if special else 0
        budget = max(1, (room or 0) - framing - len(FIM_TOKENS) - _SLACK)
        if room is not None:
            # Measured first, so that most long texts need not be encoded whole as well.
            is_long = is_chosen & (pc.binary_length(cells).to_numpy() > _USUAL_TOKEN_BYTES * room)
            texts, sources = _in_sections(texts, is_long, budget, encoder, backend, 1)
            owners = owners[sources]
        rows, notices = self._rearranged(tokenizer, texts, is_chosen[owners], backend)
        # Sections are measured by their lines, which can fall short. Those are then cut again.
        limit = np.inf if room is None else room - framing
        while (too_long := is_chosen[owners] & (rows.lengths > limit)).any():
            texts, sources = _in_sections(texts, too_long, budget, encoder, backend, 2)
            is_new = too_long[sources]
            new_texts = list(itertools.compress(texts, is_new))
            new_rows, _ = self._rearranged(tokenizer, new_texts, is_new[is_new], backend)
            order = np.where(is_new, len(too_long) + np.cumsum(is_new) - 1, sources)
            rows, owners = Ragged.stacked([rows, new_rows]).take(order), owners[sources]
        rows = encoder.framed(rows) if special else rows
        notices += _size_notices(tokenizer)
        return FimRows(rows, np.bincount(owners), int(is_chosen.sum()), notices)

    def _rearranged(
        self, tokenizer: SavedTokenizer, texts: list[str], is_cut: Array, backend: str
    ) -> tuple[Ragged, list[Notice]]:
        """Cuts at two uniformly chosen characters, and encodes each of the three parts alone."""
        _, order, *cuts = self._draws(texts)
        is_spm = is_cut & (order < self.fim_spm_rate)
        lengths = np.array([len(text) for text in texts])
        places = np.sort((np.array(cuts) * (lengths + 1)).astype(np.int64), axis=0)
        bounds = list(zip(texts, *np.where(is_cut, places, lengths).tolist(), strict=True))

        first, later = encoder_for(tokenizer), encoder_for(tokenizer, mid_text=True)
        prefix, notices = first.encode([text[:a] for text, a, _ in bounds], backend=backend)
        middle, _ = later.encode([text[a:b] for text, a, b in bounds], backend=backend)
        suffix, _ = later.encode([text[b:] for text, _, b in bounds], backend=backend)

        def prefix_where(flags: Array) -> Ragged:
            return prefix.ranges(np.arange(len(texts)), 0, prefix.lengths * flags)

        ids = tokenizer.facts["ids"]
        marks = [repeated_where(is_cut, np.array([ids[name]], np.int32)) for name in FIM_TOKENS]
        parts = [marks[0], prefix_where(~is_spm), marks[1], suffix]
        parts += [marks[2], prefix_where(is_spm), middle]
        return join_rows(*parts), notices

    def _draws(self, texts: list[str]) -> list[Array]:
        """Draws four numbers from 0 to below 1 for each text, from a hash of it and the seed.

        They decide whether it is rearranged, in which order, and where its two cuts are.
        """
        table = pa.table({"text": pa.array(texts, pa.large_string())})
        hashes = row_hashes(table, [Column("text", "string")])
        state = hashes ^ mixed(mixed(np.array([self.seed], np.uint64)) ^ np.uint64(_SALT))
        return [(mixed(mixed(state) + np.uint64(n)) >> np.uint64(11)) / 2**53 for n in range(4)]


def _in_sections(
    texts: list[str], is_long: Array, budget: int, encoder: Encoder, backend: str, fewest: int
) -> tuple[list[str], Array]:
    """Replaces each long text by sections of about `budget` ids, and at least `fewest` of them.

    Also gives, for each of the new texts, the index in `texts` that it came from.
    """
    lines = {row: texts[row].splitlines(keepends=True) for row in np.flatnonzero(is_long).tolist()}
    if not lines:
        return texts, np.arange(len(texts))
    ids, _ = encoder.encode(list(itertools.chain(*lines.values())), backend=backend)
    tokens = np.split(np.maximum(ids.lengths, 1), np.cumsum(list(map(len, lines.values())))[:-1])
    parts = [[text] for text in texts]
    for (row, own), own_tokens in zip(lines.items(), tokens, strict=True):
        bounds = offsets_of(list(map(len, own))), offsets_of(own_tokens)
        parts[row] = _sections(texts[row], *bounds, budget, fewest)
    return list(itertools.chain(*parts)), np.repeat(np.arange(len(texts)), list(map(len, parts)))


def _sections(text: str, characters: Array, tokens: Array, budget: int, fewest: int) -> list[str]:
    """Cuts a text into sections of about `budget` ids, between lines if it can.

    `characters` and `tokens` say how many of each lie before each line.
    """
    if len(text) < fewest:
        raise UsageError("`seq_length` is too short for an example of fill-in-the-middle")
    cuts, done = [0], 0
    while done + budget < tokens[-1]:
        line = np.searchsorted(tokens, done + budget, side="right") - 1
        if tokens[line] > done + budget // 2:
            done = tokens[line]
        else:  # within a long line, whose ids are not spread evenly
            done += max(1, budget * 9 // 10)
        cuts.append(int(np.interp(done, tokens, characters)))
    cuts = sorted({*cuts, len(text)})
    if len(cuts) <= fewest:
        cuts.insert(1, len(text) // 2)
    return [text[start:stop] for start, stop in itertools.pairwise(cuts)]


def _size_notices(tokenizer: SavedTokenizer) -> list[str]:
    if not (added := tokenizer.facts.get("fim_tokens_added")):
        return []
    return [
        f"The tokenizer gained {', '.join(added)}, and has {tokenizer.facts['vocab_size']:,} ids. "
        "The model's embeddings need as many."
    ]
