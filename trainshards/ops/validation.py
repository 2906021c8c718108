"""Sets some records aside for validation, by a hash of the seed and their place."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from trainshards.core.arrays import Array, take_rows
from trainshards.core.chunk import Chunk, Origin
from trainshards.core.hashing import mixed

VALIDATION = "validation"


@dataclass(frozen=True)
class ValidationSplit:
    """Paths count from `root`, so a data set that is moved keeps its split."""

    fraction: float
    seed: int
    root: str

    @classmethod
    def among(cls, paths: Sequence[str], fraction: float, seed: int) -> "ValidationSplit":
        folders = zip(*(path.split("/")[:-1] for path in paths), strict=False)
        shared = itertools.takewhile(lambda names: len(set(names)) == 1, folders)
        return cls(fraction, seed, "".join(f"{names[0]}/" for names in shared))

    def __call__(self, chunk: Chunk) -> Iterator[Chunk]:
        if chunk.split == VALIDATION:
            yield chunk
            return
        places = chunk.places
        keys = np.array([self._key(origin) for origin in places.origins], np.uint64)
        hashes: Array = mixed(keys[places.origin_ids] ^ mixed(places.positions.astype(np.uint64)))
        is_auxiliary = hashes / 2**64 < self.fraction
        sides = (np.flatnonzero(flags) for flags in (~is_auxiliary, is_auxiliary))
        kept, aside = chunk.divided((take_rows(chunk.table, rows), rows) for rows in sides)
        yield kept
        yield replace(aside, split=VALIDATION)

    def _key(self, origin: Origin) -> int:
        # A lone database is named by its folder, which is the root itself.
        name = origin.path.removeprefix(self.root) if origin.path.startswith(self.root) else ""
        text = f"{self.seed} {origin.start} {name}".encode(errors="backslashreplace")
        return int.from_bytes(hashlib.sha256(text).digest()[:8], "little")
