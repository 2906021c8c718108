"""Turns documents into BERT's seven features, in rows of [CLS] A [SEP] B [SEP]."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from trainshards.core.arrays import Array, Ragged, gather_ranges
from trainshards.core.chunk import Chunk, Places, with_ends
from trainshards.core.columns import ATTENTION, PLAIN, RAGGED, TARGETS, TOKENS, Column, make_table
from trainshards.core.errors import require_at_least
from trainshards.core.kept_columns import kept_in, with_kept
from trainshards.core.notices import CountNotice
from trainshards.inputs.plan import even_ranges
from trainshards.ops.step import Preloading, Step
from trainshards.tasks.bert.corpus import TokenizedCorpus, tokenize_documents
from trainshards.tasks.bert.masking import Vocabulary, mask_rows, vocabulary_of
from trainshards.tasks.bert.options import SPECIAL_TOKENS_PER_ROW, BertOptions
from trainshards.tasks.bert.pairs import Pairs, draw_pairs
from trainshards.tokenizer.encoder import encoder_for
from trainshards.tokenizer.saved import SavedTokenizer

# The same columns that the `tfrecord` job gives for the files of BERT's script.
COLUMNS = (
    Column("input_ids", "int64", RAGGED, TOKENS),
    Column("input_mask", "int64", RAGGED, ATTENTION, "input_ids", 0),
    Column("masked_lm_ids", "int64", RAGGED, TARGETS, None, 0),
    Column("masked_lm_positions", "int64", RAGGED),
    Column("masked_lm_weights", "float32", RAGGED),
    Column("next_sentence_labels", "int64", RAGGED),
    Column("segment_ids", "int64", RAGGED, PLAIN, "input_ids", 0),
)
_TOKENS_PER_PIECE = 2**22
_TOKENS_PER_BATCH = 2**19  # keeps the temporaries of masking near the CPU's cache
_ONE_SENTENCE = CountNotice(
    "Documents of a single line: {total}. Their next segment is always a random one. Put each "
    "sentence on a line of its own, and blank lines only between documents.",
    "documents_of_one_sentence",
)
_ALONE = CountNotice(
    "Documents with no other in their chunk and split: {total}. Their random next segments come "
    "from elsewhere in the same document. In a text file, a blank line ends a document.",
    "documents_alone",
)


@dataclass(frozen=True, kw_only=True)
class BertFeatures(BertOptions, Step, Preloading):
    """Replaces documents, in column `text`, with masked pairs of their segments."""

    tokenizer: SavedTokenizer
    seed: int

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(0, seed=self.seed)

    def preload(self) -> None:
        """Loads the tokenizer."""
        encoder_for(self.tokenizer).preload()

    def __call__(self, chunk: Chunk) -> Iterator[Chunk]:
        """Yields the rows in chunks of bounded size. A random B comes from this chunk too."""
        encoder = encoder_for(self.tokenizer)
        chunk, corpus = tokenize_documents(chunk, encoder)
        if not chunk.table.num_rows:
            yield chunk
            return
        chunk = _noting_weak_pairs(chunk, corpus)
        chunk = replace(chunk, places=replace(chunk.places, are_whole=False))
        random = _generator(self.seed, chunk)
        # A row gets the fields of its first segment's document.
        kept = kept_in(chunk.table, ["text"])
        pieces = self._pieces(corpus, vocabulary_of(encoder), random)
        for index, (table, pairs), is_last in with_ends(pieces):
            yield replace(
                chunk.piece(index, is_last),
                table=with_kept(table, kept, pairs.documents),
                places=_places_of(chunk.places, corpus, pairs),
            )

    def _pieces(
        self, corpus: TokenizedCorpus, vocabulary: Vocabulary, random: np.random.RandomState
    ) -> Iterator[tuple[pa.Table, Pairs]]:
        """Yields tables of bounded size, each with the pairs that its rows hold."""
        special = np.zeros(2 + self.max_seq_length, vocabulary.ids.dtype)
        special[:2] = vocabulary.cls, vocabulary.sep
        source = np.concatenate([special, corpus.ids], dtype=special.dtype, casting="unsafe")
        width = max(self.max_seq_length, self.most_predictions)
        for drawn in draw_pairs(corpus, self, random):
            for piece in _cut(drawn, _TOKENS_PER_PIECE // width):
                batches = [
                    self._features(source, batch, vocabulary, random)
                    for batch in _cut(piece, _TOKENS_PER_BATCH // width)
                ]
                matrices = map(np.concatenate, zip(*batches, strict=True))
                arrays = (Ragged.from_matrix(matrix).to_arrow() for matrix in matrices)
                yield make_table(dict(zip(COLUMNS, arrays, strict=True))), piece

    def _features(
        self, source: Array, pairs: Pairs, vocabulary: Vocabulary, random: np.random.RandomState
    ) -> tuple[Array, ...]:
        """Lays out and masks some pairs. Gives a matrix for each of COLUMNS."""
        ids = _laid_out(source, pairs, self.max_seq_length)
        lengths = pairs.a_lengths + pairs.b_lengths + SPECIAL_TOKENS_PER_ROW
        columns, rows = np.arange(self.max_seq_length, dtype=np.int32), np.arange(len(ids))
        is_real = columns < lengths.astype(np.int32)[:, np.newaxis]
        is_b = is_real & (columns > (pairs.a_lengths + 1).astype(np.int32)[:, np.newaxis])
        is_text = is_real.copy()
        is_text[:, 0] = is_text[rows, pairs.a_lengths + 1] = is_text[rows, lengths - 1] = False
        predictions = mask_rows(ids, lengths, is_text, vocabulary, self, random)
        return (
            ids,
            is_real.view(np.uint8),
            predictions.ids,
            predictions.positions,
            predictions.weights,
            pairs.is_random_next.view(np.uint8)[:, np.newaxis],
            is_b.view(np.uint8),
        )


def _places_of(documents: Places, corpus: TokenizedCorpus, pairs: Pairs) -> Places:
    """Gives each row the origins of both its segments. [CLS] and [SEP] are no record's."""
    bounds = corpus.sentence_bounds[corpus.document_bounds]
    nothing = np.zeros_like(pairs.a_lengths)
    starts = np.column_stack([pairs.a_starts, pairs.a_starts, pairs.b_starts]).ravel()
    owners = np.searchsorted(bounds, starts, side="right") - 1
    lengths = np.column_stack([nothing, pairs.a_lengths, pairs.b_lengths])
    # With one token more, the three pieces are [CLS], A with its [SEP], and B with its [SEP].
    pieces = documents.cut(owners, starts - bounds[owners], lengths.ravel())
    return pieces.joined(Ragged.from_matrix(lengths + 1))


