import numpy as np
import pytest

import trainshards
from tests.support.corpora import (
    EOD,
    corpus,
    documents,
    sequences_in,
    texts,
    write_ids,
    write_texts,
)
from tests.support.inputs import codegeex_lmdb, write_jsonl
from tests.support.jobs import command, run
from tests.support.outputs import ids_of, manifest_of, reasons_by_position, rows_of, shard_paths
from tests.support.tokenizers import GPT2, reference_ids
from trainshards.audit.verification import faults_of
from trainshards.catalog.outputs import Output
from trainshards.errors import JobError, UsageError

DOCUMENTS = documents(200)
ENDED = [[*ids, EOD] for ids in DOCUMENTS]


def test_text_is_packed_whole_with_its_boundaries(tmp_path):
    pages, out = texts(100), tmp_path / "out"
    source = write_texts(tmp_path / "web.jsonl", pages)
    run("lm_corpus", input=source, tokenizer=GPT2, seq_length=255, format="parquet", output=out)
    rows = rows_of(out)
    assert {len(row["input_ids"]) for row in rows} == {256}
    assert sorted(sequences_in(rows)) == sorted([*ids, EOD] for ids in reference_ids(GPT2, pages))


@pytest.mark.parametrize("fit", ["pad", "window", "concat", "pack"])
def test_three_jobs_give_the_same_rows(tmp_path, fit):
    flags = {"fit": fit, "seq_length": 15, "sliding_stride": 5, "format": "parquet"}
    database = codegeex_lmdb(tmp_path / "db", ENDED)
    run("codegeex", input=database, output=tmp_path / "code", **flags)
    direct = corpus(tmp_path / "direct", DOCUMENTS, **flags)
    plain = corpus(tmp_path / "plain", DOCUMENTS, append_eod=True)
    run("convert", input=plain, output=tmp_path / "later", **flags)
    assert ids_of(direct) == ids_of(tmp_path / "later") == ids_of(tmp_path / "code")
    assert list(rows_of(tmp_path / "code")[0]) == ["input_ids"]
    assert ("seq_lengths" in rows_of(direct)[0]) == (fit in ("concat", "pack"))
    assert trainshards.open(tmp_path / "later").settings["seq_length"] == 15


def test_codegeex_gives_boundaries_on_request(tmp_path):
    database, out = codegeex_lmdb(tmp_path / "db", ENDED), tmp_path / "out"
    run("codegeex", input=database, output=out, fit="pack", seq_length=63, with_seq_lengths=True)
    assert sorted(sequences_in(rows_of(out))) == ENDED


def test_an_eod_inside_a_document_is_no_boundary(tmp_path):
    out = corpus(tmp_path / "out", [[1, EOD, 2], [3]], seq_length=7)
    assert rows_of(out) == [
        {"input_ids": [1, EOD, 2, EOD, 3, EOD, EOD, EOD], "seq_lengths": [4, 2]}
    ]


@pytest.mark.slow
def test_formats_without_a_place_for_boundaries_get_the_ids(tmp_path, mindspore):
    formats = ["bin", "megatron", "nanogpt", "llmc", "mindrecord", "arrow"]
    out = corpus(tmp_path / "out", DOCUMENTS, seq_length=63, format=",".join(formats))
    assert faults_of(Output(out, manifest_of(out)), None) == []
    assert "The format bin has no place for seq_lengths." in manifest_of(out)["notices"]
    # The reader prefers a format that has them.
    assert sorted(sequences_in(rows := list(trainshards.open(out)))) == ENDED
    assert sequences_in(mindspore.read(shard_paths(out, "mindrecord"))) == sequences_in(rows)
    for format in formats[:4]:
        only_ids = trainshards.open(out, format=format)
        assert only_ids.columns == ["input_ids"]
        assert only_ids[:]["input_ids"].tolist() == [row["input_ids"].tolist() for row in rows]
    assert shard_paths(out, "megatron")[0].stat().st_size == 2 * 64 * len(rows)


def test_another_tools_lengths_keep_their_megatron_pair(tmp_path):
    record = {"input_ids": [1, 2, 3], "seq_lengths": [2, 1]}
    source = write_jsonl(tmp_path / "rows.jsonl", [record])
    run("convert", input=source, format="megatron", output=tmp_path / "out")
    assert rows_of(tmp_path / "out") == [record]


@pytest.mark.parametrize(
    "flags", [{"fit": "pack"}, {"fit": "pad"}, {"fit": "pad", "with_labels": True}]
)
def test_fitting_anew_takes_no_padding_for_tokens(tmp_path, flags):
    first = corpus(tmp_path / "first", DOCUMENTS, seq_length=40, **flags)
    run("convert", input=first, seq_length=99, format="parquet", output=tmp_path / "out")
    assert sorted(sequences_in(rows_of(tmp_path / "out"))) == ENDED
    run("convert", input=first, fit="none", format="parquet", output=tmp_path / "unpacked")
    assert sorted(ids_of(tmp_path / "unpacked")) == ENDED


