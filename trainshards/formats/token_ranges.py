"""What the formats share whose data files hold nothing but token ids, one row after another."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from trainshards.core.arrays import Array, Ragged, gather_ranges, holds
from trainshards.core.columns import Column, make_table, token_column
from trainshards.core.errors import DamagedFileError, JobError
from trainshards.core.stats import ColumnStats, TableStats
from trainshards.formats.base import Format, Reader, Spans, without_lengths
from trainshards.storage import mapped
from trainshards.storage.cached_file import CachedFile
from trainshards.storage.files import InputFile

Stored = Path | CachedFile  # a local file, or an object that is read through the cache

_OTHER_FORMAT = "Choose another format, such as parquet, or select `columns`."


class TokenFormat(Format):
    """A format for lists of integers. By default it holds one column of them."""

    holds_only_ids = True

    def columns_among(self, columns: Sequence[Column]) -> list[Column]:
        """Leaves out the lengths of packed sequences, for which it has no place."""
        return without_lengths(super().columns_among(columns))

    def check(self, stats: TableStats) -> None:
        """Raises JobError unless there is exactly one ordinary column, of lists of integers."""
        entries = [entry for entry in stats.by_column if not entry.column.is_auxiliary]
        if len(entries) != 1:
            raise JobError(
                f"The format {self.name} holds one column, and these rows have {len(entries)}: "
                f"{', '.join(entry.column.name for entry in entries)}.\n{_OTHER_FORMAT}"
            )
        self.require_token_lists(entries)

    def claims(self, file: InputFile, head: bytes) -> bool:
        """Goes by whether all of a shard's files are there, since bare ids have no mark."""
        if own := self.files_beside(file.location):
            return all(path.is_file() for path in own)
        return self.recognizes(head)

    def require_token_lists(self, entries: Sequence[ColumnStats]) -> None:
        """Raises JobError unless each column is flat lists of integers that fit int64."""
        for entry in entries:
            column = entry.column
            if not (column.is_integer and len(column.shape) == 1 and entry.high < 2**63):
                raise JobError(
                    f"The format {self.name} holds only lists of integers, and column "
                    f"{column.name!r} is {column.describe()}.\n{_OTHER_FORMAT}"
                )

    def require_fit(self, entry: ColumnStats, dtype: str) -> None:
        """Raises JobError unless `dtype` can hold the column's ids."""
        if not holds(dtype, entry.low, entry.high):
            raise JobError(
                f"The format {self.name} holds {dtype} here, and column {entry.column.name!r} has "
                f"ids from {entry.low:,} to {entry.high:,}.\n"
                "Choose a tokenizer with a smaller vocabulary, or another format, such as megatron."
            )


def only_column(columns: Sequence[Column] | None) -> Column:
    """Gives the column of a format that holds just one. Without a schema, that is `input_ids`."""
    return columns[0] if columns else token_column("input_ids")


def path_of(file: Stored) -> str:
    """Gives the file's path or URL."""
    return str(file) if isinstance(file, Path) else file.file.path


def size_of(file: Stored) -> int:
    """Gives the file's size in bytes."""
    return file.stat().st_size if isinstance(file, Path) else file.file.size


def index_in(file: Stored) -> Array:
    """Gives all the bytes of a shard's index, by mapping or by fetching it."""
    return mapped(file) if isinstance(file, Path) else np.frombuffer(file.read_index(), np.uint8)


class TokenFile(NamedTuple):
    """One column's file, in which row i is the tokens from `offsets[i]` to `offsets[i + 1]`.

    Attributes:
        described_by: What the offsets were read from, in words for an error.
    """

    file: Stored
    dtype: Any
    offsets: Array
    described_by: str = "its index"
    header_bytes: int = 0

    def bytes_before(self, rows: Any) -> Any:
        """Gives the place in the file at which each of these rows starts."""
        return self.header_bytes + self.offsets[rows] * np.dtype(self.dtype).itemsize


