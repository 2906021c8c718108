"""Reads the rows of an Arrow file as records."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa

from trainshards.formats.arrow import arrow_batches
from trainshards.inputs.records.kinds import RecordFile
from trainshards.inputs.records.parser import (
    Found,
    Parser,
    columns_to_keep,
    columns_to_read,
    id_columns,
)
from trainshards.storage.compression import read_blocks

_ROWS_AT_ONCE = 64  # few, since a dictionary may repeat a long text in each


def arrow_records(
    source: RecordFile, file: BinaryIO, parser: Parser, also: str | None, keep: Sequence[str]
) -> Iterator[Found]:
    """Unpacks a compressed file first."""

    # Kept columns add nothing to a record's size, which decides where chunks end and so the order.
    sized: list[str] = []

    def columns(schema: pa.Schema) -> list[str]:
        sized[:] = dict.fromkeys([*columns_to_read(parser, schema, also), *id_columns(schema)])
        return list(dict.fromkeys([*sized, *columns_to_keep(keep, schema)]))

    path, number = source.file.path, 0
    with ExitStack() as held:
        name = getattr(file, "name", None)
        if source.compression:
            unpacked = held.enter_context(tempfile.NamedTemporaryFile())
            unpacked.writelines(read_blocks(file, path, source.compression))
            unpacked.flush()
            name = unpacked.name
        # A map costs no memory, however large the file's batches are.
        is_local = isinstance(name, str | Path) and "://" not in str(name)
        stream = held.enter_context(pa.memory_map(os.fsencode(str(name)))) if is_local else file
        for batch in arrow_batches(stream, path, columns):
            as_record = parser.from_columns(batch.schema)
            for start in range(0, batch.num_rows, _ROWS_AT_ONCE):
                rows = batch.slice(start, _ROWS_AT_ONCE)
                usual = (rows.select(sized) if keep else rows).nbytes // rows.num_rows
                for row in rows.to_pylist():
                    number += 1
                    cells = map(row.get, sized)
                    texts = (len(cell) for cell in cells if isinstance(cell, str | bytes))
                    yield number, as_record(row), max(usual, sum(texts))
