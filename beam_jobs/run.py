"""Runs a pipeline as a command: flags, runner, summary and exit status."""

import gc
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from beam_jobs.cli.console import as_duration, show
from beam_jobs.cli.exits import exit_at_once
from beam_jobs.cli.startup import import_beam
from beam_jobs.invocation import Invocation, job_name, parse, parser_for
from beam_jobs.runners import needs_no_cloud_client, runner_class
from beam_jobs.runners.slurm import status_of_tasks
from trainshards.sink.target import OWN_PIPELINE
from trainshards.storage.private import temporary_folder
from trainshards.tokenizer.saved import start_early

Afterwards = Callable[[Any, Any], Sequence[str] | None]


def run(
    pipeline: Callable[..., Any],
    argv: Sequence[str] | None = None,
    *,
    options: type | None = None,
    afterwards: Afterwards | None = None,
) -> list[dict[str, Any]]:
    """Runs a pipeline of your own in the same way as a built-in job.

    It uses every core or a cluster, shows the progress and a summary, locks the output, and resumes
    after a stop. For example::

        beam_jobs.run(lambda p: p | ReadDocuments("web.jsonl") | WriteToParquet("out/web"))

    It returns when the output is complete or up to date. On a failure it prints the cause, and
    raises SystemExit with the exit status.

    Args:
        pipeline: A function that takes a `beam.Pipeline` and applies transforms to it. It is called
            once.
        argv: The flags, which by default are those of the program. They may be `--runner`,
            `--direct_num_workers`, `--overwrite`, `--append`, `--max_reject_fraction`,
            `--max_drop_fraction`, Beam's own, and those of `options`.
        options: A dataclass whose fields become flags. `pipeline` then gets an instance of it as
            its second argument.
        afterwards: A function to call for each complete output, with that instance and the
            manifest. It may return a list of notes for the summary. One that begins with
            "Warning: " is shown among the warnings.

    Returns:
        The manifest of each output, in the order in which the sinks were applied. An output whose
        job was only handed over to a cluster has none yet, and is left out.
    """
    started, job = time.monotonic(), job_name(pipeline)
    parser = parser_for(job, options)
    arguments = sys.argv[1:] if argv is None else [str(argument) for argument in argv]

    manifests: list[dict[str, Any]] = []

    def command() -> int:
        invocation = parse(job, parser, options, arguments)
        if isinstance(name := getattr(invocation.options, "tokenizer", None), str):
            start_early(os.path.expanduser(name))  # which only saves a second
        import_beam(local_only=needs_no_cloud_client(invocation.running.runner))
        results = _execute(pipeline, invocation, parser)
        report(results, invocation, afterwards, started)
        manifests.extend(result.manifest for result in results if result.manifest)
        return 0

    def find_paths() -> tuple[list[Any], list[Any]]:
        return _paths(pipeline, parse(job, parser, options, arguments), parser)

    is_ours = job != OWN_PIPELINE
    status = status_of_tasks(
        command, parser.prog, arguments, results=manifests, own=None if is_ours else find_paths
    )
    if is_ours and pipeline.__module__ == "__main__":
        exit_at_once(status)
    gc.unfreeze()  # `import_beam` froze the caller's objects too, and it may want to free a model
    if status:
        raise SystemExit(status)
    return manifests


def _paths(pipeline: Callable[..., Any], invocation: Invocation, parser: Any) -> Any:
    """Builds a pipeline, only to return its inputs and its outputs."""
    import_beam(local_only=True)
    from beam_jobs.execution import graph_of, paths_of

    with runner_starter(invocation, parser, is_dry=True) as start:
        return paths_of(graph_of(pipeline, invocation, start()))


def _execute(pipeline: Callable[..., Any], invocation: Invocation, parser: Any) -> list[Any]:
    from beam_jobs.execution import bring_up_to_date

    with runner_starter(invocation, parser) as start:
        return bring_up_to_date(pipeline, invocation, start())


@contextmanager
def runner_starter(
    invocation: Invocation, parser: Any, *, is_dry: bool = False
) -> Iterator[Callable[[], Any]]:
    """Applies Beam's flags, and yields a function that starts the runner. It ends with the block.

    If the run `is_dry`, that is a runner without workers, for which pipelines can only be planned.
    """
    from beam_jobs.cli.beam_flags import parse_beam_flags
    from beam_jobs.cli.stores import configure_stores
    from beam_jobs.runners.planner import Planner

    chosen = runner_class(invocation.running.runner)  # which declares its flags
    make_runner = Planner if is_dry else chosen
    if invocation.beam_arguments:
        configure_stores(parse_beam_flags(invocation.beam_arguments, parser))
    with _scratch() as scratch, ExitStack() as held:
        given = invocation.running, invocation.beam_arguments, scratch
        yield lambda: held.enter_context(closing(make_runner(*given)))


@contextmanager
def _scratch() -> Iterator[Path]:
    """All temporary files go here, so that what a killed worker leaves goes too."""
    usual, parent = tempfile.tempdir, temporary_folder()
    with tempfile.TemporaryDirectory(
        prefix="beam-jobs-", dir=parent, ignore_cleanup_errors=True
    ) as folder:
        tempfile.tempdir = folder
        try:
            yield Path(folder)
        finally:
            tempfile.tempdir = usual


def report(
    results: list[Any], invocation: Invocation, afterwards: Afterwards | None, started: float
) -> None:
    """Prints the summary of each output, and its trainer's settings."""
    from beam_jobs.cli.summary import show_advice, summary_lines
    from trainshards.catalog.outputs import Output

    done = f"Done in {as_duration(time.monotonic() - started)}."
    for output, manifest, is_new in results:
        if manifest is None:
            show(f"The job is handed over. It is done when {output / 'manifest.json'} is new.")
            continue
        advice = afterwards(invocation.options, manifest) if afterwards else None
        headline = done if is_new else f"{output} is up to date."
        show("\n".join([headline, *summary_lines(manifest, output)]))
        show_advice(Output(output, manifest), advice or (), invocation.trainer)
    if not results:
        show(done)
