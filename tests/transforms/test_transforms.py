import apache_beam as beam
import numpy as np
import pyarrow.parquet as pq
import pytest
from apache_beam.testing.util import assert_that, equal_to

from tests.support.inputs import codegeex_lmdb, padded, token_rows, write_lmdb
from tests.support.jobs import new_pipeline
from tests.support.outputs import ids_of, manifest_of, rejects_of, rows_of, shard_paths
from trainshards import JobError
from transforms import (
    ChunksToDicts,
    DictsToChunks,
    FitToSeqLen,
    PadToSeqLen,
    ReadFromLMDB,
    WriteToMindRecord,
    WriteToParquet,
)


def as_lists(row):
    return {name: np.asarray(value).tolist() for name, value in row.items()}


def write(rows, sink):
    with new_pipeline() as pipeline:
        pipeline | beam.Create(rows) | DictsToChunks() | sink


def test_read_from_lmdb(tmp_path):
    rows = token_rows(25)
    read = ReadFromLMDB(codegeex_lmdb(tmp_path / "db", rows), records_per_chunk=10)
    with new_pipeline() as pipeline:
        dicts = pipeline | read | ChunksToDicts() | beam.Map(as_lists)
        assert_that(dicts, equal_to([{"input_ids": row.tolist()} for row in rows]))


def test_pad_to_seq_len():
    rows = [
        {"input_ids": ids, "labels": ids, "name": "x"} for ids in ([], [1], [1, 2, 3], [1, 2, 3, 4])
    ]
    pad = PadToSeqLen(3, pad_id=70000, also={"labels": -100})
    expected = [
        {"input_ids": [70000] * 3, "labels": [-100] * 3, "name": "x"},
        {"input_ids": [1, 70000, 70000], "labels": [1, -100, -100], "name": "x"},
        *[{"input_ids": [1, 2, 3], "labels": [1, 2, 3], "name": "x"}] * 2,
    ]
    with new_pipeline() as pipeline:
        chunks = pipeline | beam.Create(rows) | DictsToChunks() | pad
        assert_that(chunks | ChunksToDicts() | beam.Map(as_lists), equal_to(expected))


def test_dicts_keep_their_types_and_shapes():
    row = {"matrix": np.ones((2, 3), np.float32), "n": 3, "text": "é", "raw": b"\0", "tags": ["a"]}

    def describe(row):
        matrix = row.pop("matrix")
        return matrix.dtype.name, matrix.shape, row

    expected = ("float32", (2, 3), {"n": 3, "text": "é", "raw": b"\0", "tags": ["a"]})
    with new_pipeline() as pipeline:
        dicts = pipeline | beam.Create([row]) | DictsToChunks() | ChunksToDicts()
        assert_that(dicts | beam.Map(describe), equal_to([expected]))


def test_the_three_transforms_together(tmp_path):
    rows = token_rows(50)
    read = ReadFromLMDB(codegeex_lmdb(tmp_path / "db", rows), records_per_chunk=7)
    with new_pipeline() as pipeline:
        chunks = pipeline | read | PadToSeqLen(20, pad_id=50256)
        manifests = chunks | WriteToMindRecord(tmp_path / "out", num_shards=3)
        assert_that(manifests | beam.Map(lambda m: m["counts"]["rows_written"]), equal_to([50]))
    assert ids_of(tmp_path / "out") == padded(rows, 20)


def test_write_dicts_to_mindrecord(tmp_path):
    good = [{"ids": [n, n], "label": n} for n in range(3)]
    bad = [{"ids": [], "label": 9}, {"ids": [1], "label": None}]
    write(good + bad, WriteToMindRecord(tmp_path / "out", max_reject_fraction=0.5))
    assert sorted(rows_of(tmp_path / "out"), key=lambda row: row["label"]) == good
    assert {reject["reason"] for reject in rejects_of(tmp_path / "out")} == {
        "'ids' is an empty list, which MindRecord cannot hold",
        "field 'label' is missing or null",
    }


def test_write_to_parquet(tmp_path):
    write([{"ids": [1, 2], "text": "a"}], WriteToParquet(tmp_path / "out"))
    table = pq.read_table(shard_paths(tmp_path / "out")[0])
    assert table.to_pylist() == [{"ids": [1, 2], "text": "a"}]
    assert table.schema.field("ids").type.value_type == "int64"


def test_a_pipelines_sink_replaces_only_on_request_and_never_doubles_rows(tmp_path):
    out = tmp_path / "out"
    write([{"n": 1}], WriteToParquet(out))
    with pytest.raises(JobError, match="overwrite=True"):
        write([{"n": 2}], WriteToParquet(out))
    write([{"n": 2}], WriteToParquet(out, overwrite=True))
    assert rows_of(out) == [{"n": 2}]
    assert manifest_of(out)["fingerprint"] is None


def test_an_empty_collection_is_an_error(tmp_path):
    with pytest.raises(JobError, match="holds no record"):
        write([], WriteToMindRecord(tmp_path / "out"))
    assert not (tmp_path / "out/manifest.json").exists()


def test_rejects_do_not_vanish_on_the_way_to_dicts(tmp_path):
    database = write_lmdb(tmp_path / "db", {0: ([1],), 1: ([],)})
    with pytest.raises(JobError, match="key 1 was rejected"), new_pipeline() as pipeline:
        pipeline | ReadFromLMDB(database) | ChunksToDicts()
    with new_pipeline() as pipeline:
        dicts = pipeline | ReadFromLMDB(database) | ChunksToDicts(on_reject="log")
        assert_that(dicts | beam.Map(as_lists), equal_to([{"input_ids": [1]}]))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: PadToSeqLen(0, pad_id=1), "length .* got 0"),
        (lambda: PadToSeqLen(4, pad_id=-1), "pad_id .* got -1"),
        (lambda: ReadFromLMDB("db", limit=0), "limit .* got 0"),
        (lambda: WriteToMindRecord("out", num_shards=2.5), "num_shards .* got 2.5"),
        (lambda: WriteToMindRecord("out", max_reject_fraction=2), "got 2"),
    ],
)
def test_arguments_are_checked_at_once(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_odd_dicts_are_rejected_and_not_the_rest(tmp_path):
    good = {"input_ids": [1, 2], "loss_mask": [0, 1]}
    changes = [
        {"note": 1},
        {"input_ids": "ab"},
        {"input_ids": [1, -2]},
        {"loss_mask": [1]},
        {"loss_mask": [1, 2]},
    ]
    sink = WriteToParquet(tmp_path / "out", max_reject_fraction=0.5)
    write(
        [good] * 9 + [good | change for change in changes],
        FitToSeqLen(3, eod_id=9, method="pad") | sink,
    )
    assert rows_of(tmp_path / "out") == [{"input_ids": [1, 2, 9], "loss_mask": [0, 1, 0]}] * 9
    assert len(rejects_of(tmp_path / "out")) == 5
    with pytest.raises(JobError, match="not lists of integers"):
        write([{"input_ids": [1.5]}], FitToSeqLen(3, eod_id=9, method="pad"))


def test_two_sinks_cannot_share_a_folder(tmp_path):
    chunks = new_pipeline() | beam.Create([{"a": 1}]) | DictsToChunks()
    chunks | WriteToParquet(tmp_path)
    with pytest.raises(JobError, match="two sinks"):
        chunks | WriteToMindRecord(tmp_path)
