"""Sets some records aside for validation, by a hash of the seed and their place or content."""

import difflib
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from trainshards.core.arrays import Array, take_rows
from trainshards.core.chunk import Chunk, Origin
from trainshards.core.columns import METADATA, columns_of, is_auxiliary
from trainshards.core.contents import ABSENT, field_hashes, row_hashes
from trainshards.core.errors import JobError
from trainshards.core.hashing import mixed

VALIDATION = "validation"
BY_PLACE, BY_CONTENT, BY_TAIL = "place", "content", "tail"


@dataclass(frozen=True)
class ValidationSplit:
    """`by` is one of the ways above, or a field.

    A place's path counts from `root`, so a data set that is moved keeps its split.
    """

    fraction: float
    seed: int
    splits: Sequence[str] | None
    by: str = BY_PLACE
    root: str | None = field(default=None, compare=False)  # follows from the input

    def rooted_in(self, paths: Sequence[str]) -> "ValidationSplit":
        """Takes the folder that the input's files share for the root."""
        if not any("/" in path for path in paths):
            return self
        folders = zip(*(path.split("/")[:-1] for path in paths), strict=False)
        shared = itertools.takewhile(lambda names: len(set(names)) == 1, folders)
        return replace(self, root="".join(f"{names[0]}/" for names in shared))

    def __call__(self, chunk: Chunk) -> Iterator[Chunk]:
        """Yields a chunk for each side, even if empty, unless there is nothing to set aside."""
        if chunk.split == VALIDATION or not self.fraction:
            yield chunk
            return
        if self.splits is not None and chunk.split not in self.splits:
            yield chunk.noting(f"The split {chunk.split!r} gives no records to validation.")
            return
        if not chunk.places.are_whole:
            raise JobError(
                "SplitValidation must come before the step that joins or windows records."
            )
        yield from self._sides(chunk)

    def _sides(self, chunk: Chunk) -> Iterator[Chunk]:
        if self.by == BY_PLACE:
            places = chunk.places
            keys = np.array([self._key(origin) for origin in places.origins], np.uint64)
            hashes = mixed(keys[places.origin_ids] ^ mixed(places.positions.astype(np.uint64)))
        else:
            if self.by != BY_CONTENT:
                is_absent = self._of_field(chunk) == ABSENT
                chunk = chunk.rejecting(is_absent, self._lacking)
            own = self._of_content(chunk) if self.by == BY_CONTENT else self._of_field(chunk)
            hashes = mixed(mixed(own) ^ mixed(np.array([self.seed], np.uint64)))
        is_validation = hashes / 2**64 < self.fraction
        sides = (np.flatnonzero(flags) for flags in (~is_validation, is_validation))
        train, validation = chunk.divided((take_rows(chunk.table, rows), rows) for rows in sides)
        yield train
        yield replace(validation, split=VALIDATION)

    @staticmethod
    def _of_content(chunk: Chunk) -> Array:
        """Leaves out what only tells where a record is from. All its rows count together."""
        numbered = {one.column for one in chunk.numbered}
        columns = [
            column
            for column in (columns_of(chunk.table) if chunk.table.num_rows else ())
            if not (is_auxiliary(column.name) or column.role == METADATA or column.name in numbered)
        ]
        records = chunk.places.record_ordinals()
        totals = np.zeros(len(records), np.uint64)
        np.add.at(totals, records, row_hashes(chunk.table, columns))
        return totals[records]

    def _of_field(self, chunk: Chunk) -> Array:
        if not chunk.table.num_rows:
            return np.empty(0, np.uint64)
        if self.by in chunk.table.column_names:
            records = chunk.places.record_ordinals()
            return field_hashes(chunk.table[self.by])[np.searchsorted(records, records)]
        if chunk.places.split_hashes is None:
            names = ", ".join(name for name in chunk.table.column_names if not is_auxiliary(name))
            raise JobError(f"There is no column {self.by!r} to split by. The rows have: {names}.")
        return chunk.places.split_hashes

    @property
    def _lacking(self) -> str:
        meant = difflib.get_close_matches(self.by, (BY_PLACE, BY_CONTENT, BY_TAIL), 1, 0.8)
        hint = f"; did you mean {meant[0]}?" if meant else ""
        return f"the record has no field {self.by!r} to split by{hint}"

    def _key(self, origin: Origin) -> int:
        # A lone database is named by its folder, which is the root itself.
        root, path = self.root, origin.path
        name = path.removeprefix(root) if root is not None and path.startswith(root) else ""
        text = f"{self.seed} {origin.start} {name}".encode(errors="backslashreplace")
        return int.from_bytes(hashlib.sha256(text).digest()[:8], "little")
