"""`--keep` and `keep=` carry a record's fields beside its rows."""

import csv
import json
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import trainshards
from beam_jobs import JobOptions
from tests.support.every_job import RECORDS, flags_for
from tests.support.examples import write_by_hand
from tests.support.inputs import write_jsonl, write_lmdb
from tests.support.jobs import run, run_pipeline, written
from tests.support.outputs import manifest_of, reasons_by_position, shard_paths
from tests.support.records import chunks
from tests.support.tokenizers import BERT, GPT2, reference
from trainshards.errors import JobError, UsageError
from transforms import (
    FilterRows,
    FitToSeqLen,
    MapRows,
    ReadCorpus,
    ReadDocuments,
    ReadMixture,
    ReadShards,
    SplitValidation,
    Tokenize,
    WriteToParquet,
)

EOD = 9


def rows_in(output, split="train"):
    paths = shard_paths(output, "parquet", split)
    return [row for path in paths for row in pq.read_table(path).to_pylist()]


def without(rows, *names):
    return [{name: cell for name, cell in row.items() if name not in names} for row in rows]


def document(n, longest=40):
    """Its ids tell its number."""
    return {"tokens": [100 + n] * (1 + n * 7 % longest), "id": f"d{n}", "meta": {"n": n}}


@pytest.fixture
def documents(tmp_path):
    return write_jsonl(tmp_path / "in.jsonl", map(document, range(60)))


def corpus(source, output, **flags):
    flags = {"format": "parquet", "eod_id": EOD, "append_eod": True} | flags
    return run("lm_corpus", input=source, output=output, **flags).output


def assert_values_match_sequences(rows):
    assert any(len(row["id"]) > 1 for row in rows)
    for row in rows:
        starts = np.cumsum([0, *row["seq_lengths"][:-1]])
        assert row["id"] == [f"d{n}" for n in row["meta.n"]]
        for start, n in zip(starts, row["meta.n"], strict=True):
            assert row["input_ids"][start] in (100 + n, EOD)


@pytest.mark.parametrize(
    ("job", "flags"),
    [
        ("lm_corpus", {}),
        ("codegeex", {"language": "none"}),
        ("dialog", {}),
        ("finetune", {}),
        ("finetune", {"max_seq_length": 16}),
        ("squad", {}),
        ("squad", {"mode": "dev"}),
        ("bert", {"dupe_factor": 2}),
    ],
)
def test_each_job_gives_the_same_rows_with_their_records_fields(tmp_path, job, flags):
    flags = flags_for(job, tmp_path, 1) | flags | {"format": "parquet", "shuffle": True}
    records = map(json.loads, flags["input"].read_text().splitlines())
    write_jsonl(flags["input"], (one | {"About": {"n": [n]}} for n, one in enumerate(records)))
    plain = run(job, **flags, validation_fraction=0.3, output=tmp_path / "plain").output
    keep = ["about.n.0,ballast", "about.n"]
    kept = run(job, **flags, validation_fraction=0.3, keep=keep, output=tmp_path / "kept").output
    decode, seen = reference(flags["tokenizer"]).decode, set()
    for split in (flags.get("mode", "train"), "validation"):
        rows = rows_in(kept, split)
        assert without(rows, "about.n.0", "about.n", "ballast") == rows_in(plain, split)
        for row in rows:
            n, ids = row["about.n.0"], row.get("input_ids") or row.get("context") or row["input"]
            if job == "bert":  # some of its ids are masked
                ids = ids[: row["segment_ids"].index(1)]
                for place, id in zip(row["masked_lm_positions"], row["masked_lm_ids"], strict=True):
                    ids[place : place + 1] = [id] * (place < len(ids))
            assert row["about.n"] == [n]
            assert str(n) in decode(ids) or "it ends" in decode(ids)
            seen.add(n)
    assert seen == set(range(RECORDS))


@pytest.mark.parametrize("fit", ["pack", "concat", "window", "pad"])
def test_fitted_rows(tmp_path, documents, fit):
    flags = {"seq_length": 15, "fit": fit, "sliding_stride": 5}
    rows = rows_in(corpus(documents, tmp_path / "kept", keep="id,meta.n", **flags))
    assert without(rows, "id", "meta.n") == rows_in(corpus(documents, tmp_path / "plain", **flags))
    if fit in ("pack", "concat"):
        assert_values_match_sequences(rows)
    else:
        assert all(row["id"] == f"d{row['input_ids'][0] - 100}" for row in rows)


