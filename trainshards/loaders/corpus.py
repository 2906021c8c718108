"""All the tokens of a data set as one running text."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

from trainshards.catalog.dataset import Dataset
from trainshards.catalog.opening import find_shards
from trainshards.catalog.shard import StoredShard
from trainshards.core.arrays import Array, Ragged, RaggedBuilder, is_list, narrowed, offsets_of
from trainshards.core.columns import TOKENS, Column, columns_of, with_role
from trainshards.core.conventions import with_usual_roles
from trainshards.core.errors import JobError, UsageError
from trainshards.formats.bin import BinReader
from trainshards.formats.token_ranges import MappedTokens
from trainshards.storage.locations import PathLike

_Source = Dataset | list[StoredShard] | Array


class Corpus:
    """All the token ids of a data set as one running text, for `LMOrderedIterator`.

    Given a path, it memory-maps the formats that have `.bin` files, and first copies any that lie
    in an object store to `TMPDIR`. Everything else is read into memory, in the smallest integer
    type that holds the ids.

    Args:
        path: A path as `trainshards.open` takes it, or a data set from `trainshards.open` or
            `trainshards.mix`. The path may also be LoRA's JSON Lines file of `tokens` and
            `num_words`.
        split: The split to read, if `path` is the path of an output folder.

    Attributes:
        length: The number of tokens.
        num_words: The number of words, for a perplexity per word. It is 0 unless `path` is a path
            whose files record it.
    """

    def __init__(self, path: Dataset | PathLike, split: str = "train") -> None:
        self._load(path if isinstance(path, Dataset) else find_shards(path, split, None)[0])

    def _load(self, source: _Source) -> None:
        """Reads or maps the tokens, as a list of arrays that follow one another."""
        self.num_words, self._source = 0, source
        if isinstance(source, Dataset):
            parts = [_ids_of(source)]
        elif isinstance(source, list):
            parts = [part for shard in source for part in self._read(shard)]
        else:
            parts = [source]
        self._parts = parts or [np.empty(0, np.int64)]
        self._starts: list[int] = offsets_of([len(part) for part in self._parts]).tolist()
        self.length = self._starts[-1]

    @classmethod
    def of_ids(cls, ids: npt.ArrayLike) -> "Corpus":
        """Makes a corpus of token ids that are in memory already.

        Args:
            ids: A flat list or array of integers.
        """
        tokens = np.asarray(ids)
        if tokens.ndim != 1 or tokens.dtype.kind not in "iu":
            raise UsageError("data must be a Corpus or one list of token ids")
        return cls._of(np.ascontiguousarray(tokens))

    @classmethod
    def _of(cls, source: _Source) -> "Corpus":
        corpus = cls.__new__(cls)
        corpus._load(source)
        return corpus

    def __reduce__(self) -> tuple[Any, ...]:
        # Another process maps the same shards again, and is not sent their tokens.
        return self._of, (self._source,)

    @property
    def tokens(self) -> Array:
        """All the tokens as one int64 array, which may be a copy that takes 8 bytes for each."""
        joined = self._parts[0] if len(self._parts) == 1 else np.concatenate(self._parts)
        return joined.astype(np.int64, copy=False)

    def get_tokens(self, offset: int, count: int) -> Array:
        """Copies a run of tokens into an int64 array. The run may cross from one shard to the next.

        Args:
            offset: The position of the first token in the corpus.
            count: The number of tokens. The array is shorter if the corpus ends sooner.
        """
        pieces = [np.empty(0, np.int64)]
        part = bisect_right(self._starts, offset) - 1
        while count > 0 and 0 <= part < len(self._parts):
            pieces.append(self._parts[part][offset - self._starts[part] :][:count])
            offset, count, part = offset + len(pieces[-1]), count - len(pieces[-1]), part + 1
        return np.concatenate(pieces)

    def lanes(self, first: int, count: int, step: int, width: int) -> Array:
        """Gives evenly spaced runs of tokens, as an integer array of the shape [count, width].

        The array may be a read-only view of the corpus.

        Args:
            first: The position at which the first run starts.
            count: The number of runs.
            step: The distance in tokens from the start of one run to the start of the next.
            width: The number of tokens in a run. The last run must end within the corpus.
        """
        if len(self._parts) > 1:
            return np.stack([self.get_tokens(first + lane * step, width) for lane in range(count)])
        tokens = self._parts[0]
        size = tokens.itemsize
        # A strided view copies nothing, and NumPy checks that it stays within the buffer.
        return np.ndarray(
            (count, width), tokens.dtype, tokens.data, first * size, (step * size, size)
        )

    def _read(self, shard: StoredShard) -> Iterator[Array]:
        """Yields a shard's tokens, mapped if its format allows, and adds to `num_words`."""
        reader = shard.open()
        if isinstance(reader, BinReader):
            self.num_words += int(reader.words.sum())
        if isinstance(reader, MappedTokens) and len(reader.lists) == 1:
            yield from (rows.values for rows in reader.lists.values())
        elif reader.rows:
            pieces = []
            for table in reader.tables():
                lists = [field.name for field in table.schema if is_list(field.type)]
                columns = shard.columns or columns_of(with_usual_roles(table.select(lists)))
                ids = table[_ids_name(columns, shard.path)]
                pieces.append(narrowed(Ragged.from_arrow(ids).values))
                if "num_words" in table.column_names:
                    self.num_words += int(table["num_words"].to_numpy().sum())
            yield np.concatenate(pieces)


def _ids_of(dataset: Dataset) -> Array:
    name, rows = _ids_name(dataset.schema, dataset.path), RaggedBuilder()
    for row in dataset:
        rows.append(row[name])
    return rows.finish().values


def _ids_name(columns: Iterable[Column], path: str) -> str:
    if not (ids := with_role(columns, TOKENS)):
        raise JobError(f"{path} has no column of token ids, such as `input_ids`.")
    return ids[0].name
