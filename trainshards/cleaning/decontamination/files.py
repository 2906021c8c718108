"""Reads the records of benchmarks, from the files in which they are published."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pyarrow as pa

from trainshards.catalog.search import find_input
from trainshards.cleaning.decontamination.fields import PASSAGES, QUESTIONS
from trainshards.core.display import one_line
from trainshards.core.errors import BadRecordError, JobError
from trainshards.inputs.records.kinds import Kind, RecordFile, Rules, guess_kind
from trainshards.inputs.records.lines import BLANK
from trainshards.inputs.records.parser import Fields, Parser, PlainText
from trainshards.inputs.records.ranges import FileRange
from trainshards.storage.files import for_each_file
from trainshards.storage.listing import Listing, would_match
from trainshards.storage.signatures import suffix_of

_RULES = Rules(documents="lines")
_CONTAINERS = ("data", "paragraphs", "qas", "qa_pairs", "questions", "examples", "instances")
_COLUMN_NAME = re.compile(r"[^\W\d][\w .:-]{0,23}")


class Record(NamedTuple):
    """One item of a benchmark, as it was read."""

    source: str
    unit: str
    position: int
    fields: Fields


@dataclass(frozen=True)
class _AllFields(Parser):
    """Has the readers give each record whole. `named` are the fields that the user names."""

    named: tuple[str, ...]

    @property
    def fields(self) -> Sequence[str]:
        return [*self.named, *QUESTIONS, *PASSAGES, *_CONTAINERS]

    @property
    def schema(self) -> pa.Schema:
        return pa.schema({})

    def rows(self, record: Fields, path: str) -> Sequence[tuple[Any, ...]]:
        return ()

    def columns_among(self, names: Sequence[str]) -> Sequence[str]:
        return names

    def names_without_header(self, cells: Sequence[str]) -> list[str] | None:
        is_known = not {cell.casefold() for cell in cells}.isdisjoint(
            map(str.casefold, self.fields)
        )
        # In MMLU's layout, the last cell is the letter of a choice, and a choice may be any word.
        letters = list("ABCDEFGHIJ"[: len(cells) - 2])
        if 3 < len(cells) <= 12 and cells[-1] in letters and cells[-len(letters) :] != letters:
            return ["question", *letters, "answer"]
        if is_known or all(map(_COLUMN_NAME.fullmatch, cells)):
            return None
        return [f"column_{number}" for number in range(1, len(cells) + 1)]


def list_benchmarks(patterns: list[str], named: Sequence[str]) -> tuple[Listing, list[RecordFile]]:
    """Finds the files to read, which unlike a job's input may be of several kinds.

    In a folder it skips what holds no items, such as scripts. Raises JobError if a path gives none.
    """
    listing, parser = find_input(patterns, (), lambda _: True), _AllFields(tuple(named))
    sources = []
    for guess in for_each_file(lambda file: guess_kind(file, parser, _RULES), listing.files):
        file, source = guess.file, guess.source
        if guess.error or (file.named and not source):
            raise JobError(f"The benchmark {one_line(file.path)} {guess.error or 'has no text.'}")
        if guess.is_misencoded:
            raise JobError(
                f"The benchmark {one_line(file.path)} is not UTF-8. Convert it with iconv."
            )
        is_other_text = source and source.kind is Kind.LINES and suffix_of(file.path) != ".txt"
        if source and (file.named or not (is_other_text or guess.is_metadata)):
            sources.append(source)
        else:
            listing.skipped["no benchmark"].append(file.path)
    for pattern in patterns:
        if not any(would_match(pattern, source.file.path) for source in sources):
            raise replace(listing, patterns=[pattern]).nothing_found("benchmark")
    return listing, sources


def read_records(source: RecordFile, named: Sequence[str]) -> Iterator[list[Record]]:
    """Yields the records of a file, or of each member of an archive.

    Raises JobError at one that cannot be read, since its item could not be kept out.
    """
    whole = FileRange(source, source.file.size)
    with source.file.open() as file:
        for section, found in whole.sections(file, _AllFields(tuple(named)), _RULES, []):
            path, unit = section.path, section.unit
            values = [(position, value) for position, value, _ in found if value is not BLANK]
            for position, value in values:
                if isinstance(value, BadRecordError):
                    place = f"{one_line(path)}, {unit} {position}"
                    raise JobError(f"Cannot read the benchmark {place}: {value}.")
            if len(values) == 1 and len(inner := list(_unnested(values[0][1], is_file=True))) > 1:
                yield [Record(path, "record", *numbered) for numbered in enumerate(inner, 1)]
            else:
                yield [Record(path, unit, at, one) for at, all in values for one in _unnested(all)]


def _unnested(value: Any, *, is_file: bool = False) -> Iterator[Fields]:
    """Yields the items in a value, such as SQuAD's questions, each with the passage above it."""
    if isinstance(value, list) and is_file:
        value = {"data": [one if isinstance(one, dict) else {"text": one} for one in value]}
    if not isinstance(value, dict):
        yield {"text": value.text if isinstance(value, PlainText) else value}
        return
    lists = [value[name] for name in _CONTAINERS if name in value]
    if is_file and set(map(str.casefold, value)).isdisjoint((*QUESTIONS, *PASSAGES, "messages")):
        # The file's only object holds the items under any name, or each under its id.
        lists = [list(value.values()), *value.values()]
    inner = [one for own in lists if _are_objects(own) for one in own]
    if not inner:
        yield value
    for one in inner:
        yield from _unnested({name: value[name] for name in PASSAGES if name in value} | one)


def _are_objects(values: Any) -> bool:
    return isinstance(values, list) and all(isinstance(one, dict) for one in values)
