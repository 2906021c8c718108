"""Megatron's pair of .bin and .idx files, one pair for each column."""

import functools
import re
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from trainshards import storage
from trainshards.core.arrays import Array, Ragged, holds, offsets_of
from trainshards.core.columns import RAGGED, SEQ_LENGTHS_COLUMN, Column
from trainshards.core.errors import DamagedFileError, JobError
from trainshards.core.stats import TableStats
from trainshards.formats.base import (
    FileGroup,
    Reader,
    Shard,
    batches_of,
    without_lengths,
)
from trainshards.formats.megatron_index import Index, read_index, write_index
from trainshards.formats.shard_files import ShardFolder
from trainshards.formats.token_ranges import (
    MappedTokens,
    Stored,
    TokenFile,
    TokenFormat,
    index_in,
    only_column,
    path_of,
    token_reader,
)
from trainshards.storage.files import InputFile
from trainshards.storage.locations import Location, locate

_SMALL_VOCABULARY = 65500  # where Megatron stops using uint16
_OUR_PREFIX = re.compile(r"part-(added-\d+-)?\d+-of-\d+")


@dataclass(frozen=True)
class Megatron(TokenFormat):
    """Holds lists of integers. With `dtype` "auto", the ids choose uint16, int32 or int64."""

    dtype: str = "auto"

    name = "megatron"
    writes_early = True
    suffixes = (".bin", ".idx")
    splits_documents = True
    ending = "_{}"  # of the name of a column's pair

    def columns_among(self, columns: Sequence[Column]) -> list[Column]:
        """Leaves out `seq_lengths` beside padded ids, whose pair it would rename and widen."""
        taken = [column for column in columns if self.takes(column)]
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

    def settled(self, stats: TableStats, usual_size: int) -> "Megatron":
        """Fixes the type of the ids."""
        return replace(self, dtype=self._token_type(stats))

    def _token_type(self, stats: TableStats) -> str:
        if self.dtype != "auto":
            return self.dtype
        low = min(entry.low for entry in stats.by_column)
        high = max(entry.high for entry in stats.by_column)
        if len(stats.by_column) == 1 and low >= 0 and high < _SMALL_VOCABULARY:
            return "uint16"
        return "int32" if holds("int32", low, high) else "int64"

    def write(self, folder: ShardFolder, shard: Shard, tables: Iterable[pa.Table]) -> None:
        """Writes each row as one document. With several columns, a pair is named `STEM_COLUMN`."""
        dtype = np.dtype(self._token_type(shard.stats))
        names = [column.name for column in shard.stats.columns]
        stems = {n: shard.stem + (self.ending.format(n) if len(names) > 1 else "") for n in names}
        lengths: dict[str, list[Array]] = {name: [] for name in names}
        with ExitStack() as stack:
            files = {
                name: stack.enter_context(folder.create(f"{stems[name]}.bin")) for name in names
            }
            for batch in batches_of(tables):
                for name in names:
                    rows = Ragged.from_arrow(batch[name])
                    files[name].write(np.ascontiguousarray(rows.values, dtype))
                    lengths[name].append(rows.lengths.astype("<i4"))
        for name in names:
            with folder.create(f"{stems[name]}.idx") as file:
                write_index(file, lengths[name], dtype)

    def open(self, files: Sequence[Stored], columns: Sequence[Column] | None = None) -> Reader:
        """Opens a pair for each column. Several pairs need a schema to name their columns."""
        by_path = {path_of(file): file for file in files}
        indexes, tokens = [], {}
        for column, stem in self._stems(by_path, columns).items():
            index = read_index(f"{stem}.idx", index_in(by_path[f"{stem}.idx"]))
            indexes.append(index)
            tokens[column] = TokenFile(
                by_path[f"{stem}.bin"], index.dtype, offsets_of(index.lengths)
            )
        if isinstance(files[0], Path):
            return _MegatronReader(tokens, indexes)
        return token_reader(tokens)

    stream = open

    def file_for(self, prefix: str) -> str | None:
        """Also takes the PREFIX of several pairs that are named PREFIX_COLUMN."""
        if found := super().file_for(prefix):
            return found
        columns = _columns_after(locate(prefix).name, _stems_in(locate(f"{prefix}.bin").parent))
        return f"{prefix}_{columns[0]}.bin" if columns else None

    def group(self, files: Sequence[InputFile]) -> dict[InputFile, list[FileGroup]]:
        """Takes the pairs that are named PREFIX_COLUMN for the columns of one shard."""
        stems_in, groups = functools.cache(_stems_in), {}
        for file in files:
            folder, stem = file.location.parent, file.name.rpartition(".")[0]
            stems, columns = [stem], None
            for cut in reversed(list(re.finditer("_", stem))):
                prefix, own = stem[: cut.start()], stem[cut.end() :]
                names = _columns_after(prefix, stems_in(folder))
                # A pair that the user named in full is taken alone, unless it is the first.
                if len(names) > 1 and own in (names[:1] if file.named else names):
                    stems = [f"{prefix}_{name}" for name in names]
                    columns = tuple(Column(name, "int64", RAGGED) for name in names)
                    break
            paths = (folder / (one + suffix) for one in stems for suffix in self.suffixes)
            groups[file] = [FileGroup(tuple(map(InputFile.at, paths)), columns=columns)]
        return groups

    def _stems(self, paths: Iterable[str], columns: Sequence[Column] | None) -> dict[Column, str]:
        """Finds each column's pair among a shard's files, and gives its path without extension."""
        stems = sorted({path.rpartition(".")[0] for path in paths})
        if len(stems) == 1:
            return {only_column(columns): stems[0]}
        if not columns:
            raise JobError(f"Several pairs are one shard only by a manifest: {stems[0]}, ...")
        for ending in (self.ending, MindSpeedPairs.ending):
            prefix = stems[0].removesuffix(min(ending.format(c.name) for c in columns))
            named = {c: prefix + ending.format(c.name) for c in columns}
            if set(named.values()) <= set(stems):
                return named
        raise DamagedFileError.at(stems[0], "its shard lacks the pair of a column")


