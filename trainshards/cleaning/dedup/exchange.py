"""Hands tables from the tasks of one stage to those of the next, through files.

Beam's own shuffle would hold all of them in one process on this machine and on Dask. Files also
let a run resume: a task whose file is whole need not be done again.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from trainshards import storage
from trainshards.core.arrays import Array
from trainshards.core.errors import JobError
from trainshards.sink.staging.chunk_file import ChunkFile, ChunkFileBuilder, DamagedChunkError
from trainshards.sink.target import Target
from trainshards.storage.locations import Location

_AHEAD = 4


class Exchange:
    """A file for each task that sends, with a section for each task that receives."""

    def __init__(self, target: Target, name: str) -> None:
        self._target, self._folder = target, target.exchanges / name

    def has(self, sender: int) -> bool:
        """Whether an earlier run has written this sender's file, and that is undamaged."""
        try:
            for path in self._paths.get(sender, ()):
                ChunkFile(path).check()
        except DamagedChunkError:
            return False
        return sender in self._paths

    def send(self, sender: int, table: pa.Table, bounds: Array | Sequence[int]) -> None:
        """Saves a table, of which receiver i gets the rows from `bounds[i]` to `bounds[i + 1]`."""
        cuts = np.asarray(bounds, "<i8")
        sections = (table[a:b] for a, b in itertools.pairwise(np.unique(cuts).tolist()))
        file = ChunkFileBuilder(sections, [cuts.tobytes()])
        path = self._folder / f"{sender}-{file.name_ending}"
        self._target.save(path, file.buffers, durable=False)

    def receive(self, receiver: int, senders: range) -> Iterator[tuple[int, pa.Table]]:
        """Yields each sender that has rows for the receiver, with those rows, in order."""

        def section(sender: int) -> tuple[int, pa.Table | None]:
            if sender not in self._paths:
                raise JobError(f"A file in {self._folder} was lost. Run the command again.")
            file, bounds = _opened(self._paths[sender][0])
            start, stop = bounds[receiver : receiver + 2].tolist()
            return sender, file.rows(start, stop) if start < stop else None

        is_local = isinstance(self._folder, Path)
        found = map(section, senders) if is_local else storage.ahead(section, senders, _AHEAD)
        return ((sender, table) for sender, table in found if table is not None)

    @functools.cached_property
    def _paths(self) -> dict[int, list[Location]]:
        paths: dict[int, list[Location]] = {}
        for path in storage.children(self._folder):
            if (sender := path.name.partition("-")[0]).isdecimal():
                paths.setdefault(int(sender), []).append(path)
        return paths


@functools.lru_cache(1024)
def _opened(path: Location) -> tuple[ChunkFile, Array]:
    """Opens a file, and reads its bounds. Its name holds a checksum, so caching is safe."""
    file = ChunkFile(path)
    return file, np.frombuffer(file.note(1), "<i8")
