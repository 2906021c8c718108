"""Notices inputs that each have rows of one width, but not the same. No trainer batches them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from trainshards.catalog.records import RECORD
from trainshards.core.arrays import contiguous, numbers_in
from trainshards.core.chunk import Chunk
from trainshards.core.columns import METADATA, TOKENS
from trainshards.core.stats import TableStats

_MOST_WIDTHS = 8
_VARIES = -1


class Width(NamedTuple):
    """`rows` rows from the file `path` have `elements` each in `column`."""

    column: str
    elements: int
    path: str = ""
    rows: int = 0


def widths_in(chunk: Chunk, stats: TableStats) -> tuple[Width, ...]:
    """For each column of lists and each width, the file that has most rows of it."""
    entries = [one for one in stats.by_column if one.column.shape and one.column.is_number]
    entries = [one for one in entries if one.column.role != METADATA]
    if RECORD.name in chunk.table.column_names:  # conversations are equally long only by chance
        entries = [
            one for one in entries if one.column.role == TOKENS and one.column.pad is not None
        ]
    if not entries:
        return ()
    if len(chunk.places.origins) == 1:  # as is usual, and then the stats say it all
        path = chunk.places.origins[0].path
        return tuple(
            Width(one.column.name, one.longest, path, stats.rows)
            if one.shortest == one.longest
            else Width(one.column.name, _VARIES)
            for one in entries
        )
    origins, first_rows, places, rows = np.unique(
        chunk.places.origin_ids, return_index=True, return_inverse=True, return_counts=True
    )
    found = []
    for name in (entry.column.name for entry in entries):
        lengths = numbers_in(contiguous(chunk.table[name])).lengths
        widths = lengths[first_rows]
        if (lengths != widths[places]).any() or len(np.unique(widths)) > _MOST_WIDTHS:
            found.append(Width(name, _VARIES))
            continue
        for width in np.unique(widths).tolist():
            most = np.argmax(rows * (widths == width))
            path = chunk.places.origins[origins[most]].path
            found.append(Width(name, width, path, int(rows[most])))
    return tuple(found)


def fullest(widths: Iterable[Width]) -> tuple[Width, ...]:
    """For each column and width, the first entry with the most rows. No warning needs another."""
    known: dict[tuple[str, int], Width] = {}
    for width in widths:
        kind = width.column, width.elements
        if kind not in known or width.rows > known[kind].rows:
            known[kind] = width
    return tuple(known.values())


def width_warnings(widths: Iterable[Width]) -> Iterator[str]:
    """Gives at most one, since the other columns most likely differ in the same way."""
    columns: dict[str, dict[int, Width]] = defaultdict(dict)
    for width in fullest(widths):
        columns[width.column][width.elements] = width
    for name, known in columns.items():
        paths = {width.path for width in known.values() if width.rows > 1}
        if 1 < len(known) == len(paths):  # or else the rows are ragged on purpose
            listed = list(known.values())[:_MOST_WIDTHS]
            phrases = "; ".join(f"{width.elements} in {width.path}" for width in listed)
            yield (
                f"Warning: the width of {name!r} is {phrases}. A trainer that expects one width "
                "cannot batch these rows together."
            )
            return
