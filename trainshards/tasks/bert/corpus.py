"""A chunk's documents as one run of ids, with the bounds of its sentences and documents."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainshards.core.arrays import Array, contiguous, offsets_of
from trainshards.core.chunk import Chunk
from trainshards.core.columns import find_column
from trainshards.core.errors import JobError
from trainshards.core.notices import Notice
from trainshards.ops.text_checks import count_lost, count_markers, count_unknown, reject_long_words
from trainshards.tokenizer.encoder import Encoder

_LINES_AT_ONCE = 2**15


class TokenizedCorpus(NamedTuple):
    """No sentence and no document is empty.

    Attributes:
        sentence_bounds: Where each sentence starts among the ids, and where the last one ends.
        document_bounds: Likewise for the documents, among the sentences.
    """

    ids: Array
    sentence_bounds: Array
    document_bounds: Array

    @property
    def sentence_count(self) -> int:
        """Of all documents together."""
        return len(self.sentence_bounds) - 1

    @property
    def document_count(self) -> int:
        """Each is a row of the chunk that it was made from."""
        return len(self.document_bounds) - 1


def tokenize_documents(chunk: Chunk, encoder: Encoder) -> tuple[Chunk, TokenizedCorpus]:
    """Takes each line of column `text` for a sentence. Rejects the documents without a token."""
    if find_column(chunk.table, "text").describe() != "string":
        raise JobError("Cannot tokenize column 'text': it does not hold strings.")
    chunk = reject_long_words(chunk.rejecting_nulls(["text"]), encoder, ["text"])
    texts = contiguous(chunk.table["text"]).cast(pa.large_string())
    documents = pc.split_pattern(pc.replace_substring(texts, "\r", "\n"), "\n")
    ids, lengths, notices = _encode(documents.flatten(), encoder)
    chunk = count_lost(count_unknown(chunk, encoder, ids), encoder, texts)
    chunk = count_markers(chunk, encoder, texts).noting(*notices)

    is_sentence = lengths > 0
    sentences = np.diff(offsets_of(is_sentence)[documents.offsets.to_numpy()])
    corpus = TokenizedCorpus(
        ids, offsets_of(lengths[is_sentence]), offsets_of(sentences[sentences > 0])
    )
    chunk = chunk.rejecting(sentences == 0, "the document has no token")
    return chunk.counting(tokens_read=len(ids), sentences_read=corpus.sentence_count), corpus


def _encode(lines: pa.Array, encoder: Encoder) -> tuple[Array, Array, list[Notice]]:
    """All ids, the number of them in each line, and notices."""
    ids, lengths, notices = [np.empty(0, np.uint8)], [np.empty(0, np.int64)], list[Notice]()
    for first in range(0, len(lines), _LINES_AT_ONCE):
        rows, noted = encoder.encode(lines.slice(first, _LINES_AT_ONCE))
        ids.append(rows.values)
        lengths.append(rows.lengths)
        notices += noted
    return np.concatenate(ids), np.concatenate(lengths), list(dict.fromkeys(notices))
