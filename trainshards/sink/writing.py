"""The second pass: reads a shard's rows from the staged chunks, and has a format write them."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from trainshards import storage
from trainshards.catalog import block_checksums
from trainshards.catalog.manifest import FileEntry, describe_file, file_fault
from trainshards.catalog.origins import SUFFIX
from trainshards.core.arrays import Array, take_rows
from trainshards.core.chunk import TARGET_BYTES
from trainshards.formats.base import Format, Shard
from trainshards.formats.plugins import check_written
from trainshards.formats.shard_files import ShardFolder
from trainshards.inputs.plan import even_ranges
from trainshards.sink import shuffle
from trainshards.sink.early_record import EarlyShard
from trainshards.sink.layout.merges import POSITION_BYTES, MergePlan, merged_rows
from trainshards.sink.layout.pieces import (
    Piece,
    Pieces,
    joined,
    load_piece,
    read_chunk_list,
    with_numbers,
)
from trainshards.sink.layout.shards import ShardTask
from trainshards.sink.lines import read_lines_before
from trainshards.sink.origins import STAGED_NAMES, last_file, writing_origins
from trainshards.sink.staging.chunks import load_rows
from trainshards.sink.target import Target
from trainshards.storage.checksums import crc32c_from_blocks
from trainshards.storage.locations import Location

_PIECES_AHEAD = 2

_Windows = Iterator[tuple[pa.Table, Array]]  # rows, and the order in which to take them


@dataclass(frozen=True)
class WrittenShard:
    """A finished shard, whose files wait under `Target.waiting` at their paths in the output.

    `blocks` has the packed checksums of each file's blocks, by its path. `origins` is the side
    file with its rows' origins, which only the shards of an output's first format have. The files
    of an early shard wait elsewhere in that folder, and `early` says where, by their paths.
    """

    split: str
    format: str
    index: int
    rows: int
    files: list[FileEntry]
    part: int
    blocks: dict[str, str]
    origins: FileEntry | None = None
    early: dict[str, str] = field(default_factory=dict)

    @property
    def entry(self) -> dict[str, Any]:
        """The shard as the manifest lists it."""
        unlisted = ("blocks", "origins", "early")
        return {name: value for name, value in asdict(self).items() if name not in unlisted}


def write_shard(target: Target, task: ShardTask) -> WrittenShard:
    """Writes one shard's files, unless an earlier attempt has left them intact.

    Of an early shard, only the side file of origins is left to write.
    """
    record = target.staging / "shards" / f"{task.format.name}-{task.split}-{task.index}.json"
    earlier = None if task.early else _written_earlier(target, record)
    if earlier:
        target.progress.report("written", rows=earlier.rows)
        return earlier

    rows_taken = 0

    def counted(tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
        nonlocal rows_taken
        for table in tables:
            yield table
            rows_taken += table.num_rows
            target.progress.report("written", rows=table.num_rows)

    format = task.format
    prefix, stems, index = _names(target, task)
    origins = None
    with storage.making_folder(target.scratch) as beside:
        planned, tables = Shard(stems, index, task.stats), tables_of(target, task)
        if task.line_counts:
            lines = read_lines_before(target.staging / task.line_counts)
            tables = writing_origins(tables, beside / "origins", lines, _file_before(target, task))
        if task.early:
            for _ in counted(tables):
                pass
            early = EarlyShard.read(target, task.early)
            files, blocks = early.files, early.blocks
            places = {name: EarlyShard.folder_of(task.early) + name for name in blocks}
        else:
            files, blocks = write_files(
                target, format, planned, counted(tables), prefix, len(task.rows)
            )
            places = {}
        if task.line_counts:
            path = f"origins/{target.in_part(task.split)}-{task.index:05d}{SUFFIX}"
            origins = describe_file(beside / "origins", path)
            hand_over(target, beside / "origins", path)
    shard = WrittenShard(
        task.split,
        format.name,
        task.index,
        rows_taken,
        [{**file, "path": prefix + file["path"]} for file in files],
        target.part,
        {prefix + name: packed for name, packed in blocks.items()},
        origins,
        {prefix + name: place for name, place in places.items()},
    )
    if not task.early:
        # The record comes last, so that it never describes files that are not there yet.
        storage.write_json(record, asdict(shard), scratch=target.scratch)
    return shard


def write_files(
    target: Target,
    format: Format,
    shard: Shard,
    tables: Iterable[pa.Table],
    prefix: str,
    rows: int | None = None,
) -> tuple[list[FileEntry], dict[str, str]]:
    """Has a format write a shard, and moves its files to the folder `prefix` of those that wait.

    Gives their entries and the packed checksums of their blocks, both by their names alone. Each
    attempt works in a folder of its own, since a runner may run a task twice at once.
    """
    files, blocks = [], {}
    with storage.making_folder(target.scratch) as attempt:
        folder = ShardFolder(attempt)
        format.write(folder, shard, tables)
        check_written(format, attempt, shard, rows)
        for name in list(storage.files_under(attempt)):
            checksums, size = folder.checksums(name), (attempt / name).stat().st_size
            files.append(describe_file(attempt / name, name, crc32c_from_blocks(checksums, size)))
            blocks[name] = block_checksums.packed(checksums)
            hand_over(target, attempt / name, prefix + name)
    return files, blocks


def _file_before(target: Target, task: ShardTask) -> bytes:
    """The input file of the row before a shard's first, if the shard begins within a chunk."""
    if not isinstance(task.pieces, Pieces) or not task.pieces[0].start:
        return b""
    return last_file(load_rows(target, task.pieces[0].chunk, 0, task.pieces[0].start))


