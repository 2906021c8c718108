"""The side files that tell where each sequence of each row came from, and how they are read.

Such a file is Parquet, with a line for each sequence, in the order of the rows. A row's lines all
lie in one row group. docs/output.md describes the columns.
"""

import functools
import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from trainshards import storage
from trainshards.core.arrays import Array, Ragged, contiguous
from trainshards.core.errors import DamagedFileError
from trainshards.core.origins import (
    FILE,
    NO_OFFSET,
    NO_SPAN,
    OFFSET,
    ROW_END,
    RowOrigins,
    SourceFile,
)
from trainshards.formats.base import arrow_errors_as_damage
from trainshards.storage.checksums import crc32c_of_file
from trainshards.storage.files import InputFile, Stamp, kept_copy, local_paths, stamp_of
from trainshards.storage.locations import Location

SUFFIX = ".origins"  # not .parquet, which other tools would take for rows to train on


class Origin(NamedTuple):
    """Where one sequence of a row came from. `Dataset.origins` gives a list of these.

    Attributes:
        source: The input file, as `rejects.jsonl` names it.
        unit: What `position` counts: "line", "record", "key" or "file".
        position: The record's place in that file, as in `rejects.jsonl`.
        id: The record's own id, or None if it has none.
        span: The places of the sequence's tokens in the row, as a `range`. It is None if the row is
            not one list of tokens, or if a step of your own has rewritten a packed row.
        offset: How many of the record's tokens come before this piece of it. It is None if there is
            no span, or if the row's tokens are no longer a run of the record's.
    """

    source: str
    unit: str
    position: int
    id: int | str | None
    span: range | None
    offset: int | None


@dataclass(frozen=True)
class OriginFile:
    """One side file, as the manifest describes it. It is not looked at until it is read."""

    location: Location
    size: int
    checksum: int
    rows: int

    def groups(
        self, rows: range | None = None, columns: tuple[str, ...] | None = None
    ) -> Iterator[pa.Table]:
        """Yields the row groups with the lines of these rows, or all of them."""
        try:
            (path,) = local_paths([self._found])
            checked = _checked(self, path, stamp_of(path))
        except FileNotFoundError:
            raise DamagedFileError.at(str(self.location), "it is missing") from None
        rows = range(self.rows) if rows is None else rows
        first, stop = np.searchsorted(checked.first_rows, [rows.start + 1, rows.stop]).tolist()
        for group in range(max(0, first - 1), stop):
            with arrow_errors_as_damage(str(self.location)):
                table = _row_group(checked, group, columns)
            yield table

    def read(self, rows: range) -> RowOrigins:
        """Reads the origins of a range of its rows."""
        tables = [_within(table, rows) for table in self.groups(rows)]
        if not any(table.num_rows for table in tables):
            return RowOrigins.unknown(len(rows))
        return _decoded(pa.concat_tables(tables).unify_dictionaries(), rows)

    @functools.cached_property
    def _found(self) -> InputFile:
        return InputFile.at(self.location)


Placed = tuple[OriginFile, int]
"""A side file, and the number that its first row has in some shard. That may be below 0."""


def origins_in(files: Sequence[Placed], rows: range) -> RowOrigins:
    """Reads the origins of a range of a shard's rows, which must not be empty."""
    owns = ((f, range(max(0, rows.start - n), min(f.rows, rows.stop - n))) for f, n in files)
    return RowOrigins.stacked([file.read(own) for file, own in owns if own])


def origins_at(files: Sequence[Placed], rows: Array) -> RowOrigins:
    """Reads the origins of many scattered rows of a shard, as a job that mixes needs them.

    Unpacking a row group for each row would be far slower than reading the row. So each file is
    unpacked once on each machine, into the temporary folder.
    """
    owners = np.searchsorted([first for _, first in files], rows, side="right") - 1
    parts = [
        _unpacked(files[owner][0]).take(rows[owners == owner] - files[owner][1])
        for owner in np.unique(owners).tolist()
    ]
    return RowOrigins.stacked(parts).take(np.argsort(np.argsort(owners, kind="stable")))


def are_present(files: Sequence[Placed]) -> bool:
    """Whether a shard has side files. Training does not need them, so they may be gone."""
    return bool(files) and all(file.location.is_file() for file, _ in files)


def as_objects(origins: RowOrigins) -> list[Origin]:
    """Turns every entry into an `Origin`."""
    found = []
    for numbers, id in zip(origins.numbers.tolist(), origins.ids.to_pylist(), strict=True):
        file, position, start, stop, offset = numbers
        path, unit, _ = SourceFile.decoded(origins.files[file].as_py())
        span = None if stop == ROW_END else range(start, stop)
        known = offset if span is not None and offset >= 0 else None
        found.append(Origin(path, unit, position, json.loads(id or "null"), span, known))
    return found


def sources_in(file: OriginFile) -> Iterator[str]:
    """Yields the input files that a side file names. Some may come several times."""
    for table in file.groups(columns=("source",)):
        yield from map(_path_of, contiguous(table["source"]).dictionary.to_pylist())


