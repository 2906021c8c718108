"""Tokenizes each distinct word once. Most words of any text have been seen before."""

from collections.abc import Callable

import numpy as np

from trainshards.core.arrays import Array, Ragged, gather_ranges

_MOST_BYTES_KEPT = 2**26
_BYTES_PER_ENTRY = 150


class WordCache:
    """Remembers the row of int32 that `compute` gives for each word. It empties when it is full."""

    def __init__(self, compute: Callable[[list[bytes]], Ragged]) -> None:
        self._compute = compute
        self._known: dict[bytes, bytes] = {}
        self._size = 0

    def rows_for(self, characters: Array, starts: Array, ends: Array) -> Ragged:
        """Gives the row of each word `characters[start:end]`, and computes only the new ones."""
        distinct = gather_ranges(characters, starts, ends - starts).to_binary().dictionary_encode()
        if self._size > _MOST_BYTES_KEPT:
            self._known, self._size = {}, 0
        words, known = distinct.dictionary.to_pylist(), self._known
        if new := [word for word in words if word not in known]:
            rows = self._compute(new)
            known.update(zip(new, rows.to_binary().to_pylist(), strict=True))
            self._size += rows.values.nbytes + sum(map(len, new)) + _BYTES_PER_ENTRY * len(new)
        found = [known[word] for word in words]
        values = np.frombuffer(b"".join(found), np.int32)
        rows = Ragged.from_lengths(values, [len(row) // values.itemsize for row in found])
        return rows.take(distinct.indices.to_numpy())