def test_sections_of_fill_in_the_middle(tmp_path):
    records = [{"text": f"{word}\n" * 60, "word": word} for word in ("cat", "dog")]
    source = write_jsonl(tmp_path / "in.jsonl", records)
    flags = {"tokenizer": GPT2, "fim_rate": 1, "seq_length": 31, "eod_id": 50256}
    rows = rows_in(corpus(source, tmp_path / "out", keep="word", **flags))
    assert len(rows) > 4
    for row in rows:
        parts = np.split(row["input_ids"], np.cumsum(row["seq_lengths"]))[:-1]
        for ids, word in zip(parts, row["word"], strict=True):
            assert word in reference(GPT2).decode(ids[ids < 50256])


def test_packed_rows_are_split_unpacked_and_packed_again(tmp_path, documents):
    packed = corpus(documents, tmp_path / "packed", keep="id,meta.n", seq_length=63)
    flags = {"input": packed, "format": "parquet", "validation_fraction": 0.3}
    for name, more in {"same": {}, "longer": {"seq_length": 99}}.items():
        out = run("convert", **flags, **more, output=tmp_path / name).output
        rows = rows_in(out) + rows_in(out, "validation")
        assert_values_match_sequences(rows)
        assert sorted(n for row in rows for n in row["meta.n"]) == list(range(60))
    out = run("convert", input=packed, format="parquet", fit="none", output=tmp_path / "d").output
    assert sorted(rows_in(out), key=lambda row: row["meta.n"]) == [
        {"input_ids": [*document(n)["tokens"], EOD], "id": f"d{n}", "meta.n": n} for n in range(60)
    ]


def test_lmdb_dicts_packed_without_lengths(tmp_path):
    values = {n: {"x": {"ids": np.full(1 + n, 100 + n)}, "n": np.int64(n)} for n in range(20)}
    source = write_lmdb(tmp_path / "db", values | {20: (np.arange(3),)})
    flags = {"seq_length": 31, "fit": "pack", "eod_id": EOD, "max_reject_fraction": 0.1}
    out = tmp_path / "out"
    run("codegeex", input=source, ids_field="x.IDS", keep="n", output=out, **flags)
    assert "is not a dict" in reasons_by_position(out)[20]
    run("convert", input=out, format="parquet", fit="none", output=tmp_path / "documents")
    found = {row["n"]: row["input_ids"] for row in rows_in(tmp_path / "documents")}
    assert found == {n: [*[100 + n] * (1 + n), EOD] for n in range(20)}


def test_tfrecord(tmp_path):
    source = write_by_hand(tmp_path / "data", [{"ids": [n, 1], "n": [n]} for n in range(40)])
    flags = {"input": source, "format": "parquet", "validation_fraction": 0.5}
    for name, columns in {"all": {}, "some": {"columns": "ids"}}.items():
        plain = run("tfrecord", **flags, **columns, output=tmp_path / name).output
        kept = run("tfrecord", **flags, **columns, keep="n", output=tmp_path / f"{name}2").output
        assert rows_in(kept) == [row | {"n": row["ids"][:1]} for row in rows_in(plain)]
        assert {c["name"]: c["role"] for c in manifest_of(kept)["schema"]}["n"] == "metadata"
    with pytest.raises(JobError, match=r"no feature 'm'. Set .*keep.* to some of: ids, n"):
        run("tfrecord", **flags, keep="m", output=tmp_path / "typo")


def saved_as(path, records):
    if path.suffix == ".jsonl":
        return write_jsonl(path, records)
    write = pq.write_table if path.suffix == ".parquet" else pyarrow.feather.write_feather
    write(pa.Table.from_pylist(records), path)
    return path


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.arrow"])
def test_stored_columns_survive_packing(tmp_path, name):
    source = saved_as(tmp_path / name, list(map(document, range(60))))
    fit = FitToSeqLen(64, eod_id=EOD, method="pack", with_seq_lengths=True, column="tokens")
    read = ReadShards(source, columns=["tokens"], keep=["id", "meta.n"])
    out = written(lambda p: p | read | SplitValidation(0.2, by="meta.n") | fit, tmp_path / "out")
    assert_values_match_sequences([row | {"input_ids": row["tokens"]} for row in rows_in(out)])
    for keep, message in {
        "di": "keep.* to some of: tokens, id",
        "meta.m": "'meta.m'.*[ <]n",
    }.items():
        read = ReadShards(source, columns=["tokens"], keep=[keep])
        with pytest.raises(JobError, match=message):
            written(lambda p, read=read: p | read, tmp_path / "typo")


