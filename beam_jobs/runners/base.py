"""What a job needs from a runner, beyond what Beam offers."""

import contextvars
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, TypeVar

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions

from beam_jobs.options import RunOptions
from beam_jobs.runners import fusion
from trainshards.core.errors import UsageError
from trainshards.sink.progress import ProgressLog, ProgressReader
from trainshards.storage.locations import Location
from transforms.graph import Graph

T = TypeVar("T")
Tick = Callable[[], None]
_TICK_SECONDS = 0.1


class Runner:
    """One of Beam's runners, and what a job must do around it.

    Attributes:
        engine: Beam's object.
        waits: Whether `run` returns only when the pipeline has ended.
        shares_portions: Whether idle workers take chunks from one that reads, in a fused pipeline.
    """

    waits = True
    shares_portions = False
    engine: Any

    def __init__(self, options: RunOptions, beam_arguments: Sequence[str], scratch: Path) -> None:
        self.name, self.arguments, self.scratch = options.runner, list(beam_arguments), scratch

    def close(self) -> None:
        """Ends what it has started."""

    def check_reach(self, inputs: Sequence[Location], outputs: Sequence[Location]) -> None:
        """Raises if the workers will not see these paths."""

    def progress(self) -> tuple[ProgressLog, ProgressReader | None]:
        """Where the workers report, and how the launcher hears of it, if it does."""
        return ProgressLog(self.scratch / "progress"), ProgressReader(self.scratch / "progress")

    def new_pipeline(self) -> beam.Pipeline:
        """A batch job is never updated in place, so labels that repeat can simply be numbered."""
        return beam.Pipeline(
            self.engine, PipelineOptions([*self.arguments, "--auto_unique_labels"])
        )

    def wants_fusion(self, pipeline: beam.Pipeline) -> bool:
        """Whether it would hold this pipeline's rows between transforms."""
        return False

    def run(self, pipeline: beam.Pipeline, tick: Tick) -> None:
        """Fills the placeholders, and runs the pipeline. `tick` is called meanwhile."""
        graph = Graph.of(pipeline)
        if self.wants_fusion(pipeline) and fusion.can_fuse(pipeline):
            fusion.fill_fused(graph, shares=self.shares_portions)
        else:
            for node in graph.nodes:
                node.fill(node.expand)
        self.execute(pipeline, tick)

    def execute(self, pipeline: beam.Pipeline, tick: Tick) -> None:
        """Runs a pipeline that is whole. If it waits, no worker writes once it has ended."""
        raise NotImplementedError

    def refuse_local(self, paths: Sequence[Location]) -> None:
        """For runners whose workers share no disk with this machine."""
        for path in paths:
            if isinstance(path, Path):
                raise UsageError(
                    f"the workers of {self.name} cannot reach {path}, which is on this machine. "
                    "Give gs:// or s3:// paths for the input and the output."
                )


def in_thread(run: Callable[[], T]) -> Future[T]:
    """After a failure Beam may wait for ever, so its thread must not keep the process alive."""
    outcome: Future[T] = Future()

    def work() -> None:
        try:
            outcome.set_result(run())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=[work], daemon=True).start()
    return outcome


def in_background(run: Callable[[], T], tick: Tick) -> T:
    """Gives the result of `run`, and calls `tick` while it waits for that."""
    outcome = in_thread(run)
    while not wait([outcome], timeout=_TICK_SECONDS).done:
        tick()
    return outcome.result()
