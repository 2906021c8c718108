"""The sink's steps, wired together with the few primitives that work on every runner."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import apache_beam as beam
from apache_beam.metrics import Metrics

from trainshards.catalog.manifest import Manifest
from trainshards.core.chunk import Chunk
from trainshards.inputs.plan import ReadTask
from trainshards.sink.layout import ShardOrder, lay_out
from trainshards.sink.publish import publish
from trainshards.sink.shards import WrittenShard, write_shard
from trainshards.sink.staging import Receipt, stage_chunk
from trainshards.sink.target import Target
from transforms.step import ChunkFunction, Step, apply_all

# Some runners merge tagged outputs, so the draft manifest travels among the shards.
_DRAFT_KEY = -1


def _stage(
    element: Chunk | ReadTask, target: Target, steps: Sequence[ChunkFunction]
) -> Iterator[tuple[int, Any]]:
    for read in element.chunks() if isinstance(element, ReadTask) else [element]:
        for chunk in apply_all(read, steps):
            receipt = stage_chunk(target, chunk)
            for name, amount in receipt.counts.items():
                Metrics.counter("beam_jobs", name).inc(amount)
            yield 0, [receipt]


def _lay_out(group: tuple[int, Iterable[Any]], target: Target) -> Iterator[tuple[int, Any]]:
    layout = lay_out(target, (receipt for receipts in group[1] for receipt in receipts))
    yield from enumerate(layout.orders)
    yield _DRAFT_KEY, layout.draft


def _write(group: tuple[int, Iterable[Any]], target: Target) -> Iterator[tuple[int, Any]]:
    for item in group[1]:
        yield 0, write_shard(target, item) if isinstance(item, ShardOrder) else item


def _publish(group: tuple[int, Iterable[Any]], target: Target) -> Manifest:
    items = list(group[1])
    draft = next(item for item in items if isinstance(item, dict))
    return publish(target, draft, (item for item in items if isinstance(item, WrittenShard)))


class StageAndPublish(beam.PTransform):
    """Writes chunks, and gives one element: the manifest. `kept` were staged by an earlier run.

    A job hands it the splits and `steps` instead of their chunks. Dask keeps all that a transform
    gives in memory, so the rows must go from their file to staging within one.
    """

    def __init__(
        self, target: Target, kept: Sequence[Receipt] = (), steps: Sequence[Step] = ()
    ) -> None:
        super().__init__()
        self._target = target
        self._kept = list(kept)
        self._functions = [step.function for step in steps]

    def expand(self, chunks: beam.PCollection) -> beam.PCollection:
        staged = chunks | "Stage" >> beam.FlatMap(_stage, self._target, self._functions)
        # Always one element, so that the layout runs, and fails, on empty input too.
        seed = beam.Create([(0, self._kept)], reshuffle=False).with_output_types(tuple[int, Any])
        return (
            (staged, chunks.pipeline | "Kept" >> seed)
            | beam.Flatten()
            | "GatherReceipts" >> beam.GroupByKey()
            | "LayOut" >> beam.FlatMap(_lay_out, self._target)
            | "SpreadOrders" >> beam.GroupByKey()
            | "WriteShard" >> beam.FlatMap(_write, self._target)
            | "GatherShards" >> beam.GroupByKey()
            | "Publish" >> beam.Map(_publish, self._target)
        )
