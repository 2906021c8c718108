"""The merges that keep a large shuffle's cost linear. They do not change its order.

A window of the shuffled rows needs a range of every chunk. With many chunks those ranges become
tiny, and each still costs a read. So, as in an external merge sort, the chunks are first merged in
groups, and if need be those groups are merged again. The key of the sort is a row's final position.

    level 0   maps: for a span of positions, which row of which chunk goes to each
    level 1   runs: a group of chunks' rows in a span, with their positions, sorted by those
    level 2   the same for a group of groups, in a shorter span

Each task writes one file of about a window's size. A level's spans divide those of the one before,
except that the maps' spans divide those of level 1.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from trainshards import storage
from trainshards.core.arrays import Array, narrowed, ranks_within, take_rows
from trainshards.core.chunk import Numbering
from trainshards.core.columns import auxiliary, with_columns
from trainshards.core.stats import TableStats
from trainshards.formats.base import slices
from trainshards.sink import shuffle
from trainshards.sink.layout.pieces import joined, load_piece, read_chunk_list
from trainshards.sink.origins import STAGED_NAMES
from trainshards.sink.staging.chunk_file import (
    ChunkFile,
    ChunkFileBuilder,
    DamagedChunkError,
    open_cached,
)
from trainshards.sink.target import MERGES, Target
from trainshards.storage.locations import Location

LEVELS = 3  # a pipeline's stages are fixed before the number of chunks is known
POSITION_BYTES = 8

_SECTIONS_PER_READ = 4  # so that the cut ones at its ends add a quarter
_ROWS_PER_MAP = 2**22

_POSITION = auxiliary("shuffled_position", "int64")


@dataclass(frozen=True)
class MergePlan:
    """The merges for one split.

    Attributes:
        chunk_list: The name of the file that lists its chunks.
        group_sizes: For each level, how many chunks make a group. A map covers them all.
        spans: For each level, into how many even spans the positions are cut.
    """

    chunk_list: str
    rows: int
    columns: tuple[str, ...]
    numbered: tuple[Numbering, ...]
    group_sizes: tuple[int, ...]
    spans: tuple[int, ...]

    @property
    def last_level(self) -> int:
        """The level whose runs the shards are written from."""
        return len(self.spans) - 1

    def groups(self, level: int) -> int:
        """Gives the number of groups at a level."""
        return -(-self.group_sizes[0] // self.group_sizes[level])

    def positions(self, level: int, span: int) -> range:
        """Gives the positions in the shuffled split that one span of a level covers."""
        count = self.spans[level]
        return range(self.rows * span // count, self.rows * (span + 1) // count)

    def span_of(self, level: int, position: int) -> int:
        """Gives the number of the span, at a level, that holds a position."""
        return ((position + 1) * self.spans[level] - 1) // self.rows

    def tasks(self) -> Iterator["MergeTask"]:
        """Yields all of its tasks, level by level."""
        for level, spans in enumerate(self.spans):
            for span in range(spans):
                yield from (MergeTask(self, level, span, n) for n in range(self.groups(level)))


@dataclass(frozen=True)
class MergeTask:
    """The work of writing one map or run. All tasks of the earlier levels must be done first."""

    plan: MergePlan
    level: int
    span: int
    group: int


def plan_merges(
    chunk_list: str,
    sizes: Sequence[int],
    stats: TableStats,
    numbered: tuple[Numbering, ...],
    shards: int,
) -> MergePlan | None:
    """Plans the merges of a split, given the bytes of each of its chunks.

    Returns None if there are so few chunks, or so few bytes, that the shards can be written
    straight from the chunks.
    """
    smallest_read = _SECTIONS_PER_READ * shuffle.SECTION_BYTES
    window = min(shuffle.usual_window(stats.rows, stats.size), stats.size // shards)
    # A fan-in is the number of files that fill a window, with no read below the smallest.
    widest, last_fan_in = shuffle.WINDOW_BYTES // smallest_read, max(1, window // smallest_read)
    if len(sizes) <= last_fan_in or stats.size <= shuffle.WINDOW_BYTES:
        return None
    merges = 1 if len(sizes) <= widest * last_fan_in else LEVELS - 1
    # Every pass gets about the same fan-in, which makes the fewest requests.
    last_fan_in = min(last_fan_in, math.ceil(len(sizes) ** (1 / (merges + 1))))
    fan_in = math.ceil((len(sizes) / last_fan_in) ** (1 / merges))
    group_sizes = [fan_in ** (1 + merge) for merge in range(merges)]
    # A level gets so many spans that its largest group's rows in one span fill about a window.
    spans, growth = [1], 1 + POSITION_BYTES * stats.rows / stats.size
    for count in group_sizes:
        largest = max(sum(sizes[first : first + count]) for first in range(0, len(sizes), count))
        spans.append(spans[-1] * math.ceil(growth * largest / shuffle.WINDOW_BYTES / spans[-1]))
    spans[0] = spans[1] * math.ceil(stats.rows / spans[1] / _ROWS_PER_MAP)
    columns = (*(column.name for column in stats.columns), *STAGED_NAMES)
    group_sizes.insert(0, len(sizes))
    return MergePlan(chunk_list, stats.rows, columns, numbered, tuple(group_sizes), tuple(spans))


def merge(target: Target, task: MergeTask) -> None:
    """Writes the file of one task, unless an earlier attempt has left it intact."""
    plan, level, span = task.plan, task.level, task.span
    positions = plan.positions(level, span)
    if level == 0:
        run_span = span * plan.spans[1] // plan.spans[0]
        folder, number = _folder(target, plan, 0, run_span, 0), span
    else:
        is_last = level == plan.last_level
        reader = 0 if is_last else task.group * plan.group_sizes[level] // plan.group_sizes[-1]
        folder, number = _folder(target, plan, level, span, reader), task.group
    if not _is_written(folder, number):
        if level == 0:
            file = _map_of(target, plan, positions)
        elif level == 1:
            file = _run_of(_from_chunks(target, task), positions)
        else:
            file = _run_of(_from_runs(target, plan, level - 1, task.group, positions), positions)
        path = folder / f"{number}-{file.name_ending}"
        target.save(path, file.buffers, durable=False)
    if level:
        target.progress.report("merged")


def merged_rows(target: Target, plan: MergePlan, positions: range) -> tuple[pa.Table, Array]:
    """Reads the rows at these positions of the split. Also gives the order to take them in."""
    table = _from_runs(target, plan, plan.last_level, 0, positions)
    return table, np.argsort(_positions_in(table))


def _folder(target: Target, plan: MergePlan, level: int, span: int, reader: int) -> Location:
    """Names the folder of the files that are read together, so that one listing finds them.

    `reader` is the group of the next level that merges them. The name holds the plan's shape, so
    files of another plan are never mixed in.
    """
    shape = "-".join(map(str, (*plan.group_sizes, *plan.spans)))
    name = f"{plan.chunk_list.removesuffix('.npy')}-{shape}"
    return target.staging / f"{MERGES}/{name}/{level}-{span}-{reader}"


def _is_written(folder: Location, number: int) -> bool:
    """Whether the folder has an intact file with this number. A damaged one is removed."""
    for name in storage.files_under(folder):
        if name.startswith(f"{number}-"):
            with suppress(DamagedChunkError):
                if isinstance(folder, Path):  # an object is stored whole or not at all
                    ChunkFile(folder / name).check()
                return True
    return False


def _files_in(folder: Location, count: int) -> list[Location]:
    """Lists a folder's files in order. Raises DamagedChunkError unless there are `count`."""
    names = {int(name.partition("-")[0]): name for name in storage.files_under(folder)}
    if len(names) != count:
        raise DamagedChunkError(
            f"Staged files in {folder} are missing.\nRun the command again to make them anew."
        )
    return [folder / names[number] for number in sorted(names)]


