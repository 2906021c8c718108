"""Wires the sink's two passes: the first stages each chunk, and the second writes the shards.

It uses only Create, ParDo, Flatten and GroupByKey, in a single chain, since some runners silently
merge tagged outputs or run only the last of two branches. A GroupByKey either gathers elements on
one worker, where they all have the key 0, or spreads them, where each has a key of its own.
Some runners deal the keys out in turn, so whatever only passes through a stage shares the key 0.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import apache_beam as beam
from apache_beam.metrics import Metrics

from trainshards import storage
from trainshards.catalog.manifest import Manifest
from trainshards.core.chunk import Chunk, CountKey
from trainshards.sink.layout.merges import LEVELS, MergeTask, merge
from trainshards.sink.layout.plan import lay_out
from trainshards.sink.layout.shards import ShardTask
from trainshards.sink.layout.tally import tally_group
from trainshards.sink.publishing.own_files import full_folders, remove_staging
from trainshards.sink.publishing.publish import publish
from trainshards.sink.staging.chunks import Staged, portion_of, stage_chunk
from trainshards.sink.target import Target
from trainshards.sink.writing import WrittenShard, write_shard

_Keyed = tuple[int, Any]
_Grouped = tuple[int, Iterable[Any]]

# The manifest travels among the tasks, since it cannot be a tagged output.
_MANIFEST_KEY = -1


class PickledDict(dict[str, Any]):
    """A dict that Beam pickles. It encodes a plain one's texts as UTF-8, which fails some paths."""


def stage(chunk: Chunk | Staged, target: Target) -> _Keyed:
    """Stages a chunk, and returns its file's name, keyed by the group that is to add it up."""
    if isinstance(chunk, Staged):
        name = chunk.name
    else:
        receipt = stage_chunk(target, chunk)
        if not target.of_keys:
            count(receipt.counts)
        name = receipt.name
    return target.group_of(portion_of(name)) if target.is_large else 0, name


def count(counts: Mapping[CountKey, int]) -> None:
    """Adds to Beam's counters, which a cluster's console shows."""
    for counter, amount in counts.items():
        text = counter if isinstance(counter, str) else f"{counter.name}@{counter.owner}"
        # A mixture's counters hold paths, which may not be UTF-8.
        label = text.encode(errors="backslashreplace").decode()
        Metrics.counter("beam_jobs", label).inc(amount)


def _tally(group: _Grouped, target: Target) -> _Keyed:
    return 0, tally_group(target, group[0], filter(None, group[1]))


def _lay_out(group: _Grouped, target: Target) -> Iterator[_Keyed]:
    layout = lay_out(target, group[1])
    items = [*layout.merges, *layout.tasks, PickledDict(layout.draft)]
    return _spread(items, LEVELS if target.shuffle_seed is None else 0)


def _is_due(item: Any, level: int) -> bool:
    """Whether it is a task of this level. The shards' level comes after those of the merges."""
    if isinstance(item, MergeTask):
        return item.level == level
    return isinstance(item, ShardTask) and level == LEVELS


def _spread(items: Sequence[Any], level: int) -> Iterator[_Keyed]:
    """Gives each task of this level a key of its own, and all else the key 0.

    All that waits for a level has the key 0 until then, so one call numbers all of its tasks.
    """
    yield from enumerate(item for item in items if _is_due(item, level))
    yield from ((0, item) for item in items if not _is_due(item, level))


def _merge(group: _Grouped, target: Target, level: int) -> Iterator[_Keyed]:
    """Does the merges of one level, and passes all other elements on."""
    others = []
    for item in group[1]:
        if _is_due(item, level):
            merge(target, item)
        else:
            others.append(item)
    return _spread(others, level + 1)


def _write(group: _Grouped, target: Target) -> Iterator[_Keyed]:
    for item in group[1]:
        yield 0, write_shard(target, item) if isinstance(item, ShardTask) else item


def _publish(group: _Grouped, target: Target) -> Iterator[_Keyed]:
    items = list(group[1])
    draft: Any = next(item for item in items if isinstance(item, dict))
    shards = (item for item in items if isinstance(item, WrittenShard))
    yield _MANIFEST_KEY, PickledDict(publish(target, draft, shards))
    if target.is_large:
        yield from enumerate(full_folders(target.output))


def _sweep(group: _Grouped) -> Iterator[_Keyed]:
    """Removes folders of staged files, and passes the manifest on."""
    for item in group[1]:
        if group[0] == _MANIFEST_KEY:
            yield group[0], item
        else:
            storage.remove(item)


def _finish(group: _Grouped, target: Target) -> Manifest:
    remove_staging(target.output)
    return next(iter(group[1]))


def _tally_and_lay_out(group: _Grouped, target: Target) -> Iterator[_Keyed]:
    return _lay_out((0, [_tally(group, target)[1]]), target)


def _publish_and_finish(group: _Grouped, target: Target) -> Manifest:
    return _finish((0, [manifest for _, manifest in _publish(group, target)]), target)


def lay_out_and_publish(names: Sequence[beam.PCollection], target: Target) -> beam.PCollection:
    """Applies the second pass to the results of `stage`. It gives one element: the manifest."""
    # Always one element, so that the layout runs, and fails, on empty input too.
    seed = beam.Create([(0, None)], reshuffle=False).with_output_types(_Keyed)
    groups = (
        (*names, names[0].pipeline | "Seed" >> seed)
        | beam.Flatten()
        | "GroupChunks" >> beam.GroupByKey()
    )
    # A small job has one group. Between two steps, Beam would pickle its tally just to measure it.
    if not target.is_large:
        return _write_and_publish(
            groups | "LayOut" >> beam.FlatMap(_tally_and_lay_out, target), target
        )
    tallies = groups | "Tally" >> beam.Map(_tally, target) | "GatherTallies" >> beam.GroupByKey()
    return publish_from_tallies(tallies, target)


def publish_from_tallies(tallies: beam.PCollection, target: Target) -> beam.PCollection:
    """Takes one element with all tallies, and gives one element: the manifest."""
    return _write_and_publish(tallies | "LayOut" >> beam.FlatMap(_lay_out, target), target)


def _write_and_publish(tasks: beam.PCollection, target: Target) -> beam.PCollection:
    if target.shuffle_seed is not None:
        for level in range(LEVELS):
            tasks |= f"SpreadMerges{level}" >> beam.GroupByKey()
            tasks |= f"Merge{level}" >> beam.FlatMap(_merge, target, level)
    shards = (
        tasks
        | "SpreadShards" >> beam.GroupByKey()
        | "WriteShard" >> beam.FlatMap(_write, target)
        | "GatherShards" >> beam.GroupByKey()
    )
    if not target.is_large:  # its few staged files are removed by the worker that publishes
        return shards | "Publish" >> beam.Map(_publish_and_finish, target)
    return (
        shards
        | "Publish" >> beam.FlatMap(_publish, target)
        | "SpreadFolders" >> beam.GroupByKey()
        | "Sweep" >> beam.FlatMap(_sweep)
        | "AwaitSweep" >> beam.GroupByKey()
        | "Finish" >> beam.Map(_finish, target)
    )
