"""Reads all of a Parquet shard in a random order, from a decoded copy on this machine's disk.

Each row would cost the decoding of its row group, unless all groups fit into the process's cache.
The copy is made once for all processes, and they map it.
"""

import functools
from pathlib import Path

import numpy as np
import pyarrow as pa

from trainshards import storage
from trainshards.core.arrays import Array, Ragged
from trainshards.formats.parquet import ParquetReader
from trainshards.formats.sections import Section
from trainshards.storage.files import kept_copy

_GROUPS_TO_A_THREAD, _THREADS = 4, 4
_NAME = "groups.arrows"


class UnpackedParquet(ParquetReader):
    """Reads what `reader` does. `identity` tells its file, as it is now, from any other."""

    def __init__(self, reader: ParquetReader, identity: str) -> None:
        vars(self).update(vars(reader))
        self._copy_identity = f"decoded {identity}"

    def lengths_of(self, column: str) -> Array:
        """Gives the length of each row's list."""
        parts = (Ragged.from_arrow(one.table[column]).lengths for one in self._sections.values())
        return np.concatenate([np.empty(0, np.int64), *parts])

    def _section(self, group: int) -> Section:
        return self._sections[group]

    @functools.cached_property
    def _sections(self) -> dict[int, Section]:
        size = int(self.sizes().sum())
        copy = kept_copy(self._copy_identity, size, self._unpack) / _NAME
        # Each group is a stream of its own, since each has its own narrowest types.
        file = pa.BufferReader(storage.mapped(copy))
        return {
            group: Section(pa.ipc.open_stream(file).read_all(), copies=False)
            for group in self._filled_groups
        }

    @property
    def _filled_groups(self) -> list[int]:
        return list(np.flatnonzero(np.diff(self._starts)).tolist())

    def _unpack(self, folder: Path) -> None:
        groups = self._filled_groups

        def decoded(places: slice) -> list[pa.Table]:
            reader = ParquetReader(self._source, self._declared)  # no two threads can share one
            return [reader._decoded(group).table for group in groups[places]]

        step = _GROUPS_TO_A_THREAD
        runs = (slice(start, start + step) for start in range(0, len(groups), step))
        with open(folder / _NAME, "wb") as file:
            for tables in storage.ahead(decoded, runs, _THREADS):
                for table in tables:
                    with pa.ipc.new_stream(file, table.schema) as writer:
                        writer.write_table(table)
