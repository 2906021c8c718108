"""The second pass: writes one shard from staged chunks."""

import functools
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from trainshards import storage
from trainshards.catalog import block_checksums
from trainshards.catalog.manifest import FileEntry, describe_file, file_fault
from trainshards.formats.base import Shard
from trainshards.formats.shard_files import ShardFolder
from trainshards.sink.layout.plan import ShardTask
from trainshards.sink.target import Target
from trainshards.sink.writing.gather import tables_of
from trainshards.storage.checksums import crc32c_from_blocks
from trainshards.storage.locations import Location


@dataclass(frozen=True)
class WrittenShard:
    """Its files wait under `Target.waiting`, at the paths that they will have in the output.

    `blocks` has the packed checksums of each file's blocks, by its path.
    """

    split: str
    format: str
    index: int
    rows: int
    files: list[FileEntry]
    part: int
    blocks: dict[str, str]

    @property
    def entry(self) -> dict[str, Any]:
        """For the manifest."""
        return {name: value for name, value in asdict(self).items() if name != "blocks"}


def write_shard(target: Target, task: ShardTask) -> WrittenShard:
    """Reuses the files of an earlier attempt if they are intact."""
    record = target.staging / "shards" / f"{task.format.name}-{task.split}-{task.index}.json"
    if earlier := _written_earlier(target, record):
        target.progress.report("written", rows=earlier.rows)
        return earlier

    rows_taken = 0

    def tables() -> Iterator[pa.Table]:
        nonlocal rows_taken
        for table in tables_of(target, task):
            yield table
            rows_taken += table.num_rows
            target.progress.report("written", rows=table.num_rows)

    format, prefix = task.format, target.folder_of(task.format)
    if format.is_one_file:
        stems: tuple[str, ...] = (target.in_part(format.stem_of(task.split)),)
        index = 0
    else:
        prefix += f"{task.split}/"
        stems, index = _numbered(target.in_part("part"), task.count), task.index
        if task.name is not None:
            stems, index = (target.in_part(task.name),), 0
    files, blocks = [], {}
    with storage.making_folder(target.scratch) as attempt:
        folder = ShardFolder(attempt)
        format.write(folder, Shard(stems, index, task.stats), tables())
        for name in list(storage.files_under(attempt)):
            path = prefix + name
            checksums, size = folder.checksums(name), (attempt / name).stat().st_size
            files.append(describe_file(attempt / name, path, crc32c_from_blocks(checksums, size)))
            blocks[path] = block_checksums.packed(checksums)
            if isinstance(target.output, Path):
                storage.sync(attempt / name)
            storage.move(attempt / name, target.waiting / path)
    shard = WrittenShard(
        task.split, format.name, task.index, rows_taken, files, target.part, blocks
    )
    storage.write_json(record, asdict(shard), scratch=target.scratch)
    return shard


def _written_earlier(target: Target, record: Location) -> WrittenShard | None:
    content = storage.read_json(record)
    if content is None:
        return None
    shard, folder = WrittenShard(**content), target.waiting
    read = isinstance(folder, Path)  # an object is stored whole or not at all
    damaged = any(file_fault(folder / file["path"], file, read=read) for file in shard.files)
    return None if damaged else shard


@functools.cache
def _numbered(stem: str, count: int) -> tuple[str, ...]:
    digits = max(5, len(str(count)))
    return tuple(f"{stem}-{index:0{digits}d}-of-{count:0{digits}d}" for index in range(count))
