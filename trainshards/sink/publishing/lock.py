"""Lets one run at a time write to an output folder.

On a disk that is a lock on a file. An object store has no locks, so there a run takes a lease: it
leaves a marker, and keeps that fresh.
"""

import errno
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from trainshards import storage
from trainshards.catalog.manifest import WORK_FOLDER
from trainshards.core.errors import JobError
from trainshards.storage.locations import Location
from trainshards.storage.objects import ObjectPath
from trainshards.storage.retries import giving_up_at

LOCK_FILE = "lock"

_NO_LOCKS_HERE = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)

_RENEW_SECONDS, STALE_SECONDS = 20, 120


def locked(output: Location) -> AbstractContextManager[bool]:
    """Locks the output for a `with` block. Raises JobError if another run holds it.

    The block gets False if the file system has no locks, as on some network mounts.
    """
    if isinstance(output, ObjectPath):
        return _leased(output, output / WORK_FOLDER / LOCK_FILE)
    return _flocked(output)


@contextmanager
def _flocked(output: Path) -> Iterator[bool]:
    """Locks a local folder. The kernel frees the lock of a run that dies."""
    from filelock import FileLock, Timeout  # a run that is up to date takes no lock

    path = output / WORK_FOLDER / LOCK_FILE
    is_new = not output.exists()
    lock = FileLock(path, blocking=False, fallback_to_soft=False)
    try:
        lock.acquire()
    except Timeout:
        raise _busy(output, _holder(path) or "just started") from None
    except (FileNotFoundError, FileExistsError):
        if path.parent.is_file() or any(one.is_symlink() for one in (path, *path.parents[:2])):
            raise
        raise _busy(output, "just ending") from None  # it removed the folder under our hands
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
    """Reads who holds the lock, as that run has written into the file."""
    with suppress(OSError):  # the holder may have just ended
        return path.read_text(errors="replace")
    return None


def _busy(output: Location, holder: str) -> JobError:
    """Makes the error that refuses a second run. `holder` describes the first."""
    return JobError(
        f"Another run ({holder}) is writing to {output}.\n"
        "Wait for it to end, or choose another `output`."
    )


@contextmanager
def _leased(output: ObjectPath, marker: ObjectPath) -> Iterator[bool]:
    """Holds a lease on an object store's folder, which a thread renews.

    It refuses a live run's marker, and replaces a dead run's. If the lease lapsed and another run
    took over meanwhile, that raises JobError at the end.
    """
    ours = {"host": socket.gethostname(), "pids": _pid_space(), "pid": os.getpid()}
    ours["run"] = uuid.uuid4().hex

    def write(only_new: bool = False) -> None:
        marker.write_bytes(json.dumps(ours | {"time": time.time()}).encode(), only_new=only_new)

    def rival() -> dict[str, Any] | None:
        holder = storage.read_json(marker)
        return holder if holder and holder["run"] != ours["run"] else None

    def renew() -> None:
        # One try at a time, since a later one would store an old time, or replace a rival's.
        with giving_up_at(at_once):
            while not ended.wait(_RENEW_SECONDS):
                with suppress(JobError, OSError):
                    if rival():  # ours lapsed while the store was out of our reach
                        return
                    write()

    holder = storage.read_json(marker)
    if holder is None or not _is_alive(holder):
        # A write whose answer was lost meets itself when it is tried again, so the content decides.
        with suppress(FileExistsError):
            write(only_new=holder is None and not marker.is_file())
        holder = rival()
    if holder:
        grace = f"a dead run's marker lapses after {STALE_SECONDS} s"
        raise _busy(output, f"process {holder['pid']} on {holder['host']}; {grace}")
    ended, at_once, has_failed = threading.Event(), threading.Event(), threading.Event()
    at_once.set()
    renewing = threading.Thread(target=renew, daemon=True)
    renewing.start()
    try:
        yield True
    except BaseException:
        has_failed.set()
        raise
    finally:
        ended.set()
        renewing.join()
        with suppress(JobError), giving_up_at(has_failed):  # a marker that stays lapses
            holder = rival()
            if not holder:
                marker.delete()
    if holder:
        raise JobError(
            f"Another run (process {holder['pid']} on {holder['host']}) took {output} over while "
            "this one could not reach the store.\nWhen it has ended, run the command again."
        )


def _is_alive(holder: dict[str, Any]) -> bool:
    """Whether a marker's run may still be going: its marker is fresh, and it is not known dead."""
    is_on_this_machine = holder["pids"] and holder["pids"] == _pid_space()
    if is_on_this_machine and not Path(f"/proc/{holder['pid']}").exists():
        return False
    return time.time() - holder["time"] < STALE_SECONDS


def _pid_space() -> str | None:
    """Names the boot and the container in which process ids mean the same."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return boot + os.readlink("/proc/self/ns/pid")
    return None
