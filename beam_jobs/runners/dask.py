"""Runs a job on a Dask cluster: one that the flags name, or one that it starts on this machine."""

import collections
import concurrent.futures
import functools
import logging
import os
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions

from beam_jobs.cli.console import notify
from beam_jobs.options import RunOptions
from beam_jobs.runners.base import Runner, Tick, in_background, usable_cores
from beam_jobs.runners.dask_base import NO_DASHBOARD, private_cluster
from beam_jobs.runners.stopping import poll, submitted
from trainshards.core.errors import JobError
from trainshards.sink.progress import ProgressLog, ProgressReader
from trainshards.storage.locations import Location
from trainshards.version import __version__
from transforms.wiring import Wiring

try:
    import distributed
    from apache_beam.runners.dask.dask_runner import DaskOptions
    from apache_beam.runners.dask.dask_runner import DaskRunner as Engine
except ImportError as error:
    raise JobError('DaskRunner needs: pip install "beam-jobs[dask]"') from error

# Beam's default puts a small job on one worker, and many partitions make a GroupByKey explode.
_PARTITIONS_PER_THREAD = 4


@dataclass(frozen=True)
class _Events(ProgressLog):
    """Sends a worker's progress as Dask events, and ends its task if that has been cancelled."""

    topic: str = ""

    def report(self, event: str, **numbers: Any) -> None:
        worker = distributed.get_worker()
        # Dask lets the tasks of a job that has ended run on, and a task is many chunks long.
        task = worker.state.tasks.get(worker.get_current_task())
        if task is not None and task.state == "cancelled":
            raise JobError("The job was stopped.")
        worker.log_event(self.topic, {"event": event, **numbers})


class _EventReader(ProgressReader):
    def __init__(self, client: Any, topic: str) -> None:
        self._events: collections.deque[dict[str, Any]] = collections.deque()
        client.subscribe_topic(topic, lambda stamped: self._events.append(stamped[1]))

    def new_events(self) -> Iterator[dict[str, Any]]:
        while self._events:
            yield self._events.popleft()


