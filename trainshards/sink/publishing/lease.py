"""An object store has no locks, so a run leaves a marker there and keeps it fresh."""

import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from trainshards import storage
from trainshards.core.errors import JobError
from trainshards.storage.locations import Location
from trainshards.storage.objects import ObjectPath
from trainshards.storage.retries import giving_up_at

_RENEW_SECONDS, STALE_SECONDS = 20, 120


def busy(output: Location, holder: str) -> JobError:
    """The error that refuses a second run. `holder` describes the first."""
    return JobError(
        f"Another run ({holder}) is writing to {output}.\n"
        "Wait for it to end, or choose another `output`."
    )


@contextmanager
def marked_as_ours(output: ObjectPath, marker: ObjectPath) -> Iterator[bool]:
    """Refuses a live run's marker, and replaces a dead one's. A thread renews ours."""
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
        raise busy(output, f"process {holder['pid']} on {holder['host']}; {grace}")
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
            if not (holder := rival()):
                marker.delete()
    if holder:
        raise JobError(
            f"Another run (process {holder['pid']} on {holder['host']}) took {output} over while "
            "this one could not reach the store.\nWhen it has ended, run the command again."
        )


def _is_alive(holder: dict[str, Any]) -> bool:
    if (
        holder["pids"]
        and holder["pids"] == _pid_space()
        and not Path(f"/proc/{holder['pid']}").exists()
    ):
        return False
    return time.time() - holder["time"] < STALE_SECONDS


def _pid_space() -> str | None:
    """Names the boot and the container in which process ids mean the same."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink(
            "/proc/self/ns/pid"
        )
    return None
