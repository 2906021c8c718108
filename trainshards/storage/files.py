"""A file of the input as it was when the job was planned, and local copies of such files.

Some libraries read only real files, so an object is copied for them, once on each machine.
"""

import errno
import hashlib
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeVar

from trainshards import storage
from trainshards.core.display import one_line
from trainshards.core.errors import JobError
from trainshards.storage.hub import HubPath
from trainshards.storage.locations import Location
from trainshards.storage.private import is_in_memory, private_folder

R = TypeVar("R")
Taps = Mapping["InputFile", Callable[[BinaryIO], BinaryIO]]

_COPIES = "beam-jobs-copies"
_COPY_BYTES, _PAGE_BYTES = 2**23, 2**12
_taps: ContextVar[Taps | None] = ContextVar("taps", default=None)
# A copy may go once whoever asked for it has had the time to open it.
_MAY_GO_SECONDS, _MUST_GO_SECONDS = 60, 86_400


@dataclass(frozen=True)
class InputFile:
    """A file or an object, with the facts that show whether it has changed since.

    Attributes:
        where: Its location. A local one is held as text, since an input may have millions of
            files, and making or unpickling a Path takes longer than asking the disk.
        version: The modification time, ETag or generation, or on the hub the content's hash.
        named: Whether the user named it, so that it was not merely found in a folder.
        stamp: A local file's ctime and inode. Unlike the modification time, no copy keeps them.
        path: The absolute path or the URL, as messages and manifests show it.
    """

    where: Location | str
    size: int
    version: str
    named: bool = field(default=True, compare=False, repr=False)
    stamp: str = field(default="", repr=False)
    path: str = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", str(self.where))
        if isinstance(self.where, Path):
            object.__setattr__(self, "where", self.path)

    @classmethod
    def at(cls, where: Location | str, named: bool = True) -> "InputFile":
        """Looks the file up now. Text stands for a local path."""
        if isinstance(where, str | Path):
            return cls.of_status(where, os.stat(where), named)
        if (info := where.info()) is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(where))
        return cls(where, info.size, info.version, named)

    @classmethod
    def of_status(cls, path: Path | str, status: os.stat_result, named: bool) -> "InputFile":
        """Describes a local file that has just been looked up."""
        stamp = f"{status.st_ctime_ns}:{status.st_ino}"
        return cls(path, status.st_size, str(status.st_mtime_ns), named, stamp)

    def __hash__(self) -> int:
        return hash(self.path)

    @property
    def is_local(self) -> bool:
        """Whether it is a file on this machine, and not an object in a store."""
        return isinstance(self.where, str)

    @property
    def location(self) -> Location:
        """The Path or the ObjectPath."""
        return Path(self.where) if isinstance(self.where, str) else self.where

    @property
    def name(self) -> str:
        """The last part of the path."""
        return self.where.rpartition("/")[2] if isinstance(self.where, str) else self.where.name

    @property
    def changed_at(self) -> int:
        """The ctime in nanoseconds, or 0 for an object."""
        return int(self.stamp.partition(":")[0] or 0)

    def open(self, until: int | None = None) -> BinaryIO:
        """A seekable stream of the bytes as stored. Past `until`, little is fetched ahead."""
        stream = storage.open_binary(self.where, self.size, until)
        taps = _taps.get()
        tap = taps.get(self) if taps else None
        return tap(stream) if tap else stream

    def head(self, size: int) -> bytes:
        """The first `size` bytes as stored, or all of a shorter file."""
        if self.stamp:
            return self._read_local(size, check=False)
        with self.open() as file:
            return file.read(size)

    def whole(self) -> bytes:
        """All the bytes of a local file. Stops the job if it is no longer the planned one."""
        return self._read_local(sys.maxsize, check=True)

    def _read_local(self, most: int, *, check: bool) -> bytes:
        """Reads up to `most` bytes without a stream, which would take longer than a small file."""
        descriptor, parts = os.open(self.path, os.O_RDONLY), []
        try:
            while most and (part := os.read(descriptor, min(most, self.size + _PAGE_BYTES))):
                parts.append(part)
                most -= len(part)
            if check:
                self._require_same(InputFile.of_status(self.path, os.fstat(descriptor), self.named))
        finally:
            os.close(descriptor)
        return b"".join(parts)

    def check_unchanged(self) -> None:
        """Stops the job if the file is no longer the planned one."""
        if not isinstance(self.where, HubPath):  # a commit never changes
            self._require_same(InputFile.at(self.where))

    def _require_same(self, now: "InputFile") -> None:
        # Machines that share a file agree on its ctime, but not always on its inode.
        is_swapped = self.stamp not in ("", now.stamp) and now.changed_at != self.changed_at
        if is_swapped or (now.size, now.version) != (self.size, self.version):
            raise JobError(
                f"{one_line(self.path)} changed while the job was reading it.\n"
                "Wait until it is complete, then run the command again."
            )

    def download(self, target: Path, size: int | None = None) -> None:
        """Copies the file, or its first `size` bytes."""
        left = self.size if size is None else size
        with self.open() as source, open(target, "wb") as copy:
            while block := source.read(min(left, _COPY_BYTES)):
                left -= copy.write(block)
        self.check_unchanged()


