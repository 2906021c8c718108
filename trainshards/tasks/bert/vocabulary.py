"""Sets a WordPiece tokenizer to the rules of BERT's script, and finds the ids that rows need."""

import functools
import hashlib
import json
from dataclasses import dataclass, replace

import numpy as np

from trainshards.core.arrays import Array, narrowed
from trainshards.core.errors import JobError
from trainshards.tokenizer.encoder import Encoder
from trainshards.tokenizer.saved import SavedTokenizer

_NEEDED = ("[CLS]", "[SEP]", "[MASK]")
_LONGEST_WORD = 200  # in characters; transformers gives [UNK] above 100
_CONFIG = "tokenizer_config.json"


@dataclass(frozen=True)
class Vocabulary:
    """What pairing and masking need of a tokenizer.

    Attributes:
        ids: All of them in order, in the narrowest type that holds them.
        continues_word: For each id, whether it is a piece such as ##ing.
    """

    cls: int
    sep: int
    mask: int
    ids: Array
    continues_word: Array


@functools.cache
def vocabulary_of(encoder: Encoder) -> Vocabulary:
    """Is worked out once in each process."""
    ids, prefix = encoder.reference.get_vocab(), encoder.reference.model.continuing_subword_prefix
    continues_word = np.zeros(max(ids.values()) + 1, bool)
    continues_word[[id for piece, id in ids.items() if piece.startswith(prefix)]] = True
    cls, sep, mask = (ids[token] for token in _NEEDED)
    return Vocabulary(cls, sep, mask, narrowed(np.unique(list(ids.values()))), continues_word)


def with_bert_rules(tokenizer: SavedTokenizer, do_lower_case: bool) -> SavedTokenizer:
    """A copy that lower-cases or not, as asked. Raises JobError unless it is one of BERT's kind."""
    definition = json.loads(tokenizer.definition())
    model, normalizer = definition["model"], definition["normalizer"] or {}
    if (model["type"], normalizer.get("type")) != ("WordPiece", "BertNormalizer"):
        raise JobError(
            "The tokenizer is not BERT's kind, which is WordPiece after BERT's normalizer.\n"
            "Set `tokenizer` to a vocab.txt, or to a name such as google-bert/bert-base-uncased."
        )
    if missing := [name for name in (*_NEEDED, model["unk_token"]) if name not in model["vocab"]]:
        raise JobError(f"The vocabulary lacks {' and '.join(missing)}, which BERT's rows need.")
    normalizer |= {"lowercase": do_lower_case, "strip_accents": None}  # which then follows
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
