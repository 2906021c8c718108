"""Builds a pipeline, finds what its outputs lack, and runs only that."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import apache_beam as beam

from beam_jobs import appending
from beam_jobs.cli.console import notify
from beam_jobs.cli.progress import Tracker, showing
from beam_jobs.invocation import Invocation, naming_flags
from beam_jobs.options import JobOptions
from beam_jobs.runners.base import Runner
from trainshards import storage
from trainshards.catalog.manifest import WORK_FOLDER, Manifest, read_manifest
from trainshards.core.errors import JobError, UsageError
from trainshards.core.options import with_flags
from trainshards.inputs.copies import copy_notices
from trainshards.ops.user.digest import reach_of
from trainshards.ops.user.journal import Journal, used_by_program
from trainshards.ops.user.step import UserStep
from trainshards.ops.user.watch import building
from trainshards.sink import resume
from trainshards.sink.command import OWN_PIPELINE
from trainshards.sink.provenance.input_list import stage_inputs
from trainshards.sink.provenance.opened_files import note_uses
from trainshards.sink.provenance.side_files import clear_lists
from trainshards.sink.publishing.own_files import check_ours
from trainshards.sink.target import Target
from trainshards.storage.locations import Location, locate
from transforms import SplitValidation
from transforms.base import SourceNode, StepNode, sources_of
from transforms.beam_internals import applications
from transforms.graph import Graph, is_ours_or_flatten
from transforms.keeping import require_kept_fields
from transforms.sink_node import SinkNode
from transforms.user_steps import UserTransform


class Result(NamedTuple):
    """What became of one sink. There is no manifest yet if the runner does not wait for its job."""

    output: Location
    manifest: Manifest | None
    is_new: bool


def bring_up_to_date(
    build: Callable[..., Any], invocation: Invocation, runner: Runner
) -> list[Result]:
    """Gives a result for each of our sinks that `build` applies."""
    with naming_flags(invocation.flags), ExitStack() as held:
        with building() if invocation.job == OWN_PIPELINE else nullcontext():
            pipeline = _built(build, invocation, runner, held)
        sinks = Graph.of(pipeline).all(SinkNode)
        results = {sink: _claim(sink, held) for sink in sinks}
        pending = [sink for sink in sinks if results[sink].manifest is None]
        has_others = not all(is_ours_or_flatten(one.transform) for one in applications(pipeline))
        if not (sinks or has_others):
            raise UsageError(
                "the pipeline writes nothing. End it with a sink, such as WriteToShards"
            )
        steps = (step for sink in pending for step in sink.steps)
        for notice in dict.fromkeys(one for step in steps for one in step.transform.notices):
            notify(with_flags(notice, invocation.flags))
        for sink in pending:
            resume.drop_stale_staging(sink.target, notify)
            _try_input(sink)
        if pending or has_others:
            _run(pipeline, results, runner, held)
        for sink in pending if runner.waits else ():
            results[sink] = results[sink]._replace(manifest=_published(sink.target))
        return list(results.values())


def _built(
    build: Callable[..., Any], invocation: Invocation, runner: Runner, held: ExitStack
) -> beam.Pipeline:
    """Calls `build`, plans the sources and gives each sink its target. Nothing is expanded yet."""
    pipeline = runner.new_pipeline()
    graph = Graph.of(pipeline)
    graph.is_deferred = True
    if invocation.options is None:
        build(pipeline)
    else:
        build(pipeline, invocation.options)
    sources, sinks = graph.all(SourceNode), graph.all(SinkNode)
    outputs = [sink.transform.output for sink in sinks]
    runner.check_reach([locate(p) for s in sources for p in s.transform.source.patterns], outputs)
    for source in sources:
        source.exclude = list(map(str, outputs))
    for step in graph.all(StepNode):
        step.ask_for_split_field()
    require_kept_fields(graph, invocation.keep)
    permitted = {s: replace(s.transform.permissions, **invocation.permissions) for s in sinks}
    for sink in sinks:
        if permitted[sink].append:
            appending.take_earlier_output(sink, held)
    command = invocation.command(_report_unused(invocation, graph))
    _check_passed_on(invocation, graph)
    for sink in sinks:
        sink.set_target(command, permitted[sink])
        if permitted[sink].append:
            appending.check_can_grow(sink)
        if sink.unknown:
            notify(f"{sink.target.output} is made afresh and cannot resume, since {sink.unknown}.")
    if len(sinks) > 1:  # Dask runs only the last of several ends
        [sink.output for sink in sinks] | "Manifests" >> beam.Flatten()
    return pipeline


def _report_unused(invocation: Invocation, graph: Graph) -> dict[str, str]:
    """Says which flags have no effect, beside the other flags or on this input."""
    typed = [name for name, value in invocation.given.items() if value is not False]
    plans = [source.plan for source in graph.all(SourceNode)]
    of_input = plans[0].unused.items() if plans else ()
    unused = {name: why for name, why in of_input if all(name in plan.unused for plan in plans)}
    unused |= invocation.unused()
    for name in filter(unused.__contains__, typed):
        notify(with_flags(f"`{name}` has no effect {unused[name]}.", invocation.flags))
    return unused


def _check_passed_on(invocation: Invocation, graph: Graph) -> None:
    """Raises UsageError for a shared flag that a user's own pipeline would silently ignore."""
    options = invocation.options
    if not isinstance(options, JobOptions) or invocation.job != OWN_PIPELINE:
        return
    sinks = [sink.transform.shards for sink in graph.all(SinkNode)]
    splitters = [n.transform.work for n in graph.nodes if isinstance(n.transform, SplitValidation)]
    kept = {name for node in graph.all(SourceNode) for name in node.transform.source.keep}
    is_passed_on = {
        "shuffle": any(sink.shuffle for sink in sinks),
        "num_shards": any(sink.num_shards for sink in sinks),
        "limit": any(node.transform.source.limit for node in graph.all(SourceNode)),
        "keep": kept.issuperset(invocation.keep),
        "validation_fraction": bool(splitters),
        "split_by": not options.validation_share
        or any(splitter.by == options.split_by for splitter in splitters),
    }
    for name, value in invocation.given.items():
        if value and not is_passed_on.get(name, True):
            raise UsageError(f"`{name}` is given, and the pipeline does not pass it to a transform")


