"""Wires deduplication, which reads the whole input once before the job's own pass may begin.

The steps are fused for that, so what reaches `Deduplicate` is unread batches of portions. It reads
each batch, applies the steps above it, and stages the records' keys. The batches themselves then
wait out the comparison as elements of the same chain, and go on for the sink to read again.

A GroupByKey gives nothing until all before it is done, so one parts each stage from the next. The
tasks of a stage are dealt to lanes, each of which is an element with a key of its own. The batches
wait in lane 0, since keys without work would leave some workers idle and others overloaded.
"""

import functools
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import apache_beam as beam

from trainshards.cleaning.dedup.comparing import Stage, stages_for
from trainshards.cleaning.dedup.concluding import conclude
from trainshards.cleaning.dedup.plan import Comparison, plan_comparison
from trainshards.cleaning.dedup.stored import StoredKeys, stored_keys
from trainshards.core.errors import UsageError
from trainshards.sink.layout.tally import tally_group
from trainshards.sink.target import Target
from transforms.base import PlannedStep
from transforms.cleaning.dedup import Deduplicate
from transforms.reading import StagedPickle, TaskBatch, unpickled
from transforms.sink_node import PlannedSink

_Keyed = tuple[int, Any]
_Grouped = tuple[int, Iterable[Any]]

# Up to so many bytes of input, one worker compares sooner than the runner goes through the stages.
_MOST_BYTES_FOR_ONE_WORKER = 2**26
_MOST_LANES = 4096


def check_deduplication(sinks: Sequence[PlannedSink], steps: Sequence[PlannedStep]) -> None:
    """Raises UsageError unless each Deduplicate has a sink of its own, and can be fused."""
    for step in filter(_deduplicates, steps):
        fed = [sink for sink in sinks if step in sink.steps]
        if len(fed) != 1:
            raise UsageError(
                "Deduplicate must feed exactly one sink. That may write several formats, or be "
                "the input of later jobs"
            )
        if sum(map(_deduplicates, fed[0].steps)) > 1:
            raise UsageError("a sink may have only one Deduplicate, so put it after the Flatten")
        if step.graph.shares_chunks_with_others():
            raise UsageError(
                "Deduplicate reads the input twice, which it cannot do through Beam's own "
                "transforms. Use MapRows, FilterRows or MapTables instead"
            )
        assert isinstance(step.transform, Deduplicate)
        if fed[0].target.output in step.transform.against:
            raise UsageError("`dedup_against` names the job's own output. `append=True` adds to it")


def _deduplicates(step: PlannedStep) -> bool:
    return isinstance(step.transform, Deduplicate)


