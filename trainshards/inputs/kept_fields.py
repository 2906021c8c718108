"""Makes columns of the fields that `keep` names, for every kind of source."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from typing import Any

import numpy as np
import pyarrow as pa

from trainshards.core.arrays import Array
from trainshards.core.chunk import Chunk
from trainshards.core.columns import (
    METADATA,
    PLAIN,
    Column,
    find_column,
    ordinary_names,
    redeclared,
    with_columns,
)
from trainshards.core.errors import BadRecordError, JobError, UsageError
from trainshards.core.field_paths import Absent, follow, spelling_of, value_at
from trainshards.core.kept_columns import name_taken

_UNFIT = (pa.ArrowException, OverflowError, UnicodeError)


@dataclass(frozen=True)
class Keep:
    """The fields to keep. If they `are_required`, a record that lacks one is rejected."""

    names: Sequence[str] = ()
    are_required: bool = False

    def require_other_than(self, columns: Collection[str]) -> None:
        """Raises UsageError if a kept field is named like one of the source's own columns."""
        for name in self.names:
            if name in columns:
                raise UsageError(name_taken(name, "the source has"))


class KeptValues:
    """Gathers the kept fields of one chunk's records, apart from the rows that are made of them."""

    def __init__(self, keep: Keep) -> None:
        self._keep = keep
        self._rows: list[Sequence[Any]] = []
        self._absences: dict[str, str] = {}  # by field, why its first missing value is missing

    def add(self, record: Any, rows: int = 1, plain: Callable[[Any], Any] | None = None) -> None:
        """Notes the values for a record's `rows`, or else raises BadRecordError and notes nothing.

        `plain` turns what the record holds into Python's own numbers, strings and lists.
        """
        values = []
        for name in self._keep.names:
            value, steps_left = follow(record, name)
            if steps_left:
                value = None
            elif plain:
                value = plain(value)
            elif isinstance(value, date):
                value = value.isoformat()
            if value is None or (type(value) is list and None in value):
                if self._keep.are_required:
                    raise BadRecordError(_absence(record, name))
                if name not in self._absences:
                    self._absences[name] = _absence(record, name)
            values.append(value)
        self._rows += [values] * rows

    def add_all(self, fields: Mapping[str, Sequence[Any]]) -> None:
        """Notes the values of many records, by field. Each is a number, a string or a boolean."""
        self._rows += zip(*(fields[name] for name in self._keep.names), strict=True)

    def added_to(self, chunk: Chunk) -> Chunk:
        """Adds a column for each field, and rejects records in which one has an unusual type."""
        self._keep.require_other_than(chunk.table.column_names)
        left = np.arange(len(self._rows))  # the rows that earlier fields have not rejected
        for place, name in enumerate(self._keep.names):
            values = [self._rows[row][place] for row in left.tolist()]
            array, is_odd, is_unfit = _typed(values)
            chunk = chunk.with_table(with_columns(chunk.table, {_column(name, array): array}))
            if values and values.count(None) == len(values):
                chunk = chunk.noting(
                    f"In part of the input or all, no record has the field {name!r}. "
                    f"For example, {self._absences[name]}."
                )
            unfit = f"field {name!r} holds mixed types, invalid Unicode or a number beyond int64"
            chunk = chunk.rejecting(is_unfit, unfit)
            odd = f"field {name!r} is not of the same type as in others"
            chunk = chunk.rejecting(is_odd[~is_unfit], odd)
            left = left[~is_odd]
        return chunk


@dataclass(frozen=True)
class KeptAmongColumns:
    """Declares some columns as kept, for a source whose input has columns already.

    `columns` are those that the source reads without `keep`, and None stands for all.
    """

    names: Sequence[str]
    columns: Sequence[str] | None

    def __call__(self, chunk: Chunk) -> Chunk:
        """Gives the kept columns the role METADATA.

        Raises JobError if one is missing, or has a meaning for training.
        """
        if not chunk.table.num_rows:
            return chunk
        present = ordinary_names(chunk.table)
        declared = []
        for name in self.names:
            spelled = spelling_of(name, present)
            if spelled is None:
                raise JobError(f"There is no column {name!r}. {offer(name, self.names, present)}")
            column = find_column(chunk.table, spelled)
            if column.role == METADATA:
                continue
            if column.role != PLAIN or column.aligned_with:
                raise JobError(
                    f"Cannot keep {name!r}, which is one of the columns that a model trains on.\n"
                    "Leave it out of `keep`, and name it in `columns` if that is set."
                )
            declared.append(replace(column, role=METADATA))
        # A split by content would have hashed these without `keep`, so it still must.
        own = [c.name for c in declared if not self.columns or spelling_of(c.name, self.columns)]
        return replace(chunk, table=redeclared(chunk.table, declared), kept_content=tuple(own))


def beside(columns: Sequence[str], keep: Sequence[str]) -> list[str]:
    """The names to read: `columns`, and then the kept ones that are not among them."""
    return [*columns, *(name for name in keep if not spelling_of(name, columns))]


def offer(name: str, keep: Sequence[str], present: Iterable[str]) -> str:
    """Words the remedy for a column that `columns` or `keep` names, and that the input lacks."""
    return f"Set `{'keep' if name in keep else 'columns'}` to some of: {', '.join(present)}."


def _absence(record: Any, name: str) -> str:
    """Says why a record has no value for a kept field."""
    if not isinstance(record, dict):
        return f"the record is not a dict, so it has no field {name!r} to keep"
    if not isinstance(value := value_at(record, name), Absent):
        return f"the kept field {name!r} holds a null"
    return f"the record has no field {name!r} to keep; {value.detail}"


def _typed(values: list[Any]) -> tuple[pa.Array, Array, Array]:
    """Makes an array of the values in the type that most of them have, with nulls for the others.

    It also returns two masks: of those others, and of the ones among them that no column could
    hold.
    """

    def kind(value: Any) -> str:
        try:
            return str(pa.array([value]).type).replace("int64", "double")
        except _UNFIT:
            return "unfit"

    # Arrow would take True for 1.0 beside a float, and a text for bytes beside bytes.
    types = set(map(type, values)) - {type(None)}
    if types <= {int, float} or len(types) == 1:
        with suppress(*_UNFIT):
            return pa.array(values), np.zeros(len(values), bool), np.zeros(len(values), bool)
    kinds = list(map(kind, values))
    uses = Counter(one for one in kinds if one not in ("unfit", "null", "list<item: null>"))
    usual = max(uses, key=uses.__getitem__, default="null")
    fitting = (usual, "null", "list<item: null>" if usual.startswith("list") else None)
    is_odd = np.array([one not in fitting for one in kinds])
    if float in types:  # which would round a large integer
        is_odd |= [type(value) is int and abs(value) > 2**53 for value in values]
    array = pa.array(None if odd else v for v, odd in zip(values, is_odd, strict=True))
    return array, is_odd, np.array(kinds) == "unfit"


def _column(name: str, array: pa.Array) -> Column:
    """Declares a kept field as a column. Raises JobError if shards cannot hold its type."""
    try:
        return replace(Column.from_field(pa.field(name, array.type)), role=METADATA)
    except JobError:
        raise JobError(
            f"Cannot keep the field {name!r}, which is {array.type}.\n"
            f"Keep numbers, strings and lists of those. '{name}.NAME' keeps a field of an object."
        ) from None
