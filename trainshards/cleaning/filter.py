"""The base class of the cleaning steps: each judges a chunk's records, and explains its verdict."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa

from trainshards.core.arrays import Array, take_rows
from trainshards.core.chunk import Chunk, Reject
from trainshards.core.columns import METADATA, Column, with_columns
from trainshards.core.errors import JobError
from trainshards.core.findings import Finding
from trainshards.core.reached import reaching
from trainshards.core.whole_records import with_fields
from trainshards.ops.step import Step


class Case(NamedTuple):
    """A finding about one of a chunk's records, which are numbered from 0.

    `reason` is a short sentence that is the same for all records that meet the rule.
    """

    record: int
    reason: str
    finding: Finding


@dataclass(frozen=True)
class Verdict:
    """What a filter has decided about a chunk. JSON can hold it, so that it can be staged.

    Attributes:
        dropped: At most one case for each record.
        rejected: Records that it cannot judge. They go to rejects.jsonl, and none is also dropped.
        flagged: Records that break a rule, and stay because the step only reports.
        borderline: For each rule, the few kept records that came nearest to breaking it.
        counts: Further counters of the step.
        notices: Sentences for the user.
        fields: New fields, each with a number or a string for every record.
        items: The numbers of all the benchmarks' items that the records hold.
    """

    dropped: Sequence[Case] = ()
    rejected: Sequence[Case] = ()
    flagged: Sequence[Case] = ()
    borderline: Sequence[Case] = ()
    counts: Mapping[str, int] = field(default_factory=dict)
    notices: Sequence[str] = ()
    fields: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    items: Sequence[int] = ()


class Filter(Step, ABC):
    """A step that keeps or drops whole records. A subclass is a frozen dataclass with `judge`.

    Attributes:
        name: What the summary and dropped.jsonl call the step.
    """

    name: ClassVar[str]

    @abstractmethod
    def judge(self, chunk: Chunk) -> Verdict:
        """Decides about the chunk's records. It gives the same verdict every time."""

    def __call__(self, chunk: Chunk) -> Chunk:
        """Judges the chunk, and applies the verdict."""
        require_whole_records(chunk, self.name)
        return self.apply(chunk, self.judge(chunk))

    def apply(self, chunk: Chunk, verdict: Verdict) -> Chunk:
        """Adds the verdict's fields, removes the rows of the dropped records, and lists those."""
        chunk = with_new_fields(reaching(chunk, self.name), verdict.fields)
        records = chunk.places.record_ordinals()
        dropped, flagged, borderline = (
            self._entries(chunk, records, cases)
            for cases in (verdict.dropped, verdict.flagged, verdict.borderline)
        )
        undecided = self._entries(chunk, records, verdict.rejected)
        rejects = (entry._replace(step=None, finding=None) for entry in undecided)
        chunk = replace(chunk, rejects=(*chunk.rejects, *rejects))
        chunk = chunk.counting_for(self.name, {"records_rejected": len(undecided)})
        if gone := (*verdict.dropped, *verdict.rejected):
            rows = np.flatnonzero(~np.isin(records, _records_of(gone)))
            chunk = chunk.with_table(take_rows(chunk.table, rows), rows)
        chunk = chunk.dropping(dropped).noting(*verdict.notices)
        chunk = chunk.counting_for(self.name, {"records_filtered": len(dropped), **verdict.counts})
        if flagged:
            chunk = chunk.counting(records_flagged=len(np.unique(_records_of(verdict.flagged))))
        return replace(
            chunk, flagged=(*chunk.flagged, *flagged), borderline=(*chunk.borderline, *borderline)
        )

    def _entries(self, chunk: Chunk, records: Array, cases: Sequence[Case]) -> tuple[Reject, ...]:
        rows = np.searchsorted(records, _records_of(cases))
        reasons, findings = (map(attrgetter(name), cases) for name in ("reason", "finding"))
        return chunk.places.entries(rows, reasons, self.name, findings)


def with_new_fields(chunk: Chunk, by_record: Mapping[str, Sequence[Any]]) -> Chunk:
    """Adds fields as columns of metadata, and to the whole records if the chunk has those."""
    records = chunk.places.record_ordinals()
    fields = {name: pa.array(values).take(records) for name, values in by_record.items()}
    chunk = chunk.with_table(with_fields(chunk.table, fields))
    for name, array in fields.items():
        column = replace(Column.from_field(pa.field(name, array.type)), role=METADATA)
        chunk = chunk.with_table(with_columns(chunk.table, {column: array}))
    return chunk


def _records_of(cases: Sequence[Case]) -> Array:
    return np.fromiter(map(attrgetter("record"), cases), np.int64, len(cases))


def require_whole_records(chunk: Chunk, step: str) -> None:
    """Raises JobError if the chunk's rows are no longer whole records."""
    if not chunk.places.are_whole:
        raise JobError(f"The step {step} must come before the one that joins or windows records.")
