"""The element of every pipeline: a table of rows, and the account of the records behind them."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, Literal, NamedTuple, NoReturn, SupportsInt, TypeVar

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from trainshards.core.arrays import Array, Ragged, holds_null, take_rows
from trainshards.core.findings import Finding
from trainshards.core.hashing import hash_of
from trainshards.core.notices import CountNotice, Notice
from trainshards.core.origins import RowOrigins, SourceFile
from trainshards.core.stretches import Stretch

T = TypeVar("T")


class ChunkKey(NamedTuple):
    """Sorts a chunk into the input's order, whichever worker made it and whenever.

    `path` has the number of the portion, the number of the chunk that was read from it, and a
    further number for each step that cut the chunk into pieces. `is_last` says for each number but
    the first whether it is the last of its level, so the sink can tell from the keys alone that a
    chunk is missing. `route` has the numbers of the source and the steps that the chunk has passed,
    by which the sink puts several sources one after the other.
    """

    path: tuple[int, ...] = (0, 0)
    is_last: tuple[bool, ...] = (True,)
    route: tuple[int, ...] = ()


def with_ends(items: Iterable[T]) -> Iterator[tuple[int, T, bool]]:
    """Yields each item with its index, and with whether it is the last."""
    held: list[T] = []
    index = -1
    for index, item in enumerate(items):
        if held:
            yield index - 1, held.pop(), False
        held.append(item)
    if held:
        yield index, held.pop(), True


def is_whole(keys: Sequence[ChunkKey], depth: int) -> bool:
    """Whether the keys leave no gap, and repeat none, among the chunks below one node of the tree.

    The keys are sorted, and share their first `depth` levels, which name that node.
    """
    expected: tuple[int, ...] | None = ()
    for key in keys:
        path, flags = key.path[depth:], key.is_last[depth - 1 :]
        if expected is None or path != expected + (0,) * (len(path) - len(expected)):
            return False
        level = max((level for level, is_last in enumerate(flags) if not is_last), default=None)
        expected = None if level is None else (*path[:level], path[level] + 1)
    return expected is None


TARGET_BYTES = 16 * 2**20
UNUSED_FIELD = "unused_field "
"""Before a field's name, the key of the count of times that it had a value and was not used."""


class OwnedCount(NamedTuple):
    """The key of a count that the manifest lists under one step, or one source of a mixture."""

    kind: Literal["step", "source"]
    owner: str
    name: str


CountKey = str | OwnedCount


class Reject(NamedTuple):
    """A record that gave no row, with its place and the reason.

    `unit` says what `position` counts: "key", "line", "record" or "file". `id` is the record's own,
    if it has one. A record that was sound, and was filtered out, also has the `step` that did so,
    and the `finding` if that was a cleaning step.
    """

    source: str
    unit: str
    position: int | str
    reason: str
    id: int | str | None = None
    step: str | None = None
    finding: Finding | None = None


class LineSpan(NamedTuple):
    """Marks a chunk whose line numbers count from its portion's start, in the middle of a file.

    A worker cannot know how many lines come before its portion. So each portion's last chunk
    carries the portion's number of `lines`, and the sink adds up those of the earlier portions.
    """

    path: str
    start: int
    lines: int


class FilePiece(NamedTuple):
    """The CRC-32C of a range of an input file's bytes, from which the sink makes its digest.

    The piece that begins the file also has the hash of its start, and its compression.
    """

    path: str
    start: int
    stop: int
    crc: int
    sha256: str = ""
    compression: str | None = None


class Numbering(NamedTuple):
    """A column that counts within its chunk, and that the sink makes count through the output.

    "row" becomes `first` plus the row's number in its split. To "record" is added the number of
    records that earlier chunks read.
    """

    column: str
    counts: str
    first: int = 0


