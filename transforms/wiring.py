"""Expands the placeholders of a run, once the run has decided what is left to do.

Dask keeps all that a transform gives in memory, and FnApiRunner all that enters a Flatten. For them
the steps can be fused: the sources give unread batches of portions, each step only adds its number
to a batch's route, and the sink reads, applies the steps of the route, and stages, all in one
transform.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

import apache_beam as beam

from trainshards.catalog.manifest import Manifest
from trainshards.cleaning.dedup.step import Deduplication, Dropping, Keying
from trainshards.cleaning.dedup.trial import Trial
from trainshards.cleaning.filter import Filter
from trainshards.cleaning.staged_verdicts import Remembering
from trainshards.core.chunk import Chunk, ChunkFunction, apply_all
from trainshards.sink.staging.chunks import Ready, Staged, make_ready
from trainshards.sink.target import Target
from transforms import one_pass, two_pass
from transforms.base import PlannedConsumer, PlannedSource, PlannedStep, ReadChoices
from transforms.first_pass import FirstPass
from transforms.graph import Graph
from transforms.reading import TaskBatch
from transforms.sink_node import PlannedSink

_WORKERS_OF_A_CLUSTER = 256  # where the runner cannot tell

Stager = Callable[[Iterable[Chunk | Staged]], Iterable[Any]]
"""Takes chunks as they were read, applies the fused steps, and stages or checks the results."""


@dataclass(frozen=True)
class Wiring:
    """What a run has decided for each of our transforms in its pipeline.

    Attributes:
        sources: How each source is read.
        works: The function that each step applies.
        targets: Where each sink writes that has something to write.
        finished: The manifest of each other sink.
    """

    graph: Graph
    sources: Mapping[PlannedSource, ReadChoices]
    works: Mapping[PlannedStep, ChunkFunction]
    targets: Mapping[PlannedSink, Target]
    finished: Mapping[PlannedSink, Manifest]

    @property
    def can_fuse(self) -> bool:
        """Whether the steps can be fused, which needs that no foreign transform sees chunks."""
        return not self.graph.shares_chunks_with_others()

    @property
    def flattens_chunks(self) -> bool:
        """Whether several paths lead to one of our transforms."""
        return any(len(node.feeders) > 1 for node in self.graph.nodes)

    def fill(
        self,
        *,
        fuse: bool,
        share: Callable[[Stager], Stager] | None = None,
        share_stretches: Callable[[Stager], Stager] | None = None,
        workers: int = _WORKERS_OF_A_CLUSTER,
    ) -> None:
        """Replaces every placeholder with the transforms that do its work.

        Args:
            fuse: Fuse the steps, if they can be fused.
            share: Wraps a fused sink's work, so that several workers share the chunks of a batch.
            share_stretches: Does the same for a sink that writes once, and keeps the order.
            workers: How many work at once. It decides how the shards are written, but not their
                content.
        """
        passes = (FirstPass.of(sink, target) for sink, target in self.targets.items())
        first_passes = {one.step: one for one in passes if one}
        sources, once = dict(self.sources), set[PlannedSink]()
        for sink, target in self.targets.items() if self.can_fuse else ():
            # Only this way can keep the early shards of a stopped run.
            writers = 1 if target.by_stretches and target.early_shards.is_dir() else workers
            if source := sink.source_to_write_once(writers):
                sources[source] = replace(sources[source], writers=writers)
                once.add(sink)
        fuse = (fuse or bool(first_passes or once)) and self.can_fuse
        works = dict(self.works)
        for first_pass in first_passes.values():
            works |= _in_two_passes(first_pass, works)
        for source, choices in sources.items():
            source.node.fill(source.expand, choices, fuse)
        for step, work in works.items():
            if first := first_passes.get(step):
                assert isinstance(work, Dropping)
                keying = works | {step: Keying(work.step, work.trial)}
                step.node.fill(first.expand, self._fused(step, keying, first.target, share))
            else:
                step.node.fill(step.expand, None if fuse else work)
        for sink, target in self.targets.items():
            if sink in once:
                sink.node.fill(self._write_once, sink, works, target, share_stretches)
                continue
            stage = beam.FlatMap(self._fused(sink, works, target, share)) if fuse else None
            sink.node.fill(sink.expand, target, stage)
        for sink, manifest in self.finished.items():
            sink.node.fill(self._give, manifest)

    def _fused(
        self,
        consumer: PlannedConsumer,
        works: Mapping[PlannedStep, ChunkFunction],
        target: Target,
        share: Callable[[Stager], Stager] | None,
    ) -> Callable[[TaskBatch], Iterable[tuple[int, Any]]]:
        """Returns the one function that takes a batch from its files to the target's staging."""
        stager: Stager = functools.partial(_apply_and_stage, _works_of(consumer, works), target)
        resumed = self._resumed(consumer, target)
        return functools.partial(_read_and_stage, resumed, share(stager) if share else stager)

    def _write_once(
        self,
        inputs: Any,
        sink: PlannedSink,
        works: Mapping[PlannedStep, ChunkFunction],
        target: Target,
        share: Callable[[Stager], Stager] | None,
    ) -> beam.PCollection:
        stager: Stager = functools.partial(_apply_and_check, _works_of(sink, works), target)
        resumed = self._resumed(sink, target)
        make = functools.partial(_read_and_stage, resumed, share(stager) if share else stager)
        return one_pass.write_and_publish(inputs, make, target, resumed is not None)

    def _resumed(self, consumer: PlannedConsumer, target: Target) -> Target | None:
        # A sink's sources resume together.
        return target if self.sources[consumer.sources[0]].resumed else None

    def _give(self, _: Any, manifest: Manifest) -> beam.PCollection:
        """Stands for a sink whose output is up to date."""
        return self.graph.pipeline | beam.Create([two_pass.PickledDict(manifest)])


