"""Plans a pipeline that has been built: what each source reads, and what each sink writes.

The whole graph is known by now, so a source can be told what the steps and sinks below it need.
Nothing is expanded yet, and an output is touched only if the run appends to it.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

from beam_jobs.cli.console import notify
from beam_jobs.invocation import Invocation
from beam_jobs.options import JobOptions
from beam_jobs.trainer_options import TrainerOptions
from trainshards.catalog.manifest import Manifest, read_manifest
from trainshards.core.errors import UsageError
from trainshards.core.options import with_flags
from trainshards.formats.base import Format
from trainshards.inputs.found import Found
from trainshards.ops.columns import Selection
from trainshards.ops.user.step import UserStep
from trainshards.sink.appending.known_inputs import KnownInputs
from trainshards.sink.appending.parts import check_may_append
from trainshards.sink.publishing.own_files import read_plan
from trainshards.sink.resume import check_is_whole, lock_and_recover
from trainshards.sink.target import OWN_PIPELINE
from transforms import SplitValidation
from transforms.base import PlannedSource, PlannedStep, SourceNode, StepNode
from transforms.first_pass import check_deduplication
from transforms.graph import Graph, Node
from transforms.sink_node import PlannedSink, SinkNode

# Trainers and collators go by a column's name, and would take a kept field for one of these.
_READ_BY_TRAINERS = ("labels", "loss_mask", "attention_mask", "position_ids", "seq_lengths")


class PlannedGraph(NamedTuple):
    """The planned form of each of a graph's nodes."""

    graph: Graph
    sources: list[PlannedSource]
    steps: list[PlannedStep]
    sinks: list[PlannedSink]


def plan_graph(graph: Graph, invocation: Invocation, locks: ExitStack) -> PlannedGraph:
    """Plans all nodes. An output that the run appends to stays locked until `locks` closes."""
    found = {node: _input_of(node, invocation.keep) for node in graph.all(SourceNode)}
    permissions = {
        node: replace(node.transform.permissions, **invocation.permissions)
        for node in graph.all(SinkNode)
    }
    earlier: dict[SinkNode, Manifest] = {}
    held: dict[SourceNode, KnownInputs] = {}
    for node, permitted in permissions.items():
        if permitted.append and (manifest := _output_to_append_to(node, locks)):
            earlier[node] = manifest
            files = KnownInputs(node.transform.output, manifest)
            held |= dict.fromkeys(node.all_above(SourceNode), files)

    sources = [PlannedSource(node, found[node], held.get(node)) for node in found]
    planned: dict[Node, PlannedSource | PlannedStep] = {source.node: source for source in sources}
    for step in graph.all(StepNode):  # a step comes after all that is above it
        planned[step] = PlannedStep(step, planned)
    steps = [one for one in planned.values() if isinstance(one, PlannedStep)]

    command = invocation.command(_report_unused(invocation, sources))
    _check_flags_are_passed_on(invocation, graph)
    sinks = []
    for node, permitted in permissions.items():
        sink = PlannedSink(node, planned, command, permitted, earlier.get(node))
        if permitted.append:
            _check_can_grow(sink, invocation.options)
        if reason := sink.no_fingerprint:
            notify(f"{sink.target.output} is made afresh and cannot resume, since {reason}.")
        sinks.append(sink)
    check_deduplication(sinks, steps)
    return PlannedGraph(graph, sources, steps, sinks)


def _input_of(node: SourceNode, flagged_fields: Sequence[str]) -> Found:
    """Returns a source's input, to be read as the steps and the sinks below it need."""
    graph = node.graph
    below = [step for step in graph.all(StepNode) if node in step.above]
    fields = list(dict.fromkeys(filter(None, (step.transform.split_field for step in below))))
    if len(fields) > 1:
        raise UsageError(f"one source is split by {fields[0]!r} and by {fields[1]!r}")
    read = (
        name
        for step in below
        for name in step.transform.read_fields
        if not _is_added(name, step.all_above(StepNode))
    )
    source = replace(
        node.transform.source,
        keep=[name for name in node.transform.source.keep if not _is_added(name, below)],
        read_fields=tuple(dict.fromkeys(read)),
        reads_paths=any(step.reads_paths for step in below),
        split_field=fields[0] if fields else None,
        requires_kept=_requires_kept_fields(node, flagged_fields),
    )
    # An output may lie in a folder of the input, and is never read.
    return Found(source, exclude=[str(sink.transform.output) for sink in graph.all(SinkNode)])


def _is_added(field: str, steps: Sequence[StepNode]) -> bool:
    return any(step.transform.adds_field(field) for step in steps)


