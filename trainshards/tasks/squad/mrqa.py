"""The questions of the MRQA 2019 shared task, as it published them or as Hugging Face has them."""

import json
from contextlib import suppress
from typing import Any

from trainshards.inputs.records.parser import Fields, as_text, list_field, text_field

FIELDS = ("qid", "detected_answers")


def row_of(record: Fields) -> tuple[Any, ...]:
    """Scoring goes by `answers`, and training by the first span that was detected.

    The span's text is taken from the context, since its own often differs in case or spelling.
    """
    question, context = text_field(record, "question"), text_field(record, "context")
    gold = [as_text(answer, "answers") for answer in list_field(record, "answers")]
    span = _first_span(record["detected_answers"], len(context))
    text, start = (context[span.start : span.stop], span.start) if span else ("", -1)
    return text_field(record, "qid"), question, context, json.dumps(gold), text, start, False


def _first_span(detected: Any, length: int) -> range | None:
    """A span names its last character. Hugging Face turns lists of dicts into dicts of lists."""
    with suppress(LookupError, TypeError, ValueError):
        if isinstance(detected, dict):
            first, last = (detected["char_spans"][0][end][0] for end in ("start", "end"))
        else:
            first, last = detected[0]["char_spans"][0]
        if 0 <= first <= last < length:
            return range(first, last + 1)
    return None
