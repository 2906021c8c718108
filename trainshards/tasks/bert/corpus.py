"""Reads and tokenizes documents by the rules of BERT's create_pretraining_data.py."""

import hashlib
import json
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainshards.core.arrays import Array, contiguous, offsets_of
from trainshards.core.chunk import Chunk
from trainshards.core.columns import require_text
from trainshards.core.errors import JobError
from trainshards.inputs.records.parser import Fields, TextParser
from trainshards.ops.text_checks import count_lost, count_markers, count_unknown, reject_long_words
from trainshards.tasks.bert.options import SPECIAL_TOKENS
from trainshards.tokenizer.encoder import Encoder
from trainshards.tokenizer.saved import SavedTokenizer

_LONGEST_WORD = 200  # in characters; transformers gives [UNK] above 100
_CONFIG = "tokenizer_config.json"


@dataclass(frozen=True)
class SentenceParser(TextParser):
    """Strips each line of a document and drops the blank ones, as BERT's script does.

    Documents that give the same rows then have the same text, and so go to the same split.
    """

    def cells(self, record: Fields, path: str) -> tuple[Any, ...]:
        """Gives the cleaned text. If it is empty, the step will reject it for having no token."""
        (text,) = super().cells(record, path)
        lines = map(str.strip, text.replace("\r", "\n").split("\n"))
        return ("\n".join(filter(None, lines)),)


class TokenizedCorpus(NamedTuple):
    """A chunk's documents as one run of ids. No sentence and no document in it is empty.

    Attributes:
        sentence_bounds: Where each sentence starts among the ids, and where the last one ends.
        document_bounds: Where each document starts among the sentences, and the last one ends.
    """

    ids: Array
    sentence_bounds: Array
    document_bounds: Array

    @property
    def sentence_count(self) -> int:
        """The number of sentences in all documents together."""
        return len(self.sentence_bounds) - 1

    @property
    def document_count(self) -> int:
        """The number of documents, each of which is one row of the chunk."""
        return len(self.document_bounds) - 1


def tokenize_documents(chunk: Chunk, encoder: Encoder) -> tuple[Chunk, TokenizedCorpus]:
    """Takes each line of column `text` for a sentence. Rejects the documents without a token."""
    require_text(chunk.table, "text")
    chunk = reject_long_words(chunk.rejecting_nulls(["text"]), encoder, ["text"])
    texts = contiguous(chunk.table["text"]).cast(pa.large_string())
    documents = pc.split_pattern(pc.replace_substring(texts, "\r", "\n"), "\n")
    lines, notices = encoder.encode(documents.flatten())
    ids, lengths = lines.values, lines.lengths
    chunk = count_lost(count_unknown(chunk, encoder, ids), encoder, texts)
    chunk = count_markers(chunk, encoder, texts).noting(*notices)

    is_sentence = lengths > 0
    sentences = np.diff(offsets_of(is_sentence)[documents.offsets.to_numpy()])
    corpus = TokenizedCorpus(
        ids, offsets_of(lengths[is_sentence]), offsets_of(sentences[sentences > 0])
    )
    chunk = chunk.rejecting(sentences == 0, "the document has no token")
    return chunk.counting(tokens_read=len(ids), sentences_read=corpus.sentence_count), corpus


def with_bert_rules(tokenizer: SavedTokenizer, do_lower_case: bool) -> SavedTokenizer:
    """Gives a copy of a WordPiece tokenizer that follows BERT's script, with or without case.

    It raises JobError for any other kind of tokenizer.
    """
    definition = json.loads(tokenizer.definition())
    model, normalizer = definition["model"], definition["normalizer"] or {}
    if (model["type"], normalizer.get("type")) != ("WordPiece", "BertNormalizer"):
        raise JobError(
            "The tokenizer is not BERT's kind, which is WordPiece after BERT's normalizer.\n"
            "Set `tokenizer` to a vocab.txt, or to a name such as google-bert/bert-base-uncased."
        )
    if missing := [
        name for name in (*SPECIAL_TOKENS, model["unk_token"]) if name not in model["vocab"]
    ]:
        raise JobError(f"The vocabulary lacks {' and '.join(missing)}, which BERT's rows need.")
    normalizer |= {"lowercase": do_lower_case, "strip_accents": None}  # None follows `lowercase`
    model["max_input_chars_per_word"] = _LONGEST_WORD
    config = json.loads(tokenizer.text_of(_CONFIG) or "{}")
    config |= {"do_lower_case": do_lower_case, "strip_accents": None}
    pieces = {id: piece for piece, id in model["vocab"].items()}
    # For BERT's own scripts. A piece that the vocabulary had twice leaves a gap.
    lines = "".join(f"{pieces.get(id, f'[gap{id}]')}\n" for id in range(max(pieces) + 1))
    content = json.dumps(definition, ensure_ascii=False)
    changed = tokenizer.with_files(
        {"tokenizer.json": content, _CONFIG: json.dumps(config), "vocab.txt": lines}
    )
    fingerprint = hashlib.sha256(content.encode()).hexdigest()[:32]
    return replace(changed, facts=tokenizer.facts | {"fingerprint": fingerprint})


def is_cased(tokenizer: SavedTokenizer) -> bool:
    """Whether the vocabulary was made for text with capitals."""
    pieces = json.loads(tokenizer.definition())["model"]["vocab"]
    words = (piece for piece in pieces if isinstance(piece, str))
    return any(word.isascii() and word.isalpha() and not word.islower() for word in words)
