"""One run at a time on an output folder."""

import errno
import os
import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from trainshards import storage
from trainshards.catalog.manifest import WORK_FOLDER
from trainshards.sink.lease import busy, marked_as_ours
from trainshards.storage.locations import Location
from trainshards.storage.objects import ObjectPath

LOCK_FILE = "lock"

_NO_LOCKS_HERE = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def locked(output: Location) -> AbstractContextManager[bool]:
    """Yields False if the file system has no locks, as some network mounts do not."""
    if isinstance(output, ObjectPath):
        return marked_as_ours(output, output / WORK_FOLDER / LOCK_FILE)
    return _flocked(output)


@contextmanager
def _flocked(output: Path) -> Iterator[bool]:
    """The kernel frees the lock of a run that dies."""
    path = output / WORK_FOLDER / LOCK_FILE
    is_new = not output.exists()
    descriptor, is_locked = _acquire(path)
    try:
        with suppress(OSError):
            os.ftruncate(descriptor, 0)
            os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
        yield is_locked
    finally:
        with suppress(OSError):  # a lock file that stays blocks nobody
            storage.remove(path)
        os.close(descriptor)
        storage.remove_if_empty(path.parent)
        if is_new:
            storage.remove_if_empty(output)


def _acquire(path: Path) -> tuple[int, bool]:
    import fcntl

    while True:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        except FileNotFoundError:
            if path.is_symlink():
                raise
            continue  # the last holder has just removed the folder
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in _NO_LOCKS_HERE:
                return descriptor, False
            holder = os.read(descriptor, 200).decode(errors="replace") or "just started"
            os.close(descriptor)
            raise busy(path.parents[1], holder) from None
        # The last holder removes the file, and may have done so since it was opened here.
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), os.stat(path)):
                return descriptor, True
        os.close(descriptor)
