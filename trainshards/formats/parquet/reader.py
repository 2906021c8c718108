"""Reads a Parquet file as a shard."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from trainshards.core.arrays import Array, offsets_of, take_rows
from trainshards.core.profile import narrow_and_profile
from trainshards.core.spellings import plain_table, respelled
from trainshards.formats.base import Reader, take_from_parts
from trainshards.formats.parquet.decoding import Decoder, errors_explained
from trainshards.storage import mapped

_BATCH_BYTES = 2**20


class ParquetReader(Reader):
    """Parquet cannot give one row, so `take` keeps the row groups that it has decoded."""

    def __init__(self, path: Path) -> None:
        import pyarrow.parquet as pq

        self._path = str(path)
        with errors_explained(self._path):
            source = pa.BufferReader(mapped(path))
            self._file = pq.ParquetFile(source, pre_buffer=False, page_checksum_verification=True)
            self._decoder = Decoder(self._file, pa.BufferReader(mapped(path)))
        groups = [self._file.metadata.row_group(i) for i in range(self._file.num_row_groups)]
        self._starts = offsets_of([group.num_rows for group in groups])
        self._row_bytes = [1 + group.total_byte_size // max(1, group.num_rows) for group in groups]
        self._decoded: dict[int, pa.Table] = {}
        self.rows = int(self._starts[-1])

    def check_pages(self) -> None:
        """Raises JobError if reading in order would not stay within the usual memory."""
        self._decoder.check_pages(self._path, range(self._file.num_row_groups))

    def sizes(self) -> Array:
        """Gives each row the average of its row group, as it is encoded."""
        return np.repeat(self._row_bytes, np.diff(self._starts))

    def cuts(self) -> Array:
        """The starts of the row groups."""
        return self._starts

    def take(self, indices: Array) -> pa.Table:
        """Raises JobError for a column that shards cannot hold."""
        return take_from_parts(self._starts, indices, self._take_from_group)

    def _take_from_group(self, group: int, indices: Array) -> pa.Table:
        if group not in self._decoded:
            rows = range(self._starts[group], self._starts[group + 1])
            table = pa.concat_tables(self.tables(rows))
            self._decoded[group] = narrow_and_profile(plain_table(table, self._path))[0]
        return take_rows(self._decoded[group], indices)

    def tables(self, rows: range | None = None) -> Iterator[pa.Table]:
        """Decodes each row group from its start."""
        rows = range(self.rows) if rows is None else rows
        for group, (start, stop) in enumerate(itertools.pairwise(self._starts.tolist())):
            if max(start, rows.start) >= min(stop, rows.stop):
                continue
            step = min(4096, 1 + _BATCH_BYTES // self._row_bytes[group])
            with errors_explained(self._path):
                for batch in self._decoder.batches(group, step):
                    first, last = max(rows.start - start, 0), min(rows.stop - start, len(batch))
                    if first < last:
                        yield respelled(pa.Table.from_batches([batch.slice(first, last - first)]))
                    start += len(batch)
