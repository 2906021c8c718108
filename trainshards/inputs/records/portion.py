"""Turns the records of some ranges into chunks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from trainshards.core.chunk import TARGET_BYTES, Chunk, LineSpan, Numbering, Origin
from trainshards.core.columns import Column, with_columns
from trainshards.core.contents import hash_of
from trainshards.core.errors import BadRecordError
from trainshards.core.names import respelled
from trainshards.core.notices import Notice
from trainshards.inputs.accounts import RecordAccount
from trainshards.inputs.kept_fields import Keep, KeptValues
from trainshards.inputs.records.file_range import FileRange
from trainshards.inputs.records.json_lines import TextRun
from trainshards.inputs.records.kinds import Rules
from trainshards.inputs.records.lines import BLANK
from trainshards.inputs.records.parser import ID_FIELDS, Parser, PlainText, field_at, with_paths

_LONGEST_ID = 256
_NOTHING = Keep()
_SLACK = 1.5  # a chunk is full at this many times the size that the plan aims for


@dataclass(frozen=True)
class RecordPortion:
    """Whole files, or a single span of one file. A chunk ends after the first `limit` records."""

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
        """Skips blank lines, and starts a new chunk at a size or at `records_per_chunk`."""
        room, most = self.limit, self.records_per_chunk
        builder = ChunkBuilder(
            self.parser, self.rules.split_field, min(most, room), self.rules.keep
        )
        size_done = position = 0
        notices: list[Notice] = []
        for file_range in self.ranges:
            start, whole = self._line_start(file_range) or 0, file_range.source.file
            with whole.open() as file:
                for section, records in file_range.sections(file, self.parser, self.rules, notices):
                    builder.enter(section.path, section.unit, start)
                    for position, record, size in records:
                        while (record := builder.take(position, record, size)) is not BLANK:
                            read = 0 if file_range.span else file.tell() / max(1, whole.size)
                            done = (size_done + min(1, read) * file_range.size) / max(1, self.size)
                            yield self._finish(builder, 0, done, notices)
                            room -= builder.records
                            builder = builder.successor(min(most, room))
            whole.check_unchanged()
            size_done += file_range.size
        yield self._finish(builder, position, 1, notices)

    def _finish(
        self, builder: "ChunkBuilder", lines: int, share_read: float, notices: list[Notice]
    ) -> Chunk:
        first = self.ranges[0]
        start = self._line_start(first)
        line_span = None if start is None else LineSpan(first.path, start, lines)
        chunk = replace(builder.chunk(), line_span=line_span, share_read=share_read)
        chunk = chunk.noting(*notices)
        notices.clear()
        return chunk

    @staticmethod
    def _line_start(file_range: FileRange) -> int | None:
        return file_range.span.start if file_range.span and file_range.unit == "line" else None


class ChunkBuilder:
    """Gathers the rows of one chunk."""

    def __init__(
        self,
        parser: Parser,
        split_field: str | None = None,
        most_records: int = 2**63,
        keep: Keep = _NOTHING,
    ) -> None:
        self.account, self._origin, self._most_records = (
            RecordAccount(),
            Origin("", ""),
            most_records,
        )
        self.size = self.records = 0
        self._parser, self._split_field = parser, split_field
        self._wanted = dict.fromkeys([*parser.fields, *ID_FIELDS])
        self._paths = [name for name in parser.fields if "." in name]
        self._keep, self._kept = keep, KeptValues(keep) if keep.names else None
        self._spellings: dict[tuple[Any, ...], list[Any] | None] = {}
        self._ordinals: list[int] = []
        self._rows: list[tuple[Any, ...]] = []
        self._tables: list[tuple[int, pa.Table]] = []  # each with the number of rows before it

    def enter(self, path: str, unit: str, start: int) -> None:
        """Begins a file, whose records `take` is given next."""
        self._origin = Origin(path, unit, start)
        self.account.enter(*self._origin)

    def successor(self, most_records: int) -> "ChunkBuilder":
        """An empty one that goes on in the same file."""
        builder = ChunkBuilder(self._parser, self._split_field, most_records, self._keep)
        builder.enter(*self._origin)
        return builder

    def take(self, position: int, record: Any, size: int) -> Any:
        """Adds a record or a run of them. Gives what it has no room for, or else BLANK."""
        room = self._most_records - self.records
        if record is BLANK or self.size > _SLACK * TARGET_BYTES or room <= 0:
            return record
        if type(record) is TextRun:
            return self.add_run(position, record, room, self._origin.path) or BLANK
        self.add(position, record, size, self._origin.path)
        return BLANK

    def add(self, position: int, record: Any, size: int, path: str) -> None:
        """Parses a record of `size` bytes. A bad one becomes a reject, and does not raise."""
        self.size += size
        self.records += 1
        try:
            if type(record) is not dict:
                record = self._as_fields(record, path)
            record = self._respelled(record)
            fields = with_paths(record, self._paths) if self._paths else record
            rows = self._parser.rows(fields, path)
            if self._kept and rows:
                self._kept.add(record, len(rows))
        except BadRecordError as error:
            self.account.reject(position, str(error), _id_of(record))
            return
        if not rows:
            self.account.filtered += 1
            return
        self.size += size * (len(rows) - 1) // 2  # the rows of a record repeat much of it
        self._rows += rows
        self._ordinals += [self.records - 1] * len(rows)
        self.account.accept_all([position] * len(rows))
        self.account.record_ids += [_id_of(record)] * len(rows)
        if self._split_field:
            self.account.split_hashes += [hash_of(field_at(record, self._split_field))] * len(rows)

    def add_run(self, last_position: int, run: TextRun, most: int, path: str) -> TextRun:
        """Takes records until it is full, just as it would one by one. Gives the rest."""
        sizes = self.size + np.cumsum(run.sizes[:most])
        count = 1 + int(np.searchsorted(sizes[:-1], _SLACK * TARGET_BYTES, side="right"))
        first = last_position - len(run) + 1
        self._tables.append((len(self._rows), self._parser.table_of(run.texts[:count], path)))
        self._ordinals += range(self.records, self.records + count)
        self.size, self.records = int(sizes[count - 1]), self.records + count
        self.account.accept_all(range(first, first + count))
        self.account.record_ids += map(_usable_id, run.ids[:count])
        return run[count:]

    def _all_rows(self) -> list[tuple[Any, ...]]:
        rows, done = [], 0
        for place, table in self._tables:
            rows += self._rows[done:place]
            rows += zip(*table.to_pydict().values(), strict=True)
            done = place
        return rows + self._rows[done:]

    def _respelled(self, record: Any) -> Any:
        """Spells its fields as the parser does. Most records share their names, so that is kept."""
        names = tuple(record)
        try:
            meant = self._spellings[names]
        except KeyError:
            meant = respelled(record, self._wanted)
            meant = self._spellings[names] = None if tuple(meant) == names else meant
        return dict(zip(meant, record.values(), strict=True)) if meant else record

    def _as_fields(self, record: Any, path: str) -> Any:
        if isinstance(record, PlainText):
            return self._parser.from_text(record.text, path)
        if isinstance(record, list):
            return self._parser.from_list(record)
        if isinstance(record, BadRecordError):
            raise record
        raise BadRecordError("the record is not a JSON object")

    def chunk(self) -> Chunk:
        """Adds the parser's position column, for the sink to renumber, and the kept fields."""
        if self._tables and not self._rows:
            tables = (table for _, table in self._tables)
            chunk = self.account.chunk(pa.concat_tables(tables).combine_chunks())
        else:
            chunk = self._parser.chunk(self.account, self._all_rows())
        chunk = self._numbered(chunk)
        return self._kept.added_to(chunk) if self._kept else chunk

    def _numbered(self, chunk: Chunk) -> Chunk:
        if (name := self._parser.position_column) is None:
            return chunk
        ordinals = {Column(name, "int64"): pa.array(self._ordinals, pa.int64())}
        numbered = chunk.numbering(Numbering(name, "record"))
        return numbered.with_table(with_columns(chunk.table, ordinals))


def _id_of(record: Any) -> int | str | None:
    for name in ID_FIELDS if type(record) is dict else ():
        if name in record:
            return _usable_id(record[name])
    return None


def _usable_id(id: Any) -> int | str | None:
    return id[:_LONGEST_ID] if type(id) is str else id if type(id) is int else None
