"""One run at a time on an output folder."""

import errno
import os
import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from trainshards import storage
from trainshards.catalog.manifest import WORK_FOLDER
from trainshards.sink.publishing.lease import busy, marked_as_ours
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
    from filelock import FileLock, Timeout  # a run that is up to date takes no lock

    path = output / WORK_FOLDER / LOCK_FILE
    is_new = not output.exists()
    lock = FileLock(path, blocking=False, fallback_to_soft=False)
    try:
        lock.acquire()
    except Timeout:
        raise busy(output, _holder(path) or "just started") from None
    except (FileNotFoundError, FileExistsError):
        if path.parent.is_file() or any(one.is_symlink() for one in (path, *path.parents[:2])):
            raise
        raise busy(output, "just ending") from None  # it removed the folder under our hands
    except OSError as error:
        if error.errno not in _NO_LOCKS_HERE:
            raise
    try:
        with suppress(OSError):
            path.write_text(f"process {os.getpid()} on {socket.gethostname()}")
        yield lock.is_locked
    finally:
        with suppress(OSError):  # a lock file that stays blocks nobody
            storage.remove(path)
        lock.release()
        storage.remove_if_empty(path.parent)
        if is_new:
            storage.remove_if_empty(output)


def _holder(path: Path) -> str | None:
    with suppress(OSError):  # the holder may have just ended
        return path.read_text(errors="replace")
    return None
