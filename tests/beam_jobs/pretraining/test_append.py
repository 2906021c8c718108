import json
import shutil
from pathlib import Path

import pytest

import trainshards
from tests.support.corpora import documents, texts, write_ids, write_texts
from tests.support.every_job import flags_for
from tests.support.examples import write_by_hand
from tests.support.file_operations import before_each_operation, is_new_state
from tests.support.inputs import codegeex_lmdb, write_jsonl
from tests.support.jobs import command, new_pipeline, run, run_pipeline
from tests.support.outputs import (
    SHARDED,
    assert_manifest_describes,
    contents_of,
    ids_of,
    manifest_of,
    rows_of,
    shard_paths,
)
from tests.support.tokenizers import BERT, GPT2
from trainshards.audit.verification import faults_of
from trainshards.catalog.manifest import read_manifest
from trainshards.catalog.outputs import Output
from trainshards.errors import JobError, UsageError
from trainshards.sink.provenance import file_lists
from transforms import FilterRows, ReadDocuments, ReadShards, WriteToParquet


@pytest.fixture
def append(tmp_path):
    """Adds a file of these documents to the input, if there are any, and runs with --append."""

    def run_with(rows=(), **flags):
        if rows:
            write_ids(tmp_path / f"in/{len(list(tmp_path.glob('in/*')))}.jsonl", rows)
        usual = {"input": tmp_path / "in", "output": tmp_path / "out", "append": True}
        return run("lm_corpus", **usual | flags)

    return run_with


def is_sound(folder):
    return faults_of(Output(folder, read_manifest(folder)), None) == []


def test_parts_in_every_format(tmp_path, append):
    flags = {"format": ",".join(SHARDED), "validation_fraction": 0.2, "num_shards": 2}
    out, old, sides = tmp_path / "out", {}, {"train": [], "validation": []}
    for first, count in ((0, 60), (60, 1), (61, 39)):
        assert append(documents(count, first), **flags).is_new
        assert_manifest_describes(out)
        assert is_sound(out)
        now = contents_of(out)
        assert all(now[path] == old[path] for path in old if not path.endswith((".json", ".yaml")))
        for split, before in sides.items():
            sides[split] = ids_of(out, split=split)
            assert sides[split][: len(before)] == before
            assert all(ids_of(out, format, split) == sides[split] for format in SHARDED)
            for format in SHARDED:
                assert (paths := shard_paths(out, format, split)) == sorted(paths)
        old = now
    assert sorted(sides["train"] + sides["validation"]) == [
        *documents(60),
        *documents(1, 60),
        *documents(39, 61),
    ]
    manifest = manifest_of(out)
    assert [part["counts"]["records_read"] for part in manifest["parts"]] == [60, 1, 39]
    assert (manifest["counts"]["records_read"], manifest["input"]["file_count"]) == (100, 3)
    assert not append(**flags).is_new
    assert contents_of(out) == old
    # The files alone still make one data set, in the same order.
    copy = shutil.copytree(out / "megatron/train", tmp_path / "copy")
    assert [row["input_ids"].tolist() for row in trainshards.open(copy)] == sides["train"]


def test_old_files_are_not_read_and_need_not_be_given(tmp_path, append, monkeypatch):
    append(documents(500))
    monkeypatch.setattr(file_lists, "crc_of", None)
    append(documents(5, 500))
    append(input=write_ids(tmp_path / "elsewhere.jsonl", documents(5, 505)))
    assert [ids[0] for ids in ids_of(tmp_path / "out")] == list(range(510))


def test_another_size_of_chunks_is_named_as_a_change_and_yet_may_append(tmp_path):
    def write(records, **flags):
        read = ReadDocuments(tmp_path / "in", records_per_chunk=records)
        return run_pipeline(lambda p: p | read | WriteToParquet(tmp_path / "out"), **flags)

    write_texts(tmp_path / "in/a.jsonl", texts(20))
    write(5)
    with pytest.raises(JobError, match="records_per_chunk was 5, and is now 7"):
        write(7)
    write_texts(tmp_path / "in/b.jsonl", texts(30)[20:])
    write(7, append=True)
    assert manifest_of(tmp_path / "out")["counts"]["rows_written"] == 30


