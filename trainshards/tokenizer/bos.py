"""Finds what a tokenizer puts before every text."""

import json
import re

from trainshards.tokenizer.saved import SavedTokenizer

_TEXT = 2**31  # an id that stands for the text


def bos_ids(tokenizer: SavedTokenizer) -> tuple[int, ...]:
    """Gives the ids that open a document, such as Llama's `<s>`, or none.

    BERT's `[CLS]` does not count. It is no BOS, and means nothing without its `[SEP]`.
    """
    from tokenizers import Tokenizer

    # The launcher asks, so only the post-processor is loaded, and not the large vocabulary.
    definition = tokenizer.definition()
    key = re.search(r'"post_processor"\s*:\s*', definition)
    processor = json.JSONDecoder().raw_decode(definition, key.end())[0] if key else None
    model = {"type": "WordLevel", "vocab": {"text": _TEXT}, "unk_token": "text"}
    framing = Tokenizer.from_str(json.dumps({"post_processor": processor, "model": model}))
    ids = framing.encode("text").ids
    before, after = ids[: ids.index(_TEXT)], ids[ids.index(_TEXT) + 1 :]
    return tuple(before) if tokenizer.facts["ids"]["bos"] in before or not after else ()
