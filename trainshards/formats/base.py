"""What the sink needs from a file format."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import pyarrow as pa

from trainshards.chunk import Chunk
from trainshards.formats.shard_files import ShardFolder
from trainshards.profile import Profile


@dataclass(frozen=True)
class Shard:
    """One shard of a split.

    Attributes:
        stems: The names, without extension, of all the split's shards.
        index: This shard's place among them.
        profile: Describes the whole split, so that its shards agree on types and page sizes.
    """

    stems: tuple[str, ...]
    index: int
    profile: Profile

    @property
    def stem(self) -> str:
        return self.stems[self.index]


class Format(ABC):
    """A file format's writer and reader. Its bytes depend on the rows alone."""

    name: ClassVar[str]
    prefers_one_shard: ClassVar[bool] = False

    def screen(self, chunk: Chunk) -> Chunk:
        """Rejects rows that the format cannot hold. Runs on each chunk that has rows."""
        return chunk

    def check(self, profile: Profile) -> None:  # noqa: B027 - a format may hold everything
        """Raises JobError if the format cannot hold such columns.

        Runs on each chunk, to fail early, and on the whole split.
        """

    @abstractmethod
    def write(self, folder: ShardFolder, shard: Shard, tables: Iterable[pa.Table]) -> None:
        """Writes a shard's files.

        The tables' integers may be narrower than `shard.profile` declares.
        """

    @abstractmethod
    def read(self, path: Path) -> Iterator[pa.Table]:
        """Reads one shard in order, a bounded piece at a time, in the declared types."""


def slices(table: pa.Table, size: int) -> Iterator[pa.Table]:
    """Cuts a table into pieces of about `size` bytes."""
    step = max(1, table.num_rows * size // max(1, table.nbytes))
    for start in range(0, table.num_rows, step):
        yield table.slice(start, step)