def rows_from(file: OriginFile, source: str, position: int | None) -> Array:
    """Finds the rows of a side file that hold a record. Without a position, any of its file's."""
    found = [np.empty(0, np.int64)]
    for table in file.groups(columns=("row", "source", "position")):
        sources = contiguous(table["source"])
        number = sources.dictionary.index(source.encode(errors="surrogatepass")).as_py()
        is_wanted = sources.indices.to_numpy() == number
        if position is not None:
            is_wanted &= table["position"].to_numpy() == position
        found.append(table["row"].to_numpy()[is_wanted])
    return np.unique(np.concatenate(found))


@dataclass(frozen=True, eq=False)
class _CheckedFile:
    """A local side file that has its checksum, with the first row in each of its row groups."""

    path: Path
    footer: Any
    first_rows: Array


@functools.lru_cache(1024)
def _checked(file: OriginFile, path: Path, stamp: Stamp | None) -> _CheckedFile:
    """Checks a file and reads its footer, once for each `stamp` that it has."""
    import pyarrow.parquet as pq

    if stamp is None:
        raise FileNotFoundError(path)
    if stamp.size != file.size or crc32c_of_file(path) != file.checksum:
        raise DamagedFileError.at(str(file.location), "its checksum is not the manifest's")
    with arrow_errors_as_damage(str(file.location)), open(path, "rb") as stream:
        footer = pq.read_metadata(stream)
    groups = map(footer.row_group, range(footer.num_row_groups))
    first_rows = np.array([group.column(0).statistics.min for group in groups], np.int64)
    return _CheckedFile(path, footer, first_rows)


@functools.lru_cache(4)
def _row_group(file: _CheckedFile, group: int, columns: tuple[str, ...] | None) -> pa.Table:
    """Unpacks a row group. The last few are kept, since neighbouring rows are often read next."""
    import pyarrow.parquet as pq

    with open(file.path, "rb") as stream:
        opened = pq.ParquetFile(stream, metadata=file.footer, read_dictionary=["source", "unit"])
        return opened.read_row_group(group, columns, use_threads=False)


def _within(table: pa.Table, rows: range) -> pa.Table:
    first, stop = np.searchsorted(table["row"].to_numpy(), [rows.start, rows.stop]).tolist()
    return table[first:stop]


def _path_of(source: bytes) -> str:
    return source.decode(errors="surrogatepass")


def _decoded(table: pa.Table, rows: range) -> RowOrigins:
    """Makes the origins of a range of rows from all their lines."""
    sources, units = contiguous(table["source"]), contiguous(table["unit"])
    names = units.dictionary.to_pylist()
    pairs = sources.indices.to_numpy().astype(np.int64) * len(names) + units.indices.to_numpy()
    used, file_numbers = np.unique(pairs, return_inverse=True)
    paths = sources.dictionary.take(used // len(names)).to_pylist()
    files = [
        SourceFile(_path_of(path), names[unit]).encoded()
        for path, unit in zip(paths, (used % len(names)).tolist(), strict=True)
    ]
    bounds = np.searchsorted(table["row"].to_numpy(), np.arange(rows.start, rows.stop + 1))
    defaults = {"position": 0, "start": 0, "stop": ROW_END, "offset": NO_OFFSET}
    columns = [table[name].fill_null(default).to_numpy() for name, default in defaults.items()]
    numbers = np.column_stack([file_numbers, *columns]).astype(np.int64, copy=False)
    counts = np.diff(bounds)
    numbers[np.repeat(counts > 1, counts) & table["stop"].is_null().to_numpy(), OFFSET] = NO_SPAN
    ids = contiguous(table["id"].fill_null("").cast(pa.large_binary()))
    return RowOrigins(bounds, numbers, pa.array(files, pa.large_binary()), ids)


_ARRAYS = ("bounds", "numbers", "files", "file_ends", "ids", "id_ends")
_ROWS_AT_ONCE = 2**13


@functools.lru_cache(1024)
def _unpacked(file: OriginFile) -> RowOrigins:
    """Gives all of a file's origins, as arrays that are mapped from an unpacked copy."""
    folder = kept_copy(repr(file), 8 * file.size, functools.partial(_unpack, file))
    bounds, numbers, *texts = (storage.mapped(folder / name) for name in _ARRAYS)
    files, ids = (
        Ragged(content, ends.view(np.int64)).to_binary() for content, ends in (texts[:2], texts[2:])
    )
    return RowOrigins(bounds.view(np.int64), numbers.view(np.int64).reshape(-1, 5), files, ids)


def _unpack(file: OriginFile, folder: Path) -> None:
    """Writes each of the arrays of a file's `RowOrigins` to a file of its own, a part at a time."""
    with ExitStack() as stack:
        streams = {name: stack.enter_context(open(folder / name, "wb")) for name in _ARRAYS}
        for name in ("bounds", "file_ends", "id_ends"):
            streams[name].write(bytes(8))  # each starts with 0
        entries = files = 0
        for first in range(0, file.rows, _ROWS_AT_ONCE):
            part = file.read(range(file.rows)[first : first + _ROWS_AT_ONCE])
            part.numbers[:, FILE] += files
            streams["bounds"].write((entries + part.bounds[1:]).astype(np.int64))
            streams["numbers"].write(part.numbers.tobytes())
            for name, ends, array in (
                ("files", "file_ends", part.files),
                ("ids", "id_ends", part.ids),
            ):
                content, offsets = Ragged.from_arrow(array)
                streams[ends].write(streams[name].tell() + offsets[1:])
                streams[name].write(content.tobytes())
            entries, files = entries + len(part.numbers), files + len(part.files)
