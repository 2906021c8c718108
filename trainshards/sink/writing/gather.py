"""Reads a shard's rows from the staged chunks, in their final order."""

import functools
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa

from trainshards import storage
from trainshards.core.arrays import Array, take_rows
from trainshards.core.chunk import TARGET_BYTES
from trainshards.inputs.plan import even_ranges
from trainshards.sink.layout.merge_plan import POSITION_BYTES, MergePlan
from trainshards.sink.layout.pieces import Piece, joined, load_piece, read_chunk_list, with_numbers
from trainshards.sink.layout.plan import ShardTask
from trainshards.sink.staging import shuffle
from trainshards.sink.target import Target
from trainshards.sink.writing.merges import merged_rows

_PIECES_AHEAD = 2

_Windows = Iterator[tuple[pa.Table, Array]]  # rows, and the order in which to take them


def tables_of(target: Target, task: ShardTask) -> Iterator[pa.Table]:
    """Yields a bounded piece at a time, with the numbered columns given their final values."""
    columns = [column.name for column in task.stats.columns]
    load = functools.partial(load_piece, target, columns, task.numbered)
    if isinstance(task.pieces, MergePlan):
        tables = _in_order(task, _merged_windows(target, task, task.pieces), columns)
    elif isinstance(task.pieces, str):
        tables = _in_order(task, _windows(target, task, task.pieces, load), columns)
    else:
        tables = storage.ahead(load, task.pieces, _PIECES_AHEAD)
    row = task.rows.start
    for table in tables:
        for name, counts, first in task.numbered:
            if counts == "row" and name in table.column_names:
                table = with_numbers(table, name, first + row + np.arange(table.num_rows))
        yield table
        row += table.num_rows


def _rows_in(size: int, task: ShardTask, extra_per_row: int = 0) -> int:
    rows = task.stats.rows
    return 1 + size * rows // max(1, task.stats.size + extra_per_row * rows)


def _in_order(task: ShardTask, windows: _Windows, columns: list[str]) -> Iterator[pa.Table]:
    step = _rows_in(TARGET_BYTES, task)
    for table, order in windows:
        for start in range(0, table.num_rows, step):
            yield take_rows(table.select(columns), order[start : start + step])
        del table  # before the next is loaded


def _windows(
    target: Target, task: ShardTask, chunk_list: str, load: Callable[[Piece], pa.Table]
) -> _Windows:
    assert target.shuffle_seed is not None
    chunks = read_chunk_list(target, chunk_list)
    most_rows = _rows_in(shuffle.WINDOW_BYTES, task)
    for window in shuffle.windows(target.shuffle_seed, chunks.rows, task.rows, most_rows):
        ranges = zip(
            window.chunks.tolist(), window.starts.tolist(), window.stops.tolist(), strict=True
        )
        pieces = [chunks[i]._replace(start=start, stop=stop) for i, start, stop in ranges]
        yield joined(target, load, pieces), window.order


def _merged_windows(target: Target, task: ShardTask, plan: MergePlan) -> _Windows:
    most_rows = _rows_in(shuffle.WINDOW_BYTES, task, POSITION_BYTES)
    for window in even_ranges(len(task.rows), most_rows):
        yield merged_rows(target, plan, task.rows[window.start : window.stop])
