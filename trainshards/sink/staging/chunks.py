"""The first pass: saves each chunk as a file, and finds those that a stopped run has saved.

A chunk's file holds its rows, its rejects and its receipt. Only the file's name goes on through the
pipeline, so rows never enter a Beam shuffle. The name starts with the chunk's key, which depends on
the input and not on the workers. So a later run can tell which chunks it need not make.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from trainshards import storage
from trainshards.catalog.manifest import DROPPED, FLAGGED
from trainshards.core.arrays import take_rows
from trainshards.core.chunk import (
    Chunk,
    ChunkKey,
    CountKey,
    FilePiece,
    LineSpan,
    Numbering,
    OwnedCount,
    Reject,
    is_whole,
)
from trainshards.core.columns import columns_of, with_columns
from trainshards.core.notices import Notice, notice_from_json, notice_to_json
from trainshards.core.stats import TableStats, narrow_and_measure
from trainshards.core.stretches import Stretch
from trainshards.formats.base import slices
from trainshards.inputs.read_task import ReadTask
from trainshards.kernels import library
from trainshards.sink import shuffle
from trainshards.sink.cases import NearCase
from trainshards.sink.drops import encode_drops
from trainshards.sink.funnel import Funnel, account_for
from trainshards.sink.origins import staged_origins
from trainshards.sink.staging.checks import Width, require_boundaries, widths_in, writable_part
from trainshards.sink.staging.chunk_file import (
    ChunkFile,
    ChunkFileBuilder,
    DamagedChunkError,
    open_cached,
)
from trainshards.sink.target import Target
from trainshards.storage.locations import Location

_RECEIPT, _REJECTS = 1, 2  # the notes, counted from the end
_LISTS = {DROPPED: 3, FLAGGED: 4}


@dataclass(frozen=True)
class Totals:
    """What adds up over chunks: first of one chunk, then of a group, and then of the whole run.

    Attributes:
        file_pieces: The checksums of the ranges of input files that the rows were read from.
        cases: The records that came nearest to the thresholds of the cleaning steps.
    """

    stats: TableStats
    counts: Mapping[CountKey, int]
    notices: tuple[Notice, ...]
    widths: tuple[Width, ...]
    file_pieces: Sequence[FilePiece]
    funnel: Funnel
    cases: Sequence[NearCase]


@dataclass(frozen=True)
class Receipt(Totals):
    """All that the layout must know of a staged chunk, so that it need not read the rows.

    Attributes:
        origin_bytes: The size of the origins that are staged beside the rows.
        has_origins: Whether the origin of any row is known.
        early: The name of the early shard that was being written. It holds the rows of train, so
            the file has only what goes beside them.
        name: The name of the chunk's file. The other fields are those of the `Chunk`.
    """

    key: ChunkKey
    split: str
    shard: str | None
    line_span: LineSpan | None
    numbered: tuple[Numbering, ...]
    file_bytes: float
    ends_source: bool
    origin_bytes: int
    has_origins: bool
    stretch: Stretch | None
    early: str | None = None
    name: str = ""

    def to_json(self) -> dict[str, Any]:
        """Gives its fields as values that JSON can hold."""
        return vars(self) | {
            "stats": asdict(self.stats),
            "counts": list(self.counts.items()),
            "notices": list(map(notice_to_json, self.notices)),
            "cases": [case.to_json() for case in self.cases],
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
            "stretch": data["stretch"] and Stretch(*data["stretch"]),
            "numbered": tuple(Numbering(*entry) for entry in data["numbered"]),
            "widths": tuple(Width(*entry) for entry in data["widths"]),
            "file_pieces": tuple(FilePiece(*entry) for entry in data["file_pieces"]),
            "cases": tuple(map(NearCase.from_json, data["cases"])),
        }
        return cls(**data | parsed)


class Ready(NamedTuple):
    """A chunk that has been checked: its rows with their origins, and the notes for its file."""

    table: pa.Table
    receipt: Receipt
    notes: list[bytes]


def stage_chunk(target: Target, chunk: Chunk) -> Receipt:
    """Saves what the formats can hold of a chunk, and rejects the other records.

    Staging a chunk twice is harmless, since it gives the same file under the same name.
    """
    return save_chunk(target, make_ready(target, chunk))


def make_ready(target: Target, chunk: Chunk) -> Ready:
    """Checks a chunk against the formats, narrows its integers and makes its receipt."""
    # Each source numbers its portions from 0. The sink numbers them through, which orders them.
    (portion, *within), is_last, route = chunk.key
    key = ChunkKey((target.first_portions.get(route, 0) + portion, *within), is_last)
    require_boundaries(chunk, target)
    chunk = replace(writable_part(chunk, target), key=key)
    if not library.compiled:
        chunk = chunk.noting(library.NOT_COMPILED)
    table, stats = narrow_and_measure(chunk.table)
    for format in target.formats:
        if stats.rows:
            format.check(format.share_of(stats))
    counts = {"records_read": 0, **chunk.counts, "records_rejected": len(chunk.rejects)}
    origins = staged_origins(target, chunk) if stats.rows else pa.table({})
    table = with_columns(table, {column: origins[column.name] for column in columns_of(origins)})
    funnel, cases = account_for(chunk, target.sources)
    receipt = Receipt(
        stats=stats,
        counts=counts,
        notices=chunk.notices,
        widths=widths_in(chunk, stats),
        file_pieces=chunk.file_pieces,
        funnel=funnel,
        cases=cases,
        key=chunk.key,
        split=chunk.split,
        shard=chunk.shard,
        line_span=chunk.line_span,
        numbered=chunk.numbered,
        file_bytes=chunk.file_bytes,
        ends_source=chunk.ends_source,
        origin_bytes=origins.nbytes,
        has_origins=not chunk.places.sequences or len(chunk.places.sequences.numbers) > 0,
        stretch=chunk.stretch,
    )
    lists = chunk.flagged, chunk.dropped
    notes = [encode_drops(entries, chunk.line_span, target.with_flags) for entries in lists]
    return Ready(table, receipt, [*notes, json.dumps(chunk.rejects).encode()])


def save_chunk(target: Target, chunk: Ready) -> Receipt:
    """Writes a chunk's file, and gives its receipt with the file's name."""
    table, receipt, rows = chunk.table, chunk.receipt, chunk.receipt.stats.rows
    sections: Iterable[pa.Table] = [table] if rows else []
    if target.shuffle_seed is not None and rows:
        order = shuffle.order_within_chunk(target.shuffle_seed, receipt.key, rows)
        sections = slices(take_rows(table, order), shuffle.SECTION_BYTES)
    notes = [*chunk.notes, json.dumps(receipt.to_json()).encode()]
    file = ChunkFileBuilder(sections, notes)
    # Two branches of a pipeline can give chunks of one key, so the name tells contents apart.
    name = "-".join([*(f"{index:06d}" for index in receipt.key.path), file.name_ending])
    # It is not synced, which would be slow. Its CRCs show if a power cut has damaged it.
    target.save(_path_of(target, name), file.buffers, durable=False)
    target.progress.report(
        "staged", bytes=receipt.file_bytes, records=receipt.counts["records_read"]
    )
    return replace(receipt, name=name)


def load_rows(target: Target, name: str, start: int, stop: int) -> pa.Table:
    """Reads a range of a staged chunk's rows. Raises DamagedChunkError if they are damaged."""
    return open_cached(_path_of(target, name)).rows(start, stop)


