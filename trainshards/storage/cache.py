"""A folder of bounded size for what is fetched from a store. A user's processes share it.

An entry is a file that never changes, and that may be evicted at any moment. The entry with the
oldest modification time goes first. An entry that is `kept`, such as an index, gets a time far in
the future, and so outlasts the others.

An entry may be damaged at any time, so it is checked when it is read, and a damaged one counts as
absent. A small entry ends with checksums, by which any part of it can be checked without the rest.
A large one is read by other libraries, so its checksum lies in a file of its own.
Entries are not synced, since the same checks catch what a power cut has damaged.
"""

import fcntl
import itertools
import os
import re
import shutil
import struct
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trainshards.core.arrays import Array
from trainshards.core.errors import UsageError
from trainshards.core.forks import lock_that_forks_wait_for
from trainshards.storage.checksums import crc32c_extender, crc32c_of_file
from trainshards.storage.locations import PathLike, locate
from trainshards.storage.private import is_in_memory, make_private, private_folder

_KEPT_SECONDS = 10 * 365 * 86_400
_LOCKS = 1024
_PAGE_BYTES = 4096  # the least that is read of a small entry, in order to check it
_CHECKSUM = struct.Struct("<I")
_STREAK = struct.Struct("<16sQ")
_FRESH_SECONDS = 60
_LEFT_BY_EVICTION = 0.9  # of the limit, so that the folder is listed only now and then
_USUAL_SHARE = 0.75  # of the room that the disk has for it
_USUAL_BYTES_IN_MEMORY = 2**31  # at most, since a trainer needs that memory too

_open_locks: set[int] = set()
_opening = lock_that_forks_wait_for()