def _requires_kept_fields(node: SourceNode, flagged: Sequence[str]) -> bool:
    """Whether a source's kept fields will be written, so that a record without one is rejected.

    They will if `--keep` names them, which `flagged` lists, or if nothing on the way to the sinks
    could fill them in or drop them. Raises UsageError if no sink can write what `--keep` names.
    """
    for name in set(flagged).intersection(_READ_BY_TRAINERS):
        raise UsageError(
            f"trainers would take a kept field {name!r} for their own column of that name. "
            f"Fields match in any letter case, so write `keep={name.upper()}`"
        )
    names = node.transform.source.keep
    sinks = [sink for sink in node.graph.all(SinkNode) if node in sink.above]
    if not (names and sinks):
        return False
    of_ids = [format for format in map(_format_of_ids, sinks) if format]
    if set(names).isdisjoint(flagged):
        return not of_ids and not any(map(_may_get_other_fields, sinks))
    if len(of_ids) == len(sinks):
        raise UsageError(
            f"the format {of_ids[0].name} holds only ids, so it has no place for `keep`. "
            "Write only formats with columns, such as `format=parquet`, or leave `keep` out"
        )
    return True


def _format_of_ids(sink: SinkNode) -> Format | None:
    """Finds a format that holds only ids. With one, no format of that sink gets kept fields."""
    return next((format for format in sink.transform.formats if format.holds_only_ids), None)


def _may_get_other_fields(sink: SinkNode) -> bool:
    """Whether a transform above the sink may change or drop a kept field."""
    works = (step.transform.work for step in sink.all_above(StepNode))
    has_foreign = any(branch.foreign for branch in sink.feeders)
    return has_foreign or any(isinstance(work, UserStep | Selection) for work in works)


def _output_to_append_to(sink: SinkNode, locks: ExitStack) -> Manifest | None:
    """Locks a sink's output and returns its manifest. If there is none yet, it keeps no lock."""
    folder, sources = sink.transform.output, sink.all_above(SourceNode)
    if any(source.transform.source.limit for source in sources):
        raise UsageError("`append` takes whole files, so it excludes `limit`")
    if not all(source.transform.source.takes_files_apart for source in sources):
        raise UsageError("a mixture is of all its input at once, so it excludes `append`")
    others = (other for other in sink.graph.all(SinkNode) if other is not sink)
    if any(source in other.above for other in others for source in sources):
        raise UsageError("`append` needs a source for each sink, since each may lack other files")
    if not (read_manifest(folder) or read_plan(folder)):
        return None
    with ExitStack() as lock:
        lock_and_recover(folder, lock, notify)
        if manifest := read_manifest(folder):
            locks.enter_context(lock.pop_all())
        return manifest


def _check_can_grow(sink: PlannedSink, options: object) -> None:
    """Refuses to append to an output that cannot take more files, or that has other settings.

    The first of these is refused on the first run already, and not only once there is more input.
    """
    needed = filter(None, (step.transform.needs_format for step in sink.steps))
    wants_one_shard = any(format.prefers_one_shard for format in needed)
    if isinstance(options, TrainerOptions) and options.needs:
        wants_one_shard |= options.needs.reads_one_shard
    if wants_one_shard or any(format.has_one_file_per_split for format in sink.target.formats):
        raise UsageError("the trainer reads one file for each split, so `append` cannot add any")
    if sink.no_fingerprint:
        raise UsageError(f"`append` needs to know how the rows are made, and {sink.no_fingerprint}")
    if sink.target.earlier:
        check_may_append(sink.target, has_new_files=bool(sink.input_files))
        check_is_whole(sink.target)


def _report_unused(invocation: Invocation, sources: list[PlannedSource]) -> dict[str, str]:
    """Returns the options that have no effect, each with why. It tells of those that were typed."""
    plans = [source.plan for source in sources]
    of_input = plans[0].unused.items() if plans else ()
    unused = {name: why for name, why in of_input if all(name in plan.unused for plan in plans)}
    unused |= invocation.unused()
    for name, value in invocation.given.items():
        if name in unused and value is not False:
            notify(with_flags(f"`{name}` has no effect {unused[name]}.", invocation.flags))
    return unused


def _check_flags_are_passed_on(invocation: Invocation, graph: Graph) -> None:
    """Raises UsageError for a shared flag that a user's own pipeline would silently ignore."""
    options = invocation.options
    if not isinstance(options, JobOptions) or invocation.job != OWN_PIPELINE:
        return
    sinks = [sink.transform.shards for sink in graph.all(SinkNode)]
    sources = [node.transform.source for node in graph.all(SourceNode)]
    splitters = [n.transform.work for n in graph.nodes if isinstance(n.transform, SplitValidation)]
    is_passed_on = {
        "shuffle": any(sink.shuffle for sink in sinks),
        "num_shards": any(sink.num_shards for sink in sinks),
        "limit": any(source.limit for source in sources),
        "keep": {name for source in sources for name in source.keep}.issuperset(invocation.keep),
        "validation_fraction": bool(splitters),
        "split_by": not options.validation_share
        or any(splitter.by == options.split_by for splitter in splitters),
    }
    for name, value in invocation.given.items():
        if value and not is_passed_on.get(name, True):
            raise UsageError(f"`{name}` is given, and the pipeline does not pass it to a transform")
