"""This machine: Beam's FnApiRunner on forked workers."""

import os
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

import apache_beam as beam
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from beam_jobs.runners.base import Runner, Tick
from beam_jobs.runners.cores import usable_cores
from beam_jobs.runners.workers import LocalWorkers


class LocalRunner(Runner):
    def __init__(self, flags: Namespace, beam_arguments: Sequence[str], scratch: Path) -> None:
        super().__init__(flags, beam_arguments, scratch)
        count = flags.direct_num_workers or usable_cores()
        self._workers = LocalWorkers(count) if hasattr(os, "fork") else None
        self.engine = self._workers.runner if self._workers else FnApiRunner()
        # With forked workers, any other mode would have Beam start more of its own.
        mode = "in_memory" if self._workers else "multi_processing"
        self.arguments += [f"--direct_num_workers={count}", f"--direct_running_mode={mode}"]

    def close(self) -> None:
        if self._workers:
            self._workers.close()

    def execute(self, pipeline: beam.Pipeline, tick: Tick, splits: int) -> None:
        if self._workers:
            self._workers.watch(lambda: pipeline.run().wait_until_finish(), tick, splits)
        else:
            super().execute(pipeline, tick, splits)


RUNNER = LocalRunner
