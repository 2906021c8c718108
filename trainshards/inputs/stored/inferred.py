"""Records that are dicts, kept whole, with the columns that the first of them show."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from trainshards.errors import BadRecordError, JobError
from trainshards.inputs.records.parser import Fields, Parser
from trainshards.rows import parse_cell, table_from_parsed
from trainshards.schema import UNKNOWN, Column


@dataclass(frozen=True)
class InferredParser(Parser):
    """Numbers may widen later on. Any other change of type rejects the record."""

    columns: tuple[Column, ...] = ()
    allow_others: bool = False

    @classmethod
    def from_sample(
        cls, records: Iterable[Any], names: Sequence[str] | None, path: str
    ) -> "InferredParser":
        sample = [record for record in records if isinstance(record, dict)]
        uses = Counter(name for record in sample for name in record if isinstance(name, str))
        wanted = names or [name for name, count in uses.items() if 2 * count >= len(sample)]
        if not wanted:
            raise JobError(f"The first records of {path} are not objects that share a field.")
        if unknown := [name for name in wanted if name not in uses]:
            raise JobError(
                f"There is no field {unknown[0]!r}. Set --columns to some of: {', '.join(uses)}."
            )
        return cls(tuple(_usual_column(name, sample, path) for name in wanted), bool(names))

    @property
    def fields(self) -> Sequence[str]:
        return [column.name for column in self.columns]

    @property
    def schema(self) -> pa.Schema:
        return pa.schema([column.field() for column in self.columns])

    def rows(self, record: Fields, path: str) -> Sequence[tuple[Any, ...]]:
        cells = tuple(parse_cell(column.name, record.get(column.name)) for column in self.columns)
        for usual, (found, _) in zip(self.columns, cells, strict=True):
            if found != usual and not _are_alike(found, usual):
                raise BadRecordError(
                    f"field {usual.name!r} is not {usual.describe()}, as in others"
                )
        if len(record) > len(cells) and not self.allow_others:
            other = next(str(name)[:80] for name in record if name not in self.fields)
            raise BadRecordError(
                f"the record has a field that most lack, {other!r}; --columns selects"
            )
        return [cells]

    def table(self, rows: Sequence[tuple[Any, ...]]) -> pa.Table:
        return table_from_parsed(rows)


def _usual_column(name: str, sample: Sequence[Fields], path: str) -> Column:
    columns: Counter[Column] = Counter()
    problem = ""
    for record in sample:
        try:
            columns[parse_cell(name, record.get(name))[0]] += 1
        except BadRecordError as error:
            problem = str(error)
    if not columns:
        raise JobError(f"In the first records of {path}, {problem}.\n--columns selects the others.")
    return max(columns, key=lambda column: (column.dtype != UNKNOWN, columns[column]))


def _are_alike(one: Column, other: Column) -> bool:
    if len(one.shape) != len(other.shape) or one.shape[1:] != other.shape[1:]:
        return False
    return UNKNOWN in (one.dtype, other.dtype) or (one.is_number and other.is_number)