def hand_over(target: Target, file: Path, path: str) -> None:
    """Moves a finished file to where it waits to be published under `path`."""
    if isinstance(target.output, Path):
        storage.sync(file)
    storage.move(file, target.waiting / path)


def _names(target: Target, task: ShardTask) -> tuple[str, tuple[str, ...], int]:
    """Gives a shard's folder, the stems of all shards that are numbered with it, and its index."""
    folder = target.folder_of(task.format)
    if task.format.is_one_file:
        return folder, (target.in_part(task.format.stem_of(task.split)),), 0
    if task.name is not None:
        return f"{folder}{task.split}/", (target.in_part(task.name),), 0
    return f"{folder}{task.split}/", numbered_stems(target, task.count), task.index


def _written_earlier(target: Target, record: Location) -> WrittenShard | None:
    """Gives the shard that `record` describes, if there is one and its files are intact."""
    content = storage.read_json(record)
    if content is None:
        return None
    shard = WrittenShard(**content)
    files = [*shard.files, shard.origins] if shard.origins else shard.files
    return shard if are_intact(target, "", files) else None


def are_intact(target: Target, prefix: str, files: Iterable[FileEntry]) -> bool:
    """Whether these files wait in the folder `prefix`, as they were written."""
    folder = target.waiting
    read = isinstance(folder, Path)  # an object is stored whole or not at all
    return not any(file_fault(folder / (prefix + one["path"]), one, read=read) for one in files)


def numbered_stems(target: Target, count: int) -> tuple[str, ...]:
    """Names, without extension, the shards of a split that has so many."""
    return _numbered(target.in_part("part"), count)


@functools.cache
def _numbered(stem: str, count: int) -> tuple[str, ...]:
    digits = max(5, len(str(count)))
    return tuple(f"{stem}-{index:0{digits}d}-of-{count:0{digits}d}" for index in range(count))


def tables_of(target: Target, task: ShardTask) -> Iterator[pa.Table]:
    """Yields a shard's rows in their final order, a table of bounded size at a time.

    The columns that number the rows or the records get their final values here. For an early
    shard, the tables have only the rows' origins.
    """
    columns = [] if task.early else [column.name for column in task.stats.columns]
    columns += STAGED_NAMES if task.line_counts else ()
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
    """Estimates how many of the task's rows take `size` bytes. It gives at least 1."""
    rows = task.stats.rows
    return 1 + size * rows // max(1, task.stats.size + (task.origin_bytes + extra_per_row) * rows)


def _in_order(task: ShardTask, windows: _Windows, columns: list[str]) -> Iterator[pa.Table]:
    """Puts each window's rows in order, a slice at a time, so that no window is held twice."""
    step = _rows_in(TARGET_BYTES, task)
    for table, order in windows:
        for start in range(0, table.num_rows, step):
            yield take_rows(table.select(columns), order[start : start + step])
        del table  # before the next is loaded


def _windows(
    target: Target, task: ShardTask, chunk_list: str, load: Callable[[Piece], pa.Table]
) -> _Windows:
    """Reads the windows of a shuffled shard straight from the staged chunks."""
    assert target.shuffle_seed is not None
    chunks = read_chunk_list(target.staging / chunk_list)
    most_rows = _rows_in(shuffle.WINDOW_BYTES, task)
    for window in shuffle.windows(target.shuffle_seed, chunks.rows, task.rows, most_rows):
        pieces = chunks.ranges(window.chunks, window.starts, window.stops)
        yield joined(target, load, pieces), window.order


def _merged_windows(target: Target, task: ShardTask, plan: MergePlan) -> _Windows:
    """Reads the windows of a shuffled shard from the runs of the last merge."""
    most_rows = _rows_in(shuffle.WINDOW_BYTES, task, POSITION_BYTES)
    for window in even_ranges(len(task.rows), most_rows):
        yield merged_rows(target, plan, task.rows[window.start : window.stop])
