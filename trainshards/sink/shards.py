"""The second pass: writes one shard from staged chunks."""

import functools
import uuid
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from trainshards import storage
from trainshards.formats.base import Shard
from trainshards.formats.shard_files import ShardFolder
from trainshards.manifest import FileEntry, describe_file, file_fault
from trainshards.schema import find_column, with_columns
from trainshards.sink.layout import Piece, ShardOrder
from trainshards.sink.staging import load_table
from trainshards.sink.target import Target


@dataclass(frozen=True)
class WrittenShard:
    """Its files wait under `Target.waiting`, at the paths that they will have in the output."""

    split: str
    format: str
    index: int
    rows: int
    files: list[FileEntry]


def write_shard(target: Target, order: ShardOrder) -> WrittenShard:
    record = target.staging / "shards" / f"{order.format.name}-{order.split}-{order.index}.json"
    if earlier := _written_earlier(target, record):
        target.progress.report("written", rows=earlier.rows)
        return earlier

    rows_taken = 0

    def tables() -> Iterator[pa.Table]:
        nonlocal rows_taken
        for piece in order.pieces:
            table = load_table(target, piece.chunk).slice(piece.start, piece.stop - piece.start)
            table = table.select([column.name for column in order.profile.columns])
            table = _numbered(table, order, piece, order.first_row + rows_taken)
            yield table
            rows_taken += table.num_rows
            target.progress.report("written", rows=table.num_rows)

    stems = (order.split,) if order.format.is_beside_shards else _stems(order.count)
    attempt = target.scratch / uuid.uuid4().hex
    attempt.mkdir(parents=True)
    folder, files = ShardFolder(attempt), []
    try:
        order.format.write(folder, Shard(stems, order.index, order.profile), tables())
        for name in list(storage.files_under(attempt)):
            path = f"{target.split_folder(order.format, order.split)}/{name}"
            files.append(describe_file(attempt / name, path, folder.checksum(name)))
            storage.sync(attempt / name)
            storage.move(attempt / name, target.waiting / path)
    finally:
        storage.remove(attempt)
    shard = WrittenShard(order.split, order.format.name, order.index, rows_taken, files)
    storage.write_json(record, asdict(shard), scratch=target.scratch)
    return shard


def _numbered(table: pa.Table, order: ShardOrder, piece: Piece, first_row: int) -> pa.Table:
    for name, counts, first in order.numbered:
        if name in table.column_names:
            if counts == "row":
                numbers = first + first_row + np.arange(table.num_rows)
            else:
                numbers = first + piece.first_record + table[name].to_numpy().astype(np.int64)
            table = with_columns(table, {find_column(table, name): pa.array(numbers)})
    return table


def _written_earlier(target: Target, record: Path) -> WrittenShard | None:
    content = storage.read_json(record)
    if content is None:
        return None
    shard, folder = WrittenShard(**content), target.waiting
    damaged = any(file_fault(folder / file["path"], file, read=True) for file in shard.files)
    return None if damaged else shard


@functools.cache
def _stems(count: int) -> tuple[str, ...]:
    digits = max(5, len(str(count)))
    return tuple(f"part-{index:0{digits}d}-of-{count:0{digits}d}" for index in range(count))