def test_a_script_beside_old_data_does_not_become_a_document(tmp_path, append):
    write_texts(tmp_path / "in/a.jsonl", texts(20))
    (tmp_path / "in/download.py").write_text("print(1)\n")
    append(tokenizer=GPT2)
    assert not append(tokenizer=GPT2).is_new


def test_what_differs_is_told_and_nothing_changes(tmp_path, append):
    flags = {"tokenizer": GPT2, "seq_length": 15}
    append(documents(10), **flags)
    before = contents_of(tmp_path / "out")
    write_ids(tmp_path / "in/new.jsonl", documents(5, 10))
    for other, message in (
        ({"seq_length": 31}, "--seq_length was 15, and is now 31"),
        ({"tokenizer": BERT}, "the tokenizer is another"),
        ({"format": "parquet"}, "--format was bin, and is now parquet"),
        ({"validation_fraction": 0.5}, "--validation_fraction was 0.0, and is now 0.5"),
        ({"fim_rate": 0.5}, "--fim_rate was 0.0, and is now 0.5"),
        ({"limit": 3}, "takes whole files, so it excludes --limit"),
        ({"overwrite": True}, "--append keeps what --overwrite would replace"),
    ):
        with pytest.raises(JobError, match=message):
            append(**flags | other)
    with pytest.raises(JobError, match="--append adds the files that it lacks"):
        run("lm_corpus", input=tmp_path / "in", output=tmp_path / "out", **flags)
    write_ids(tmp_path / "in/0.jsonl", documents(10)[::-1])
    with pytest.raises(JobError, match=r"0\.jsonl is in the output already and was modified"):
        append(**flags)
    write_ids(tmp_path / "in/0.jsonl", documents(11))
    with pytest.raises(JobError, match=r"already and had [\d,]+ bytes and has"):
        append(**flags)
    assert contents_of(tmp_path / "out") == before


def test_outputs_that_cannot_grow(tmp_path, append):
    write_ids(tmp_path / "in/0.jsonl", documents(3))
    for flags in ({"format": "nanogpt"}, {"trainer": "lora"}):
        with pytest.raises(UsageError, match="reads one file for each split"):
            append(**flags)
    assert not (tmp_path / "out").exists()
    append()
    shard_paths(tmp_path / "out")[0].unlink()
    with pytest.raises(JobError, match="is missing, so nothing was appended"):
        append(documents(3, 3))


def test_other_columns_are_refused(tmp_path):
    flags = {
        "input": tmp_path / "in",
        "output": tmp_path / "out",
        "format": "arrow",
        "append": True,
    }
    write_jsonl(tmp_path / "in/a.jsonl", [{"a": 1.5, "b": [1]}])
    run("convert", **flags)
    write_jsonl(tmp_path / "in/b.jsonl", [{"b": [2], "a": 2}])
    run("convert", **flags)
    assert json.dumps(rows_of(tmp_path / "out")) == '[{"a": 1.5, "b": [1]}, {"a": 2.0, "b": [2]}]'
    for record in ({"a": 1.5}, {"a": 1.5, "b": [0.5]}):
        write_jsonl(tmp_path / "in/c.jsonl", [record])
        with pytest.raises(
            JobError, match=r"has the columns a float64, b int64\[-1\], and the new"
        ):
            run("convert", **flags)


def test_each_part_accounts_for_its_rejects(tmp_path, append):
    append([*documents(9), []], max_reject_fraction=0.2)
    with pytest.raises(JobError, match="1 of 2 records"):
        append([[5], []], max_reject_fraction=0.2)
    assert len(manifest_of(tmp_path / "out")["parts"]) == 1
    manifest = append(max_reject_fraction=0.5).manifest
    assert [reason["records"] for reason in manifest["reject_reasons"]] == [2]
    assert "1.jsonl" in (tmp_path / "out" / manifest["parts"][1]["rejects"]).read_text()
    assert is_sound(tmp_path / "out")


def test_more_files_than_a_manifest_lists(tmp_path, append):
    for number in range(130):
        write_ids(tmp_path / f"in/m{number}.jsonl", [[number]])
    append()
    append([[130]])
    (tmp_path / "in/m120.jsonl").unlink()
    append(input=[write_ids(tmp_path / "in/z.jsonl", [[131]]), tmp_path / "in"])
    assert ids_of(tmp_path / "out") == [[number] for number in range(132)]
    assert is_sound(tmp_path / "out")


