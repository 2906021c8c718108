"""Records that are documents: a text, and the other fields that the user asked to keep."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from trainshards.core.chunk import Chunk
from trainshards.core.columns import METADATA, Column, with_columns
from trainshards.core.errors import BadRecordError, JobError, UsageError
from trainshards.inputs.ledger import Ledger
from trainshards.inputs.options import TextOptions
from trainshards.inputs.records.parser import Fields, Parser, SoleText, field_at, text_field

_UNFIT = (pa.ArrowException, OverflowError, UnicodeError)


@dataclass(frozen=True)
class TextParser(Parser):
    """Gives the column `text`, and one for each field in `keep`. A dot steps into an object."""

    text_field: str = TextOptions.text_field
    keep: Sequence[str] = ()

    def __post_init__(self) -> None:
        if taken := set(self.keep).intersection(self.schema.names):
            raise UsageError(
                f"cannot keep {taken.pop()!r}, which names a column of the source's own"
            )

    @property
    def fields(self) -> Sequence[str]:
        """The text field, each kept field, and the outermost object of each dotted name."""
        return [self.text_field, *self.keep, *(name.partition(".")[0] for name in self.keep)]

    @property
    def schema(self) -> pa.Schema:
        """Leaves out the kept fields, whose types `chunk` infers from their values."""
        return pa.schema({"text": pa.large_string()})

    @property
    def sole_text(self) -> SoleText | None:
        """A subclass with `cells` of its own has none, unless it says so."""
        is_plain = type(self).cells is TextParser.cells and not self.keep
        return SoleText(self.text_field) if is_plain else None

    def columns_among(self, names: Sequence[str]) -> Sequence[str]:
        """Without the text field, all are read, so that the reject can offer one of them."""
        return super().columns_among(names) if self.text_field in names else names

    def infers_type(self, field: str) -> bool:
        """A kept field may hold numbers."""
        return field in self.keep and field != self.text_field

    def from_text(self, text: str, path: str) -> Fields:
        """Takes all of the text as the document."""
        return {self.text_field: text}

    def rows(self, record: Fields, path: str) -> Sequence[tuple[Any, ...]]:
        """Gives one row. A kept field that the record lacks is None."""
        cells = self.cells(record, path)
        return [(*cells, *(field_at(record, name) for name in self.keep)) if self.keep else cells]

    def cells(self, record: Fields, path: str) -> tuple[Any, ...]:
        """The values for the columns of the schema."""
        if text := text_field(record, self.text_field, "text_field"):
            return (text,)
        raise BadRecordError("the text is empty")

    def chunk(self, ledger: Ledger, rows: Sequence[tuple[Any, ...]]) -> Chunk:
        """Adds the kept fields, and rejects records in which one has an unusual type."""
        own = len(self.schema)
        chunk = super().chunk(ledger, [row[:own] for row in rows] if self.keep else rows)
        kept = {name: _typed([row[own + n] for row in rows]) for n, name in enumerate(self.keep)}
        columns = {_column(name, array): array for name, (array, _) in kept.items()}
        chunk = chunk.with_table(with_columns(chunk.table, columns))
        left = np.arange(len(rows))
        for name, (array, is_odd) in kept.items():
            if rows and array.null_count == len(rows):
                chunk = chunk.noting(
                    f"In part of the input or all, no record has the field {name!r}."
                )
            chunk = chunk.rejecting(
                is_odd[left], f"field {name!r} is not of the same type as in others"
            )
            left = left[~is_odd[left]]
        return chunk


def _typed(values: list[Any]) -> tuple[pa.Array, Any]:
    """The values in the type that most have, and a flag on the others, which become null."""

    def kind(value: Any) -> str:
        try:
            return str(pa.array([value]).type).replace("int64", "double")
        except _UNFIT:
            return "unfit"

    # Arrow would take True for 1.0 beside a float, and a text for bytes beside bytes.
    if (types := set(map(type, values)) - {type(None)}) <= {int, float} or len(types) == 1:
        with suppress(*_UNFIT):
            return pa.array(values), np.zeros(len(values), bool)
    kinds = list(map(kind, values))
    uses = Counter(one for one in kinds if one not in ("unfit", "null", "list<item: null>"))
    usual = max(uses, key=uses.__getitem__, default="null")
    fitting = (usual, "null", "list<item: null>" if usual.startswith("list") else None)
    is_odd = np.array([one not in fitting for one in kinds])
    if float in types:  # which would round a large integer
        is_odd |= [type(value) is int and abs(value) > 2**53 for value in values]
    return pa.array(None if odd else v for v, odd in zip(values, is_odd, strict=True)), is_odd


def _column(name: str, array: pa.Array) -> Column:
    try:
        return replace(Column.from_field(pa.field(name, array.type)), role=METADATA)
    except JobError:
        raise JobError(
            f"Cannot keep the field {name!r}, which is {array.type}.\n"
            f"Keep numbers, strings and lists of those. '{name}.NAME' keeps a field of an object."
        ) from None
