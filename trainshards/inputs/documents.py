"""Records that are documents: a text, or LoRA's `book`, `tokens` and `num_words`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from trainshards.core.columns import BOOK, NUM_WORDS
from trainshards.core.errors import BadRecordError
from trainshards.inputs.languages import tag_for_suffix
from trainshards.inputs.records.kinds import suffix_of
from trainshards.inputs.records.parser import (
    Fields,
    Parser,
    as_text,
    count_field,
    ids_field,
    text_field,
)


@dataclass(frozen=True)
class TextParser(Parser):
    """Gives the column `text`."""

    text_field: str = "text"

    @property
    def fields(self) -> Sequence[str]:
        return [self.text_field]

    @property
    def schema(self) -> pa.Schema:
        return pa.schema({"text": pa.large_string()})

    def from_text(self, text: str, path: str) -> Fields:
        return {self.text_field: text}

    def rows(self, record: Fields, path: str) -> Sequence[tuple[Any, ...]]:
        return [(self.text_of(record),)]

    def text_of(self, record: Fields) -> str:
        if text := text_field(record, self.text_field, "--text_field"):
            return text
        raise BadRecordError("the text is empty")


@dataclass(frozen=True)
class CodeParser(TextParser):
    """Puts a language tag before the text: `tag`, or else the one for the file's extension."""

    tag: str | None = None

    @property
    def schema(self) -> pa.Schema:
        return super().schema.append(pa.field("is_tagged", pa.bool_()))

    def rows(self, record: Fields, path: str) -> Sequence[tuple[Any, ...]]:
        tag = tag_for_suffix(suffix_of(path)) if self.tag is None else self.tag
        return [(tag + self.text_of(record), bool(tag) or self.tag is not None)]


@dataclass(frozen=True)
class CorpusParser(TextParser):
    """A row has either `text`, or `input_ids` and a count of words."""

    @property
    def fields(self) -> Sequence[str]:
        return [self.text_field, "book", "tokens", "num_words"]

    @property
    def schema(self) -> pa.Schema:
        ids = pa.large_list(pa.int64())
        return pa.schema(
            {"text": pa.large_string(), "input_ids": ids, BOOK: pa.string(), NUM_WORDS: pa.int64()}
        )

    def rows(self, record: Fields, path: str) -> Sequence[tuple[Any, ...]]:
        book = record.get("book")
        name = _printable_name(path) if book is None else as_text(str(book), "book")
        if self.text_field in record or "tokens" not in record:
            return [(self.text_of(record), None, name, None)]
        words = count_field(record, "num_words") if "num_words" in record else 0
        return [(None, ids_field(record, "tokens"), name, words)]


def _printable_name(path: str) -> str:
    return os.path.basename(path).encode(errors="replace").decode()
