"""Runs a job on any other of Beam's runners, such as those for Flink and Spark."""

import logging
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import apache_beam as beam
import grpc
from apache_beam.options.pipeline_options import PipelineOptions, PortableOptions
from apache_beam.portability.api import beam_fn_api_pb2
from apache_beam.runners import create_runner

from beam_jobs.options import RunOptions
from beam_jobs.runners.base import Runner, Tick, in_background
from beam_jobs.runners.patching import grpc_bound_by, guarded_harness, internal, replaced, require
from beam_jobs.runners.stopping import cancel_job, poll, submitted
from beam_jobs.runners.wheel import delivery_arguments
from trainshards.core.errors import JobError, UsageError
from trainshards.sink.progress import ProgressLog, ProgressReader

# A worker's error comes back as the text of a traceback, to which Beam adds the step's name.
_OUR_ERROR = re.compile(
    r".*trainshards\.[\w.]+\.(?:Job|Usage|DamagedFile|DamagedChunk)Error: (.*?) \[while running ",
    re.DOTALL,
)
_LOGGERS_OF_ERRORS = ("", "apache_beam.runners.common", "apache_beam.runners.worker.sdk_worker")
_POOL = "runners.worker.worker_pool_main"
_STOPPED = "The job was stopped."


@dataclass(frozen=True)
class _StoppingLog(ProgressLog):
    """Ends a worker's share at its next chunk, once the file `stop_sign` is there."""

    stop_sign: Path | None = None

    def report(self, event: str, **numbers: Any) -> None:
        if self.stop_sign and self.stop_sign.exists():
            raise JobError(_STOPPED)
        super().report(event, **numbers)


class PortableRunner(Runner):
    """Wraps the runner that Beam knows by this name, and ships the package to Docker workers."""

    def __init__(self, running: RunOptions, beam_arguments: Sequence[str], scratch: Path) -> None:
        super().__init__(running, beam_arguments, scratch)
        try:
            self.engine = create_runner(self.name)
        except (ValueError, ImportError, AttributeError) as error:
            raise UsageError(f"cannot use --runner {self.name}: {error}") from error
        options = PipelineOptions(self.arguments).view_as(PortableOptions)
        environment, self._endpoint = options.environment_type, options.job_endpoint
        self._stop_sign = scratch / "stopped"
        self._busy_threads: set[int] = set()
        is_on_this_machine = any(word in self.name.lower() for word in ("prism", "direct"))
        self.works_here = environment == "LOOPBACK" or (is_on_this_machine and not environment)
        if environment in (None, "DOCKER") and not self.works_here:
            self.arguments += delivery_arguments(options, scratch)
        for name in _LOGGERS_OF_ERRORS:
            logging.getLogger(name).addFilter(_is_news)

    def close(self) -> None:
        """Lets Beam log every error again."""
        for name in _LOGGERS_OF_ERRORS:
            logging.getLogger(name).removeFilter(_is_news)

    def progress(self) -> tuple[ProgressLog, ProgressReader | None]:
        """Workers on this machine also learn through their log that the job is being stopped."""
        log, reader = super().progress()
        return (_StoppingLog(log.path, self._stop_sign) if self.works_here else log), reader

    def run(self, pipeline: beam.Pipeline, tick: Tick) -> None:
        """Raises JobError if a worker did, or if the job server does not answer."""
        try:
            self._run_or_cancel(pipeline, tick)
        except grpc.FutureTimeoutError as error:
            place = f" at {self._endpoint}" if self._endpoint else ""
            raise JobError(f"No job server answers{place}.") from error
        except RuntimeError as error:
            if ours := _OUR_ERROR.match(str(error)):
                raise JobError(ours[1]) from error
            raise

    def _run_or_cancel(self, pipeline: beam.Pipeline, tick: Tick) -> None:
        def stop(submission: Future[Any]) -> None:
            # A job server may call a job cancelled while workers in this process are still busy.
            self._stop_sign.touch()
            try:
                cancel_job(submission)
            finally:
                poll(lambda: not self._busy_threads)

        with self._patched_worker_pool(), submitted(pipeline.run, stop, tick) as result:
            in_background(result.wait_until_finish, tick)

    @contextmanager
    def _patched_worker_pool(self) -> Iterator[None]:
        """Patches the server that starts worker threads in this process, for LOOPBACK.

        It then listens only on 127.0.0.1, and its workers can be stopped. A job server reaches it
        only by TCP.
        """
        ports: list[int] = []

        def listen(bind: Callable[[str], int]) -> int:
            ports.append(bind("127.0.0.1:0"))
            return ports[-1]

        workers = SimpleNamespace(SdkHarness=guarded_harness(self._unless_stopped))
        with replaced(_POOL, "sdk_worker", workers), replaced(_POOL, "grpc", grpc_bound_by(listen)):
            if self.works_here:  # a trial, so that a failed patch shows before there is a job
                _, server = internal(f"{_POOL}.BeamFnExternalWorkerPoolServicer.start")()
                server.stop(None)
                require(ports, "its pool of workers could not be moved to 127.0.0.1")
            yield

    def _unless_stopped(self, task: Callable[[], Any], request: Any) -> Any:
        """Does a worker thread's task. Once the job is stopped, it refuses without a traceback."""
        self._busy_threads.add(threading.get_ident())
        try:
            if not self._stop_sign.exists():
                return task()
        except Exception:
            if not self._stop_sign.exists():
                raise
        finally:
            self._busy_threads.discard(threading.get_ident())
        return beam_fn_api_pb2.InstructionResponse(
            instruction_id=request.instruction_id, error=_STOPPED
        )


def _is_news(record: logging.LogRecord) -> bool:
    """Filters our own errors out of Beam's log, which repeats them. They are told at the end."""
    raised = record.exc_info[1] if record.exc_info else None
    return not (isinstance(raised, JobError) or _OUR_ERROR.match(record.getMessage()))


RUNNER = PortableRunner
