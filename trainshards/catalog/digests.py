"""The digest by which an input file is known, wherever it lies and however it was cut.

A digest is the file's size, the CRC-32C of its bytes, and the SHA-256 of the start of its unpacked
content. Workers can compute a CRC in pieces, at almost no cost. Its 32 bits alone would mistake
some files of a large corpus for each other, so the start must agree too.
"""

import bisect
import functools
import hashlib
import io
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, cast

from trainshards.core.chunk import FilePiece
from trainshards.core.errors import JobError
from trainshards.formats.lmdb.database import is_lmdb, local_database, open_database, used_bytes
from trainshards.storage.checksums import crc32c, joined, with_zeros
from trainshards.storage.decoding import BLOCK_BYTES, compression_of, read_blocks
from trainshards.storage.files import InputFile

START_BYTES = 2**14  # stored digests depend on it


class Start(NamedTuple):
    """The hash of the first START_BYTES of a file's unpacked content, and its compression."""

    sha256: str
    compression: str | None


class Share(NamedTuple):
    """The part of a file that one task digests: from `start` to `stop`, out of `total`."""

    file: InputFile
    start: int = 0
    stop: int = 1
    total: int = 1
    is_database: bool = False


class Digester:
    """Digests a share from the bytes that a reader asks for, and reads only the rest itself."""

    def __init__(self, share: Share) -> None:
        self._share, self._source, self._used = share, share.file, share.file.size
        if share.is_database:
            # LMDB's file may end in a terabyte of holes, and an object has a local copy by now.
            path = local_database(share.file)
            self._source = InputFile.at(Path(path))
            with open_database(path) as database:
                self._used = min(self._source.size, used_bytes(database))
        ends = (self._used * end // share.total for end in (share.start, share.stop))
        self._start, self._stop = ends
        self._runs = [[self._start, self._start, 0]]  # each a start, a stop and a CRC, in order
        self._head = b""

    def tap(self, stream: BinaryIO) -> BinaryIO:
        """Wraps a stream of the file, so that what is read from it counts."""
        return cast(BinaryIO, _Tapped(stream, self))

    def saw(self, position: int, content: bytes) -> None:
        """Takes bytes that were read, in any order and any number of times."""
        if not content:
            return
        if position == len(self._head) < START_BYTES:
            self._head += content[: START_BYTES - position]
        at, stop = max(position, self._start), min(position + len(content), self._stop)
        while at < stop:
            after = bisect.bisect_right(self._runs, at, key=lambda run: run[0])
            run = self._runs[after - 1]
            if run[1] < at:
                self._runs.insert(after, [at, at, 0])
                continue
            end = min(stop, self._runs[after][0]) if after < len(self._runs) else stop
            if run[1] < end:
                new = memoryview(content)[run[1] - position : end - position]
                run[1:] = end, crc32c(new, run[2])
            at = end

    def piece(self) -> FilePiece:
        """Gives the share's digest, after reading what the reader left out, such as a column."""
        file, stop = self._share.file, self._stop
        ends = [*(run[0] for run in self._runs[1:]), stop]
        gaps = [(run[1], end) for run, end in zip(self._runs, ends, strict=True) if run[1] < end]
        if gaps:
            with self.tap(self._source.open()) as stream:
                for position, end in gaps:
                    stream.seek(position)
                    for at in range(position, end, BLOCK_BYTES):
                        stream.read(min(BLOCK_BYTES, end - at))
            file.check_unchanged()
        crc = self._runs[0][2]
        for start, end, own in self._runs[1:]:
            crc = joined(crc, own, end - start)
        if self._share.stop == self._share.total and stop < file.size:
            crc, stop = with_zeros(crc, file.size - stop), file.size
        if self._start:
            return FilePiece(file.path, self._start, stop, crc)
        if len(self._head) < min(START_BYTES, file.size) or compression_of(self._head):
            return FilePiece(file.path, 0, stop, crc, *_read_start(file))
        return FilePiece(file.path, 0, stop, crc, _hashed(self._head))


class _Tapped(io.BufferedIOBase):
    """A stream that shows the digester all that is read from it."""

    def __init__(self, stream: BinaryIO, digester: Digester) -> None:
        self._stream, self._digester = stream, digester

    @property
    def name(self) -> Any:
        return self._stream.name

    def read(self, size: int | None = -1) -> bytes:
        position = self._stream.tell()
        content = self._stream.read(-1 if size is None else size)
        self._digester.saw(position, content)
        return content

    read1 = read

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._stream.seek(offset, whence)

    def tell(self) -> int:
        return self._stream.tell()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        self._stream.close()
        super().close()


def whole_piece(path: str, content: bytes) -> FilePiece:
    """Gives the digest of a file that is not compressed, from all its bytes."""
    return FilePiece(path, 0, len(content), crc32c(content), _hashed(content[:START_BYTES]))


def joined_pieces(pieces: Iterable[FilePiece]) -> list[FilePiece]:
    """Joins each piece to the last one of its file, if it goes on from there.

    The pieces come in reading order. A file that two sources read is in the result twice.
    """
    runs: list[FilePiece] = []
    lasts: dict[str, int] = {}  # the place of each file's last run
    for piece in pieces:
        place = lasts.get(piece.path)
        if place is not None and runs[place].stop == piece.start:
            crc = joined(runs[place].crc, piece.crc, piece.stop - piece.start)
            runs[place] = runs[place]._replace(stop=piece.stop, crc=crc)
        else:
            lasts[piece.path] = len(runs)
            runs.append(piece)
    return runs


# The launcher's functions follow. It asks for a file's digest only where nothing cheaper tells.


@functools.cache
def start_of(file: InputFile) -> Start:
    """Hashes the start of a file's unpacked content."""
    return _read_start(file)


@functools.cache
def crc_of(file: InputFile) -> int:
    """Reads the whole file as it is stored, and gives its CRC-32C."""
    return Digester(Share(file, is_database=is_lmdb(file.head(32)))).piece().crc


def crc_of_first(file: InputFile, size: int) -> int:
    """Gives the CRC-32C of a file's first `size` bytes."""
    return Digester(Share(file, 0, size, file.size)).piece().crc


@functools.cache
def unpacked_digest(file: InputFile) -> tuple[int, int]:
    """The size and the CRC-32C that the file has once it is unpacked."""
    if not start_of(file).compression:
        return file.size, crc_of(file)
    size = crc = 0
    with file.open() as stream:
        for block in read_blocks(stream, file.path, start_of(file).compression):
            size, crc = size + len(block), crc32c(block, crc)
    return size, crc


def _read_start(file: InputFile) -> Start:
    with file.open() as stream:
        content = stream.read(START_BYTES)
        if compression := compression_of(content):
            stream.seek(0)
            content = b""
            with suppress(JobError):  # damage is for the file's reader to report
                for block in read_blocks(stream, file.path, compression, START_BYTES):
                    content += block
                    if len(content) >= START_BYTES:
                        break
    return Start(_hashed(content[:START_BYTES]), compression)


def _hashed(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
