"""Records that are documents, of which one field holds the text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from trainshards.core.errors import BadRecordError
from trainshards.inputs.options import TextOptions
from trainshards.inputs.records.parser import Fields, Parser, SoleText, text_field


@dataclass(frozen=True)
class TextParser(Parser):
    """Gives the column `text`."""

    always_lists_keep = True

    text_field: str = TextOptions.text_field

    @property
    def fields(self) -> Sequence[str]:
        """Only the text field."""
        return [self.text_field]

    @property
    def schema(self) -> pa.Schema:
        """One column of text."""
        return pa.schema({"text": pa.large_string()})

    @property
    def sole_text(self) -> SoleText | None:
        """A subclass with `cells` of its own has none, unless it says so."""
        return SoleText(self.text_field) if type(self).cells is TextParser.cells else None

    def columns_among(self, names: Sequence[str]) -> Sequence[str]:
        """Without the text field, all are read, so that the reject can offer one of them."""
        return super().columns_among(names) if self.text_field in names else names

    def from_text(self, text: str, path: str) -> Fields:
        """Takes all of the text as the document."""
        return {self.text_field: text}

    def rows(self, record: Fields, path: str) -> Sequence[tuple[Any, ...]]:
        """Gives one row."""
        return [self.cells(record, path)]

    def cells(self, record: Fields, path: str) -> tuple[Any, ...]:
        """The values for the columns of the schema."""
        if text := text_field(record, self.text_field, "text_field"):
            return (text,)
        raise BadRecordError("the text is empty")
