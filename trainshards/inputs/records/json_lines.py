"""JSON Lines to records. Lines of which only one text is wanted are read many at a time."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from trainshards.core.arrays import Array
from trainshards.core.errors import BadRecordError
from trainshards.core.field_paths import spelling_of
from trainshards.inputs.records import lines
from trainshards.inputs.records.json_values import parse_json
from trainshards.inputs.records.parser import ID_FIELDS, Found, SoleText
from trainshards.kernels.json_lines import texts_in

_LONGEST_SAMPLE = 2**22
_RETURN_BETWEEN_OBJECTS = re.compile(rb"(?<=\})[ \t]*\r[ \t\r]*(?=\{)")


@dataclass(frozen=True)
class TextRun:
    """Sound records on consecutive lines: each one's text, size in bytes, and id or None."""

    texts: pa.Array
    sizes: Array
    ids: list[Any]

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, records: slice) -> "TextRun":
        return TextRun(self.texts[records], self.sizes[records], self.ids[records])


def json_records(numbered: Iterable[tuple[int, bytes | None]]) -> Iterator[Found]:
    """A lone carriage return is white space to JSON, so it ends a line only between two objects."""

    def parted() -> Iterator[tuple[int, bytes | None]]:
        gained = 0
        for number, line in numbered:
            if line and line.find(b"\r", 0, -1) >= 0:
                *others, line = _RETURN_BETWEEN_OBJECTS.split(line)
                yield from enumerate(others, number + gained)
                gained += len(others)
            yield number + gained, line

    return lines.parsed(parted(), parse_json)


def json_runs(blocks: Iterable[bytes], wanted: SoleText) -> Iterator[Found]:
    """A TextRun has the position of its last line. Lines near an unusual one come singly."""
    before, names = 0, None
    for text in lines.whole_lines(blocks):
        found: Iterable[Found]
        if text is not None and names is None:
            names = _as_spelled(text, wanted)
        if text is None or names is None:
            found = [(1, lines.too_large(), 0)]
        elif plain := texts_in(text, *names):
            run = TextRun(plain.texts, plain.sizes, _ids_at(text, plain.id_bounds))
            found = [(len(run), run, len(text))]
        else:
            found = json_records(lines.numbered_lines([text], at_returns=False))
        number = 0
        for number, record, size in found:
            yield before + number, record, size
        before += number


def _as_spelled(text: bytes, wanted: SoleText) -> tuple[str, list[str], list[str]]:
    """The names of the text, of the ids and of what no line may have, as the first line has them.

    The kernel compares bytes, so it leaves a line that spells them otherwise to the slow reader.
    """
    first: Any = None
    if (end := text.find(b"\n", 0, _LONGEST_SAMPLE)) > 0:
        with suppress(BadRecordError):
            first = parse_json(text[:end])
    present = first if isinstance(first, dict) else {}
    field, *ids = (spelling_of(name, present) or name for name in (wanted.field, *ID_FIELDS))
    unless = [] if field == wanted.field else [wanted.field]
    for name in wanted.unless:
        unless += {name, name.title(), name.upper(), spelling_of(name, present) or name}
    return field, ids, unless


def _ids_at(text: bytes, bounds: Array) -> list[Any]:
    if not bounds.any():
        return [None] * len(bounds)
    values = b",".join([text[start:stop] or b"null" for start, stop in bounds.tolist()])
    return list(parse_json(b"[%s]" % values))
