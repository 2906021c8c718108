"""Checks a fastText model's file, and lists its labels, without loading the model.

The library checks neither the file's size nor its kind as it loads. A file that is cut short makes
it read without end, or predict from weights that are not there.
"""

import itertools
import re
import struct
from collections import deque
from typing import Any

from trainshards.core.errors import DamagedFileError, JobError

_MAGIC = struct.pack("<i", 793712314)
_SUPERVISED = 3
_ENTRY = re.compile(rb"([^\0]*)\0.{9}", re.DOTALL)  # a word, its count and its kind
_CENTROIDS = 256


def labels_in(content: memoryview, path: str) -> tuple[str, ...]:
    """The labels as the model gives them. Raises JobError unless it is a whole classifier."""
    if content[:4] != _MAGIC:
        raise JobError(f"{path} is not a fastText model. Give its .bin or .ftz file, unpacked.")
    file = _Reader(content)
    try:
        kind, entries, labels, pruned = file.take("36xi24xi4xi8xq")
        if kind != _SUPERVISED:
            raise JobError(f"{path} holds word vectors, and is no classifier.")
        # The labels are the last entries of the dictionary.
        last = deque(itertools.islice(_ENTRY.finditer(content, file.place), entries), labels)
        file.place = last[-1].end() + 8 * max(0, pruned)
        (is_quantized,) = file.take("?")
        file.skip_matrix(is_quantized)
        file.skip_matrix(file.take("?")[0] and is_quantized)
    except (struct.error, IndexError, ValueError, OverflowError):
        file.place = -1
    if file.place != len(content):
        raise DamagedFileError.at(path, "its size is not that of the model which it describes")
    return tuple(entry[1].decode(errors="replace") for entry in last)


class _Reader:
    def __init__(self, content: memoryview) -> None:
        self._content, self.place = content, 0

    def take(self, layout: str) -> tuple[Any, ...]:
        found = struct.unpack_from(f"<{layout}", self._content, self.place)
        self.place += struct.calcsize(f"<{layout}")
        return found

    def skip_matrix(self, is_quantized: bool) -> None:
        if not is_quantized:
            rows, columns = self.take("qq")
            self.place += 4 * rows * columns
            return
        has_norms, rows, codes = self.take("?q8xi")
        for size in (codes, rows) if has_norms else (codes,):
            self.place += size
            (dimensions,) = self.take("i12x")
            self.place += 4 * _CENTROIDS * dimensions
