"""A plan: the input cut into splits. It depends on the input and the flags, never on workers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Protocol, TypeVar

from trainshards.catalog.foreign import is_shard
from trainshards.catalog.gaps import check_numbers
from trainshards.catalog.outputs import keep_shards
from trainshards.catalog.search import find_input
from trainshards.core.chunk import TARGET_BYTES, Chunk
from trainshards.core.errors import require_at_least
from trainshards.core.keys import ChunkKey, with_ends
from trainshards.storage.files import InputFile
from trainshards.storage.listing import Held, Listing, Paths, as_patterns

T = TypeVar("T")

_SMALLEST_SPLIT = 2**19
_SPLITS_WANTED = 48
_USUAL_COMPRESSION = 4
_COST_OF_OPENING = 2**11  # in bytes read


class Split(Protocol):
    """A share of the input that one worker reads. It is small, and can be pickled."""

    @property
    def size(self) -> int:
        """About how many bytes of input it covers."""

    def read(self) -> Iterator[Chunk]:
        """Yields at least one chunk, and the same chunks every time."""


@dataclass(frozen=True)
class Plan:
    """The splits in reading order, the files that they cover, and notices for the user."""

    splits: Sequence[Split]
    files: Sequence[InputFile]
    notices: tuple[str, ...] = ()
    # The source's options that change nothing for these files, with the words that say why.
    unused: Mapping[str, str] = field(default_factory=dict, kw_only=True)
    # Gives a typical record quickly, where a wrong option could make all records unusable.
    probe: Split | None = field(default=None, kw_only=True)
    # Raised for files that an earlier release read otherwise, so that its output is not up to date.
    revision: int = field(default=0, kw_only=True)

    def tasks(
        self, route: tuple[int, ...] = (), output_split: str | None = None
    ) -> list["ReadTask"]:
        """One for each split. The first carries the plan's notices."""
        return [
            ReadTask(index, split, self.notices if index == 0 else (), route, output_split)
            for index, split in enumerate(self.splits)
        ]


@dataclass(frozen=True)
class Source(ABC):
    """Some files, and how to read them. Its fields are what decides the records.

    Attributes:
        paths: Files, folders or globs. They are no setting, since the files found are compared.
        limit: Only this many records are read.
        split_field: A field by which a later step splits. Where it is no column, a source of
            records gives its hashes.
        formats: Those of our own shards that it can read, the best first.
        takes_files_apart: Whether it can read some of its files without the others.
    """

    formats: ClassVar[Sequence[str]] = ()
    takes_files_apart: ClassVar[bool] = True

    paths: Paths = field(compare=False)
    limit: int | None = field(default=None, kw_only=True)
    split_field: str | None = field(default=None, kw_only=True, compare=False)

    def __post_init__(self) -> None:
        require_at_least(1, limit=self.limit)
        object.__setattr__(self, "paths", as_patterns(self.paths))

    @property
    def patterns(self) -> list[str]:
        """The paths, absolute as of when the source was made."""
        return as_patterns(self.paths)

    def plan(self, exclude: Sequence[str] = (), held: Held | None = None) -> Plan:
        """Lists and cuts the input, leaving out the folders `exclude` and the files `held`.

        There is a split, unless all files are held.
        """
        listing = replace(self.listing(exclude), held=held or {})
        plan = self.plan_for(listing)
        gaps = check_numbers(listing, (file.path for file in plan.files))
        return replace(plan, notices=(*plan.notices, *gaps))

    def listing(self, exclude: Sequence[str] = ()) -> Listing:
        """The files that it may read. Of an output of ours, those are the shards in one format."""
        listing = find_input(self.patterns, exclude, self.is_data)
        keep_shards(listing, self.formats)
        return listing

    def is_data(self, file: InputFile) -> bool:
        """Whether it would read a file that it found."""
        return is_shard(file)

    @abstractmethod
    def plan_for(self, listing: Listing) -> Plan:
        """Cuts files that are listed already."""


@dataclass(frozen=True)
class ReadTask:
    """A split with its place in the plan.

    Attributes:
        route: For the keys of its chunks.
        output_split: The split of the output that its rows go to, unless the input tells.
        skip_parts: Those that an earlier run staged.
    """

    index: int
    split: Split
    notices: tuple[str, ...] = ()
    route: tuple[int, ...] = ()
    output_split: str | None = None
    skip_parts: frozenset[int] = frozenset()

    def chunks(self) -> Iterator[Chunk]:
        """Reads the split, and gives each chunk its key."""
        for part, chunk, is_last in with_ends(self.split.read()):
            if part not in self.skip_parts:
                chunk = chunk.noting(*self.notices) if part == 0 else chunk
                key = ChunkKey((self.index, part), (is_last,), self.route)
                yield replace(chunk, key=key, split=self.output_split or chunk.split)


def work_of(file: InputFile, compression: str | None) -> int:
    """About what reading a file costs, in bytes."""
    return _COST_OF_OPENING + file.size * (_USUAL_COMPRESSION if compression else 1)


def split_size(input_bytes: int) -> int:
    """A small input is cut finer, so that it too keeps many workers busy to the end."""
    return min(TARGET_BYTES, max(_SMALLEST_SPLIT, input_bytes // _SPLITS_WANTED))


def even_ranges(total: int, size: int) -> list[range]:
    """Cuts `range(total)` into nearly equal ranges of at most `size`. There is at least one."""
    count = max(1, -(-total // size))
    return [range(total * i // count, total * (i + 1) // count) for i in range(count)]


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
