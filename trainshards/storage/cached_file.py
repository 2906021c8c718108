"""An object that is read in blocks, which are checked and then lie in a cache."""

import functools
import hashlib
import io
import itertools
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import numpy as np

from trainshards import storage
from trainshards.core.errors import DamagedFileError
from trainshards.storage.cache import Cache
from trainshards.storage.checksums import CHECKED_BYTES, crc32c, crc32c_of_file
from trainshards.storage.files import InputFile
from trainshards.storage.objects import RangeStream

_BLOCKS_PER_REQUEST = 64  # a store may unpack megabytes of its own to answer even a small one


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
        wanted = [list(self._pieces_of(span)) for span in spans]
        found = {piece: self._cached(*piece) for piece in itertools.chain(*wanted)}
        if missing := [piece for piece, content in found.items() if content is None]:
            groups = _in_groups(sorted({block for block, _, _ in missing}))
            load = functools.partial(self._load, kept=kept)
            fetched = storage.in_threads(load, groups) if len(groups) > 1 else map(load, groups)
            blocks = {number: block for some in fetched for number, block in some.items()}
            found |= {(n, at, size): blocks[n][at : at + size] for n, at, size in missing}
        return [b"".join([found[piece] or b"" for piece in pieces]) for pieces in wanted]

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

    def prefetch(self, span: range, kept: Container[int]) -> None:
        """Brings these bytes into the cache. The blocks in `kept` outlast others."""
        for group in _in_groups(blocks_of(span)):
            expected = self._expected(group)
            with self._lock_for(group):
                absent = [
                    n for n in group if not self.cache.touch(self._name_of(n), kept=n in kept)
                ]
                self._fetch(absent, expected, kept=False)
                for number in filter(kept.__contains__, absent):
                    self.cache.touch(self._name_of(number), kept=True)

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

    def _cached(self, block: int, start: int, size: int) -> bytes | None:
        """Some bytes of a block, unless its entry is absent or they are damaged."""
        return self.cache.read(self._name_of(block), self._size_of(block), start, size)

    def _name_of(self, block: int) -> str:
        return f"{self._key}-{block}"

    def _size_of(self, block: int) -> int:
        return min(CHECKED_BYTES, self.file.size - block * CHECKED_BYTES)

    def _lock_for(self, group: list[int]) -> AbstractContextManager[int]:
        return self.cache.lock(self._name_of(group[0] // _BLOCKS_PER_REQUEST))

    def _pieces_of(self, span: range) -> Iterator[tuple[int, int, int]]:
        """Each block's number, and the start and the size of the span's share of it."""
        start, stop = span.start, span.stop
        if not 0 <= start <= stop <= self.file.size:
            raise DamagedFileError.at(self.file.path, "its index points beyond its end")
        while start < stop:
            block, within = divmod(start, CHECKED_BYTES)
            size = min(stop - start, CHECKED_BYTES - within)
            yield block, within, size
            start += size

    def _load(self, group: list[int], kept: bool) -> dict[int, bytes]:
        """Fetches those of the blocks that no other process has fetched meanwhile.

        It returns all their bytes, since they may be gone from the cache in a moment.
        """
        expected = self._expected(group)
        with self._lock_for(group):
            found = {n: self._cached(n, 0, self._size_of(n)) for n in group}
            present = {number: block for number, block in found.items() if block}
            return present | self._fetch([n for n in group if n not in present], expected, kept)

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

    def _fetch(self, numbers: list[int], expected: dict[int, int], kept: bool) -> dict[int, bytes]:
        """Fetches blocks into the cache, with one request for each run of neighbours."""
        blocks: dict[int, bytes] = {}
        # Within a run of neighbours, a number minus its index stays the same.
        for _, pairs in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
            run = [number for _, number in pairs]
            try:
                blocks |= self._request(run, expected)
            except DamagedFileError:  # perhaps only on its way here
                blocks |= self._request(run, expected)
        if blocks:
            self.cache.add({self._name_of(n): block for n, block in blocks.items()}, kept=kept)
        return blocks

    def _request(self, run: list[int], expected: dict[int, int]) -> dict[int, bytes]:
        start, blocks = run[0] * CHECKED_BYTES, {}
        stop = min(self.file.size, start + len(run) * CHECKED_BYTES)
        content = storage.read_range(self.file.location, range(start, stop))
        if not expected and self.file.version:
            self.file.check_unchanged()
        for place, number in enumerate(run):
            blocks[number] = block = content[place * CHECKED_BYTES :][:CHECKED_BYTES].tobytes()
            is_whole = len(block) == self._size_of(number)
            if not is_whole or (expected and crc32c(block) != expected[number]):
                raise self._mismatch(number * CHECKED_BYTES)
        return blocks

    def _mismatch(self, place: int | None) -> DamagedFileError:
        problem = "it fails its checksum, or has been replaced since it was opened"
        return DamagedFileError.at(self.file.path, problem, place)


def _in_groups(numbers: Iterable[int]) -> list[list[int]]:
    """Splits sorted numbers of blocks into the groups that share a lock."""
    groups = itertools.groupby(numbers, lambda number: number // _BLOCKS_PER_REQUEST)
    return [list(group) for _, group in groups]