def test_a_mixture(tmp_path):
    records = [{"input_ids": [100 + n], "n": n, "other": 0} for n in range(9)]
    source = write_jsonl(tmp_path / "in.jsonl", records)
    run("convert", input=source, format="parquet", output=tmp_path / "rows")
    read = ReadMixture([tmp_path / "rows"], [1], columns=["input_ids"], keep=["n"])
    fit = FitToSeqLen(18, eod_id=EOD, method="pack")
    (row,) = rows_in(written(lambda p: p | read | fit, tmp_path / "out"))
    assert list(row) == ["input_ids", "n"]
    assert row["n"] == [id - 100 for id in row["input_ids"][::2]]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.arrow"])
def test_chunks_end_where_they_do_without_kept_fields(tmp_path, monkeypatch, name):
    monkeypatch.setattr("trainshards.inputs.records.portion.TARGET_BYTES", 2000)
    source = saved_as(tmp_path / name, [{"text": "a" * 50, "url": "u" * 200}] * 200)
    sizes = [[len(one.table) for one in chunks(source, keep=keep)] for keep in ((), ["url"])]
    assert sizes[0] == sizes[1]
    assert len(sizes[0]) > 2


def test_csv_gives_the_values_of_json(tmp_path):
    records = [
        {"context": "1", "completion": "2", "N": n, "x": n / 2, "ok": n > 0, "zip": f"0{n}"}
        for n in range(3)
    ]
    with (tmp_path / "a.csv").open("w") as file:
        writer = csv.DictWriter(file, list(records[0]))
        writer.writeheader()
        writer.writerows(records)
    flags = {"tokenizer": GPT2, "format": "parquet", "keep": "n,x,ok,zip,Context"}
    for source in (tmp_path / "a.csv", write_jsonl(tmp_path / "a.jsonl", records)):
        out = run("finetune", input=source, output=tmp_path / source.suffix[1:], **flags).output
        row = without(rows_in(out), "context", "completion")[1]
        assert json.dumps(row) == '{"n": 1, "x": 0.5, "ok": true, "zip": "01", "Context": "1"}'


def test_a_record_without_the_field_costs_no_other(tmp_path):
    records = [document(0), {"tokens": [5]}, document(1) | {"id": None}, document(2)]
    source = write_jsonl(tmp_path / "in.jsonl", records)
    out = corpus(source, tmp_path / "out", keep="id", seq_length=63, max_reject_fraction=0.5)
    assert [row["id"] for row in rows_in(out)] == [["d0", "d2"]]
    assert reasons_by_position(out) == {
        2: "the record has no field 'id' to keep; its fields are: tokens",
        3: "the kept field 'id' holds a null",
    }


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.arrow"])
def test_a_misspelt_name_stops_the_job_before_it_stages(tmp_path, monkeypatch, name):
    monkeypatch.setattr("trainshards.inputs.read_task._MOST_RECORDS", 50)
    source = saved_as(tmp_path / name, list(map(document, range(60))))
    with pytest.raises(
        JobError, match=r"(?s)a sample.*'di' to keep; its fields are: tokens, id, m"
    ):
        corpus(source, tmp_path / "out", keep="di")


@pytest.mark.parametrize(
    ("job", "flags", "message"),
    [
        ("lm_corpus", {"keep": "n"}, "bin holds only ids.*format"),
        ("lm_corpus", {"keep": "n", "format": "parquet,megatron"}, "megatron holds only ids"),
        ("lm_corpus", {"keep": "labels", "format": "parquet"}, "keep.LABELS"),
        ("lm_corpus", {"keep": "n,", "format": "parquet"}, "must be a list of names"),
        ("lm_corpus", {"keep": "tags", "format": "parquet", "seq_length": 9}, "'tags.0'"),
        ("codegeex", {"keep": "input_ids"}, "a later step makes a column"),
        ("codegeex", {"keep": "id", "fit": "pack"}, "MindRecord cannot hold"),
        ("squad", {"keep": "id"}, "(?s)the source has a column.*'ID'"),
        ("squad", {"keep": "cls_index"}, "a later step makes a column"),
        ("finetune", {"keep": "id", "max_seq_length": 9}, "a later step makes a column"),
    ],
)
def test_what_cannot_be_kept(tmp_path, job, flags, message):
    flags = flags_for(job, tmp_path, 1) | flags
    more = {"id": "a", "tags": ["a", "b"], "input_ids": 1, "cls_index": 1}
    write_jsonl(flags["input"], [json.loads(flags["input"].read_text().split("\n")[0]) | more])
    with pytest.raises(JobError, match=message):
        run(job, **flags, output=tmp_path / "out")


