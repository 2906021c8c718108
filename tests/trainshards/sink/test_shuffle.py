import collections
import itertools
import shutil

import numpy as np
import pytest

from beam_jobs import codegeex
from tests.support.inputs import codegeex_lmdb, write_jsonl
from tests.support.jobs import run
from tests.support.outputs import ids_of, rows_of
from trainshards.core.chunk import ChunkKey
from trainshards.errors import JobError
from trainshards.sink import shuffle
from trainshards.sink.layout import pieces

ROWS = [[n, n] for n in range(300)]


def shuffled(seed, sizes, rows=None, most_rows=1000):
    starts = np.cumsum([0, *sizes])
    staged = [
        starts[i] + shuffle.order_within_chunk(seed, ChunkKey((i, 0)), size)
        for i, size in enumerate(sizes)
    ]
    windows = shuffle.windows(seed, np.array(sizes), rows or range(sum(sizes)), most_rows)
    return [
        row
        for window in windows
        for row in np.concatenate([staged[i][a:b] for i, a, b in zip(*window[:3], strict=True)])[
            window.order
        ].tolist()
    ]


@pytest.mark.slow
@pytest.mark.parametrize("block_rows", [1, 100])
def test_every_permutation_is_equally_likely(monkeypatch, block_rows):
    monkeypatch.setattr(shuffle, "_BLOCK_ROWS", block_rows)
    counts = collections.Counter(tuple(shuffled(seed, [1, 3])) for seed in range(1200))
    assert set(counts) == set(itertools.permutations(range(4)))
    # 49.7 is the 0.999 quantile of chi-squared with 23 degrees of freedom.
    assert sum((count - 50) ** 2 / 50 for count in counts.values()) < 49.7


def test_a_rows_place_says_nothing_of_where_it_lands(monkeypatch):
    monkeypatch.setattr(shuffle, "_BLOCK_ROWS", 500)
    order = np.array(shuffled(1, [1000, 50, 7000, 1950]))
    table = np.histogram2d(order, np.arange(10_000), bins=10)[0]
    assert ((table - 100) ** 2 / 100).sum() < 126.1  # the 0.999 quantile at 81 degrees of freedom


def test_the_order_does_not_depend_on_how_it_is_read(monkeypatch):
    monkeypatch.setattr(shuffle, "_BLOCK_ROWS", 16)
    sizes = [40, 1, 59]
    parts = [range(1), range(1, 33), range(33, 100)]
    assert [row for part in parts for row in shuffled(7, sizes, part, 5)] == shuffled(7, sizes)


def test_the_order_of_a_seed_never_changes():
    assert shuffled(0, [3, 4]) == [0, 3, 1, 5, 2, 6, 4]


@pytest.fixture
def convert(tmp_path, monkeypatch):
    monkeypatch.setattr(codegeex, "_TOKENS_PER_CHUNK", 32 * 256)
    database, numbers = codegeex_lmdb(tmp_path / "db", ROWS), itertools.count()

    def convert(**flags):
        output = tmp_path / f"out{next(numbers)}"
        run("codegeex", **{"input": database, "output": output, "seq_length": 1} | flags)
        return output

    return convert


def test_a_job_shuffles_all_formats_and_shard_counts_alike(convert, monkeypatch):
    order = ids_of(convert(shuffle=True))
    assert order != ROWS
    assert sorted(order) == ROWS
    assert ids_of(convert(shuffle=True, seed=1)) != order
    monkeypatch.setattr(shuffle, "SECTION_BYTES", 20)
    monkeypatch.setattr(shuffle, "WINDOW_BYTES", 200)
    monkeypatch.setattr(pieces, "_PIECES_AT_ONCE", 3)
    output = convert(shuffle=True, num_shards=7, format="megatron,parquet")
    assert ids_of(output, "megatron") == ids_of(output, "parquet") == order


def test_the_validation_split_is_seeded_and_survives_a_move(convert, tmp_path):
    output = convert(validation_fraction=0.2)
    aside = ids_of(output, split="validation")
    assert 40 < len(aside) < 80
    assert ids_of(output) == [row for row in ROWS if row not in aside]
    moved = shutil.copytree(tmp_path / "db", tmp_path / "elsewhere/other")
    again = convert(input=moved, validation_fraction=0.2, shuffle=True)
    assert sorted(ids_of(again, split="validation")) == aside
    assert ids_of(convert(validation_fraction=0.2, seed=1), split="validation") != aside


@pytest.mark.parametrize("fit", ["window", "pack"])
def test_the_rows_of_a_record_stay_on_one_side(convert, tmp_path, fit):
    database = codegeex_lmdb(tmp_path / "long", [[n] * (1 + n % 9) for n in range(100)])
    output = convert(input=database, seq_length=3, fit=fit, validation_fraction=0.5)
    train, aside = (
        set(np.ravel(ids_of(output, split=s))) - {50256} for s in ("train", "validation")
    )
    assert train.isdisjoint(aside)
    assert train | aside == set(range(100))


def test_row_numbers_follow_the_shuffle(tmp_path):
    pairs = write_jsonl(tmp_path / "in", [{"context": [n], "completion": [n]} for n in range(50)])
    run(
        "finetune",
        input=pairs,
        output=tmp_path / "out",
        max_seq_length=3,
        shuffle=True,
        num_shards=3,
    )
    rows = rows_of(tmp_path / "out")
    assert [row["id"] for row in rows] == list(range(50)) != [row["input"][0] for row in rows]


def test_an_empty_side_is_an_error(convert):
    with pytest.raises(JobError, match=r"split 'validation'(.|\n)*--validation_fraction"):
        convert(validation_fraction=1e-9)
