"""Has the shards in an object store read through a cache, and fetches rows ahead of their use."""

import math
import queue
import threading
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from trainshards.catalog import block_checksums
from trainshards.catalog.held_rows import HeldRows, HeldRun
from trainshards.catalog.manifest import FileEntry
from trainshards.catalog.outputs import Output
from trainshards.catalog.shard import StoredShard
from trainshards.core.arrays import Array, Ragged
from trainshards.core.block_order import RowRun
from trainshards.formats.base import Reader
from trainshards.storage.cache import Cache
from trainshards.storage.cached_file import CachedFile, blocks_of
from trainshards.storage.checksums import CHECKED_BYTES
from trainshards.storage.files import InputFile
from trainshards.storage.retries import giving_up_at

_THREADS = 4
_MOST_WAIT_SECONDS = 10
_SMALL_EXTENT_BLOCKS = 2
_MOST_HELD_BYTES = 2**28  # of one window
_OFFSET_BYTES = 8  # what it takes to hold a row, beside its content

_Outcome = Future[list[HeldRun]]


def through_cache(
    shards: list[StoredShard], output: Output | None, cache: Cache
) -> list[StoredShard]:
    """Makes the shards read through the cache, and be checked by their output's checksums."""
    if output is None:
        return [replace(s, cached=tuple(CachedFile(f, cache) for f in s.files)) for s in shards]
    places, folder = block_checksums.places_in(output.manifest), output.folder
    entries = {str(folder / s["files"][0]["path"]): s["files"] for s in output.manifest["shards"]}
    known = {file.path: file for shard in shards for file in shard.files}

    # A large file of checksums is read in blocks that nothing vouches for. Unless its version is
    # watched, an overwritten output's checksums would pass the new shards off as the old ones.
    for name in {
        holder["path"] for holder, _ in places.values() if holder["bytes"] > CHECKED_BYTES
    }:
        try:
            known[str(folder / name)] = InputFile.at(folder / name)
        except FileNotFoundError:  # only some of the output was copied
            places = {path: place for path, place in places.items() if place[0]["path"] != name}

    def cached(entry: FileEntry) -> CachedFile:
        location, place = folder / entry["path"], places.get(entry["path"])
        file = known.get(str(location)) or InputFile(location, entry["bytes"], "")
        return CachedFile(
            file, cache, int(entry["crc32c"], 16), place and (cached(place[0]), place[1])
        )

    return [replace(shard, cached=tuple(map(cached, entries[shard.path]))) for shard in shards]


class FetchTask(NamedTuple):
    """A run of rows to fetch.

    Attributes:
        loop: Tells the loop that wants them from all others, in any process.
        row_bytes: The memory that each row may take on average, if they are to be held there.
    """

    run: RowRun
    loop: bytes
    row_bytes: int


def fetch_rows(shard: StoredShard, reader: Reader, task: FetchTask) -> dict[str, list[Ragged]]:
    """Fetches rows into the cache, and gives their columns if those are to be held in memory.

    Blocks that they share with later rows are kept for those. Rows that are held bypass the cache
    once their loop has filled it all alone, since they would only push out their like.
    """
    run = task.run
    neighbours = (run.rows.start - 1, run.keeps_start), (run.rows.stop, run.keeps_end)
    later = (row for row, is_later in neighbours if is_later and 0 <= row < reader.rows)
    shared = [extent for row in later for extent in _extents(reader, range(row, row + 1))]
    extents = list(_extents(reader, run.rows))
    size = sum(len(span) + _OFFSET_BYTES * len(run.rows) for _, span in extents)
    is_held = reader.cuts_runs and size <= task.row_bytes * len(run.rows)
    files, parts = {one.file.path: one for one in shard.cached}, defaultdict[str, list[Array]](list)
    for path, span in extents:
        kept = {block for own, part in shared if own == path for block in blocks_of(part)}
        if len(blocks_of(span)) <= _SMALL_EXTENT_BLOCKS:  # many other runs lie there too
            kept.update(blocks_of(span))
        if is_held:
            parts[path] += files[path].fetch_parts(span, kept, task.loop)
        else:
            files[path].prefetch(span, kept, task.loop)
    return reader.pieces_of(run.rows, parts) if is_held else {}


