"""Ranges of staged chunks, and how they are read."""

import functools
import hashlib
import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from trainshards import storage
from trainshards.core.arrays import Array, Ragged, numbers_in, offsets_of
from trainshards.core.chunk import Numbering
from trainshards.core.columns import concatenated, find_column, with_columns
from trainshards.sink.staging.chunks import load_rows
from trainshards.sink.target import Target
from trainshards.storage.locations import Location

T = TypeVar("T")
_PIECES_AT_ONCE = 256


class Piece(NamedTuple):
    """Rows `start` to `stop` of a staged chunk, before which `first_record` records were read."""

    chunk: str
    start: int
    stop: int
    first_record: int


@dataclass(frozen=True, eq=False)
class Pieces:
    """A list of pieces, packed into one NumPy array of records to take a quarter of the memory."""

    fields: Array

    @classmethod
    def of(cls, pieces: Sequence[Piece]) -> "Pieces":
        """Packs a list of pieces."""
        longest = max((len(piece.chunk) for piece in pieces), default=1)
        types = [f"S{longest}", "<i8", "<i8", "<i8"]
        return cls(np.array(pieces, list(zip(Piece._fields, types, strict=True))))

    def __len__(self) -> int:
        return len(self.fields)

    def __getitem__(self, index: int) -> Piece:
        chunk, *numbers = self.fields[index].item()
        return Piece(chunk.decode(), *numbers)

    def __iter__(self) -> Iterator[Piece]:
        return (self[index] for index in range(len(self)))

    @functools.cached_property
    def rows(self) -> Array:
        """The number of rows in each piece."""
        return self.fields["stop"] - self.fields["start"]

    def ranges(self, chunks: Array, starts: Array, stops: Array) -> list[Piece]:
        """Gives, for each i, the rows `starts[i]` to `stops[i]` of the chunk number `chunks[i]`."""
        bounds = zip(chunks.tolist(), starts.tolist(), stops.tolist(), strict=True)
        return [self[chunk]._replace(start=start, stop=stop) for chunk, start, stop in bounds]

    def after(self, records: int) -> "Pieces":
        """Gives the same pieces, with so many more records read before each."""
        fields = self.fields.copy()
        fields["first_record"] += records
        return Pieces(fields)

    def even_runs(self, count: int) -> Iterator[tuple[range, "Pieces"]]:
        """Cuts the rows, in order, into `count` runs that differ by one row at most."""
        before = offsets_of(self.rows)
        total = int(before[-1])
        for index in range(count):
            start, stop = total * index // count, total * (index + 1) // count
            first, last = np.searchsorted(before, [start, stop - 1], side="right") - 1
            run = self.fields[first : last + 1].copy()
            run["start"][0] += start - before[first]
            run["stop"][-1] -= before[last + 1] - stop
            yield range(start, stop), Pieces(run)


def load_piece(
    target: Target, columns: Sequence[str], numbered: Iterable[Numbering], piece: Piece
) -> pa.Table:
    """Reads these columns of a piece, and gives those that count records their final values."""
    table = load_rows(target, piece.chunk, piece.start, piece.stop).select(columns)
    for name, counts, first in numbered:
        if counts == "record" and name in table.column_names:
            own = numbers_in(table[name]).values.astype(np.int64)
            table = with_numbers(table, name, first + piece.first_record + own)
    return table


def with_numbers(table: pa.Table, name: str, numbers: Array) -> pa.Table:
    """Replaces a column that has one number for each row, alone or in a list."""
    column = find_column(table, name)
    if column.shape:
        return with_columns(table, {column: Ragged.from_matrix(numbers[:, np.newaxis]).to_arrow()})
    return with_columns(table, {column: pa.array(numbers)})


def joined(target: Target, load: Callable[[T], pa.Table], pieces: Sequence[T]) -> pa.Table:
    """Loads the pieces and joins them into one table.

    A loaded piece holds on to more of its file than its rows. So a long list is joined a few at a
    time, which lets that memory go.
    """
    if len(pieces) > _PIECES_AT_ONCE:
        starts = range(0, len(pieces), _PIECES_AT_ONCE)
        tables = [joined(target, load, pieces[start : start + _PIECES_AT_ONCE]) for start in starts]
    else:
        tables = storage.for_each(target.output, load, pieces)
    filled = [table for table in tables if table.num_rows]
    return concatenated(filled).combine_chunks() if filled else pa.table({})


def write_chunk_list(target: Target, chunks: Pieces) -> str:
    """Saves the list of a split's chunks in the staging folder, and gives the file's name.

    Every shuffled shard may need every chunk, and the list is too long to send with each task.
    """
    content = io.BytesIO()
    np.save(content, chunks.fields)
    name = f"chunks-{hashlib.sha256(content.getbuffer()).hexdigest()[:32]}.npy"
    target.save(target.staging / name, [content.getbuffer()])
    return name


@functools.lru_cache(2)
def read_chunk_list(path: Location) -> Pieces:
    """Reads what `write_chunk_list` wrote. Its name is a digest, so a cached list is not stale."""
    return Pieces(np.load(io.BytesIO(path.read_bytes())))
