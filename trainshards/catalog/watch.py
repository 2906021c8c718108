"""Notices when a local file is no longer the one that a data set was opened with."""

from collections.abc import Iterator
from contextlib import contextmanager

from trainshards.core.display import one_line
from trainshards.core.errors import DamagedFileError
from trainshards.storage.checksums import crc32c_of_file
from trainshards.storage.files import InputFile
from trainshards.storage.stamps import Stamp, stamp_of


class FileWatch:
    """Checks that a path still has the bytes that it had when `file` was looked up.

    That usually takes one `stat`. If the file's times have changed, as they also do on `chmod`, on
    another machine's copy, or when a job writes the same bytes again, its checksum decides. A file
    without a checksum then counts as changed.
    """

    def __init__(self, file: InputFile, checksum: int | None) -> None:
        self._file, self._path, self._checksum = file, file.path, checksum
        self._accepted: Stamp | None = None

    def check(self, *, is_mapped: bool = False) -> None:
        """Raises DamagedFileError if the file has changed.

        With `is_mapped`, the file may have been removed or replaced since the last check, because
        a memory map goes on showing the old one.
        """
        now = stamp_of(self._path)
        if self._accepted:
            if now == self._accepted:
                return
            if is_mapped and (now is None or now.inode != self._accepted.inode):
                return
        if now is None or not self._has_old_bytes(now):
            raise DamagedFileError(
                f"{one_line(self._path)} changed while it was being read, so its rows may not be "
                "those that were opened.\nOpen the data again, and do not overwrite data in use."
            )
        self._accepted = now

    def _has_old_bytes(self, now: Stamp) -> bool:
        file = self._file
        if now.size != file.size:
            return False
        # Machines that share a file agree on its times, but not always on its inode.
        if str(now.modified_at) == file.version and now.changed_at == file.changed_at:
            return True
        return self._checksum is not None and crc32c_of_file(file.location) == self._checksum


@contextmanager
def unchanged(watches: list[FileWatch]) -> Iterator[None]:
    """For a block that opens these files by their paths. A change outranks any error it causes."""
    for watch in watches:
        watch.check()
    try:
        yield
    finally:
        for watch in watches:
            watch.check()
