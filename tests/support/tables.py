"""Seeded random tables, and the writing of one without a pipeline."""

import numpy as np

from trainshards.core.rows import chunk_from_rows
from trainshards.core.stats import narrow_and_measure
from trainshards.formats.base import Shard
from trainshards.formats.shard_files import ShardFolder

EDGES = [
    0,
    1,
    *(sign * 2**bits + step for bits in (7, 15, 31) for sign in (1, -1) for step in (-1, 0)),
]
KINDS = ["int32", "int64", "float32", "float64", "string", "bytes"]


def random_schema(random):
    """In the form that MindSpore's FileWriter takes."""
    schema = {}
    for number in range(random.integers(1, 6)):
        kind = str(random.choice(KINDS))
        shapes = [None, [-1], [-1], [int(random.integers(1, 9))], [-1, 3], [2, 2]]
        shape = None if kind in ("string", "bytes") else shapes[random.integers(len(shapes))]
        name = f"{random.choice(['a', 'Z', '_', 'id'])}{number}"
        schema[name] = {"type": kind} | ({"shape": shape} if shape else {})
    return schema


def random_rows(random, schema, count, longest):
    return [
        {name: _value(random, longest, **field) for name, field in schema.items()}
        for _ in range(count)
    ]


def _value(random, longest, type, shape=None):
    length = int(random.integers(1, longest + 1))
    if type == "string":
        return "".join(random.choice(list("ab 中é😀"), length % 50))
    if type == "bytes":
        return random.bytes(length)
    size = [length if dimension == -1 else dimension for dimension in shape or []]
    if type.startswith("float"):
        numbers = np.asarray(random.normal(size=size), type)
    else:
        limits = np.iinfo(type)
        edges = [n for n in [*EDGES, limits.min, limits.max] if limits.min <= n <= limits.max]
        plain = random.integers(limits.min, limits.max, size) >> random.integers(
            0, limits.bits, size
        )
        numbers = np.where(random.random(size) < 0.2, random.choice(edges, size), plain).astype(
            type
        )
    return numbers if shape else numbers[()]


def plain(rows):
    """Lists and Python values, for comparing rows from different readers."""

    def convert(value):
        array = np.asarray(value)
        return array.tobytes() if array.dtype.kind == "S" else array.reshape(-1).tolist()

    return [{name: convert(value) for name, value in row.items()} for row in rows]


def write_rows(format, folder, rows, batch=None):
    """Returns the path of the shard's first file."""
    table, stats = narrow_and_measure(chunk_from_rows(rows).table)
    format.check(stats)
    step = batch or len(rows)
    folder.mkdir(exist_ok=True)
    tables = (table.slice(start, step) for start in range(0, len(rows), step))
    format.write(ShardFolder(folder), Shard(("part",), 0, stats), tables)
    return min(folder.iterdir())


def read_rows(format, path):
    return [row for table in format.open([path]).tables() for row in table.to_pylist()]
