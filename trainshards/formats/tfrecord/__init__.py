"""TFRecord files of tf.train.Example, without TensorFlow. Arrays are flat lists."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from trainshards.core.arrays import Array, numbers_in
from trainshards.core.chunk import Chunk
from trainshards.core.columns import Column, columns_of
from trainshards.core.errors import DamagedFileError, JobError
from trainshards.core.stats import TableStats
from trainshards.formats.base import Format, Reader, Shard, batches_of, foreign_layout
from trainshards.formats.shard_files import ShardFolder
from trainshards.formats.tfrecord import framing
from trainshards.formats.tfrecord.columns import FeatureCounts, decode_columns, encode_examples
from trainshards.formats.tfrecord.features import Features, find_features
from trainshards.storage import mapped
from trainshards.storage.decoding import compression_of
from trainshards.storage.files import InputFile

_SAMPLE_ROWS = 1000


class TFRecord(Format):
    """Holds numbers as int64 or float32, and strings as bytes."""

    name = "tfrecord"
    writes_early = True
    may_be_compressed = True

    def screen(self, chunk: Chunk) -> Chunk:
        """Rejects no row, but raises JobError if 32 bits would round a 64-bit float."""
        for column in columns_of(chunk.table):
            if column.dtype == "float64":
                values = numbers_in(chunk.table[column.name]).values
                with np.errstate(over="ignore"):
                    is_exact = np.array_equal(values, values.astype(np.float32), equal_nan=True)
                if not is_exact:
                    raise JobError(
                        f"TFRecord holds 32-bit floats, which would round column {column.name!r}.\n"
                        "Choose another format, such as parquet. "
                        "RoundFloats, or `float32` in a conversion, rounds."
                    )
        return chunk

    def check(self, stats: TableStats) -> None:
        """Raises JobError for an integer that int64 cannot hold."""
        for entry in stats.by_column:
            if entry.high >= 2**63:
                raise JobError(
                    f"TFRecord cannot hold {entry.high}, in column {entry.column.name!r}."
                )

    def write(self, folder: ShardFolder, shard: Shard, tables: Iterable[pa.Table]) -> None:
        """Writes one uncompressed file, with each record's features sorted by name."""
        with folder.create(f"{shard.stem}.tfrecord") as file:
            for batch in batches_of(tables, 2**21):
                file.write(framing.framed(encode_examples(batch, shard.stats.columns)))

    def open(self, files: Sequence[Path], columns: Sequence[Column] | None = None) -> Reader:
        """Opens an uncompressed file. Without a schema, the first records give the columns."""
        return _TFRecordReader(files[0], columns)

    def recognizes(self, head: bytes) -> bool:
        """Looks for a record's length with its correct checksum, as there is no magic number."""
        return framing.starts_with_frame(head)

    def is_likely(self, file: InputFile, head: bytes) -> bool:
        """Also tries zlib. Raises DamagedFileError if the file seems to have a damaged start."""
        return framing.as_tfrecord(file) is not None


class _TFRecordReader(Reader):
    def __init__(self, path: Path, columns: Sequence[Column] | None) -> None:
        self._path, self._data = str(path), mapped(path)
        self._is_foreign, head = not columns, bytes(self._data[:32])
        is_packed = compression_of(head) or head.startswith(b"x")  # or zlib
        if self._is_foreign and is_packed and not framing.starts_with_frame(head):
            raise foreign_layout(self._path, "uncompressed records")
        self._bounds = framing.frame_bounds(self._data, self._path)
        if self._bounds[-1] != len(self._data):
            raise framing.cut_short(self._path, int(self._bounds[-1]))
        self.rows = len(self._bounds) - 1
        self._columns = columns or self._inferred_columns()

    def sizes(self) -> Array:
        return np.diff(self._bounds)

    def take(self, indices: Array) -> pa.Table:
        table, reasons = decode_columns(self._features(indices), self._columns, allow_others=False)
        if reasons and self._is_foreign:
            raise foreign_layout(self._path, "examples with like features")
        if reasons:
            row, reason = next(iter(reasons.items()))
            raise DamagedFileError.at(self._path, reason, int(self._bounds[indices[row]]))
        return table

    def _inferred_columns(self) -> list[Column]:
        counts = FeatureCounts()
        counts.add(self._features(np.arange(min(self.rows, _SAMPLE_ROWS))))
        return [counts.column(name) for name in counts.usual_names()]

    def _features(self, indices: Array) -> Features:
        starts = self._bounds[indices] + framing.HEADER
        stops = self._bounds[indices + 1] - framing.FOOTER
        framing.check_payloads(self._data, starts, stops, self._path)
        return find_features(self._data, starts, stops)
