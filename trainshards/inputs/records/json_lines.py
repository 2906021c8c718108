"""Parses JSON Lines. Where only one text is wanted of each line, a whole block is read at once."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from trainshards.core.arrays import Ragged
from trainshards.core.field_paths import holder_of
from trainshards.inputs.records import lines, whole
from trainshards.inputs.records.json_values import may_be_rounded, parse_json
from trainshards.inputs.records.parser import ID_FIELDS, Found, SoleText
from trainshards.inputs.records.runs import TextRun, ids_and_fields, spellings
from trainshards.kernels import library
from trainshards.kernels.json_texts import cut_texts

_RETURN_BETWEEN_OBJECTS = re.compile(rb"(?<=\})[ \t]*\r[ \t\r]*(?=\{)")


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

    def read(block: bytes) -> Iterable[Found]:
        if library.compiled and (run := _block_as_run(block, wanted)):  # or else orjson is faster
            return [(len(run), run, len(block))]
        return json_records(lines.numbered_lines([block], at_returns=False), wanted.with_lines)

    return lines.by_blocks(blocks, read)


def _block_as_run(block: bytes, wanted: SoleText) -> TextRun | None:
    """Gives None if a line is not an object with the text, or has a field of `wanted.unless`."""
    ended = block if block.endswith(b"\n") else block + b"\n"
    # The first line tells how the field is spelled, and spares a file of another shape the rest.
    first = _objects_in(b"[%s]" % ended[: ended.index(b"\n")], 1)
    field = first and spellings(set(first[0]), wanted).get(wanted.field)
    cut = cut_texts(ended, field) if field else None
    if not (field and cut):
        return None
    # Where the lines differ only in their texts, one record stands for them all.
    count = len(cut.texts)
    one = cut.rest[1 : (len(cut.rest) - 1) // count]
    needs_text = wanted.beside or field.casefold() in ID_FIELDS
    are_alike = not needs_text and cut.rest == b"[%s%s]" % ((one + b",") * (count - 1), one)
    records = _objects_in(b"[%s]" % one, 1) if are_alike else _objects_in(cut.rest, count)
    if not records:
        return None
    names = set().union(*records)
    if not (spelled := spellings(names, wanted)):
        return None
    if field in map(spelled.get, ID_FIELDS) or field in (
        holder_of(n, names) for n in wanted.beside
    ):
        for record, text in zip(records, cut.texts.to_pylist(), strict=True):
            record[field] = text
    if not (beside := ids_and_fields(records, spelled, wanted)):
        return None
    ids, fields = beside
    if may_be_rounded(itertools.chain(filter(None, ids), *fields.values()), cut.rest):
        return None
    ids *= count // len(records)
    own = (
        _as_lines(Ragged(np.frombuffer(ended, np.uint8), cut.offsets))
        if wanted.with_lines
        else None
    )
    return TextRun(cut.texts, np.diff(cut.offsets) - 1, ids, fields, own)


def _objects_in(array: bytes, count: int) -> list[dict[str, Any]] | None:
    """Parses a JSON array, or gives None unless it holds just so many objects."""
    try:
        values = orjson.loads(array)
    except orjson.JSONDecodeError:
        return None
    return values if len(values) == count and set(map(type, values)) == {dict} else None


def _as_lines(found: Ragged) -> pa.Array:
    """Makes strings of lines, with a bare newline at each end. Usually that takes no copy."""
    array = found.to_binary().view(pa.large_string())
    if (found.values[found.offsets[1:] - 2] != ord("\r")).all():
        return array
    ends = (pa.scalar(text, array.type) for text in ("\n", ""))
    return pc.binary_join_element_wise(pc.ascii_rtrim(array, "\r\n"), *ends)
