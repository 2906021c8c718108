"""Several sources as one, each bound for a split of the output."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from trainshards.core.chunk import Chunk
from trainshards.core.errors import JobError
from trainshards.inputs.plan import Plan, Source, Split


@dataclass(frozen=True)
class _BoundFor:
    inner: Split
    split: str

    @property
    def size(self) -> int:
        return self.inner.size

    def read(self) -> Iterator[Chunk]:
        return (replace(chunk, split=self.split) for chunk in self.inner.read())


@dataclass(frozen=True)
class SourcesBySplit(Source):
    sources: dict[str, Source]

    def plan(self, exclude: str | None = None) -> Plan:
        plans = {split: source.plan(exclude) for split, source in self.sources.items()}
        uses = Counter(file.path for plan in plans.values() for file in plan.files)
        if shared := [path for path, count in uses.items() if count > 1]:
            raise JobError(f"{shared[0]} is in the input of both {' and '.join(plans)}.")
        return joined(
            [
                replace(plan, splits=[_BoundFor(inner, split) for inner in plan.splits])
                for split, plan in plans.items()
            ]
        )


def joined(plans: Sequence[Plan]) -> Plan:
    return Plan(
        [split for plan in plans for split in plan.splits],
        [file for plan in plans for file in plan.files],
        tuple(notice for plan in plans for notice in plan.notices),
    )
