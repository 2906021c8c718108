"""The step that keeps the records which meet a condition, and explains each of the others."""

import difflib
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from trainshards.cleaning.filter import Case, Filter, Verdict
from trainshards.cleaning.texts import holds_conversations, record_texts
from trainshards.cleaning.where.shown import give_text_away, shown
from trainshards.cleaning.where.syntax import Condition, Term, parse
from trainshards.cleaning.where.values import (
    NO,
    UNKNOWN,
    YES,
    Null,
    Values,
    is_nested,
    is_unicode,
    outcomes,
)
from trainshards.core.arrays import Array
from trainshards.core.chunk import Chunk
from trainshards.core.columns import columns_of, ordinary_names
from trainshards.core.display import one_line
from trainshards.core.errors import JobError
from trainshards.core.field_paths import Absent, spelling_of
from trainshards.core.findings import Finding, nearest
from trainshards.core.whole_records import record_among
from trainshards.tasks.chat.reading.parser import COLUMNS

_HOPELESS = 100  # a comparison that suits none of so many records is a mistake
_KINDS = {bool: "a boolean", int: "a number", float: "a number", list: "a list", dict: "an object"}
_REMEDY = (
    "Text needs quotes, as in lang == 'en', and the file's path is file(). If records may lack a "
    "field, say what becomes of them, as in: score is not null and score >= 3."
)

_parsed = functools.lru_cache(16)(parse)


@dataclass(frozen=True)
class Where(Filter):
    """Drops the records for which the condition is false, and rejects those that leave it open.

    Attributes:
        column: The column that the condition calls `text`.
        follows_own_code: Whether a user's step comes before it. A column then counts before the
            record's field of the same name, since that step may have made or changed it.
    """

    name = "where"

    condition: str
    column: str = "text"
    follows_own_code: bool = field(default=False, compare=False)

    @property
    def fields(self) -> list[str]:
        """The fields that the condition names. Raises UsageError if it cannot be parsed."""
        terms = (term.innermost for term in _parsed(self.condition).variables())
        return list(dict.fromkeys(term.value for term in terms if term.kind == "field"))

    @property
    def reads_paths(self) -> bool:
        """Whether the condition calls `file()`."""
        return any(term.innermost.kind == "file" for term in _parsed(self.condition).variables())

    def judge(self, chunk: Chunk) -> Verdict:
        """Raises JobError if a field seems misspelt, or a comparison suits none of many records."""
        condition, records = _parsed(self.condition), _Records(self, chunk)
        outcome = records.outcome(condition)
        undecided = np.flatnonzero(outcome == UNKNOWN).tolist()
        if len(undecided) >= _HOPELESS:
            records.require_some_decided(condition, undecided[0])
        dropped, borderline, is_left = [], [], outcome == NO
        for rule in condition.rules():
            fails = is_left & (records.outcome(rule) == NO)
            is_left &= ~fails
            dropped += records.cases(rule, np.flatnonzero(fails), "does not meet")
            borderline += records.cases(
                rule, records.borderline(rule, outcome == YES), "just meets"
            )
        return Verdict(
            dropped=sorted(dropped),
            rejected=[records.undecided(condition, record) for record in undecided],
            borderline=borderline,
            notices=list(dict.fromkeys(records.absences(condition))),
        )