class _Tokens(Reader):
    """Raises DamagedFileError unless the rows fill each file, and all files have equally many."""

    def __init__(self, files: dict[Column, TokenFile]) -> None:
        self.files = files
        self.rows = min(len(one.offsets) for one in files.values()) - 1
        for one in files.values():
            size, expected = size_of(one.file), one.bytes_before(-1)
            if size != expected:
                problem = f"it has {size:,} bytes, and {one.described_by} describes {expected:,}"
                raise DamagedFileError.at(path_of(one.file), problem)
            if len(one.offsets) != self.rows + 1:
                raise DamagedFileError.at(path_of(one.file), "its columns differ in rows")

    def sizes(self) -> Array:
        sizes = [8 + np.diff(one.bytes_before(slice(None))) for one in self.files.values()]
        return np.sum(sizes, axis=0)

    def lengths_of(self, column: str) -> Array:
        return next(np.diff(one.offsets) for own, one in self.files.items() if own.name == column)

    def spans(self, indices: Array) -> Spans:
        return {
            path_of(one.file): (one.bytes_before(indices), one.bytes_before(indices + 1))
            for one in self.files.values()
        }


class MappedTokens(_Tokens):
    """Reads rows from maps of local files. Tokens keep their stored type."""

    def __init__(self, files: dict[Column, TokenFile]) -> None:
        super().__init__(files)
        self.lists = {}
        for column, one in files.items():
            tokens = mapped(Path(path_of(one.file)))[one.header_bytes :].view(one.dtype)
            self.lists[column] = Ragged(tokens, one.offsets)

    def cells(self, indices: list[int]) -> dict[str, list[Any]]:
        """Gives the rows as views of the files, without a copy."""
        return {column.name: rows.views(indices) for column, rows in self.lists.items()}

    def take(self, indices: Array) -> pa.Table:
        """Copies the rows into a table."""
        arrays = {}
        for column, (tokens, offsets) in self.lists.items():
            starts = offsets[indices]
            arrays[column] = gather_ranges(tokens, starts, offsets[indices + 1] - starts).to_arrow()
        return make_table(arrays)


class _FetchedTokens(_Tokens):
    """Fetches rows from an object store. Tokens keep their stored type."""

    cuts_runs = True

    def __init__(self, files: dict[Column, TokenFile]) -> None:
        super().__init__(files)
        # A batch has few rows of each shard, and for those plain integers are faster than arrays.
        self._bounds = [
            (c.name, one, one.bytes_before(slice(None)).data) for c, one in files.items()
        ]

    def cells(self, indices: list[int]) -> dict[str, list[Any]]:
        cells = {}
        for name, one, bounds in self._bounds:
            assert isinstance(one.file, CachedFile)
            spans = [range(bounds[index], bounds[index + 1]) for index in indices]
            cells[name] = [np.frombuffer(row, one.dtype) for row in one.file.read(spans)]
        return cells

    def pieces_of(self, rows: range, parts: Mapping[str, list[Array]]) -> dict[str, list[Ragged]]:
        pieces = {}
        for column, one in self.files.items():
            offsets = one.offsets[rows.start : rows.stop + 1] - one.offsets[rows.start]
            tokens = [part.view(one.dtype) for part in parts[path_of(one.file)]]
            pieces[column.name] = list(_as_rows(offsets, tokens or [np.empty(0, one.dtype)]))
        return pieces

    def take(self, indices: Array) -> pa.Table:
        cells = self.cells(indices.tolist())
        return make_table({c: Ragged.from_rows(cells[c.name]).to_arrow() for c in self.files})


def _as_rows(offsets: Array, parts: list[Array]) -> Iterator[Ragged]:
    """Yields the rows of the parts, as if joined, in pieces. It copies only a row in several."""
    row, start, begun = 0, 0, list[Array]()
    for part in parts:
        stop = bisect_right(offsets.data, start + len(part)) - 1  # the rows before it end here
        bounds = offsets[row : stop + 1] - start
        if begun and row < stop:
            yield Ragged.from_matrix(np.concatenate([*begun, part[: bounds[1]]])[np.newaxis])
            bounds, begun = bounds[1:], []
        if len(bounds) > 1:
            yield Ragged(part[bounds[0] : bounds[-1]], bounds - bounds[0])
        if len(rest := part[max(0, bounds[-1]) :]):
            begun.append(rest)
        row, start = stop, start + len(part)


def token_reader(files: dict[Column, TokenFile]) -> Reader:
    """Opens a file for each column, wherever those files lie."""
    is_local = all(isinstance(one.file, Path) for one in files.values())
    return MappedTokens(files) if is_local else _FetchedTokens(files)
