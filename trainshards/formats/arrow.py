"""Arrow's stream format, as `datasets` saves it. Its file format, or Feather, is read too."""

import functools
import itertools
import re
import struct
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from trainshards.core.arrays import (
    Array,
    converted,
    holds,
    holds_null,
    is_list,
    offsets_of,
    take_rows,
)
from trainshards.core.arrow_types import expanded_size, plain_table, respelled
from trainshards.core.columns import METADATA, PLAIN, Column
from trainshards.core.display import as_size, one_line
from trainshards.core.errors import JobError
from trainshards.core.stats import TableStats
from trainshards.formats.base import (
    BATCH_BYTES,
    Format,
    Reader,
    Shard,
    arrow_errors_as_damage,
    batches_of,
    take_from_sections,
)
from trainshards.formats.mapped_lists import MappedLists, NotInPlaceError, are_lists_of_numbers
from trainshards.formats.sections import Section, cells_from_sections
from trainshards.formats.shard_files import ShardFolder
from trainshards.storage import mapped

MAX_UNPACKED_BYTES = 2**30

_FILE_START = b"ARROW1"
# A file, a stream, and a stream from before Arrow 0.15.
_START = re.compile(rb"(?s)ARROW1\0\0|\xff{4}...\0\x10\0\0\0|...\0\x10\0{5}\x0a\0")
_PLAIN_TYPES = (
    *(pa.type_for_alias(f"{kind}{bits}") for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *(pa.float16(), pa.float32(), pa.float64(), pa.bool_()),
    *(pa.string(), pa.large_string(), pa.binary(), pa.large_binary()),
)

# PyArrow unpacks a batch whole, and does not tell its size first, so `_unpacked_sizes` reads the
# metadata itself. These numbers are those of Message.fbs and File.fbs in Arrow's specification.
_HEADER_TYPE, _HEADER, _BODY_BYTES = 1, 2, 3  # of a Message
_DICTIONARY, _BATCH = 2, 3  # types of header, and the lists of a Footer
_DATA = 1  # of a DictionaryBatch
_BUFFERS, _COMPRESSION = 2, 3  # of a RecordBatch
_CONTINUATION = b"\xff" * 4
_END_OF_FILE = len(b"sizeARROW1")
_MOST_METADATA = 2**27


@dataclass(frozen=True)
class Arrow(Format):
    """Holds any column. With its catalog files, `datasets.load_from_disk` opens the folder.

    Attributes:
        narrowed: The columns of int64 that it holds as int32. By default, those are the lists that
            a model takes, such as ids and labels, if their values fit.
    """

    narrowed: tuple[str, ...] | None = None

    name = "arrow"
    writes_early = True

    def settled(self, stats: TableStats, usual_size: int) -> "Arrow":
        """Fixes which columns are narrowed."""
        return Arrow(self._narrowed_among(stats))

    def like(self, shard: BinaryIO) -> "Arrow":
        """Takes the earlier shard's types, since `datasets` joins only files that agree."""
        schema = pa.ipc.open_stream(shard).schema
        return Arrow(tuple(f.name for f in schema if f.type != Column.from_field(f).arrow_type))

    def check(self, stats: TableStats) -> None:
        """Raises JobError if an appended part has values that the earlier shards' types lack."""
        for entry in map(stats.of, self.narrowed or ()):
            if not holds("int32", entry.low, entry.high):
                raise JobError(
                    f"Column {entry.column.name!r} has values from {entry.low} to {entry.high}, "
                    "and the output holds it as int32.\nMake it again from all the input."
                )

    def _narrowed_among(self, stats: TableStats) -> tuple[str, ...]:
        if self.narrowed is not None:
            return self.narrowed
        lists = (one for one in stats.by_column if one.column.arrow_type == pa.list_(pa.int64()))
        return tuple(
            one.column.name
            for one in lists
            if one.column.role not in (PLAIN, METADATA) and holds("int32", one.low, one.high)
        )

    def write(self, folder: ShardFolder, shard: Shard, tables: Iterable[pa.Table]) -> None:
        """Writes an uncompressed stream, which can be mapped."""
        held = dict.fromkeys(self._narrowed_among(shard.stats), pa.list_(pa.int32()))
        schema = pa.schema([one.bare.field(held.get(one.name)) for one in shard.stats.columns])
        with (
            folder.create(f"{shard.stem}.arrow") as file,
            pa.ipc.new_stream(pa.PythonFile(file, mode="w"), schema) as writer,
        ):
            for batch in batches_of(tables):
                arrays = [converted(batch[field.name], field.type) for field in schema]
                writer.write_table(pa.table(arrays, schema=schema))

    def catalog_files(self, shards: Mapping[str, Sequence[str]], digest: str) -> dict[str, Any]:
        """Gives the files that `datasets` needs. It names its caches by the digest."""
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
        """Opens the file. It has its own schema, so `columns` is not needed."""
        return ArrowReader(files[0])

    def recognizes(self, head: bytes) -> bool:
        """Looks for the start of Arrow's file format, or of its stream format."""
        return bool(_START.match(head))


def arrow_batches(
    file: Any, path: str, choose: Callable[[pa.Schema], Sequence[str]]
) -> Iterator[pa.RecordBatch]:
    """Reads an open file in order, and gives the columns that `choose` picks from its schema."""
    _check_sizes(file, path)
    with arrow_errors_as_damage(path):
        for batch in _batches(file, path):
            chosen = batch.select(choose(batch.schema))
            chosen.validate(full=True)  # a wrong offset would crash the process
            yield chosen


class ArrowReader(Reader):
    """Reads in place from a map of the file. A compressed batch is unpacked when it is needed."""

    def __init__(self, path: Path) -> None:
        self._path, self._checked = str(path), set[int]()
        self._get_batch: Callable[[int], pa.RecordBatch]
        self._sections: dict[int, Section] = {}
        content = mapped(path)
        file = pa.BufferReader(content)
        is_compressed = _check_sizes(file, self._path)
        with arrow_errors_as_damage(self._path):
            if _is_stream(file):
                content = _unpacked_copy(file, self._path) if is_compressed else content
                batches = list(_batches(pa.BufferReader(content), self._path))
                self._get_batch, count = batches.__getitem__, len(batches)
                schema, is_mapped = batches[0].schema if batches else pa.schema([]), True
            else:
                reader = pa.ipc.open_file(file)
                self._get_batch = functools.lru_cache(4)(reader.get_batch)
                count = reader.num_record_batches
                schema, is_mapped = reader.schema, not is_compressed
            self._starts = offsets_of([self._get_batch(n).num_rows for n in range(count)])
            _ = schema.names  # Arrow decodes them only now, which fails if they are damaged
        self._first_rows: list[int] = self._starts.tolist()  # which `bisect` searches faster
        self._is_viewable = is_mapped and all(map(_is_plain, schema.types))
        self._lists = None
        if is_mapped and are_lists_of_numbers(schema):
            self._lists = MappedLists(content, schema, self._first_rows)
        self._row_bytes = 1 + len(content) // max(1, int(self._starts[-1]))
        self.rows = int(self._starts[-1])

    def sizes(self) -> Array:
        """Gives each row the average size in the file."""
        return np.full(self.rows, self._row_bytes)

    def cells(self, indices: list[int]) -> dict[str, list[Any]]:
        """Gives the rows as views of the file, unless they must be unpacked or converted."""
        if self._is_viewable:
            with suppress(NotInPlaceError):
                if self._lists:
                    return self._lists.cells(indices, self._batch)
                return cells_from_sections(self._first_rows, indices, self._section)
        return super().cells(indices)  # which also refuses a row with a null among integers

    def _section(self, number: int) -> Section:
        if number not in self._sections:
            batch = self._batch(number)
            if any(holds_null(column).any() for column in batch.columns):
                raise NotInPlaceError
            self._sections[number] = Section(pa.Table.from_batches([batch]), copies=False)
        return self._sections[number]

    def take(self, indices: Array) -> pa.Table:
        """Reads rows by index. Raises JobError for a column that shards cannot hold."""
        return take_from_sections(self._starts, indices, self._take_from_batch)

    def _take_from_batch(self, number: int, indices: Array) -> pa.Table:
        batch = self._batch(number)
        if self._is_viewable:
            table = take_rows(pa.Table.from_batches([batch]), indices)
        else:  # Arrow's types of views have no `take`
            table = pa.Table.from_batches([batch.slice(index, 1) for index in indices.tolist()])
        return plain_table(respelled(table), self._path)

    def tables(self, rows: range | None = None) -> Iterator[pa.Table]:
        """Reads in order, as slices of the file's batches."""
        rows = range(self.rows) if rows is None else rows
        for number, (start, stop) in enumerate(itertools.pairwise(self._first_rows)):
            first, last = max(start, rows.start) - start, min(stop, rows.stop) - start
            if first < last:
                batch = self._batch(number).slice(first, last - first)
                step = max(1, len(batch) * BATCH_BYTES // max(1, expanded_size(batch)))
                for offset in range(0, len(batch), step):
                    yield respelled(pa.Table.from_batches([batch.slice(offset, step)]))

    def _batch(self, number: int) -> pa.RecordBatch:
        with arrow_errors_as_damage(self._path):
            batch = self._get_batch(number)
            if number not in self._checked:
                batch.validate(full=True)
                self._checked.add(number)
        return batch


def _is_plain(kind: pa.DataType) -> bool:
    """Whether a column of this type gives its cells without being converted."""
    return (kind.value_type if is_list(kind) else kind) in _PLAIN_TYPES


def _check_sizes(file: Any, path: str) -> bool:
    """Raises JobError for a batch that unpacks to too much. Tells whether any is compressed."""
    is_compressed = False
    for size in _unpacked_sizes(file, _is_stream(file)):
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


def _unpacked_copy(file: Any, path: str) -> Array:
    """Unpacks a compressed stream into a temporary file, and maps that.

    A stream has no index, so all its batches must stay at hand, and they may not fit in memory.
    """
    file.seek(0)
    with tempfile.NamedTemporaryFile() as copy:
        with pa.ipc.new_stream(copy.name, pa.ipc.open_stream(file).schema) as writer:
            for batch in _batches(file, path):
                batch.validate(full=True)
                writer.write_batch(batch)
        return mapped(Path(copy.name))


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


def _unpacked_sizes(file: Any, is_stream: bool) -> Iterator[int]:
    """Yields the unpacked size of each batch or dictionary, or 0 if it is not compressed.

    It ends at damaged metadata, which PyArrow then reports.
    """
    with suppress(struct.error, ValueError, OverflowError, OSError):
        if is_stream:
            position = 0
            while True:
                size, position = _message_at(file, position)
                yield from size
        for position in _positions(file):
            yield from _message_at(file, position)[0]


class _Table:
    """A table of a FlatBuffer, which the offset at `at` points to."""

    def __init__(self, data: bytes, at: int = 0) -> None:
        self._data = data
        self._start = at + self._read("I", at)
        self._fields = self._start - self._read("i", self._start)

    def place(self, field: int) -> int:
        """Gives the offset of a field, or 0 if the field is absent."""
        entry = 4 + 2 * field
        offset = (
            self._read("H", self._fields + entry) if entry < self._read("H", self._fields) else 0
        )
        return offset and self._start + offset

    def number(self, field: int, code: str) -> int:
        return self.place(field) and self._read(code, self.place(field))

    def table(self, field: int) -> "_Table":
        return _Table(self._data, self.place(field))

    def structs(self, field: int, layout: str) -> Iterator[tuple[int, ...]]:
        if not self.place(field):
            return iter(())
        start = self.place(field) + self.number(field, "I") + 4
        size = self._read("I", start - 4) * struct.calcsize(layout)
        return struct.iter_unpack(layout, self._data[start : start + size])

    def _read(self, code: str, at: int) -> int:
        return int(struct.unpack_from(f"<{code}", self._data, at)[0])


def _positions(file: Any) -> list[int]:
    """Reads from a file's footer where each of its messages starts."""
    file.seek(-_END_OF_FILE, 2)
    (size,) = struct.unpack("<I", file.read(4))
    file.seek(-_END_OF_FILE - size, 2)
    footer = _Table(file.read(size))
    return [block[0] for kind in (_DICTIONARY, _BATCH) for block in footer.structs(kind, "<qqq")]


def _message_at(file: Any, position: int) -> tuple[list[int], int]:
    """Gives a message's unpacked size, as a list that is empty for a schema, and where it ends."""
    file.seek(position)
    start = file.read(4)
    (size,) = struct.unpack("<I", file.read(4) if start == _CONTINUATION else start)
    message = _Table(file.read(min(size, _MOST_METADATA)))
    body = file.tell()
    end = body + message.number(_BODY_BYTES, "Q")
    kind = message.number(_HEADER_TYPE, "B")
    if kind not in (_DICTIONARY, _BATCH):
        return [], end
    batch = message.table(_HEADER)
    batch = batch.table(_DATA) if kind == _DICTIONARY else batch
    total = 0
    for offset, stored in batch.structs(_BUFFERS, "<qq") if batch.place(_COMPRESSION) else ():
        if stored:  # it starts with its unpacked size, or with -1 if it is stored as it is
            file.seek(body + offset)
            total += max(stored, struct.unpack("<q", file.read(8))[0])
    return [total], end
