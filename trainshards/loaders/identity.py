"""Names the data that a saved state belongs to, so that it is never loaded for other rows."""

import hashlib
import json
from collections.abc import Sized
from typing import Any

import numpy as np

from trainshards.catalog.dataset import Dataset
from trainshards.catalog.mixture import Mixture, datasets_of
from trainshards.core.errors import JobError


def wrapped_by(data: Any) -> list[Any]:
    """Gives the data sets within a Subset or a ConcatDataset, without importing PyTorch."""
    if hasattr(data, "indices") and hasattr(data, "dataset"):
        return [data.dataset]
    return list(data.datasets) if hasattr(data, "cumulative_sizes") else []


class DataIdentity:
    """Describes a sampler's data for its state, and checks a saved description against the data.

    The description goes by content, so the data may be moved or copied. For a bare number of rows,
    or a data set of the user's own, it holds only the length.
    """

    def __init__(self, data: int | Sized) -> None:
        self.rows = len(data) if isinstance(data, Sized) else data
        dataset = getattr(data, "shards", data)
        self._dataset = dataset if isinstance(dataset, Dataset) else None
        self._of_wrapper = None
        if self._dataset is None and (parts := wrapped_by(data)):
            indices = hashlib.sha256(np.asarray(getattr(data, "indices", []), np.int64).tobytes())
            described = [DataIdentity(part).describe(len(part)) for part in parts]
            self._of_wrapper = _hashed([described, indices.hexdigest()])
        self._digests: dict[tuple[int, int], str] = {}

    def describe(self, consumed: int) -> dict[str, Any]:
        """Gives the description for a training that has read so many rows."""
        return {"rows": self.rows, "digest": self._digest(self.rows, consumed)}

    def fits(self, saved: dict[str, Any], consumed: int) -> bool:
        """Whether the data is the saved data, with at most some rows appended.

        A mixture may also differ in the part that the training has not reached.
        """
        rows = saved["rows"]
        if self._dataset is None or saved["digest"] is None:
            is_usable = rows == self.rows
        elif isinstance(self._dataset, Mixture):
            # Its length may change during the first epoch, which keeps the mixture's own order.
            is_usable = rows == self.rows or consumed <= min(rows, self.rows)
        else:
            # A wrapper that limits or fills up the rows has no part that stays as it was.
            is_usable = rows == self.rows or rows < self.rows == len(self._dataset)
        if is_usable and saved["digest"] is not None:
            is_usable = self._digest(rows, consumed) in (None, saved["digest"])
        return is_usable

    def check(self, saved: dict[str, Any], consumed: int) -> None:
        """Raises JobError unless the data `fits` the saved description."""
        if not self.fits(saved, consumed):
            name = "the data" if self._dataset is None else self._dataset.path
            raise JobError(
                f"The state was saved for other data ({saved['rows']:,} rows) than {name} "
                f"({self.rows:,} rows), so resuming would repeat and skip rows.\n"
                "Use the data that the training began with, or start a new order without the state."
            )

    def _digest(self, rows: int, consumed: int) -> str | None:
        """Digests what must not change once `consumed` rows of the first `rows` are read."""
        dataset = self._dataset
        if dataset is None:
            return self._of_wrapper
        if not isinstance(dataset, Mixture):
            return self._digest_of_start(dataset, rows)
        # Each source gives its rows in a seeded order, so these counts tell which rows were read.
        counts = dataset._counts(min(consumed, rows)).tolist()
        read = [
            (self._digest_of_start(source, len(source)), int(seed), count)
            for source, seed, count in zip(
                datasets_of(dataset), dataset._seeds, counts, strict=True
            )
            if count
        ]
        blocks = [dataset._block_size, dataset._lanes] if dataset._block_size else []
        return _hashed([dataset.shares_of, read, *blocks])

    def _digest_of_start(self, dataset: Dataset, rows: int) -> str:
        """Digests the shards that hold the first `rows` rows, which appending does not touch."""
        key = id(dataset), rows
        if key not in self._digests:
            starts = zip(dataset._shards, dataset._starts, strict=False)
            shards = [shard for shard, start in starts if start < rows]
            facts: list[Any] = [(s.checksums, [file.size for file in s.files]) for s in shards]
            if not all(shard.checksums for shard in shards):
                # Other tools' files have no checksums, and are too large to read whole.
                last = min(rows, len(dataset)) - 1
                facts.append(dataset.rows([0, last // 2, last]))
            self._digests[key] = _hashed(facts)
        return self._digests[key]


def _hashed(facts: Any) -> str:
    text = json.dumps(facts, default=lambda value: repr(np.asarray(value).tolist()))
    return hashlib.sha256(text.encode()).hexdigest()[:32]
