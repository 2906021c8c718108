"""A file of the input, as it was when the job was planned."""

import errno
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, TypeVar

from trainshards import storage
from trainshards.core.display import one_line
from trainshards.core.errors import JobError
from trainshards.storage.copies import kept_copy
from trainshards.storage.locations import Location

R = TypeVar("R")
Taps = Mapping["InputFile", Callable[[BinaryIO], BinaryIO]]

_COPY_BYTES = 2**23
_taps: ContextVar[Taps | None] = ContextVar("taps", default=None)


@dataclass(frozen=True)
class InputFile:
    """A file, with what tells whether it has changed.

    Attributes:
        version: The modification time, ETag or generation.
        named: Whether the user named it, so that it was not merely found in a folder.
        stamp: A local file's ctime and inode. Unlike the modification time, no copy keeps them.
    """

    location: Location
    size: int
    version: str
    named: bool = field(default=True, compare=False, repr=False)
    stamp: str = field(default="", repr=False)

    @classmethod
    def at(cls, location: Location, named: bool = True) -> "InputFile":
        """Looks the file up now."""
        if isinstance(location, Path):
            status = location.stat()
            stamp = f"{status.st_ctime_ns}:{status.st_ino}"
            return cls(location, status.st_size, str(status.st_mtime_ns), named, stamp)
        if (info := location.info()) is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(location))
        return cls(location, info.size, info.version, named)

    @property
    def path(self) -> str:
        """The absolute path or the URL, as messages and manifests show it."""
        return str(self.location)

    @property
    def name(self) -> str:
        """The last part of the path."""
        return self.location.name

    @property
    def changed_at(self) -> int:
        """The ctime in nanoseconds, or 0 for an object."""
        return int(self.stamp.partition(":")[0] or 0)

    def open(self) -> BinaryIO:
        """A seekable stream of the bytes as stored, not unpacked."""
        stream = storage.open_binary(self.location, self.size)
        tap = (_taps.get() or {}).get(self)
        return tap(stream) if tap else stream

    def head(self, size: int) -> bytes:
        """The first `size` bytes as stored, or all of a shorter file."""
        with self.open() as file:
            return file.read(size)

    def check_unchanged(self) -> None:
        """Stops the job if the file is no longer the planned one."""
        now = InputFile.at(self.location)
        # Machines that share a file agree on its ctime, but not always on its inode.
        is_swapped = self.stamp and now.changed_at != self.changed_at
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
    """Passes each stream of these files that the block opens through the file's function."""
    token = _taps.set(taps)
    try:
        yield
    finally:
        _taps.reset(token)


def for_each_file(function: Callable[[InputFile], R], files: Sequence[InputFile]) -> list[R]:
    """Keeps the order, and works on several at once if the first lies in a store."""
    return storage.for_each(files[0].location, function, files) if files else []


def for_each_folder(
    function: Callable[[Location], R], files: Sequence[InputFile]
) -> dict[Location, R]:
    """Likewise for each folder that holds some of the files."""
    folders = list(dict.fromkeys(file.location.parent for file in files))
    results = storage.for_each(folders[0], function, folders) if folders else []
    return dict(zip(folders, results, strict=True))


def local_paths(files: Sequence[InputFile]) -> list[Path]:
    """The files of one folder, or else copies of them that lie together."""
    if isinstance(files[0].location, Path):
        return [Path(file.path) for file in files]

    def download(folder: Path) -> None:
        for file in files:
            file.download(folder / file.name)

    folder = kept_copy(repr(files), sum(file.size for file in files), download)
    return [folder / file.name for file in files]
