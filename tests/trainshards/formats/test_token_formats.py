"""Megatron, bin, LMDB and JSON Lines, judged by readers that are not ours."""

import json
import pickle

import lmdb
import numpy as np
import pytest

from tests.support.inputs import token_rows, write_jsonl
from tests.support.jobs import run
from tests.support.outputs import SHARDED, ids_of, shard_paths
from tests.support.tables import write_rows
from tests.support.tokenizers import GPT2
from trainshards.errors import DamagedFileError, JobError
from trainshards.formats import FORMATS


def written(tmp_path, rows, **flags):
    records = [{"book": f"b{n}", "tokens": row, "num_words": n} for n, row in enumerate(rows)]
    path = write_jsonl(tmp_path / "in.jsonl", records)
    return run("lm_corpus", input=path, output=tmp_path / "out", **flags).output


@pytest.fixture
def rows():
    return [row.tolist() for row in token_rows(200)]


def test_several_formats_hold_the_same_rows(tmp_path, rows):
    out = written(tmp_path, rows, format=",".join(SHARDED), num_shards=3)
    assert {name: ids_of(out, name) for name in SHARDED} == dict.fromkeys(SHARDED, rows)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("vocabulary", "dtype"), [(50257, np.uint16), (150_000, np.int32)])
def test_megatron_reads_our_pair_and_builds_the_same_bytes(tmp_path, vocabulary, dtype):
    import torch
    from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder

    rows = [row.tolist() for row in token_rows(200, vocabulary=vocabulary)]
    [ours] = shard_paths(written(tmp_path, rows, format="megatron"))
    dataset = IndexedDataset(str(ours.with_suffix("")))
    assert [dataset[i].tolist() for i in range(len(dataset))] == rows
    builder = IndexedDatasetBuilder(str(tmp_path / "theirs.bin"), dtype)
    for row in rows:
        builder.add_document(torch.tensor(row), [len(row)])
    builder.finalize(str(tmp_path / "theirs.idx"))
    for suffix in (".bin", ".idx"):
        assert ours.with_suffix(suffix).read_bytes() == (tmp_path / f"theirs{suffix}").read_bytes()


def test_bin_is_one_pair_as_lora_reads_it(tmp_path, rows):
    [path] = shard_paths(written(tmp_path, rows))
    assert np.fromfile(path, "<i8").tolist() == [id for row in rows for id in row]
    assert list(map(json.loads, path.with_suffix(".info").read_text().splitlines())) == [
        {"book": f"b{n}", "num_subtokens": len(row), "num_words": n} for n, row in enumerate(rows)
    ]
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(DamagedFileError, match=r"its \.info describes"):
        FORMATS["bin"].open([path, path.with_suffix(".info")])


@pytest.mark.slow
def test_bin_counts_the_words_of_text(tmp_path):
    texts = ["one two\nthree", "x", " a  b "]
    path = write_jsonl(tmp_path / "in.jsonl", [{"text": text} for text in texts])
    [data] = shard_paths(run("lm_corpus", input=path, output=tmp_path / "o", tokenizer=GPT2).output)
    lines = data.with_suffix(".info").read_text().splitlines()
    assert [json.loads(line)["num_words"] for line in lines] == [3, 1, 2]


def test_lmdb_is_as_codegeex_reads_it(tmp_path, rows):
    folder = shard_paths(written(tmp_path, rows, format="lmdb"))[0].parent
    assert (folder / "lock.mdb").exists()
    assert (folder / "data.mdb").read_bytes()[16:24] == bytes.fromhex("dec0efbe01000000")  # 0.9
    with lmdb.open(str(folder), readonly=True, lock=False) as database, database.begin() as reader:
        count = int(reader.get(b"length"))
        assert [pickle.loads(reader.get(b"%d" % i))[0].tolist() for i in range(count)] == rows


@pytest.mark.parametrize(
    ("name", "row", "problem"),
    [
        ("bin", {"a": [1], "b": [2]}, "holds one column"),
        ("megatron", {"a": [0.5]}, "only lists of integers"),
        ("jsonl", {"a": b"\xff"}, "is bytes"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(tmp_path, name, row, problem):
    with pytest.raises(JobError, match=problem):
        write_rows(FORMATS[name], tmp_path, [row])
