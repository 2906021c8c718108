"""Writes and reads the files of a large shuffle's merges, which merge_plan.py describes."""

import functools
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa

from trainshards import storage
from trainshards.core.arrays import Array, narrowed, ranks_within, take_rows
from trainshards.core.columns import auxiliary, with_columns
from trainshards.formats.base import slices
from trainshards.sink.layout.merge_plan import MergePlan, MergeTask
from trainshards.sink.layout.pieces import joined, load_piece, read_chunk_list
from trainshards.sink.staging import shuffle
from trainshards.sink.staging.chunk_file import (
    ChunkFile,
    ChunkFileBuilder,
    DamagedChunkError,
    open_cached,
)
from trainshards.sink.target import MERGES, Target
from trainshards.storage.locations import Location

_POSITION = auxiliary("shuffled_position", "int64")


def merge(target: Target, task: MergeTask) -> None:
    """Keeps the file of an earlier attempt if it is intact."""
    plan, level, span = task.plan, task.level, task.span
    positions = plan.positions(level, span)
    if level == 0:
        folder, number = _folder(target, plan, 0, span * plan.spans[1] // plan.spans[0], 0), span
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
    """The rows at these positions of the result, and the order in which to take them."""
    table = _from_runs(target, plan, plan.last_level, 0, positions)
    return table, np.argsort(_positions_in(table))


def _folder(target: Target, plan: MergePlan, level: int, span: int, reader: int) -> Location:
    """A folder holds just the files that are read together, so one listing finds their names."""
    shape = "-".join(map(str, (*plan.group_sizes, *plan.spans)))
    name = f"{plan.chunk_list.removesuffix('.npy')}-{shape}"
    return target.staging / f"{MERGES}/{name}/{level}-{span}-{reader}"


def _is_written(folder: Location, number: int) -> bool:
    for name in storage.files_under(folder):
        if name.startswith(f"{number}-"):
            with suppress(DamagedChunkError):
                if isinstance(folder, Path):  # an object is stored whole or not at all
                    ChunkFile(folder / name).check()
                return True
    return False


def _files_in(folder: Location, count: int) -> list[Location]:
    """In the order of their numbers."""
    names = {int(name.partition("-")[0]): name for name in storage.files_under(folder)}
    if len(names) != count:
        raise DamagedChunkError(
            f"Staged files in {folder} are missing.\nRun the command again to make them anew."
        )
    return [folder / names[number] for number in sorted(names)]


def _map_of(target: Target, plan: MergePlan, positions: range) -> ChunkFileBuilder:
    """It has a section for each group, sorted by chunk and row."""
    assert target.shuffle_seed is not None
    sizes, first = read_chunk_list(target, plan.chunk_list).rows, positions.start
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
    chunks = read_chunk_list(target, plan.chunk_list)
    ranges = zip(numbers.tolist(), rows[order[firsts]].tolist(), counts.tolist(), strict=True)
    pieces = [chunks[n]._replace(start=start, stop=start + count) for n, start, count in ranges]
    table = joined(
        target, functools.partial(load_piece, target, plan.columns, plan.numbered), pieces
    )
    return (
        with_columns(table, {_POSITION: pa.array(narrowed(positions[order]))}) if pieces else table
    )


def _from_runs(
    target: Target, plan: MergePlan, level: int, reader: int, positions: range
) -> pa.Table:
    """The rows at these positions, of those groups of a level that one `reader` merges."""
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
    """Its sections are found by position."""
    ordered = take_rows(table, np.argsort(_positions_in(table)))
    sections = list(slices(ordered, shuffle.SECTION_BYTES)) or [ordered]
    ends = [int(_positions_in(section)[0]) for section in sections[1:]]
    return ChunkFileBuilder(sections, ends=[*ends, positions.stop])


def _positions_in(table: pa.Table) -> Array:
    """A table without rows may have no columns either."""
    return table[_POSITION.name].to_numpy() if table.num_rows else np.empty(0, np.int64)
