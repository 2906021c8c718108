"""Turns a source's plan into batches of portions, which are spread over the workers and read.

The launcher cuts a small plan itself, and puts its batches into the pipeline's graph, or only their
names if they list many files. Any other plan goes to the workers as a file: many of them survey the
input files, and one then cuts the input and hands out the batches. So the graph does not grow with
the input.
"""

import copyreg
import functools
import hashlib
import io
import itertools
import math
import pickle
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import apache_beam as beam

from trainshards.core.chunk import Chunk
from trainshards.core.errors import JobError
from trainshards.core.garbage import without_collections
from trainshards.core.stretches import Stretch, keep_busy
from trainshards.inputs.kept_fields import KeptAmongColumns
from trainshards.inputs.plan import Findings, Plan
from trainshards.inputs.read_task import PortionSample, hopeless_sample, sample_portions, tasks_of
from trainshards.sink.rejects import refuse_unusable
from trainshards.sink.staging.chunks import Staged, read_unstaged
from trainshards.sink.target import Target
from trainshards.storage.locations import Location
from trainshards.storage.objects import Store

_MOST_BATCHES = 2**14
_MOST_BYTES_IN_GRAPH, _MOST_FILES_IN_GRAPH = 2**18, 2**11
# The workers begin with so many elements. Dask never makes more partitions than that.
_SURVEYORS = 1024


@dataclass(frozen=True)
class TaskBatch:
    """The tasks that read some neighbouring portions.

    Attributes:
        packed: The tasks, pickled and compressed, since a runner may hold all batches in memory.
            A `StagedPickle` of them may stand in their place.
        route: The route for the keys of their chunks.
        stretch: Is set if the portions are just those of a stretch, whose shard is to be written.
    """

    packed: bytes
    route: tuple[int, ...]
    stretch: Stretch | None = None

    def read(self, resumed: Target | None) -> Iterator[Chunk | Staged]:
        """Yields the chunks, with a `Staged` in place of each that `resumed` has already."""
        tasks = pickle.loads(zlib.decompress(self.packed))
        if isinstance(tasks, StagedPickle):
            tasks = unpickled(tasks)
        if resumed:
            return read_unstaged(tasks, self.route, resumed)
        return (chunk for task in tasks for chunk in task.chunks(self.route))


@dataclass(frozen=True)
class Reading:
    """A plan, with all else that is needed to make its batches.

    Attributes:
        route: The route for the keys of its chunks.
        split: The split that its rows go to. With None, the reader decides.
        needs_trial: Whether the worker that cuts it is to try a sample first.
        digests: Whether the files are to be digested as they are read.
        kept: Declares the kept columns, where the input has columns already.
        writers: If the sink can write once, the number of workers that would do so.
    """

    plan: Plan
    route: tuple[int, ...]
    split: str | None
    needs_trial: bool
    digests: bool
    kept: KeptAmongColumns | None
    writers: int | None = None

    def batches(self, sample: PortionSample, target: Target | None = None) -> Iterator[TaskBatch]:
        """Yields a batch for each portion, or for several if there would be too many batches.

        A batch is a whole stretch instead, if that keeps the `writers` busy. With a `target`, the
        tasks are staged there.
        """
        tasks = tasks_of(self.plan, sample, self.split, digests=self.digests, kept=self.kept)
        stretches = (
            sample.stretches if self.writers and keep_busy(sample.stretches, self.writers) else []
        )
        for stretch in stretches or itertools.repeat(None):
            count = stretch.portions if stretch else math.ceil(sample.count / _MOST_BATCHES)
            if not (some := list(itertools.islice(tasks, count))):
                return
            content = StagedPickle.of(some, target) if target else some
            packed = zlib.compress(pickle.dumps(content, pickle.HIGHEST_PROTOCOL), 1)
            yield TaskBatch(packed, self.route, stretch)


