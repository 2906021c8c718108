"""Finds the records that the job will lose after deduplication, so that none serves as a twin.

A later step may reject a record, as for its length, and take its near copy. So the first pass tries
those steps and the sink's checks, and keeps nothing of that but which records they lose. For the
usual steps on documents, a quick look picks the few records that need trying.

Our own steps judge each record by itself, so the trial foresees what they do. A user's step may go
by the other records too, or by chance. So behind one, the second pass is checked against the trial.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter

import numpy as np
import pyarrow.compute as pc

from trainshards.cleaning.filter import Verdict
from trainshards.cleaning.staged_verdicts import load_verdict, save_verdict
from trainshards.core.arrays import Array, holds_null, numbers_in, take_rows
from trainshards.core.chunk import Chunk, ChunkFunction, OwnedCount, Reject, apply_all, with_ends
from trainshards.core.columns import METADATA, columns_of
from trainshards.core.errors import JobError
from trainshards.core.origins import FILE, POSITION
from trainshards.inputs.places import place_of
from trainshards.ops.columns import Selection
from trainshards.ops.fit import Fit
from trainshards.ops.pad import Pad
from trainshards.ops.tokenize import Tokenization
from trainshards.ops.user.step import UserStep
from trainshards.ops.validation import ValidationSplit
from trainshards.sink.staging.checks import writable_part
from trainshards.sink.target import Target
from trainshards.tasks.chat.laying_out import TextLayout
from trainshards.tasks.code import LanguageTag
from trainshards.tasks.corpus import WordCount

# These reject only for what `_odd_rows` flags, or for what their own `may_reject` does.
_HARMLESS = (Fit, LanguageTag, Pad, Selection, TextLayout, WordCount)
_FORESEEING = (Tokenization, ValidationSplit)

_TWO_JOBS = (
    "If it must come after, deduplicate in a job of its own first, such as `beam-jobs clean`, and "
    "read that output here."
)


@dataclass(frozen=True)
class Trial:
    """What comes after deduplication.

    Attributes:
        paths: The steps on each path to the sink, by the numbers of their nodes.
        output: The sink's target.
        name_for: Names the verdict about a chunk.
    """

    paths: Mapping[tuple[int, ...], Sequence[ChunkFunction]]
    output: Target
    name_for: Callable[[Chunk], str]

    def lost_records(self, chunk: Chunk) -> Array:
        """Flags each of a chunk's records that would be rejected or dropped on every path."""
        return np.asarray(np.all([self._lost_on(path, chunk) for path in self.paths], axis=0))

    def followed(self, path: tuple[int, ...], chunk: Chunk, kept: Chunk) -> Iterator[Chunk]:
        """Takes what deduplication has `kept` of a chunk through the steps of a path.

        Raises JobError if they lose other records than they did in the trial.
        """
        pieces = _through(kept, self.paths[path])
        if not (self._users_steps(path) and chunk.table.num_rows):
            yield from pieces
            return
        foreseen = self._lost_on(path, chunk) | _flags(chunk, kept.dropped)
        losses: list[Reject] = []
        for _, piece, is_last in with_ends(pieces):
            losses += self._losses(piece, ())
            # Before the last piece is staged, or the next run would resume beyond the chunk.
            if is_last and len(odd := np.flatnonzero(_flags(chunk, losses) != foreseen)):
                record = chunk.places.reject(chunk.places.first_rows()[odd[0]], "")
                raise JobError(
                    f"A step after Deduplicate kept {place_of(record, chunk.places)} in only one "
                    "of the two passes, so a text could be lost with all its copies.\n"
                    "In place of chance, use a hash of the record. Put a step that goes by other "
                    "rows before Deduplicate. Those after it are "
                    f"{', '.join(self._users_steps(path))}. {_TWO_JOBS}"
                )
            yield piece

    def _users_steps(self, path: tuple[int, ...]) -> list[str]:
        return [repr(step.name) for step in self.paths[path] if isinstance(step, UserStep)]

    def _lost_on(self, path: tuple[int, ...], chunk: Chunk) -> Array:
        """Flags the records that one path loses. If a user's step is on it, that is staged."""
        losses = self._losses(replace(chunk, rejects=(), dropped=()), self.paths[path])
        if not self._users_steps(path):
            return _flags(chunk, losses)
        name = "-".join(map(str, [self.name_for(chunk), *path]))
        if staged := load_verdict(self.output, name):
            return np.array(staged.fields["lost"], bool)
        is_lost = _flags(chunk, losses)
        save_verdict(self.output, name, Verdict(fields={"lost": is_lost.tolist()}))
        return is_lost

    def _losses(self, chunk: Chunk, steps: Sequence[ChunkFunction]) -> Iterator[Reject]:
        """Yields the entry of each record that the steps or the sink lose."""
        if chunk.table.num_rows and all(isinstance(one, _HARMLESS + _FORESEEING) for one in steps):
            chunk = _suspects(chunk, steps)
        if steps and chunk.table.num_rows:
            for piece in _through(chunk, steps[:1]):
                yield from self._losses(piece, steps[1:])
        else:
            chunk = writable_part(chunk, self.output)
            yield from (*chunk.rejects, *chunk.dropped)


def _through(chunk: Chunk, steps: Sequence[ChunkFunction]) -> Iterator[Chunk]:
    """Applies steps. Raises JobError if a user's step loses a part of packed or windowed rows.

    No list names the records in such a row, and they are others once the duplicates are gone.
    """
    if not steps:
        yield chunk
        return
    step = steps[0]
    for made in apply_all(chunk, [step]):
        if isinstance(step, UserStep) and not chunk.places.are_whole:
            filtered = OwnedCount("step", step.name, "rows_filtered")
            if made.counts[filtered] or _records_in(made) < _records_in(chunk):
                raise JobError(
                    f"The step {step.name!r} removes packed or windowed rows, or records from "
                    "them, after Deduplicate. So a text could be lost with all its copies.\n"
                    f"Put it before the step that joins or windows the records. {_TWO_JOBS}"
                )
        yield from _through(made, steps[1:])


def _records_in(chunk: Chunk) -> int:
    origins = chunk.places.row_origins()
    files, positions = origins.numbers[:, FILE], origins.numbers[:, POSITION]
    return len(np.unique(positions * len(origins.files) + files))


def _flags(chunk: Chunk, entries: Iterable[Reject]) -> Array:
    """Flags each of a chunk's records that has one of these entries."""
    listed = set(map(attrgetter("source", "position"), entries))
    places, rows = chunk.places, chunk.places.first_rows()
    numbers = [position for _, position in listed if isinstance(position, int)]
    is_listed = np.isin(places.positions[rows], numbers)
    own = places.entries(rows[is_listed], "")  # another file may have that position too
    is_listed[is_listed.copy()] = [(one.source, one.position) in listed for one in own]
    return is_listed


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