def load_rejects(target: Target, name: str) -> list[Reject]:
    """Reads a staged chunk's rejected records, without reading its rows."""
    note = ChunkFile(_path_of(target, name)).note(_REJECTS)
    return [Reject(*fields) for fields in json.loads(note)]


def load_drops(target: Target, name: str, stem: str) -> bytes:
    """Reads what `encode_drops` made of a staged chunk's share of the list DROPPED or FLAGGED."""
    return ChunkFile(_path_of(target, name)).note(_LISTS[stem])


def load_receipt(target: Target, name: str, *, check_rows: bool = False) -> Receipt:
    """Reads a staged chunk's receipt. Raises DamagedChunkError if what it reads is damaged."""
    file = ChunkFile(_path_of(target, name))
    if check_rows:
        file.check()
    return Receipt.from_json(json.loads(file.note(_RECEIPT)) | {"name": name})


def portion_of(name: str) -> int:
    """Gives the number of the portion that a staged chunk is from, given its file's name."""
    return int(name.partition("-")[0])


def _path_of(target: Target, name: str) -> Location:
    return target.chunks / str(target.group_of(portion_of(name))) / name


@dataclass(frozen=True)
class Staged:
    """Takes the place of a chunk that an earlier run staged. Steps hand it on untouched."""

    name: str


