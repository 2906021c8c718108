"""Deals a plan's tasks out in batches, and reads a batch."""

import itertools
import pickle
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from trainshards.core.chunk import Chunk
from trainshards.inputs.kept_fields import KeptAmongColumns
from trainshards.inputs.plan import Plan
from trainshards.inputs.portion_sample import PortionSample, sample_portions
from trainshards.inputs.read_task import tasks_of
from trainshards.inputs.surveys import Finding, Findings
from trainshards.inputs.trial import hopeless_sample
from trainshards.sink.layout.rejects import refuse_unusable
from trainshards.sink.staging.kept import Kept, kept_or_read
from trainshards.sink.target import Target

_MOST_BATCHES = 2**14


@dataclass(frozen=True)
class TaskBatch:
    """The tasks of neighbouring portions, packed, since a runner may hold all batches in memory.

    Attributes:
        route: For the keys of their chunks.
    """

    packed: bytes
    route: tuple[int, ...]

    def read(self, resumed: Target | None) -> Iterator[Chunk | Kept]:
        """What `resumed` has staged already is not read."""
        tasks = pickle.loads(zlib.decompress(self.packed))
        if resumed:
            return kept_or_read(tasks, self.route, resumed)
        return (chunk for task in tasks for chunk in task.chunks(self.route))


@dataclass(frozen=True)
class Reading:
    """A plan, and what a pipeline wants of it.

    Attributes:
        route: For the keys of its chunks.
        split: The split that its rows go to. With None, the reader decides.
        needs_trial: Whether `cut` is to try a sample first.
        digests: Whether the files are to be digested as they are read.
        kept: Declares the kept columns, where the input has columns already.
    """

    plan: Plan
    route: tuple[int, ...]
    split: str | None
    needs_trial: bool
    digests: bool = False
    kept: KeptAmongColumns | None = None

    def cut(self, found: Mapping[str, Finding]) -> Iterator[TaskBatch]:
        """Takes the findings of all the plan's surveys, in any order."""
        in_order = Findings((file.path, found[file.path]) for file, _ in self.plan.surveys)
        plan = replace(self.plan, findings=in_order)
        sample = sample_portions(plan)
        if self.needs_trial:
            try_sample(plan, sample)
        return replace(self, plan=plan).batches(sample)

    def batches(self, sample: PortionSample) -> Iterator[TaskBatch]:
        """Up to some thousands of portions, each is a batch of its own."""
        tasks = tasks_of(self.plan, sample, self.split, digests=self.digests, kept=self.kept)
        while some := list(itertools.islice(tasks, -(-sample.count // _MOST_BATCHES))):
            packed = zlib.compress(pickle.dumps(some, pickle.HIGHEST_PROTOCOL), 1)
            yield TaskBatch(packed, self.route)


def try_sample(plan: Plan, sample: PortionSample) -> None:
    """Raises JobError if hardly any record of a sample is usable."""
    if rejects := hopeless_sample(plan, sample):
        refuse_unusable(rejects)