class MindSpeedPairs(Megatron):
    """The same files, under the names that MindSpeed-LLM's fine-tuning looks for."""

    ending = "_packed_{}_document"
    prefers_one_shard = True


class _MegatronReader(MappedTokens):
    """Reads local pairs. A row is a sequence, and a document may have several of those."""

    def __init__(self, files: dict[Column, TokenFile], indexes: list[Index]) -> None:
        super().__init__(files)
        self._documents = indexes[0].documents
        self.notices: list[str] = []
        if len(self._documents) <= self.rows:
            self.notices.append("has documents of several sequences. Each sequence is a row.")
        if any(index.has_modes for index in indexes):
            self.notices.append("is multimodal. The mode of each sequence was not read.")

    def by_documents(self) -> Reader:
        firsts = np.unique(np.append(self._documents, [0, self.rows]))
        joined = {}
        for column, one in self.files.items():
            if firsts[0] < 0 or firsts[-1] > self.rows:
                raise DamagedFileError.at(str(one.file), "its index has documents that it lacks")
            joined[column] = one._replace(offsets=one.offsets[firsts])
        return MappedTokens(joined)


def _stems_in(folder: Location) -> list[str]:
    return sorted(one.name[:-4] for one in storage.children(folder) if one.name.endswith(".bin"))


def _columns_after(prefix: str, stems: list[str]) -> list[str]:
    """Lists the COLUMN of each stem PREFIX_COLUMN, with `input_ids` first.

    Such names mean columns only if one of them is `input_ids`, or if the prefix is one of ours.
    """
    names = [stem.removeprefix(f"{prefix}_") for stem in stems if stem.startswith(f"{prefix}_")]
    if "input_ids" not in names and not _OUR_PREFIX.fullmatch(prefix):
        return []
    # PREFIX_val_input_ids shows that all of PREFIX_val_* belong to another shard.
    others = tuple(name.removesuffix("input_ids") for name in names if name.endswith("_input_ids"))
    return sorted((n for n in names if not n.startswith(others)), key=lambda n: n != "input_ids")
