"""What the leader and its followers both do: wait for each other, and run Dask's workers."""

import asyncio
import logging
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self, TypeVar

import distributed
from dask.system import CPU_COUNT

from beam_jobs.cli.console import notify
from beam_jobs.cli.exits import STOP_SIGNALS
from beam_jobs.cli.startup import import_beam
from beam_jobs.runners.dask_base import NO_DASHBOARD
from beam_jobs.runners.slurm.tasks import APART, Task
from trainshards.core.errors import JobError
from trainshards.storage.private import cache_folder, make_private

T = TypeVar("T")

# Many tasks that import from one shared file system can start minutes apart.
PATIENCE_SECONDS = 300
_QUIET_SECONDS = 20
ADVICE = (
    "Every task of this srun must run the command, reach the others, and see the same {folder}. "
    f"BEAM_JOBS_CACHE moves that folder.\n{APART}"
)


class Link:
    """One task's part in the cluster. Dask's servers run in a thread, until the `with` block ends.

    Attributes:
        held: All that is closed at that end.
    """

    def __init__(self, task: Task) -> None:
        self.task, self.held = task, ExitStack()
        self._loop = asyncio.new_event_loop()
        self._nannies: list[distributed.Nanny] = []

    def __enter__(self) -> Self:
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self.held.callback(self._loop.call_soon_threadsafe, self._loop.stop)
        self._scratch = self.held.enter_context(
            tempfile.TemporaryDirectory(prefix="beam-jobs-", ignore_cleanup_errors=True)
        )
        return self

    def __exit__(self, *_: object) -> None:
        with self.held:
            self.stop_workers()

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """Starts a coroutine in Dask's thread."""
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def call(self, work: Coroutine[Any, Any, T]) -> T:
        """Returns the result of a coroutine, which runs in Dask's thread."""
        return self.start(work).result()

    def key_file(self) -> Path:
        """Gives the file in which the leader leaves the scheduler's address and key."""
        try:
            return make_private(cache_folder() / "slurm") / self.task.meeting
        except OSError as error:
            raise JobError(
                f"The tasks of srun cannot keep their key in {cache_folder() / 'slurm'}.\n"
                "Set BEAM_JOBS_CACHE to a folder that all the nodes share, and that only you can "
                "write to."
            ) from error

    def start_workers(self, address: str, security: Any, count: int) -> None:
        """Starts `count` worker processes, or if that is 0, one for each of this task's cores."""

        async def start() -> None:
            self._nannies += [
                distributed.Nanny(
                    address,
                    security=security,
                    nthreads=1,
                    # Slurm limits the memory. Dask would pause a worker for good at a share of it.
                    memory_limit=0,
                    preload=[__name__],
                    local_directory=self._scratch,
                    silence_logs=logging.CRITICAL,
                    **NO_DASHBOARD,
                )
                for _ in range(count or min(self.task.cores, CPU_COUNT))
            ]
            await _all(self._nannies)

        self.call(start())

    def stop_workers(self) -> None:
        """Returns when this task's worker processes have ended."""
        self.call(_all(nanny.close() for nanny in self._nannies))


def wait_until(is_done: Callable[[], bool], notice: str | None = None) -> bool:
    """Returns False if the other tasks take too long. It prints the notice if they are slow."""
    started = time.monotonic()
    while not is_done():
        waited = time.monotonic() - started
        if waited > PATIENCE_SECONDS:
            return False
        if notice and waited > _QUIET_SECONDS:
            notify(notice)
            notice = None
        time.sleep(min(0.05 + waited / 20, 1))
    return True


async def _all(works: Any) -> None:
    await asyncio.gather(*works)


def dask_setup(_worker: Any) -> None:
    """Prepares a worker's process. Dask calls it there, since this module is its preload."""
    # Slurm signals every process of a task, and it is for the leader to stop the job.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    import_beam(local_only=True)
    from beam_jobs.runners.worker import use_threads

    use_threads(1)
