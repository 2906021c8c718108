"""Goes through the members of a zip or tar file. One that is cut short is always an error."""

import lzma
import posixpath
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, BinaryIO, NamedTuple

from trainshards.core.display import one_line
from trainshards.core.errors import DamagedFileError, JobError
from trainshards.storage.decoding import BLOCK_BYTES, read_blocks
from trainshards.storage.listing import natural_key

_TAR_READ_BYTES = 2**16  # tarfile copies the rest of a block for each header
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError)


class Member(NamedTuple):
    """A file in an archive.

    `read` works until the next member is asked for. It is None for a link or a device.
    """

    name: str
    size: int
    read: Callable[[int], bytes] | None


def members(file: BinaryIO, path: str, compression: str | None) -> Iterator[Member]:
    """Yields an archive's files: those of a zip sorted by name, and those of a tar as stored."""
    file.seek(0)
    is_zip = file.read(4) in (b"PK\x03\x04", b"PK\x05\x06")
    file.seek(0)
    with _reporting_damage(path):
        for name, size, read in _zipped(file, path) if is_zip else _tarred(file, path, compression):
            # Names are only shown, and nothing is ever written under one.
            shown = posixpath.normpath("/" + name.replace("\\", "/")).lstrip("/")
            # The caller reads outside this generator, so `read` needs a guard of its own.
            yield Member(one_line(shown), size, read and _reporting_damage(path)(read))


@contextmanager
def _reporting_damage(path: str) -> Iterator[None]:
    """Turns the libraries' errors into DamagedFileError, as a block or as a decorator."""
    try:
        yield
    except _DAMAGE as error:
        if getattr(error, "errno", None):  # the disk's fault, and not the archive's
            raise
        problem = f"the archive is cut short or corrupt ({error})"
        raise DamagedFileError.at(path, problem) from error


def _zipped(file: BinaryIO, path: str) -> Iterator[Member]:
    with zipfile.ZipFile(file) as archive:
        for info in sorted(archive.infolist(), key=lambda info: natural_key(info.filename)):
            if stat.S_ISLNK(info.external_attr >> 16):
                yield Member(info.filename, 0, None)
            elif not info.is_dir():
                try:
                    content = archive.open(info)
                except RuntimeError as error:  # which NotImplementedError is too
                    cause = "a password" if info.flag_bits & 1 else "a rare kind of compression"
                    raise JobError(f"{one_line(path)} has {cause}. Unpack it first.") from error
                with content:
                    yield Member(info.filename, info.file_size, content.read)


def _tarred(file: BinaryIO, path: str, compression: str | None) -> Iterator[Member]:
    # In stream mode tarfile asks only for the next block, and buffers it itself.
    blocks = read_blocks(file, path, compression, _TAR_READ_BYTES)
    stream: Any = SimpleNamespace(read=lambda _: next(blocks, b""))
    with tarfile.open(fileobj=stream, mode="r|", tarinfo=_StrictHeader) as archive:
        for info in archive:
            if not info.isdir():
                content = archive.extractfile(info) if info.isfile() else None
                yield Member(info.name, info.size, content.read if content else None)
        # Reading to the end checks the compression's checksum too.
        while rest := archive.fileobj.read(BLOCK_BYTES):
            if rest.strip(b"\0"):
                raise JobError(
                    f"{one_line(path)} goes on after its end, as archives do that were "
                    "joined with `cat`.\n"
                    "Unpack it first, with `tar --ignore-zeros`."
                )


class _StrictHeader(tarfile.TarInfo):
    """Makes a missing or broken header an error. tarfile would take it for the archive's end."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(error) from error
