"""Texts to ids by the sentencepiece library, for a model that tokenizer.json only approximates."""

from typing import Any

import numpy as np
import pyarrow as pa

from trainshards.core.arrays import Ragged, narrowed
from trainshards.tokenizer.sentencepiece_model import CONTROL, USER_DEFINED, parsed, processor_of


class BySentencepiece:
    """It defines the right ids, so it is compared with nothing, and nothing takes over from it.

    Args:
        content: That of the model's file.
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
        """Takes each text whole, since a Unigram model breaks ties by a sum over all of it."""
        rows = [np.array(self._processor.encode(text.as_py()), np.int32) for text in texts]
        ids = np.concatenate([np.empty(0, np.int32), *rows])
        return Ragged.from_lengths(narrowed(ids), list(map(len, rows)))
