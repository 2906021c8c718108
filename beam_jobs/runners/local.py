"""This machine: Beam's FnApiRunner on worker processes of our own."""

import functools
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import DirectOptions, PipelineOptions
from apache_beam.runners import PipelineRunner

from beam_jobs.options import RunOptions
from beam_jobs.runners import fusion
from beam_jobs.runners.base import Runner, Tick, in_background
from beam_jobs.runners.cores import usable_cores
from beam_jobs.runners.sockets import socket_folder
from beam_jobs.runners.workers import Workers, use_threads
from trainshards.core.errors import require_at_least
from transforms.base import SourceNode, StepNode
from transforms.beam_internals import engine_with_workers
from transforms.graph import Graph


class LocalRunner(PipelineRunner):
    """A Beam runner that runs a plain pipeline on all of this machine's cores.

    Use it as `beam.Pipeline(LocalRunner())`. `beam_jobs.run` starts such workers itself, and does
    not need it. Unlike Beam's default runner, it downloads nothing. It listens on no TCP
    port, and ends the pipeline at the first error of any worker.

    Args:
        workers: The number of worker processes. By default, there is one for each core that this
            process may use.
    """

    def __init__(self, workers: int | None = None) -> None:
        require_at_least(1, workers=workers)
        self._count = workers or usable_cores()

    def run_pipeline(self, pipeline: beam.Pipeline, options: PipelineOptions) -> Any:
        """Returns when the pipeline has ended."""
        return _run_on(Workers(self._count), pipeline, options, lambda: None)


class _Delegate(PipelineRunner):
    """A pipeline needs its runner from the start, and the progress bar exists only later."""

    run_on: Callable[[beam.Pipeline, PipelineOptions], Any]

    def run_pipeline(self, pipeline: beam.Pipeline, options: PipelineOptions) -> Any:
        return self.run_on(pipeline, options)


class ThisMachine(Runner):
    """The default runner. It forks the workers first, while the process has no threads."""

    def __init__(self, running: RunOptions, beam_arguments: Sequence[str], scratch: Path) -> None:
        super().__init__(running, beam_arguments, scratch)
        self._workers = Workers(running.direct_num_workers or usable_cores())
        self.engine = _Delegate()

    def close(self) -> None:
        """Ends the worker processes."""
        self._workers.close()

    def wants_fusion(self, pipeline: beam.Pipeline) -> bool:
        """Fuses to share long portions, and where branches meet at one of our transforms."""
        return self.shares_portions or fusion.flattens_chunks(pipeline)

    def run(self, pipeline: beam.Pipeline, tick: Tick) -> None:
        """The workers load their tokenizers while Beam expands the pipeline."""
        count = self._workers.count
        self.shares_portions = (
            count > 1 and fusion.has_long_portion(pipeline) and fusion.can_fuse(pipeline)
        )
        busy = count if self.shares_portions else _busy_workers(pipeline, count)
        self._workers.prepare(functools.partial(use_threads, count // busy))  # for the idle cores
        if busy == count:  # or else some would load what they never use
            for step in Graph.of(pipeline).all(StepNode):
                if prepare := getattr(step.work, "prepare", None):
                    self._workers.prepare(prepare)
        super().run(pipeline, tick)

    def execute(self, pipeline: beam.Pipeline, tick: Tick) -> None:
        """Ends at the first error of any worker. The workers are closed however it ends."""
        self.engine.run_on = functools.partial(_run_on, self._workers, tick=tick)
        pipeline.run()


def _busy_workers(pipeline: beam.Pipeline, count: int) -> int:
    """A worker needs a portion to read. An input that the workers cut is taken to have many."""
    samples = [one.quick_sample for one in Graph.of(pipeline).all(SourceNode) if one.is_wanted]
    return max(1, min(count, sum(sample.count if sample else count for sample in samples)))


def _run_on(workers: Workers, pipeline: beam.Pipeline, options: PipelineOptions, tick: Tick) -> Any:
    direct = options.view_as(DirectOptions)
    # Any mode would have Beam start workers of its own.
    direct.direct_num_workers, direct.direct_running_mode = workers.count, None

    def watch() -> None:
        workers.check()
        tick()

    # No worker may go on writing once the caller lets go of the output folder.
    with (
        socket_folder() as folder,
        closing(workers),
        engine_with_workers(workers.connector(), folder) as engine,
    ):
        try:
            return in_background(lambda: engine.run_pipeline(pipeline, options), watch)
        except Exception:
            workers.check()  # Beam may have seen no more than a broken connection
            raise


RUNNER = ThisMachine
