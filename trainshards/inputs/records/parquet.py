"""Reads the rows of a Parquet file as records."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO

import pyarrow as pa

from trainshards.core.errors import BadRecordError, DamagedFileError
from trainshards.inputs.records.kinds import RecordFile
from trainshards.inputs.records.parser import NOT_UNICODE, Found
from trainshards.storage.compression import read_blocks

_BATCH_BYTES = 2**22


def parquet_records(
    source: RecordFile, file: BinaryIO, part: range | None, fields: Sequence[str]
) -> Iterator[Found]:
    """Reads the row groups in `part`, or all, and of their columns only `fields`."""
    with open_parquet(source, file) as parquet:
        groups = [parquet.metadata.row_group(i) for i in range(parquet.num_row_groups)]
        part = part or range(len(groups))
        names = parquet.schema_arrow.names
        # With none of the wanted fields, the reason for rejecting lists those that are there.
        wanted = [name for name in names if name in fields] or names
        number = sum(group.num_rows for group in groups[: part.start])
        for index in part:
            row_bytes = 1 + groups[index].total_byte_size // max(1, groups[index].num_rows)
            step = min(4096, 1 + _BATCH_BYTES // row_bytes)
            for batch in parquet.iter_batches(step, [index], wanted, use_threads=False):
                size = batch.nbytes // max(1, batch.num_rows)
                for row in _as_dicts(batch):
                    number += 1
                    yield number, row, size


@contextmanager
def open_parquet(source: RecordFile, file: BinaryIO) -> Iterator[Any]:
    """Unpacks a compressed file first. Arrow's errors in the block become DamagedFileError."""
    import pyarrow.parquet as pq

    path = source.file.path
    with tempfile.SpooledTemporaryFile(2**24) as unpacked:
        if source.compression:
            unpacked.writelines(read_blocks(file, path, source.compression))
        try:
            yield pq.ParquetFile(
                unpacked if source.compression else file,
                buffer_size=2**20,
                pre_buffer=False,
                page_checksum_verification=True,
            )
        except (pa.ArrowException, OSError) as error:
            if getattr(error, "errno", None) or isinstance(error, MemoryError):
                raise
            raise DamagedFileError.at(path, str(error).strip().rstrip(".")) from error


def _as_dicts(batch: pa.RecordBatch) -> list[Any]:
    try:
        return list(batch.to_pylist())
    except UnicodeDecodeError:
        if batch.num_rows == 1:
            return [BadRecordError(NOT_UNICODE)]
        return [row for i in range(batch.num_rows) for row in _as_dicts(batch.slice(i, 1))]