@dataclass(frozen=True)
class Places:
    """For each row, the record that it was made from: an index into `origins`, and a position.

    Once records are cut or joined, `are_whole` is false, and a row's place is where it begins.
    `record_ids` holds the records' own ids, where some have one, and `split_hashes` those of the
    field that they are to be split by. Records with equal `group_hashes` belong on one side of a
    split by content. Rows that `are_pieces` may end within their document.

    `sequences` says where each sequence in a row first came from. It is None for as long as each
    row is all of the record at its place.

    `fields` has the values of the fields that a step reads, as arrays of Python objects. They lie
    outside the table so that they cannot change what is written, and go once rows are cut.
    """

    origins: Sequence[SourceFile]
    origin_ids: Array
    positions: Array
    are_whole: bool = True
    record_ids: Array | None = None
    split_hashes: Array | None = None
    are_pieces: bool = False
    group_hashes: Array | None = None
    sequences: RowOrigins | None = None
    fields: Mapping[str, Array] = field(default_factory=dict)

    @classmethod
    def within(cls, path: str, unit: str, positions: npt.ArrayLike) -> "Places":
        """Makes the places of rows that all come from one file."""
        numbers = np.asarray(positions, np.int64)
        return cls([SourceFile(path, unit)], np.zeros(len(numbers), np.int32), numbers)

    def take(self, rows: Array) -> "Places":
        """The places of these rows."""
        return replace(
            self,
            origin_ids=self.origin_ids[rows],
            positions=self.positions[rows],
            record_ids=None if self.record_ids is None else self.record_ids[rows],
            split_hashes=None if self.split_hashes is None else self.split_hashes[rows],
            group_hashes=None if self.group_hashes is None else self.group_hashes[rows],
            sequences=self.sequences and self.sequences.take(rows),
            fields={name: values[rows] for name, values in self.fields.items()},
        )

    def row_origins(self) -> RowOrigins:
        """Where each sequence of each row first came from."""
        return self.sequences or RowOrigins.of_records(
            self.origins, self.origin_ids, self.positions, self.record_ids
        )

    def cut(self, rows: Array, starts: Array, lengths: Array) -> "Places":
        """The places of new rows: `lengths[i]` tokens of the row `rows[i]`, from `starts[i]` on."""
        sequences = self.row_origins().cut(rows, starts, lengths)
        return replace(replace(self, sequences=None, fields={}).take(rows), sequences=sequences)

    def joined(self, lengths: Ragged) -> "Places":
        """The places once neighbours are joined. `lengths` has theirs, for each new row."""
        firsts = replace(self, sequences=None, fields={}).take(lengths.offsets[:-1])
        return replace(firsts, are_whole=False, sequences=self.row_origins().joined(lengths))

    def entries(
        self,
        rows: Array | Sequence[int],
        reasons: str | Iterable[str],
        step: str | None = None,
        findings: Iterable[Finding | None] = itertools.repeat(None),
    ) -> tuple[Reject, ...]:
        """The entries for these rows' records in rejects.jsonl, or with a `step` in dropped.jsonl.

        There is one reason for all, or one for each. It makes no call of Python for each row.
        """
        at = np.asarray(rows, np.int64)
        files = list(map(self.origins.__getitem__, self.origin_ids[at].tolist()))
        fields = zip(
            map(attrgetter("path"), files),
            map(attrgetter("unit"), files),
            self.positions[at].tolist(),
            itertools.repeat(reasons) if isinstance(reasons, str) else reasons,
            itertools.repeat(None) if self.record_ids is None else self.record_ids[at].tolist(),
            itertools.repeat(step),
            findings,
            strict=False,
        )
        return tuple(map(tuple.__new__, itertools.repeat(Reject), fields))

    def reject(self, row: int, reason: str) -> Reject:
        """The entry for a single row's record."""
        return self.entries([row], reason)[0]

    def first_rows(self) -> Array:
        """Gives the first row of each record."""
        return np.flatnonzero(self.starts_record())

    def record_ordinals(self) -> Array:
        """Numbers the records from 0. The rows of one record lie together and share a number."""
        return np.cumsum(self.starts_record()) - 1

    def starts_record(self) -> Array:
        """Flags the first row of each record."""
        files, positions = self.origin_ids, self.positions
        flags = np.ones(len(positions), bool)
        flags[1:] = (files[1:] != files[:-1]) | (positions[1:] != positions[:-1])
        return flags


