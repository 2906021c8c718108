"""Builds a pipeline, finds what its outputs lack, and runs only that."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import apache_beam as beam

from beam_jobs.cli.console import notify
from beam_jobs.cli.progress import Tracker, showing
from beam_jobs.invocation import Invocation, naming_flags
from beam_jobs.planning import PlannedGraph, plan_graph
from beam_jobs.runners.base import Runner
from trainshards import storage
from trainshards.catalog.copies import copy_notices
from trainshards.catalog.manifest import WORK_FOLDER, Manifest, read_manifest
from trainshards.core.chunk import ChunkFunction
from trainshards.core.display import plural
from trainshards.core.errors import JobError, UsageError
from trainshards.core.garbage import without_collections
from trainshards.core.options import with_flags
from trainshards.core.parallel import using_processes
from trainshards.ops.user.journal import Journal, used_by_program
from trainshards.ops.user.step import UserStep
from trainshards.ops.user.watch import building
from trainshards.sink import resume
from trainshards.sink.provenance.file_lists import stage_inputs
from trainshards.sink.provenance.opened_files import note_uses
from trainshards.sink.publishing.own_files import check_ours
from trainshards.sink.target import OWN_PIPELINE, Target
from trainshards.storage.locations import Location, locate
from transforms.base import PlannedSource, PlannedStep, ReadChoices, SourceNode, StepNode
from transforms.graph import Graph
from transforms.reading import try_sample
from transforms.sink_node import PlannedSink, SinkNode
from transforms.user_steps import UserTransform
from transforms.wiring import Wiring


class Result(NamedTuple):
    """What became of one sink. There is no manifest yet if the runner does not wait for its job."""

    output: Location
    manifest: Manifest | None
    is_new: bool


def bring_up_to_date(
    build: Callable[..., Any],
    invocation: Invocation,
    runner: Runner,
    planned: PlannedGraph | None = None,
) -> list[Result]:
    """Runs the pipeline that `build` applies, and returns a result for each of our sinks in it.

    An output that is up to date is left alone, and the others stay locked until this returns.
    `planned` is given if `plan_job` has been called for it already.
    """
    with naming_flags(invocation.flags), ExitStack() as held:
        planned = planned or plan_job(build, invocation, runner, held)
        results = {sink: _claim(sink, held) for sink in planned.sinks}
        finished = {sink: one.manifest for sink, one in results.items() if one.manifest}
        pending = [sink for sink in planned.sinks if sink not in finished]
        has_foreign = bool(planned.graph.foreign_transforms())
        if not (planned.sinks or has_foreign):
            raise UsageError(
                "the pipeline writes nothing. End it with a sink, such as WriteToShards"
            )
        steps = (step for sink in pending for step in sink.steps)
        for notice in dict.fromkeys(one for step in steps for one in step.transform.notices):
            notify(with_flags(notice, invocation.flags))
        if pending or has_foreign:
            _run(planned, pending, finished, runner, held)
        if runner.waits:
            for sink in pending:
                results[sink] = results[sink]._replace(manifest=_published(sink.target))
        return list(results.values())


def plan_job(
    build: Callable[..., Any], invocation: Invocation, runner: Runner, held: ExitStack
) -> PlannedGraph:
    """Builds a pipeline and lists its input. It touches an output only if the run appends."""
    with building() if invocation.job == OWN_PIPELINE else nullcontext():
        graph = _built(build, invocation, runner)
        runner.warm_up([step.transform.work for step in graph.all(StepNode)])
        with without_collections(), using_processes(runner.local_cores):
            return plan_graph(graph, invocation, held)


def graph_of(build: Callable[..., Any], invocation: Invocation, runner: Runner) -> Graph:
    """Calls `build` on a new pipeline, in which our transforms leave only placeholders."""
    graph = Graph.of(runner.new_pipeline(), is_deferred=True)
    if invocation.options is None:
        build(graph.pipeline)
    else:
        build(graph.pipeline, invocation.options)
    return graph


def paths_of(graph: Graph) -> tuple[list[Location], list[Location]]:
    """Gives the inputs of a graph's sources, and the outputs of its sinks."""
    patterns = (path for node in graph.all(SourceNode) for path in node.transform.source.patterns)
    return list(map(locate, patterns)), [sink.transform.output for sink in graph.all(SinkNode)]


def _built(build: Callable[..., Any], invocation: Invocation, runner: Runner) -> Graph:
    """Builds the graph for a runner, whose workers must reach all its paths."""
    graph = graph_of(build, invocation, runner)
    inputs, outputs = paths_of(graph)
    inputs += [file for step in graph.all(StepNode) for file in step.transform.worker_files]
    runner.check_reach(inputs, outputs)
    if len(sinks := graph.all(SinkNode)) > 1:  # Dask runs only the last of several ends
        [sink.output for sink in sinks] | "Manifests" >> beam.Flatten()
    return graph


def _claim(sink: PlannedSink, held: ExitStack) -> Result:
    """Returns the manifest if the output is up to date, and otherwise locks it for writing."""
    target, output = sink.target, sink.target.output
    if target.earlier:  # the run appends, and has locked the output to plan that
        if not sink.input_files:
            for notice in copy_notices(sink.copies):
                notify(notice)
            resume.remove_leftovers(target)
            return Result(output, target.earlier, is_new=False)
        held.callback(storage.remove, target.scratch)
        return Result(output, None, is_new=True)

    # The first look takes no lock, so that a finished output can be read-only.
    if not (output / WORK_FOLDER).is_dir():
        manifest = resume.up_to_date(target, sink.input_files)
        if manifest and not resume.has_stale_settings(target, manifest):
            return Result(output, manifest, is_new=False)
        if not manifest:
            check_ours(output)
    finished_now = resume.lock_and_recover(output, held, notify)
    if manifest := resume.up_to_date(target, sink.input_files):
        if resume.has_stale_settings(target, manifest):
            manifest = resume.record_settings(target, manifest)
            notify("The rows stay as they are, and the manifest now has the new settings.")
        resume.remove_leftovers(target)
        return Result(output, manifest, is_new=finished_now)
    resume.check_may_write(target, sink.input_files, notify)
    held.callback(storage.remove, target.scratch)
    return Result(output, None, is_new=True)