def save_all(target: Target, chunks: Iterable[Ready | Staged]) -> list[str]:
    """Stages those chunks that are not staged yet, and gives the names of all."""
    return [(one if isinstance(one, Staged) else save_chunk(target, one)).name for one in chunks]


def read_unstaged(
    tasks: list[ReadTask], route: tuple[int, ...], target: Target
) -> Iterator[Chunk | Staged]:
    """Reads the chunks of these portions, but for those that an earlier run staged intact.

    Each reader does this for its own portions, so the checks are spread over the workers. The
    source must feed nothing but `target`, since another sink would miss the chunks that are
    skipped.
    """
    (first_portion,) = (first for way, first in target.first_portions.items() if way[0] == route[0])
    names = defaultdict(list)
    for group in {target.group_of(first_portion + task.index) for task in tasks}:
        for path in storage.children(target.chunks / str(group)):
            if path.name.partition("-")[0].isdecimal():
                names[portion_of(path.name) - first_portion].append(path.name)
    for task in tasks:
        kept = _usable_receipts(target, names[task.index])
        yield from (Staged(receipt.name) for receipt in kept)
        if not is_whole([receipt.key for receipt in kept], 1):
            yield from task.chunks(route, skip={receipt.key.path[1] for receipt in kept})


def _usable_receipts(target: Target, names: list[str]) -> list[Receipt]:
    """Checks one portion's staged files, and gives the receipts of those that can be kept."""
    found = _sound_receipts(target, names)
    kept = _of_whole_chunks(one for one in found if one and not one.early)
    if kept or None in found:
        _report_kept(target, kept, found.count(None))
    return kept


def keep_all(target: Target, names: list[str]) -> bool:
    """Whether all these staged chunks are intact. If so, it reports that they are kept."""
    kept = list(filter(None, _sound_receipts(target, names)))
    if len(kept) == len(names):
        _report_kept(target, kept, 0)
    return len(kept) == len(names)


def _report_kept(target: Target, kept: list[Receipt], damaged: int) -> None:
    target.progress.report(
        "kept",
        chunks=len(kept),
        records=sum(receipt.counts["records_read"] for receipt in kept),
        bytes=sum(receipt.file_bytes for receipt in kept),
        damaged=damaged,
    )


def _sound_receipts(target: Target, names: list[str]) -> list[Receipt | None]:
    return storage.for_each(target.output, lambda name: _sound_receipt(target, name), names)


def _sound_receipt(target: Target, name: str) -> Receipt | None:
    """Gives a staged chunk's receipt, or None if its file is damaged."""
    try:
        # An object is stored whole or not at all.
        return load_receipt(target, name, check_rows=isinstance(target.output, Path))
    except DamagedChunkError:
        return None


def _of_whole_chunks(receipts: Iterable[Receipt]) -> list[Receipt]:
    """Keeps the receipts of the chunks that were staged completely, sorted by key.

    A step may cut a chunk into several, and a stop may come between them. A reader can skip only a
    chunk as it was read, so that chunk is read again if any of its pieces is missing.
    """
    by_key = {receipt.key: receipt for receipt in sorted(receipts, key=lambda one: one.name)}
    chunks = (list(keys) for _, keys in groupby(sorted(by_key), lambda key: key.path[:2]))
    return [by_key[key] for keys in chunks if is_whole(keys, 2) for key in keys]
