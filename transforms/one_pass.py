"""Wires the sink for a job that writes once: each worker writes the shards of its own stretches.

One worker then sees all the tallies. It sends back any stretch whose early shard the output cannot
use, to be read again and staged. From there on the sink goes as in `two_pass.py`, whose second pass
finds most shards written.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import apache_beam as beam

from trainshards.sink import early
from trainshards.sink.layout.shards import unfit_early_shards
from trainshards.sink.layout.tally import Tally, add_tallies, tally_group
from trainshards.sink.staging.chunks import Ready, Staged, portion_of, save_all
from trainshards.sink.target import Target
from transforms import two_pass
from transforms.reading import TaskBatch

Make = Callable[[TaskBatch], Iterable[Ready | Staged]]
"""Reads a batch, applies the fused steps to its chunks, and checks the results."""


class _Done(NamedTuple):
    """A batch that has been read. `unfit` names its early shard, once that has been refused."""

    batch: TaskBatch
    tally: Tally
    unfit: str | None = None


def write_and_publish(
    batches: beam.PCollection, make: Make, target: Target, resumes: bool
) -> beam.PCollection:
    """Takes unread batches, and gives one element: the manifest."""
    tallies = (
        batches
        | "WriteStretch" >> beam.Map(_write, make, target, resumes)
        | "GatherStretches" >> beam.GroupByKey()
        | "Judge" >> beam.FlatMap(_judge, target)
        | "SpreadUnfit" >> beam.GroupByKey()
        | "StageUnfit" >> beam.FlatMap(_stage_unfit, make, target)
        | "GatherTallies" >> beam.GroupByKey()
    )
    return two_pass.publish_from_tallies(tallies, target)


def _write(batch: Any, make: Make, target: Target, resumes: bool) -> tuple[int, Any]:
    names = None
    if batch.stretch:
        names = early.kept_from_earlier(target, batch.stretch) if resumes else None
        names = names or early.write_stretch(target, batch.stretch, make(batch))
    tally = _tally(target, names or save_all(target, make(batch)))
    two_pass.count(tally.totals.counts)
    return 0, _Done(batch, tally)


def _tally(target: Target, names: list[str]) -> Tally:
    return tally_group(target, min(map(portion_of, names)), names)


def _judge(group: tuple[int, Iterable[Any]], target: Target) -> Iterator[tuple[int, Any]]:
    """Gives each batch a key of its own, and marks those that must be read again."""
    done: list[_Done] = list(group[1])
    unfit = unfit_early_shards(target, add_tallies(one.tally for one in done))
    done = [one._replace(unfit=min(unfit & one.tally.early_shards, default=None)) for one in done]
    for batch, tally, name in done:
        if name and batch.stretch:  # the progress bar goes back
            records = tally.totals.counts["records_read"]
            target.progress.report("staged", bytes=-batch.stretch.file_bytes, records=-records)
    # Some runners deal the keys out in turn, so those with work to do come one after the other.
    return enumerate(sorted(done, key=lambda one: (one.unfit is None, one.tally.group)))


def _stage_unfit(
    group: tuple[int, Iterable[Any]], make: Make, target: Target
) -> Iterator[tuple[int, Any]]:
    for batch, tally, unfit in group[1]:
        if unfit:
            early.discard(target, unfit)
            tally = _tally(target, save_all(target, make(batch)))
        yield 0, tally
