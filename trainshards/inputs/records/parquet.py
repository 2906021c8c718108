"""Reads the rows of a Parquet file as records."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO

import pyarrow as pa

from trainshards.core.arrow_types import expanded_size, size_in_a_chunk
from trainshards.core.errors import BadRecordError
from trainshards.formats.parquet.decoding import Decoder, errors_explained
from trainshards.inputs.records.kinds import RecordFile
from trainshards.inputs.records.parser import (
    NOT_UNICODE,
    Found,
    Parser,
    columns_to_keep,
    columns_to_read,
    id_columns,
)
from trainshards.storage.compression import read_blocks

_BATCH_BYTES = 2**22


def parquet_records(
    source: RecordFile,
    file: BinaryIO,
    span: range | None,
    parser: Parser,
    also: str | None,
    keep: Sequence[str],
) -> Iterator[Found]:
    """Reads the row groups in `span`, or all, and of their columns those that are wanted."""
    with open_parquet(source, file) as (parquet, stream):
        groups = [parquet.metadata.row_group(i) for i in range(parquet.num_row_groups)]
        span = span or range(len(groups))
        wanted = columns_to_read(parser, parquet.schema_arrow, also)
        beside = [*id_columns(parquet.schema_arrow), *columns_to_keep(keep, parquet.schema_arrow)]
        # These add nothing to a record's size, which decides where chunks end and so the order.
        unsized = [name for name in dict.fromkeys(beside) if name not in wanted]
        number = sum(group.num_rows for group in groups[: span.start])
        decoder = Decoder(parquet, stream, [*wanted, *unsized])
        as_record = parser.from_columns(parquet.schema_arrow)
        decoder.check_pages(source.file.path, span)
        for index in span:
            row_bytes = 1 + groups[index].total_byte_size // max(1, groups[index].num_rows)
            step = min(4096, 1 + _BATCH_BYTES // row_bytes)
            for batch in decoder.batches(index, step):
                read = batch.drop_columns(unsized)
                size = size_in_a_chunk(read.nbytes, expanded_size(read)) // max(1, batch.num_rows)
                for row in _as_dicts(batch):
                    number += 1
                    yield number, as_record(row) if isinstance(row, dict) else row, size


@contextmanager
def open_parquet(source: RecordFile, file: BinaryIO) -> Iterator[tuple[Any, Any]]:
    """Yields the ParquetFile and its unpacked bytes. Arrow's errors become JobError."""
    import pyarrow.parquet as pq

    path = source.file.path
    with tempfile.SpooledTemporaryFile(2**24) as unpacked:
        if source.compression:
            unpacked.writelines(read_blocks(file, path, source.compression))
        stream = unpacked if source.compression else file
        options = {"buffer_size": 2**20, "pre_buffer": False, "page_checksum_verification": True}
        with errors_explained(path):
            yield pq.ParquetFile(stream, **options), stream


def _as_dicts(batch: pa.RecordBatch) -> list[Any]:
    try:
        return list(batch.to_pylist())
    except UnicodeDecodeError:
        if batch.num_rows == 1:
            return [BadRecordError(NOT_UNICODE)]
        return [row for i in range(batch.num_rows) for row in _as_dicts(batch.slice(i, 1))]
