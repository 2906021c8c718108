"""Outputs of released format versions. They must open, whole, in every later release."""

import shutil
from pathlib import Path

import pytest

import trainshards
from tests.support.duplicates import dropped_in
from tests.support.inputs import write_jsonl
from tests.support.jobs import run
from tests.support.outputs import ids_of
from tests.support.servers import upload
from trainshards.audit.verification import faults_of
from trainshards.catalog.manifest import read_manifest
from trainshards.catalog.outputs import Output

VERSION_1 = Path(__file__).parents[2] / "stored/version-1"
VERSION_2 = VERSION_1.with_name("version-2")
VERSION_3 = VERSION_1.with_name("version-3")
KEYS = VERSION_1.with_name("version-3-keys") / "near"
RECORDS = VERSION_1.with_name("version-3-records")
IDS = [[1, 200, 40_000], [70_000], [0, 5]]
MIXED = [
    {"ids": [1, -300], "weights": [0.5], "label": 3, "name": "é中"},
    {"ids": [2**40], "weights": [1.5, -2.0], "label": -1, "name": ""},
]


@pytest.mark.parametrize(
    "format", ["mindrecord", "megatron", "bin", "parquet", "tfrecord", "lmdb", "jsonl"]
)
def test_token_rows(tmp_path, format):
    assert [
        row["input_ids"].tolist() for row in trainshards.open(VERSION_1 / "ids", format=format)
    ] == IDS
    run("convert", input=VERSION_1 / "ids" / format, output=tmp_path, format="jsonl")
    assert ids_of(tmp_path) == IDS


@pytest.mark.parametrize("format", ["mindrecord", "parquet", "tfrecord", "lmdb", "jsonl"])
def test_rows_of_several_kinds(format):
    rows = trainshards.open(VERSION_1 / "mixed", format=format)
    assert [
        {name: v if name == "name" else v.tolist() for name, v in row.items()} for row in rows
    ] == MIXED


@pytest.mark.parametrize(
    "folder",
    [
        *(VERSION_1 / name for name in ("ids", "mixed")),
        *(VERSION_2 / name for name in ("ids", "appended", "chat", "mixture", "blocks", "olmo")),
        VERSION_3 / "origins",
        KEYS,
        *(RECORDS / name for name in ("jsonl", "parquet")),
    ],
    ids=lambda folder: f"{folder.parent.name}/{folder.name}",
)
def test_they_verify(folder):
    assert faults_of(Output(folder, read_manifest(folder)), None) == []


def listed(rows):
    return [{name: value.tolist() for name, value in row.items()} for row in rows]


@pytest.mark.parametrize("format", ["nanogpt", "llmc", "arrow"])
def test_the_formats_that_version_2_added(format):
    for split, ids in {"train": [[1, 200, 40_000], [0, 5]], "validation": [[7], [9]]}.items():
        rows = trainshards.open(VERSION_2 / "ids", split, format=format)
        assert listed(rows) == [{"input_ids": row} for row in ids]


def test_olmo():
    assert listed(trainshards.open(VERSION_2 / "olmo")) == [
        {"input_ids": [1, 200, 70_000], "labels": [-100, 200, 70_000]},
        {"input_ids": [0, 5], "labels": [-100, 5]},
    ]


# The vocabulary is [PAD] [UNK] [CLS] [SEP] [MASK] one two three, and [SEP] ends a document.
PACKED = [
    {"input_ids": [5, 6, 3, 7, 3], "seq_lengths": [3, 2]},
    {"input_ids": [6, 6, 3, 3, 3], "seq_lengths": [3]},
]


@pytest.mark.parametrize("format", ["mindrecord", "parquet"])
def test_parts_roles_and_rejects(format):
    rows = trainshards.open(VERSION_2 / "appended", format=format)
    assert listed(rows) == PACKED
    assert [column.role for column in rows.schema] == ["tokens", "seq_lengths"]
    assert [part["counts"]["records_rejected"] for part in rows.manifest["parts"]] == [1, 0]


def test_an_output_of_version_2_takes_another_part(tmp_path):
    output = shutil.copytree(VERSION_2 / "appended", tmp_path / "out")
    source = write_jsonl(tmp_path / "third.jsonl", [{"text": "three two one"}])
    flags = {"tokenizer": output / "tokenizer", "seq_length": 4, "format": "mindrecord,parquet"}
    run("lm_corpus", input=source, output=output, append=True, **flags)
    added = {"input_ids": [7, 6, 5, 3, 3], "seq_lengths": [4]}
    assert listed(trainshards.open(output)) == [*PACKED, added]
    assert not trainshards.open(output).has_origins
    assert faults_of(Output(output, read_manifest(output)), None) == []


