import pyarrow.parquet as pq
import pytest

from tests.support.inputs import codegeex_lmdb, padded, token_rows
from tests.support.jobs import run
from tests.support.outputs import assert_manifest_describes, contents_of, ids_of, shard_paths
from trainshards.core.stretches import even_shard_count
from trainshards.errors import JobError

MIB = 2**20


def test_the_manifest_accounts_for_every_record_token_and_file(tmp_path):
    database = codegeex_lmdb(tmp_path / "db", [[1, 2], [], [1, 2, 3, 4, 5, 6, 7]])
    out = tmp_path / "out"
    manifest = run(
        "codegeex", input=database, output=out, seq_length=4, max_reject_fraction=0.5
    ).manifest
    assert manifest["counts"] == {
        "records_read": 3,
        "records_rejected": 1,
        "records_filtered": 0,
        "rows_written": 2,
        "tokens_kept": 7,
        "tokens_cut": 2,
        "tokens_padded": 3,
    }
    assert manifest["schema"] == [
        {
            "name": "input_ids",
            "dtype": "int64",
            "shape": [-1],
            "role": "tokens",
            "aligned_with": None,
            "pad": 50256,
        }
    ]
    assert manifest["settings"]["eod_reset"] == 1
    assert_manifest_describes(out)
    assert list(contents_of(out)) == [
        "manifest.json",
        "origins/train-00000.origins",
        "recipe.yaml",
        "rejects.jsonl",
        "train/part-00000-of-00001.mindrecord",
        "train/part-00000-of-00001.mindrecord.db",
    ]


def test_several_formats_hold_the_same_rows(tmp_path):
    rows, out = token_rows(100), tmp_path / "out"
    database = codegeex_lmdb(tmp_path / "db", rows)
    run(
        "codegeex",
        input=database,
        output=out,
        seq_length=9,
        format="mindrecord,parquet",
        num_shards=3,
    )
    assert ids_of(out, "mindrecord") == padded(rows, 10)
    assert pq.read_table(out / "parquet/train")["input_ids"].to_pylist() == padded(rows, 10)
    assert shard_paths(out, "mindrecord")[0].parent == out / "mindrecord/train"


@pytest.mark.parametrize(("rows", "asked", "sizes"), [(10, 4, [2, 3, 2, 3]), (2, 5, [1, 1])])
def test_shards_are_even_and_never_empty(tmp_path, rows, asked, sizes):
    database = codegeex_lmdb(tmp_path / "db", token_rows(rows))
    manifest = run("codegeex", input=database, output=tmp_path / "out", num_shards=asked).manifest
    assert [shard["rows"] for shard in manifest["shards"]] == sizes


@pytest.mark.parametrize(
    ("size", "count"),
    [
        (1, 1),
        (256 * MIB, 1),
        (257 * MIB, 2),
        (700 * MIB, 4),
        (2**34, 64),
        (2**35, 64),
        (2**40, 1024),
    ],
)
def test_the_default_number_of_shards(size, count):
    assert even_shard_count(size) == count


def test_a_format_that_is_slow_to_write_gets_its_first_shards_sooner():
    counts = [even_shard_count(mebibytes << 20, is_slow=True) for mebibytes in (64, 65, 2048, 2049)]
    assert counts == [1, 2, 8, 16]


def test_too_many_rejects_fail_the_run_until_the_limit_is_raised(tmp_path):
    flags = {
        "input": codegeex_lmdb(tmp_path / "db", [[1]] * 98 + [[]] * 2),
        "output": tmp_path / "out",
    }
    with pytest.raises(JobError, match=r"2 of 100 records(.|\n)*2 x the row is empty"):
        run("codegeex", **flags)
    assert not (tmp_path / "out/manifest.json").exists()
    assert (
        run("codegeex", **flags, max_reject_fraction=0.02).manifest["counts"]["rows_written"] == 98
    )
    with pytest.raises(JobError, match="2 of 100 records"):
        run("codegeex", **flags, max_reject_fraction=0)
