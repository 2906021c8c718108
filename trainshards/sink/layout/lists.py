"""Joins what the chunks have staged of dropped.jsonl, flagged.jsonl and borderline.jsonl."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from trainshards import storage
from trainshards.catalog.manifest import BORDERLINE, DROPPED, FLAGGED, Entry
from trainshards.sink.cases import Case, nearest_lines
from trainshards.sink.drops import fields_after_place, line_of, lines_in
from trainshards.sink.lines import LinesBefore
from trainshards.sink.staging.chunks import Receipt, load_drops
from trainshards.sink.target import Target
from trainshards.storage.locations import Location

_COUNTS = {DROPPED: "records_filtered", FLAGGED: "records_flagged"}
_AHEAD = 4


class Gathered(NamedTuple):
    """A staged file with the shares that so many chunks have in the list `stem`."""

    stem: str
    path: Location
    chunks: int


def gather_drops(target: Target, group: int, receipts: Sequence[Receipt]) -> Iterator[Gathered]:
    """Copies a group's share of each list into one file, so that the layout opens few."""
    for stem, count in _COUNTS.items():
        if names := [receipt.name for receipt in receipts if receipt.counts.get(count)]:
            path = target.staging / f"{stem}/{group}.arrows"
            load = functools.partial(load_drops, target, stem=stem)
            target.save(path, storage.ahead(load, names, _AHEAD), durable=False)
            yield Gathered(stem, path, len(names))


def write_drops(target: Target, gathered: Sequence[Gathered], lines: LinesBefore) -> list[str]:
    """Writes each list that has a line, and gives their names."""

    def content(groups: list[Gathered]) -> Iterator[Any]:
        for group in groups:
            with storage.open_binary(group.path) as file:
                for _ in range(group.chunks):
                    yield from lines_in(file, lines.of)

    names = []
    for stem in _COUNTS:
        if groups := [group for group in gathered if group.stem == stem]:
            names.append(f"{target.in_part(stem)}.jsonl")
            target.save(target.waiting / names[-1], content(groups))
    return names


def line_for(target: Target, case: Case, lines: LinesBefore) -> Entry:
    """Gives a case's line of borderline.jsonl."""
    entry = case.entry
    position = int(entry.position) + lines.of(entry.source, case.start)
    place = {"source": entry.source, "unit": entry.unit, "position": position}
    fields = fields_after_place(entry, target.with_flags(entry.reason))
    return place | fields | {"verdict": case.verdict}


def write_borderline(target: Target, cases: Iterable[Entry]) -> list[str]:
    """Writes the nearest of these lines, and gives the file's name if there is any."""
    if not (nearest := nearest_lines(cases)):
        return []
    name = f"{target.in_part(BORDERLINE)}.jsonl"
    target.save(target.waiting / name, map(line_of, nearest))
    return [name]
