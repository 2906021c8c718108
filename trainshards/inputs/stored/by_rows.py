"""Cuts shards that have an index into ranges of rows."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trainshards.core.arrays import offsets_of
from trainshards.core.display import one_line
from trainshards.core.errors import JobError
from trainshards.formats.base import Reader
from trainshards.formats.megatron import MegatronReader
from trainshards.inputs.plan import Plan, even_ranges
from trainshards.inputs.stored.portion import ShardPortion, opened
from trainshards.inputs.surveys import Finding, Findings, Survey


class _Contents(NamedTuple):
    """A shard without rows has no `columns`. Each range comes with its size in bytes."""

    columns: list[str] | None
    ranges: list[tuple[range, int]]


def plan_by_rows(wholes: list[ShardPortion], size: int) -> Plan:
    """Cuts each shard into portions of about `size`. An object stays whole, to be copied once."""
    return Plan(
        functools.partial(_cut, wholes, size),
        [file for whole in wholes for file in whole.shard.files],
        surveys=[_survey(whole, size) for whole in wholes if _is_local(whole)],
    )


def _is_local(whole: ShardPortion) -> bool:
    return isinstance(whole.shard.files[0].location, Path)


def _cut(wholes: list[ShardPortion], size: int, findings: Findings) -> Iterator[ShardPortion]:
    first = None
    for whole in wholes:
        columns, ranges = findings.of(_survey(whole, size)) if _is_local(whole) else (None, [])
        if columns is not None:
            first = first or (whole.shard.path, columns)
            if columns != first[1]:
                raise JobError(
                    f"{one_line(first[0])} has the columns {first[1]}, and "
                    f"{one_line(whole.shard.path)} has {columns}.\n"
                    "`columns` selects those that they share."
                )
        yield from [replace(whole, size=own, rows=rows) for rows, own in ranges] or [whole]


def _survey(whole: ShardPortion, size: int) -> Survey:
    largest = max(whole.shard.files, key=lambda file: file.size)
    return Survey(largest, functools.partial(_look_into, whole, size))


def _look_into(whole: ShardPortion, size: int) -> Finding:
    whole.shard.check_contents()  # before any portion stages rows that a later run would keep
    reader = opened(whole.shard)
    table = next(reader.tables(range(min(1, reader.rows))), None)
    columns = sorted(whole.selected(table).column_names) if table else None
    notices = []
    if isinstance(reader, MegatronReader) and reader.has_long_documents:
        notices.append(
            f"Documents of {one_line(whole.shard.path)} have several sequences. Each is a row."
        )
    return Finding(_Contents(columns, _ranges(reader, size)), tuple(notices))


def _ranges(reader: Reader, size: int) -> list[tuple[range, int]]:
    before = offsets_of(reader.sizes())
    allowed = reader.cuts()
    marks = [span.start for span in even_ranges(int(before[-1]), size)]
    cuts = np.searchsorted(before, marks)
    cuts = cuts if allowed is None else allowed[np.searchsorted(allowed, cuts)]
    bounds = np.unique([0, *cuts, reader.rows]).tolist()
    return [
        (range(start, stop), int(before[stop] - before[start]))
        for start, stop in itertools.pairwise(bounds)
    ]
