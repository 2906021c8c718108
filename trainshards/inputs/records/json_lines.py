"""Parses JSON Lines. Where only one text is wanted of each line, a whole block is read at once."""

import io
import operator
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from trainshards.core.arrays import Array, Ragged
from trainshards.core.field_paths import respelled, spelling_of, value_at
from trainshards.inputs.records import lines, whole
from trainshards.inputs.records.json_values import parse_json
from trainshards.inputs.records.parser import ID_FIELDS, Found, SoleText

_RETURN_BETWEEN_OBJECTS = re.compile(rb"(?<=\})[ \t]*\r[ \t\r]*(?=\{)")


@dataclass(frozen=True)
class TextRun:
    """Sound records on consecutive lines: each one's text, size in bytes, and id or None.

    `fields` has their values for each field that is read beside the text. `lines` are the lines
    themselves, each with a newline, if they were asked for.
    """

    texts: pa.Array
    sizes: Array
    ids: list[Any]
    fields: dict[str, list[Any]]
    lines: pa.Array | None = None

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, records: slice) -> "TextRun":
        fields = {name: values[records] for name, values in self.fields.items()}
        own = None if self.lines is None else self.lines[records]
        return TextRun(self.texts[records], self.sizes[records], self.ids[records], fields, own)


def json_records(
    numbered: Iterable[tuple[int, bytes | None]], with_lines: bool = False
) -> Iterator[Found]:
    """Parses numbered lines, one at a time. `with_lines` gives each record as a `Verbatim`.

    A lone carriage return is white space to JSON, so it ends a line only between two objects.
    """

    def parted() -> Iterator[tuple[int, bytes | None]]:
        gained = 0
        for number, line in numbered:
            if line and line.find(b"\r", 0, -1) >= 0:
                *others, line = _RETURN_BETWEEN_OBJECTS.split(line)
                yield from enumerate(others, number + gained)
                gained += len(others)
            yield number + gained, line

    if with_lines:
        return lines.parsed(parted(), lambda line: whole.of_line(parse_json(line), line))
    return lines.parsed(parted(), parse_json)


def json_runs(blocks: Iterable[bytes], wanted: SoleText) -> Iterator[Found]:
    """Gives each block of lines as one TextRun, with the number of its last line.

    A block with any unusual line is given record by record instead, as by `json_records`.
    """
    before = 0
    for block in lines.whole_lines(blocks):
        found: Iterable[Found]
        if block is None:
            found = [(1, lines.too_large(), 0)]
        elif run := _block_as_run(block, wanted):
            found = [(len(run), run, len(block))]
        else:
            found = json_records(lines.numbered_lines([block], at_returns=False), wanted.with_lines)
        number = 0
        for number, record, size in found:
            yield before + number, record, size
        before += number


def _block_as_run(block: bytes, wanted: SoleText) -> TextRun | None:
    """Tries the first line alone, so that a file of another shape is not parsed twice."""
    all_lines = io.BytesIO(block).readlines()  # several times as fast as `split`
    if len(all_lines) > 1 and not _lines_as_run(all_lines[:1], wanted):
        return None
    run = _lines_as_run(all_lines, wanted)
    return replace(run, lines=_as_lines(block, run.sizes)) if run and wanted.with_lines else run


def _as_lines(block: bytes, sizes: Array) -> pa.Array:
    """Cuts a block into lines that end in a bare newline. Usually that takes no copy."""
    data = np.frombuffer(block if block.endswith(b"\n") else block + b"\n", np.uint8)
    found = Ragged.from_lengths(data, sizes + 1)
    array = found.to_binary().view(pa.large_string())
    if (data[found.offsets[1:] - 2] != ord("\r")).all():
        return array
    ends = (pa.scalar(text, array.type) for text in ("\n", ""))
    return pc.binary_join_element_wise(pc.ascii_rtrim(array, "\r\n"), *ends)


def _lines_as_run(all_lines: list[bytes], wanted: SoleText) -> TextRun | None:
    """Gives None if a line is not an object with the text, or has a field of `wanted.unless`."""
    try:
        records = list(map(orjson.loads, all_lines))
    except orjson.JSONDecodeError:
        return None
    if set(map(type, records)) != {dict}:
        return None
    names = set().union(*records)
    if len({name.casefold() for name in names}) < len(names):
        return None  # each record must then decide for itself which spelling counts
    meant = respelled(names, [wanted.field, *wanted.unless, *ID_FIELDS])
    spelled = dict(zip(meant, names, strict=True))
    if wanted.field not in spelled or spelled.keys() & wanted.unless:
        return None
    field = spelled[wanted.field]
    texts = [record.get(field) for record in records]
    if set(map(type, texts)) != {str} or not all(texts):
        return None
    fields = {name: _values_of(records, names, name) for name in wanted.beside}
    if not all(_are_plain(values, name in wanted.kept) for name, values in fields.items()):
        return None
    sizes = np.fromiter(map(len, all_lines), np.int64) - 1  # without the line ends
    sizes[-1] += not all_lines[-1].endswith(b"\n")
    ids = _ids_of(records, all_lines, [spelled[name] for name in ID_FIELDS if name in spelled])
    return TextRun(pa.array(texts, pa.large_string()), sizes, ids, fields)


def _values_of(records: list[dict[str, Any]], names: set[str], name: str) -> list[Any]:
    """What `value_at` gives for each record. `names` has all their fields, each in one spelling."""
    first, *others = [name] if spelling_of(name, names) else name.split(".")
    values: Iterable[Any] = records
    for step in (spelling_of(first, names), *others):
        values = map(operator.itemgetter(step), values)
    try:
        return list(values)
    except (KeyError, TypeError):
        return [value_at(record, name) for record in records]


def _are_plain(values: list[Any], are_kept: bool) -> bool:
    """Whether orjson has rounded none of the values, and `keep` needs to check none."""
    types = set(map(type, values))
    if are_kept and not types <= {str, int, float, bool}:
        return False
    floats = filter(float.__instancecheck__, values) if float in types else ()
    return max(map(abs, floats), default=0) < 2**63


def _ids_of(records: list[dict[str, Any]], all_lines: list[bytes], names: list[str]) -> list[Any]:
    """For each record, the value of the first of these fields that it has, or else None."""
    ids: list[Any] = [None] * len(records)
    for name in reversed(names):
        for index, record in enumerate(records):
            if type(record.get(name)) is float:  # orjson rounds an integer beyond 64 bits
                record = parse_json(all_lines[index])
            ids[index] = record.get(name, ids[index])
    return ids
