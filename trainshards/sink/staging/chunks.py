"""The first pass: each chunk becomes a file, which also holds its receipt and its rejects."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any

import pyarrow as pa

from trainshards import storage
from trainshards.core.arrays import take_rows
from trainshards.core.chunk import (
    Chunk,
    CountKey,
    FilePiece,
    LineSpan,
    Numbering,
    OwnedCount,
    Reject,
)
from trainshards.core.columns import MESSAGES, METADATA, columns_of, with_role
from trainshards.core.errors import JobError
from trainshards.core.kept_columns import is_per_sequence
from trainshards.core.keys import ChunkKey
from trainshards.core.notices import Notice, notice_from_json, notice_to_json
from trainshards.core.stats import TableStats, narrow_and_measure
from trainshards.formats.base import slices
from trainshards.kernels import library
from trainshards.sink.staging import shuffle
from trainshards.sink.staging.chunk_file import ChunkFile, ChunkFileBuilder, open_cached
from trainshards.sink.staging.running_text import require_boundaries
from trainshards.sink.staging.widths import Width, widths_in
from trainshards.sink.target import Target
from trainshards.storage.locations import Location

_REJECTS, _RECEIPT = 2, 1  # the notes, counted from the end


@dataclass(frozen=True)
class Receipt:
    """All of a staged chunk but its rows and rejects. `name` is its file's."""

    key: ChunkKey
    split: str
    shard: str | None
    stats: TableStats
    counts: dict[CountKey, int]
    notices: tuple[Notice, ...]
    line_span: LineSpan | None
    numbered: tuple[Numbering, ...]
    widths: tuple[Width, ...]
    file_bytes: float
    ends_source: bool
    file_pieces: tuple[FilePiece, ...] = ()
    name: str = ""

    def to_json(self) -> dict[str, Any]:
        """Its fields as values that JSON can hold."""
        # `asdict` copies deeply, which is slow for the pieces of many small files.
        return asdict(replace(self, counts={}, notices=(), file_pieces=())) | {
            "counts": list(self.counts.items()),
            "notices": list(map(notice_to_json, self.notices)),
            "file_pieces": self.file_pieces,
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Receipt":
        """Undoes `to_json`, restoring the tuples that JSON made lists of."""
        parsed: dict[str, Any] = {
            "key": ChunkKey(*map(tuple, data["key"])),
            "stats": TableStats.from_json(data["stats"]),
            "counts": {k if isinstance(k, str) else OwnedCount(*k): n for k, n in data["counts"]},
            "notices": tuple(map(notice_from_json, data["notices"])),
            "line_span": data["line_span"] and LineSpan(*data["line_span"]),
            "numbered": tuple(Numbering(*entry) for entry in data["numbered"]),
            "widths": tuple(Width(*entry) for entry in data["widths"]),
            "file_pieces": tuple(FilePiece(*entry) for entry in data["file_pieces"]),
        }
        return cls(**data | parsed)


def stage_chunk(target: Target, chunk: Chunk) -> Receipt:
    """Rejects what the formats cannot hold, and saves the rest."""
    (portion, *within), is_last, route = chunk.key
    key = ChunkKey((target.first_portions.get(route, 0) + portion, *within), is_last)
    require_boundaries(chunk, target)
    chunk = replace(_suited(chunk, target), key=key)
    if not library.compiled:
        chunk = chunk.noting(library.NOT_COMPILED)
    table, stats = narrow_and_measure(chunk.table)
    for format in target.formats:
        if stats.rows:
            format.check(format.share_of(stats))
    counts: dict[CountKey, int] = {
        "records_read": 0,
        **chunk.counts,
        "records_rejected": len(chunk.rejects),
    }
    receipt = Receipt(
        chunk.key,
        chunk.split,
        chunk.shard,
        stats,
        counts,
        chunk.notices,
        chunk.line_span,
        chunk.numbered,
        widths_in(chunk, stats),
        chunk.file_bytes,
        chunk.ends_source,
        chunk.file_pieces,
    )

    sections: Iterable[pa.Table] = [table] if stats.rows else []
    if target.shuffle_seed is not None and stats.rows:
        order = shuffle.order_within_chunk(target.shuffle_seed, chunk.key, stats.rows)
        sections = slices(take_rows(table, order), shuffle.SECTION_BYTES)
    notes = [json.dumps(note).encode() for note in (chunk.rejects, receipt.to_json())]
    file = ChunkFileBuilder(sections, notes)
    # Two branches of a pipeline can give chunks of one key, so the name tells contents apart.
    name = "-".join([*(f"{index:06d}" for index in chunk.key.path), file.name_ending])
    target.save(_path_of(target, name), file.buffers, durable=False)
    target.progress.report("staged", bytes=chunk.file_bytes, records=counts["records_read"])
    return replace(receipt, name=name)


def _suited(chunk: Chunk, target: Target) -> Chunk:
    """Leaves out the columns that are not to be written, and the records that cannot be."""
    if not chunk.table.num_rows:
        return chunk
    chunk = _without_unheld_fields(chunk, target)
    formats, rejected = target.formats, len(chunk.rejects)
    columns = [c for c in columns_of(chunk.table) if any(one.takes(c) for one in formats)]
    for format in formats if with_role(columns, MESSAGES) else ():
        if not (format.holds_messages or format.is_beside_shards):
            raise JobError(
                f"Trainers read prompts from parquet, so leave {format.name} out of `format`."
            )
    held = {format.name: format.columns_among(columns) for format in formats}
    for format in formats:
        if lacking := [c.name for c in columns if format.takes(c) and c not in held[format.name]]:
            chunk = chunk.noting(f"The format {format.name} has no place for {lacking[0]}.")
    columns = [column for column in columns if any(column in own for own in held.values())]
    chunk = chunk.with_table(chunk.table.select([column.name for column in columns]))
    chunk = chunk.rejecting_nulls(chunk.table.column_names)
    for format in formats:
        chunk = format.adapt(chunk)
    for format in formats:
        if chunk.table.num_rows:
            chunk = format.screen(chunk)
    if len(chunk.rejects) > rejected and any(map(is_per_sequence, columns)):
        # Rejecting the row would lose the other records in it, with no entry for them.
        raise JobError(
            f"A packed row cannot be written, since {chunk.rejects[-1].reason}.\n"
            "Do not keep that field, or mend or filter such records before they are packed."
        )
    return chunk


def _without_unheld_fields(chunk: Chunk, target: Target) -> Chunk:
    """Leaves out the kept fields that a format has no place for, since they may only feed a step.

    One that the flag names stays, for the format's own check to refuse. A format of only ids gets
    here with the flag only beside another sink, which writes the field.
    """
    flagged = target.command.keep
    for format in target.formats:
        kept = with_role(columns_of(chunk.table), METADATA)
        names = [c.name for c in kept if not format.holds_kept(c)]
        if not format.holds_only_ids:
            names = [name for name in names if name not in flagged]
        if names:
            why = "holds only ids" if format.holds_only_ids else "cannot hold every kept field"
            notice = f"The format {format.name} {why}, so these are left out: {', '.join(names)}."
            chunk = chunk.with_table(chunk.table.drop_columns(names)).noting(notice)
    return chunk


def load_rows(target: Target, name: str, start: int, stop: int) -> pa.Table:
    """Reads a range of a staged chunk's rows. Raises DamagedChunkError if they are damaged."""
    return open_cached(_path_of(target, name)).rows(start, stop)


def load_rejects(target: Target, name: str) -> list[Reject]:
    """Reads a staged chunk's rejects without reading its rows."""
    note = ChunkFile(_path_of(target, name)).note(_REJECTS)
    return [Reject(*fields) for fields in json.loads(note)]


def load_receipt(target: Target, name: str, *, check_rows: bool = False) -> Receipt:
    """Raises DamagedChunkError if what it reads of the staged file is damaged."""
    file = ChunkFile(_path_of(target, name))
    if check_rows:
        file.check()
    return Receipt.from_json(json.loads(file.note(_RECEIPT)) | {"name": name})


def portion_of(name: str) -> int:
    """The number of the portion that a staged chunk is from."""
    return int(name.partition("-")[0])


def staged_names(target: Target, group: int) -> list[str]:
    """Lists a group's staged chunks, without checking that they are intact."""
    names = (path.name for path in storage.children(_folder(target, group)))
    return [name for name in names if name.partition("-")[0].isdecimal()]


def _path_of(target: Target, name: str) -> Location:
    return _folder(target, target.group_of(portion_of(name))) / name


def _folder(target: Target, group: int) -> Location:
    return target.chunks / str(group)
