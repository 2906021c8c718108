"""JSON Lines: an object for each row. Arrays are flat lists."""

import functools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from trainshards.core.arrays import Array, Ragged, contiguous, numbers_in
from trainshards.core.chunk import Chunk
from trainshards.core.columns import Column, columns_of, make_table
from trainshards.core.errors import DamagedFileError, JobError
from trainshards.core.rows import table_from_cells
from trainshards.core.stats import TableStats
from trainshards.core.whole_records import record_among
from trainshards.formats.base import Format, Reader, Shard, batches_of, foreign_layout
from trainshards.formats.shard_files import ShardFolder
from trainshards.storage import mapped

_SCAN_BYTES = 2**24
_SAMPLE_ROWS = 500


class JsonLines(Format):
    """Holds any column but bytes, in one shard by default. Whole records are written as is."""

    name = "jsonl"
    writes_early = True
    prefers_one_shard = True
    is_text = True
    may_be_compressed = True

    def screen(self, chunk: Chunk) -> Chunk:
        """Rejects the records that hold NaN or infinity."""
        for column in columns_of(chunk.table):
            if column.dtype.startswith("float"):
                rows = numbers_in(chunk.table[column.name])
                reason = f"{column.name!r} holds NaN or infinity, which JSON cannot hold"
                chunk = chunk.rejecting(rows.rows_with(~np.isfinite(rows.values)), reason)
        return chunk

    def check(self, stats: TableStats) -> None:
        """Raises JobError for a column of bytes."""
        for column in stats.columns:
            if column.dtype == "bytes":
                raise JobError(
                    f"JSON cannot hold column {column.name!r}, which is bytes.\n"
                    "Choose another format, such as parquet."
                )

    def write(self, folder: ShardFolder, shard: Shard, tables: Iterable[pa.Table]) -> None:
        """Writes one uncompressed file, with the keys in the order of the columns."""
        import orjson

        options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE
        with folder.create(f"{shard.stem}.jsonl") as file:
            for batch in batches_of(tables):
                if record := record_among(shard.stats.columns):
                    file.write(Ragged.from_arrow(batch[record.name]).values)
                    continue
                rows = self.objects(batch, shard.stats.columns)
                file.write(b"".join(orjson.dumps(row, option=options) for row in rows))

    def objects(self, table: pa.Table, columns: list[Column]) -> Iterator[dict[str, Any]]:
        """Gives the JSON object of each row. A subclass may write other keys."""
        names = [column.name for column in columns]
        cells = [_cells(column, contiguous(table[column.name])) for column in columns]
        return (dict(zip(names, row, strict=True)) for row in zip(*cells, strict=True))

    def recognizes(self, head: bytes) -> bool:
        """Looks for a line that starts an object. The first line may be a broken one."""
        return bool(re.search(rb'(?m)^\s*(\[\s*)?\{\s*"', head))

    def open(self, files: Sequence[Path], columns: Sequence[Column] | None = None) -> Reader:
        """Scans the file for line ends. Without a schema, the first rows give the types."""
        return _JsonLinesReader(files[0], columns)


def _cells(column: Column, array: pa.Array) -> list[Any]:
    if not (column.shape and column.is_integer):
        return array.cast(column.arrow_type).to_pylist()
    values, offsets = Ragged.from_arrow(array)
    return np.split(values.astype(column.dtype), offsets[1:-1])


class _JsonLinesReader(Reader):
    def __init__(self, path: Path, columns: Sequence[Column] | None) -> None:
        self._path, self._columns, self._data = path, columns, mapped(path)
        ends = [
            start + 1 + np.flatnonzero(self._data[start : start + _SCAN_BYTES] == ord("\n"))
            for start in range(0, len(self._data), _SCAN_BYTES)
        ]
        self._bounds = np.unique(np.concatenate([[0], *ends, [len(self._data)]]))
        if columns is None:  # a blank line joins the row before it
            is_blank = np.isin(self._data[self._bounds[:-1]], list(b"\r\n"))
            self._bounds = self._bounds[np.append(~is_blank, True)]
        self.rows = len(self._bounds) - 1

    def sizes(self) -> Array:
        return np.diff(self._bounds)

    def take(self, indices: Array) -> pa.Table:
        try:
            if record := record_among(self._columns or ()):
                lines = Ragged(self._data, self._bounds).to_binary().take(indices)
                return make_table({record: lines.cast(pa.string())})
            rows = self._rows(indices)
            if self._columns is None:
                return pa.Table.from_pylist(rows).select(self._schema.names).cast(self._schema)
            cells = [[row[column.name] for column in self._columns] for row in rows]
            return table_from_cells(self._columns, cells)
        except (
            ValueError,
            TypeError,
            LookupError,
            OverflowError,
            AttributeError,
            pa.ArrowException,
        ) as error:
            if self._columns is None:
                raise foreign_layout(str(self._path), "lines of like objects") from error
            problem = "a line near here is not a row of the schema"
            raise DamagedFileError.at(str(self._path), problem, self._bounds[indices[0]]) from error

    def _rows(self, indices: Array) -> list[Any]:
        spans = zip(self._bounds[indices].tolist(), self._bounds[indices + 1].tolist(), strict=True)
        return [json.loads(bytes(self._data[start:stop])) for start, stop in spans]

    @functools.cached_property
    def _schema(self) -> pa.Schema:
        """Infers one schema for all reads, so that a later 1.5 is never cut to an integer."""
        is_sampled = self._bounds[:-1][:_SAMPLE_ROWS] < _SCAN_BYTES
        return pa.Table.from_pylist(self._rows(np.flatnonzero(is_sampled))).schema
