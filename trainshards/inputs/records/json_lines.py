"""Parses JSON Lines. Where only one text is wanted of each line, a whole block is read at once."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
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
from trainshards.inputs.records.runs import (
    SHORTEST_RUN,
    TextRun,
    around_odd,
    ids_and_fields,
    spellings,
)
from trainshards.kernels import library
from trainshards.kernels.json_texts import cut_texts, lines_without_text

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
    """Gives many lines at a time as one TextRun, with the number of the last.

    Unusual lines are given record by record instead, as by `json_records`.
    """

    def read(block: bytes) -> Iterator[Iterable[Found]]:
        # Where the loops are not compiled, orjson is faster than they are.
        for piece in _pieces(block, wanted) if library.compiled else [block]:
            if isinstance(piece, TextRun):
                yield [(len(piece), piece, int(piece.sizes.sum()))]
            else:
                numbered = lines.numbered_lines([piece], at_returns=False)
                yield json_records(numbered, wanted.with_lines)

    return lines.by_blocks(blocks, lambda block: lines.numbered_through(read(block)))


def _pieces(block: bytes, wanted: SoleText) -> Sequence[TextRun | bytes]:
    """Cuts a block into runs, and the lines between them."""
    ended = block if block.endswith(b"\n") else block + b"\n"
    # The first line tells how the field is spelled, and spares a file of another shape the rest.
    first = _objects_in(b"[%s]" % ended[: ended.index(b"\n")], 1)
    if not (field := first and spellings(set(first[0]), wanted).get(wanted.field)):
        return [block]
    if run := _as_run(ended, field, wanted):
        return [run]
    data = np.frombuffer(ended, np.uint8)
    each = Ragged(data, np.append(0, np.flatnonzero(data == ord("\n")) + 1))
    count = len(each.lengths)
    most = count // SHORTEST_RUN
    odd = list(itertools.islice(lines_without_text(each, field), most + 1))
    if not 0 < len(odd) <= most:
        return [block]
    run = _as_run(each.take(np.delete(np.arange(count), odd)).values.tobytes(), field, wanted)
    pieces = around_odd(odd, count, run)
    return [own or block[each.offsets[start] : each.offsets[stop]] for start, stop, own in pieces]


def _as_run(ended: bytes, field: str, wanted: SoleText) -> TextRun | None:
    """Gives None if a line is not an object with the text, or has a field of `wanted.unless`."""
    if not (cut := cut_texts(ended, field)):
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
