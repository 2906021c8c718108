"""Reads a Parquet shard in a random order, from a decoded copy on this machine's disk.

Each row would cost the decoding of its row group, unless all groups fit into the process's cache.
The copy is made once for all processes, and they map it.
"""

import functools
import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from trainshards import storage
from trainshards.core.arrays import Array, Ragged
from trainshards.core.columns import Column
from trainshards.formats.parquet.reader import THREADS, ParquetReader, row_groups
from trainshards.formats.sections import Section, cells_from_sections
from trainshards.formats.token_ranges import Stored
from trainshards.storage.files import has_room_for, is_kept, kept_copy

_NAME = "groups.arrows"


class UnpackedParquet(ParquetReader):
    """Reads through the process's cache until a copy pays, or with `now` from the copy at once.

    `identity` tells its file, as it is now, from any other.
    """

    def __init__(self, file: Stored, declared: Sequence[Column], identity: str, now: bool) -> None:
        super().__init__(file, declared)
        self._copy_identity, self._uses_copy = f"decoded {identity}", now
        self._groups_decoded, self._has_tried = 0, now

    def cells(self, indices: list[int]) -> dict[str, list[Any]]:
        """Gives views of the copy, if that is in use."""
        if not self._has_tried and row_groups.is_too_small and self._does_copy_pay():
            self._has_tried = True
            with suppress(OSError):  # such as a quota; the cache gives the same rows, slowly
                self._uses_copy = bool(self._sections)
        if self._uses_copy:
            return cells_from_sections(self._starts.data, indices, self._sections.__getitem__)
        return super().cells(indices)

    def _does_copy_pay(self) -> bool:
        """A look at a few rows of each shard must not cost the decoding of them all."""
        is_read_much = self._groups_decoded > max(1, len(self._decoder.groups) // 4)
        if is_kept(self._copy_identity) or (is_read_much and has_room_for(self._wide_size)):
            return True
        if is_read_much:
            _warn_of_no_room()
        return False

    def _decoded(self, group: int) -> Section:
        self._groups_decoded += 1
        return super()._decoded(group)

    @property
    def _wide_size(self) -> int:
        return sum(map(self._size_of, self._filled_groups))

    def lengths_of(self, column: str) -> Array:
        """Gives the length of each row's list."""
        if not self._uses_copy:
            return super().lengths_of(column)
        parts = (Ragged.from_arrow(one.table[column]).lengths for one in self._sections.values())
        return np.concatenate([np.empty(0, np.int64), *parts])

    def _section(self, group: int) -> Section:
        return self._sections[group] if self._uses_copy else super()._section(group)

    @functools.cached_property
    def _sections(self) -> dict[int, Section]:
        copy = kept_copy(self._copy_identity, self._wide_size, self._unpack) / _NAME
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
        with open(folder / _NAME, "wb") as file:
            for section in storage.ahead(self._decoded, self._filled_groups, THREADS):
                with pa.ipc.new_stream(file, section.table.schema) as writer:
                    writer.write_table(section.table)


@functools.cache
def _warn_of_no_room() -> None:
    logging.getLogger(__name__).warning(
        "Shuffling this much Parquet is very slow, since TMPDIR lies in memory or lacks the room "
        "for a decoded copy. Set TMPDIR to a folder on a large disk, or give the sampler block_size"
    )
