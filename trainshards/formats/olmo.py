"""OLMo-core's files: raw ids in .npy, each row's start and end in .csv.gz, and a mask of labels.

Despite their names, the .npy files have no header. Nothing records the type of the ids, so the
reader works it out from the file's size and the last row's end.
"""

import gzip
import io
import zlib
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from trainshards.core.arrays import Array, Ragged, holds, offsets_of
from trainshards.core.chunk import Chunk
from trainshards.core.columns import (
    IGNORED_LABEL,
    LABELS,
    RAGGED,
    Column,
    columns_of,
    make_table,
    with_role,
)
from trainshards.core.errors import DamagedFileError, JobError
from trainshards.core.stats import TableStats
from trainshards.formats.base import Format, Reader, Shard, Spans, slices, without_lengths
from trainshards.formats.shard_files import ShardFolder
from trainshards.formats.token_ranges import MappedTokens, TokenFile, TokenRanges, only_column
from trainshards.storage import mapped
from trainshards.storage.cached_file import CachedFile

IDS, BOUNDS, MASK = ".npy", ".csv.gz", "_label_mask.npy"  # what follows a shard's stem

_FOREIGN_LABELS = Column("labels", "int64", RAGGED, LABELS, "input_ids", IGNORED_LABEL)


@dataclass(frozen=True)
class Olmo(Format):
    """Holds one column of ids, and may hold unshifted labels, as a boolean for each id."""

    dtype: str = "uint32"

    name = "olmo"
    holds_only_ids = True

    def columns_among(self, columns: Sequence[Column]) -> list[Column]:
        """It has no place for the lengths of packed sequences."""
        return without_lengths(super().columns_among(columns))

    def for_vocabulary(self, size: int) -> "Olmo":
        """The trainer takes one type for all files, so the ids that happen to occur have no say."""
        return Olmo("uint16") if 0 < size <= 2**16 else self

    def screen(self, chunk: Chunk) -> Chunk:
        """Raises JobError for labels that a mask cannot stand for."""
        others, labels = _apart(self.columns_among(columns_of(chunk.table)))
        if labels and len(others) == 1 and all(c.is_integer and c.shape for c in (*others, labels)):
            ids, own = (Ragged.from_arrow(chunk.table[c.name]) for c in (others[0], labels))
            if not np.array_equal(ids.lengths, own.lengths) or np.any(
                (own.values != ids.values) & (own.values != IGNORED_LABEL)
            ):
                raise JobError(
                    f"The format {self.name} holds labels as a mask, so each must be the id in its "
                    f"place or {IGNORED_LABEL}, and column {labels.name!r} has others.\n"
                    "Choose another format, such as parquet."
                )
        return chunk

    def check(self, stats: TableStats) -> None:
        """Requires one column of ids that fit `dtype`, and nothing beside it but labels."""
        others, _ = _apart(stats.columns)
        if len(others) != 1:
            raise JobError(
                f"The format {self.name} holds one column of ids, with or without labels, and "
                f"these rows have: {', '.join(column.name for column in stats.columns)}.\n"
                "Select `columns`, such as input_ids for text. For chats, use `--for olmo`."
            )
        self.require_token_lists(stats.by_column)
        entry = stats.of(others[0].name)
        if not holds(self.dtype, entry.low, entry.high):
            raise JobError(
                f"The format {self.name} holds {self.dtype} here, and column {entry.column.name!r} "
                f"has ids from {entry.low:,} to {entry.high:,}.\n"
                "Choose another format, such as megatron."
            )

    def write(self, folder: ShardFolder, shard: Shard, tables: Iterable[pa.Table]) -> None:
        """Each row is one document."""
        (ids,), labels = _apart(shard.stats.columns)
        lengths = [np.empty(0, np.int64)]
        with ExitStack() as stack:
            data = stack.enter_context(folder.create(shard.stem + IDS))
            if labels:
                mask = stack.enter_context(folder.create(shard.stem + MASK))
            for table in tables:
                for batch in slices(table, 2**20):
                    rows = Ragged.from_arrow(batch[ids.name])
                    data.write(np.ascontiguousarray(rows.values, self.dtype))
                    lengths.append(rows.lengths)
                    if labels:
                        mask.write(Ragged.from_arrow(batch[labels.name]).values != IGNORED_LABEL)
        with folder.create(shard.stem + BOUNDS) as file:
            file.write(_bounds_file(offsets_of(np.concatenate(lengths))))

    def open(self, files: Sequence[Path], columns: Sequence[Column] | None = None) -> Reader:
        """Without a schema, the columns are named `input_ids` and `labels`."""
        at_ids, at_bounds, at_mask = places(file.name for file in files)
        data, bounds, (ids, labels) = files[at_ids], files[at_bounds], _declared(columns)
        offsets, content = read_offsets(mapped(bounds), str(bounds)), mapped(data)
        tokens = Ragged(content.view(token_type(len(content), offsets[-1], str(data))), offsets)
        if at_mask is None:
            return MappedTokens({ids: tokens}, [str(data)])
        mask = files[at_mask]
        if len(flags := mapped(mask)) != offsets[-1]:
            problem = f"it has {len(flags):,} bytes, and {bounds.name} describes {offsets[-1]:,}"
            raise DamagedFileError.at(str(mask), problem)
        stored = MappedTokens({ids: tokens, labels: Ragged(flags, offsets)}, [str(data), str(mask)])
        return _Labelled(stored, ids, labels)

    def stream(self, files: Sequence[CachedFile], columns: Sequence[Column] | None) -> Reader:
        """Fetches the .csv.gz file whole."""
        at_ids, at_bounds, at_mask = places(one.file.name for one in files)
        data, bounds, (ids, labels) = files[at_ids], files[at_bounds], _declared(columns)
        offsets = read_offsets(bounds.read_index(), bounds.file.path)
        dtype, lengths = token_type(data.file.size, offsets[-1], data.file.path), np.diff(offsets)
        tokens = TokenFile.of(data, dtype, lengths)
        if at_mask is None:
            return TokenRanges({ids: tokens})
        flags = TokenFile.of(files[at_mask], np.uint8, lengths)
        return _Labelled(TokenRanges({ids: tokens, labels: flags}), ids, labels)


