"""Arrow's stream format, as `datasets` saves it. Its file format, or Feather, is read too."""

import functools
import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from trainshards.core.arrays import Array, offsets_of
from trainshards.core.arrow_types import expanded_size, plain_table, respelled
from trainshards.core.columns import Column, as_declared
from trainshards.core.display import as_size, one_line
from trainshards.core.errors import DamagedFileError, JobError
from trainshards.formats.arrow_sizes import unpacked_sizes
from trainshards.formats.base import Format, Reader, Shard, slices, take_from_sections
from trainshards.formats.shard_files import ShardFolder
from trainshards.storage import mapped

ARROW = "arrow"

MAX_UNPACKED_BYTES = 2**30

_FILE_START = b"ARROW1"
_BATCH_BYTES = 2**20


class Arrow(Format):
    """With its catalog files, a folder that `datasets.load_from_disk` opens."""

    name = ARROW

    def write(self, folder: ShardFolder, shard: Shard, tables: Iterable[pa.Table]) -> None:
        """Widens integers to their declared type. Nothing is compressed, so the file is mapped."""
        columns = [column.bare for column in shard.stats.columns]
        schema = pa.schema([column.field() for column in columns])
        with (
            folder.create(f"{shard.stem}.arrow") as file,
            pa.ipc.new_stream(pa.PythonFile(file, mode="w"), schema) as writer,
        ):
            for table in tables:
                for batch in slices(table, _BATCH_BYTES):
                    writer.write_table(as_declared(batch, columns))

    def catalog_files(self, shards: Mapping[str, Sequence[str]], digest: str) -> dict[str, Any]:
        """`datasets` takes the features from the schema, and names its caches by the digest."""
        files: dict[str, Any] = {}
        for split, names in shards.items():
            files[f"{split}/dataset_info.json"] = {}
            files[f"{split}/state.json"] = {
                "_data_files": [{"filename": name} for name in names],
                "_fingerprint": f"{digest[:16]}-{split}"[:64],
                "_format_columns": None,
                "_format_kwargs": {},
                "_format_type": None,
                "_output_all_columns": False,
                "_split": None,
            }
        return files | {"dataset_dict.json": {"splits": list(shards)}}

    def open(self, files: Sequence[Path], columns: Sequence[Column] | None = None) -> Reader:
        """Ignores `columns`, since the file has a schema."""
        return ArrowReader(files[0])


def arrow_batches(
    file: Any, path: str, choose: Callable[[pa.Schema], Sequence[str]]
) -> Iterator[pa.RecordBatch]:
    """Gives the columns that `choose` names. Raises JobError for a cut file."""
    _check_sizes(file, path)
    with _damage_reported(path):
        for batch in _batches(file, path):
            chosen = batch.select(choose(batch.schema))
            chosen.validate(full=True)  # a wrong offset would crash the process
            yield chosen


class ArrowReader(Reader):
    """Reads in place from a map of the file. A compressed batch is unpacked when it is needed."""

    def __init__(self, path: Path) -> None:
        self._path, self._checked = str(path), set[int]()
        self._get_batch: Callable[[int], pa.RecordBatch]
        file = pa.BufferReader(mapped(path))
        is_compressed = _check_sizes(file, self._path)
        with _damage_reported(self._path):
            if _is_stream(file):
                file = _unpacked_copy(file, self._path) if is_compressed else file
                batches = list(_batches(file, self._path))
                self._get_batch, count = batches.__getitem__, len(batches)
            else:
                reader = pa.ipc.open_file(file)
                self._get_batch = functools.lru_cache(4)(reader.get_batch)
                count = reader.num_record_batches
            self._starts = offsets_of([self._get_batch(n).num_rows for n in range(count)])
        self._row_bytes = 1 + file.size() // max(1, int(self._starts[-1]))
        self.rows = int(self._starts[-1])

    def sizes(self) -> Array:
        """Gives each row the average of the file."""
        return np.full(self.rows, self._row_bytes)

    def take(self, indices: Array) -> pa.Table:
        """Raises JobError for a column that shards cannot hold."""
        return take_from_sections(self._starts, indices, self._take_from_batch)

    def _take_from_batch(self, number: int, indices: Array) -> pa.Table:
        batch = self._batch(number)
        rows = [batch.slice(index, 1) for index in indices.tolist()]  # views have no `take`
        return plain_table(respelled(pa.Table.from_batches(rows)), self._path)

    def tables(self, rows: range | None = None) -> Iterator[pa.Table]:
        """Gives slices of the file's batches."""
        rows = range(self.rows) if rows is None else rows
        for number, (start, stop) in enumerate(itertools.pairwise(self._starts.tolist())):
            first, last = max(start, rows.start) - start, min(stop, rows.stop) - start
            if first < last:
                batch = self._batch(number).slice(first, last - first)
                step = max(1, len(batch) * _BATCH_BYTES // max(1, expanded_size(batch)))
                for offset in range(0, len(batch), step):
                    yield respelled(pa.Table.from_batches([batch.slice(offset, step)]))

    def _batch(self, number: int) -> pa.RecordBatch:
        with _damage_reported(self._path):
            batch = self._get_batch(number)
            if number not in self._checked:
                batch.validate(full=True)
                self._checked.add(number)
        return batch


def _check_sizes(file: Any, path: str) -> bool:
    """Raises JobError for a batch that unpacks to too much. Tells whether any is compressed."""
    is_compressed = False
    for size in unpacked_sizes(file, _is_stream(file)):
        if size > MAX_UNPACKED_BYTES:
            raise JobError(
                f"{one_line(path)} has a batch that unpacks to {as_size(size)}, and the limit is "
                f"{as_size(MAX_UNPACKED_BYTES)}.\nWrite it again with a smaller max_chunksize, or "
                "without compression."
            )
        is_compressed |= size > 0
        if not (is_compressed or isinstance(file, pa.NativeFile)):
            break  # a writer compresses all batches or none, and in a store each costs a request
    return is_compressed


def _unpacked_copy(file: Any, path: str) -> pa.BufferReader:
    """A stream has no index, so all its batches are held, and those must not lie in memory."""
    file.seek(0)
    with tempfile.NamedTemporaryFile() as copy:
        with pa.ipc.new_stream(copy.name, pa.ipc.open_stream(file).schema) as writer:
            for batch in _batches(file, path):
                batch.validate(full=True)
                writer.write_batch(batch)
        return pa.BufferReader(pa.memory_map(copy.name).read_buffer())


def _is_stream(file: Any) -> bool:
    file.seek(0)
    start = file.read(len(_FILE_START))
    file.seek(0)
    return bool(start != _FILE_START)


def _batches(file: Any, path: str) -> Iterator[pa.RecordBatch]:
    if not _is_stream(file):
        reader = pa.ipc.open_file(file)
        yield from map(reader.get_batch, range(reader.num_record_batches))
        return
    reader, end = pa.ipc.open_stream(file), file.tell()
    for batch in reader:
        end = file.tell()
        yield batch
    # Arrow takes a stream that is cut between two batches for a whole one.
    if file.tell() == end:
        raise JobError(
            f"{one_line(path)} lacks the mark that ends an Arrow stream, so it may be cut short.\n"
            "Copy it again. If it is whole, write it again with a writer that is then closed."
        )
    if file.read(1):
        raise pa.ArrowInvalid("it goes on after the end of its stream")


@contextmanager
def _damage_reported(path: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if getattr(error, "errno", None) or isinstance(error, MemoryError):
            raise
        raise DamagedFileError.at(path, str(error).strip().rstrip(".")) from error
