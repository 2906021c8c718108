"""`Format` and `Reader`: what the sink, the input and the loaders need from a file format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa

from trainshards.core.arrays import Array, Ragged, take_rows
from trainshards.core.chunk import Chunk
from trainshards.core.columns import SEQ_LENGTHS, Column, concatenated
from trainshards.core.display import one_line
from trainshards.core.errors import DamagedFileError, JobError
from trainshards.core.rows import flat_cells
from trainshards.core.stats import TableStats
from trainshards.formats.shard_files import ShardFolder
from trainshards.storage.cached_file import CachedFile
from trainshards.storage.decoding import HEAD_BYTES
from trainshards.storage.files import InputFile
from trainshards.storage.listing import Listing
from trainshards.storage.locations import Location, locate

Spans = dict[str, tuple[Array, Array]]  # by a file's path, the starts and the stops of byte ranges

BATCH_BYTES = 2**20


@dataclass(frozen=True)
class Shard:
    """Tells a format which shard it is writing.

    Attributes:
        stems: The names, without extension, of all the shards of the split. Where each input file
            gives a shard, it has only this one's.
        index: This shard's place in `stems`.
        stats: Describes the whole split, so that all its shards can agree on types and sizes.
            `stats.columns` lists the columns. `stats.of(name)` has the `low` and `high` of a
            column's integers, and the `shortest` and `longest` of its lists.
    """

    stems: tuple[str, ...]
    index: int
    stats: TableStats

    @property
    def stem(self) -> str:
        """This shard's own file name, without extension."""
        return self.stems[self.index]


class FileGroup(NamedTuple):
    """The files of one shard that no manifest lists, with what their names tell."""

    files: tuple[InputFile, ...]
    split: str = "train"
    columns: tuple[Column, ...] | None = None


class Reader(ABC):
    """One open shard. A subclass sets `rows`, and defines `sizes` and `take`.

    A reader is never closed, and a loader's workers may inherit it through a fork. So it should
    hold a memory map, and not an open file.

    Attributes:
        rows: The number of rows.
    """

    rows: int

    @abstractmethod
    def sizes(self) -> Array:
        """Gives an integer array with about the number of bytes that each row takes in memory."""

    @abstractmethod
    def take(self, indices: Array) -> pa.Table:
        """Reads some rows. Arrays are flat lists, and integers may be of any width.

        Args:
            indices: An array of at least one index. All are in range, but they may repeat and
                come in any order.

        Raises:
            DamagedFileError: The file is not as the format writes it.
        """

    # The rest is not public. Our own readers override it, mostly for speed.

    reopens_files = False  # whether each read opens the files by their paths, instead of a map
    cuts_runs = False  # whether it has `pieces_of`
    notices: Sequence[str] = ()  # what the user should hear, worded to follow the shard's path

    def cells(self, indices: list[int]) -> dict[str, list[Any]]:
        """Reads rows as a list for each column, in which lists of numbers are read-only arrays.

        A format overrides it where that saves a trainer's small batches the cost of Arrow.
        """
        table = self.take(np.array(indices))
        return {name: flat_cells(table[name]) for name in table.column_names}

    def pieces_of(self, rows: range, parts: Mapping[str, list[Array]]) -> dict[str, list[Ragged]]:
        """Gives each column of neighbouring rows in pieces, as views of the bytes of their `spans`.

        `parts` has those bytes for each file, in order, and cut where its blocks end.
        """
        raise NotImplementedError

    def tables(self, rows: range | None = None) -> Iterator[pa.Table]:
        """Reads these rows, or all, in order and about a megabyte at a time."""
        rows = range(self.rows) if rows is None else rows
        batches = np.cumsum(self.sizes()[rows.start : rows.stop]) // BATCH_BYTES
        cuts = np.flatnonzero(np.diff(batches)) + 1
        for indices in np.split(np.arange(rows.start, rows.stop), cuts):
            if len(indices):
                yield self.take(indices)

    def lengths_of(self, column: str) -> Array:
        """Gives the length of each row's list. A format overrides it if its index tells them."""
        parts = [Ragged.from_arrow(table[column]).lengths for table in self.tables()]
        return np.concatenate([np.empty(0, np.int64), *parts])

    def spans(self, indices: Array) -> Spans:
        """Gives the byte ranges that these rows depend on, to check them or to fetch them ahead.

        A file that is not among them is checked whole, and is not fetched ahead.
        """
        return {}

    def cuts(self) -> Array | None:
        """Gives the rows at which reading in order can start cheaply. None means any row."""
        return None

    def check_memory(self) -> None:  # noqa: B027 - most formats need no check
        """Raises JobError if reading in order would take far more memory than usual."""

    def by_documents(self) -> "Reader":
        """Gives a reader whose rows are whole documents, where the files store them in parts."""
        return self