@dataclass(frozen=True)
class FirstPass:
    """The first pass of a sink's deduplication.

    Attributes:
        output: That sink's target.
        later: The steps on each path from `step` to the sink.
    """

    step: PlannedStep
    output: Target
    later: Sequence[Sequence[PlannedStep]]

    @classmethod
    def of(cls, sink: PlannedSink, output: Target) -> "FirstPass | None":
        """Gives None if the sink has no Deduplicate above it."""
        step = next(filter(_deduplicates, sink.steps), None)
        if step is None:
            return None
        ends = (tuple(path[path.index(step) + 1 :]) for path in sink.paths if step in path)
        return cls(step, output, cast(list[Sequence[PlannedStep]], list(dict.fromkeys(ends))))

    @functools.cached_property
    def target(self) -> Target:
        """Where the keys are staged, in the same way as the sink stages rows."""
        number, first_portions = self.step.node.number, dict[tuple[int, ...], int]()
        for route, first in self.output.first_portions.items():
            if number in route:
                first_portions.setdefault(route[: route.index(number) + 1], first)
        return replace(
            self.output, formats=(), shuffle_seed=None, first_portions=first_portions, of_keys=True
        )

    def expand(
        self, batches: beam.PCollection, stage_keys: Callable[[TaskBatch], Iterable[_Keyed]]
    ) -> beam.PCollection:
        """Gives the batches again once all verdicts are staged. `stage_keys` reads a batch."""
        transform, threshold = self.step.transform, self.step.transform.work.threshold
        stored = list(transform.stored_keys)
        if earlier := self.output.earlier:
            stored += stored_keys(self.output.output, earlier, transform.method)
        last = Stage("Conclude", functools.partial(conclude, self.output), "segment")
        stages = [*stages_for(threshold), last]
        samples = [source.quick_sample for source in self.step.sources]
        size = sum(sample.size for sample in samples if sample) + sum(one.size for one in stored)
        is_small = all(samples) and size <= _MOST_BYTES_FOR_ONE_WORKER

        elements = (
            batches
            | "StageKeys" >> beam.FlatMap(_read, self.step.node.number, stage_keys)
            | "GroupKeys" >> beam.GroupByKey()
            | "Tally" >> beam.FlatMap(_tally, self.target)
        )
        if self.target.is_large:
            elements |= "GatherTallies" >> beam.GroupByKey()
        else:  # there is only one group
            elements |= "GatherTallies" >> beam.MapTuple(lambda key, one: (key, [one]))
        elements |= "Plan" >> beam.FlatMap(_plan, self.target, stored, threshold, stages, is_small)
        for number, stage in enumerate([] if is_small else stages):
            elements |= f"Before{stage.name}" >> beam.GroupByKey()
            elements |= stage.name >> beam.FlatMap(_run, stages, number)
        return (
            elements
            | "AwaitVerdicts" >> beam.GroupByKey()
            | "Batches" >> beam.FlatMap(_batches, self.target).with_output_types(TaskBatch)
        )


def _read(
    batch: Any, node: int, stage_keys: Callable[[TaskBatch], Iterable[_Keyed]]
) -> Iterator[_Keyed]:
    """Yields the names of the staged keys, and the batch under a key that nothing else has."""
    batch = replace(batch, route=(*batch.route, node))
    yield from stage_keys(batch)
    yield _keyed(batch)


def _keyed(batch: TaskBatch) -> _Keyed:
    return -1 - zlib.crc32(batch.packed), batch


def _tally(group: _Grouped, target: Target) -> Iterator[_Keyed]:
    key, items = group
    if key < 0:
        yield from ((key, batch) for batch in items)
    else:
        yield 0, tally_group(target, key, items)


def _plan(
    group: _Grouped,
    target: Target,
    stored: Sequence[StoredKeys],
    threshold: float | None,
    stages: Sequence[Stage],
    is_small: bool,
) -> Iterator[_Keyed]:
    """Starts the first stage's lanes, or does all the stages itself if the input is small."""
    key, items = group
    if key < 0:
        yield from ((key if is_small else 0, batch) for batch in items)
        return
    plan = plan_comparison(target, items, stored, threshold)
    if is_small:
        for stage in stages:
            stage.run(plan, 0, 1)
    else:
        staged = StagedPickle.of(plan, target)
        yield from ((lane, staged) for lane in range(_lanes_of(stages[0], plan)))


def _lanes_of(stage: Stage, plan: Comparison) -> int:
    return max(1, min(_MOST_LANES, stage.tasks_in(plan)))


def _run(group: _Grouped, stages: Sequence[Stage], number: int) -> Iterator[_Keyed]:
    """Does a lane's share of a stage.

    Lane 0 also makes the next stage's lanes. It holds the batches, which get keys of their own
    again after the last stage.
    """
    lane, items = group
    is_last = number == len(stages) - 1
    for item in items:
        if isinstance(item, TaskBatch):
            yield _keyed(item) if is_last else (0, item)
            continue
        plan: Comparison = unpickled(item)
        lanes = [_lanes_of(stage, plan) for stage in stages]
        stages[number].run(plan, lane, lanes[number])
        plan.target.progress.report("compared", tasks=sum(lanes))
        if lane == 0 and not is_last:
            yield from ((later, item) for later in range(lanes[number + 1]))


def _batches(group: _Grouped, target: Target) -> Iterable[TaskBatch]:
    target.progress.report("deduplicated")
    return group[1]