@dataclass(frozen=True)
class StagedPickle:
    """A large value that reaches the workers through a file, and not through the graph.

    Attributes:
        content: The file, or the pickle itself if there is no place for a file.
        digest: The pickle's SHA-256. It travels in the graph, and so vouches for the file.
        stores: The object stores that the value refers to. They may hold credentials, so they
            travel in the graph too, and the pickle has only their numbers.
    """

    content: bytes | Location
    digest: str
    stores: tuple[Store, ...]

    @classmethod
    def of(cls, value: Any, target: Target | None) -> "StagedPickle":
        """Pickles a value, and writes it to the target's staging folder if there is a target."""
        stores: dict[Store, int] = {}

        def by_number(store: Store) -> Any:
            """Makes a store the call Store(number), which `unpickled` redirects."""
            return Store, (stores.setdefault(store, len(stores)),)

        stream = io.BytesIO()
        pickler = pickle.Pickler(stream, pickle.HIGHEST_PROTOCOL)
        # `persistent_id` would do the same, with a call of Python for each object.
        pickler.dispatch_table = copyreg.dispatch_table | dict.fromkeys(_kinds_of(Store), by_number)
        pickler.dump(value)
        content = stream.getvalue()
        digest = hashlib.sha256(content).hexdigest()
        if target is None:
            return cls(content, digest, tuple(stores))
        path = target.staging / f"plans/{digest}"
        target.save(path, [content], durable=False)  # each run writes it anew
        return cls(path, digest, tuple(stores))


def _kinds_of(base: Any) -> list[type]:
    """Lists a class and all its subclasses."""
    return [base, *(kind for child in base.__subclasses__() for kind in _kinds_of(child))]


@functools.lru_cache(1)
def unpickled(staged: StagedPickle) -> Any:
    """Returns the value. Raises JobError, and unpickles nothing, if the file has been changed."""
    content = staged.content if isinstance(staged.content, bytes) else staged.content.read_bytes()
    if hashlib.sha256(content).hexdigest() != staged.digest:
        raise JobError(f"{staged.content!s} is not what this run wrote. Run the command again.")

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            found = super().find_class(module, name)
            return staged.stores.__getitem__ if found is Store else found

    with without_collections():
        return Unpickler(io.BytesIO(content)).load()


def try_sample(plan: Plan, sample: PortionSample) -> None:
    """Reads a few portions, and raises JobError if hardly any of their records is usable."""
    if rejects := hopeless_sample(plan, sample):
        refuse_unusable(rejects)


def create_batches(
    begin: beam.pvalue.PBegin, reading: Reading, sample: PortionSample | None, target: Target | None
) -> beam.PCollection:
    """Returns a collection of the batches. These pass through a shuffle, which rows never do.

    `sample` is given if the launcher has cut the input, and `target` if a plan can be staged there.
    """
    if sample and sample.has_all:
        # Staging the batches one after the other would be slow in a store.
        is_local = target is not None and isinstance(target.staging, Path)
        is_long = len(reading.plan.files) > _MOST_FILES_IN_GRAPH
        with without_collections():
            batches = list(reading.batches(sample, target if is_local and is_long else None))
        if sum(len(batch.packed) for batch in batches) <= _MOST_BYTES_IN_GRAPH:
            return begin | "Portions" >> beam.Create(batches).with_output_types(TaskBatch)
    staged = StagedPickle.of(reading, target)
    return (
        begin
        | "Surveyors" >> beam.Create(range(_SURVEYORS))
        | "Survey" >> beam.FlatMap(_survey, staged, len(reading.plan.surveys))
        | "GatherFindings" >> beam.GroupByKey()
        | "Cut" >> beam.FlatMap(_cut, staged)
        | "SpreadPortions" >> beam.GroupByKey()
        | "Portions" >> beam.FlatMap(_values).with_output_types(TaskBatch)
    )


def _survey(surveyor: int, staged: StagedPickle, surveys: int) -> Iterator[tuple[int, Any]]:
    """Does one surveyor's share of the surveys. All findings get one key, to meet in `_cut`."""
    for number in range(surveys * surveyor // _SURVEYORS, surveys * (surveyor + 1) // _SURVEYORS):
        plan: Plan = unpickled(staged).plan  # loaded only if there is work, as it lists every file
        file, look = plan.surveys[number]
        # Beam pickles a subclass of dict, whereas it needs a plain dict's keys to be UTF-8.
        yield 0, Findings({file.path: plan.findings.get(file.path) or look()})
    if surveyor == 0:  # so that a plan without surveys is cut too
        yield 0, {}


def _cut(group: tuple[int, Iterable[Any]], staged: StagedPickle) -> Iterator[tuple[int, Any]]:
    """Cuts the input by the findings of all surveys, and gives each batch a key of its own."""
    reading: Reading = unpickled(staged)
    found = {path: finding for some in group[1] for path, finding in some.items()}
    in_order = Findings((file.path, found[file.path]) for file, _ in reading.plan.surveys)
    plan = replace(reading.plan, findings=in_order)
    sample = sample_portions(plan)
    if reading.needs_trial:
        try_sample(plan, sample)
    return enumerate(replace(reading, plan=plan).batches(sample))


def _values(group: tuple[int, Iterable[Any]]) -> Iterable[Any]:
    return group[1]
