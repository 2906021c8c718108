"""An object that is read in blocks, which are checked and then lie in a cache.

Neighbouring blocks that came with one request are one entry of the cache, named after the first.
Files are costly to make, to open and to evict, so there should be few. An entry never reaches
beyond its **group** of blocks, and entries are added only under the group's lock, so none overlap.
"""

import functools
import hashlib
import io
import itertools
import time
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, cast

import numpy as np

from trainshards import storage
from trainshards.core.arrays import Array
from trainshards.core.errors import DamagedFileError
from trainshards.storage.cache import Cache, OpenEntry
from trainshards.storage.checksums import CHECKED_BYTES, crc32c, crc32c_from_blocks, crc32c_of_file
from trainshards.storage.files import InputFile
from trainshards.storage.objects import RangeStream

_BLOCKS_PER_REQUEST = 64  # a store may unpack megabytes of its own to answer even a small one
_MOST_REMEMBERED = 2**16
_MOST_OPEN, _SECONDS_OPEN = 64, 0.5


class _Entry(NamedTuple):
    """An entry of the cache, which holds a file's bytes from `start` to `stop`."""

    start: int
    stop: int
    name: str

    @property
    def blocks(self) -> range:
        return blocks_of(range(self.start, self.stop))


# Where each block was last seen, by its file's key and its number. Reading the entry confirms it.
_remembered: dict[tuple[str, int], _Entry] = {}


