"""LoRA's corpus: int64 tokens in .bin, and a JSON line for each document in .info."""

import io
import json
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from trainshards.core.arrays import Array, Ragged, offsets_of
from trainshards.core.columns import Column, auxiliary, with_columns
from trainshards.core.errors import DamagedFileError
from trainshards.formats.base import (
    Reader,
    Shard,
    batches_of,
)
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

BOOK, NUM_WORDS = auxiliary("book", "string"), auxiliary("num_words", "int64")


class Bin(TokenFormat):
    """Holds one column of ids, with each document's book and word count in the .info file."""

    name = "bin"
    suffixes = (".bin", ".info")
    prefers_one_shard = True
    auxiliary = (BOOK, NUM_WORDS)

    def write(self, folder: ShardFolder, shard: Shard, tables: Iterable[pa.Table]) -> None:
        """Writes the pair of files. Rows without a book or word count get an empty name and 0."""
        held = shard.stats.columns
        column = next(one.name for one in held if not one.is_auxiliary)
        with (
            folder.create(f"{shard.stem}.bin") as data,
            folder.create(f"{shard.stem}.info") as info,
        ):
            for batch in batches_of(tables, 2**18):
                rows = Ragged.from_arrow(batch[column])
                data.write(np.ascontiguousarray(rows.values, "<i8"))
                books = batch[BOOK.name].to_pylist() if BOOK in held else [""] * len(batch)
                words = batch[NUM_WORDS.name].to_pylist() if NUM_WORDS in held else [0] * len(batch)
                lines = (
                    f'{{"book": {json.dumps(book)}, "num_subtokens": {n}, "num_words": {w}}}\n'
                    for book, n, w in zip(books, rows.lengths.tolist(), words, strict=True)
                )
                info.write("".join(lines).encode())

    def open(self, files: Sequence[Stored], columns: Sequence[Column] | None = None) -> Reader:
        """Reads the .info file whole. Without a schema, the column is named `input_ids`."""
        data, info = files
        books, lengths, words = _read_info(io.BytesIO(index_in(info).data), path_of(info))
        tokens = {only_column(columns): TokenFile(data, "<i8", offsets_of(lengths), "its .info")}
        return BinReader(tokens, books, words) if isinstance(data, Path) else token_reader(tokens)

    stream = open


def _read_info(lines: Iterable[bytes], path: str) -> tuple[list[bytes], Array, Array]:
    """Parses an .info file into each document's book, number of tokens and number of words."""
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
    """Reads a local pair of files. `words` has the number of words in each document."""

    def __init__(self, files: dict[Column, TokenFile], books: list[bytes], words: Array) -> None:
        super().__init__(files)
        self._books, self.words = pa.array(books, pa.large_string()), words

    def take(self, indices: Array) -> pa.Table:
        """Adds the book and the word count as auxiliary columns, which `cells` leaves out."""
        facts = {BOOK: self._books.take(indices), NUM_WORDS: pa.array(self.words[indices])}
        return with_columns(super().take(indices), facts)