def _generator(seed: int, chunk: Chunk) -> np.random.RandomState:
    """Seeds a generator for one chunk. NumPy promises never to change RandomState's stream."""
    name = " ".join(map(str, ("bert", seed, *chunk.key.path)))
    return np.random.RandomState(np.frombuffer(hashlib.sha256(name.encode()).digest(), "<u4"))


def _cut(pairs: Pairs, most_rows: int) -> Iterator[Pairs]:
    for rows in even_ranges(len(pairs.documents), max(1, most_rows)):
        yield pairs.take(slice(rows.start, rows.stop))


def _laid_out(source: Array, pairs: Pairs, width: int) -> Array:
    """Makes the matrix of ids, by copying six ranges of `source` for each row.

    `source` holds [CLS], [SEP], `width` pads and then the corpus.
    """
    cls, sep, pads, text = 0, 1, 2, 2 + width
    padding = width - SPECIAL_TOKENS_PER_ROW - pairs.a_lengths - pairs.b_lengths
    starts = np.broadcast_arrays(cls, text + pairs.a_starts, sep, text + pairs.b_starts, sep, pads)
    lengths = np.broadcast_arrays(1, pairs.a_lengths, 1, pairs.b_lengths, 1, padding)
    rows = gather_ranges(source, np.column_stack(starts).ravel(), np.column_stack(lengths).ravel())
    return rows.values.reshape(-1, width).copy()  # masking writes into it


def _noting_weak_pairs(chunk: Chunk, corpus: TokenizedCorpus) -> Chunk:
    """Warns of input from which a model cannot learn to predict the next sentence."""
    single = np.count_nonzero(np.diff(corpus.document_bounds) == 1)
    chunk = chunk.counting(documents_of_one_sentence=single)
    if 2 * single > corpus.document_count:
        chunk = chunk.noting(_ONE_SENTENCE)
    return chunk.reporting(_ALONE, corpus.document_count == 1)
