"""Starts the runner that `--runner` names."""

from __future__ import annotations

import os
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from beam_jobs.launch.cores import usable_cores
from trainshards.errors import UsageError

if TYPE_CHECKING:
    from apache_beam import Pipeline

Watch = Callable[[Callable[[], object], Callable[[], None], int], None]


@dataclass(frozen=True)
class Runner:
    """`watch(run, tick, splits)` calls `run`, and calls `tick` meanwhile."""

    engine: Any
    arguments: Sequence[str]
    watch: Watch

    def run(
        self, build: Callable[[Pipeline], object], tick: Callable[[], None], splits: int
    ) -> None:
        import apache_beam as beam
        from apache_beam.options.pipeline_options import PipelineOptions

        pipeline = beam.Pipeline(self.engine, PipelineOptions(list(self.arguments)))
        build(pipeline)
        self.watch(lambda: pipeline.run().wait_until_finish(), tick, splits)


def is_local(name: str) -> bool:
    """Beam's DirectRunner would download Prism, which runs all Python on one core."""
    return name.lower().removesuffix("runner") in ("direct", "fnapi")


@contextmanager
def start_runner(flags: Namespace, beam_arguments: Sequence[str]) -> Iterator[Runner]:
    from apache_beam.runners import create_runner

    if not is_local(flags.runner):
        try:
            engine = create_runner(flags.runner)
        except (ValueError, ImportError, AttributeError) as error:
            raise UsageError(f"cannot use --runner {flags.runner}: {error}") from error
        yield Runner(engine, beam_arguments, _in_background)
        return
    count = flags.direct_num_workers or usable_cores()
    arguments = [*beam_arguments, f"--direct_num_workers={count}"]
    if not hasattr(os, "fork"):
        stock_mode = [*arguments, "--direct_running_mode=multi_processing"]
        yield Runner(create_runner("FnApiRunner"), stock_mode, _in_background)
        return
    from beam_jobs.launch.local_workers import LocalWorkers

    with closing(LocalWorkers(count)) as workers:
        # Any other mode would have Beam start workers of its own.
        yield Runner(workers.runner, [*arguments, "--direct_running_mode=in_memory"], workers.watch)


def _in_background(run: Callable[[], object], tick: Callable[[], None], _splits: int) -> None:
    from concurrent.futures import ThreadPoolExecutor, wait

    running = ThreadPoolExecutor(1).submit(run)
    while not wait([running], timeout=0.2).done:
        tick()
    running.result()