class Format(ABC):
    """A file format, which writes shards, opens them, and recognizes them by their bytes.

    A subclass sets `name`, and defines `write`, `open` and `recognizes`. It is made without
    arguments, and is pickled for the workers.

    Attributes:
        name: What `--format` calls it.
        suffixes: If a shard is several files, what follows the stem in each name. The first is
            that of the file which `recognizes` knows.
        holds_only_ids: Whether it holds only lists of integers, and so no kept fields.
        prefers_one_shard: Whether a split is one shard unless the user asks for more.
    """

    name: ClassVar[str]
    suffixes: ClassVar[tuple[str, ...]] = ()
    holds_only_ids: ClassVar[bool] = False
    prefers_one_shard: ClassVar[bool] = False

    @abstractmethod
    def write(self, folder: ShardFolder, shard: Shard, tables: Iterable[pa.Table]) -> None:
        """Writes one shard. The bytes must depend on the rows alone, and not on how they come.

        Args:
            folder: An empty folder for the shard's files, whose names start with `shard.stem`.
            shard: The shard's name, and what its split holds.
            tables: The rows, in order. Arrays are flat lists, and integers may be narrower than
                their column declares. Write only the columns in `shard.stats.columns`.
        """

    @abstractmethod
    def open(self, files: Sequence[Path], columns: Sequence[Column] | None = None) -> Reader:
        """Opens one shard.

        Args:
            files: Its files, sorted by name. Those in an object store have been copied here.
            columns: The columns that were written, or None if there is no manifest to tell.
        """

    def recognizes(self, head: bytes) -> bool:
        """Tells whether a file that no manifest lists is in this format. The default is never.

        Args:
            head: The file's first 16 KiB, or all of a shorter file.
        """
        return False

    def check(self, stats: TableStats) -> None:  # noqa: B027 - a format may hold everything
        """Raises JobError if the format cannot hold such rows. The default takes any.

        Args:
            stats: Like `Shard.stats`. It describes each chunk of rows as that arrives, so that a
                job fails early, and in the end the whole split.
        """

    # The rest is not public. First, how the sink treats our own formats.

    has_one_file_per_split: ClassVar[bool] = False  # and all those files lie in one folder
    most_shards: ClassVar[int] = 2**63  # in a split, by default; beyond that, they grow larger
    writes_early: ClassVar[bool] = False  # whether `settled` is all that it needs of the stats
    is_slow_to_write: ClassVar[bool] = False  # if so, a small split gets more shards
    holds_messages: ClassVar[bool] = False  # whether it writes a column of messages as lists
    is_running_text: ClassVar[bool] = False  # whether trainers see one run of ids, and no rows
    is_beside_shards: ClassVar[bool] = False  # whether it is a side file, which no loader reads
    auxiliary: ClassVar[tuple[Column, ...]] = ()  # the auxiliary columns that it writes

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
        """Picks the columns that it writes. It may leave out one that it has no place for."""
        return [column for column in columns if self.takes(column)]

    def share_of(self, stats: TableStats) -> TableStats:
        """Cuts the stats down to the columns that it writes."""
        return stats.only(self.columns_among(stats.columns))

    def for_vocabulary(self, size: int) -> "Format":
        """Gives the variant of this format for the ids of a tokenizer of this size."""
        return self

    def settled(self, stats: TableStats, usual_size: int) -> "Format":
        """Gives the variant that has made all its choices for a shard with these stats.

        Its bytes depend on no stats but the columns. So a shard can be begun with the variant for
        its first rows, and is right if all rows give the same. Shards have about `usual_size`.
        """
        return self

    def like(self, shard: BinaryIO) -> "Format":
        """Gives the variant whose shards a trainer can read together with this earlier shard."""
        return self

    def stem_of(self, split: str) -> str:
        """Names a split's file, without extension, if the split has only one."""
        return split

    def catalog_files(self, shards: Mapping[str, Sequence[str]], digest: str) -> dict[str, Any]:
        """Gives JSON files that list the shards, by their paths in the format's folder.

        Args:
            shards: The names of each split's files.
            digest: Changes whenever their content does.
        """
        return {}

    def adapt(self, chunk: Chunk) -> Chunk:
        """Changes the columns to suit this format. The output's other formats get them too."""
        return chunk

    def screen(self, chunk: Chunk) -> Chunk:
        """Rejects rows that the format cannot hold. Runs on each chunk that has rows."""
        return chunk

    # Then, how its shards are found and read.

    is_text: ClassVar[bool] = False  # if so, `recognizes` gets decoded JSON text, as UTF-8
    may_be_compressed: ClassVar[bool] = False  # whether a job can read it from a compressed file
    has_families: ClassVar[bool] = False  # whether one shard's name stands for all of its split
    splits_documents: ClassVar[bool] = False  # whether a document may be stored as several rows

    def stream(
        self, files: Sequence[CachedFile], columns: Sequence[Column] | None
    ) -> Reader | None:
        """Opens a shard in a store, to fetch single rows. None means that it must be copied."""
        return None

    def open_unpacked(
        self,
        files: Sequence[Path | CachedFile],
        columns: Sequence[Column] | None,
        identity: str,
        now: bool,
    ) -> Reader | None:
        """Opens a shard whose single rows are slow to read, to give them from a local copy.

        None means that the format needs no such copy.

        Args:
            files: As `open` or `stream` takes them.
            columns: As `open` takes them.
            identity: Names the copy, and so must tell these files, as they are now, from any other.
            now: Whether to make the copy for the first row, and not only once that pays.
        """
        return None

    def side_files(self, path: str) -> list[str]:
        """Names the files that go with a shard's first file, but that its reader does not need."""
        return []

    def files_beside(self, path: Location) -> list[Location]:
        """Names a file for each of `suffixes`, with this one's stem. Empty if it has none."""
        for suffix in sorted(self.suffixes, key=len, reverse=True):
            if path.name.endswith(suffix):
                return [path.parent / (path.name[: -len(suffix)] + one) for one in self.suffixes]
        return []

    def claims(self, file: InputFile, head: bytes) -> bool:
        """Whether a file with this start is surely a part of a shard in this format."""
        own = file.name.endswith(tuple(self.suffixes)) and self.files_beside(file.location)
        if not own or own[0] == file.location:
            return self.recognizes(head)
        return own[0].is_file() and self.recognizes(InputFile.at(own[0]).head(HEAD_BYTES))

    def is_likely(self, file: InputFile, head: bytes) -> bool:
        """Whether a file that no format claims is taken for this one, mostly by its name.

        That way a file with a damaged start gets an error, and is not skipped as something else.
        """
        return False

    def file_for(self, prefix: str) -> str | None:
        """Finds a file of the shard that a user named without its extension."""
        if self.suffixes and locate(prefix + self.suffixes[0]).is_file():
            return prefix + self.suffixes[0]
        return None

    def group(self, files: Sequence[InputFile]) -> dict[InputFile, list[FileGroup]]:
        """Gives the shards that each of an input's files in this format stands for."""
        groups = {}
        for file in files:
            paths = sorted(self.files_beside(file.location), key=str)
            if missing := [path for path in paths if not path.is_file()]:
                raise JobError(f"{missing[0]} is missing, and {one_line(file.name)} needs it.")
            groups[file] = [FileGroup(tuple(map(InputFile.at, paths)) or (file,))]
        return groups

    def missing_files(self, listing: Listing, shards: Sequence[InputFile]) -> Iterator[str]:
        """Yields a sentence for each sign that a folder lacks some of its shards.

        Args:
            listing: All that was found.
            shards: The first file of each shard in this format.
        """
        for path in listing.found_by:
            if path.endswith(self.suffixes[1:]):
                data = self.files_beside(locate(path))[0]
                if not data.is_file():
                    yield f"{data} is missing, and its index {one_line(path)} is there."


