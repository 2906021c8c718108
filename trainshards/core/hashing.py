"""Hashes of integers, and of what records hold.

They never change, since stored splits and the samplers' orders rest on them. Equal values have one
hash, whichever type and file format brought them.
"""

import itertools
import json
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from trainshards.core.arrays import Array, Ragged, numbers_in
from trainshards.core.columns import Column


def mixed(numbers: Array) -> Array:
    """Scrambles each number of a uint64 array, with the output function of SplitMix64."""
    numbers = numbers + np.uint64(0x9E3779B97F4A7C15)
    numbers ^= numbers >> np.uint64(30)
    numbers *= np.uint64(0xBF58476D1CE4E5B9)
    numbers ^= numbers >> np.uint64(27)
    numbers *= np.uint64(0x94D049BB133111EB)
    numbers ^= numbers >> np.uint64(31)
    return numbers


def derived_seeds(seed: int, count: int) -> list[int]:
    """Independent seeds for `count` uses, from the one that the user gave."""
    return mixed(mixed(np.array([seed], np.uint64)) + np.arange(count, dtype=np.uint64)).tolist()


ABSENT = 0  # the hash of a null, and of no value


def hash_of(value: Any) -> int:
    """Hashes the value of one field. A number hashes as its digits, as it would from CSV."""
    if value is None:
        return ABSENT
    if not isinstance(value, str | bytes):
        value = json.dumps(value, sort_keys=True, default=str)
    return _of_bytes(value.encode(errors="surrogatepass") if isinstance(value, str) else value)


def field_hashes(cells: pa.ChunkedArray) -> Array:
    """`hash_of` for each cell of a column. TFRecord's list of one number counts as that number."""
    values = (v[0] if type(v) is list and len(v) == 1 else v for v in cells.to_pylist())
    return np.fromiter(map(hash_of, values), np.uint64, len(cells))


def row_hashes(table: pa.Table, columns: Sequence[Column]) -> Array:
    """Hashes each row's values in these columns. The columns' order and nulls have no effect."""
    total = np.zeros(table.num_rows, np.uint64)
    for column in sorted(columns, key=lambda column: column.name):
        cells = table[column.name]
        is_there = cells.is_valid().to_numpy()
        total[is_there] = mixed(total[is_there] ^ _cell_hashes(column, cells.drop_null()))
    return total


def _cell_hashes(column: Column, cells: pa.ChunkedArray) -> Array:
    if not len(cells) or (column.shape and not column.is_number):
        return field_hashes(cells)
    if column.is_number:
        values, offsets = numbers_in(cells)
        values = values.astype("<f8" if values.dtype.kind == "f" else "<i8", copy=False)
    else:
        values, offsets = Ragged.from_arrow(cells)
    view = np.ascontiguousarray(values).data
    cuts = itertools.pairwise(offsets.tolist())
    return np.array([_of_bytes(view[start:stop]) for start, stop in cuts], np.uint64)


def _of_bytes(content: Any) -> int:
    """Joins a length and a CRC, which tell contents apart well enough for a split.

    The top bit keeps the result from being ABSENT.
    """
    return 1 << 63 | len(content) % 2**31 << 32 | zlib.crc32(content)