def test_an_output_that_records_no_input_is_refused(tmp_path):
    out = shutil.copytree(Path(__file__).parents[2] / "stored/version-1/ids", tmp_path / "out")
    source = write_jsonl(tmp_path / "new.jsonl", [{"input_ids": [7, 8]}])
    with pytest.raises(JobError, match=r"Nothing tells what .* is made from"):
        run("convert", input=source, output=out, format="bin", append=True)


@pytest.mark.slow
@pytest.mark.parametrize("order", [1, -1], ids=["small first", "large first"])
def test_minddataset_reads_all_parts_as_one_list(tmp_path, append, mindspore, order):
    """The later parts have rows that outgrow a page, and pages that outgrow the header."""
    parts = [documents(3), [[3] + [40_000] * 300_000], documents(20_000, 4, longest=200)][::order]
    for rows in parts:
        append(rows, format="mindrecord")
    expected = [row for rows in parts for row in rows]
    files = sorted((tmp_path / "out/train").glob("*.mindrecord"))
    assert [row["input_ids"].tolist() for row in mindspore.read(files)] == expected
    assert ids_of(tmp_path / "out") == expected


@pytest.mark.slow
def test_squad_counts_on_and_minddataset_reads_its_plain_fields(tmp_path, mindspore):
    def questions(name, numbers, context):
        answers = {"text": ["a"], "answer_start": [0]}
        records = (
            {"id": f"{n}", "question": "Q?", "context": context, "answers": answers}
            for n in numbers
        )
        return write_jsonl(tmp_path / f"in/{name}.jsonl", records)

    flags = {"input": tmp_path / "in", "tokenizer": BERT, "format": "mindrecord"}
    for name, numbers in (("a", range(2)), ("b", range(2, 3000))):
        questions(name, numbers, "a b c")
        run("squad", **flags, output=tmp_path / "parts", append=True)
    run("squad", **flags, output=tmp_path / "whole")
    assert rows_of(tmp_path / "parts") == rows_of(tmp_path / "whole")
    found = mindspore.read(shard_paths(tmp_path / "parts"))
    assert [(str(r["qas_id"]), r["example_index"].item()) for r in found] == [
        (f"{n}", n) for n in range(3000)
    ]


@pytest.mark.parametrize("job", ["codegeex", "tfrecord", "finetune", "dialog", "chat"])
def test_parts_hold_the_rows_of_one_run(tmp_path, job):
    first, second = (flags_for(job, tmp_path / name) for name in "ab")
    # A copy would be read once.
    if job == "codegeex":
        second["input"] = codegeex_lmdb(tmp_path / "db", documents(9))
    elif job == "tfrecord":
        write_by_hand(second["input"], [{"ids": [n, 2]} for n in range(9)])
    else:
        second["input"].write_bytes(b"".join(first["input"].read_bytes().splitlines(True)[::-1]))
    both = first | {"input": [first["input"], second["input"]]}
    run(job, **first, output=tmp_path / "parts")
    run(job, **both, output=tmp_path / "parts", append=True)
    run(job, **both, output=tmp_path / "whole")
    assert rows_of(tmp_path / "parts") == rows_of(tmp_path / "whole")
    counts = [manifest_of(tmp_path / name)["counts"] for name in ("parts", "whole")]
    assert counts[0] | {"tokens_encoded": 0} == counts[1] | {"tokens_encoded": 0}  # distinct texts
    assert len(manifest_of(tmp_path / "parts")["parts"]) == 2
    assert not run(job, **both, output=tmp_path / "parts", append=True).is_new
    assert is_sound(tmp_path / "parts")


def test_shards_named_after_equal_file_names(tmp_path):
    for week in "ab":
        source = write_by_hand(tmp_path / week / "data.tfrecord", [{"ids": [ord(week)]}])
        run("tfrecord", input=source, output=tmp_path / "out", per_file=True, append=True)
    assert rows_of(tmp_path / "out") == [{"ids": [97]}, {"ids": [98]}]


