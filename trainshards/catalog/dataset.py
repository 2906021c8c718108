"""Rows by index, from the shards of any format."""

import functools
import itertools
import operator
import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from trainshards import storage
from trainshards.catalog.checks import ShardCheck
from trainshards.catalog.held_rows import HeldRows, HeldRun
from trainshards.catalog.manifest import Manifest, has_schedule, origin_of, read_manifest
from trainshards.catalog.opening import check_choice, find_shards
from trainshards.catalog.origins import Origin, are_present, as_objects, origins_in
from trainshards.catalog.outputs import Output
from trainshards.catalog.shard import FileWatch, StoredShard, unchanged
from trainshards.catalog.streaming import FetchingAhead, FetchTask, fetch_rows, through_cache
from trainshards.core.arrays import Array
from trainshards.core.block_order import RowRun
from trainshards.core.columns import Column, columns_of, make_table, without_auxiliary
from trainshards.core.conventions import with_usual_roles
from trainshards.core.errors import JobError, UsageError
from trainshards.formats import format_named
from trainshards.formats.base import Reader, take_from_sections
from trainshards.storage.cache import Cache, bytes_in
from trainshards.storage.files import InputFile
from trainshards.storage.locations import PathLike, locate

T = TypeVar("T", bound=Sequence[int])
Row = dict[str, Any]
_MOST_READERS = 8192  # each maps a file or a few, and the kernel allows 65,530 maps
_MOST_STREAMED_ROWS = 2**24  # of the shards whose indexes a process holds
_FEWEST_READERS = 32  # enough for two windows of blocks
_ROWS_AT_ONCE = 256
_BYTES_AHEAD = 2**23  # when reading in order
# Looking a shard's files up costs as much as reading a row, so a burst of reads shares one look.
_SECONDS_BETWEEN_CHECKS = 0.01


def open(
    path: PathLike,
    split: str = "train",
    *,
    format: str | None = None,
    columns: Sequence[str] | None = None,
    cache_dir: PathLike | None = None,
    cache_limit: int | str | None = None,
) -> "Dataset":
    """Opens one split of a job's output, or another tool's shards, for reading rows by index.

    Local files are memory-mapped. Files in an object store are fetched as they are needed, through
    a cache on the local disk.

    Args:
        path: A job's output folder, on this machine or at an `s3://` or `gs://` URL. For shards
            without a manifest, give a file, a folder, a glob, or the name that a pair of files
            shares, such as `corpus` for `corpus.bin` and `corpus.idx`.
        split: The split to read from an output folder, such as "train" or "validation".
        format: The format to read, such as "parquet", if the output was written in several. The
            default is the fastest of those that hold all the columns.
        columns: The names of the columns to read. The default is all of them.
        cache_dir: The local folder that caches what is fetched from an object store. The default is
            a folder in `TMPDIR`.
        cache_limit: The largest size of that cache, as a number of bytes or as a text such as
            "50GB". The default is three quarters of the disk's free space, and at most 2 GiB on a
            tmpfs.

    Returns:
        A `Dataset` of the rows of all the split's shards, in their stored order.

    Raises:
        JobError: The path is not one finished data set, or lacks the split or the format.
    """
    limit = bytes_in(cache_limit)
    shards, output = find_shards(path, split, format)
    if not all(shard.is_local for shard in shards):
        shards = through_cache(shards, output, Cache.at(cache_dir, limit))
    dataset = Dataset(str(path), shards, output.manifest if output else None, columns)
    dataset._output = output
    dataset.is_shuffled = bool(output and split == "train" and has_schedule(output.manifest))
    return dataset


def as_dataset(data: "Dataset | PathLike", split: str, prefer: str | None = None) -> "Dataset":
    """Opens a path, or passes a data set on. It reads the format `prefer` if that is there."""
    if isinstance(data, Dataset):
        check_choice(data.path, data._shards, split, None)
        return data
    manifest = read_manifest(locate(data))
    return open(data, split, format=prefer if manifest and prefer in manifest["formats"] else None)


def local_files(dataset: "Dataset", format: str) -> list[str]:
    """Gives the shards' paths, for a framework's own reader of this format.

    The list is empty unless the rows are exactly those of local files in that format, in order.
    """
    shards = [] if dataset.is_shuffled else dataset._shards
    is_usable = all(shard.format == format and shard.is_local for shard in shards)
    is_whole = is_usable and all(path.exists() for path in _side_files(dataset))
    return [shard.path for shard in shards] if is_whole else []


