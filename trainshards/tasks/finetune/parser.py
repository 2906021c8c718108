"""Reads pairs of a context and its completion, from records or from E2E, DART and WebNLG."""

import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from trainshards.core.chunk import Chunk
from trainshards.core.display import one_line
from trainshards.core.errors import BadRecordError, JobError
from trainshards.inputs.accounts import RecordAccount
from trainshards.inputs.records.parser import (
    Fields,
    Parser,
    as_text,
    ids_field,
    list_field,
    required,
    text_field,
)
from trainshards.tasks.finetune.options import PairOptions

# The categories of WebNLG 2017's training set. Scores are reported apart for the others.
_SEEN_CATEGORIES = (
    *("Airport", "Astronaut", "Building", "City", "ComicsCharacter"),
    *("Food", "Monument", "SportsTeam", "University", "WrittenWork"),
)
# Where Alpaca, Dolly and their like keep the parts of a prompt.
_PROMPT_FIELDS = ("instruction", "input", "context", "system", "history")


@dataclass(frozen=True, kw_only=True)
class PairParser(PairOptions, Parser):
    """Gives rows whose two sides are each text or ids.

    The column `cate` says whether a WebNLG entry's category is in the training set, or is null.
    """

    ignore_fields: Sequence[str] = field(default=(), compare=False)  # which changes no row

    @property
    def fields(self) -> Sequence[str]:
        """The two sides, WebNLG's `cate`, DART's fields, and those that stop the job."""
        sides = [self.context_field, self.completion_field]
        return [*sides, "cate", "tripleset", "annotations", *self._unread_fields]

    @functools.cached_property
    def _unread_fields(self) -> list[str]:
        """The fields that look like a part of the prompt, and that no option names."""
        paths = (self.context_field, self.completion_field, *self.ignore_fields)
        named = (path.partition(".")[0].casefold() for path in paths)
        return sorted(set(_PROMPT_FIELDS).difference(named))

    @property
    def schema(self) -> pa.Schema:
        """Each side has a column of text and one of ids, of which one is null in each row."""
        text, ids = pa.large_string(), pa.large_list(pa.int64())
        sides = {"context_text": text, "context": ids, "completion_text": text, "completion": ids}
        return pa.schema(sides | {"cate": pa.bool_()})

    def is_plain_text(self, head: bytes) -> bool:
        """Recognizes E2E's lines."""
        return b"||" in head

    def from_text(self, text: str, path: str) -> Fields:
        """Reads E2E's `context||completion`, and rejects any other line."""
        sides = text.strip().split("||")
        if len(sides) != 2:
            raise BadRecordError("the line is neither JSON nor context||completion")
        return {self.context_field: sides[0], self.completion_field: sides[1]}

    def is_container(self, head: bytes) -> bool:
        """Recognizes WebNLG, whose first key is `entries`."""
        return bool(re.match(rb'\s*\{\s*"entries"\s*:\s*\[', head))

    def unpack(self, container: Any) -> Iterator[Any]:
        """Yields WebNLG's entries, each taken out of the object that numbers it."""
        for entry in container["entries"]:
            is_numbered = isinstance(entry, dict) and len(entry) == 1
            yield next(iter(entry.values())) if is_numbered else entry

    def rows(self, record: Fields, path: str) -> Sequence[tuple[Any, ...]]:
        """DART and WebNLG give a row for each reference. A plain pair gives one."""
        if "tripleset" in record:
            return _dart_rows(record)
        if "modifiedtripleset" in record:
            return _webnlg_rows(record)
        seen = record.get("cate")
        context = _side(record, self.context_field, "context_field")
        text, ids = _side(record, self.completion_field, "completion_field")
        if self.mode == "train" and not len(ids if text is None else text.strip()):
            raise BadRecordError("the completion is empty; `mode=eval` keeps such rows")
        if name := next(filter(record.get, self._unread_fields), None):
            raise JobError(
                f"Records of {one_line(path)} have text in {name!r}, which is in neither side, so "
                "their completions may answer what the model never sees.\n"
                f"Add it to {self.context_field!r}, use the job chat, or leave it out with "
                f"`ignore_fields={name}`."
            )
        return [(*context, text, ids, seen if isinstance(seen, bool) else None)]

    def chunk(self, account: RecordAccount, rows: Sequence[tuple[Any, ...]]) -> Chunk:
        """Makes the table, and groups the rows by context, so that a split keeps those together."""
        return super().chunk(account, rows).grouped_by(map(_group_of, rows))


def _group_of(row: tuple[Any, ...]) -> Any:
    """Gives what a row is grouped by: its context, or its completion if the context is empty."""
    side = next((side for side in row[:4] if side is not None and len(side)), "")
    return side if isinstance(side, str) else np.asarray(side, np.int64).tobytes()


def _side(record: Fields, name: str, option: str) -> tuple[Any, Any]:
    """Gives a field as its text and its ids, of which one is None."""
    if isinstance(required(record, name, option), list):
        return None, ids_field(record, name)
    return text_field(record, name), None


def _dart_rows(record: Fields) -> list[tuple[Any, ...]]:
    triples = []
    for triple in list_field(record, "tripleset"):
        if not isinstance(triple, list) or len(triple) != 3:
            raise BadRecordError("a triple does not have three parts")
        subject, relation, value = (as_text(part, "tripleset") for part in triple)
        triples.append((subject, relation.lower(), value))
    references = [text_field(note, "text") for note in list_field(record, "annotations")]
    return _row_per_reference(triples, references, None)


def _webnlg_rows(record: Fields) -> list[tuple[Any, ...]]:
    triples = [
        [text_field(triple, part) for part in ("subject", "property", "object")]
        for triple in list_field(record, "modifiedtripleset")
    ]
    references = [
        text_field(reference, "lex")
        for reference in list_field(record, "lexicalisations")
        if required(reference, "comment") == "good"
    ]
    return _row_per_reference(triples, references, record.get("category") in _SEEN_CATEGORIES)


def _row_per_reference(
    triples: Sequence[Sequence[str]], references: list[str], seen: bool | None
) -> list[tuple[Any, ...]]:
    if not references:
        raise BadRecordError("the entry has no good reference text")
    context = " | ".join(" : ".join(triple) for triple in triples)
    return [(context, None, reference, None, seen) for reference in references]
