"""Runs a job: flags, runner, pipeline, summary."""

import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import NoReturn

from beam_jobs.cli.beam_flags import parse_beam_flags
from beam_jobs.cli.console import as_duration, show
from beam_jobs.cli.exits import run_and_exit
from beam_jobs.cli.flags import parser_for, with_plain_switches
from beam_jobs.cli.job import Job
from beam_jobs.cli.startup import import_beam
from beam_jobs.runners import needs_no_cloud_client, runner_class
from trainshards.tokenizer.process import start_early


def run_job(job: Job, arguments: Sequence[str] | None = None) -> NoReturn:
    """Ends the process."""
    run_and_exit(job.name, lambda: _run(job, sys.argv[1:] if arguments is None else arguments))


def _run(job: Job, arguments: Sequence[str]) -> int:
    started = time.monotonic()
    parser = parser_for(job)
    flags, beam_arguments = parser.parse_known_args(with_plain_switches(arguments, parser))
    if getattr(flags, "tokenizer", None):
        start_early()
    import_beam(local_only=needs_no_cloud_client(flags.runner))
    from beam_jobs.cli.stores import configure_stores
    from beam_jobs.cli.summary import summary_lines
    from beam_jobs.execution import bring_up_to_date

    make_runner = runner_class(flags.runner)
    if beam_arguments:
        configure_stores(parse_beam_flags(beam_arguments, parser))
    with tempfile.TemporaryDirectory(prefix="beam-jobs-", ignore_cleanup_errors=True) as scratch:
        tempfile.tempdir = scratch  # so that what a killed worker leaves goes too
        with closing(make_runner(flags, beam_arguments, Path(scratch))) as runner:
            result = bring_up_to_date(job, flags, runner)
    if result.manifest is None:
        show(f"The job is handed over. It is done when {result.output / 'manifest.json'} is new.")
        return 0
    job.afterwards(flags)
    elapsed = as_duration(time.monotonic() - started)
    headline = f"Done in {elapsed}." if result.is_new else f"{result.output} is up to date."
    notes = [*result.manifest["notices"], *job.advice(result.manifest)]
    lines = summary_lines(result.manifest, result.output)
    show("\n".join([headline, *lines, *(f"Note: {note}" for note in notes)]))
    return 0
