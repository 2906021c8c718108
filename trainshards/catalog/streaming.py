"""Has the shards in an object store read through a cache, and fetches rows ahead of their use."""

import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np

from trainshards.catalog import block_checksums
from trainshards.catalog.manifest import FileEntry
from trainshards.catalog.outputs import Output
from trainshards.catalog.shard import StoredShard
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


def fetch_rows(shard: StoredShard, reader: Reader, run: RowRun) -> None:
    """Fetches rows into the cache. Blocks that they share with later rows are kept for those."""
    neighbours = (run.rows.start - 1, run.keeps_start), (run.rows.stop, run.keeps_end)
    later = (row for row, is_later in neighbours if is_later and 0 <= row < reader.rows)
    shared = [extent for row in later for extent in _extents(reader, range(row, row + 1))]
    files = {one.file.path: one for one in shard.cached}
    for path, span in _extents(reader, run.rows):
        kept = {block for own, part in shared if own == path for block in blocks_of(part)}
        if len(blocks_of(span)) <= _SMALL_EXTENT_BLOCKS:  # many other runs lie there too
            kept.update(blocks_of(span))
        files[path].prefetch(span, kept)


def _extents(reader: Reader, rows: range) -> Iterator[tuple[str, range]]:
    """Yields each unbroken run of bytes that these rows depend on, with its file's path."""
    for path, (starts, stops) in reader.spans(np.arange(rows.start, rows.stop)).items():
        breaks = np.flatnonzero(starts[1:] != stops[:-1])
        for first, last in zip([0, *(breaks + 1)], [*breaks, -1], strict=True):
            yield path, range(starts[first], stops[last])


@contextmanager
def fetching_ahead(
    fetch: Callable[[RowRun], None], runs_in: Callable[[int], Sequence[RowRun]]
) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with the window that is being read. It fetches that and the next.

    The function waits a while for the window itself, since its readers would else ask the store for
    the same rows in many small requests. A failure is left for those readers to meet.
    """
    waiting: queue.SimpleQueue[tuple[int, RowRun, Future[None]] | None] = queue.SimpleQueue()
    ended, current = threading.Event(), -1
    asked_for: dict[int, list[Future[None]]] = {}

    def work() -> None:
        for window, run, outcome in iter(waiting.get, None):
            if window >= current and not ended.is_set():
                with giving_up_at(ended), suppress(Exception):
                    fetch(run)
            outcome.set_result(None)

    def ask_for(window: int) -> Iterator[Future[None]]:
        for run in runs_in(window):
            outcome = Future[None]()
            waiting.put((window, run, outcome))
            yield outcome

    def reach(window: int) -> None:
        nonlocal current, asked_for
        if window != current:
            current = window
            asked_for = {n: asked_for.get(n) or list(ask_for(n)) for n in (window, window + 1)}
            wait(asked_for[window], _MOST_WAIT_SECONDS)

    # Not a pool, whose threads would keep the interpreter alive while a store is down.
    for _ in range(_THREADS):
        threading.Thread(target=work, daemon=True).start()
    try:
        yield reach
    finally:
        ended.set()
        for _ in range(_THREADS):
            waiting.put(None)
