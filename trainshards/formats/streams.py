"""All tokens back to back in one .bin file, as nanoGPT and llm.c read them.

Neither knows rows, so their lengths go into a file beside it, which those trainers ignore.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from trainshards.core.arrays import Array, Ragged, holds, offsets_of
from trainshards.core.columns import Column
from trainshards.core.errors import DamagedFileError, JobError
from trainshards.core.stats import TableStats
from trainshards.formats.base import Format, Reader, Shard, slices, without_lengths
from trainshards.formats.shard_files import ShardFolder
from trainshards.formats.token_ranges import MappedTokens, TokenFile, TokenRanges, only_column
from trainshards.storage import mapped
from trainshards.storage.cached_file import CachedFile

LENGTHS = ".lengths"
NANOGPT_SPLITS = {"train": "train", "val": "validation", "test": "test"}  # by the file's stem

_LLMC_HEADER_BYTES = 1024
_LLMC_MARKS = {"uint16": (20240520, 1), "uint32": (20240801, 7)}  # magic and version
_FOREIGN_ROW = 2**20


class _Stream(Format):
    holds_only_ids = True
    is_running_text = True
    dtype = "uint16"
    header_bytes = 0

    def columns_among(self, columns: Sequence[Column]) -> list[Column]:
        return without_lengths(super().columns_among(columns))

    def check(self, stats: TableStats) -> None:
        entry = self.require_one_token_list(stats.by_column)
        if not holds(dtype := self._token_type(stats), entry.low, entry.high):
            raise JobError(
                f"The format {self.name} holds {dtype} here, and column {entry.column.name!r} has "
                f"ids from {entry.low:,} to {entry.high:,}.\n"
                "Choose a tokenizer with a smaller vocabulary, or another format, such as megatron."
            )

    def write(self, folder: ShardFolder, shard: Shard, tables: Iterable[pa.Table]) -> None:
        dtype, (column,), count = self._token_type(shard.stats), shard.stats.columns, 0
        with (
            folder.create(f"{shard.stem}.bin") as data,
            folder.create(shard.stem + LENGTHS) as lengths,
        ):
            data.seek(self.header_bytes)
            for table in tables:
                for batch in slices(table, 2**20):
                    rows = Ragged.from_arrow(batch[column.name])
                    data.write(np.ascontiguousarray(rows.values, dtype))
                    lengths.write(rows.lengths.astype("<u4"))
                    count += len(rows.values)
            if self.header_bytes:
                data.seek(0)
                data.write(self._header(dtype, count))

    def stream(
        self, files: Sequence[CachedFile], columns: Sequence[Column] | None
    ) -> Reader | None:
        if len(files) < 2 or not columns:
            return None
        data, lengths = files
        head = data.read([range(min(self.header_bytes, data.file.size))], kept=True)[0]
        rows = np.frombuffer(lengths.read_index(), "<u4")
        tokens = TokenFile.of(data, llmc_type(head) or "uint16", rows, self.header_bytes)
        return TokenRanges({columns[0]: tokens})

    def _token_type(self, stats: TableStats) -> str:
        return self.dtype

    def _header(self, dtype: str, count: int) -> bytes:
        return b""


class NanoGPT(_Stream):
    """One file of uint16 for each split, without a header. They lie side by side."""

    name = "nanogpt"
    has_one_file_per_split = True

    def stem_of(self, split: str) -> str:
        """nanoGPT opens train.bin and val.bin."""
        return next((stem for stem, own in NANOGPT_SPLITS.items() if own == split), split)

    def open(self, files: Sequence[Path], columns: Sequence[Column] | None = None) -> Reader:
        """Without a schema, the column is named `input_ids`."""
        if len(data := mapped(files[0])) % 2:
            raise DamagedFileError.at(str(files[0]), "it ends in the middle of a token")
        return _StreamReader(data.view("<u2"), files, columns)


@dataclass(frozen=True)
class LlmC(_Stream):
    """A header of 256 int32, and then uint16 as for GPT-2, or uint32 as for Llama 3.

    With `dtype` "auto", the ids decide.
    """

    dtype: str = "auto"

    name = "llmc"
    header_bytes = _LLMC_HEADER_BYTES

    def for_vocabulary(self, size: int) -> "LlmC":
        """A trainer takes only one of the two types, whichever ids happen to occur."""
        return LlmC("uint32") if size > 2**16 else self

    def like(self, shard: BinaryIO) -> "LlmC":
        """All files of a data set have one type."""
        return LlmC(llmc_type(shard.read(8)) or self.dtype)

    def open(self, files: Sequence[Path], columns: Sequence[Column] | None = None) -> Reader:
        """Raises DamagedFileError if the header's count disagrees with the file's size."""
        data = mapped(files[0])
        if len(data) < self.header_bytes or not (dtype := llmc_type(data[:8].tobytes())):
            raise DamagedFileError.at(str(files[0]), "it lacks llm.c's header", 0)
        expected = self.header_bytes + int(data[8:12].view("<i4")[0]) * np.dtype(dtype).itemsize
        if len(data) != expected:
            problem = f"it has {len(data):,} bytes, and its header describes {expected:,}"
            raise DamagedFileError.at(str(files[0]), problem)
        return _StreamReader(
            data[self.header_bytes :].view(dtype), files, columns, self.header_bytes
        )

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
    """The type of the tokens, if a file that starts so is llm.c's."""
    marks = {np.array(mark, "<i4").tobytes(): dtype for dtype, mark in _LLMC_MARKS.items()}
    return marks.get(head[:8])


def may_be_uint16(head: bytes) -> bool:
    """Wider ids, such as LoRA's, are zero in nearly all of their upper halves."""
    halves = np.frombuffer(head, "<u2", len(head) // 2)[1::2]
    return len(halves) < 2 or bool((halves > 3).any())


class _StreamReader(MappedTokens):
    """Another tool's file has no lengths beside it, and is cut into long rows."""

    def __init__(
        self,
        tokens: Array,
        files: Sequence[Path],
        columns: Sequence[Column] | None,
        header_bytes: int = 0,
    ) -> None:
        if len(files) == 1:
            offsets = np.append(np.arange(0, len(tokens), _FOREIGN_ROW), len(tokens))
            if len(offsets) > 2:
                self.notices = [f"records no rows, so each {_FOREIGN_ROW:,} tokens became one."]
        else:
            stored = mapped(files[1])
            offsets = offsets_of(stored[: len(stored) // 4 * 4].view("<u4"))
            if offsets[-1] != len(tokens):
                problem = f"it has {len(tokens):,} tokens, and {files[1].name} {offsets[-1]:,}"
                raise DamagedFileError.at(str(files[0]), problem)
        super().__init__(
            {only_column(columns): Ragged(tokens, offsets)}, [str(files[0])], header_bytes
        )