def _map_of(target: Target, plan: MergePlan, positions: range) -> ChunkFileBuilder:
    """Builds the map of these positions, with a section for each group of chunks.

    The shuffle is drawn here once for all groups, and each group then reads only its own section.
    """
    assert target.shuffle_seed is not None
    sizes, first = read_chunk_list(target.staging / plan.chunk_list).rows, positions.start
    parts = [np.empty((3, 0), np.int64)]
    for window in shuffle.windows(target.shuffle_seed, sizes, positions, plan.rows):
        owners, ranks = ranks_within(window.stops - window.starts)
        places = first + np.argsort(window.order)
        parts.append(np.array([window.chunks[owners], window.starts[owners] + ranks, places]))
        first += len(places)
    entries = np.concatenate(parts, axis=1)
    entries = entries[:, np.argsort(entries[0], kind="stable")]
    table = pa.table([narrowed(numbers) for numbers in entries], ["chunk", "row", "position"])
    groups = plan.groups(1)
    bounds = np.searchsorted(entries[0], plan.group_sizes[1] * np.arange(groups + 1)).tolist()
    sections = (table[bounds[group] : bounds[group + 1]] for group in range(groups))
    return ChunkFileBuilder(sections, ends=range(1, groups + 1))


def _from_chunks(target: Target, task: MergeTask) -> pa.Table:
    """Reads a group's rows in the task's span, and adds a column with their positions."""
    plan = task.plan
    paths = _files_in(_folder(target, plan, 0, task.span, 0), plan.spans[0] // plan.spans[1])
    maps = storage.for_each(
        target.output,
        lambda path: open_cached(path).sections_over(task.group, task.group + 1),
        paths,
    )
    owners, rows, positions = (
        np.concatenate([one[name].to_numpy() for one in maps], dtype=np.int64)
        for name in ("chunk", "row", "position")
    )
    order = np.argsort(owners, kind="stable")
    numbers, firsts, counts = np.unique(owners[order], return_index=True, return_counts=True)
    # The rows that a span takes from one chunk are neighbours, so each chunk is read once.
    starts = rows[order[firsts]]
    chunks = read_chunk_list(target.staging / plan.chunk_list)
    pieces = chunks.ranges(numbers, starts, starts + counts)
    load = functools.partial(load_piece, target, plan.columns, plan.numbered)
    table = joined(target, load, pieces)
    if not pieces:
        return table
    return with_columns(table, {_POSITION: pa.array(narrowed(positions[order]))})


def _from_runs(
    target: Target, plan: MergePlan, level: int, reader: int, positions: range
) -> pa.Table:
    """Reads the rows at these positions from those runs of a level that one `reader` merges."""
    count = plan.groups(level)
    if level < plan.last_level:
        fan_in = plan.group_sizes[-1] // plan.group_sizes[level]
        count = min(fan_in, count - reader * fan_in)
    reads: list[tuple[Location, int, int]] = []
    start = positions.start
    while start < positions.stop:
        span = plan.span_of(level, start)
        stop = min(positions.stop, plan.positions(level, span).stop)
        paths = _files_in(_folder(target, plan, level, span, reader), count)
        reads += [(path, start, stop) for path in paths]
        start = stop

    def load(read: tuple[Location, int, int]) -> pa.Table:
        path, *ends = read
        table = open_cached(path).sections_over(*ends)
        first, last = np.searchsorted(_positions_in(table), ends).tolist()
        return table[first:last]

    return joined(target, load, reads)


def _run_of(table: pa.Table, positions: range) -> ChunkFileBuilder:
    """Builds a run: the rows sorted by position, in sections that are found by position."""
    ordered = take_rows(table, np.argsort(_positions_in(table)))
    sections = list(slices(ordered, shuffle.SECTION_BYTES)) or [ordered]
    ends = [int(_positions_in(section)[0]) for section in sections[1:]]
    return ChunkFileBuilder(sections, ends=[*ends, positions.stop])


def _positions_in(table: pa.Table) -> Array:
    """Gives the rows' positions. A table without rows may lack that column."""
    return table[_POSITION.name].to_numpy() if table.num_rows else np.empty(0, np.int64)
