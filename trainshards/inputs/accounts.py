"""Notes what became of each record of a chunk: accepted, rejected or filtered."""

import array
from collections import Counter
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from trainshards.core.arrays import Array
from trainshards.core.chunk import Chunk, CountKey, Places, Reject
from trainshards.core.origins import SourceFile
from trainshards.core.reached import READ


class RecordAccount:
    """Gathers the places, rejects and counts for one chunk, while a reader makes its rows.

    Call `enter` for each file, then `accept`, `reject` or `drop` for each of its records.

    Attributes:
        record_ids: Empty, or for each accepted position the record's own id.
        split_hashes: Empty, or likewise the hash of the field that the records are split by.
        dropped: The sound records that were meant to give no row.
    """

    def __init__(self) -> None:
        self._origins: list[SourceFile] = []
        self._first_rows: list[int] = []
        self._positions = array.array("q")
        self._rejects: list[Reject] = []
        self.record_ids: list[int | str | None] = []
        self.split_hashes: list[int] = []
        self.dropped: list[Reject] = []
        self.accept = self._positions.append
        self.accept_all = self._positions.extend

    def enter(self, path: str, unit: str, start: int = 0) -> None:
        """Begins a file. Positions count `unit`s, such as lines, from the byte `start` on."""
        self._origins.append(SourceFile(path, unit, start))
        self._first_rows.append(len(self._positions))

    def accept_run(self, positions: Array) -> None:
        """Accepts all these positions."""
        self._positions.frombytes(positions.astype(np.int64).tobytes())

    def accept_files(self, paths: Sequence[str], unit: str) -> None:
        """Enters each of these files, and accepts its only record, which has no id."""
        self._origins += [SourceFile(path, unit) for path in paths]
        self._first_rows += range(len(self._positions), len(self._positions) + len(paths))
        self.accept_all([1] * len(paths))
        self.record_ids += [None] * len(paths)

    def reject(self, position: int | str, reason: str, id: int | str | None = None) -> None:
        """Notes a record that gave no row, in the file that was entered last."""
        path, unit, _ = self._origins[-1]
        self._rejects.append(Reject(path, unit, position, reason, id))

    def drop(self, position: int, reason: str, id: int | str | None) -> None:
        """Notes a sound record that is filtered out as it is read."""
        path, unit, _ = self._origins[-1]
        self.dropped.append(Reject(path, unit, position, reason, id, READ))

    def chunk(self, table: pa.Table) -> Chunk:
        """Makes the chunk. `table` has a row for each accepted position, which may repeat."""
        rows_per_origin = np.diff([*self._first_rows, len(self._positions)])
        origin_ids = np.repeat(np.arange(len(self._origins), dtype=np.int32), rows_per_origin)
        has_ids = self.record_ids.count(None) < len(self.record_ids)
        ids = np.array(self.record_ids, object) if has_ids else None
        positions = np.array(self._positions, np.int64)
        hashes = np.array(self.split_hashes, np.uint64) if self.split_hashes else None
        places = Places(self._origins, origin_ids, positions, record_ids=ids, split_hashes=hashes)
        accepted = int(np.count_nonzero(places.starts_record()))
        read = accepted + len(self._rejects) + len(self.dropped)
        chunk = Chunk(
            table, places, tuple(self._rejects), Counter[CountKey]({"records_read": read})
        )
        return chunk.dropping(self.dropped) if self.dropped else chunk
