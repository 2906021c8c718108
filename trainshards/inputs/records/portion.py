"""Makes chunks of the records in a portion of files.

A `ChunkBuilder` has the job's parser make rows of them, and a `RecordPortion` feeds it from the
`FileRange`s of ranges.py.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date
from typing import Any

import numpy as np
import pyarrow as pa

from trainshards.core.chunk import TARGET_BYTES, Chunk, LineSpan, Numbering
from trainshards.core.columns import Column, with_columns
from trainshards.core.errors import BadRecordError
from trainshards.core.field_paths import Absent, respelled, value_at
from trainshards.core.hashing import hash_of
from trainshards.core.notices import Notice
from trainshards.core.origins import SourceFile
from trainshards.inputs.accounts import RecordAccount
from trainshards.inputs.kept_fields import KeptValues
from trainshards.inputs.records import whole
from trainshards.inputs.records.kinds import Rules
from trainshards.inputs.records.lines import BLANK
from trainshards.inputs.records.parser import (
    ID_FIELDS,
    Parser,
    PlainText,
    with_paths,
)
from trainshards.inputs.records.ranges import FileRange
from trainshards.inputs.records.runs import TextRun

_LONGEST_ID = 256
_SLACK = 1.5  # a chunk is full at this many times the size that the plan aims for


@dataclass(frozen=True)
class RecordPortion:
    """What one worker reads: some whole files, or a single span of one file.

    A chunk ends after the first `limit` records, so that a reader can stop exactly there.
    """

    ranges: list[FileRange]
    parser: Parser
    records_per_chunk: int
    rules: Rules
    limit: int = 2**63

    @property
    def size(self) -> int:
        """The sum of its ranges' sizes, which are estimates in bytes."""
        return sum(file_range.size for file_range in self.ranges)

    def read(self) -> Iterator[Chunk]:
        """Yields the chunks. A new one starts at a size or at `records_per_chunk`."""
        room, most = self.limit, self.records_per_chunk
        builder = ChunkBuilder(self.parser, self.rules, min(most, room))
        size_done = position = 0
        notices: list[Notice] = []
        for file_range in self.ranges:
            opened = file_range.source.file
            with opened.open(file_range.until) as file:
                for section, records in file_range.sections(file, self.parser, self.rules, notices):
                    builder.enter(section.path, section.unit, file_range.first_byte or 0)
                    for position, record, size in records:
                        # What a full chunk gives back goes into the next. A run may fill several.
                        while (record := builder.take(position, record, size)) is not BLANK:
                            read = 0 if file_range.span else file.tell() / max(1, opened.size)
                            done = (size_done + min(1, read) * file_range.size) / max(1, self.size)
                            yield self._finish(builder, 0, done, notices)
                            room -= builder.records
                            builder = builder.successor(min(most, room))
            opened.check_unchanged()
            size_done += file_range.size
        yield self._finish(builder, position, 1, notices)

    def _finish(
        self, builder: "ChunkBuilder", line_count: int, share_read: float, notices: list[Notice]
    ) -> Chunk:
        """Makes the chunk, and moves the notices into it.

        The last chunk of a span has its `line_count`, from which the sink renumbers later spans.
        """
        chunk = replace(builder.chunk(), share_read=share_read).noting(*notices)
        notices.clear()
        first = self.ranges[0]
        if first.first_byte is None:
            return chunk
        return replace(chunk, line_span=LineSpan(first.path, first.first_byte, line_count))


