"""The files that a format writes. They stream to the disk, and are checksummed on the way."""

import os
from collections.abc import Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from trainshards.storage.checksums import (
    CHECKED_BYTES,
    crc32c,
    crc32c_of_blocks,
    joined,
    with_zeros,
)

_FLUSH_BYTES = 2**23


class ShardFile:
    """A file that is checksummed as it is written: in any order, but each byte only once."""

    closed = False  # Arrow asks

    def __init__(self, file: BinaryIO, flusher: Executor) -> None:
        self._file, self._flusher = file, flusher
        self._flush: Future[None] | None = None
        self._position = self._unflushed = 0
        self._runs: dict[int, tuple[int, int]] = {}  # in a block; by end: start, checksum

    def seek(self, position: int) -> None:
        """Moves to an offset from the start. Bytes that are never written count as zeros."""
        self._position = self._file.seek(position)

    def write(self, buffer: Any) -> None:
        """Writes at the current position, and adds the bytes to the checksum."""
        size = self._file.write(buffer)
        rest = np.frombuffer(buffer, np.uint8)
        while len(rest):
            within = self._position % CHECKED_BYTES
            piece, rest = rest[: CHECKED_BYTES - within], rest[CHECKED_BYTES - within :]
            run = self._runs.pop(self._position, None) if within else None
            start, checksum = run or (self._position, 0)
            self._position += len(piece)
            self._runs[self._position] = start, crc32c(piece, checksum)
        self._unflushed += size
        if self._unflushed > _FLUSH_BYTES and (self._flush is None or self._flush.done()):
            self._flush = self._flusher.submit(_start_flush, self._file.fileno())
            self._unflushed = 0

    def checksums(self) -> list[int]:
        """The CRC-32C of each block of the file, worked out without reading it back."""
        blocks: list[int] = []
        value = position = 0
        for stop, (start, checksum) in sorted(self._runs.items()):
            if start < position:
                raise AssertionError("a format wrote some bytes twice")
            while start >= (end := (len(blocks) + 1) * CHECKED_BYTES):
                blocks.append(with_zeros(value, end - position) if position < end else value)
                value, position = 0, end
            value = joined(with_zeros(value, start - position), checksum, stop - start)
            position = stop
        return [*blocks, value] if position else []


def _start_flush(descriptor: int) -> None:
    """Starts the disk now instead of at the final sync, and frees what it has finished.

    It is only advice. Any error that matters comes again at the sync.
    """
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


class ShardFolder:
    """The empty local folder in which a format writes one shard.

    Every file that is in it afterwards belongs to the shard.

    Attributes:
        path: The folder, for a library that needs a path or a real file.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._checksums: dict[str, list[int]] = {}

    @contextmanager
    def create(self, name: str) -> Iterator[ShardFile]:
        """Opens a new file, as a context manager. What it gives has only `write` and `seek`.

        The file is checksummed on the way, so each byte may be written only once.
        """
        with open(self.path / name, "wb") as raw, ThreadPoolExecutor(1) as flusher:
            file = ShardFile(raw, flusher)
            yield file
        self._checksums[name] = file.checksums()

    def checksums(self, name: str) -> list[int]:
        """The CRC-32C of each block. Only a file that `create` did not write is read for them."""
        known = self._checksums.get(name)
        return crc32c_of_blocks(self.path / name) if known is None else known
