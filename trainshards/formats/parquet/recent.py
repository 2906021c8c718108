"""The row groups that this process decoded or used last, of all files together."""

from collections import OrderedDict
from collections.abc import Callable, Hashable

import pyarrow as pa

from trainshards.core.forks import lock_that_forks_wait_for

MOST_BYTES = 2**30


class _Recent:
    def __init__(self) -> None:
        self._tables: OrderedDict[Hashable, tuple[pa.Table, int]] = OrderedDict()
        self._size, self._lock = 0, lock_that_forks_wait_for()

    def get(self, key: Hashable, decode: Callable[[], pa.Table]) -> pa.Table:
        """Gives a cached table, or decodes and caches it. The latest stays, however large."""
        with self._lock:
            if key in self._tables:
                self._tables.move_to_end(key)
                return self._tables[key][0]
        table = decode()
        with self._lock:
            if key not in self._tables:
                self._tables[key] = table, (size := table.nbytes)
                self._size += size
            while self._size > MOST_BYTES and len(self._tables) > 1:
                self._size -= self._tables.popitem(last=False)[1][1]
        return table


row_groups = _Recent()
