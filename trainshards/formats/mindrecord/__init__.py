"""MindSpore's MindRecord, version 3.0, without MindSpore. docs/formats.md gives the layout."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc

from trainshards.core.chunk import Chunk
from trainshards.core.columns import Column, auxiliary_names, columns_of
from trainshards.core.display import one_line
from trainshards.core.errors import JobError
from trainshards.core.stats import TableStats
from trainshards.formats.base import FileGroup, Format, Reader, Shard, batches_of
from trainshards.formats.mindrecord.header import (
    choose_header,
    header_json,
    roomy_sizes,
    stored_column,
)
from trainshards.formats.mindrecord.pages import IndexWriter, PageWriter
from trainshards.formats.mindrecord.reader import MindRecordFile, StreamedMindRecord
from trainshards.formats.mindrecord.records import encode_blobs, encode_raws
from trainshards.formats.shard_files import ShardFolder
from trainshards.storage.cached_file import CachedFile
from trainshards.storage.files import InputFile, local_paths
from trainshards.storage.listing import Listing, would_match
from trainshards.storage.locations import locate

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
    writes_early = True
    most_shards = LARGEST_FAMILY
    has_families = True

    def like(self, shard: BinaryIO) -> "MindRecord":
        """Takes the earlier shard's sizes, as MindDataset reads only files that agree on them."""
        header = header_json(shard)
        return MindRecord((header["header_size"], header["page_size"]))

    def settled(self, stats: TableStats, usual_size: int) -> "MindRecord":
        """Fixes the sizes, with room to spare, so that more rows seldom change them."""
        return MindRecord(roomy_sizes(stats, usual_size))

    def adapt(self, chunk: Chunk) -> Chunk:
        """Renames columns to ASCII letters, digits and _, with a notice for each."""

        def plain(match: re.Match[str]) -> str:
            return "_" if match[0].isascii() else f"u{ord(match[0]):04x}"

        old, hidden = chunk.table.column_names, auxiliary_names(chunk.table)
        new = [name if name in hidden else re.sub(r"(?a)\W", plain, name) for name in old]
        if new == old:
            return chunk
        if len(set(new)) < len(new):
            raise JobError(
                "MindRecord allows ASCII letters, digits and _ in a name, which makes some of "
                f"{old} alike.\n`columns` selects."
            )
        changed = [(a, b) for a, b in zip(old, new, strict=True) if a != b]
        renamed = chunk.with_table(chunk.table.rename_columns(new))
        return renamed.noting(*(f"For MindRecord, {a!r} is named {b!r}." for a, b in changed))

    def holds_kept(self, column: Column) -> bool:
        """Takes any single value, but lists only of numbers."""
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
        """Writes a shard, whose header names its whole family so MindDataset finds the others."""
        names = [f"{stem}.mindrecord" for stem in shard.stems]
        # By the first family, which is the largest, so that all state the same sizes.
        header = choose_header(shard.stats, names[:LARGEST_FAMILY], len(names), self.sizes)
        place = shard.index % LARGEST_FAMILY
        family = names[shard.index - place :][:LARGEST_FAMILY]
        header = replace(header, family=family, shard_id=place)
        batch_bytes = _BATCH_BYTES_PER_COLUMN * len(header.columns)
        name = names[shard.index]
        with folder.create(name) as file, closing(IndexWriter(folder.path / name)) as index:
            pages = PageWriter(file, index, header)
            for batch in batches_of(tables, batch_bytes):
                blobs, bytes_saved = encode_blobs(batch, header.blob_columns)
                pages.append(blobs, encode_raws(batch, header.raw_columns), bytes_saved)
            pages.finish()

    def open(self, files: Sequence[Path], columns: Sequence[Column] | None = None) -> Reader:
        """Opens the data file. Its header has a schema, so `columns` is not needed."""
        return MindRecordFile(files[0])

    def stream(
        self, files: Sequence[CachedFile], columns: Sequence[Column] | None
    ) -> Reader | None:
        """Fetches single rows by the index. Another tool's shard, or a copy, may lack that."""
        with suppress(FileNotFoundError):
            return StreamedMindRecord(*files) if len(files) == 2 else None
        return None

    def recognizes(self, head: bytes) -> bool:
        """Looks for the header's length, followed by the start of its JSON."""
        return bool(re.match(rb'(?s).{4}\0{4}\{\s*"', head))

    def is_likely(self, file: InputFile, head: bytes) -> bool:
        """Goes by the extension, to which FileWriter may add a number."""
        return bool(re.search(r"\.mindrecord\d*$", file.name))

    def side_files(self, path: str) -> list[str]:
        """Names the index."""
        return [f"{path}.db"]

    def group(self, files: Sequence[InputFile]) -> dict[InputFile, list[FileGroup]]:
        """Takes a single file that the user named for its whole family, as MindDataset does."""
        file, *others = files
        if others or not file.named or len(family := _family_of(file)) < 2:
            return super().group(files)
        members = [file.location.parent / name for name in family]
        if missing := [member.name for member in members if not member.is_file()]:
            raise JobError(
                f"{one_line(file.path)} is one of {len(family)} files, and {missing[0]} is missing."
                "\nFetch it, or name two or more files one by one to read only those."
            )
        return {file: [FileGroup((InputFile.at(member),)) for member in members]}

    def missing_files(self, listing: Listing, shards: Sequence[InputFile]) -> Iterator[str]:
        """Looks for absent members of a family, and for an index without its data."""
        checked: set[Path] = set()
        for file in shards:
            path, pattern = file.location, listing.found_by.get(file.path)
            # An object would have to be downloaded to tell its family.
            if not isinstance(path, Path) or pattern is None or path in checked:
                continue
            family = [path.with_name(name) for name in _family_of(file)]
            checked.update(family)
            for member in family if path in family else ():  # they may have been renamed
                if not member.is_file() and would_match(pattern, str(member)):
                    problem = f"is one of {len(family)} files, and {member.name} is missing."
                    yield f"{one_line(file.path)} {problem}"
        for index in listing.found_by:
            if re.search(r"mindrecord[^/]*\.db$", index) and not locate(index[:-3]).is_file():
                yield f"{index[:-3]} is missing, and its index {one_line(index)} is there."


def _family_of(file: InputFile) -> list[str]:
    """Reads from a file's header the names of all the files that were written with it."""
    return list(map(os.path.basename, MindRecordFile(local_paths([file])[0]).header.family))
