import collections
import itertools
import os
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest

import trainshards
from tests.support.inputs import token_rows, write_jsonl, write_lmdb
from tests.support.jobs import run
from tests.support.outputs import SHARDED
from tests.support.tables import plain, random_rows
from trainshards import EvalSampler, JobError, TrainSampler

IDS = [row.tolist() for row in token_rows(60, vocabulary=70_000)]


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dataset")
    source = write_jsonl(folder / "in", [{"input_ids": ids} for ids in IDS])
    run("convert", input=source, output=folder / "out", format=",".join(SHARDED), num_shards=20)
    return folder / "out"


def ids(rows):
    return [row.tolist() for row in rows]


@pytest.mark.parametrize("is_foreign", [False, True])
@pytest.mark.parametrize("format", SHARDED)
def test_rows_and_batches(output, tmp_path, format, is_foreign):
    path = shutil.copytree(output / format / "train", tmp_path / "bare") if is_foreign else output
    if is_foreign and format == "codegeex":  # only a manifest tells it from other LMDB
        format = "lmdb"
    dataset = trainshards.open(path, format=format)
    assert (len(dataset), dataset.columns) == (60, ["input_ids"])
    assert ids(row["input_ids"] for row in dataset) == IDS
    assert dataset[-1]["input_ids"].dtype == np.int64
    chosen = [59, 3, 3, 30, -60]
    assert ids(dataset[np.array(chosen)]["input_ids"]) == [IDS[i] for i in chosen]
    assert dataset[[4, 4]]["input_ids"].shape == (2, len(IDS[4]))
    # Not their number, since Arrow opens a pipe for signals when it first reads CSV.
    opened = [os.path.realpath(entry) for entry in os.scandir("/proc/self/fd")]
    assert [file for file in opened if file.startswith(os.path.realpath(path))] == []
    dataset[0]["input_ids"][:] = 0
    assert ids(pickle.loads(pickle.dumps(dataset))[:2]["input_ids"]) == IDS[:2]
    with pytest.raises(IndexError):
        dataset[60]


@pytest.mark.parametrize("format", ["mindrecord", "parquet", "tfrecord", "lmdb"])
def test_every_kind_of_column(tmp_path, format):
    schema = {name: {"type": name} for name in ("int32", "float32", "string", "bytes")}
    rows = random_rows(
        np.random.default_rng(0), schema | {"pairs": {"type": "int64", "shape": [-1, 2]}}, 9, 5
    )
    run(
        "convert",
        input=write_lmdb(tmp_path / "db", dict(enumerate(rows))),
        output=tmp_path / "out",
        format=format,
    )
    dataset = trainshards.open(tmp_path / "out")
    assert plain(dataset) == plain(rows)
    assert (dataset[0]["pairs"].shape, dataset[0]["int32"].dtype) == (
        rows[0]["pairs"].shape,
        np.int32,
    )
    assert dataset[:]["string"] == [row["string"] for row in rows]
    assert list(trainshards.open(tmp_path / "out", columns=["bytes"])[0]) == ["bytes"]


def test_what_cannot_be_opened_says_why(output, tmp_path):
    with pytest.raises(JobError, match=r"no split 'dev'. It has: train"):
        trainshards.open(output, "dev")
    (tmp_path / ".beam-jobs").mkdir()
    with pytest.raises(JobError, match="unfinished"):
        trainshards.open(tmp_path)


@pytest.mark.slow
def test_reading_needs_only_numpy_arrow_and_msgpack(output, tmp_path):
    bare = shutil.copytree(output / "mindrecord/train", tmp_path / "bare")
    (bare / "notes.txt").write_text("Some words that are no shard.")
    absent = [
        "apache_beam",
        "filelock",
        "google",
        "google_crc32c",
        "lmdb",
        "orjson",
        "rich",
        "tokenizers",
        "transformers",
        "torch",
    ]
    program = f"""
import sys
sys.modules.update(dict.fromkeys({absent}))
import trainshards
for format in ("mindrecord", "megatron", "bin", "parquet", "jsonl"):
    assert trainshards.open({str(output)!r}, format=format)[7]["input_ids"].tolist() == {IDS[7]}
assert len(trainshards.open({str(bare)!r})) == 60
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def global_order(count, rows, batch_size, world_size, **options):
    samplers = [
        TrainSampler(rows, batch_size, rank=r, world_size=world_size, **options)
        for r in range(world_size)
    ]
    order = []
    while len(order) < count:
        assert len({len(sampler) for sampler in samplers}) == 1
        order += [
            i for step in zip(*map(list, samplers), strict=True) for batch in step for i in batch
        ]
    return order[:count]


@pytest.mark.parametrize("rows", [1, 2, 10, 97, 1024])
def test_each_epoch_is_a_permutation_whatever_the_ranks(rows):
    order = global_order(3 * rows, rows, 1, 1)
    assert [sorted(order[n * rows : (n + 1) * rows]) for n in range(3)] == [list(range(rows))] * 3
    assert rows < 10 or order[:rows] != order[rows : 2 * rows]
    assert global_order(3 * rows, rows, 4, 3) == order
    assert global_order(2 * rows - 1, rows, 5, 2, consumed=rows + 1) == order[rows + 1 :]


def test_the_order_of_a_seed_never_changes():
    assert next(iter(TrainSampler(10**12, 2, seed=3))) == [100949156404, 976933501231]
    assert global_order(10, 10, 1, 1, seed=4) != global_order(10, 10, 1, 1, seed=3)


def test_the_order_is_uniform():
    order = global_order(4 * 2400, 4, 9600, 1)
    counts = collections.Counter(zip(*[iter(order)] * 4, strict=True))
    assert set(counts) == set(itertools.permutations(range(4)))
    assert sum((n - 100) ** 2 / 100 for n in counts.values()) < 49.7  # chi-squared's 0.999 quantile


def test_evaluation_sees_each_row_once():
    ranks = [list(EvalSampler(7, 2, rank=rank, world_size=3)) for rank in range(3)]
    assert ranks == [[[0, 3], [6]], [[1, 4]], [[2, 5]]]


def test_a_short_loop_moves_on_and_set_epoch_never_goes_back():
    sampler, order = TrainSampler(100, 4), global_order(124, 100, 4, 1)
    assert [i for _ in range(3) for b in itertools.islice(sampler, 10) for i in b] == order[:120]
    sampler.set_epoch(1)
    assert next(iter(sampler)) == order[120:]
    sampler.set_epoch(7)
    assert next(iter(sampler)) == global_order(704, 100, 4, 1)[700:]


def test_a_choice_that_cannot_be_honoured_is_refused(output):
    with pytest.raises(JobError, match="not the split 'validation'"):
        trainshards.open(output / "bin/train", "validation")
    with pytest.raises(JobError, match="is bin, not parquet"):
        trainshards.open(output / "bin/train", format="parquet")
    with pytest.raises(TypeError, match="mask"):
        trainshards.open(output)[np.arange(60) < 3]
    with pytest.raises(JobError, match="lacks a slash"):
        trainshards.open("gs:/bucket/out")
