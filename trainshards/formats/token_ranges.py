"""Reads files that hold nothing but tokens, one row after another: mapped, or from a store."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from trainshards.core.arrays import Array, Ragged, gather_ranges, offsets_of
from trainshards.core.columns import Column, make_table, token_column
from trainshards.core.errors import DamagedFileError
from trainshards.formats.base import Reader, Spans
from trainshards.storage.cached_file import CachedFile


def only_column(columns: Sequence[Column] | None) -> Column:
    """The column of a format that holds just one. Without a schema, it is named `input_ids`."""
    return columns[0] if columns else token_column("input_ids")


class MappedTokens(Reader):
    """Takes the rows of each column, as views of mapped files. Tokens keep their stored type.

    `paths` names each column's file, in which the tokens start after `header_bytes`.
    """

    def __init__(
        self, lists: dict[Column, Ragged], paths: list[str], header_bytes: int = 0
    ) -> None:
        self.lists, self._paths, self._header_bytes = lists, paths, header_bytes
        self.rows = _row_count([rows.offsets for rows in lists.values()], min(paths))

    def sizes(self) -> Array:
        """Adds up all columns."""
        sizes = [8 + rows.lengths * rows.values.itemsize for rows in self.lists.values()]
        return np.sum(sizes, axis=0)

    def lengths_of(self, column: str) -> Array:
        """Goes by the index."""
        return next(rows.lengths for one, rows in self.lists.items() if one.name == column)

    def cells(self, indices: list[int]) -> dict[str, list[Any]]:
        """Gives views of the files."""
        return {column.name: rows.views(indices) for column, rows in self.lists.items()}

    def take(self, indices: Array) -> pa.Table:
        """Copies the rows."""
        arrays = {}
        for column, (tokens, offsets) in self.lists.items():
            starts = offsets[indices]
            arrays[column] = gather_ranges(tokens, starts, offsets[indices + 1] - starts).to_arrow()
        return make_table(arrays)

    def spans(self, indices: Array) -> Spans:
        """One for each row, in each column's file."""
        spans = {}
        for path, (tokens, offsets) in zip(self._paths, self.lists.values(), strict=True):
            starts, stops = self._header_bytes + offsets[[indices, indices + 1]] * tokens.itemsize
            spans[path] = starts, stops
        return spans


class TokenFile(NamedTuple):
    """Row i is the bytes from `bounds[i]` to `bounds[i + 1]`."""

    data: CachedFile
    dtype: np.dtype[Any]
    bounds: Array

    @classmethod
    def of(cls, data: CachedFile, dtype: Any, lengths: Array, header_bytes: int = 0) -> "TokenFile":
        """Raises DamagedFileError unless rows of these lengths fill the file."""
        bounds = header_bytes + offsets_of(lengths) * np.dtype(dtype).itemsize
        if bounds[-1] != data.file.size:
            problem = f"it has {data.file.size:,} bytes, and its index describes {bounds[-1]:,}"
            raise DamagedFileError.at(data.file.path, problem)
        return cls(data, np.dtype(dtype), bounds)


class TokenRanges(Reader):
    """Fetches rows from an object store. It takes a file for each column."""

    def __init__(self, files: dict[Column, TokenFile]) -> None:
        self._files = files
        path = min(file.data.file.path for file in files.values())
        self.rows = _row_count([file.bounds for file in files.values()], path)

    def sizes(self) -> Array:
        """Adds up all columns, with tokens in their stored type."""
        return np.sum([8 + np.diff(file.bounds) for file in self._files.values()], axis=0)

    def lengths_of(self, column: str) -> Array:
        """Goes by the index."""
        (file,) = (file for one, file in self._files.items() if one.name == column)
        return np.diff(file.bounds) // file.dtype.itemsize

    def cells(self, indices: list[int]) -> dict[str, list[Any]]:
        """Leaves the tokens in their stored type."""
        cells = {}
        for column, (data, dtype, bounds) in self._files.items():
            spans = [range(bounds.data[row], bounds.data[row + 1]) for row in indices]
            cells[column.name] = [np.frombuffer(content, dtype) for content in data.read(spans)]
        return cells

    def take(self, indices: Array) -> pa.Table:
        """Leaves the tokens in their stored type."""
        cells = self.cells(indices.tolist())
        return make_table({c: Ragged.from_rows(cells[c.name]).to_arrow() for c in self._files})

    def extents(self, rows: range) -> list[tuple[CachedFile, range]]:
        """One for each column."""
        files = self._files.values()
        return [(data, range(bounds[rows.start], bounds[rows.stop])) for data, _, bounds in files]


def _row_count(bounds: list[Array], path: str) -> int:
    count, *others = {len(own) - 1 for own in bounds}
    if others:
        raise DamagedFileError.at(path, "its columns differ in rows")
    return count
