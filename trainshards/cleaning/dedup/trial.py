"""Finds the records that the job will lose after deduplication, so that none serves as a twin.

A later step may reject a record, as for its length, and take its near copy. So the first pass tries
those steps and the sink's checks, and keeps nothing of that but which records they lose. For the
usual steps on documents, a quick look picks the few records that need trying.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow.compute as pc

from trainshards.core.arrays import Array, holds_null, numbers_in, take_rows
from trainshards.core.chunk import Chunk, ChunkFunction, apply_all
from trainshards.core.columns import METADATA, columns_of
from trainshards.ops.columns import Selection
from trainshards.ops.fit import Fit
from trainshards.ops.pad import Pad
from trainshards.ops.tokenize import Tokenization
from trainshards.ops.validation import ValidationSplit
from trainshards.sink.staging.checks import writable_part
from trainshards.sink.target import Target
from trainshards.tasks.chat.laying_out import TextLayout
from trainshards.tasks.code import LanguageTag
from trainshards.tasks.corpus import WordCount

# These reject only for what `_odd_rows` flags, or for what their own `may_reject` does.
_HARMLESS = (Fit, LanguageTag, Pad, Selection, TextLayout, WordCount)
_FORESEEING = (Tokenization, ValidationSplit)


@dataclass(frozen=True)
class Trial:
    """What comes after deduplication: the steps on each path to the sink, and the sink's target."""

    paths: Sequence[Sequence[ChunkFunction]]
    output: Target

    def lost_records(self, chunk: Chunk) -> Array:
        """Flags each of a chunk's records that would be rejected or dropped on every path."""
        fresh = replace(chunk, rejects=(), dropped=())
        lost = set.intersection(*(set(self._losses(fresh, steps)) for steps in self.paths))
        places, rows = chunk.places, chunk.places.first_rows()
        is_lost = np.isin(places.positions[rows], [position for _, position in lost])
        entries = places.entries(rows[is_lost], "")  # another file may have that position too
        is_lost[is_lost.copy()] = [(one.source, one.position) in lost for one in entries]
        return is_lost

    def _losses(
        self, chunk: Chunk, steps: Sequence[ChunkFunction]
    ) -> Iterator[tuple[str, int | str]]:
        """Yields the file and the position of each record that the steps or the sink lose."""
        if chunk.table.num_rows and all(isinstance(one, _HARMLESS + _FORESEEING) for one in steps):
            chunk = _suspects(chunk, steps)
        if steps and chunk.table.num_rows:
            for piece in apply_all(chunk, steps[:1]):
                yield from self._losses(piece, steps[1:])
        else:
            chunk = writable_part(chunk, self.output)
            yield from ((one.source, one.position) for one in (*chunk.rejects, *chunk.dropped))


def _suspects(chunk: Chunk, steps: Sequence[ChunkFunction]) -> Chunk:
    """Leaves out the records that are sure to pass the steps and the sink."""
    is_suspect = _odd_rows(chunk)
    for step in steps:
        if isinstance(step, _FORESEEING) and not is_suspect.all():
            is_suspect |= step.may_reject(chunk)
    if is_suspect.all():
        return chunk
    records = chunk.places.record_ordinals()
    rows = np.flatnonzero(np.isin(records, records[is_suspect]))
    return chunk.with_table(take_rows(chunk.table, rows), rows)


def _odd_rows(chunk: Chunk) -> Array:
    """Flags the rows that have ids already, or a value that some format cannot hold."""
    is_odd = np.zeros(chunk.table.num_rows, bool)
    for column in columns_of(chunk.table):
        values = chunk.table[column.name]
        if column.shape and column.role != METADATA:
            is_odd |= values.is_valid().to_numpy()  # tokenizing fills the others in
            continue
        is_odd |= holds_null(values)
        if column.shape:
            is_odd |= pc.list_value_length(values).fill_null(0).to_numpy() == 0
        if column.dtype.startswith("float"):
            whole = np.flatnonzero(~is_odd)
            numbers = numbers_in(values.take(whole))
            is_odd[whole] = numbers.rows_with(~np.isfinite(numbers.values))
    return is_odd
