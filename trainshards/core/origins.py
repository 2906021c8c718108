"""Where each sequence of some rows came from, and how that follows the rows through the steps."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainshards.core.arrays import Array, Ragged, offsets_of, ranks_within

FILE, POSITION, START, STOP, OFFSET = range(5)  # the columns of `RowOrigins.numbers`

ROW_END = 2**31 - 1  # as a STOP: the sequence goes on to the end of its row, wherever that is
NO_OFFSET = -1  # as an OFFSET: it is not known which of the record's tokens these are
NO_SPAN = -2  # as an OFFSET: it is only known that the sequence lies between START and STOP


class SourceFile(NamedTuple):
    """An input file, what its records' positions count, and the byte that they count from."""

    path: str
    unit: str
    start: int = 0

    def encoded(self) -> bytes:
        """Gives the form that an Arrow array holds. A path need not be valid Unicode."""
        return f"{self.start} {self.unit} {self.path}".encode(errors="surrogatepass")

    @classmethod
    def decoded(cls, content: bytes) -> "SourceFile":
        """Undoes `encoded`."""
        start, unit, path = content.decode(errors="surrogatepass").split(" ", 2)
        return cls(path, unit, int(start))

    @staticmethod
    def decoded_all(contents: pa.Array) -> tuple[pa.Array, pa.Array, Array]:
        """Undoes `encoded` for an array. Gives the paths as bytes, the units and the starts."""
        parts = pc.split_pattern(contents.cast(pa.binary()), " ", max_splits=2)
        starts, units, paths = (pc.list_element(parts, place) for place in range(3))
        return paths, units.cast(pa.string()), starts.cast(pa.int64()).to_numpy()


