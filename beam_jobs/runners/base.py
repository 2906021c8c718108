"""What a job needs from a runner, beyond what Beam offers."""

from argparse import Namespace
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions

from trainshards.core.errors import UsageError
from trainshards.sink.progress import ProgressLog, ProgressReader
from trainshards.storage.locations import Location

Tick = Callable[[], None]


class Runner:
    """Attributes:
    waits: Whether `run` returns only when the pipeline has ended.
    """

    waits = True
    engine: Any

    def __init__(self, flags: Namespace, beam_arguments: Sequence[str], scratch: Path) -> None:
        self.name, self.arguments, self.scratch = flags.runner, list(beam_arguments), scratch

    def close(self) -> None:
        pass

    def check_reach(self, inputs: Sequence[Location], output: Location) -> None:
        """Raises if the workers will not see these paths."""

    def progress(self) -> tuple[ProgressLog, ProgressReader | None]:
        return ProgressLog(self.scratch / "progress"), ProgressReader(self.scratch / "progress")

    def run(self, build: Callable[[beam.Pipeline], object], tick: Tick, splits: int) -> None:
        pipeline = beam.Pipeline(self.engine, PipelineOptions(self.arguments))
        build(pipeline)
        self.execute(pipeline, tick, splits)

    def execute(self, pipeline: beam.Pipeline, tick: Tick, splits: int) -> None:
        in_background(lambda: pipeline.run().wait_until_finish(), tick)

    def refuse_local(self, paths: Sequence[Location]) -> None:
        for path in paths:
            if isinstance(path, Path):
                what = "the built-in sample" if path == self.scratch else path
                raise UsageError(
                    f"the workers of {self.name} cannot reach {what}, which is on this machine. "
                    "Give gs:// or s3:// paths for --input and --output."
                )


def in_background(run: Callable[[], object], tick: Tick) -> None:
    running = ThreadPoolExecutor(1).submit(run)
    while not wait([running], timeout=0.1).done:
        tick()
    running.result()
