"""What the sink and the loaders need from a file format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, ClassVar

import numpy as np
import pyarrow as pa

from trainshards.core.arrays import Array, Ragged, take_rows
from trainshards.core.chunk import Chunk
from trainshards.core.columns import (
    SEQ_LENGTHS,
    Column,
    concatenated,
)
from trainshards.core.errors import JobError
from trainshards.core.rows import flat_cells
from trainshards.core.stats import ColumnStats, TableStats
from trainshards.formats.shard_files import ShardFolder
from trainshards.storage.cached_file import CachedFile

Spans = dict[str, tuple[Array, Array]]

_BATCH_BYTES = 2**20


@dataclass(frozen=True)
class Shard:
    """One shard of a split.

    Attributes:
        stems: The names, without extension, of all the shards of its split, or just
            its own where each input file gives a shard.
        index: This shard's place among them.
        stats: Is the same for all of a split's shards, so that they agree on types and page
            sizes. Its rows and size are at least those of all `stems`.
    """

    stems: tuple[str, ...]
    index: int
    stats: TableStats

    @property
    def stem(self) -> str:
        """This shard's own file name, without extension."""
        return self.stems[self.index]


class Reader(ABC):
    """One open shard. Its tables' integers may be narrower than their fields declare."""

    rows: int
    reopens_files = False  # whether each read opens them by their paths, and not a map of them
    notices: Sequence[str] = ()  # what is left unread, worded to follow the shard's path

    @abstractmethod
    def sizes(self) -> Array:
        """About how many bytes each row takes in memory."""

    @abstractmethod
    def take(self, indices: Array) -> pa.Table:
        """The rows at these indices, of which there is at least one. All are in range."""

    def cells(self, indices: list[int]) -> dict[str, list[Any]]:
        """`take` as a list for each column, with lists of numbers as flat, read-only arrays.

        A format overrides it where that saves a trainer's small batches the cost of Arrow.
        """
        table = self.take(np.array(indices))
        return {name: flat_cells(table[name]) for name in table.column_names}

    def lengths_of(self, column: str) -> Array:
        """The length of each row's list. A format overrides it if its index tells them."""
        parts = [Ragged.from_arrow(table[column]).lengths for table in self.tables()]
        return np.concatenate([np.empty(0, np.int64), *parts])

    def extents(self, rows: range) -> list[tuple[CachedFile, range]]:
        """Where these rows lie, if it reads them from a store."""
        return []

    def spans(self, indices: Array) -> Spans:
        """By path, the starts and stops of the bytes of a local file on which these rows depend.

        The rows may depend on all of a file that is not named.
        """
        return {}

    def cuts(self) -> Array | None:
        """The rows from which reading in order can start cheaply, unless that is every row."""
        return None

    def tables(self, rows: range | None = None) -> Iterator[pa.Table]:
        """Reads in order, a bounded piece at a time."""
        rows = range(self.rows) if rows is None else rows
        batches = np.cumsum(self.sizes()[rows.start : rows.stop]) // _BATCH_BYTES
        for indices in np.split(
            np.arange(rows.start, rows.stop), np.flatnonzero(np.diff(batches)) + 1
        ):
            if len(indices):
                yield self.take(indices)


