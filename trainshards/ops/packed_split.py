"""Sets documents aside for validation when several of them share a row."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import pyarrow as pa

from trainshards.core.arrays import Ragged
from trainshards.core.chunk import Chunk
from trainshards.core.columns import SEQ_LENGTHS, Column, columns_of, with_columns, with_role
from trainshards.core.contents import row_hashes
from trainshards.core.sequences import ids_column
from trainshards.ops.alignment import aligned_columns
from trainshards.ops.pack import packed
from trainshards.ops.pad import padded_column
from trainshards.ops.unpack import Unpacking
from trainshards.ops.validation import ValidationSplit


@dataclass(frozen=True)
class PackedSplit(ValidationSplit):
    """Splits stored rows by content. Packed rows are taken apart, and each side is packed again.

    A split by whole rows would put a document and its copy on different sides.
    """

    unpacking: Unpacking = field(default=Unpacking(None, (), "sequences"), compare=False)

    def _sides(self, chunk: Chunk) -> Iterator[Chunk]:
        columns = columns_of(chunk.table) if chunk.table.num_rows else []
        has_lengths = bool(with_role(columns, SEQ_LENGTHS))
        if not (has_lengths or (columns and {"pack", "concat", "window"} & {*self.unpacking.fits})):
            yield from super()._sides(chunk)
            return
        ids = ids_column(chunk.table)
        width = int(Ragged.from_arrow(chunk.table[ids.name]).lengths.max())
        sequences = self.unpacking.sequences(chunk)
        if self.unpacking.earlier:
            self.unpacking.earlier.require_whole(
                Ragged.from_arrow(sequences.table[ids.name]),
                self.unpacking.eod_id,
                "the pieces of one document would land in both splits",
                "`validation_fraction`",
            )
        if not {"pack", "concat"} & {*self.unpacking.fits} and not has_lengths:
            yield from super()._sides(chunk)  # windows, of which each document gave one
            return
        is_validation = self._is_validation(row_hashes(sequences.table, [ids]))
        for side in self._parted(sequences, is_validation):
            yield _packed_again(side, ids, width, has_lengths) if side.table.num_rows else side


def _packed_again(sequences: Chunk, ids: Column, width: int, with_lengths: bool) -> Chunk:
    """Gives rows with the columns and the padding that the input's rows had."""
    chunk = packed(sequences, ids.name, width, keeps_labels=True)
    table = chunk.table if with_lengths else chunk.table.drop_columns("seq_lengths")
    padded: dict[Column, pa.Array] = {}
    for column in (ids, *aligned_columns(table, ids.name)) if ids.pad is not None else ():
        rows = Ragged.from_arrow(table[column.name])
        padded |= padded_column(column, rows.values, rows.offsets[:-1], rows.lengths, width)
    places = replace(chunk.places, are_pieces=False)
    return replace(chunk, table=with_columns(table, padded), places=places)
