"""The sink's steps, wired together with the few primitives that work on every runner."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import apache_beam as beam
from apache_beam.metrics import Metrics

from trainshards import storage
from trainshards.catalog.manifest import Manifest
from trainshards.core.chunk import Chunk
from trainshards.sink.layout.merge_plan import LEVELS, MergeTask
from trainshards.sink.layout.plan import ShardTask, lay_out
from trainshards.sink.layout.tally import tally_group
from trainshards.sink.publishing.publish import publish
from trainshards.sink.publishing.sweep import full_folders, remove_staging
from trainshards.sink.staging.chunks import portion_of, stage_chunk
from trainshards.sink.staging.kept import Kept
from trainshards.sink.target import Target
from trainshards.sink.writing.merges import merge
from trainshards.sink.writing.shards import WrittenShard, write_shard

_Keyed = tuple[int, Any]
_Grouped = tuple[int, Iterable[Any]]

# Some runners merge tagged outputs, so the manifest travels among the tasks.
_MANIFEST_KEY = -1


class Pickled(dict[str, Any]):
    """Beam pickles this. A plain dict's texts must be UTF-8, which a file's name may not be."""


def stage(chunk: Chunk | Kept, target: Target) -> _Keyed:
    """The first pass. Gives the staged file's name, with the group that is to add it up."""
    if isinstance(chunk, Kept):
        name = chunk.name
    else:
        receipt = stage_chunk(target, chunk)
        for counter, amount in receipt.counts.items():
            text = counter if isinstance(counter, str) else f"{counter.name}@{counter.owner}"
            # A mixture's counters hold paths, which may not be UTF-8.
            label = text.encode(errors="backslashreplace").decode()
            Metrics.counter("beam_jobs", label).inc(amount)
        name = receipt.name
    return target.group_of(portion_of(name)) if target.is_large else 0, name


def _tally(group: _Grouped, target: Target) -> _Keyed:
    return 0, tally_group(target, group[0], filter(None, group[1]))


def _lay_out(group: _Grouped, target: Target) -> Iterator[_Keyed]:
    layout = lay_out(target, group[1])
    yield from enumerate([*layout.merges, *layout.tasks])
    yield _MANIFEST_KEY, Pickled(layout.draft)


def _merge(group: _Grouped, target: Target, level: int) -> Iterator[_Keyed]:
    """Does the merges of one level, and hands all else on."""
    for item in group[1]:
        if isinstance(item, MergeTask) and item.level == level:
            merge(target, item)
        else:
            yield group[0], item


def _write(group: _Grouped, target: Target) -> Iterator[_Keyed]:
    for item in group[1]:
        yield 0, write_shard(target, item) if isinstance(item, ShardTask) else item


def _publish(group: _Grouped, target: Target) -> Iterator[_Keyed]:
    items = list(group[1])
    draft: Any = next(item for item in items if isinstance(item, dict))
    shards = (item for item in items if isinstance(item, WrittenShard))
    yield _MANIFEST_KEY, Pickled(publish(target, draft, shards))
    if target.is_large:
        yield from enumerate(full_folders(target.output))


def _sweep(group: _Grouped) -> Iterator[_Keyed]:
    for item in group[1]:
        if group[0] == _MANIFEST_KEY:
            yield group[0], item
        else:
            storage.remove(item)


def _finish(group: _Grouped, target: Target) -> Manifest:
    remove_staging(target.output)
    return next(iter(group[1]))


def _alone(element: _Keyed) -> _Grouped:
    """What a GroupByKey would make of the only element, without the cost of a stage."""
    return element[0], [element[1]]


def lay_out_and_publish(names: Sequence[beam.PCollection], target: Target) -> beam.PCollection:
    """The second pass, which takes what `stage` gave, and gives one element: the manifest."""

    def gather() -> beam.PTransform:
        return beam.GroupByKey() if target.is_large else beam.Map(_alone)

    # Always one element, so that the layout runs, and fails, on empty input too.
    seed = beam.Create([(0, None)], reshuffle=False).with_output_types(_Keyed)
    tasks = (
        (*names, names[0].pipeline | "Seed" >> seed)
        | beam.Flatten()
        | "GroupChunks" >> beam.GroupByKey()
        | "Tally" >> beam.Map(_tally, target)
        | "GatherTallies" >> gather()
        | "LayOut" >> beam.FlatMap(_lay_out, target)
    )
    if target.shuffle_seed is not None:
        for level in range(LEVELS):
            tasks |= f"SpreadMerges{level}" >> beam.GroupByKey()
            tasks |= f"Merge{level}" >> beam.FlatMap(_merge, target, level)
    published = (
        tasks
        | "SpreadShards" >> beam.GroupByKey()
        | "WriteShard" >> beam.FlatMap(_write, target)
        | "GatherShards" >> beam.GroupByKey()
        | "Publish" >> beam.FlatMap(_publish, target)
    )
    if target.is_large:
        published |= "SpreadFolders" >> beam.GroupByKey()
        published |= "Sweep" >> beam.FlatMap(_sweep)
    return published | "AwaitSweep" >> gather() | "Finish" >> beam.Map(_finish, target)
