"""All tokens back to back in one .bin file, as nanoGPT and llm.c read them.

Neither knows rows, so their lengths go into a file beside it, which those trainers ignore.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from trainshards.core.arrays import Ragged, offsets_of
from trainshards.core.columns import Column
from trainshards.core.display import one_line
from trainshards.core.errors import DamagedFileError, JobError
from trainshards.core.stats import TableStats
from trainshards.formats.base import (
    FileGroup,
    Reader,
    Shard,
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
from trainshards.storage import mapped
from trainshards.storage.cached_file import CachedFile
from trainshards.storage.files import InputFile

LENGTHS = ".lengths"
NANOGPT_SPLITS = {"train": "train", "val": "validation", "test": "test"}  # by the file's stem

_LLMC_MARKS = {"uint16": (20240520, 1), "uint32": (20240801, 7)}  # magic and version
_FOREIGN_ROW = 2**20


class _Stream(TokenFormat):
    is_running_text = True
    dtype = "uint16"
    header_bytes = 0

    def check(self, stats: TableStats) -> None:
        super().check(stats)
        self.require_fit(stats.by_column[0], self._token_type(stats))

    def write(self, folder: ShardFolder, shard: Shard, tables: Iterable[pa.Table]) -> None:
        dtype, (column,), count = self._token_type(shard.stats), shard.stats.columns, 0
        with (
            folder.create(f"{shard.stem}.bin") as data,
            folder.create(shard.stem + LENGTHS) as lengths,
        ):
            data.seek(self.header_bytes)
            for batch in batches_of(tables):
                rows = Ragged.from_arrow(batch[column.name])
                data.write(np.ascontiguousarray(rows.values, dtype))
                lengths.write(rows.lengths.astype("<u4"))
                count += len(rows.values)
            if self.header_bytes:
                data.seek(0)
                data.write(self._header(dtype, count))

    def open(self, files: Sequence[Stored], columns: Sequence[Column] | None = None) -> Reader:
        data, dtype = files[0], self._stored_type(files[0])
        count, rest = divmod(size_of(data) - self.header_bytes, np.dtype(dtype).itemsize)
        if rest:
            raise DamagedFileError.at(path_of(data), "it ends in the middle of a token")
        if len(files) > 1:
            lengths = index_in(files[1])
            offsets = offsets_of(lengths[: len(lengths) // 4 * 4].view("<u4"))
        else:  # another tool's file has no lengths beside it, so it is cut into long rows
            offsets = np.append(np.arange(0, count, _FOREIGN_ROW), count)
        tokens = TokenFile(data, dtype, offsets, f"its {LENGTHS}", self.header_bytes)
        reader = token_reader({only_column(columns): tokens})
        if len(files) == 1 and reader.rows > 1:
            reader.notices = [f"records no rows, so each {_FOREIGN_ROW:,} tokens became one."]
        return reader

    def stream(
        self, files: Sequence[CachedFile], columns: Sequence[Column] | None
    ) -> Reader | None:
        return self.open(files, columns) if len(files) > 1 and columns else None

    def group(self, files: Sequence[InputFile]) -> dict[InputFile, list[FileGroup]]:
        groups = {}
        for file in files:
            stem = file.name.removesuffix(".bin")
            lengths = file.location.parent / (stem + LENGTHS)
            own = (file, InputFile.at(lengths)) if lengths.is_file() else (file,)
            split = NANOGPT_SPLITS[stem] if self.has_one_file_per_split else "train"
            groups[file] = [FileGroup(own, split)]
        return groups

    def _stored_type(self, file: Stored) -> str:
        return self.dtype

    def _token_type(self, stats: TableStats) -> str:
        return self.dtype

    def _header(self, dtype: str, count: int) -> bytes:
        return b""


class NanoGPT(_Stream):
    """One file of uint16 for each split, without a header. They lie side by side."""

    name = "nanogpt"
    has_one_file_per_split = True

    def stem_of(self, split: str) -> str:
        """Names the files train.bin and val.bin, which nanoGPT opens."""
        return next((stem for stem, own in NANOGPT_SPLITS.items() if own == split), split)

    def is_likely(self, file: InputFile, head: bytes) -> bool:
        """Goes by the name. Raises JobError for any other .bin file that no format has claimed."""
        if not file.name.endswith(".bin"):
            return False
        if file.name.removesuffix(".bin") in NANOGPT_SPLITS and _may_be_uint16(head[:4096]):
            return True
        raise JobError(
            f"{one_line(file.path)} has neither Megatron's .idx nor LoRA's .info beside it, nor "
            "llm.c's header.\n"
            "nanoGPT's files are read if they hold uint16, and are named train.bin or val.bin."
        )


@dataclass(frozen=True)
class LlmC(_Stream):
    """A header of 256 int32, and then uint16 as for GPT-2, or uint32 as for Llama 3.

    With `dtype` "auto", the ids decide.
    """

    dtype: str = "auto"

    name = "llmc"
    header_bytes = 1024

    def for_vocabulary(self, size: int) -> "LlmC":
        """Chooses the type by the vocabulary, since a trainer takes only one of the two."""
        return LlmC("uint32") if size > 2**16 else self

    def like(self, shard: BinaryIO) -> "LlmC":
        """Takes the earlier shard's type, since all files of a data set must have the same."""
        return LlmC(llmc_type(shard.read(8)) or self.dtype)

    def recognizes(self, head: bytes) -> bool:
        """Looks for the magic number and the version."""
        return bool(llmc_type(head))

    def _stored_type(self, file: Stored) -> str:
        """Reads the header. Raises DamagedFileError if its count disagrees with the file's size."""
        size = size_of(file)
        if size < self.header_bytes:
            head = b""
        elif isinstance(file, Path):
            head = bytes(mapped(file)[:12])
        else:
            head = bytes(file.read([range(12)], kept=True)[0])
        if not (dtype := llmc_type(head)):
            raise DamagedFileError.at(path_of(file), "it lacks llm.c's header", 0)
        expected = self.header_bytes + int.from_bytes(head[8:], "little") * np.dtype(dtype).itemsize
        if size != expected:
            problem = f"it has {size:,} bytes, and its header describes {expected:,}"
            raise DamagedFileError.at(path_of(file), problem)
        return dtype

    def _token_type(self, stats: TableStats) -> str:
        if self.dtype != "auto":
            return self.dtype
        return "uint16" if stats.by_column[0].high < 2**16 else "uint32"

    def _header(self, dtype: str, count: int) -> bytes:
        if count >= 2**31:
            raise JobError(f"llm.c cannot count a shard's {count:,} tokens. Raise `num_shards`.")
        fields = np.array([*_LLMC_MARKS[dtype], count], "<i4")
        return fields.tobytes().ljust(self.header_bytes, b"\0")


def llmc_type(head: bytes) -> str | None:
    """Reads the type of the tokens from a file's start. None means that it is not llm.c's."""
    marks = {np.array(mark, "<i4").tobytes(): dtype for dtype, mark in _LLMC_MARKS.items()}
    return marks.get(head[:8])


def _may_be_uint16(head: bytes) -> bool:
    """Tells uint16 from wider ids, such as LoRA's, whose upper halves are nearly all zero."""
    halves = np.frombuffer(head, "<u2", len(head) // 2)[1::2]
    return len(halves) < 2 or bool((halves > 3).any())
