"""A rewrite of the graph, for runners that would hold rows between two transforms.

Dask keeps all that a transform gives in memory, and FnApiRunner all that goes into a Flatten. So
here the elements are the tasks to read, each step only notes itself on them, and the sink reads,
applies those steps and stages in one go.
"""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import apache_beam as beam

from trainshards.core.chunk import ChunkFunction, apply_all
from trainshards.sink.target import Target
from transforms import two_pass
from transforms.base import SourceNode, StepNode
from transforms.beam_internals import applications
from transforms.graph import Graph, is_ours_or_flatten
from transforms.sink_node import SinkNode


def can_fuse(pipeline: beam.Pipeline) -> bool:
    """Whether only our transforms and Flatten ever see the chunks."""
    graph = Graph.of(pipeline)
    seen_by_others = (
        branch
        for transform, inputs, side_inputs in applications(pipeline)
        if not is_ours_or_flatten(transform)
        for collection in (*inputs, *side_inputs)
        for branch in graph.branches_to(collection)
    )
    is_fed_by_others = any(branch.foreign for node in graph.nodes for branch in node.feeders)
    return not is_fed_by_others and not any(branch.nodes for branch in seen_by_others)


def flattens_chunks(pipeline: beam.Pipeline) -> bool:
    """Whether several ways lead to one of our transforms."""
    return any(len(node.feeders) > 1 for node in Graph.of(pipeline).nodes)


def fill_fused(graph: Graph) -> None:
    """Fills each placeholder with its transform's fused form."""
    for source in graph.all(SourceNode):
        source.fill(source.create_tasks)
    for step in graph.all(StepNode):
        step.fill(functools.partial(_note_step, step.number))
    for sink in graph.all(SinkNode):
        sink.fill(sink.expand if sink.finished else functools.partial(_write, sink))


def _note_step(number: int, tasks: beam.PCollection) -> beam.PCollection:
    return tasks | "Note" >> beam.Map(_with_step, number)


def _with_step(task: Any, number: int) -> Any:
    return replace(task, route=(*task.route, number))


def _write(sink: SinkNode, tasks: beam.PCollection) -> beam.PCollection:
    steps = {step.number: step.work for step in sink.steps}
    receipts = tasks | "ReadAndStage" >> beam.FlatMap(_read_and_stage, steps, sink.target)
    return two_pass.lay_out_and_publish([receipts], sink.target, sink.kept)


def _read_and_stage(
    task: Any, steps: Mapping[int, ChunkFunction], target: Target
) -> Iterator[tuple[int, Any]]:
    for read in task.chunks():
        for chunk in apply_all(read, [steps[number] for number in task.route[1:]]):
            yield two_pass.stage(chunk, target)
