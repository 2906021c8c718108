"""Sets some records aside for validation, by a hash of the seed and their place."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from trainshards.core.arrays import Array, take_rows
from trainshards.core.chunk import Chunk, Origin
from trainshards.core.errors import JobError
from trainshards.core.hashing import mixed

VALIDATION = "validation"


@dataclass(frozen=True)
class ValidationSplit:
    """Paths count from `root`, so a data set that is moved keeps its split."""

    fraction: float
    seed: int
    splits: Sequence[str] | None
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
        places = chunk.places
        keys = np.array([self._key(origin) for origin in places.origins], np.uint64)
        hashes: Array = mixed(keys[places.origin_ids] ^ mixed(places.positions.astype(np.uint64)))
        is_validation = hashes / 2**64 < self.fraction
        sides = (np.flatnonzero(flags) for flags in (~is_validation, is_validation))
        train, validation = chunk.divided((take_rows(chunk.table, rows), rows) for rows in sides)
        yield train
        yield replace(validation, split=VALIDATION)

    def _key(self, origin: Origin) -> int:
        # A lone database is named by its folder, which is the root itself.
        root, path = self.root, origin.path
        name = path.removeprefix(root) if root is not None and path.startswith(root) else ""
        text = f"{self.seed} {origin.start} {name}".encode(errors="backslashreplace")
        return int.from_bytes(hashlib.sha256(text).digest()[:8], "little")