def _claim(sink: SinkNode, held: ExitStack) -> Result:
    """Gives the manifest if the output is up to date, and otherwise locks it for writing."""
    target, output = sink.target, sink.target.output
    if sink.earlier:
        return _claim_for_part(sink, held)
    # Without a lock, so that a finished output can be read-only.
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


def _claim_for_part(sink: SinkNode, held: ExitStack) -> Result:
    """The output is locked already."""
    target = sink.target
    if not sink.input_files:
        for notice in copy_notices(sink.copies):
            notify(notice)
        resume.remove_leftovers(target)
        return Result(target.output, sink.earlier, is_new=False)
    held.callback(storage.remove, target.scratch)
    return Result(target.output, None, is_new=True)


def _try_input(sink: SinkNode) -> None:
    """A run that resumes has been through this, and a user who allows so much expects rejects."""
    if sink.target.permissions.max_reject_fraction <= 0.5 and not sink.target.chunks.is_dir():
        for source in sources_of(sink):
            source.try_input()


def _run(
    pipeline: beam.Pipeline, results: dict[SinkNode, Result], runner: Runner, held: ExitStack
) -> None:
    log, events = runner.progress()
    readers = Counter(
        id(one) for _, *inputs in applications(pipeline) for some in inputs for one in some
    )
    for sink, result in results.items():
        sink.target, sink.finished = replace(sink.target, progress=log), result.manifest
        # A source can skip work only for a sink that has it all to itself.
        is_alone = all(
            readers[id(one)] == 1 for branch in sink.feeders for one in branch.collections
        )
        if sink.finished is None:
            for source in sources_of(sink):
                source.parcel_target = sink.target
        if is_alone and not sink.unknown:
            _skip_what_is_done(sink)
        if sink.finished is None:
            clear_lists(sink.target)
            stage_inputs(sink.target, sink.input_files, sink.copies)
            sink.stage_skipped()
            if sink.tokenizer:
                sink.tokenizer.save(sink.target.tokenizer, sink.target.scratch)
                if len(results) == 1 and is_alone:  # else the copy may go while it is needed
                    held.enter_context(sink.tokenizer.read_from(sink.target.tokenizer))
    _watch_user_steps([sink for sink in results if sink.finished is None])
    file_bytes = sum(sink.file_bytes for sink in results if sink.finished is None)
    tracker = Tracker(events, file_bytes) if events else None
    try:
        with showing(tracker) as tick:
            runner.run(pipeline, tick)
    except OSError as error:
        if error.errno and not error.filename:  # a failed write names no file
            error.filename = ", ".join(str(result.output) for result in results.values())
        raise
    if tracker:
        _report_kept(tracker)


def _watch_user_steps(sinks: list[SinkNode]) -> None:
    """Has each of the user's steps note the files that it reads, for the sinks that it feeds."""
    sinks = [sink for sink in sinks if sink.target.has_user_code]
    for step in dict.fromkeys(step for sink in sinks for step in sink.user_steps):
        assert isinstance(step.transform, UserTransform) and isinstance(step.work, UserStep)
        fed = [sink for sink in sinks if step in sink.steps]
        reach = reach_of(step.transform.work.function)
        uses = used_by_program(reach, has_version=step.transform.version is not None)
        for sink in fed:
            found = [file for source in sources_of(sink) for file in source.found.plan.files]
            note_uses(sink.target, uses, found)
        folders = tuple((sink.target.journal, sink.target.scratch) for sink in fed)
        journal = Journal(folders, sinks[0].target.run_id, reach.caches)
        step.work = replace(step.work, journal=journal)


def _skip_what_is_done(sink: SinkNode) -> None:
    if sink.finished:
        for source in sources_of(sink):
            source.is_wanted = False
    elif resume.prepare_staging(sink.target, lambda text: notify(sink.target.with_flags(text))):
        for source in sources_of(sink):
            source.resumed = sink.target


def _report_kept(tracker: Tracker) -> None:
    tracker.update()
    if kept := tracker.kept:
        damaged = f" {kept['damaged']:,} were damaged, and made again." if kept["damaged"] else ""
        notify(f"Kept {kept['chunks']:,} chunks with {kept['records']:,} records.{damaged}")


def _published(target: Target) -> Manifest:
    manifest = read_manifest(target.output)
    is_ours = manifest and manifest["fingerprint"] == target.identity["fingerprint"]
    if manifest is None or not is_ours or target.staging.is_dir():
        raise JobError(
            f"The runner ended without publishing {target.output}. Run the command again."
        )
    return manifest
