"""All the tokens of a data set as one running text."""

from bisect import bisect_right
from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

from trainshards.catalog.dataset import Dataset
from trainshards.catalog.opening import find_shards
from trainshards.catalog.shard import StoredShard
from trainshards.core.arrays import Array, Ragged, RaggedBuilder, is_list, narrowed, offsets_of
from trainshards.core.columns import TOKENS, columns_of, with_role
from trainshards.core.conventions import with_usual_roles
from trainshards.core.errors import JobError, UsageError
from trainshards.formats.bin import BinReader
from trainshards.formats.megatron import MegatronReader
from trainshards.formats.streams import StreamReader
from trainshards.storage.locations import PathLike


class Corpus:
    """The formats with .bin files are mapped. All else is read into memory, at its narrowest.

    Args:
        path: An output folder, the prefix of a pair, or LoRA's lines of `tokens` and `num_words`;
            or what `trainshards.open` or `trainshards.mix` gave.
        split: The split of an output folder.

    Attributes:
        length: The number of tokens.
        num_words: The number of words, where the files record it, and else 0.
    """

    def __init__(self, path: Dataset | PathLike, split: str = "train") -> None:
        self.num_words = 0
        self._origin: tuple[Dataset | PathLike, str] | None = path, split
        if isinstance(path, Dataset):
            self._hold([_ids_of(path)])
        else:
            shards = find_shards(path, split, None)[0]
            self._hold([part for shard in shards for part in self._read(shard)])

    @classmethod
    def of_ids(cls, ids: npt.ArrayLike) -> "Corpus":
        """Wraps ids that are in memory. Raises UsageError unless they are flat integers."""
        tokens = np.asarray(ids)
        if tokens.ndim != 1 or tokens.dtype.kind not in "iu":
            raise UsageError("data must be a Corpus or one list of token ids")
        corpus = cls.__new__(cls)
        corpus.num_words, corpus._origin = 0, None
        corpus._hold([np.ascontiguousarray(tokens)])
        return corpus

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process maps the files again, and is not sent their tokens."""
        return (Corpus, self._origin) if self._origin else (Corpus.of_ids, (self._parts[0],))

    @property
    def tokens(self) -> Array:
        """All of them, as int64."""
        joined = self._parts[0] if len(self._parts) == 1 else np.concatenate(self._parts)
        return joined.astype(np.int64, copy=False)

    def get_tokens(self, offset: int, count: int) -> Array:
        """Copies a run of tokens as int64, across shards. At the end there may be fewer."""
        pieces = [np.empty(0, np.int64)]
        part = bisect_right(self._starts, offset) - 1
        while count > 0 and 0 <= part < len(self._parts):
            pieces.append(self._parts[part][offset - self._starts[part] :][:count])
            offset, count, part = offset + len(pieces[-1]), count - len(pieces[-1]), part + 1
        return np.concatenate(pieces)

    def lanes(self, first: int, count: int, step: int, width: int) -> Array:
        """`width` tokens from each of `count` places that lie `step` apart."""
        if len(self._parts) > 1:
            return np.stack([self.get_tokens(first + lane * step, width) for lane in range(count)])
        tokens = self._parts[0]
        size = tokens.itemsize
        return np.ndarray(
            (count, width), tokens.dtype, tokens.data, first * size, (step * size, size)
        )

    def _hold(self, parts: list[Array]) -> None:
        self._parts = parts or [np.empty(0, np.int64)]
        self._starts: list[int] = offsets_of([len(part) for part in self._parts]).tolist()
        self.length = self._starts[-1]

    def _read(self, shard: StoredShard) -> Iterator[Array]:
        reader = shard.open()
        if isinstance(reader, BinReader):
            self.num_words += int(reader.words.sum())
            yield reader.tokens
        elif isinstance(reader, MegatronReader) and len(reader.pairs) == 1:
            yield from (pair.sequences.values for pair in reader.pairs.values())
        elif isinstance(reader, StreamReader):
            yield reader.sequences.values
        elif reader.rows:
            pieces = []
            for table in reader.tables():
                lists = [field.name for field in table.schema if is_list(field.type)]
                columns = shard.columns or columns_of(with_usual_roles(table.select(lists)))
                if not (ids := with_role(columns, TOKENS)):
                    raise JobError(f"{shard.path} has no column of token ids, such as `input_ids`.")
                pieces.append(narrowed(Ragged.from_arrow(table[ids[0].name]).values))
                if "num_words" in table.column_names:
                    self.num_words += int(table["num_words"].to_numpy().sum())
            yield np.concatenate(pieces)


def _ids_of(dataset: Dataset) -> Array:
    if not (ids := with_role(dataset.schema, TOKENS)):
        raise JobError(f"{dataset.path} has no column of token ids, such as `input_ids`.")
    rows = RaggedBuilder()
    for row in dataset:
        rows.append(row[ids[0].name])
    return rows.finish().values