class ChunkBuilder:
    """Gathers the rows of one chunk."""

    def __init__(self, parser: Parser, rules: Rules, most_records: int = 2**63) -> None:
        self.account = RecordAccount()
        self.size = self.records = 0
        self._parser, self._rules, self._most_records = parser, rules, most_records
        self._origin = SourceFile("", "")
        self._wanted = dict.fromkeys([*parser.fields, *ID_FIELDS])
        self._paths = [name for name in parser.fields if "." in name]
        self._kept = KeptValues(rules.keep) if rules.keep.names else None
        self._read: dict[str, list[Any]] = {name: [] for name in rules.read_fields}
        self._spellings: dict[tuple[Any, ...], list[Any] | None] = {}
        self._ordinals: list[int] = []  # for each row, the number of its record in this chunk
        self._rows: list[tuple[Any, ...]] = []
        self._runs: list[tuple[int, pa.Array]] = []  # the single rows before each, and its texts
        self._run_paths: list[str] = []  # the files of those texts, and how many each has given
        self._run_counts: list[int] = []
        self._whole: list[bytes | pa.Array | whole.Row] = []  # if the parser keeps records

    def enter(self, path: str, unit: str, start: int) -> None:
        """Begins a file, whose records `take` is given next."""
        self._origin = SourceFile(path, unit, start)
        self.account.enter(*self._origin)

    def successor(self, most_records: int) -> "ChunkBuilder":
        """Makes the builder of the next chunk, which goes on in the same file."""
        builder = ChunkBuilder(self._parser, self._rules, most_records)
        builder.enter(*self._origin)
        return builder

    def take(self, position: int, record: Any, size: int) -> Any:
        """Adds a record or a run of them. Gives what it has no room for, or else BLANK."""
        room = self._most_records - self.records
        if record is BLANK or self.size > _SLACK * TARGET_BYTES or room <= 0:
            return record
        if type(record) is TextRun:
            return self.add_run(position, record, room) or BLANK
        self.add(position, record, size)
        return BLANK

    def add(self, position: int, record: Any, size: int) -> None:
        """Parses a record of `size` bytes. A bad one becomes a reject, and does not raise."""
        self.size += size
        self.records += 1
        found = record
        try:
            if type(record) is not dict:
                record = self._as_fields(record)
            as_spelled, record = record, self._respelled(record)
            fields = with_paths(record, self._paths) if self._paths else record
            rows = self._parser.rows(fields, self._origin.path)
            kept_whole = self._kept_whole(found, as_spelled)
            if self._kept and rows:
                self._kept.add(record, len(rows))
        except BadRecordError as error:
            self.account.reject(position, str(error), _id_of(record))
            return
        if not rows:
            self.account.drop(position, self._parser.why_filtered, _id_of(record))
            return
        self.size += size * (len(rows) - 1) // 2  # the rows of a record repeat much of it
        self._rows += rows
        self._whole += kept_whole * len(rows)
        self._ordinals += [self.records - 1] * len(rows)
        self.account.accept_all([position] * len(rows))
        self.account.record_ids += [_id_of(record)] * len(rows)
        if split_field := self._rules.split_field:
            self.account.split_hashes += [_split_hash(value_at(record, split_field))] * len(rows)
        for name, values in self._read.items():
            values += [value_at(record, name)] * len(rows)

    def _kept_whole(self, found: Any, fields: Any) -> list[bytes | whole.Row]:
        """The record's line or row, or nothing unless the parser keeps records."""
        if not self._parser.keeps_records:
            return []
        if self._parser.keeps_types:
            return [whole.as_row(found, self._origin.path)]
        return [whole.as_line(found, fields, self._origin.path)]

    def add_run(self, last_position: int, run: TextRun, most: int) -> TextRun:
        """Adds up to `most` records of a run, and gives the rest.

        It stops where adding them one by one would have filled the chunk, so both ways give the
        same chunks.
        """
        sizes = self.size + np.cumsum(run.sizes[:most])
        count = 1 + int(np.searchsorted(sizes[:-1], _SLACK * TARGET_BYTES, side="right"))
        self._runs.append((len(self._rows), run.texts[:count]))
        if self._run_paths[-1:] == [self._origin.path]:
            self._run_counts[-1] += count
        else:
            self._run_paths.append(self._origin.path)
            self._run_counts.append(count)
        if run.lines is not None:
            self._whole.append(run.lines[:count])
        if self._parser.position_column:
            self._ordinals += range(self.records, self.records + count)
        self.size, self.records = int(sizes[count - 1]), self.records + count
        self.account.accept_run(run.positions(last_position)[:count])
        taken = run if count == len(run) else run[:count]
        self.account.record_ids += _usable_ids(taken.ids)
        fields = taken.fields
        if self._kept:
            self._kept.add_all(fields)
        if split_field := self._rules.split_field:
            self.account.split_hashes += map(_split_hash, fields[split_field])
        for name, values in self._read.items():
            values += fields[name]
        return run[count:]

    def add_files(self, paths: Sequence[str], unit: str, texts: Sequence[str]) -> None:
        """Adds files that are one text each. The parser's `sole_text` must take bare text."""
        self._runs.append((len(self._rows), pa.array(texts, pa.large_string())))
        self._run_paths += paths
        self._run_counts += [1] * len(paths)
        self._ordinals += range(self.records, self.records + len(paths))
        self.records += len(paths)
        self.account.accept_files(paths, unit)

    def _with_runs(self, singles: pa.Table) -> pa.Table:
        """Puts the rows that came in runs among those that came one by one, in their order."""
        singles_before, texts = zip(*self._runs, strict=True)
        joined = pa.concat_arrays(texts) if len(texts) > 1 else texts[0]
        table = self._parser.table_of(joined, self._run_paths, self._run_counts)
        if not singles.num_rows:
            return table
        before = np.repeat(singles_before, list(map(len, texts)))
        order = np.argsort(np.append(before, np.arange(singles.num_rows)), kind="stable")
        return pa.concat_tables([table, singles]).take(order)

    def _respelled(self, record: Any) -> Any:
        """Gives the record's fields the letter case that the parser wants.

        Most records have the same names, so the result is cached by the names.
        """
        names = tuple(record)
        try:
            meant = self._spellings[names]
        except KeyError:
            meant = respelled(record, self._wanted)
            meant = self._spellings[names] = None if tuple(meant) == names else meant
        return dict(zip(meant, record.values(), strict=True)) if meant else record

    def _as_fields(self, record: Any) -> Any:
        """Makes a dict of a record that is not one, or raises BadRecordError."""
        if isinstance(record, whole.Verbatim):
            record = record.record
        if type(record) is dict:
            return record
        if isinstance(record, PlainText):
            return self._parser.from_text(record.text, self._origin.path)
        if isinstance(record, list):
            return self._parser.from_list(record)
        if isinstance(record, BadRecordError):
            raise record
        raise BadRecordError("the record is not a JSON object")

    def chunk(self) -> Chunk:
        """Makes the chunk, with the parser's position column and the kept fields."""
        chunk = self._parser.chunk(self.account, self._rows)
        if self._runs:
            chunk = chunk.with_table(self._with_runs(chunk.table))
        chunk = self._numbered(chunk).with_fields(self._read)
        if self._whole:
            records = whole.table_of(self._whole)
            chunk = chunk.with_table(chunk.table.append_column(records.field(0), records[0]))
        return self._kept.added_to(chunk) if self._kept else chunk

    def _numbered(self, chunk: Chunk) -> Chunk:
        if (name := self._parser.position_column) is None:
            return chunk
        ordinals = {Column(name, "int64"): pa.array(self._ordinals, pa.int64())}
        numbered = chunk.numbering(Numbering(name, "record"))
        return numbered.with_table(with_columns(chunk.table, ordinals))


def _id_of(record: Any) -> int | str | None:
    """The record's own id, if it has one, by which the user can find it."""
    for name in ID_FIELDS if type(record) is dict else ():
        if name in record:
            return _usable_id(record[name])
    return None


def _usable_id(id: Any) -> int | str | None:
    if type(id) is str:
        return id[:_LONGEST_ID]
    return id if type(id) is int else None


def _usable_ids(ids: list[Any]) -> Iterable[int | str | None]:
    """`_usable_id` of each. Most ids are usable as they are, and a call for each is slow."""
    if ids[0] is None and ids.count(None) == len(ids):
        return ids
    types = set(map(type, ids))
    are_short_texts = types == {str} and max(map(len, ids)) <= _LONGEST_ID
    return ids if are_short_texts or types <= {int, type(None)} else map(_usable_id, ids)


def _split_hash(value: Any) -> int:
    """Hashes the value of the field to split by. A missing one counts as a null."""
    if isinstance(value, Absent):
        return hash_of(None)
    return hash_of(value.isoformat() if isinstance(value, date) else value)