def check_for_local_files(dataset: "Dataset") -> Callable[[], None]:
    """Makes a function that raises DamagedFileError once any of `local_files` has changed.

    A framework's own reader opens those files when it likes. So a loader calls the function after
    that reader has given a batch, and before the batch is used.
    """
    watches = [watch for shard in dataset._shards for watch in shard.watches()]
    watches += (FileWatch(InputFile.at(path), None) for path in _side_files(dataset))

    def check() -> None:
        for watch in watches:
            watch.check()

    return check


def _side_files(dataset: "Dataset") -> Iterator[Path]:
    """Yields the files that a framework's reader needs and ours does not, such as an index."""
    for shard in dataset._shards:
        yield from map(Path, format_named(shard.format).side_files(shard.path))


def streamed(data: object) -> "Dataset | None":
    """Gives the data set behind `data`, if it is in a store and its rows can be fetched ahead."""
    dataset = getattr(data, "shards", data)
    return dataset if isinstance(dataset, Dataset) and dataset._is_fetched_ahead else None


class Dataset:
    """The rows of a set of shards, read by index as NumPy values. `trainshards.open` makes one.

    `dataset[7]` gives one row, as a dict from each column's name to a NumPy array, a NumPy number,
    a string or bytes. `dataset[[7, 3]]` and `dataset[:8]` give a batch, as a dict in which a column
    is one array if its rows have the same shape, and otherwise a list. `len(dataset)` is the number
    of rows, and iterating gives the rows in order.

    A data set keeps no shard open and can be pickled, so it works in a loader's worker processes.
    Its rows are those that were there when it was opened. If its files are overwritten later,
    reading gives the old rows or raises `DamagedFileError`.

    Attributes:
        path: The path that it was opened with.
        columns: The names of the columns.
        schema: A description of each column, with its `name`, `dtype`, `shape` and `role`.
        manifest: The content of the output's `manifest.json`, or None for another tool's shards.
        settings: The options of the job that made the rows, as a dict. It is empty if they are not
            known.
        tokenizer: The manifest's facts about the tokenizer, such as `vocab_size` and the special
            `ids`, or None if there are none.
        is_shuffled: Whether `TrainSampler` keeps the rows in their own order for the first epoch.
            This is true only of a `Mixture`, and of an output that `mix` wrote with a schedule.
    """

    is_shuffled = False
    _output: Output | None = None

    def __init__(
        self,
        path: str,
        shards: list[StoredShard],
        manifest: Manifest | None,
        columns: Sequence[str] | None,
    ) -> None:
        self.path, self._shards, self.manifest = path, shards, manifest
        self.settings = origin_of(manifest)[1] if manifest else {}
        self.tokenizer = manifest["tokenizer"] if manifest else None
        self._lengths = manifest["lengths"] if manifest else {}
        self._readers: dict[int, _OpenShard] = {}
        self._checks: dict[int, ShardCheck] = {}
        self._held = HeldRows()
        counts = [self._reader(n).rows if s.rows is None else s.rows for n, s in enumerate(shards)]
        self._starts = [0, *itertools.accumulate(counts)]
        present = {column.name: column for column in self._stored_columns()}
        if isinstance(columns, str) or not present.keys() >= set(columns or ()):
            raise UsageError(f"columns must be a list of some of {list(present)}, got {columns!r}")
        self.columns = list(columns or present)
        self.schema = [present[name] for name in self.columns]
        self._types = [
            (c.name, _dtype(c), c.shape if len(c.shape) > 1 else None) for c in self.schema
        ]

    def __len__(self) -> int:
        return self._starts[-1]

    def __repr__(self) -> str:
        return f"<Dataset of {len(self):,} rows, {self.columns}, at {self.path}>"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_readers": {}, "_checks": {}, "_held": HeldRows()}

    def __iter__(self) -> Iterator[Row]:
        every = range(len(self))
        batches = (every[start : start + _ROWS_AT_ONCE] for start in every[::_ROWS_AT_ONCE])
        for batch in self._fetching_after(batches, every) if streamed(self) else batches:
            yield from self.rows(batch)

    def __getitem__(self, index: Any) -> Row:
        if type(index) is int or isinstance(index, np.integer) or getattr(index, "ndim", 1) == 0:
            stored = self._stored(self._checked([index]))
            cells, missing = self._held.find(stored, self.columns)
            if missing:
                shard, place = self._place_of(*stored)
                cells = self._opened(shard).cells([place])
            return {name: _converted(cells[name][0], *kind) for name, *kind in self._types}
        cells = self._cells(range(len(self))[index] if isinstance(index, slice) else index)
        return {name: _batch(cells[name], dtype, shape) for name, dtype, shape in self._types}

    def rows(self, indices: Iterable[int]) -> list[Row]:
        """Reads several rows at once, which is faster than reading them one by one.

        Args:
            indices: The rows' indices, in any order. A negative one counts from the end.

        Returns:
            A list with a dict for each row, in the order of `indices`.
        """
        cells = self._cells(indices)
        columns = [[_converted(cell, *kind) for cell in cells[name]] for name, *kind in self._types]
        return [dict(zip(self.columns, row, strict=True)) for row in zip(*columns, strict=True)]

    @property
    def has_origins(self) -> bool:
        """Whether `origins` can tell where every row came from."""
        return all(storage.in_threads(are_present, [shard.origins for shard in self._shards]))

    def origins(self, index: int) -> list[Origin]:
        """Tells which records of the input a row was made from.

        After `convert` or `mix`, these are still the records of the first job's input.

        Args:
            index: The row's index. A negative one counts from the end.

        Returns:
            An `Origin` for each sequence in the row, in their order.

        Raises:
            JobError: The row's output has no origins, or the file that holds them is damaged.
        """
        number, place = self._place_of(*self._stored(self._checked([index])))
        return as_objects(origins_in(self._shards[number].origin_files(), range(place, place + 1)))

    def _cells(self, indices: Iterable[int]) -> dict[str, list[Any]]:
        listed = indices.tolist() if hasattr(indices, "tolist") else list(indices)
        if listed and type(listed[0]) in (bool, np.bool_):
            raise TypeError("rows are taken by index; np.flatnonzero turns a mask into indices")
        starts, stored = self._starts, self._stored(self._checked(listed))
        cells, missing = self._held.find(stored, self.columns)
        if not missing:
            return cells
        wanted: dict[int, dict[int, int]] = defaultdict(dict)  # each shard's places, by slot
        for slot in missing:
            index = stored[slot]
            shard = bisect_right(starts, index) - 1
            wanted[shard][slot] = index - starts[shard]

        def read(shard: int) -> dict[str, list[Any]]:
            return self._opened(shard).cells(list(wanted[shard].values()))

        unopened = [n for n in wanted if n not in self._readers and self._shards[n].cached]
        results = storage.in_threads(read, wanted) if len(unopened) > 1 else map(read, wanted)
        for places, found in zip(wanted.values(), results, strict=True):
            for name, column in cells.items():
                for slot, cell in zip(places, found[name], strict=True):
                    column[slot] = cell
        return cells

    def _checked(self, indices: list[Any]) -> list[int]:
        """Gives indices as plain integers that count from the start, or raises IndexError."""
        checked, count = list(map(operator.index, indices)), len(self)
        if checked and min(checked) >= 0 and max(checked) < count:
            return checked
        for index in checked:
            if not -count <= index < count:
                raise IndexError(f"there is no row {index:,} among {count:,}")
        return [index % count for index in checked]

    def _stored(self, indices: list[int]) -> list[int]:
        """Maps indices to the places of their rows among those of all shards."""
        return indices

    def _place_of(self, stored: int) -> tuple[int, int]:
        shard = bisect_right(self._starts, stored) - 1
        return shard, stored - self._starts[shard]

    def _table_of(self, stored: Array, schema: Sequence[Column] = ()) -> pa.Table:
        """Reads rows as a table, for a job, after checking their bytes against the manifest.

        It has the columns of `schema`, or else the data set's.
        """
        columns = schema or self.schema

        def take(shard: int, places: Array) -> pa.Table:
            table = self._shards[shard].as_declared(self._checked_take(shard, places))
            return make_table({column: table[column.name] for column in columns})

        return take_from_sections(np.array(self._starts), stored, take).combine_chunks()

    def _checked_take(self, shard: int, places: Array) -> pa.Table:
        check = self._checks.get(shard)
        # A cluster's worker may keep this data set for the run after a file has been restored.
        if check is None or check.is_outdated():
            check = self._checks[shard] = ShardCheck(self._shards[shard])
            if self._shards[shard].is_ours and not self._shards[shard].cached:
                self._readers.pop(shard, None)
        opened = self._opened(shard)
        check.check_rows(opened.reader, places)
        return opened.take(places)

    def _reader(self, shard: int) -> Reader:
        return self._opened(shard).reader

    def _opened(self, shard: int) -> "_OpenShard":
        opened = self._readers.get(shard)
        if opened is None:
            if len(self._readers) >= _MOST_READERS:
                self._readers = {}
            opened = self._readers[shard] = _OpenShard(self._shards[shard])
            if self._shards[shard].cached:
                self._close_early_readers()
        return opened

    def _close_early_readers(self) -> None:
        """Drops the oldest readers of objects, since each holds its index in memory."""
        rows = 0
        streamed = [one for one in list(self._readers.items()) if self._shards[one[0]].cached]
        for count, (shard, opened) in enumerate(reversed(streamed)):
            rows += opened.reader.rows
            if rows > _MOST_STREAMED_ROWS and count >= _FEWEST_READERS:
                self._readers.pop(shard, None)

    @property
    def _is_fetched_ahead(self) -> bool:
        return any(shard.cached for shard in self._shards)

    def _runs_among(self, indices: range, lanes: Collection[int] | None = None) -> list[RowRun]:
        """Gives the stored rows to fetch for a range of indices. Only a mixture has lanes."""
        return [RowRun(indices)]

    def _fetching_after(self, batches: Iterable[T], rows: range) -> Iterator[T]:
        """Passes on batches of the indices `rows`, in order, and meanwhile fetches the next."""
        size = sum(shard.size for shard in self._shards)
        step, given = 1 + _BYTES_AHEAD * self._starts[-1] // max(1, size), 0

        def runs_in(window: int) -> list[RowRun]:
            return self._runs_among(range(rows.start, rows.stop)[window * step :][:step])

        with FetchingAhead(self._fetch, runs_in, self._held, is_shared=rows.step > 1) as ahead:
            for batch in batches:
                yield batch
                given += len(batch)
                if coming := rows[given : given + len(batch)]:
                    ahead.reach((coming[-1] - rows.start) // step, given)

    def _fetch(self, task: FetchTask) -> list[HeldRun]:
        run, held = task.run, []
        start, stop = run.rows.start, min(run.rows.stop, self._starts[-1])
        while start < stop:
            shard, place = self._place_of(start)
            end = min(stop, self._starts[shard + 1])
            own = task._replace(run=run._replace(rows=range(place, place + end - start)))
            if columns := fetch_rows(self._shards[shard], self._reader(shard), own):
                held.append(HeldRun(range(start, end), columns))
            start = end
        return held

    def _stored_columns(self) -> Sequence[Column]:
        if self._shards[0].is_ours and self._shards[0].columns:
            return self._shards[0].columns

        def columns_in(shard: StoredShard, reader: Reader) -> tuple[Column, ...]:
            first_row = without_auxiliary(shard.as_declared(next(reader.tables(range(1)))))
            return tuple(columns_of(with_usual_roles(first_row)))

        found = {
            columns_in(shard, reader): shard.path
            for number, shard in enumerate(self._shards)
            if (reader := self._reader(number)).rows
        }
        if not found:
            raise JobError(f"{self.path} holds no row.")
        if len({tuple(column.name for column in columns) for columns in found}) > 1:
            raise JobError(f"The columns differ between {' and '.join(found.values())}.")
        return [functools.reduce(Column.merged, same) for same in zip(*found, strict=True)]


class _OpenShard:
    """A shard's reader, whose reads raise DamagedFileError instead of giving a new file's rows."""

    def __init__(self, shard: StoredShard) -> None:
        self._watches = shard.watches()
        self.reader = shard.open(self._watches)
        self._next_check = 0.0

    def cells(self, places: list[int]) -> dict[str, list[Any]]:
        if self.reader.reopens_files:
            with unchanged(self._watches):
                return self.reader.cells(places)
        if time.monotonic() >= self._next_check:
            # A map shows what is written into its file, and kills the process if that is cut short.
            for watch in self._watches:
                watch.check(is_mapped=True)
            self._next_check = time.monotonic() + _SECONDS_BETWEEN_CHECKS
        return self.reader.cells(places)

    def take(self, places: Array) -> pa.Table:
        with unchanged(self._watches):
            return self.reader.take(places)


def _dtype(column: Column) -> Any:
    return np.dtype(column.dtype) if column.is_number else None


def _converted(cell: Any, dtype: Any, shape: Any) -> Any:
    if dtype is None:
        return cell
    if type(cell) is not np.ndarray:
        return np.array(cell, dtype)[()]
    return cell.astype(dtype).reshape(shape) if shape else cell.astype(dtype)


def _batch(cells: list[Any], dtype: Any, shape: Any) -> Any:
    if dtype is None:
        return cells
    are_arrays = cells and type(cells[0]) is np.ndarray
    if are_arrays and len(set(map(len, cells))) > 1:
        lists = [cell.astype(dtype) for cell in cells]
        return [one.reshape(shape) for one in lists] if shape else lists
    stored = [cell.dtype for cell in cells] if are_arrays else []
    if stored and stored[0].kind in "iu" and stored.count(stored[0]) == len(cells):
        # NumPy would let go of the GIL for each row, and each time wake a thread that fetches.
        joined = np.frombuffer(b"".join(cells), stored[0])
        batch = joined.reshape(len(cells), *cells[0].shape).astype(dtype)
    else:
        batch = np.array(cells, dtype)
    return batch.reshape(len(cells), *shape) if shape and batch.size else batch
