"""A plan: the input cut into splits. It depends on the input and the flags, never on workers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, TypeVar

from trainshards.chunk import Chunk
from trainshards.inputs.listing import InputFile

T = TypeVar("T")


class Split(Protocol):
    """A share of the input that one worker reads. It is small, and can be pickled."""

    @property
    def size(self) -> int:
        """About how many bytes of input it covers."""

    def read(self) -> Iterator[Chunk]:
        """Yields at least one chunk, and the same chunks every time."""


@dataclass(frozen=True)
class Plan:
    splits: Sequence[Split]
    files: Sequence[InputFile]
    notices: tuple[str, ...] = ()

    def tasks(self) -> list["ReadTask"]:
        return [
            ReadTask(index, split, self.notices if index == 0 else ())
            for index, split in enumerate(self.splits)
        ]


class Source(ABC):
    @abstractmethod
    def plan(self, exclude: str | None = None) -> Plan:
        """Lists and cuts the input, leaving out the folder `exclude`. Gives one split or more."""


@dataclass(frozen=True)
class ReadTask:
    """A split with its place in the plan. `skip_parts` were staged by an earlier run."""

    index: int
    split: Split
    notices: tuple[str, ...] = ()
    skip_parts: frozenset[int] = frozenset()

    def chunks(self) -> Iterator[Chunk]:
        parts = iter(self.split.read())
        chunk: Chunk | None = next(parts).noting(*self.notices)
        part = 0
        while chunk is not None:
            following = next(parts, None)
            if part not in self.skip_parts:
                yield replace(chunk, key=(self.index, part), is_last=following is None)
            chunk, part = following, part + 1


def grouped(items: Iterable[T], weight: Callable[[T], float]) -> Iterator[list[T]]:
    """Groups neighbours, so that a group weighs at most 1 or holds a single item."""
    group: list[T] = []
    total = 0.0
    for item in items:
        if group and total + weight(item) > 1:
            yield group
            group, total = [], 0.0
        group.append(item)
        total += weight(item)
    if group:
        yield group
