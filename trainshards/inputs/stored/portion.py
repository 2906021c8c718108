"""Reads a range of a shard's rows as chunks."""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from trainshards.catalog.origins import are_present, origins_in
from trainshards.catalog.records import read_records, with_records
from trainshards.catalog.shard import StoredShard
from trainshards.core.arrays import Array, is_list
from trainshards.core.arrow_types import plain_column, size_in_a_chunk
from trainshards.core.chunk import TARGET_BYTES, Chunk, Places
from trainshards.core.columns import auxiliary_names, concatenated, make_table, ordinary_names
from trainshards.core.conventions import with_usual_roles
from trainshards.core.display import one_line
from trainshards.core.errors import JobError
from trainshards.core.field_paths import holder_of, respelled, spelling_of
from trainshards.formats.base import Reader
from trainshards.inputs.kept_fields import beside, offer
from trainshards.inputs.records.parser import with_paths

_last = threading.local()


def opened(shard: StoredShard) -> Reader:
    """Opens a shard. That reads a whole index, so a thread keeps the reader for its next use."""
    if getattr(_last, "shard", None) != shard:
        reader = shard.open()
        reader.check_memory()
        _last.reader, _last.shard = reader, shard
    return _last.reader


@dataclass(frozen=True)
class ShardPortion:
    """A range of the rows of one shard, or all of them if `rows` is None."""

    shard: StoredShard
    size: int
    columns: Sequence[str] | None
    keep: Sequence[str] = ()
    keep_auxiliary: bool = False
    rows: range | None = None

    def read(self) -> Iterator[Chunk]:
        """Yields the chunks. It checks a whole shard first, as a survey has done for a range."""
        if self.rows is None:
            self.shard.check_contents()
        reader = opened(self.shard)
        rows = range(reader.rows) if self.rows is None else self.rows
        tables, first, size = list[pa.Table](), rows.start, 0
        for table in reader.tables(rows):
            if size > 1.5 * TARGET_BYTES:
                yield (chunk := self._chunk(tables, first, (first - rows.start) / len(rows)))
                tables, first, size = [], first + chunk.counts["records_read"], 0
            tables.append(self.selected(table))
            size += size_in_a_chunk(table.nbytes, tables[-1].nbytes)
        for file in self.shard.files:
            file.check_unchanged()
        yield self._chunk(tables, first, 1).noting(
            *(f"{one_line(self.shard.path)} {n}" for n in reader.notices)
        )

    def selected(self, table: pa.Table) -> pa.Table:
        """Keeps the wanted columns. Raises JobError if one is missing or cannot be stored."""
        table = self.shard.as_declared(table)
        named = beside(self.columns or (), self.keep)
        names = respelled(table.column_names, named)
        if names != table.column_names:
            table = table.rename_columns(names)
        present = ordinary_names(table)
        if len(set(present)) < len(present):
            raise JobError(f"{one_line(self.shard.path)} has two columns of one name.")
        for name in named:
            if name not in present:
                table = table.append_column(name, self._at_path(table, name, present))
        auxiliary = auxiliary_names(table) if self.keep_auxiliary else ()
        try:
            names = [*beside(self.columns or present, self.keep), *auxiliary]
            return make_table(dict(plain_column(table.field(n), table[n]) for n in names))
        except JobError as error:
            raise JobError(
                f"{one_line(self.shard.path)}: {error}\n`columns` selects the others."
            ) from None

    def _at_path(self, table: pa.Table, name: str, present: list[str]) -> pa.Array:
        """The values that a path such as `meta.url` leads to, with a null where it leads nowhere.

        Raises JobError unless the columns' types have a place for it.
        """
        problem = f"{one_line(self.shard.path)} has no column {name!r}"
        holder = holder_of(name, present)
        if holder is None:
            raise JobError(f"{problem}. {offer(name, self.keep, present)}")
        kind = table[holder].type
        for step in name.split(".")[1:]:
            if is_list(kind) and step.removeprefix("-").isdecimal():
                kind = kind.value_type
            elif pa.types.is_struct(kind) and (field := spelling_of(step, kind.names)):
                kind = kind.field(field).type
            else:
                raise JobError(f"{problem}, since {holder!r} is {table[holder].type}.")
        rows = table.select([holder]).to_pylist()
        return pa.array([with_paths(row, [name]).get(name) for row in rows], kind)

    def _chunk(self, tables: list[pa.Table], first: int, share_read: float) -> Chunk:
        table = concatenated(tables).combine_chunks() if tables else pa.table({})
        places = Places.within(self.shard.path, "record", first + 1 + np.arange(table.num_rows))
        rows = range(first, first + table.num_rows)
        if rows and are_present(self.shard.origins):
            places = replace(places, sequences=origins_in(self.shard.origins, rows))
        chunk = Chunk(table, places, counts=Counter({"records_read": table.num_rows}))
        if self.shard.records and rows:
            chunk = with_records(chunk, read_records(self.shard, rows))
        for name in table.column_names:
            chunk = chunk.rejecting_nulls([name])
            chunk = chunk.rejecting(_is_garbled(chunk.table[name]), f"column {name!r} is not UTF-8")
        if not self.shard.is_ours:
            chunk = chunk.with_table(with_usual_roles(chunk.table))
        return replace(chunk, split=self.shard.split, share_read=share_read)


def _is_garbled(column: pa.ChunkedArray) -> Array:
    """Flags the rows that hold a string which is not UTF-8."""
    flags = np.zeros(len(column), bool)
    try:
        column.validate(full=True)
    except pa.ArrowInvalid:
        for row, cell in enumerate(column):
            try:
                cell.as_py()
            except UnicodeDecodeError:
                flags[row] = True
    return flags
