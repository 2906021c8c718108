"""LoRA's corpus: int64 tokens in .bin, and a JSON line for each document in .info."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from trainshards.core.arrays import Array, Ragged, offsets_of
from trainshards.core.columns import (
    Column,
    auxiliary,
    with_columns,
)
from trainshards.core.errors import DamagedFileError
from trainshards.core.stats import TableStats
from trainshards.formats.base import Format, Reader, Shard, slices, without_lengths
from trainshards.formats.shard_files import ShardFolder
from trainshards.formats.token_ranges import MappedTokens, TokenFile, TokenRanges, only_column
from trainshards.storage import mapped
from trainshards.storage.cached_file import CachedFile

BOOK, NUM_WORDS = auxiliary("book", "string"), auxiliary("num_words", "int64")


class Bin(Format):
    """Holds one column of ids, with each document's book and word count in the .info file."""

    name = "bin"
    prefers_one_shard = True
    holds_only_ids = True
    auxiliary = (BOOK, NUM_WORDS)

    def columns_among(self, columns: Sequence[Column]) -> list[Column]:
        """It has no place for the lengths of packed sequences."""
        return without_lengths(super().columns_among(columns))

    def check(self, stats: TableStats) -> None:
        """Raises JobError unless there is exactly one ordinary column, of lists of integers."""
        entries = [entry for entry in stats.by_column if not entry.column.is_auxiliary]
        self.require_one_token_list(entries)

    def write(self, folder: ShardFolder, shard: Shard, tables: Iterable[pa.Table]) -> None:
        """Rows that have no book or word count get an empty name and 0."""
        held = shard.stats.columns
        column = next(one.name for one in held if not one.is_auxiliary)
        with (
            folder.create(f"{shard.stem}.bin") as data,
            folder.create(f"{shard.stem}.info") as info,
        ):
            for table in tables:
                for batch in slices(table, 2**18):
                    rows = Ragged.from_arrow(batch[column])
                    data.write(np.ascontiguousarray(rows.values, "<i8"))
                    books = batch[BOOK.name].to_pylist() if BOOK in held else [""] * len(batch)
                    words = (
                        batch[NUM_WORDS.name].to_pylist() if NUM_WORDS in held else [0] * len(batch)
                    )
                    lines = (
                        f'{{"book": {json.dumps(book)}, "num_subtokens": {n}, "num_words": {w}}}\n'
                        for book, n, w in zip(books, rows.lengths.tolist(), words, strict=True)
                    )
                    info.write("".join(lines).encode())

    def open(self, files: Sequence[Path], columns: Sequence[Column] | None = None) -> "BinReader":
        """Without a schema, the column is named `input_ids`."""
        return BinReader(files[0].with_suffix(""), only_column(columns))

    def stream(self, files: Sequence[CachedFile], columns: Sequence[Column] | None) -> Reader:
        """Fetches the .info file whole."""
        data, info = files
        lengths = _read_info(info.read_index().splitlines(), info.file.path)[1]
        return TokenRanges({only_column(columns): TokenFile.of(data, "<i8", lengths)})


def _read_info(lines: Iterable[bytes], path: str) -> tuple[list[bytes], Array, Array]:
    """Each document's book, tokens and words."""
    books, counts = [], []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            entry = json.loads(line)
            books.append(str(entry["book"]).encode(errors="replace"))
            counts.append((entry["num_subtokens"], entry["num_words"]))
            if not all(type(count) is int and 0 <= count < 2**40 for count in counts[-1]):
                raise ValueError("not a count")
        except (ValueError, TypeError, LookupError, RecursionError) as error:
            problem = f"line {number:,} is not a book with num_subtokens and num_words"
            raise DamagedFileError.at(path, problem) from error
    lengths, words = np.array(counts, np.int64).reshape(-1, 2).T
    return books, lengths, words


class BinReader(MappedTokens):
    """Raises DamagedFileError if the .info file disagrees with the size of the .bin file."""

    def __init__(self, stem: Path, column: Column) -> None:
        data_path, info_path = Path(f"{stem}.bin"), Path(f"{stem}.info")
        with open(info_path, "rb") as info:
            books, lengths, self.words = _read_info(info, str(info_path))
        self._books = pa.array(books, pa.large_string())
        data, offsets = mapped(data_path), offsets_of(lengths)
        if len(data) != 8 * offsets[-1]:
            problem = f"it has {len(data):,} bytes, and its .info describes {8 * offsets[-1]:,}"
            raise DamagedFileError.at(str(data_path), problem)
        super().__init__({column: Ragged(data.view("<i8"), offsets)}, [str(data_path)])

    def take(self, indices: Array) -> pa.Table:
        """Adds the book and the word count as auxiliary columns, which `cells` leaves out."""
        facts = {
            BOOK: self._books.take(indices),
            NUM_WORDS: pa.array(self.words[indices]),
        }
        return with_columns(super().take(indices), facts)
