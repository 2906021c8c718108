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
from trainshards.kernels.json_texts import CutLines, cut_texts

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

    field = None  # as the block before spelled it, if that gave a run

    def read(block: bytes) -> Iterator[Iterable[Found]]:
        nonlocal field
        # Where the loops are not compiled, orjson is faster than they are.
        if library.compiled:
            field = field or _field_in_first_line(block, wanted)
        pieces = _pieces(block, field, wanted) if field else [block]
        if not any(isinstance(piece, TextRun) for piece in pieces):
            field = None
        for piece in pieces:
            if isinstance(piece, TextRun):
                yield [(len(piece), piece, int(piece.sizes.sum()))]
            else:
                numbered = lines.numbered_lines([piece], at_returns=False)
                yield json_records(numbered, wanted.with_lines)

    return lines.by_blocks(blocks, lambda block: lines.numbered_through(read(block)))


def _field_in_first_line(block: bytes, wanted: SoleText) -> str | None:
    """Tells how the field is spelled. None spares a file of another shape any further look."""
    first = _objects_in(b"[%s]" % block.partition(b"\n")[0], 1)
    return spellings(set(first[0]), wanted).get(wanted.field) if first else None


def _pieces(block: bytes, field: str, wanted: SoleText) -> Sequence[TextRun | bytes]:
    """Cuts a block into runs of the lines with text in `field`, and the lines between them."""
    ended = block if block.endswith(b"\n") else block + b"\n"
    cut = cut_texts(ended, field)
    if not cut or len(odd := np.flatnonzero(cut.is_odd)) > len(cut.is_odd) // SHORTEST_RUN:
        return [block]
    pieces = around_odd(odd.tolist(), len(cut.is_odd), _as_run(ended, cut, field, wanted))
    return [own or block[cut.offsets[start] : cut.offsets[stop]] for start, stop, own in pieces]


def _as_run(ended: bytes, cut: CutLines, field: str, wanted: SoleText) -> TextRun | None:
    """Makes a run of the lines with a text. None if one is no object, or has `wanted.unless`."""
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
    each, own = Ragged(np.frombuffer(ended, np.uint8), cut.offsets), None
    if wanted.with_lines:
        own = _as_lines(each.take(np.flatnonzero(~cut.is_odd)) if cut.is_odd.any() else each)
    return TextRun(cut.texts, each.lengths[~cut.is_odd] - 1, ids, fields, own)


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
