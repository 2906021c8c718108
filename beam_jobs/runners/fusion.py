"""A rewrite of the graph, for runners that would hold rows between two transforms.

Dask keeps all that a transform gives in memory, and FnApiRunner all that goes into a Flatten. So
here the elements are batches of portions, each step only notes itself on them, and the sink reads,
applies those steps and stages in one go. In that form, workers on one machine can also share a
portion.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import apache_beam as beam

from beam_jobs.runners import sharing
from trainshards.core.chunk import TARGET_BYTES, Chunk, ChunkFunction, apply_all
from trainshards.sink.staging.kept import Kept
from trainshards.sink.target import Target
from transforms import two_pass
from transforms.base import SourceNode, StepNode, sources_of
from transforms.beam_internals import applications, pickled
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


def has_long_portion(pipeline: beam.Pipeline) -> bool:
    """Whether one worker is to read several chunks in a row, as from a large compressed file."""
    samples = (source.quick_sample for source in Graph.of(pipeline).all(SourceNode))
    return any(one is None or one.largest_size > 2 * TARGET_BYTES for one in samples)


def fill_fused(graph: Graph, *, shares: bool) -> None:
    """Fills each placeholder with its fused form. With `shares`, idle workers take chunks."""
    for source in graph.all(SourceNode):
        source.fill(source.create_batches)
    for step in graph.all(StepNode):
        step.fill(functools.partial(_note_step, step.number))
    for sink in graph.all(SinkNode):
        sink.fill(sink.expand if sink.finished else functools.partial(_write, sink, shares))


def _note_step(number: int, batches: beam.PCollection) -> beam.PCollection:
    return batches | "Note" >> beam.Map(_with_step, number)


def _with_step(batch: Any, number: int) -> Any:
    return replace(batch, route=(*batch.route, number))


def _write(sink: SinkNode, shares: bool, batches: beam.PCollection) -> beam.PCollection:
    target = sink.target
    stage = functools.partial(_stage, {step.number: step.work for step in sink.steps}, target)
    resumed = sources_of(sink)[0].resumed  # its sources resume together
    if shares:
        read = beam.FlatMap(_read_and_share, resumed, pickled(stage))
    else:
        read = beam.FlatMap(_read_and_stage, resumed, stage)
    return two_pass.lay_out_and_publish([batches | "ReadAndStage" >> read], target)


def _read_and_stage(
    batch: Any, resumed: Target | None, stage: Callable[[Chunk | Kept], Iterator[Any]]
) -> Iterator[tuple[int, Any]]:
    for chunk in batch.read(resumed):
        yield from stage(chunk)


def _read_and_share(batch: Any, resumed: Target | None, stage: bytes) -> Iterator[tuple[int, Any]]:
    chunks = batch.read(resumed)
    return sharing.shared(stage, ((c, isinstance(c, Kept) or c.key.is_last[0]) for c in chunks))


def _stage(
    steps: Mapping[int, ChunkFunction], target: Target, read: Chunk | Kept
) -> Iterator[tuple[int, Any]]:
    """The route in a chunk's key has the source, and then the steps that it is to pass."""
    if isinstance(read, Kept):
        yield two_pass.stage(read, target)
        return
    for chunk in apply_all(read, [steps[number] for number in read.key.route[1:]]):
        yield two_pass.stage(chunk, target)