class OpenEntry:
    """A small entry that can be read until this object is dropped, even if it is evicted."""

    def __init__(self, descriptor: int, length: int, mask: int) -> None:
        self._descriptor, self._length, self._mask = descriptor, length, mask
        table_bytes = _CHECKSUM.size * (1 - -length // _PAGE_BYTES)
        table = os.pread(descriptor, table_bytes, length)
        self.is_whole = len(table) == table_bytes
        self._running = memoryview(table if self.is_whole else b"").cast("I")
        self._extend = crc32c_extender()

    def __del__(self, close: Callable[[int], None] = os.close) -> None:  # `os` may be gone at exit
        close(self._descriptor)

    def read(self, start: int, stop: int) -> bytes | None:
        """Reads a part of the content. Gives None if that part is damaged."""
        # Whole pages are read, which lead from one running checksum to another.
        first, end = start // _PAGE_BYTES, -(-stop // _PAGE_BYTES)
        offset, limit, mask = first * _PAGE_BYTES, end * _PAGE_BYTES, self._mask
        size = (limit if limit < self._length else self._length) - offset
        pages = os.pread(self._descriptor, size, offset)
        if self._extend(self._running[first] ^ mask, pages) != self._running[end] ^ mask:
            return None
        return pages[start - offset : stop - offset]


@dataclass(frozen=True)
class Cache:
    """The cache in `folder`, which holds up to `limit` bytes.

    A large entry can exceed the limit, while it is written or if it is larger than that.
    """

    folder: Path
    limit: int

    @classmethod
    def at(cls, parent: PathLike | None, limit: int | None) -> "Cache":
        """Opens the cache in a subfolder of `parent`, so that it never evicts anything else."""
        place = private_folder("trainshards-cache") if parent is None else locate(parent)
        if not isinstance(place, Path):
            raise UsageError(f"cache_dir must be on this machine, got {parent}")
        folder = make_private(place / "trainshards-1")
        with cls(folder, 0)._account() as account:
            room = shutil.disk_usage(folder).free + _total_in(account)
        usual = int(_USUAL_SHARE * room)
        if is_in_memory(folder):
            usual = min(usual, _USUAL_BYTES_IN_MEMORY)
        cache = cls(folder, limit or usual)
        with cache._room_for(0):  # the limit may be lower than last time
            return cache

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Checks after unpickling that the folder is private, since this may be another host."""
        vars(self).update(state)
        make_private(self.folder)

    def path_of(self, name: str) -> str:
        """Where an entry is, if it is there."""
        return f"{self.folder}/entries/{name}"

    def length_of(self, name: str) -> int | None:
        """Gives the length of a small entry's content, by the size of its file. None if absent."""
        try:
            size = os.stat(self.path_of(name)).st_size - _CHECKSUM.size
        except FileNotFoundError:
            return None
        return size - _CHECKSUM.size * -(-size // (_PAGE_BYTES + _CHECKSUM.size))

    def open(self, name: str, length: int) -> "OpenEntry | None":
        """Opens a small entry of `length` bytes. Gives None if it is absent or cut short."""
        try:
            descriptor = os.open(self.path_of(name), os.O_RDONLY)
        except FileNotFoundError:
            return None
        entry = OpenEntry(descriptor, length, _mask_of(name))
        return entry if entry.is_whole else None

    def touch(self, name: str, *, kept: bool) -> bool:
        """Marks an entry as just used, so that it is evicted last. Gives False if it is absent."""
        try:
            _mark_used(self.path_of(name), kept)
        except FileNotFoundError:
            return False
        return True

    def add(self, name: str, content: Array, *, kept: bool) -> None:
        """Stores bytes as a small entry, and first makes room for it."""
        table = _running_checksums(content) ^ np.uint32(_mask_of(name))
        partial = self.folder / "partial"
        with self._room_for(content.nbytes + table.nbytes):
            with open(partial, "wb") as file:
                file.writelines([content.data, table.data])
            _mark_used(partial, kept)
            partial.replace(self.path_of(name))

    def remove(self, name: str) -> None:
        """Removes an entry, if it is there."""
        Path(self.path_of(name)).unlink(missing_ok=True)
        self._checksum_file(name).unlink(missing_ok=True)

    def large(self, name: str, write: Callable[[Path], int]) -> Path:
        """Gives the path of a large entry, after checking all of it.

        If it is absent or damaged, `write` must write it at the path that it is given, and return
        its CRC-32C. One is written at a time, on the side.
        """
        path, partial = Path(self.path_of(name)), self.folder / "partial-large"
        if self._is_sound(path):
            # Touching makes all its readers check it again, and they tend to start together.
            with suppress(FileNotFoundError):
                if time.time() - path.stat().st_mtime > _FRESH_SECONDS:
                    self.touch(name, kept=False)
            return path
        with self._locked("large"):
            if self._is_sound(path):  # another process has written it meanwhile
                return path
            try:
                checksum = write(partial)
                with self._room_for(partial.stat().st_size):
                    self._checksum_file(name).write_bytes(_CHECKSUM.pack(checksum))
                    partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
        return path

    def _is_sound(self, large: Path) -> bool:
        try:
            stored = self._checksum_file(large.name).read_bytes()
            return stored == _CHECKSUM.pack(crc32c_of_file(large))
        except FileNotFoundError:
            return False

    def _checksum_file(self, name: str) -> Path:
        return self.folder / "checksums" / name

    @contextmanager
    def lock(self, *names: str) -> Iterator[None]:
        """A lock to hold while fetching these entries, so that no other process fetches the same.

        Names share locks, so holding two at once can deadlock.
        """
        with ExitStack() as stack:
            for number in sorted({zlib.crc32(name.encode()) % _LOCKS for name in names}):
                stack.enter_context(self._locked(str(number)))
            yield

    def streak_of(self, user: bytes, size: int) -> int:
        """Notes that a user fetches `size` bytes, and adds up all since another user last asked.

        `user` is 16 bytes that no other has, in any process.
        """
        with self._locked("streak") as record:
            last, total = _STREAK.unpack(os.pread(record, _STREAK.size, 0).ljust(_STREAK.size))
            size += total if last == user else 0
            os.pwrite(record, _STREAK.pack(user, size), 0)
        return size

    def _account(self) -> AbstractContextManager[int]:
        """Locks the file that holds the total size of the entries, and yields its descriptor."""
        return self._locked("size")

    def _locked(self, name: str) -> AbstractContextManager[int]:
        self._make("locks")
        return _locked(f"{self.folder}/locks/{name}")

    def _make(self, *folders: str) -> None:
        """The user may have deleted the folders, or the cache may have come from another host."""
        for folder in folders:
            if not os.path.isdir(path := f"{self.folder}/{folder}"):
                make_private(self.folder)
                os.makedirs(path, 0o700, exist_ok=True)

    @contextmanager
    def _room_for(self, size: int) -> Iterator[None]:
        """Evicts entries until `size` more bytes fit, and stays locked while they are added."""
        self._make("entries", "checksums")
        with self._account() as account:
            total = _total_in(account)
            if total + size > self.limit:
                total = self._evict(int(_LEFT_BY_EVICTION * self.limit) - size)
            # The total is written before the entries, so that a kill can only leave it too high.
            os.pwrite(account, (total + size).to_bytes(8, "little"), 0)
            yield

    def _evict(self, most: int) -> int:
        """Removes the oldest entries until at most `most` bytes are left, and gives that size.

        The entries that are kept may take half of the limit.
        """
        entries = []
        for entry in os.scandir(self.folder / "entries"):
            with suppress(FileNotFoundError):
                entries.append((entry.stat().st_mtime, entry.stat().st_size, entry.name))
        total = kept = 0
        threshold = time.time() + _KEPT_SECONDS / 2
        for used_at, size, name in sorted(entries, reverse=True):
            kept += size if used_at > threshold else 0
            if total + size > most or (used_at > threshold and kept > self.limit / 2):
                self.remove(name)
            else:
                total += size
        return total


def bytes_in(limit: int | str | None) -> int | None:
    """Parses a size, which is a number of bytes or a text such as "50GB" or "1.5 TiB"."""
    if limit is None:
        return None
    found = re.fullmatch(
        r"(\d+\.?\d*(?:e\+?\d+)?) *(?:([kmgt])(i?))?b?", str(limit).strip().lower()
    )
    if found:
        unit = (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " ")
        if size := int(float(found[1]) * unit):
            return size
    raise UsageError(f'cache_limit must be a number of bytes, or like "50GB", got {limit!r}')


def _running_checksums(content: Array) -> Array:
    """Gives the CRC-32C of all that comes before each page, and that of the whole."""
    whole, rest = np.split(content, [len(content) - len(content) % _PAGE_BYTES])
    pages = itertools.chain(whole.reshape(-1, _PAGE_BYTES), [rest] if len(rest) else [])
    return np.fromiter(itertools.accumulate(pages, crc32c_extender(), initial=0), np.uint32)


def _mask_of(name: str) -> int:
    """A value to mix into an entry's checksums, so that another entry cannot pass for it."""
    return zlib.crc32(name.encode())


def _total_in(account: int) -> int:
    return int.from_bytes(os.pread(account, 8, 0), "little")


def _mark_used(path: str | Path, kept: bool) -> None:
    used_at = time.time() + (_KEPT_SECONDS if kept else 0)
    os.utime(path, (used_at, used_at))


@contextmanager
def _locked(path: str) -> Iterator[int]:
    with _opening:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        _open_locks.add(descriptor)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield descriptor
    finally:
        with _opening:
            _open_locks.remove(descriptor)
            os.close(descriptor)


def _close_inherited_locks() -> None:
    """Closes the locks that a forked child inherits, or it would hold them after its parent."""
    while _open_locks:
        os.close(_open_locks.pop())


os.register_at_fork(after_in_child=_close_inherited_locks)
