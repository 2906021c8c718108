"""MindSpore's MindRecord, version 3.0, without MindSpore. docs/formats.md gives the layout."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc

from trainshards.core.chunk import Chunk
from trainshards.core.columns import Column, columns_of
from trainshards.core.errors import JobError
from trainshards.core.stats import TableStats
from trainshards.formats.base import Format, Reader, Shard, slices
from trainshards.formats.mindrecord.encode import encode_blobs, encode_raws
from trainshards.formats.mindrecord.header import choose_header, header_json, stored_column
from trainshards.formats.mindrecord.index import IndexWriter
from trainshards.formats.mindrecord.names import with_plain_names
from trainshards.formats.mindrecord.pages import PageWriter
from trainshards.formats.mindrecord.reader import MindRecordFile
from trainshards.formats.mindrecord.streamed import StreamedMindRecord
from trainshards.formats.shard_files import ShardFolder
from trainshards.storage.cached_file import CachedFile

# Each header lists its whole family. Older MindSpore refuses over 4,096 files, and 2.9 crawls.
LARGEST_FAMILY = 1000

_MAX_FIELDS = 100
_BATCH_BYTES_PER_COLUMN = 2**20  # keeps the encoder's temporaries in the CPU's cache


@dataclass(frozen=True)
class MindRecord(Format):
    """Writes a data file and an SQLite index for each shard.

    Attributes:
        sizes: Of the header and of a page. By default, they suit the rows.
    """

    sizes: tuple[int, int] | None = None

    name = "mindrecord"
    most_shards = LARGEST_FAMILY

    def like(self, shard: BinaryIO) -> "MindRecord":
        """MindDataset reads a list of files only if they state the same sizes."""
        header = header_json(shard)
        return MindRecord((header["header_size"], header["page_size"]))

    def adapt(self, chunk: Chunk) -> Chunk:
        """Renames columns to ASCII letters, digits and _, with a notice for each."""
        return with_plain_names(chunk)

    def holds_kept(self, column: Column) -> bool:
        """Its lists hold only numbers."""
        return column.is_number or not column.shape

    def screen(self, chunk: Chunk) -> Chunk:
        """Rejects the records that hold an empty list."""
        for column in columns_of(chunk.table):
            if column.shape and self.takes(column):
                # MindDataset returns uninitialised memory for an empty array, with no error.
                empty = pc.list_value_length(chunk.table[column.name]).to_numpy() == 0
                reason = f"{column.name!r} is an empty list, which MindRecord cannot hold"
                chunk = chunk.rejecting(empty, reason)
        return chunk

    def check(self, stats: TableStats) -> None:
        """Checks the columns' number, names, types and range, and that any row fits a page."""
        if len(stats.columns) > _MAX_FIELDS:
            raise JobError(f"MindRecord holds {_MAX_FIELDS} columns, not {len(stats.columns)}.")
        for entry in stats.by_column:
            name = entry.column.name
            if not re.fullmatch(r"[A-Za-z0-9_]+", name):
                raise JobError(
                    f"MindRecord cannot hold a column named {name!r}: "
                    "it allows ASCII letters, digits and _."
                )
            if entry.high >= 2**63:
                raise JobError(f"MindRecord cannot hold {entry.high}, in column {name!r}.")
            stored_column(entry.column)
        choose_header(stats, ["any"], 1)

    def write(self, folder: ShardFolder, shard: Shard, tables: Iterable[pa.Table]) -> None:
        """The header names all of the family's files, so that MindDataset finds them from one."""
        names = [f"{stem}.mindrecord" for stem in shard.stems]
        # By the first family, which is the largest, so that all state the same sizes.
        header = choose_header(shard.stats, names[:LARGEST_FAMILY], len(names), self.sizes)
        place = shard.index % LARGEST_FAMILY
        family = names[shard.index - place :][:LARGEST_FAMILY]
        header = replace(header, family=family, shard_id=place)
        batch_bytes = _BATCH_BYTES_PER_COLUMN * len(header.columns)
        name = names[shard.index]
        with folder.create(name) as file, IndexWriter(folder.path / name) as index:
            pages = PageWriter(file, index, header)
            for table in tables:
                for batch in slices(table, batch_bytes):
                    blobs, bytes_saved = encode_blobs(batch, header.blob_columns)
                    pages.append(blobs, encode_raws(batch, header.raw_columns), bytes_saved)
            pages.finish()

    def open(self, files: Sequence[Path], columns: Sequence[Column] | None = None) -> Reader:
        """Ignores `columns`, since the file's header has a schema."""
        return MindRecordFile(files[0])

    def stream(
        self, files: Sequence[CachedFile], columns: Sequence[Column] | None
    ) -> Reader | None:
        """Needs the index, which other tools' shards are not opened with, and a copy may lack."""
        with suppress(FileNotFoundError):
            return StreamedMindRecord(*files) if len(files) == 2 else None
        return None