class _Records:
    """Evaluates the parts of a condition on one chunk's records, each part once."""

    def __init__(self, step: Where, chunk: Chunk) -> None:
        self._step, self._chunk = step, chunk
        self._first_rows = chunk.places.first_rows()
        self._values: dict[str, Values] = {}
        self._outcomes: dict[Condition, Array] = {}

    def outcome(self, condition: Condition) -> Array:
        if condition not in self._outcomes:
            parts = list(map(self.outcome, condition.parts))
            if condition.terms:
                found = outcomes(condition.operator, *map(self._values_of, condition.terms))
            elif condition.operator == "not":
                found = YES - parts[0]
            else:
                found = (np.min if condition.operator == "and" else np.max)(parts, axis=0)
            self._outcomes[condition] = found.astype(np.int8)
        return self._outcomes[condition]

    def _values_of(self, term: Term) -> Values:
        if term.source not in self._values:
            self._values[term.source] = self._read(term)
        return self._values[term.source]

    def _read(self, term: Term) -> Values:
        places = self._chunk.places
        match term.kind:
            case "constant":
                return Null() if term.value is None else Values.constant(term.value)
            case "field":
                return Values(self._field(term.value)[self._first_rows])
            case "text":
                return Values(record_texts(self._chunk, self._step.column))
            case "file":
                paths = [origin.path.encode(errors="replace") for origin in places.origins]
                numbers = places.origin_ids[self._first_rows]
                return Values(pa.array(paths, pa.large_string()).take(numbers))
        return self._values_of(term.value).applying(term.kind)

    def _field(self, name: str) -> Array:
        """Gives a field's value for each row, from the source or else from a column."""
        chunk, columns = self._chunk, ordinary_names(self._chunk.table)
        if holds_conversations(chunk):  # these hold JSON, and not what the record had
            columns = [column for column in columns if column not in COLUMNS]
        read, column = spelling_of(name, chunk.places.fields), spelling_of(name, columns)
        if column and (self._step.follows_own_code or not read):
            return np.fromiter(chunk.table[column].to_pylist(), object, chunk.table.num_rows)
        if read:
            return chunk.places.fields[read]
        if record_among(columns_of(chunk.table)) and len(columns) == 1:
            raise JobError(
                f"The condition needs the field {name!r}, and the rows are whole records that are "
                "not parsed.\nRead them with ReadRecords, and put SelectColumns after the filter."
            )
        raise JobError(
            f"The condition needs the field {name!r}, and the rows have only: "
            f"{', '.join(columns)}.\nName it in the source's `keep`."
        )

    def cases(self, rule: Condition, records: Array, verb: str) -> list[Case]:
        """Gives each record's value for the rule, or an object of them if it has several terms."""
        if not len(records):
            return []
        terms = {term.source: term for term in rule.variables()}
        columns = [self._shown(term, records) for term in terms.values()]
        values = columns[0]
        if len(terms) > 1:
            values = [dict(zip(terms, row, strict=True)) for row in zip(*columns, strict=True)]
        reason, threshold = one_line(f"the record {verb} {rule.source}"), _threshold_of(rule)
        return [
            Case(record, reason, Finding(rule.source, value, threshold))
            for record, value in zip(records.tolist(), values, strict=True)
        ]

    def _shown(self, term: Term, records: Array) -> list[Any]:
        """Gives None for a record's text, of which an output must hold nothing once dropped."""
        inner = term.innermost
        if inner.kind == "text" and term.kind != "len":
            return [None] * len(records)
        values = shown(self._values_of(term), records)
        if inner.kind == "field" and self._values_of(term).are(str, list, dict)[records].any():
            # It tests the field itself, since lower() and upper() would hide a match.
            field, chats = self._values_of(inner), holds_conversations(self._chunk)
            values[give_text_away(field, records, self._all_text, are_conversations=chats)] = None
        return list(values.tolist())

    @functools.cached_property
    def _all_text(self) -> pa.Array:
        try:
            return record_texts(self._chunk, self._step.column, with_system=True)
        except JobError:  # a condition on fields also works on rows of token ids
            return pa.nulls(len(self._first_rows), pa.large_string())

    def borderline(self, rule: Condition, is_kept: Array) -> Array:
        """The kept records that are nearest to the rule's threshold, if it has one."""
        kept, threshold = np.flatnonzero(is_kept), _threshold_of(rule)
        if threshold is None:
            return kept[:0]
        numbers = self._values_of(next(rule.variables())).numbers[kept]
        return kept[nearest(np.abs(numbers - threshold))]

    def undecided(self, condition: Condition, record: int) -> Case:
        """Says why the condition is neither true nor false for a record."""
        comparison = self._undecided_part(condition, record)
        causes = (self._described(term, record) for term in comparison.variables())
        reason = f"cannot tell whether {comparison.source}, since {', and '.join(causes)}"
        return Case(record, one_line(reason), Finding(comparison.source))

    def _undecided_part(self, condition: Condition, record: int) -> Condition:
        while condition.parts:
            condition = next(one for one in condition.parts if self.outcome(one)[record] == UNKNOWN)
        return condition

    def _described(self, term: Term, record: int) -> str:
        """Words the kind of a record's value, and not the value, since rejects are grouped."""
        while isinstance(term.value, Term) and self._values_of(term).objects[record] is None:
            term = term.value
        values = self._values_of(term)
        value = values.objects[record]
        if isinstance(value, Absent):
            return f"the record has no field {term.value!r} ({value.detail})"
        if values.nulls[record]:
            return f"{term.source} is {'empty' if value == '' else 'null'}"
        if is_nested(value):
            return f"{term.source} is a list of objects or lists (to search the words, test text)"
        if not isinstance(value, str):
            return f"{term.source} is {_KINDS[type(value)]}"
        return f"{term.source} is {'text' if is_unicode(value) else 'not valid UTF-8'}"

    def require_some_decided(self, condition: Condition, record: int) -> None:
        """Stops at once if what left this record open leaves all open, and not hours later."""
        outcome = self.outcome(self._undecided_part(condition, record))
        if (outcome == UNKNOWN).all():
            source = self._chunk.places.reject(self._first_rows[record], "").source
            headline = f"For {len(outcome):,} records in a row of {one_line(source)}, the job"
            raise JobError(f"{headline} {self.undecided(condition, record).reason}.\n{_REMEDY}")

    def absences(self, condition: Condition) -> Iterator[str]:
        """Yields a notice for each field that no record has, which `is null` would hide.

        Raises JobError instead if the records have a field of nearly that name.
        """
        for term in (term.innermost for term in condition.variables()):
            if term.kind != "field" or not (values := self._values_of(term)).are(Absent).all():
                continue
            absent = values.objects[0]
            others = [str(other).lower() for other in absent.others]
            meant = difflib.get_close_matches(absent.name.lower(), others, 1, 0.8)
            if meant and not term.is_quoted:
                raise JobError(
                    f"The condition names {term.value!r}, which the records lack. Did you mean "
                    f"{meant[0]!r}?\nIf the name is right, write it as field({term.value!r})."
                )
            yield (
                f"In part of the input or all, no record has the field {term.value!r} that the "
                f"condition names. For one, {absent.detail}."
            )


def _threshold_of(rule: Condition) -> float | None:
    """The number of a rule such as `score >= 3`."""
    constants = (term.value for term in rule.terms if term.kind == "constant")
    numbers = [one for one in constants if type(one) in (int, float) and math.isfinite(one)]
    return numbers[0] if numbers and rule.operator in ("<", "<=", ">", ">=") else None