def without_lengths(columns: Sequence[Column]) -> list[Column]:
    """Drops the lengths of packed sequences, if all that is left is one column of ids."""
    others = [column for column in columns if column.role != SEQ_LENGTHS]
    is_alone = sum(not column.is_auxiliary for column in others) == 1
    return others if is_alone else list(columns)


def foreign_layout(path: str, expected: str) -> JobError:
    """Makes the error for another tool's file, which may be sound, whose rows cannot be indexed."""
    return JobError(
        f"{path} does not hold only {expected}, so it cannot be read in place.\n"
        "Run beam-jobs convert on it, and open the output."
    )


@contextmanager
def arrow_errors_as_damage(path: str) -> Iterator[None]:
    """Turns Arrow's errors in the block into DamagedFileError. The system's own errors pass."""
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if getattr(error, "errno", None) or isinstance(error, MemoryError):
            raise
        raise DamagedFileError.at(path, str(error).strip().rstrip(".")) from error


def slices(table: pa.Table, size: int) -> Iterator[pa.Table]:
    """Cuts a table into pieces of about `size` bytes."""
    # Unlike `nbytes`, this is the same for a table and for its staged copy.
    total = sum(map(pa.ipc.get_record_batch_size, table.to_batches()))
    step = max(1, table.num_rows * size // max(1, total))
    for start in range(0, table.num_rows, step):
        yield table.slice(start, step)


def batches_of(tables: Iterable[pa.Table], size: int = BATCH_BYTES) -> Iterator[pa.Table]:
    """Cuts each table into pieces of about `size` bytes, so a writer's copies stay in the cache."""
    for table in tables:
        yield from slices(table, size)


def take_from_sections(
    starts: Array, indices: Array, take: Callable[[int, Array], pa.Table]
) -> pa.Table:
    """Reads rows by index from sections, such as row groups or shards, and restores their order.

    Section i has the rows from `starts[i]` to `starts[i + 1]`, and `take(i, indices)` reads
    rows within it.
    """
    order = np.argsort(indices, kind="stable")
    ascending = indices[order]
    bounds = np.searchsorted(ascending, starts)
    used = np.flatnonzero(np.diff(bounds)).tolist()
    if len(used) == 1:
        return take(used[0], indices - starts[used[0]])
    # A section gets its rows in order, so one that has sections itself need not copy them again.
    table = concatenated([take(n, ascending[bounds[n] : bounds[n + 1]] - starts[n]) for n in used])
    return table if np.array_equal(indices, ascending) else take_rows(table, np.argsort(order))
