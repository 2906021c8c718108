"""Lets a sink find the tokenizer that made its rows, to save it with them."""

import os
from typing import Any

import apache_beam as beam

from trainshards.inputs.listing import PathLike
from trainshards.tokenizer.saved import SavedTokenizer, resolve_tokenizer


class UsesTokenizer(beam.PTransform):
    def __init__(self, tokenizer: PathLike | SavedTokenizer | None, **request: Any) -> None:
        super().__init__()
        if isinstance(tokenizer, str | os.PathLike):
            tokenizer = resolve_tokenizer(tokenizer, **request)
        self._tokenizer = tokenizer


def tokenizer_before(chunks: beam.PCollection) -> SavedTokenizer | None:
    """Returns None if the steps before used none, or several."""
    found: dict[str, SavedTokenizer] = {}
    seen, steps = set(), [chunks.producer]
    while steps:
        if (step := steps.pop()) is None or step in seen:
            continue
        seen.add(step)
        if isinstance(step.transform, UsesTokenizer) and step.transform._tokenizer:
            found[step.transform._tokenizer.fingerprint] = step.transform._tokenizer
        steps += [step.parent, *(getattr(value, "producer", None) for value in step.inputs)]
    return next(iter(found.values())) if len(found) == 1 else None
