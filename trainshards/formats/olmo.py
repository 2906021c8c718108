"""OLMo-core's files: raw ids in .npy, each row's start and end in .csv.gz, and a mask of labels.

Despite their names, the .npy files have no header. Nothing records the type of the ids, so the
reader works it out from the file's size and the last row's end.
"""

import gzip
import io
import re
import zlib
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from trainshards.core.arrays import Array, Ragged, offsets_of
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
from trainshards.formats.base import (
    FileGroup,
    Reader,
    Shard,
    Spans,
    batches_of,
)
from trainshards.formats.shard_files import ShardFolder
from trainshards.formats.token_ranges import (
    Stored,
    TokenFile,
    TokenFormat,
    index_in,
    only_column,
    path_of,
    size_of,
    token_reader,
)
from trainshards.storage.files import InputFile
from trainshards.storage.locations import Location

IDS, BOUNDS, MASK = ".npy", ".csv.gz", "_label_mask.npy"  # what follows a shard's stem

_FOREIGN_LABELS = Column("labels", "int64", RAGGED, LABELS, "input_ids", IGNORED_LABEL)


@dataclass(frozen=True)
class Olmo(TokenFormat):
    """Holds one column of ids, and may hold unshifted labels, as a boolean for each id."""

    dtype: str = "uint32"

    name = "olmo"
    writes_early = True

    def for_vocabulary(self, size: int) -> "Olmo":
        """Chooses the type by the vocabulary, since the trainer takes one type for all files."""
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
        self.require_fit(stats.of(others[0].name), self.dtype)

    def write(self, folder: ShardFolder, shard: Shard, tables: Iterable[pa.Table]) -> None:
        """Writes each row as one document."""
        (ids,), labels = _apart(shard.stats.columns)
        lengths = [np.empty(0, np.int64)]
        with ExitStack() as stack:
            data = stack.enter_context(folder.create(shard.stem + IDS))
            if labels:
                mask = stack.enter_context(folder.create(shard.stem + MASK))
            for batch in batches_of(tables):
                rows = Ragged.from_arrow(batch[ids.name])
                data.write(np.ascontiguousarray(rows.values, self.dtype))
                lengths.append(rows.lengths)
                if labels:
                    mask.write(Ragged.from_arrow(batch[labels.name]).values != IGNORED_LABEL)
        with folder.create(shard.stem + BOUNDS) as file:
            file.write(_bounds_file(offsets_of(np.concatenate(lengths))))

    def open(self, files: Sequence[Stored], columns: Sequence[Column] | None = None) -> Reader:
        """Opens a shard. Without a schema, the columns are named `input_ids` and `labels`."""
        at_ids, at_bounds, at_mask = places(map(path_of, files))
        data, bounds = files[at_ids], files[at_bounds]
        others, labels = _apart(columns or ())
        ids, labels = only_column(others), labels or _FOREIGN_LABELS
        offsets = read_offsets(index_in(bounds), path_of(bounds))
        tokens = TokenFile(data, token_type(size_of(data), offsets[-1], path_of(data)), offsets)
        if at_mask is None:
            return token_reader({ids: tokens})
        mask = TokenFile(files[at_mask], np.uint8, offsets, f"its {BOUNDS}")
        return _Labelled(token_reader({ids: tokens, labels: mask}), ids, labels)

    stream = open

    def claims(self, file: InputFile, head: bytes) -> bool:
        """Goes by whether the ids and their bounds are both there, since bare ids have no mark."""
        return bool(_files_with(file))

    def group(self, files: Sequence[InputFile]) -> dict[InputFile, list[FileGroup]]:
        """Adds the mask to the ids and their bounds, if there is one."""
        return {one: [FileGroup(tuple(map(InputFile.at, _files_with(one))))] for one in files}


def _files_with(file: InputFile) -> list[Location]:
    """Finds all the files of the shard that this one belongs to, if it belongs to one."""
    ending = next((one for one in (MASK, IDS, BOUNDS) if file.name.endswith(one)), None)
    if ending is None:
        return []
    # OLMo-core's scripts for fine-tuning look for token_ids_part_N.npy and labels_mask_part_N.npy.
    folder, stem = file.location.parent, file.name.removesuffix(ending)
    stem = re.sub("^labels_mask_", "token_ids_", stem)
    ids, bounds = folder / (stem + IDS), folder / (stem + BOUNDS)
    # NumPy's own .npy files have a header, and these have none.
    if not (ids.is_file() and bounds.is_file()) or InputFile.at(ids).head(6) == b"\x93NUMPY":
        return []
    masks = [folder / (stem + MASK)]
    if stem.startswith("token_ids_"):
        masks.append(folder / (stem.replace("token_ids_", "labels_mask_", 1) + IDS))
    return [bounds, ids, *[mask for mask in masks if mask.is_file()][:1]]


def places(names: Iterable[str]) -> tuple[int, int, int | None]:
    """Gives the places of the ids, the bounds and any mask among the names of a shard's files."""
    listed = list(names)
    bounds = next(n for n, name in enumerate(listed) if name.endswith(BOUNDS))
    ids = listed.index(listed[bounds].removesuffix(BOUNDS) + IDS)
    return ids, bounds, next((n for n in range(len(listed)) if n not in (ids, bounds)), None)


def read_offsets(content: Any, path: str) -> Array:
    """Parses a .csv.gz file into each row's start and the last one's end.

    Dolma writes more fields on each line, which are ignored.
    """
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
    """Works out the type of the ids from their size. Raises DamagedFileError if none fits."""
    for dtype in ("uint32", "uint16", "uint8", "uint64"):
        if size == int(tokens) * np.dtype(dtype).itemsize:
            return dtype
    problem = f"it has {size:,} bytes, and its {BOUNDS} describes {tokens:,} tokens"
    raise DamagedFileError.at(path, problem)


def _bounds_file(offsets: Array) -> bytes:
    """Makes the .csv.gz file. Its header has no time, so the same rows give the same bytes."""
    table, content = pa.table({"start": offsets[:-1], "end": offsets[1:]}), io.BytesIO()
    with gzip.GzipFile(fileobj=content, mode="wb", compresslevel=1, mtime=0) as file:
        pyarrow.csv.write_csv(table, file, pyarrow.csv.WriteOptions(include_header=False))
    return content.getvalue()


def _apart(columns: Sequence[Column]) -> tuple[list[Column], Column | None]:
    """Parts the labels from the other columns. A lone column always counts as the ids."""
    labels = next(iter(with_role(columns, LABELS)), None) if len(columns) > 1 else None
    return [column for column in columns if column is not labels], labels


class _Labelled(Reader):
    """Wraps the reader of the ids and the mask, and turns the mask back into labels."""

    def __init__(self, stored: Reader, ids: Column, labels: Column) -> None:
        self._stored, self._ids, self._labels = stored, ids, labels
        self.rows = stored.rows

    def sizes(self) -> Array:
        grown = np.dtype(self._labels.dtype).itemsize - 1
        return self._stored.sizes() + grown * self.lengths_of(self._ids.name)

    def lengths_of(self, column: str) -> Array:
        return self._stored.lengths_of(column)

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
