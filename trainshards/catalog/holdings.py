"""Tells which input files a data set holds records of, and which rows hold a given record."""

import functools

import numpy as np

from trainshards.catalog.dataset import Dataset
from trainshards.catalog.origins import rows_from, sources_in
from trainshards.core.arrays import Array


def source_files(dataset: Dataset) -> list[str]:
    """Lists the input files that a data set's rows came from, as their origins name them."""
    files = dict.fromkeys(file for shard in dataset._shards for file, _ in shard.origin_files())
    return list(dict.fromkeys(source for file in files for source in sources_in(file)))


def rows_holding(dataset: Dataset, source: str, position: int | None = None) -> Array:
    """Finds the rows with a piece of a record, or without a position of any record of `source`.

    The rows come in rising order. They are numbered as they are stored, which is not the order of
    a `Mixture`.
    """
    search = functools.lru_cache(1)(lambda file: rows_from(file, source, position))
    found = []
    for shard, start in zip(dataset._shards, dataset._starts, strict=False):
        rows = np.concatenate([first + search(file) for file, first in shard.origin_files()])
        found.append(start + rows[(rows >= 0) & (rows < (shard.rows or 0))])
    return np.concatenate(found)