def _lately_opened(cache: Cache) -> dict[_Entry, OpenEntry | None]:
    """Gives the entries that are open, since opening one costs more than reading a few rows.

    An open file keeps its room on the disk after it is evicted, so a later read closes them.
    """
    return _opened_in(cache.folder, time.monotonic() // _SECONDS_OPEN)


@functools.lru_cache(1)
def _opened_in(_folder: Path, _period: float) -> dict[_Entry, OpenEntry | None]:
    return {}


def blocks_of(span: range) -> range:
    """The numbers of the blocks that hold these bytes."""
    return range(span.start // CHECKED_BYTES, -(-span.stop // CHECKED_BYTES) if span else 0)


@dataclass(frozen=True)
class CachedFile:
    """Reads an object through the cache, and checks each block as it arrives.

    Without checksums for the blocks, it asks after each request whether the object has changed.

    Attributes:
        file: Its version may be empty, if it has a `checksum`.
        checksum: The CRC-32C of all of it.
        block_checksums: The file that holds those of its blocks, and the byte at which they start.
    """

    file: InputFile
    cache: Cache
    checksum: int | None = None
    block_checksums: "tuple[CachedFile, int] | None" = None
    _key: str = field(init=False)

    def __post_init__(self) -> None:
        file = self.file
        facts = (file.path, file.size, file.version if self.checksum is None else self.checksum)
        object.__setattr__(self, "_key", hashlib.sha256(repr(facts).encode()).hexdigest()[:32])

    def read(self, spans: Sequence[range], *, kept: bool = False) -> list[bytes]:
        """Gives the bytes in each span. With `kept`, the blocks fetched are evicted last."""
        found = self._cached(spans)
        if None in found:
            missing = {slot: spans[slot] for slot, content in enumerate(found) if content is None}
            groups = _in_groups(sorted({n for span in missing.values() for n in blocks_of(span)}))
            load = functools.partial(self._load, kept=kept)
            fetched = storage.in_threads(load, groups) if len(groups) > 1 else map(load, groups)
            blocks = {number: block for some in fetched for number, block in some.items()}
            for slot, span in missing.items():
                found[slot] = b"".join([_part_in(span, blocks[n], n) for n in blocks_of(span)])
        return cast(list[bytes], found)

    def read_index(self) -> bytes:
        """Reads all of a small file that every process needs, and keeps it long in the cache."""
        whole = range(self.file.size)
        for _ in range(2):
            (content,) = self.read([whole], kept=True)
            if self.checksum in (None, crc32c(content)):
                return content
            # Blocks without checksums of their own may have been damaged before they were cached.
            for block in blocks_of(whole):
                self.cache.remove(self._name_of(block))
        raise self._mismatch(None)

    def stream(self) -> BinaryIO:
        """Opens it as a file, for a library. Its end, which holds the index, is kept."""

        def fetch(span: range) -> bytes:
            return self.read([span], kept=span.stop == self.file.size)[0]

        return io.BufferedReader(RangeStream(self.file.size, fetch), 1)

    def prefetch(self, span: range, kept: Container[int], user: bytes) -> None:
        """Brings these bytes into the cache. The blocks in `kept` outlast others.

        `user` is as for `Cache.streak_of`.
        """
        for numbers in _in_requests(blocks_of(span)):
            self._fetch_absent(numbers, kept, user, ())

    def fetch_parts(self, span: range, kept: Container[int], user: bytes) -> list[Array]:
        """Does what `prefetch` does, and gives the bytes, in parts that end where blocks do.

        Once this user alone has fetched as much as the cache holds, that gets only the first and
        the last block, which hold other bytes too.
        """
        every, runs = blocks_of(span), dict[range, Array]()
        for numbers in _in_requests(every):
            runs |= self._fetch_absent(numbers, kept, user, every[1:-1])
        cached = [range(number, number + 1) for number in sorted(set(every).difference(*runs))]
        contents = self.read(list(map(self._bytes_of, cached)))
        runs |= {n: np.frombuffer(one, np.uint8) for n, one in zip(cached, contents, strict=True)}
        in_order = sorted(runs, key=lambda run: run.start)
        return [_part_in(span, runs[run], run.start) for run in in_order]

    def _fetch_absent(
        self, numbers: list[int], kept: Container[int], user: bytes, optional: Container[int]
    ) -> dict[range, Array]:
        """Fetches those of the blocks that the cache lacks, and marks the others as used."""
        expected, absent = self._expected(numbers), set(numbers)
        with self._lock_for(numbers):
            for group in _in_groups(numbers):
                for entry in self._look_up(group[0], group[-1]):
                    if self.cache.touch(entry.name, kept=any(n in kept for n in entry.blocks)):
                        absent.difference_update(entry.blocks)
            is_flooded = self.cache.streak_of(user, len(absent) * CHECKED_BYTES) > self.cache.limit
            return self._fetch(sorted(absent), expected, kept, optional if is_flooded else ())

    def local_copy(self) -> Path:
        """Gives the path of a whole copy, for a reader that needs a real file.

        Each call checks all of the copy.
        """

        def download(path: Path) -> int:
            for _ in range(2):  # it may have been damaged only on its way here
                self.file.download(path)
                checksum = crc32c_of_file(path)
                if self.checksum in (None, checksum):
                    return checksum
            raise self._mismatch(None)

        return self.cache.large(self._key, download)

    def _cached(self, spans: Sequence[range]) -> list[bytes | None]:
        """Gives the bytes in each span, or None if some are not in the cache or are damaged."""
        found: list[bytes | None] = []
        key, size, opened = self._key, self.file.size, _lately_opened(self.cache)
        for span in spans:
            start, stop, content = span.start, span.stop, b""
            if not 0 <= start <= stop <= size:
                raise DamagedFileError.at(self.file.path, "its index points beyond its end")
            while start < stop:  # a span may lie in several entries
                block = start // CHECKED_BYTES
                entry = _remembered.get((key, block)) or self._entry_with(block)
                if entry is None:
                    break
                first, end, name = entry
                file = opened.get(entry)
                if file is None:
                    if len(opened) >= _MOST_OPEN:
                        opened.clear()
                    file = opened[entry] = self.cache.open(name, end - first)
                part = file and file.read(start - first, (stop if stop < end else end) - first)
                if not part:
                    opened.pop(entry, None)
                    break
                start, content = end, content + part
            found.append(content if start >= stop else None)
        return found

    def _entry_with(self, block: int) -> _Entry | None:
        return next(iter(self._look_up(block, block)), None)

    def _look_up(self, first: int, last: int) -> list[_Entry]:
        """Finds and remembers the entries with any of these blocks, which are in one group."""
        entries = []
        for number in reversed(range(last - last % _BLOCKS_PER_REQUEST, last + 1)):
            length = self.cache.length_of(self._name_of(number))
            if length is None:
                continue
            # Rounded up to whole blocks, since the entry may have been cut short.
            blocks = range(number, number + max(1, -(-length // CHECKED_BYTES)))
            if blocks.stop > first:
                entries.append(self._remember(blocks))
            if number <= first:
                break
        return entries

    def _remember(self, blocks: range) -> _Entry:
        """Notes that these blocks are one entry, and gives that."""
        if len(_remembered) > _MOST_REMEMBERED:
            _remembered.clear()
        span = self._bytes_of(blocks)
        entry = _Entry(span.start, span.stop, self._name_of(blocks.start))
        _remembered.update({(self._key, block): entry for block in blocks})
        return entry

    def _name_of(self, block: int) -> str:
        return f"{self._key}-{block}"

    def _bytes_of(self, blocks: range) -> range:
        return range(blocks.start * CHECKED_BYTES, min(self.file.size, blocks.stop * CHECKED_BYTES))

    def _lock_for(self, blocks: list[int]) -> AbstractContextManager[None]:
        return self.cache.lock(*map(self._name_of, {n // _BLOCKS_PER_REQUEST for n in blocks}))

    def _load(self, group: list[int], kept: bool) -> dict[int, Any]:
        """Fetches those of the blocks that no other process has fetched meanwhile.

        It returns all their bytes, since they may be gone from the cache in a moment.
        """
        expected, present = self._expected(group), dict[int, Any]()
        with self._lock_for(group):
            for entry in self._look_up(group[0], group[-1]):
                numbers = [number for number in group if number in entry.blocks]
                length = entry.stop - entry.start
                starts = (number * CHECKED_BYTES - entry.start for number in numbers)
                parts = [(start, min(length, start + CHECKED_BYTES)) for start in starts]
                file = self.cache.open(entry.name, length)
                contents = [file.read(*part) for part in parts] if file else [None]
                if None in contents:
                    self.cache.remove(entry.name)
                else:
                    present.update(zip(numbers, contents, strict=True))
            absent = [number for number in group if number not in present]
            for run, content in self._fetch(absent, expected, group if kept else (), ()).items():
                present |= _in_blocks(run, content)
            return present

    def _expected(self, group: list[int]) -> dict[int, int]:
        """The checksums of these blocks, if they are known."""
        if self.block_checksums is None:
            is_one_block = self.file.size <= CHECKED_BYTES
            return {0: self.checksum} if is_one_block and self.checksum is not None else {}
        holder, start = self.block_checksums
        numbers = range(group[0], group[-1] + 1)
        span = range(start + 4 * numbers.start, start + 4 * numbers.stop)
        try:
            checksums = np.frombuffer(holder.read([span], kept=True)[0], "<u4")
        except FileNotFoundError:  # only some of the output was copied
            return {}
        return dict(zip(numbers, checksums.tolist(), strict=True))

    def _fetch(
        self,
        numbers: list[int],
        expected: dict[int, int],
        kept: Container[int],
        unstored: Container[int],
    ) -> dict[range, Array]:
        """Fetches blocks into the cache, and gives each run of neighbours, which is one request."""
        runs: dict[range, Array] = {}
        for run in _runs_in(numbers):
            try:
                content = self._request(run, expected)
            except DamagedFileError:  # perhaps only on its way here
                content = self._request(run, expected)
            # The blocks that are kept must not hold the others in the cache.
            kinds = itertools.groupby(
                run, lambda n: (n in unstored, n in kept, n // _BLOCKS_PER_REQUEST)
            )
            for (is_unstored, is_kept, _), alike in kinds:
                if is_unstored:
                    continue
                own = list(alike)
                part = content[(own[0] - run.start) * CHECKED_BYTES :][: len(own) * CHECKED_BYTES]
                entry = self._remember(range(own[0], own[-1] + 1))
                self.cache.add(entry.name, part, kept=is_kept)
            runs[run] = content
        return runs

    def _request(self, run: range, expected: dict[int, int]) -> Array:
        content = storage.read_range(self.file.location, self._bytes_of(run))
        if not expected and self.file.version:
            self.file.check_unchanged()

        def is_sound(blocks: range, found: Any) -> bool:
            size = len(self._bytes_of(blocks))
            if len(found) != size or not expected:
                return len(found) == size
            return crc32c(found) == crc32c_from_blocks([expected[n] for n in blocks], size)

        # The library lets other threads run only while it checks one large `bytes`.
        whole: object = content.base
        if not is_sound(run, whole if isinstance(whole, bytes) else content):
            blocks = _in_blocks(run, content).items()
            damaged = (n for n, block in blocks if not is_sound(range(n, n + 1), block))
            raise self._mismatch(next(damaged, run.start) * CHECKED_BYTES)
        return content

    def _mismatch(self, place: int | None) -> DamagedFileError:
        problem = "it fails its checksum, or has been replaced since it was opened"
        return DamagedFileError.at(self.file.path, problem, place)


def _in_groups(numbers: Iterable[int]) -> list[list[int]]:
    """Splits sorted numbers of blocks into the groups that share a lock."""
    groups = itertools.groupby(numbers, lambda number: number // _BLOCKS_PER_REQUEST)
    return [list(group) for _, group in groups]


def _in_requests(numbers: range) -> Iterator[list[int]]:
    """Splits neighbouring blocks into as few requests as can be."""
    return (
        list(range(n, numbers.stop)[:_BLOCKS_PER_REQUEST]) for n in numbers[::_BLOCKS_PER_REQUEST]
    )


def _part_in(span: range, content: Any, first_block: int) -> Any:
    """Cuts a span's bytes out of content that starts at this block."""
    start = first_block * CHECKED_BYTES
    return content[max(0, span.start - start) : span.stop - start]


def _runs_in(numbers: list[int]) -> Iterator[range]:
    """Splits sorted numbers into runs of neighbours."""
    # Within such a run, a number minus its index stays the same.
    for _, pairs in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        run = [number for _, number in pairs]
        yield range(run[0], run[-1] + 1)


def _in_blocks(run: range, content: Array) -> dict[int, Array]:
    return {n: content[place * CHECKED_BYTES :][:CHECKED_BYTES] for place, n in enumerate(run)}
