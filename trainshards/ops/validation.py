"""Sets some records aside for validation, by a hash of the seed and their place or content."""

import difflib
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from trainshards.core.arrays import Array, take_rows
from trainshards.core.chunk import Chunk, Origin
from trainshards.core.columns import METADATA, columns_of, ordinary_names
from trainshards.core.contents import ABSENT, field_hashes, row_hashes
from trainshards.core.errors import JobError
from trainshards.core.hashing import mixed
from trainshards.core.names import spelling_of
from trainshards.ops.held_out import HeldOut

VALIDATION = "validation"
BY_PLACE, BY_CONTENT, BY_TAIL = "place", "content", "tail"

_UNKNOWN_GROUP = (
    "Records of {} go on from the record before them, and their content does not show which "
    "belong together. So they would land in both splits.\n"
    "Set `split_by` to a field that they share, such as the id of their dialog."
)


@dataclass(frozen=True)
class ValidationSplit:
    """`by` is one of the ways above, or a field.

    A place's path counts from `root`, so a data set that is moved keeps its split.
    """

    fraction: float
    seed: int
    splits: Sequence[str] | None
    by: str = BY_CONTENT
    root: str | None = field(default=None, compare=False)  # follows from the input
    held_out: HeldOut | None = field(default=None, compare=False)  # which only stops a job

    def rooted_in(self, paths: Sequence[str]) -> "ValidationSplit":
        """Takes the folder that the input's files share for the root."""
        if not any("/" in path for path in paths):
            return self
        folders = zip(*(path.split("/")[:-1] for path in paths), strict=False)
        shared = itertools.takewhile(lambda names: len(set(names)) == 1, folders)
        return replace(self, root="".join(f"{names[0]}/" for names in shared))

    def __call__(self, chunk: Chunk) -> Iterator[Chunk]:
        """Yields a chunk for each side, even if empty, unless there is nothing to set aside."""
        if self.held_out and chunk.split == "train":
            self.held_out.check(chunk)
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
            return self._parted(chunk, hashes / 2**64 < self.fraction)
        if self.by == BY_CONTENT:
            return self._parted(chunk, self._is_validation(self._of_content(chunk)))
        chunk = chunk.rejecting(self._of_field(chunk) == ABSENT, self._lacking)
        return self._parted(chunk, self._is_validation(self._of_field(chunk)))

    def _is_validation(self, hashes: Array) -> Array:
        seeded = mixed(mixed(hashes) ^ mixed(np.array([self.seed], np.uint64)))
        return seeded / 2**64 < self.fraction

    @staticmethod
    def _parted(chunk: Chunk, is_validation: Array) -> Iterator[Chunk]:
        sides = (np.flatnonzero(flags) for flags in (~is_validation, is_validation))
        train, validation = chunk.divided((take_rows(chunk.table, rows), rows) for rows in sides)
        yield train
        yield replace(validation, split=VALIDATION)

    @staticmethod
    def _of_content(chunk: Chunk) -> Array:
        """Hashes each record's group, or else its rows without what only tells their origin."""
        records = chunk.places.record_ordinals()
        if (groups := chunk.places.group_hashes) is not None:
            if (groups == ABSENT).any():
                place = chunk.places.reject(int(np.argmax(groups == ABSENT)), "")
                raise JobError(_UNKNOWN_GROUP.format(place.source))
            return groups[np.searchsorted(records, records)]
        numbered = {one.column for one in chunk.numbered}
        columns = [
            column
            for column in (columns_of(chunk.table) if chunk.table.num_rows else ())
            if not (column.is_auxiliary or column.name in numbered)
            and (column.role != METADATA or column.name in chunk.kept_content)
        ]
        hashes = row_hashes(chunk.table, columns)
        # A row that a mixture repeats at once looks like a record of two rows.
        hashes[1:][(hashes[1:] == hashes[:-1]) & (records[1:] == records[:-1])] = 0
        totals = np.zeros(len(records), np.uint64)
        np.add.at(totals, records, hashes)
        return totals[records]

    def _of_field(self, chunk: Chunk) -> Array:
        if not chunk.table.num_rows:
            return np.empty(0, np.uint64)
        if column := spelling_of(self.by, chunk.table.column_names):
            records = chunk.places.record_ordinals()
            return field_hashes(chunk.table[column])[np.searchsorted(records, records)]
        if chunk.places.split_hashes is None:
            names = ", ".join(ordinary_names(chunk.table))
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