def _run(
    planned: PlannedGraph,
    pending: list[PlannedSink],
    finished: dict[PlannedSink, Manifest],
    runner: Runner,
    held: ExitStack,
) -> None:
    """Prepares the staging of the pending sinks, and runs the pipeline with a progress bar."""
    untried: set[PlannedSource] = set()
    for sink in pending:
        resume.drop_stale_staging(sink.target, notify)
        untried.update(try_input(sink))

    log, events = runner.progress()
    targets = {sink: replace(sink.target, progress=log) for sink in pending}
    choices = dict.fromkeys(planned.sources, ReadChoices())
    for sink in finished:
        if _can_skip_work(sink):
            choices |= dict.fromkeys(sink.sources, ReadChoices(is_wanted=False))
    for sink, target in targets.items():
        resumed = target if _can_skip_work(sink) and _prepare_staging(target) else None
        for source in sink.sources:
            choices[source] = ReadChoices(True, source in untried, target, resumed)
        sink.stage_side_files()
        stage_inputs(target, sink.input_files, sink.copies)
        # The workers load the staged tokenizer, unless it may be removed while they still need it.
        if sink.tokenizer and len(planned.sinks) == 1 and sink.graph.is_only_reader(sink.node):
            held.enter_context(sink.tokenizer.read_from(target.tokenizer))
    watched = _watch_user_steps(pending)
    works = {step: _staged_work(step, targets) for step in planned.steps} | watched

    tracker = Tracker(events, sum(sink.file_bytes for sink in pending)) if events else None
    try:
        with showing(tracker) as tick:
            runner.expand(Wiring(planned.graph, choices, works, targets, finished))
            runner.run(planned.graph.pipeline, tick)
    except OSError as error:
        if error.errno and not error.filename:  # a failed write names no file
            error.filename = ", ".join(str(sink.target.output) for sink in planned.sinks)
        raise
    if tracker:
        _report_kept(tracker)


def _staged_work(step: PlannedStep, targets: dict[PlannedSink, Target]) -> ChunkFunction:
    """Lets a step put its large data into the work folders of the sinks that it feeds."""
    fed = [target for sink, target in targets.items() if step in sink.steps]
    return step.transform.staged_for(step.work, fed) if fed else step.work


def try_input(sink: PlannedSink) -> list[PlannedSource]:
    """Raises JobError if hardly any record in a sample of a sink's input is usable.

    Returns the sources that are cut by a worker, which then has to try them.
    """
    # A run that resumes has passed the trial, and a user who allows so many rejects expects them.
    if sink.target.permissions.max_reject_fraction > 0.5 or sink.target.chunks.is_dir():
        return []
    for source in sink.sources:
        if source.quick_sample:
            try_sample(source.plan, source.quick_sample)
    return [source for source in sink.sources if not source.quick_sample]


def _can_skip_work(sink: PlannedSink) -> bool:
    """Whether its sources may skip what it has already. Nothing else must need their chunks."""
    return not sink.no_fingerprint and sink.graph.is_only_reader(sink.node)


def _prepare_staging(target: Target) -> bool:
    """Returns whether an earlier run has staged chunks for this target."""
    return resume.prepare_staging(target, lambda text: notify(target.with_flags(text)))


def _watch_user_steps(sinks: list[PlannedSink]) -> dict[PlannedStep, ChunkFunction]:
    """Returns the work of each user's step, set to note the files that it reads for its sinks."""
    sinks = [sink for sink in sinks if sink.target.has_user_code]
    works: dict[PlannedStep, ChunkFunction] = {}
    for step in dict.fromkeys(step for sink in sinks for step in sink.user_steps):
        assert isinstance(step.transform, UserTransform) and isinstance(step.work, UserStep)
        fed = [sink for sink in sinks if step in sink.steps]
        reach = step.work.function.reach
        uses = used_by_program(reach, has_version=step.transform.version is not None)
        for sink in fed:
            found = [file for source in sink.sources for file in source.found.plan.files]
            note_uses(sink.target, uses, found)
        folders = tuple((sink.target.journal, sink.target.scratch) for sink in fed)
        journal = Journal(folders, sinks[0].target.run_id, reach.caches)
        works[step] = replace(step.work, journal=journal)
    return works


def _report_kept(tracker: Tracker) -> None:
    """Tells how much of an earlier run's work this one has used."""
    tracker.update()
    if kept := tracker.kept:
        chunks, records = plural(kept["chunks"], "chunk"), plural(kept["records"], "record")
        verb = "was" if kept["damaged"] == 1 else "were"
        damaged = f" {kept['damaged']:,} {verb} damaged, and made again." if kept["damaged"] else ""
        notify(f"Kept {chunks} with {records}.{damaged}")


def _published(target: Target) -> Manifest:
    """Returns the new manifest. Raises JobError if a runner claimed success without writing it."""
    manifest = read_manifest(target.output)
    is_ours = manifest and manifest["fingerprint"] == target.identity["fingerprint"]
    if manifest is None or not is_ours or target.staging.is_dir():
        raise JobError(
            f"The runner ended without publishing {target.output}. Run the command again."
        )
    return manifest