@dataclass(frozen=True, eq=False)
class Chunk:
    """The element of a pipeline: up to some tens of MiB of rows, and the account of their records.

    Attributes:
        table: The rows.
        places: Where each row came from.
        rejects: The records that gave no row.
        counts: Tallies for the manifest. Every source sets "records_read".
        notices: What the user or the sink should hear once.
        key: Its place in the input's order.
        split: The split of the output that the rows belong to.
        shard: The name of the shard that they go to, where the input decides that.
        stretch: The stretch of the input that it is from, if the input is large.
        line_span: Is set if the positions count lines from the portion's start, not the file's.
        numbered: The columns that the sink is to renumber through the whole output.
        share_read: How much of its portion of the input has been read.
        file_bytes: How much of the input files it stands for, for the progress bar.
        ends_source: Whether it is from the last portion of its source.
        file_pieces: What its portion adds to the input's digests, if it is the portion's last.
        kept_content: The kept columns that a split by content hashes, as it does without `keep`.
        dropped: The sound records that were filtered out.
        flagged: The records that broke a rule of a step that only reports.
        borderline: The records that came nearest to breaking a rule.
        reached: For the source and then each cleaning step, how many records it got from each file.
    """

    table: pa.Table
    places: Places
    rejects: tuple[Reject, ...] = ()
    counts: Counter[CountKey] = field(default_factory=Counter)
    notices: tuple[Notice, ...] = ()
    key: ChunkKey = ChunkKey()  # noqa: RUF009 - a tuple
    split: str = "train"
    shard: str | None = None
    stretch: Stretch | None = None
    line_span: LineSpan | None = None
    numbered: tuple[Numbering, ...] = ()
    share_read: float = 1.0
    file_bytes: float = 0.0
    ends_source: bool = False
    file_pieces: tuple[FilePiece, ...] = ()
    kept_content: tuple[str, ...] = ()
    dropped: tuple[Reject, ...] = ()
    flagged: tuple[Reject, ...] = ()
    borderline: tuple[Reject, ...] = ()
    reached: Mapping[str, Mapping[str, int]] = field(default_factory=dict)

    def __getitem__(self, _: object) -> NoReturn:
        raise TypeError(
            "This element is a chunk of many rows. Use MapRows or FilterRows instead of Beam's "
            "transform, or put ChunksToDicts before it."
        )

    def with_table(self, table: pa.Table, made_from: Array | None = None) -> "Chunk":
        """Swaps the rows. If their number changes, `made_from` gives each new row's old one."""
        places = self.places if made_from is None else self.places.take(made_from)
        return replace(self, table=table, places=places)

    def with_fields(self, fields: Mapping[str, Sequence[Any] | Array]) -> "Chunk":
        """Gives later steps these fields to read, each with a value for every row."""
        arrays = {name: np.fromiter(values, object, len(values)) for name, values in fields.items()}
        return replace(self, places=replace(self.places, fields={**self.places.fields, **arrays}))

    def ending_at(self, lengths: Array) -> "Chunk":
        """Notes that no token beyond these lengths is a record's, before rows are cut or padded."""
        rows = np.arange(len(lengths))
        return replace(self, places=self.places.cut(rows, np.zeros_like(rows), lengths))

    def rewritten(self, is_new: Array | None = None) -> "Chunk":
        """Notes that the flagged rows, or all, are no longer a run of their records' tokens."""
        is_new = np.ones(self.table.num_rows, bool) if is_new is None else is_new
        sequences = self.places.row_origins().rewritten(is_new)
        return replace(self, places=replace(self.places, sequences=sequences))

    def dropping(self, dropped: Sequence[Reject]) -> "Chunk":
        """Lists and counts records that were filtered out. Each entry has its `step`."""
        listed = replace(self, dropped=(*self.dropped, *dropped))
        return listed.counting(records_filtered=len(dropped))

    def counting(self, **amounts: SupportsInt) -> "Chunk":
        """Returns a copy with these amounts added to its counts."""
        counts = self.counts.copy()
        counts.update({name: int(amount) for name, amount in amounts.items()})
        return replace(self, counts=counts)

    def counting_for(self, step: str, amounts: Mapping[str, SupportsInt]) -> "Chunk":
        """Returns a copy with these amounts added to the counts of the step of that name."""
        counts = self.counts.copy()
        counts.update({OwnedCount("step", step, name): int(n) for name, n in amounts.items()})
        return replace(self, counts=counts)

    def grouped_by(self, shared: Iterable[Any]) -> "Chunk":
        """Takes a value for each row, and has a split by content keep equal values on one side.

        None marks a record that belongs with others, though nothing in it shows with which.
        """
        hashes = np.fromiter(map(hash_of, shared), np.uint64, self.table.num_rows)
        return replace(self, places=replace(self.places, group_hashes=hashes))

    def numbering(self, *numbered: Numbering) -> "Chunk":
        """Returns a copy in which the sink is to renumber these columns too."""
        return replace(self, numbered=self.numbered + numbered)

    def divided(self, pieces: Iterable[tuple[pa.Table, Array]]) -> Iterator["Chunk"]:
        """Cuts the chunk into several, one for each table, as `with_table` makes them."""
        for index, (table, made_from), is_last in with_ends(pieces):
            yield self.piece(index, is_last).with_table(table, made_from)

    def piece(self, index: int, is_last: bool) -> "Chunk":
        """Begins one of the chunks that this one is cut into. `with_table` then gives it its rows.

        The first gets all the counts, rejects and notices, so that nothing is counted twice.
        """
        key = ChunkKey((*self.key.path, index), (*self.key.is_last, is_last), self.key.route)
        if index == 0:
            return replace(self, key=key)
        return replace(
            self,
            key=key,
            rejects=(),
            dropped=(),
            flagged=(),
            borderline=(),
            reached={step: {} for step in self.reached},
            counts=Counter(),
            notices=(),
            line_span=self.line_span and self.line_span._replace(lines=0),
            file_bytes=0,
            file_pieces=(),
        )

    def noting(self, *notices: Notice) -> "Chunk":
        """Returns a copy with these notices after its own."""
        return replace(self, notices=self.notices + notices)

    def reporting(self, notice: CountNotice, amount: SupportsInt) -> "Chunk":
        """Adds an amount to a notice's count, and gives the notice too. With 0, it does neither."""
        return self.counting(**{notice.count: amount}).noting(notice) if amount else self

    def rejecting(self, bad_rows: Array, reason: str) -> "Chunk":
        """Rejects the records behind the flagged rows, and drops all rows of those records."""
        if not bad_rows.any():
            return self
        ordinals = self.places.record_ordinals()
        bad_records, first = np.unique(ordinals[bad_rows], return_index=True)
        rejects = self.places.entries(np.flatnonzero(bad_rows)[first], reason)
        kept = np.flatnonzero(~np.isin(ordinals, bad_records))
        return replace(
            self.with_table(take_rows(self.table, kept), kept), rejects=self.rejects + rejects
        )

    def rejecting_nulls(self, names: Iterable[str]) -> "Chunk":
        """Rejects the records that have a null in one of these columns. No shard can hold one."""
        chunk = self
        for name in names:
            chunk = chunk.rejecting(holds_null(chunk.table[name]), f"column {name!r} holds a null")
        return chunk


ChunkFunction = Callable[[Chunk], Chunk | Iterable[Chunk]]


def apply_all(chunk: Chunk, functions: Sequence[ChunkFunction]) -> Iterator[Chunk]:
    """Passes a chunk through functions, each of which gives one chunk or several.

    A chunk without rows may lack its columns, so it goes past all but those that ask for it with
    `takes_empty_chunks`.
    """
    if not functions:
        yield chunk
        return
    is_taken = chunk.table.num_rows or getattr(functions[0], "takes_empty_chunks", False)
    result = functions[0](chunk) if is_taken else chunk
    for piece in [result] if isinstance(result, Chunk) else result:
        yield from apply_all(piece, functions[1:])
