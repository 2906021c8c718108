"""Reads questions: nested as in SQuAD 1.1 and 2.0, flat as Hugging Face has them, or MRQA's."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from trainshards.core.chunk import Chunk
from trainshards.core.errors import BadRecordError
from trainshards.inputs.accounts import RecordAccount
from trainshards.inputs.records.parser import (
    Fields,
    Parser,
    as_text,
    count_field,
    list_field,
    required,
    text_field,
)

_QUESTIONS = re.compile(rb'(?<!\\)"qas"\s*:\s*\[')


@dataclass(frozen=True)
class SquadParser(Parser):
    """Gives a row for each question. `answer_start` is -1 if its answer has no usable offset."""

    position_column = "example_index"

    @property
    def fields(self) -> Sequence[str]:
        """The fields of one flat question, which is also what `unpack` gives."""
        return ["id", "question", "context", "answers", "is_impossible", "qid", "detected_answers"]

    @property
    def schema(self) -> pa.Schema:
        """`answers` is a JSON list of all answers' texts, and `answer_text` is the first."""
        texts = dict.fromkeys(("id", "question", "context", "answers", "answer_text"), pa.string())
        return pa.schema(texts | {"answer_start": pa.int64(), "is_impossible": pa.bool_()})

    def is_container(self, head: bytes) -> bool:
        """Recognizes an object in which a `data` list opens before any question."""
        before, *after = re.split(rb'"data"\s*:\s*\[', head, maxsplit=1)
        return bool(after) and before.lstrip().startswith(b"{") and b'"question"' not in before

    def unpack(self, container: Any) -> Iterator[Any]:
        """Yields each question with its context and title, and a malformed part as it is."""
        for article in container["data"]:
            paragraphs = article.get("paragraphs") if isinstance(article, dict) else None
            for paragraph in paragraphs if isinstance(paragraphs, list) else [article]:
                for question in _questions_of(paragraph):
                    # The flat form has the title in each question, to keep or to split by.
                    if isinstance(question, dict) and "title" in article:
                        question.setdefault("title", article["title"])
                    yield question

    def is_grouped(self, head: bytes) -> bool:
        """Recognizes MRQA's header, or lines that are each a context with its `qas`."""
        return bool(re.match(rb'\s*\{\s*"header"\s*:\s*\{', head) or _QUESTIONS.search(head))

    def ungroup(self, group: Any) -> Sequence[Any]:
        """Gives the questions on one line of MRQA's files, and none for its header."""
        return [] if isinstance(group, dict) and set(group) == {"header"} else _questions_of(group)

    def rows(self, record: Fields, path: str) -> Sequence[tuple[Any, ...]]:
        """Gives one row. A flat record without answers is impossible, unless it says otherwise."""
        if isinstance(record, dict) and record.get("detected_answers") is not None:
            return [_mrqa_row(record)]
        question, context = text_field(record, "question"), text_field(record, "context")
        id = required(record, "id")
        id = str(id) if type(id) is int else as_text(id, "id")
        answers = _answers(record)
        is_flat = isinstance(record.get("answers"), dict)
        is_impossible = record.get("is_impossible")
        if is_impossible is None:
            is_impossible = is_flat and not answers
        if is_impossible not in (True, False):
            raise BadRecordError("field 'is_impossible' is neither true nor false")
        texts = [] if is_impossible else [text_field(answer, "text") for answer in answers]
        try:
            start = count_field(answers[0], "answer_start") if texts else -1
        except BadRecordError:  # only training needs the offset, and rejects the question then
            start = -1
        first = texts[0] if texts else ""
        return [(id, question, context, json.dumps(texts), first, start, bool(is_impossible))]

    def chunk(self, account: RecordAccount, rows: Sequence[tuple[Any, ...]]) -> Chunk:
        """Makes the table, and groups the rows by context, so that a split keeps those together."""
        return super().chunk(account, rows).grouped_by(context for _, _, context, *_ in rows)


def _questions_of(paragraph: Any) -> list[Any]:
    """Gives a paragraph's questions, each with the context. A malformed one is given as it is."""
    questions = paragraph.get("qas") if isinstance(paragraph, dict) else None
    if not isinstance(questions, list):
        return [paragraph]
    context = {"context": paragraph.get("context")}
    return [one | context if isinstance(one, dict) else one for one in questions]


def _answers(record: Fields) -> list[Any]:
    """Gives the answers as a list of objects. Hugging Face has them as an object of lists."""
    answers = record.get("answers")
    if answers is None or isinstance(answers, list):
        return answers or []
    texts = answers.get("text") if isinstance(answers, dict) else None
    if not isinstance(texts, list):
        raise BadRecordError("field 'answers' is not a list of answers")
    starts = answers.get("answer_start")
    first = starts[0] if isinstance(starts, list) and starts else None
    return [{"text": text, "answer_start": first} for text in texts]


def _mrqa_row(record: Fields) -> tuple[Any, ...]:
    """Reads a question of MRQA 2019. Scoring goes by `answers`, and training by the first span.

    The span's text is taken from the context, since its own often differs in case or spelling.
    """
    question, context = text_field(record, "question"), text_field(record, "context")
    gold = [as_text(answer, "answers") for answer in list_field(record, "answers")]
    span = _first_span(record["detected_answers"], len(context))
    text, start = (context[span.start : span.stop], span.start) if span else ("", -1)
    return text_field(record, "qid"), question, context, json.dumps(gold), text, start, False


def _first_span(detected: Any, length: int) -> range | None:
    """Gives the characters of the first detected answer, or None if it lies outside the context.

    MRQA names a span's last character. Hugging Face turns its lists of dicts into dicts of lists.
    """
    with suppress(LookupError, TypeError, ValueError):
        if isinstance(detected, dict):
            first, last = (detected["char_spans"][0][end][0] for end in ("start", "end"))
        else:
            first, last = detected[0]["char_spans"][0]
        if 0 <= first <= last < length:
            return range(first, last + 1)
    return None