def places(names: Iterable[str]) -> tuple[int, int, int | None]:
    """Which of a shard's files have the ids, the bounds and the mask, if there is one."""
    listed = list(names)
    bounds = next(n for n, name in enumerate(listed) if name.endswith(BOUNDS))
    ids = listed.index(listed[bounds].removesuffix(BOUNDS) + IDS)
    return ids, bounds, next((n for n in range(len(listed)) if n not in (ids, bounds)), None)


def read_offsets(content: Any, path: str) -> Array:
    """Where each row starts, and the last one ends. Dolma's further fields are ignored."""
    try:
        if not (text := gzip.decompress(content)):
            return np.zeros(1, np.int64)
        fields = {"f0": pa.int64(), "f1": pa.int64()}
        table = pyarrow.csv.read_csv(
            pa.BufferReader(text),
            pyarrow.csv.ReadOptions(autogenerate_column_names=True, use_threads=False),
            convert_options=pyarrow.csv.ConvertOptions(
                column_types=fields, include_columns=list(fields), null_values=[]
            ),
        )
    except (OSError, EOFError, zlib.error, pa.ArrowException) as error:
        raise DamagedFileError.at(path, "it is not gzipped lines of a start and an end") from error
    starts, ends = (column.to_numpy() for column in table.columns)
    offsets = np.append(0, ends)
    if np.any(starts != offsets[:-1]) or np.any(ends < starts):
        raise DamagedFileError.at(path, "its documents do not follow each other")
    return offsets


def token_type(size: int, tokens: int, path: str) -> str:
    """The type of the ids in a file of `size` bytes. Raises DamagedFileError if none fits."""
    for dtype in ("uint32", "uint16", "uint8", "uint64"):
        if size == int(tokens) * np.dtype(dtype).itemsize:
            return dtype
    problem = f"it has {size:,} bytes, and its {BOUNDS} describes {tokens:,} tokens"
    raise DamagedFileError.at(path, problem)


def _bounds_file(offsets: Array) -> bytes:
    """Its header has no time, so that the same rows give the same bytes."""
    table, content = pa.table({"start": offsets[:-1], "end": offsets[1:]}), io.BytesIO()
    with gzip.GzipFile(fileobj=content, mode="wb", compresslevel=1, mtime=0) as file:
        pyarrow.csv.write_csv(table, file, pyarrow.csv.WriteOptions(include_header=False))
    return content.getvalue()


def _apart(columns: Sequence[Column]) -> tuple[list[Column], Column | None]:
    """The columns other than the labels, and the labels. A lone column is always the ids."""
    labels = next(iter(with_role(columns, LABELS)), None) if len(columns) > 1 else None
    return [column for column in columns if column is not labels], labels


def _declared(columns: Sequence[Column] | None) -> tuple[Column, Column]:
    others, labels = _apart(columns or ())
    return only_column(others), labels or _FOREIGN_LABELS


class _Labelled(Reader):
    """Gives labels, where the reader of the files gives the mask under their name."""

    def __init__(self, stored: Reader, ids: Column, labels: Column) -> None:
        self._stored, self._ids, self._labels = stored, ids, labels
        self.rows = stored.rows

    def sizes(self) -> Array:
        grown = np.dtype(self._labels.dtype).itemsize - 1
        return self._stored.sizes() + grown * self.lengths_of(self._ids.name)

    def lengths_of(self, column: str) -> Array:
        return self._stored.lengths_of(column)

    def extents(self, rows: range) -> list[tuple[CachedFile, range]]:
        return self._stored.extents(rows)

    def spans(self, indices: Array) -> Spans:
        return self._stored.spans(indices)

    def take(self, indices: Array) -> pa.Table:
        table = self._stored.take(indices)
        ids, mask = (Ragged.from_arrow(table[c.name]) for c in (self._ids, self._labels))
        labels = ids.values.astype(self._labels.dtype)
        labels[mask.values == 0] = IGNORED_LABEL
        return make_table(
            {self._ids: ids.to_arrow(), self._labels: Ragged(labels, ids.offsets).to_arrow()}
        )
