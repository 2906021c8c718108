"""A conversion keeps each value, rejects its record, or stops. It never changes one."""

import json
import math
import random
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.inputs import write_jsonl, write_lmdb
from tests.support.jobs import run
from tests.support.outputs import reasons_by_position, rejects_of, rows_of, shard_paths
from trainshards.core.rows import chunk_from_rows
from trainshards.errors import JobError
from trainshards.formats import FORMATS
from trainshards.inputs.records.json_values import parse_json

EDGES = [2**bits + step for bits in (7, 8, 11, 16, 24, 31, 32, 53, 63, 64) for step in (-1, 0, 1)]
FLOATS = [0.5, -1.25, 0.1, 1e-50, 2.0**24 + 1, 2.0**53, 1e19, 1e39, -1e300, math.inf]
POOLS = [
    [0, 1, 200],
    [n for n in EDGES if n < 2**33],
    [n for n in EDGES if n < 2**64],
    [sign * n for n in EDGES if n < 2**63 for sign in (1, -1)],
    [*EDGES, -(2**63) - 1, 10**30],
    FLOATS[:2],
    FLOATS,
    [0.5, *EDGES],
]
DTYPES = ["uint8", "int8", "int16", "uint32", "int32", "int64", "uint64", "f2", "f4", "f8"]


def typed(rng, values):
    """In a random type among those that hold the values."""

    def holding(dtype):
        with np.errstate(all="ignore"):
            is_held = np.dtype(dtype).kind == "f" or all(
                np.iinfo(dtype).min <= value <= np.iinfo(dtype).max for value in values
            )
            return is_held and np.array(values, dtype).tolist() == values

    dtypes = list(filter(holding, DTYPES))
    return np.array(values, rng.choice(dtypes)) if dtypes else None


def write_input(rng, kind, path, cells):
    """Gives the cells as the file holds them."""
    is_list = isinstance(cells[0], list)
    if kind == "parquet":
        flat = typed(rng, [value for cell in cells for value in (cell if is_list else [cell])])
        flat = np.arange(2 * len(cells)) if flat is None else flat
        column = pa.FixedSizeListArray.from_arrays(flat, 2) if is_list else pa.array(flat)
        pq.write_table(pa.table({"x": column}), path)
        return column.to_pylist()
    if kind == "lmdb":
        arrays = [typed(rng, cell) if is_list and rng.random() < 0.5 else None for cell in cells]
        stored = [c if a is None else a for c, a in zip(cells, arrays, strict=True)]
        write_lmdb(path, {key: {"x": cell} for key, cell in enumerate(stored)})
    elif kind == "array":
        path.write_text(json.dumps([{"x": cell} for cell in cells]))
    else:
        write_jsonl(path, [{"x": cell} for cell in cells])
    return cells


@pytest.mark.slow
def test_no_conversion_changes_a_value(tmp_path):
    compared = 0
    for seed in range(60):
        rng, out = random.Random(seed), tmp_path / f"out{seed}"
        kind = rng.choice(["lines", "array", "lmdb", "parquet"])
        format, rounds = rng.choice(list(FORMATS)), rng.random() < 0.3
        is_list = FORMATS[format].holds_only_ids or rng.random() < 0.5
        paths, given = [tmp_path / f"{seed}-{n}" for n in range(rng.randint(1, 2))], []
        for path in paths:
            pool = rng.choice(POOLS)
            cells = [rng.choices(pool, k=2) if is_list else rng.choice(pool) for _ in range(6)]
            cells = write_input(rng, kind, path, cells)
            given += [(str(path), n + (kind != "lmdb"), cell) for n, cell in enumerate(cells)]
        flags = {"float32": True} if rounds else {}
        try:
            run("convert", input=paths, output=out, format=format, max_reject_fraction=1, **flags)
        except JobError as error:
            assert "damaged" not in str(error), seed
            continue
        rejected = {(reject["source"], reject["position"]) for reject in rejects_of(out)}
        kept = [cell for path, position, cell in given if (path, position) not in rejected]
        for cell, row in zip(kept, rows_of(out), strict=True):
            for old, new in zip(
                *([c] if not is_list else c for c in (cell, row["x"])), strict=True
            ):
                is_rounded = rounds and math.isfinite(new) and new == float(np.float32(float(old)))
                assert old == new or is_rounded, seed
                compared += 1
    assert compared > 300