def _extents(reader: Reader, rows: range) -> Iterator[tuple[str, range]]:
    """Yields each unbroken run of bytes that these rows depend on, with its file's path."""
    for path, (starts, stops) in reader.spans(np.arange(rows.start, rows.stop)).items():
        breaks = np.flatnonzero(starts[1:] != stops[:-1])
        for first, last in zip([0, *(breaks + 1)], [*breaks, -1], strict=True):
            yield path, range(starts[first], stops[last])


class FetchingAhead:
    """While it is entered, its threads fetch the window that a loop is in, and the next.

    A failure is left for the readers of those rows to meet.

    Args:
        fetch: Does a task, and gives the rows that are to be held.
        runs_in: Gives the runs of a window.
        held: Gets the rows that this process is going to read itself.
        is_shared: Whether other ranks read some of each run's rows. None are held then.
    """

    def __init__(
        self,
        fetch: Callable[[FetchTask], list[HeldRun]],
        runs_in: Callable[[int], Sequence[RowRun]],
        held: HeldRows,
        *,
        is_shared: bool,
    ) -> None:
        self._fetch, self._runs_in, self._held, self._is_shared = fetch, runs_in, held, is_shared
        self._loop, self._asked_before = uuid.uuid4().bytes, held.asked
        self._waiting: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._ended, self._current = threading.Event(), -1
        self._handed, self._late = set[_Outcome](), set[_Outcome]()
        self._windows: dict[int, dict[RowRun, _Outcome]] = {}

    def __enter__(self) -> "FetchingAhead":
        # Not a pool, whose threads would keep the interpreter alive while a store is down.
        for _ in range(_THREADS):
            threading.Thread(target=self._work, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        for _thread in range(_THREADS):
            self._waiting.put(None)
        self._forget_before(math.inf)

    def reach(self, window: int, given: int) -> None:
        """Takes the window in which the next batch ends, and the number of rows given so far.

        It waits a while for a new window, since its readers would else ask the store for the same
        rows in many small requests.
        """
        asked = self._held.asked - self._asked_before
        if window != self._current:
            self._forget_before(self._current)
            self._current = window
            # If a loader's workers do the reading, rows in this process would serve nobody.
            holds = not self._is_shared and 2 * asked > given
            for number in (window, window + 1):
                if number not in self._windows:
                    self._ask_for(number, _MOST_HELD_BYTES if holds else 0)
            self._hand_over(_MOST_WAIT_SECONDS)
            return
        if asked >= given and len(self._windows) > 2:  # no batch needs the earlier ones any more
            self._forget_before(window)
        if self._late and any(outcome.done() for outcome in self._late):
            self._hand_over(0)

    def _hand_over(self, seconds: float) -> None:
        """Has the data set hold what has newly arrived of the windows that have been reached."""
        reached = {n: own.values() for n, own in self._windows.items() if n <= self._current}
        done, self._late = wait([one for own in reached.values() for one in own], seconds)
        for number, own in reached.items():
            if not self._handed.issuperset(own):
                runs = (run for outcome in own if outcome in done for run in outcome.result())
                self._held.put((self._loop, number), runs)
        self._handed = done

    def _forget_before(self, window: float) -> None:
        for number in [number for number in self._windows if number < window]:
            self._handed.difference_update(self._windows.pop(number).values())
            self._held.put((self._loop, number), ())

    def _ask_for(self, window: int, room: int) -> None:
        outcomes = self._windows[window] = {run: _Outcome() for run in self._runs_in(window)}
        row_bytes = room // max(1, sum(len(run.rows) for run in outcomes))
        before = self._windows.get(window - 1, {}) if room else {}
        for run, own in outcomes.items():
            task = FetchTask(run, self._loop, row_bytes)
            self._waiting.put(partial(self._do, task, window, before.get(run), own))

    def _work(self) -> None:
        for call in iter(self._waiting.get, None):
            call()

    def _do(self, task: FetchTask, window: int, earlier: _Outcome | None, own: _Outcome) -> None:
        # A mixture names a run in several windows, which then hold the same rows.
        runs = earlier.result() if earlier else []
        if not runs and window in self._windows:
            with giving_up_at(self._ended), suppress(Exception):
                runs = self._fetch(task)
        own.set_result(runs)