def test_fields_that_only_feed_a_step_stop_nothing(tmp_path):
    records = [{"tokens": [1], "url": "a", "tags": ["x", "y"]}, {"tokens": [2]}]
    source = write_jsonl(tmp_path / "in.jsonl", records)

    def packed(p, step):
        rows = p | ReadCorpus(source, keep=["url", "tags"]) | step | Tokenize(None)
        return rows | FitToSeqLen(4, eod_id=EOD, method="pack")

    every = FilterRows(lambda row: True)
    for format in ("mindrecord", "megatron"):
        out = written(lambda p: packed(p, every), tmp_path / format, format)
        assert {k: v.tolist() for k, v in trainshards.open(out)[0].items()} == {
            "input_ids": [1, EOD, 2, EOD]
        }
    with pytest.raises(JobError, match="packed row cannot be written, since column 'url' holds a"):
        written(lambda p: packed(p, every), tmp_path / "null")
    filled = MapRows(lambda row: row | {"url": row["url"] or ""})
    assert rows_in(written(lambda p: packed(p, filled), tmp_path / "filled"))[0]["url"] == ["a", ""]


def test_a_pipeline_must_pass_the_flag_on(tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", [{"text": "a", "b": 1, "c": 2, "d": 3}])

    @dataclass(frozen=True, kw_only=True)
    class Options(JobOptions):
        count: int = 3

    def pipeline(p, options):
        read = ReadDocuments(options.input, keep=options.keep[: options.count])
        return p | read | WriteToParquet(options.output)

    flags = {"input": source, "output": tmp_path / "out", "format": "parquet"}
    flags |= {"keep": ["b", "c", "--keep", "d"], "options": Options}
    with pytest.raises(UsageError, match=r"keep.* is given, and the pipeline does not pass it"):
        run_pipeline(pipeline, **flags, count=2)
    run_pipeline(pipeline, **flags)
    assert rows_in(tmp_path / "out") == [{"text": "a", "b": 1, "c": 2, "d": 3}]


def test_the_title_of_nested_squad(tmp_path):
    question = {"id": "q", "question": "Who?", "answers": [{"text": "Al", "answer_start": 0}]}
    article = {"title": "T", "paragraphs": [{"context": "Al did. " * 20, "qas": [question]}]}
    (tmp_path / "a.json").write_text(json.dumps({"data": [article]}))
    flags = {"max_seq_length": 32, "max_query_length": 8, "keep": "title,ID"}
    run("squad", input=tmp_path / "a.json", tokenizer=BERT, output=tmp_path / "out", **flags)
    assert [(row["title"], row["ID"]) for row in rows_in(tmp_path / "out")] == [("T", "q")] * 3


@pytest.mark.slow
def test_loaders_take_such_an_output(tmp_path, documents):
    from torch.utils.data import DataLoader

    from trainshards.loaders.pytorch import PackedCollator, PadCollator, ShardDataset, collator_for

    kept = ShardDataset(corpus(documents, tmp_path / "kept", keep="id,meta.n", seq_length=63))
    plain = ShardDataset(corpus(documents, tmp_path / "plain", seq_length=63))
    for collate in (collator_for(kept), PackedCollator(trust_model=True), PadCollator()):
        one, other = (next(iter(DataLoader(d, 4, collate_fn=collate))) for d in (kept, plain))
        assert one["input_ids"].tolist() == other["input_ids"].tolist()
    assert [list(ids) for ids in one["id"]] == [row["id"] for row in rows_in(tmp_path / "kept")[:4]]
    assert PadCollator()([{"tags": []}, {"tags": ["a"]}]) == {"tags": [[], ["a"]]}