def test_a_conversion_follows_a_growing_output(tmp_path, append):
    for first in (0, 5):
        append(documents(5, first), format="parquet")
        run(
            "convert",
            input=tmp_path / "out",
            output=tmp_path / "gpu",
            format="megatron",
            append=True,
        )
    assert ids_of(tmp_path / "gpu") == ids_of(tmp_path / "out")
    assert trainshards.open(tmp_path / "gpu").settings["objective"] == "causal_lm"


def test_a_pipeline_of_ones_own(tmp_path):
    def run_with(least):
        (result,) = run_pipeline(
            lambda p: (
                p
                | ReadShards(tmp_path / "in")
                | FilterRows(lambda row: row["n"] >= least)
                | WriteToParquet(tmp_path / "out", append=True)
            )
        )
        return result.manifest

    for number in (5, 1, 6):  # one part has no row
        write_jsonl(tmp_path / f"in/f{number}.jsonl", [{"n": number}])
        manifest = run_with(3)
    assert rows_of(tmp_path / "out") == [{"n": 5}, {"n": 6}]
    assert manifest["counts"]["records_filtered"] == 1
    with pytest.raises(JobError, match="or a value that it uses, has changed"):
        run_with(4)
    with pytest.raises(UsageError, match=r"under beam_jobs\.run"):
        new_pipeline() | ReadShards(tmp_path / "in") | WriteToParquet(tmp_path / "b", append=True)


@pytest.mark.slow
def test_a_kill_at_every_operation_leaves_the_old_output_or_the_new(tmp_path, append):
    import datasets

    flags, out = {"format": "mindrecord,arrow"}, tmp_path / "out"
    append(old := documents(5), **flags)
    reader, states = trainshards.open(out), []

    def look(_):
        assert [row["input_ids"].tolist() for row in reader] == old
        states.append(shutil.copytree(out, tmp_path / f"state{len(states)}"))

    with before_each_operation(out, look):
        append(new := documents(4, 5), **flags)
    expected, seen, checked = contents_of(out), set(), set()
    for state in filter(lambda state: is_new_state(state, checked), states):
        assert is_sound(state)
        for rows in (
            [row["input_ids"].tolist() for row in trainshards.open(state)],
            [row["input_ids"].tolist() for row in trainshards.open(state / "mindrecord/train")],
            datasets.load_from_disk(state / "arrow")["train"]["input_ids"][:],
        ):
            assert rows in (old, old + new)
            seen.add(len(rows))
        assert all(Path(f"{data}.db").exists() for data in state.glob("mindrecord/*/*.mindrecord"))
        append(**flags, output=state)
        assert contents_of(state) == expected
    assert len(states) > 30
    assert seen == {5, 9}


def test_a_trainers_caches_may_stay(tmp_path, append):
    append(documents(5), format="arrow")
    (tmp_path / "out/train/cache-1.arrow").write_text("theirs")
    append(documents(5, 5), format="arrow")
    assert (tmp_path / "out/train/cache-1.arrow").read_text() == "theirs"
    assert len(trainshards.open(tmp_path / "out")) == 10


def test_in_an_object_store(tmp_path, gcs):
    for name, count in (("a", 3), ("b", 4)):
        source = codegeex_lmdb(tmp_path / name, documents(count))
        flags = {"seq_length": 7, "format": "mindrecord,arrow", "append": True}
        run("codegeex", input=source, output=f"{gcs}/out", **flags)
    assert len(trainshards.open(f"{gcs}/out")) == 7
    assert "is sound: 4 shards, 7 rows" in command("verify", f"{gcs}/out").stdout


@pytest.mark.slow
def test_the_command_tells_of_the_parts(tmp_path, append):
    append(documents(5))
    write_ids(tmp_path / "in/b.jsonl", documents(2, 5))
    summary = command(
        "lm_corpus", input=tmp_path / "in", output=tmp_path / "out", append=True
    ).stdout
    assert "2, of which the last added 2 rows from 2 records in 1 file" in summary
    assert "1.  5 rows from 5 records in 1 file" in command("describe", tmp_path / "out").stdout
    with pytest.raises(JobError, match="it was made in 2 parts"):
        run("lm_corpus", input=tmp_path / "in", output=tmp_path / "out")
    run("lm_corpus", input=tmp_path / "in", output=tmp_path / "out", overwrite=True)
    assert_manifest_describes(tmp_path / "out")
    assert len(manifest_of(tmp_path / "out")["parts"]) == 1
