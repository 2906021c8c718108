"""Makes input files."""

import json
import pickle

import lmdb
import numpy as np


def token_rows(count, seed=0, longest=40, vocabulary=50257):
    random = np.random.default_rng(seed)
    return [random.integers(0, vocabulary, random.integers(1, longest + 1)) for _ in range(count)]


def write_lmdb(path, values, **options):
    """`values` maps keys to bytes, or to objects to pickle."""
    options = {"map_size": 2**30, "sync": False} | options
    with lmdb.open(str(path), **options) as database, database.begin(write=True) as writer:
        for key, value in values.items():
            writer.put(str(key).encode(), value if type(value) is bytes else pickle.dumps(value))
    return path


def codegeex_lmdb(path, rows, **options):
    values = {key: (row,) for key, row in enumerate(rows)}
    return write_lmdb(path, values | {"length": b"%d" % len(rows)}, **options)


def padded(rows, width, pad=50256):
    return [[*map(int, row), *[pad] * width][:width] for row in rows]


def json_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def write_jsonl(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json_lines(records))
    return path
