"""Records that are dicts, kept whole, with the columns that the first of them show."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from trainshards.core.chunk import Chunk
from trainshards.core.columns import Column
from trainshards.core.conventions import with_usual_roles
from trainshards.core.display import one_line
from trainshards.core.errors import BadRecordError, JobError
from trainshards.core.field_paths import dead_end, respelled
from trainshards.core.rows import (
    parse_row,
    table_from_parsed,
    usual_column,
    usual_names,
    why_unusable,
)
from trainshards.inputs.accounts import RecordAccount
from trainshards.inputs.kept_fields import beside, offer
from trainshards.inputs.records.parser import Fields, Parser, with_paths


@dataclass(frozen=True)
class InferredParser(Parser):
    """Parses dicts into `columns`. Other fields reject the record, unless `allow_others`."""

    columns: tuple[Column, ...] = ()
    allow_others: bool = False

    @classmethod
    def from_sample(
        cls,
        records: Iterable[Any],
        names: Sequence[str] | None,
        path: str,
        keep: Sequence[str] = (),
    ) -> "InferredParser":
        """Infers the columns `names`, or else the fields that at least half of the records have.

        Those to `keep` are taken in any case. A name may be a path.
        """
        records = list(records)
        sample = [record for record in records if isinstance(record, dict)]
        if not sample and (errors := [one for one in records if isinstance(one, BadRecordError)]):
            raise JobError(
                f"None of the first records of {one_line(path)} can be read: {errors[0]}."
            )
        if named := beside(names or (), keep):
            sample = [dict(zip(respelled(one, named), one.values(), strict=True)) for one in sample]
        present = list(dict.fromkeys(str(name) for record in sample for name in record))
        wanted = names or usual_names(sample)
        if not wanted:
            raise JobError(
                f"The first records of {one_line(path)} are not objects that share a field."
            )
        wanted = beside(wanted, keep)
        sample = [with_paths(record, [name for name in wanted if "." in name]) for record in sample]
        if unknown := [name for name in wanted if not any(name in record for record in sample)]:
            problem = f"The first records of {one_line(path)} have no field {unknown[0]!r}"
            if sample and (detail := dead_end(sample[0], unknown[0])):
                raise JobError(f"{problem}; {detail}.")
            raise JobError(f"{problem}. {offer(unknown[0], keep, present)}")
        columns = []
        for name in wanted:
            if (column := usual_column(name, sample)) is None:
                raise JobError(
                    f"In the first records of {one_line(path)}, {why_unusable(name, sample)}.\n"
                    "`columns` selects the others."
                )
            columns.append(column)
        return cls(tuple(columns), bool(names))

    @property
    def fields(self) -> Sequence[str]:
        """The names of the inferred columns."""
        return [column.name for column in self.columns]

    def infers_type(self, field: str) -> bool:
        """Whether a table's cells in this field may be read as numbers. Text stays text."""
        return all(column.is_number for column in self.columns if column.name == field)

    @property
    def schema(self) -> pa.Schema:
        """The types in the sample. A chunk's own may be wider."""
        return pa.schema([column.field() for column in self.columns])

    def rows(self, record: Fields, path: str) -> Sequence[tuple[Any, ...]]:
        """Gives one row, in which each cell pairs the type that was found with the value."""
        return [parse_row(record, self.columns, allow_others=self.allow_others)]

    def chunk(self, account: RecordAccount, rows: Sequence[tuple[Any, ...]]) -> Chunk:
        """Gives each column a type that holds all its cells, and the usual role for its name."""
        return account.chunk(with_usual_roles(table_from_parsed(rows)))