@pytest.mark.parametrize("fit", ["pack", "concat"])
@pytest.mark.parametrize("way", ["parquet", "megatron"])
def test_pieces_gain_no_eod_where_the_trainer_is_told_their_lengths(tmp_path, fit, way):
    first = corpus(tmp_path / "first", DOCUMENTS, seq_length=7, fit=fit, format="parquet,megatron")
    run("convert", input=first / way, seq_length=7, trainer="trl", output=tmp_path / "out")
    found = [id for ids in sequences_in(rows_of(tmp_path / "out")) for id in ids]
    assert sorted(id for id in found if id != EOD) == sorted(id for ids in DOCUMENTS for id in ids)
    # Without seq_lengths, a piece that is only an EOD cannot be told from padding.
    assert found.count(EOD) == len(DOCUMENTS) or way == "megatron"


def test_a_trainer_that_joins_rows_gets_an_end_to_each_piece(tmp_path):
    first = corpus(tmp_path / "first", DOCUMENTS, seq_length=7)
    manifest = run("convert", input=first, trainer="megatron", output=tmp_path / "out").manifest
    pieces = sequences_in(rows_of(first))
    assert ids_of(tmp_path / "out") == [ids if ids[-1] == EOD else [*ids, EOD] for ids in pieces]
    assert f"other text: {len(pieces) - len(DOCUMENTS)}." in manifest["notices"][0]


@pytest.mark.parametrize("format", ["parquet", "bin"])
def test_a_trainer_of_packed_rows_gets_them_without_padding(tmp_path, format):
    first = corpus(tmp_path / "first", DOCUMENTS, seq_length=63, format=format)
    run("convert", input=first, trainer="trl", output=tmp_path / "out")
    rows = rows_of(tmp_path / "out")
    assert len(rows) == len(rows_of(first))
    assert all(len(row["input_ids"]) == sum(row["seq_lengths"]) for row in rows)
    assert sorted(sequences_in(rows)) == ENDED


def test_rows_from_elsewhere(tmp_path):
    records = [
        {"ids": [1, 2], "n": 1},
        {"ids": [], "n": 2},
        {"ids": [-1], "n": 3},
        {"ids": [3], "n": 4},
    ]
    flags = {"input": write_jsonl(tmp_path / "rows.jsonl", records), "output": tmp_path / "out"}
    flags |= {"seq_length": 5, "format": "jsonl", "max_reject_fraction": 0.5}
    with pytest.raises(UsageError, match="records no end-of-document id, so set --eod_id"):
        run("convert", **flags)
    run("convert", **flags, eod_id=9)
    assert rows_of(tmp_path / "out") == [{"ids": [1, 2, 9, 3, 9, 9], "seq_lengths": [3, 2]}]
    assert reasons_by_position(tmp_path / "out") == {2: "the row is empty", 3: "an id is negative"}


def test_rows_that_cannot_be_fitted(tmp_path):
    flags = {"seq_length": 5, "format": "jsonl", "eod_id": 9, "output": tmp_path / "out"}
    with pytest.raises(JobError, match="needs one column of token ids, and the rows have: text"):
        run("convert", input=write_texts(tmp_path / "a.jsonl", ["a"]), **flags)
    source = write_jsonl(tmp_path / "b.jsonl", [{"input_ids": [1], "seq_lengths": [1, 1]}])
    with pytest.raises(JobError, match="shorter than its sequences"):
        run("convert", input=source, **flags)


def test_the_padding_of_real_text_is_small_and_is_told(tmp_path, real_data):
    (tmp_path / "c4.jsonl").write_bytes((real_data / "text/c4_demo.jsonl").read_bytes() * 10)
    flags = {"tokenizer": GPT2, "seq_length": 2048, "fit": "pack", "format": "megatron"}
    summary = command("lm_corpus", input=tmp_path / "c4.jsonl", output=tmp_path / "out", **flags)
    counts = manifest_of(tmp_path / "out")["counts"]
    ids = np.fromfile(shard_paths(tmp_path / "out")[0], np.uint16)
    assert (ids == EOD).sum() - 3000 == counts["tokens_padded"] < 0.005 * len(ids)
    assert f"{counts['tokens_padded']:,} padding (0." in summary.stdout


@pytest.mark.slow
def test_the_padding_of_documents_of_skewed_lengths_is_small_and_is_told(tmp_path):
    lengths = 1 + np.random.default_rng(0).lognormal(4, 1, 3000).astype(int)
    source = write_ids(tmp_path / "in.jsonl", [[7] * length for length in lengths])
    flags = {"eod_id": EOD, "seq_length": 512, "fit": "pack", "format": "megatron"}
    summary = command("lm_corpus", input=source, output=tmp_path / "out", **flags).stdout
    ids = np.fromfile(shard_paths(tmp_path / "out")[0], np.uint16)
    padding = len(ids) - lengths.sum() - len(lengths)
    assert (ids == 7).sum() == lengths.sum()
    assert manifest_of(tmp_path / "out")["counts"]["tokens_padded"] == padding < 0.005 * len(ids)
    assert f"{padding:,} padding (0." in summary