@dataclass(frozen=True)
class RowOrigins:
    """The origins of some rows. Each row has an entry for each of its sequences, in their order.

    Attributes:
        bounds: The entries of row i are those from `bounds[i]` to `bounds[i + 1]`.
        numbers: For each entry: its FILE, as an index into `files`, its record's POSITION, its
            START and STOP in the row, and the OFFSET of its first token among the record's.
        files: Encoded `SourceFile`s.
        ids: For each entry, its record's own id as JSON, which may be empty if it has none.
    """

    bounds: Array
    numbers: Array
    files: pa.LargeBinaryArray
    ids: pa.LargeBinaryArray

    @classmethod
    def of_records(
        cls, files: Sequence[SourceFile], file_numbers: Array, positions: Array, ids: Array | None
    ) -> "RowOrigins":
        """Describes rows that are each one whole record."""
        numbers = np.zeros((len(positions), 5), np.int64, order="F")  # it is used by columns
        numbers[:, FILE], numbers[:, POSITION], numbers[:, STOP] = file_numbers, positions, ROW_END
        encoded = pa.array([file.encoded() for file in files], pa.large_binary())
        return cls(np.arange(len(positions) + 1), numbers, encoded, _as_json(ids, len(positions)))

    @classmethod
    def unknown(cls, rows: int) -> "RowOrigins":
        """Describes rows of which nothing is known."""
        nothing = pa.array([], pa.large_binary())
        return cls(np.zeros(rows + 1, np.int64), np.empty((0, 5), np.int64), nothing, nothing)

    @classmethod
    def stacked(cls, parts: Sequence["RowOrigins"]) -> "RowOrigins":
        """Puts the rows of the parts one after the other, and keeps only the files in use."""
        numbers, files, file_count = [], [], 0
        for part in parts:
            own = part.numbers.copy()
            used, renumbered = np.unique(own[:, FILE], return_inverse=True)
            own[:, FILE] = file_count + renumbered
            numbers.append(own)
            files.append(part.files.take(used))
            file_count += len(used)
        bounds = offsets_of(np.concatenate([np.diff(part.bounds) for part in parts]))
        ids = pa.concat_arrays([part.ids for part in parts])
        return cls(bounds, np.concatenate(numbers), pa.concat_arrays(files), ids)

    @property
    def rows(self) -> Array:
        """The row of each entry."""
        return np.repeat(np.arange(len(self.bounds) - 1), np.diff(self.bounds))

    def take(self, rows: Array) -> "RowOrigins":
        """The origins of these rows."""
        return self._with_entries(self.bounds[rows], self.bounds[rows + 1])

    def cut(self, rows: Array, starts: Array, lengths: Array) -> "RowOrigins":
        """Makes a new row of each range: `lengths[i]` tokens of `rows[i]`, from `starts[i]` on."""
        # With the rows far apart on one line, a search finds the entries that a range overlaps.
        owners, wanted = self.rows << 32, rows.astype(np.int64) << 32
        firsts = np.searchsorted(owners + self.numbers[:, STOP], wanted + starts, side="right")
        stops = np.searchsorted(owners + self.numbers[:, START], wanted + starts + lengths)
        found = self._with_entries(firsts, np.where(lengths > 0, np.maximum(firsts, stops), firsts))
        numbers, new_rows = found.numbers, found.rows
        numbers[:, [START, STOP]] -= starts[new_rows, np.newaxis]
        lost_start = np.maximum(-numbers[:, START], 0)
        lost_end = np.maximum(numbers[:, STOP] - lengths[new_rows], 0)
        numbers[:, START] += lost_start
        numbers[:, STOP] -= lost_end
        numbers[:, OFFSET] += lost_start * (numbers[:, OFFSET] >= 0)
        # A sequence without a span may have been in the tokens that are cut off.
        is_sure = (numbers[:, OFFSET] != NO_SPAN) | (lost_start + lost_end == 0)
        if is_sure.all():
            return found
        bounds = offsets_of(is_sure)[found.bounds]
        return RowOrigins(bounds, numbers[is_sure], self.files, found.ids.filter(is_sure))

    def joined(self, lengths: Ragged) -> "RowOrigins":
        """Joins neighbouring rows. `lengths` has, for each new row, those of the old ones in it."""
        before = offsets_of(lengths.values)
        starts = before[:-1] - np.repeat(before[lengths.offsets[:-1]], lengths.lengths)
        numbers = self.numbers.copy()
        numbers[:, [START, STOP]] += starts[self.rows, np.newaxis]
        return replace(self, bounds=self.bounds[lengths.offsets], numbers=numbers)

    def rewritten(self, is_new: Array, lengths: Array | int = ROW_END) -> "RowOrigins":
        """Forgets what no longer holds once the flagged rows have other tokens, of these lengths.

        The only record of a row still fills it. Several may now lie anywhere in it.
        """
        rows, numbers = self.rows, self.numbers.copy()
        is_shared = np.diff(self.bounds) > 1
        changed = is_new[rows]
        numbers[changed, START] = 0
        numbers[changed, STOP] = np.where(is_shared, lengths, ROW_END)[rows[changed]]
        numbers[changed, OFFSET] = np.where(is_shared, NO_SPAN, NO_OFFSET)[rows[changed]]
        return replace(self, numbers=numbers)

    def _with_entries(self, firsts: Array, stops: Array) -> "RowOrigins":
        """Makes a row of each range of entries."""
        rows, ranks = ranks_within(stops - firsts)
        entries = firsts[rows] + ranks
        numbers = self.numbers.take(entries, axis=0)
        return RowOrigins(offsets_of(stops - firsts), numbers, self.files, self.ids.take(entries))


def _as_json(ids: Array | None, count: int) -> pa.LargeBinaryArray:
    """Encodes all the ids with one call. JSON escapes a line break, so that can part them."""
    if ids is None or not count:
        return pa.repeat(pa.scalar(b"", pa.large_binary()), count)
    lines = json.dumps(ids.tolist(), separators=("\n", ":"))[1:-1].encode()
    return pa.array(lines.split(b"\n"), pa.large_binary())