@contextmanager
def tapping(taps: Taps) -> Iterator[None]:
    """Within the block, each stream opened from one of these files is wrapped by its function.

    That lets a task digest a file from the bytes that its reader asks for anyway.
    """
    token = _taps.set(taps)
    try:
        yield
    finally:
        _taps.reset(token)


def for_each_file(function: Callable[[InputFile], R], files: Sequence[InputFile]) -> list[R]:
    """Maps `function` over the files in order, in threads if the first lies in a store."""
    return storage.for_each(files[0].location, function, files) if files else []


def for_each_folder(function: Callable[[Location], R], files: Sequence[InputFile]) -> list[R]:
    """Calls `function` once for each folder of the files, and gives each file's result."""
    names = [file.path.rpartition("/")[0] for file in files]  # which hash faster than a Path
    examples = dict(zip(names, files, strict=True))
    folders = [file.location.parent for file in examples.values()]
    results = storage.for_each(folders[0], function, folders) if folders else []
    by_name = dict(zip(examples, results, strict=True))
    return [by_name[name] for name in names]


def local_paths(files: Sequence[InputFile]) -> list[Path]:
    """Local paths for the files of one folder. Objects are first copied into one folder."""
    if files[0].is_local:
        return [Path(file.path) for file in files]

    def download(folder: Path) -> None:
        for file in files:
            file.download(folder / file.name)

    folder = kept_copy(repr(files), sum(file.size for file in files), download)
    return [folder / file.name for file in files]


class Stamp(NamedTuple):
    """What any write to a local file changes. A copy may keep the mtime, but not the ctime."""

    size: int
    modified_at: int
    changed_at: int
    inode: int


def stamp_of(path: str | Path) -> Stamp | None:
    """A local file's stamp as of now, or None if it is absent."""
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)


def kept_copy(identity: str, size: int, download: Callable[[Path], None]) -> Path:
    """Gives a folder that `download` fills once per machine, however many processes ask for it.

    It is filled anew if any of its files has been written to or removed since.
    """
    from filelock import FileLock  # reading local shards does not need it

    folder = _copy_folder(identity)
    with FileLock(folder.with_suffix(".lock")):
        record = folder.with_suffix(".stamps")
        if not (folder.exists() and record.exists() and record.read_bytes() == _stamps_in(folder)):
            storage.remove(folder)
            _make_room(folder.parent, size)
            partial = folder.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            try:
                download(partial)
                for file in partial.iterdir():  # or a power cut could damage it and leave its stamp
                    storage.sync(file)
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
            record.write_bytes(_stamps_in(folder))
        os.utime(folder)
    return folder


def is_kept(identity: str) -> bool:
    """Whether `kept_copy` has filled a folder for this identity."""
    return _copy_folder(identity).exists()


def has_room_for(size: int) -> bool:
    """Whether to make a copy of this size, which one could do without.

    It must lie on a disk, and leave free a tenth of that, and as much as all the copies take.
    """
    folder, copies = private_folder(_COPIES), size
    _make_room(folder, 0)  # or old copies would keep out the new one that removes them
    for parent, _, names in os.walk(folder):  # both pass over what another process is moving
        copies += sum(storage.size_of(Path(parent, name)) or 0 for name in names)
    disk = shutil.disk_usage(folder)
    kept_free = max(copies, (disk.used + disk.free) / 10)
    return disk.free - size > kept_free and not is_in_memory(folder)


def _copy_folder(identity: str) -> Path:
    return private_folder(_COPIES) / hashlib.sha256(identity.encode()).hexdigest()[:32]


def _stamps_in(folder: Path) -> bytes:
    return repr([(file.name, stamp_of(file)) for file in sorted(folder.iterdir())]).encode()


def _make_room(cache: Path, size: int) -> None:
    """Removes the copies that are a day old, and more if the disk is short of room for `size`.

    The least recently used go first. Whoever has a removed copy open goes on reading it.
    """
    used = {}
    for folder in cache.iterdir():
        with suppress(FileNotFoundError):
            used[folder] = folder.stat().st_mtime
    for folder in sorted(used, key=used.__getitem__):
        with suppress(FileNotFoundError):
            is_tight = shutil.disk_usage(cache).free < 2 * size
            idle = time.time() - folder.stat().st_mtime
            if not folder.suffix and idle > (_MAY_GO_SECONDS if is_tight else _MUST_GO_SECONDS):
                shutil.rmtree(folder.rename(folder.with_suffix(".old")), ignore_errors=True)
