"""Any other of Beam's runners, such as those for Flink and Spark."""

import logging
import re
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import apache_beam as beam
import grpc
from apache_beam.options.pipeline_options import PipelineOptions, PortableOptions
from apache_beam.runners import create_runner

from beam_jobs.options import RunOptions
from beam_jobs.runners.base import Runner, Tick, in_background
from beam_jobs.runners.stopping import cancel_job, poll, submitted
from beam_jobs.runners.wheel import delivery_arguments
from trainshards.core.errors import JobError, UsageError
from trainshards.sink.progress import ProgressLog, ProgressReader
from trainshards.storage.locations import Location
from transforms.beam_internals import loopback_workers

# A worker's error comes back as the text of a traceback, to which Beam adds the step's name.
_OUR_ERROR = re.compile(
    r".*trainshards\.[\w.]+\.(?:Job|Usage|DamagedFile|DamagedChunk)Error: (.*?) \[while running ",
    re.DOTALL,
)
_LOGGERS_OF_ERRORS = ("", "apache_beam.runners.common", "apache_beam.runners.worker.sdk_worker")


@dataclass(frozen=True)
class _StoppingLog(ProgressLog):
    """Ends a worker's share at its next chunk, once the file `stop_sign` is there."""

    stop_sign: Path | None = None

    def report(self, event: str, **numbers: Any) -> None:
        if self.stop_sign and self.stop_sign.exists():
            raise JobError("The job was stopped.")
        super().report(event, **numbers)


class PortableRunner(Runner):
    """Wraps the runner that Beam knows by this name, and ships the package to Docker workers."""

    def __init__(self, running: RunOptions, beam_arguments: Sequence[str], scratch: Path) -> None:
        super().__init__(running, beam_arguments, scratch)
        try:
            self.engine = create_runner(self.name)
        except (ValueError, ImportError, AttributeError) as error:
            raise UsageError(f"cannot use --runner {self.name}: {error}") from error
        options = PipelineOptions(self.arguments)
        environment = options.view_as(PortableOptions).environment_type
        self._stop_sign = scratch / "stopped"
        self._endpoint = options.view_as(PortableOptions).job_endpoint
        is_on_this_machine = any(word in self.name.lower() for word in ("prism", "direct"))
        self._works_here = environment == "LOOPBACK" or (is_on_this_machine and not environment)
        if environment in (None, "DOCKER") and not self._works_here:
            self.arguments += delivery_arguments(options, scratch)
        for name in _LOGGERS_OF_ERRORS:
            logging.getLogger(name).addFilter(_is_news)

    def close(self) -> None:
        """Lets Beam log every error again."""
        for name in _LOGGERS_OF_ERRORS:
            logging.getLogger(name).removeFilter(_is_news)

    def check_reach(self, inputs: Sequence[Location], outputs: Sequence[Location]) -> None:
        """Raises UsageError for a local path, unless the workers run on this machine."""
        if not self._works_here:
            self.refuse_local([*inputs, *outputs])

    def progress(self) -> tuple[ProgressLog, ProgressReader | None]:
        """There is a reader only if the workers run on this machine."""
        if not self._works_here:
            return ProgressLog(), None
        log, reader = super().progress()
        return _StoppingLog(log.path, self._stop_sign), reader

    def execute(self, pipeline: beam.Pipeline, tick: Tick) -> None:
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
                poll(are_idle)

        with (
            loopback_workers(self._stop_sign.exists) as are_idle,
            submitted(pipeline.run, stop, tick) as result,
        ):
            in_background(result.wait_until_finish, tick)


def _is_news(record: logging.LogRecord) -> bool:
    """Beam logs a worker's traceback several times over. Our own errors are told at the end."""
    raised = record.exc_info[1] if record.exc_info else None
    return not (isinstance(raised, JobError) or _OUR_ERROR.match(record.getMessage()))


RUNNER = PortableRunner