def test_integers_beyond_64_bits_are_named(tmp_path):
    path = write_jsonl(tmp_path / "in", [{"id": 2**64 + n, "x": n} for n in (1, 3)])
    flags = {"input": path, "output": tmp_path / "out", "format": "jsonl"}
    with pytest.raises(JobError, match=r"'id' holds numbers that no one type(.|\n)*--columns"):
        run("convert", **flags)
    run("convert", **flags, columns="x")
    assert rows_of(tmp_path / "out") == [{"x": 1}, {"x": 3}]


def test_unsigned_hashes_are_read(tmp_path):
    rows = [{"one": n, "many": [n, 3]} for n in (5, 2**64 - 1, 7, 2**63)]
    run(
        "convert", input=write_jsonl(tmp_path / "in", rows), output=tmp_path / "o", format="parquet"
    )
    table = pq.read_table(shard_paths(tmp_path / "o")[0])
    assert (table.to_pylist(), table["one"].type) == (rows, pa.uint64())


@pytest.mark.parametrize("number", ["1e999", "-9223372036854775809", "[[1, 18446744073709551617]]"])
def test_json_numbers_that_no_type_holds_are_rejected(number):
    (reject,) = chunk_from_rows([parse_json(b'{"x": %s}' % number.encode())]).rejects
    assert "no one type" in reject.reason


@pytest.mark.parametrize(
    "value",
    [
        (0.5, 2**53 + 1),
        [np.float32(0.5), np.int64(2**53 + 1)],
        [np.array([0.5]), np.array([2**53 + 1])],
        [math.nan, 2**53 + 1],
        Decimal("0.1"),
    ],
)
def test_python_values_that_floats_would_round_are_rejected(value):
    assert len(chunk_from_rows([{"x": value}]).rejects) == 1


def test_lists_of_a_type_that_the_sample_did_not_show_are_not_rounded(tmp_path):
    path = write_jsonl(tmp_path / "in", [{"x": []}] * 600 + [{"x": [0.5]}, {"x": [2**53 + 1]}])
    with pytest.raises(JobError, match="floats would round"):
        run("convert", input=path, output=tmp_path / "out", format="jsonl")


def test_tfrecord_does_not_round_integers_that_join_floats(tmp_path):
    for name, value in (("a", 0.5), ("b", 2**24 + 1)):
        pq.write_table(pa.table({"x": [value]}), tmp_path / f"{name}.parquet")
    with pytest.raises(JobError, match="32-bit floats would round"):
        run("convert", input=tmp_path / "*.parquet", output=tmp_path / "out", format="tfrecord")


def test_rounding_never_makes_infinity(tmp_path):
    path, out = write_jsonl(tmp_path / "in", [{"x": 0.1}, {"x": 1e39}]), tmp_path / "out"
    run("convert", input=path, output=out, format="parquet", float32=True, max_reject_fraction=1)
    assert rows_of(out) == [{"x": np.float32(0.1)}]
    assert reasons_by_position(out) == {2: "'x' holds a number beyond the range of 32-bit floats"}


def test_a_large_id_among_floats_is_rejected(tmp_path):
    path, out = write_lmdb(tmp_path / "in", {0: [1.0, 2], 1: [1.0, 2**53 + 1]}), tmp_path / "out"
    run("convert", input=path, output=out, format="jsonl", max_reject_fraction=1)
    assert rows_of(out) == [{"input_ids": [1, 2]}]
