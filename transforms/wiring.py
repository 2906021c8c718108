"""Expands the placeholders of a run, once the run has decided what is left to do.

Dask keeps all that a transform gives in memory, and FnApiRunner all that enters a Flatten. For them
the steps can be fused: the sources give unread batches of portions, each step only adds its number
to a batch's route, and the sink reads, applies the steps of the route, and stages, all in one
transform.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import apache_beam as beam

from trainshards.catalog.manifest import Manifest
from trainshards.core.chunk import Chunk, ChunkFunction, apply_all
from trainshards.sink.staging.chunks import Staged
from trainshards.sink.target import Target
from transforms import two_pass
from transforms.base import PlannedSource, PlannedStep, ReadChoices
from transforms.graph import Graph
from transforms.sink_node import PlannedSink

Stager = Callable[[Iterable[Chunk | Staged]], Iterable[Any]]
"""Takes chunks as they were read, applies the fused steps, and stages the results."""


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

    def fill(self, *, fuse: bool, share: Callable[[Stager], Stager] | None = None) -> None:
        """Replaces every placeholder with the transforms that do its work.

        Args:
            fuse: Fuse the steps, if they can be fused.
            share: Wraps a fused sink's work, so that several workers share the chunks of a batch.
        """
        fuse = fuse and self.can_fuse
        for source, choices in self.sources.items():
            source.node.fill(source.expand, choices, fuse)
        for step, work in self.works.items():
            step.node.fill(step.expand, None if fuse else work)
        for sink, target in self.targets.items():
            sink.node.fill(sink.expand, target, self._fused(sink, share) if fuse else None)
        for sink, manifest in self.finished.items():
            sink.node.fill(self._give, manifest)

    def _fused(
        self, sink: PlannedSink, share: Callable[[Stager], Stager] | None
    ) -> beam.PTransform:
        """Returns the one transform that takes a sink's batches from their files to staging."""
        works = {step.node.number: self.works[step] for step in sink.steps}
        stager: Stager = functools.partial(_apply_and_stage, works, self.targets[sink])
        resumed = self.sources[sink.sources[0]].resumed  # a sink's sources resume together
        return beam.FlatMap(_read_and_stage, resumed, share(stager) if share else stager)

    def _give(self, _: Any, manifest: Manifest) -> beam.PCollection:
        """Stands for a sink whose output is up to date."""
        return self.graph.pipeline | beam.Create([two_pass.PickledDict(manifest)])


def _read_and_stage(
    batch: Any, resumed: Target | None, stager: Stager
) -> Iterable[tuple[int, Any]]:
    return stager(batch.read(resumed))


def _apply_and_stage(
    works: Mapping[int, ChunkFunction], target: Target, chunks: Iterable[Chunk | Staged]
) -> Iterator[tuple[int, Any]]:
    for chunk in chunks:
        if isinstance(chunk, Staged):
            yield two_pass.stage(chunk, target)
            continue
        # A route begins with the source, and then lists the steps.
        for result in apply_all(chunk, [works[number] for number in chunk.key.route[1:]]):
            yield two_pass.stage(result, target)
