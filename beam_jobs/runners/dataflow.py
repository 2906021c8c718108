"""Runs a job on Google Cloud Dataflow."""

import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.dataflow.dataflow_runner import DataflowRunner as Engine
from apache_beam.runners.dataflow.dataflow_runner import DataflowRuntimeException

from beam_jobs.cli.console import notify
from beam_jobs.options import RunOptions
from beam_jobs.runners.base import Runner, Tick, in_background
from beam_jobs.runners.patching import internal
from beam_jobs.runners.stopping import cancel_job, submitted
from beam_jobs.runners.wheel import delivery_arguments
from trainshards.core.errors import JobError, UsageError

_CONSOLE = "https://console.cloud.google.com/dataflow/jobs/{region}/{job}?project={project}"


class DataflowRunner(Runner):
    """Submits the pipeline as a job. It needs `project`, `region` and `temp_location`."""

    def __init__(self, running: RunOptions, beam_arguments: Sequence[str], scratch: Path) -> None:
        super().__init__(running, beam_arguments, scratch)
        options = PipelineOptions(self.arguments)
        self._given = given = options.get_all_options(drop_default=True)
        missing = [name for name in ("project", "region", "temp_location") if name not in given]
        if missing:
            raise UsageError(f"DataflowRunner needs --{' and --'.join(missing)}")
        if given.get("no_auth"):
            # Beam's file system looks for credentials regardless, unless it thinks it has done so.
            internal("internal.gcp.auth._Credentials", "_credentials_init")._credentials_init = True
        logging.getLogger().setLevel(logging.ERROR)
        # This one warns of a bucket with soft delete, in which staging stays billed.
        logging.getLogger(PipelineOptions.__module__).setLevel(logging.WARNING)
        # The job's page has its log.
        logging.getLogger(Engine.__module__).setLevel(logging.CRITICAL)
        self.engine = Engine()
        self.waits = not (given.get("template_location") or given.get("no_wait_until_finish"))
        self.arguments += delivery_arguments(options, scratch)

    def new_pipeline(self) -> beam.Pipeline:
        """Returns an empty pipeline. Beam may ask Google's services while it checks the options."""
        with _reported():
            return super().new_pipeline()

    def run(self, pipeline: beam.Pipeline, tick: Tick) -> None:
        """Waits for the job unless told not to. If interrupted, it cancels the job first."""
        with _reported(), submitted(pipeline.run, _cancel, tick) as result:
            if result.has_job:
                notify(f"Submitted: {_CONSOLE.format(job=result.job_id(), **self._given)}")
            if self.waits:
                in_background(result.wait_until_finish, tick)


def _cancel(submission: Future[Any]) -> None:
    if not submission.exception() and submission.result().has_job:  # a template is no job
        cancel_job(submission)


@contextmanager
def _reported() -> Iterator[None]:
    """Turns a failed request or a failed job into JobError."""
    try:
        from google.api_core.exceptions import GoogleAPIError
        from google.auth.exceptions import GoogleAuthError
    except ImportError as error:
        raise JobError('DataflowRunner needs: pip install "beam-jobs[gcp]"') from error
    try:
        yield
    except (GoogleAPIError, GoogleAuthError, ValueError, OSError) as error:
        raise JobError(f"A request to Dataflow failed: {error}") from error
    except DataflowRuntimeException as error:
        # A worker's traceback ends with our own message.
        reason = str(error).rpartition("Error: ")[2].strip().removesuffix(", Error:\nNone")
        raise JobError(f"The Dataflow job failed: {reason}\nThe same command resumes.") from error


RUNNER = DataflowRunner