class DaskRunner(Runner):
    """Connects to the scheduler that the options name, or else starts a local cluster."""

    def __init__(self, running: RunOptions, beam_arguments: Sequence[str], scratch: Path) -> None:
        super().__init__(running, beam_arguments, scratch)
        logging.getLogger("distributed").setLevel(logging.CRITICAL)
        self.engine, self._resources = Engine(), ExitStack()
        options = PipelineOptions(self.arguments).view_as(DaskOptions)
        if not (options.address or options.scheduler_file):
            options.address = self._start_cluster(running.direct_num_workers)
            self.arguments.append(f"--dask_client_address={options.address}")
        place = {"address": options.address, "scheduler_file": options.scheduler_file}
        try:
            self._client = distributed.Client(**place, timeout=options.timeout or 10)
        except (OSError, ValueError) as error:
            scheduler = options.address or options.scheduler_file
            raise JobError(f"No Dask scheduler answers at {scheduler}.") from error
        self._resources.callback(self._client.close)
        if not self._client.nthreads():
            notify("Waiting for a Dask worker.")
            self._client.wait_for_workers(1)
        if not (options.npartitions or options.partition_size):
            threads = sum(self._client.nthreads().values())
            self.arguments.append(f"--dask_npartitions={_PARTITIONS_PER_THREAD * threads}")

    def close(self) -> None:
        """Closes the clients, and the cluster if this runner started it."""
        self._resources.close()

    def check_reach(self, inputs: Sequence[Location], outputs: Sequence[Location]) -> None:
        """Raises JobError unless each worker has this release, and sees the local paths."""
        probes = {path: _nearest_existing(path) for path in inputs if isinstance(path, Path)}

        def look(paths: list[Path]) -> tuple[str, list[bool]]:  # nested, so it travels by value
            import trainshards

            # Path.exists would raise for a closed folder, which would pass for a lost worker.
            return trainshards.__version__, [os.path.exists(path) for path in paths]

        with ExitStack() as stack:
            for output in (one for one in outputs if isinstance(one, Path)):
                # Every machine has a /tmp, so only a new file shows that it is the same one.
                with suppress(OSError):  # the job itself reports a folder that cannot be written
                    folder = _nearest_existing(output.parent)
                    marker = stack.enter_context(
                        tempfile.NamedTemporaryFile(dir=folder, prefix=".")
                    )
                    probes[output] = Path(marker.name)
            answers = self._client.run(look, list(probes.values()), on_error="return")
        for worker, answer in answers.items():
            if isinstance(answer, OSError):  # it has just gone, and Dask goes on without it
                continue
            if isinstance(answer, Exception) or answer[0] != __version__:
                raise JobError(f"The Dask worker {worker} needs beam-jobs {__version__} installed.")
            if not all(answer[1]):
                raise JobError(
                    f"The Dask worker {worker} cannot reach {list(probes)[answer[1].index(False)]}."
                    "\nUse a file system that all workers share, gs:// or s3://."
                )

    def expand(self, wiring: Wiring) -> None:
        """Fuses the steps, since Dask would keep the whole result of each in memory."""
        # Dask deals elements out by their hashes, so a worker may get several times its share.
        threads = max(1, sum(self._client.nthreads().values()))
        wiring.fill(fuse=True, workers=_PARTITIONS_PER_THREAD * threads)

    def progress(self) -> tuple[ProgressLog, ProgressReader | None]:
        """Reports travel as Dask events, under a topic that is new for each call."""
        topic = f"beam-jobs-{uuid.uuid4().hex}"
        return _Events(topic=topic), _EventReader(self._client, topic)

    def run(self, pipeline: beam.Pipeline, tick: Tick) -> None:
        """Raises JobError if workers keep dying on one task, or if the scheduler goes away."""
        try:
            # Every task of the job carries the id of this span.
            with (
                distributed.span("beam-jobs") as span,
                submitted(pipeline.run, functools.partial(self._stop, span), tick) as result,
            ):
                self._resources.callback(result.client.close)
                in_background(result.wait_until_finish, tick)
        except distributed.KilledWorker as error:
            raise JobError(
                "Several Dask workers died on one task, most likely for want of memory.\n"
                "Give them more, then run the same command again: it resumes."
            ) from error
        except concurrent.futures.CancelledError as error:
            raise JobError("The Dask scheduler has gone.\nThe same command resumes.") from error

    def _stop(self, span: str, submission: concurrent.futures.Future[Any]) -> None:
        """Cancels the job, and waits for the tasks that have started.

        Dask cannot end those, so `_Events` makes each end itself after its current chunk.
        """

        # They are nested, so that they travel by value.
        def is_dropped(dask_scheduler: Any) -> bool:
            known = dask_scheduler.extensions["spans"].spans
            return span not in known or bool(known[span].done)

        def is_busy(dask_worker: Any) -> bool:
            state = dask_worker.state
            return any(task.span_id == span for task in (*state.all_running_tasks, *state.ready))

        if submission.exception() or self._client.status != "running":
            return
        submission.result().cancel()
        poll(lambda: self._client.run_on_scheduler(is_dropped))
        poll(lambda: not any(self._client.run(is_busy, on_error="ignore").values()))

    def _start_cluster(self, workers: int) -> str:
        """Starts a cluster on this machine, and returns its address.

        Dask has no Unix sockets, so its ports admit only those who have a key made for this run.
        """
        security = distributed.Security.temporary()
        self._resources.enter_context(private_cluster(security))
        cluster = distributed.LocalCluster(
            n_workers=workers or usable_cores(),
            threads_per_worker=1,
            host="127.0.0.1",
            security=security,
            dashboard_address=NO_DASHBOARD["dashboard_address"],
            scheduler_kwargs=NO_DASHBOARD,
            silence_logs=logging.CRITICAL,
        )
        return self._resources.enter_context(cluster).scheduler_address


def _nearest_existing(path: Path) -> Path:
    return next(place for place in (path, *path.parents) if place.exists())


RUNNER = DaskRunner