@pytest.mark.parametrize("folder", [VERSION_1 / "ids", VERSION_2 / "appended"])
def test_outputs_without_origins_say_so_and_are_the_origins_of_later_ones(tmp_path, folder):
    rows = trainshards.open(folder)
    assert not rows.has_origins
    with pytest.raises(trainshards.JobError, match="has no origins, since an earlier release"):
        trainshards.mix({rows: 1}).origins(0)
    run("mix", input=folder, weights=1, output=tmp_path)
    mixed = trainshards.open(tmp_path)
    for index, row in enumerate(mixed):
        (origin,) = mixed.origins(index)
        assert origin.source == str(folder)
        assert listed([rows[origin.position - 1]]) == listed([row])


def test_origins_and_filtered_records():
    rows, first = trainshards.open(VERSION_3 / "origins"), "/srv/first.jsonl"
    assert [row["input_ids"] for row in listed(rows)] == [[1, 2, 0, 3], [4, 5, 0, 0], [6, 0, 0, 0]]
    assert [rows.origins(index) for index in range(3)] == [
        [(first, "line", 1, "a", range(3), 0), (first, "line", 3, 7, range(3, 4), 0)],
        [(first, "line", 3, 7, range(3), 1)],
        [("/srv/second.jsonl", "line", 1, None, range(2), 0)],
    ]


def test_whole_records():
    lines = ['{"text": "é中", "n": 1.10}\n', '{"meta":{"tags":[1,null]},"text":"b"}\n']
    assert [row["record"] for row in trainshards.open(RECORDS / "jsonl")] == lines
    assert [row["record"] for row in trainshards.open(RECORDS / "parquet")] == [
        {"text": "é中", "image": b"\xff", "meta": {"tags": [1, None]}},
        {"text": "b", "image": None, "meta": None},
    ]


def test_keys_find_the_duplicates_of_texts_that_have_gone(tmp_path):
    long = " ".join(f"word{n}" for n in range(900))
    texts = ["Un café, s'il vous plaît.", "北京是中国的首都", f"{long} and more", "New."]
    path = write_jsonl(tmp_path / "in.jsonl", [{"text": text} for text in texts])
    flags = {"dedup": "near", "dedup_against": KEYS, "max_drop_fraction": 1}
    run("clean", input=path, output=tmp_path / "out", **flags)
    assert [(one["rule"], one["match"]["position"]) for one in dropped_in(tmp_path / "out")] == [
        ("exact_duplicate", 1),
        ("near_duplicate", 2),
        ("near_duplicate", 3),
    ]


def test_keys_of_conversations(tmp_path):
    answer = " ".join(f"word{n}" for n in range(60))
    turns = [("What is 2 + 2?", "4"), ("what is 2+2", "4."), ("Count!", answer), ("2 * 2?", "4")]
    path = write_jsonl(tmp_path / "in.jsonl", [{"prompt": q, "completion": a} for q, a in turns])
    flags = {"dedup": "near", "dedup_against": KEYS.with_name("chats"), "max_drop_fraction": 1}
    run("clean", input=path, output=tmp_path / "out", conversations=True, **flags)
    rules = [one["rule"] for one in dropped_in(tmp_path / "out")]
    assert rules == ["exact_duplicate", "near_duplicate", "near_duplicate"]


def test_a_trainers_layout():
    assert listed(trainshards.open(VERSION_2 / "chat")) == [
        {"input_ids": [2, 5, 3, 2, 6, 3], "labels": [-100] * 4 + [6, 3], "attention_mask": [1] * 6}
    ]


def test_a_mixture():
    rows = trainshards.open(VERSION_2 / "mixture")
    assert sorted(listed(rows), key=str) == PACKED
    assert [source["rows"] for source in rows.manifest["counts_by_source"].values()] == [2]


def test_block_checksums_serve_a_streaming_reader(tmp_path, gcs):
    upload(VERSION_2 / "blocks", f"{gcs}/sound")
    rows = trainshards.open(f"{gcs}/sound", cache_dir=tmp_path / "cache")
    assert listed(rows) == [{"input_ids": [number] * 4000} for number in range(33)]

    damaged = shutil.copytree(VERSION_2 / "blocks", tmp_path / "damaged")
    (shard,) = damaged.glob("train/*.bin")
    shard.write_bytes(shard.read_bytes()[:-1] + b"\1")
    upload(damaged, f"{gcs}/damaged")
    with pytest.raises(trainshards.JobError, match="checksum"):
        trainshards.open(f"{gcs}/damaged", cache_dir=tmp_path / "cache")[32]
