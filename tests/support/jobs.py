"""Runs jobs: as the command that users type, or inside the test's process."""

import importlib
import subprocess
import sys
import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from unittest import mock

import apache_beam as beam
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.testing.test_pipeline import TestPipeline

from beam_jobs.execution import bring_up_to_date
from beam_jobs.invocation import job_name, parse, parser_for
from beam_jobs.recipes import command as recipe_command
from beam_jobs.runners import runner_class
from beam_jobs.runners.base import Runner
from transforms import WriteToShards


def new_pipeline():
    """A bare TestPipeline would download Prism."""
    return TestPipeline(
        runner=FnApiRunner(), options=beam.options.pipeline_options.PipelineOptions([])
    )


def arguments(flags):
    """`overwrite=True` is `--overwrite`, and a list gives several values."""
    words = []
    for name, value in flags.items():
        values = [] if value is True else value if isinstance(value, list) else [value]
        words += [f"--{name}", *map(str, values)]
    return words


def command_line(job, *words, **flags):
    return [sys.executable, "-m", f"beam_jobs.{job}", *map(str, words), *arguments(flags)]


def command(job, *words, status=0, options=None, **flags):
    line = command_line(job, *words, **flags)
    ended = subprocess.run(line, capture_output=True, text=True, timeout=240, **options or {})
    assert ended.returncode == status, ended.stdout + ended.stderr
    assert "Traceback" not in ended.stderr, ended.stderr
    return ended


def run(name, runner=None, beam_flags=None, **flags):
    """Does all that a job's command does but fork workers and print the summary.

    `runner` is one of Beam's objects, or with `beam_flags` the name that `--runner` takes.
    """
    job = importlib.import_module(f"beam_jobs.{name}")
    (result,) = run_pipeline(job.pipeline, runner, beam_flags, options=job.Options, **flags)
    return result


def run_pipeline(pipeline, runner=None, beam_flags=None, options=None, **flags):
    """Likewise for `beam_jobs.run`. Gives a result for each sink."""
    job = job_name(pipeline)
    invocation = parse(job, parser_for(job, options), options, arguments(flags))
    assert not invocation.beam_arguments
    with tempfile.TemporaryDirectory() as scratch:
        if beam_flags:
            running = replace(invocation.running, runner=runner)
            chosen = runner_class(runner)(running, arguments(beam_flags), Path(scratch))
        else:
            chosen = _InProcess(invocation.running, [], Path(scratch))
            chosen.engine = runner or FnApiRunner()
        with closing(chosen):
            return bring_up_to_date(pipeline, invocation, chosen)


def run_recipe(path, **flags):
    """Does all that `beam-jobs run` does but fork workers."""
    with (
        mock.patch.object(sys.modules["beam_jobs.run"], "runner_class", lambda _: _InProcess),
        mock.patch.object(recipe_command, "import_beam"),
    ):
        recipe_command.run_recipe([str(path), *arguments(flags)])


def as_if_workers(count):
    """Has the jobs within choose their way of writing as they would for so many workers."""
    return mock.patch.object(_InProcess, "workers", count)


class _InProcess(Runner):
    engine = FnApiRunner()
    works_here = True
    workers = 1

    def expand(self, wiring):
        wiring.fill(fuse=wiring.flattens_chunks, workers=self.workers)  # as the local runner does

    def run(self, pipeline, *_):
        # By default, Beam first rehearses the pickling twice.
        pipeline.run(test_runner_api=False).wait_until_finish()


def written(chunks, output, formats="parquet", **flags):
    """Runs `chunks`, a function of the pipeline, into one sink. Gives the output folder."""
    run_pipeline(lambda p: chunks(p) | WriteToShards(output, formats), **flags)
    return output
