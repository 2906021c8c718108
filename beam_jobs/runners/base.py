"""What a job needs from a runner, beyond what Beam offers."""

import contextvars
import math
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions

from beam_jobs.options import RunOptions
from trainshards.core.errors import UsageError
from trainshards.sink.progress import ProgressLog, ProgressReader
from trainshards.storage.locations import Location
from transforms.wiring import Wiring

T = TypeVar("T")
Tick = Callable[[], None]
_TICK_SECONDS = 0.1


class Runner:
    """One of Beam's runners, and what a job must do around it.

    Attributes:
        engine: Beam's own runner object.
        waits: Whether `run` returns only when the pipeline has ended.
        works_here: Whether the workers run on this machine, and so see its files.
        local_cores: How many cores of this machine the job may use, for planning too.
    """

    engine: Any
    waits = True
    works_here = False
    local_cores = 1

    def __init__(self, options: RunOptions, beam_arguments: Sequence[str], scratch: Path) -> None:
        self.name, self.arguments, self.scratch = options.runner, list(beam_arguments), scratch

    def close(self) -> None:
        """Ends whatever the runner has started."""

    def check_reach(self, inputs: Sequence[Location], outputs: Sequence[Location]) -> None:
        """Raises an error if the workers will not see these paths."""
        for path in (*inputs, *outputs):
            if isinstance(path, Path) and not self.works_here:
                raise UsageError(
                    f"the workers of {self.name} cannot reach {path}, which is on this machine. "
                    "Give gs:// or s3:// paths for the input and the output."
                )

    def progress(self) -> tuple[ProgressLog, ProgressReader | None]:
        """Returns the log that the workers report to, and its reader if the launcher has one."""
        if not self.works_here:
            return ProgressLog(), None
        (self.scratch / "progress").unlink(missing_ok=True)  # that of an earlier pipeline
        return ProgressLog(self.scratch / "progress"), ProgressReader(self.scratch / "progress")

    def new_pipeline(self) -> beam.Pipeline:
        """Returns an empty pipeline for this runner."""
        # A batch job is never updated in place, so labels that repeat can simply be numbered.
        options = PipelineOptions([*self.arguments, "--auto_unique_labels"])
        return beam.Pipeline(self.engine, options)

    def warm_up(self, works: Sequence[Any]) -> None:
        """Is told of a pipeline's steps before its input is listed, and may get ready for them."""

    def expand(self, wiring: Wiring) -> None:
        """Fills the pipeline's placeholders, in the way that suits this runner."""
        wiring.fill(fuse=False)

    def run(self, pipeline: beam.Pipeline, tick: Tick) -> None:
        """Runs the expanded pipeline, and calls `tick` meanwhile.

        If the runner waits, no worker writes any more once this has returned or raised.
        """
        raise NotImplementedError


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Counts the cores that this process may use. A container sees more than its quota allows."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup 2 and 1
        with suppress(OSError, ValueError):  # no such file, or a quota of "max"
            quota, period = " ".join((cgroup / name).read_text() for name in files).split()
            if int(quota) > 0:
                return min(cores or 1, math.ceil(int(quota) / int(period)))
    return cores or 1


def in_thread(run: Callable[[], T]) -> Future[T]:
    """Starts `run` in a daemon thread.

    After a failure Beam may wait for ever, and an executor's thread would keep the process alive.
    """
    outcome: Future[T] = Future()

    def work() -> None:
        try:
            outcome.set_result(run())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=[work], daemon=True).start()
    return outcome


def in_background(run: Callable[[], T], tick: Tick) -> T:
    """Returns the result of `run`, and calls `tick` while it waits for that."""
    outcome = in_thread(run)
    while not wait([outcome], timeout=_TICK_SECONDS).done:
        tick()
    return outcome.result()