class Format(ABC):
    """A file format's writer and reader. Its bytes depend on the rows alone.

    Attributes:
        name: What the option `format` calls it.
        prefers_one_shard: Whether a split is one shard unless the user asks for more.
        has_one_file_per_split: Whether each split is always one file, all in the same folder.
        most_shards: The most shards that a split gets by default. Beyond that, they grow larger.
        holds_only_ids: Whether it can hold nothing but lists of integers.
        holds_messages: Whether it writes a column of messages as lists, as trainers need.
        is_running_text: Whether its readers see no rows, but only one run of ids.
        is_beside_shards: Whether it is an extra file for each split, which no loader reads.
        auxiliary: The auxiliary columns that it writes, where the rows have them.
    """

    name: ClassVar[str]
    prefers_one_shard: ClassVar[bool] = False
    has_one_file_per_split: ClassVar[bool] = False
    most_shards: ClassVar[int] = 2**63
    holds_only_ids: ClassVar[bool] = False
    holds_messages: ClassVar[bool] = False
    is_running_text: ClassVar[bool] = False
    is_beside_shards: ClassVar[bool] = False
    auxiliary: ClassVar[tuple[Column, ...]] = ()

    @property
    def is_one_file(self) -> bool:
        """Whether a split is never cut into shards."""
        return self.is_beside_shards or self.has_one_file_per_split

    def takes(self, column: Column) -> bool:
        """Whether it writes this column: any ordinary one, and the auxiliary ones it lists."""
        return not column.is_auxiliary or column in self.auxiliary

    def holds_kept(self, column: Column) -> bool:
        """Whether it has a place for the column of a kept field."""
        return not self.holds_only_ids

    def columns_among(self, columns: Sequence[Column]) -> list[Column]:
        """Those that it writes. A format may leave out one that it has no place for."""
        return [column for column in columns if self.takes(column)]

    def share_of(self, stats: TableStats) -> TableStats:
        """The stats of the columns that it writes."""
        return stats.only(self.columns_among(stats.columns))

    def for_vocabulary(self, size: int) -> "Format":
        """The variant for the ids of a tokenizer of this size."""
        return self

    def like(self, shard: BinaryIO) -> "Format":
        """The variant whose shards a trainer can read along with the one that has this file."""
        return self

    def stem_of(self, split: str) -> str:
        """The name of a split's file, without extension, if it has only one."""
        return split

    def catalog_files(self, shards: Mapping[str, Sequence[str]], digest: str) -> dict[str, Any]:
        """JSON files that list the shards, by their paths in the format's folder.

        Args:
            shards: The names of each split's files.
            digest: Changes whenever their content does.
        """
        return {}

    def adapt(self, chunk: Chunk) -> Chunk:
        """Changes the columns to suit this format, for all the output's formats alike."""
        return chunk

    def screen(self, chunk: Chunk) -> Chunk:
        """Rejects rows that the format cannot hold. Runs on each chunk that has rows."""
        return chunk

    def check(self, stats: TableStats) -> None:  # noqa: B027 - a format may hold everything
        """Raises JobError if the format cannot hold such columns.

        Runs on each chunk, to fail early, and on the whole split.
        """

    @abstractmethod
    def write(self, folder: ShardFolder, shard: Shard, tables: Iterable[pa.Table]) -> None:
        """The tables' integers may be narrower than `shard.stats` declares."""

    @abstractmethod
    def open(self, files: Sequence[Path], columns: Sequence[Column] | None = None) -> Reader:
        """Takes a shard's files, sorted by name, and the manifest's schema if there is one."""

    def stream(
        self, files: Sequence[CachedFile], columns: Sequence[Column] | None
    ) -> Reader | None:
        """Like `open`, for objects. None if a row cannot be found without reading all of them."""
        return None

    def require_token_lists(self, entries: Iterable[ColumnStats]) -> None:
        """Raises JobError unless each column is flat lists of integers that fit int64."""
        for entry in entries:
            if not (
                entry.column.is_integer and len(entry.column.shape) == 1 and entry.high < 2**63
            ):
                raise JobError(
                    f"The format {self.name} holds only lists of integers, and column "
                    f"{entry.column.name!r} is {entry.column.describe()}.\n"
                    "Choose another format, such as parquet, or select `columns`."
                )

    def require_one_token_list(self, entries: Sequence[ColumnStats]) -> ColumnStats:
        """Raises JobError unless there is exactly one column, of lists of integers."""
        if len(entries) != 1:
            names = ", ".join(entry.column.name for entry in entries)
            raise JobError(
                f"The format {self.name} holds one column, and these rows have {len(entries)}: "
                f"{names}.\nChoose another format, such as parquet, or select `columns`."
            )
        self.require_token_lists(entries)
        return entries[0]


def without_lengths(columns: Sequence[Column]) -> list[Column]:
    """Leaves the lengths of packed sequences out, where all else is one column of ids."""
    others = [column for column in columns if column.role != SEQ_LENGTHS]
    is_alone = sum(not column.is_auxiliary for column in others) == 1
    return others if is_alone else list(columns)


def foreign_layout(path: str, expected: str) -> JobError:
    """Makes the error for another tool's file, which may be sound, whose rows cannot be indexed."""
    return JobError(
        f"{path} does not hold only {expected}, so it cannot be read in place.\n"
        "Run beam-jobs convert on it, and open the output."
    )


def slices(table: pa.Table, size: int) -> Iterator[pa.Table]:
    """Cuts a table into pieces of about `size` bytes."""
    step = max(1, table.num_rows * size // max(1, table.nbytes))
    for start in range(0, table.num_rows, step):
        yield table.slice(start, step)


def take_from_sections(
    starts: Array, indices: Array, take: Callable[[int, Array], pa.Table]
) -> pa.Table:
    """Rows by index, where section i starts at row `starts[i]`, and `take` reads within one."""
    sections = np.searchsorted(starts, indices, side="right") - 1
    tables = [take(n, indices[sections == n] - starts[n]) for n in np.unique(sections).tolist()]
    if len(tables) == 1:
        return tables[0]
    return take_rows(concatenated(tables), np.argsort(np.argsort(sections, kind="stable")))
