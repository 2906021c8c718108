"""From a plan to the elements that readers take.

A small plan is cut by the launcher, and its tasks stand in the graph. Any other goes to the workers
as a parcel: many of them survey its files, and one then cuts it and deals the tasks out.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import apache_beam as beam

from trainshards.inputs.plan import Plan
from trainshards.inputs.portion_sample import PortionSample
from trainshards.inputs.surveys import Findings
from trainshards.sink.target import Target
from transforms.parcel import Parcel, unpacked
from transforms.reading import Reading, TaskBatch

_MOST_BYTES_IN_GRAPH = 2**18
# The workers begin with so many elements. Dask never makes more partitions than that.
_SURVEYORS = 1024


def create_batches(
    begin: beam.pvalue.PBegin, reading: Reading, sample: PortionSample | None, target: Target | None
) -> beam.PCollection:
    """`sample` is given if the launcher has one, and `target` if a parcel can lie there."""
    if sample and sample.has_all:
        batches = list(reading.batches(sample))
        if sum(len(batch.packed) for batch in batches) <= _MOST_BYTES_IN_GRAPH:
            return listed_batches(begin, batches)
    parcel = Parcel.of(reading, target)
    return (
        begin
        | "Surveyors" >> beam.Create(range(_SURVEYORS))
        | "Survey" >> beam.FlatMap(_survey, parcel, len(reading.plan.surveys))
        | "GatherFindings" >> beam.GroupByKey()
        | "Cut" >> beam.FlatMap(_cut, parcel)
        | "SpreadPortions" >> beam.GroupByKey()
        | "Portions" >> beam.FlatMap(_values).with_output_types(TaskBatch)
    )


def listed_batches(begin: beam.pvalue.PBegin, batches: list[TaskBatch]) -> beam.PCollection:
    """Puts the batches into the graph itself, which suits a few."""
    return begin | "Portions" >> beam.Create(batches).with_output_types(TaskBatch)


def _survey(surveyor: int, parcel: Parcel, surveys: int) -> Iterator[tuple[int, Any]]:
    for number in range(surveys * surveyor // _SURVEYORS, surveys * (surveyor + 1) // _SURVEYORS):
        plan: Plan = unpacked(parcel).plan  # only now, since it lists every file
        file, look = plan.surveys[number]
        yield 0, Findings({file.path: plan.findings.get(file.path) or look()})  # Beam pickles it
    if surveyor == 0:  # so that a plan without surveys is cut too
        yield 0, {}


def _cut(group: tuple[int, Iterable[Any]], parcel: Parcel) -> Iterator[tuple[int, Any]]:
    found = {path: finding for some in group[1] for path, finding in some.items()}
    return enumerate(unpacked(parcel).cut(found))


def _values(group: tuple[int, Iterable[Any]]) -> Iterable[Any]:
    return group[1]