def _in_two_passes(
    first_pass: FirstPass, works: Mapping[PlannedStep, ChunkFunction]
) -> dict[PlannedStep, ChunkFunction]:
    """Gives the deduplication its second pass, and has the filters above judge each chunk once."""
    step, target = first_pass.step, first_pass.target
    work = replace(cast(Deduplication, works[step]), target=target)
    paths = {
        tuple(one.node.number for one in path): [works[one] for one in path]
        for path in first_pass.later
    }
    changed: dict[PlannedStep, ChunkFunction] = {
        step: Dropping(work, Trial(paths, first_pass.output, work.name_for))
    }
    for above in step.steps:
        # Another sink may still need the verdict when this one has cleared its staging.
        if isinstance(own := works[above], Filter) and step.graph.is_only_reader(step.node):
            changed[above] = Remembering(own, above.node.number, target)
    return changed


def _read_and_stage(resumed: Target | None, stager: Stager, batch: Any) -> Iterable[Any]:
    return stager(batch.read(resumed))


def _apply_and_check(
    works: Mapping[int, ChunkFunction], target: Target, chunks: Iterable[Chunk | Staged]
) -> Iterator[Ready | Staged]:
    made = _applied(works, chunks)
    return (one if isinstance(one, Staged) else make_ready(target, one) for one in made)


def _apply_and_stage(
    works: Mapping[int, ChunkFunction], target: Target, chunks: Iterable[Chunk | Staged]
) -> Iterator[tuple[int, Any]]:
    return (two_pass.stage(chunk, target) for chunk in _applied(works, chunks))


def _works_of(
    consumer: PlannedConsumer, works: Mapping[PlannedStep, ChunkFunction]
) -> dict[int, ChunkFunction]:
    """Gives the works of a step or a sink and of the steps above it, by their nodes' numbers."""
    return {s.node.number: w for s, w in works.items() if s in (consumer, *consumer.steps)}


def _applied(
    works: Mapping[int, ChunkFunction], chunks: Iterable[Chunk | Staged]
) -> Iterator[Chunk | Staged]:
    for chunk in chunks:
        if isinstance(chunk, Staged):
            yield chunk
        else:
            yield from apply_all(chunk, list(_steps_on(chunk.key.route, works)))


def _steps_on(
    route: tuple[int, ...], works: Mapping[int, ChunkFunction]
) -> Iterator[ChunkFunction]:
    for number in route[1:]:  # a route begins with the source
        yield works[number]
        if isinstance(works[number], Dropping):  # which applies the rest
            return
