"""Megatron's pair of .bin and .idx files, one pair for each column."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from trainshards.core.arrays import Array, Ragged, holds, offsets_of
from trainshards.core.columns import SEQ_LENGTHS_COLUMN, Column
from trainshards.core.errors import DamagedFileError, JobError
from trainshards.core.stats import TableStats
from trainshards.formats.base import Format, Reader, Shard, slices, without_lengths
from trainshards.formats.megatron_index import Index, read_index, write_index
from trainshards.formats.shard_files import ShardFolder
from trainshards.formats.token_ranges import MappedTokens, TokenFile, TokenRanges, only_column
from trainshards.storage import mapped
from trainshards.storage.cached_file import CachedFile

_SMALL_VOCABULARY = 65500  # where Megatron stops using uint16


@dataclass(frozen=True)
class Megatron(Format):
    """With `dtype` "auto", the data decides among uint16, int32 and int64."""

    dtype: str = "auto"

    name = "megatron"
    holds_only_ids = True
    ending = "_{}"  # of the name of a column's pair

    def columns_among(self, columns: Sequence[Column]) -> list[Column]:
        """Beside padded rows, a pair for `seq_lengths` would rename and widen that of the ids."""
        taken = super().columns_among(columns)
        is_padded = any(column.pad is not None for column in taken)
        return without_lengths(taken) if is_padded and SEQ_LENGTHS_COLUMN in taken else taken

    def check(self, stats: TableStats) -> None:
        """Requires lists of integers that fit `dtype`, and names that can go into file names."""
        self.require_token_lists(stats.by_column)
        for entry in stats.by_column:
            if len(stats.by_column) > 1 and not entry.column.name.isidentifier():
                raise JobError(f"A Megatron file cannot be named after {entry.column.name!r}.")
            if not holds(self._token_type(stats), entry.low, entry.high):
                raise JobError(
                    f"Column {entry.column.name!r} has values from {entry.low} to {entry.high}, "
                    f"which `megatron_dtype` {self.dtype} cannot hold."
                )

    def _token_type(self, stats: TableStats) -> str:
        if self.dtype != "auto":
            return self.dtype
        low = min(entry.low for entry in stats.by_column)
        high = max(entry.high for entry in stats.by_column)
        if len(stats.by_column) == 1 and low >= 0 and high < _SMALL_VOCABULARY:
            return "uint16"
        return "int32" if holds("int32", low, high) else "int64"

    def write(self, folder: ShardFolder, shard: Shard, tables: Iterable[pa.Table]) -> None:
        """Each row is one document. With several columns, a pair is named `STEM_COLUMN`."""
        dtype = np.dtype(self._token_type(shard.stats))
        names = [column.name for column in shard.stats.columns]
        stems = {n: shard.stem + (self.ending.format(n) if len(names) > 1 else "") for n in names}
        lengths: dict[str, list[Array]] = {name: [] for name in names}
        with ExitStack() as stack:
            files = {
                name: stack.enter_context(folder.create(f"{stems[name]}.bin")) for name in names
            }
            for table in tables:
                for batch in slices(table, 2**20):
                    for name in names:
                        rows = Ragged.from_arrow(batch[name])
                        files[name].write(np.ascontiguousarray(rows.values, dtype))
                        lengths[name].append(rows.lengths.astype("<i4"))
        for name in names:
            with folder.create(f"{stems[name]}.idx") as file:
                write_index(file, np.concatenate(lengths[name]), dtype)

    def open(self, files: Sequence[Path], columns: Sequence[Column] | None = None) -> Reader:
        """Raises JobError if there are several pairs and no schema to name their columns."""
        return MegatronReader(self._stems(files, columns))

    def stream(self, files: Sequence[CachedFile], columns: Sequence[Column] | None) -> Reader:
        """Fetches the indexes whole."""
        by_name, pairs = {one.file.name: one for one in files}, {}
        for column, stem in self._stems(list(map(Path, by_name)), columns).items():
            listing = by_name[f"{stem}.idx"]
            index = read_index(listing.file.path, np.frombuffer(listing.read_index(), np.uint8))
            pairs[column] = TokenFile.of(by_name[f"{stem}.bin"], index.dtype, index.lengths)
        return TokenRanges(pairs)

    def _stems(self, files: Sequence[Path], columns: Sequence[Column] | None) -> dict[Column, Path]:
        stems = sorted({file.with_suffix("") for file in files})
        if len(stems) == 1:
            return {only_column(columns): stems[0]}
        if not columns:
            raise JobError(f"Several pairs are one shard only by a manifest: {stems[0]}, ...")
        for ending in (self.ending, MindSpeedPairs.ending):
            prefix = min(stems).name.removesuffix(min(ending.format(c.name) for c in columns))
            named = {c: stems[0].with_name(prefix + ending.format(c.name)) for c in columns}
            if set(named.values()) <= set(stems):
                return named
        raise DamagedFileError.at(str(stems[0]), "its shard lacks the pair of a column")


class MindSpeedPairs(Megatron):
    """The same files, under the names that MindSpeed-LLM's fine-tuning looks for."""

    ending = "_packed_{}_document"
    prefers_one_shard = True


class MegatronReader(MappedTokens):
    """A row is a sequence.

    Attributes:
        has_long_documents: Whether some document has several sequences, and so several rows.
    """

    def __init__(self, stems: dict[Column, Path]) -> None:
        indexes, lists = zip(*map(_open_pair, stems.values()), strict=True)
        paths = [f"{stem}.bin" for stem in stems.values()]
        super().__init__(dict(zip(stems, lists, strict=True)), paths)
        self._documents, self._paths = indexes[0].documents, paths
        self.has_long_documents = len(self._documents) <= self.rows
        if any(index.has_modes for index in indexes):
            self.notices = ["is multimodal. The mode of each sequence was not read."]

    def by_documents(self) -> Reader:
        """Gives a reader whose rows are whole documents, with their sequences joined."""
        firsts = np.unique(np.append(self._documents, [0, self.rows]))
        if firsts[0] < 0 or firsts[-1] > self.rows:
            raise DamagedFileError.at(self._paths[0], "its index has documents that it lacks")
        joined = {c: Ragged(rows.values, rows.offsets[firsts]) for c, rows in self.lists.items()}
        return MappedTokens(joined, self._paths)


def _open_pair(stem: Path) -> tuple[Index, Ragged]:
    listing, data = Path(f"{stem}.idx"), mapped(Path(f"{stem}.bin"))
    index = read_index(listing, mapped(listing))
    offsets = offsets_of(index.lengths)
    if len(data) != (expected := offsets[-1] * index.dtype.itemsize):
        problem = f"it has {len(data):,} bytes, and its index describes {expected:,}"
        raise DamagedFileError.at(f"{stem}.bin", problem)
    return index, Ragged(data.view(index.dtype), offsets)
