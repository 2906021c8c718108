"""A large job writes each shard once, and gives the bytes that two passes would."""

import os
import random
import shutil
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

import trainshards
from tests.support.chats import template_file
from tests.support.file_operations import before_each_operation, is_new_state
from tests.support.inputs import write_jsonl
from tests.support.jobs import as_if_workers, run, run_pipeline
from tests.support.mindspore_peer import read_with_file_reader
from tests.support.outputs import (
    assert_manifest_describes,
    contents_of,
    ids_of,
    manifest_of,
    rows_of,
    shard_paths,
)
from tests.support.tokenizers import GPT2
from trainshards.core import stretches
from trainshards.core.stretches import cut_into_stretches, keep_busy
from trainshards.errors import JobError
from trainshards.inputs.records import RecordSource
from trainshards.sink import early
from trainshards.sink.layout.shards import _groups
from transforms import MapRows, ReadShards, WriteToShards, one_pass, two_pass

MANY = 1000  # workers, for whom no input here has enough stretches


@pytest.fixture(autouse=True)
def _small_shards(monkeypatch):
    """About 40 KB of input make four stretches, of four portions each."""
    monkeypatch.setattr(stretches, "_SHARD_BYTES", 12_000)
    monkeypatch.setattr("trainshards.inputs.plan._SMALLEST_PORTION", 2500)


def noting(function, calls):
    return lambda *arguments: calls.append(arguments) or function(*arguments)


@pytest.fixture
def seen(monkeypatch):
    """The early shards that were begun and those that were discarded."""
    log = {"begun": [], "discarded": []}
    for owner, name, key in [(early._Writer, "write", "begun"), (early, "discard", "discarded")]:
        monkeypatch.setattr(owner, name, noting(getattr(owner, name), log[key]))
    return log


def rows_with_ids(count=400, seed=0):
    chance = random.Random(seed)
    return [{"input_ids": chance.choices(range(10_000, 50_000), k=12)} for _ in range(count)]


def pages(count=400, seed=0):
    chance = random.Random(seed)
    words = (" ".join(map(str, chance.choices(range(1000), k=17))) for _ in range(count))
    return [{"id": number, "text": text} for number, text in enumerate(words)]


def both_ways(folder, job, records, **flags):
    """Checks that one worker and many give the same bytes, and the rows of equal shards."""
    flags["input"] = records if isinstance(records, os.PathLike) else folder / "in.jsonl"
    if isinstance(records, list):
        write_jsonl(flags["input"], records)
    run(job, **flags, output=folder / "once")
    with as_if_workers(MANY):
        run(job, **flags, output=folder / "twice")
    run(job, **flags, num_shards=1, output=folder / "equal")
    assert contents_of(folder / "once") == contents_of(folder / "twice")
    assert_manifest_describes(folder / "once")
    for split in manifest_of(folder / "once")["splits"]:
        once, equal = (trainshards.open(folder / one, split=split) for one in ("once", "equal"))
        assert rows_of(folder / "once", split=split) == rows_of(folder / "equal", split=split)
        for row in range(0, len(equal), 23):
            assert once.origins(row) == equal.origins(row)
    for name in ("rejects.jsonl", "dropped.jsonl", "records/train.i64"):
        assert contents_of(folder / "once").get(name) == contents_of(folder / "equal").get(name)
    return folder / "once"


@pytest.mark.parametrize(
    "format", ["megatron", "mindrecord", "arrow", "parquet", "tfrecord", "olmo"]
)
def test_each_format_is_written_once(tmp_path, seen, format):
    records = [*pages(200), {"text": 5}, *pages(200, seed=1)]
    flags = {"tokenizer": GPT2, "format": format, "validation_fraction": 0.05}
    out = both_ways(tmp_path, "lm_corpus", records, **flags)
    assert len(seen["begun"]) == len(shard_paths(out)) == 4 and not seen["discarded"]
    assert len(shard_paths(out, split="validation")) == 1


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_portions_of_several_chunks_are_written_once(tmp_path, seen, monkeypatch, kind):
    real = RecordSource._cut
    monkeypatch.setattr(
        RecordSource,
        "_cut",
        lambda source, *rest: real(replace(source, records_per_chunk=7), *rest),
    )
    records = pages(500)
    if kind == "parquet":
        pq.write_table(pa.Table.from_pylist(records), tmp_path / "in.parquet", row_group_size=20)
        records = tmp_path / "in.parquet"
    out = both_ways(tmp_path, "lm_corpus", records, tokenizer=GPT2, format="megatron")
    assert len(seen["begun"]) == len(shard_paths(out)) > 1 and not seen["discarded"]


def test_the_rows_are_not_staged_too(tmp_path, monkeypatch):
    path = write_jsonl(tmp_path / "in.jsonl", rows_with_ids())
    monkeypatch.setattr(two_pass, "publish", stop)
    with pytest.raises(JobError, match="stopped"):
        run("convert", input=path, format="megatron", output=tmp_path / "out")
    ids = np.array(rows_with_ids()[0]["input_ids"], np.uint16).tobytes()
    holders = [name for name, content in contents_of(tmp_path / "out").items() if ids in content]
    assert len(holders) == 1 and holders[0].endswith("part-00000-of-00004.bin")


def test_chats_keep_their_side_file(tmp_path, seen):
    records = [{"prompt": "Go on.", "completion": page["text"]} for page in pages(300)]
    flags = {"tokenizer": GPT2, "chat_template": template_file("plain"), "add_tokens": True}
    out = both_ways(tmp_path, "chat", records, **flags, format="parquet")
    assert len(seen["begun"]) == 4 and not seen["discarded"]
    assert (out / "records/train.i64").stat().st_size == 300 * 32


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_cleaned_records(tmp_path, seen, kind):
    records = [page | {"meta": {"n": page["id"] % 3 or None}} for page in pages(500)]
    records += records[100:140]
    if kind == "parquet":
        pq.write_table(pa.Table.from_pylist(records), tmp_path / "in.parquet", row_group_size=20)
        records = tmp_path / "in.parquet"
    out = both_ways(tmp_path, "clean", records, dedup="exact", where="id != 7")
    assert manifest_of(out)["counts"]["rows_written"] == 499
    assert len(seen["begun"]) > 1


@pytest.mark.parametrize("format", ["megatron", "mindrecord"])
@pytest.mark.parametrize(
    "where", ["id < 85 or id > 215", "id < 85 or id > 215 or id == 150", "id < 280"]
)
def test_a_stretch_with_few_rows_gets_some_of_one_neighbour(tmp_path, seen, format, where):
    out = both_ways(tmp_path, "lm_corpus", pages(), tokenizer=GPT2, format=format, where=where)
    rows = [shard["rows"] for shard in manifest_of(out)["shards"]]
    assert len(rows) == 4 and min(rows) > 30
    assert len(seen["discarded"]) <= 1 < len(seen["begun"])


@pytest.mark.parametrize("seed", range(30))
def test_groups_cover_all_stretches_if_there_is_enough(seed):
    sizes = random.Random(seed).choices([0, 0, 0.5, 1, 3], k=9)
    groups = _groups(9, lambda group: sum(sizes[n] for n in group) >= len(group))
    assert [n for group in groups for n in group] == (list(range(9)) if sum(sizes) >= 9 else [])
    assert all(sum(sizes[n] for n in group) >= len(group) for group in groups)


@pytest.mark.parametrize("place", [0, 60, 399])
def test_a_late_wide_id_widens_all_shards(tmp_path, seen, place):
    records = rows_with_ids()
    records[place]["input_ids"][0] = 70_000
    out = both_ways(tmp_path, "convert", records, format="megatron")
    assert ids_of(out) == [record["input_ids"] for record in records]
    assert sum(path.stat().st_size for path in shard_paths(out)) == 400 * 12 * 4
    assert len(seen["discarded"]) == 3


@pytest.mark.parametrize("place", [0, 3150, 9000])
def test_mindspore_reads_rows_that_are_larger_than_a_page(
    tmp_path, mindspore, seen, monkeypatch, place
):
    monkeypatch.setattr(stretches, "_SHARD_BYTES", 400_000)
    records = [row | {"name": "a"} for row in rows_with_ids(9000)]
    records.insert(place, {"input_ids": [1] * 20_000 + [30_000] * 9000, "name": "b" * 40_000})
    out = both_ways(tmp_path, "convert", records, format="mindrecord")
    assert len(shard_paths(out)) > 1 and seen["begun"] and not seen["discarded"]
    rows = mindspore.read(shard_paths(out)[0])
    assert [{name: value.tolist() for name, value in row.items()} for row in rows] == records
    rows = mindspore.call(read_with_file_reader, shard_paths(out)[0])
    assert [row | {"input_ids": row["input_ids"].tolist()} for row in rows] == records


def test_rows_that_grow_a_lot_get_equal_shards(tmp_path, seen):
    flags = {"tokenizer": GPT2, "format": "megatron", "seq_length": 511, "fit": "pad"}
    out = both_ways(tmp_path, "lm_corpus", pages(), **flags)
    rows = [shard["rows"] for shard in manifest_of(out)["shards"]]
    assert len(rows) > 16 and max(rows) - min(rows) <= 1
    assert not seen["begun"]


@pytest.mark.parametrize("more", [{"num_shards": 3}, {"shuffle": True}, {"format": "arrow,bin"}])
def test_what_needs_two_passes_has_equal_shards(tmp_path, seen, more):
    path = write_jsonl(tmp_path / "in.jsonl", rows_with_ids(800))
    run("convert", input=path, output=tmp_path / "out", **{"format": "arrow"} | more)
    shards = [one for one in manifest_of(tmp_path / "out")["shards"] if one["format"] == "arrow"]
    assert np.ptp([shard["rows"] for shard in shards]) <= 1 < len(shards)
    assert not seen["begun"]


@pytest.mark.parametrize("seed", range(4))
def test_any_filter_gives_the_same_bytes_both_ways(tmp_path, seed):
    chance = random.Random(seed)
    shares = [chance.choice([0, 0.03, 0.3, 1, 1]) for _ in range(20)]
    records = [page | {"kept": chance.random() < shares[page["id"] // 40]} for page in pages(800)]
    format = ["megatron", "mindrecord", "parquet", "arrow"][seed]
    flags = {"tokenizer": GPT2, "format": format, "where": "kept", "max_drop_fraction": 1}
    both_ways(tmp_path, "lm_corpus", records, **flags)


def test_a_part_can_be_appended(tmp_path, mindspore):
    flags = {"input": tmp_path / "in", "format": "mindrecord", "output": tmp_path / "out"}
    write_jsonl(tmp_path / "in/a.jsonl", rows_with_ids())
    run("convert", **flags)
    write_jsonl(tmp_path / "in/b.jsonl", rows_with_ids(seed=1))
    run("convert", **flags, append=True)
    expected = [record["input_ids"] for record in rows_with_ids() + rows_with_ids(seed=1)]
    assert [
        row["input_ids"].tolist() for row in mindspore.read(shard_paths(flags["output"]))
    ] == expected


def stop(*_):
    raise JobError("stopped")


@pytest.fixture
def stopped(tmp_path):
    """The flags of a run that has written two of its four shards, and the right result."""
    flags = {"input": write_jsonl(tmp_path / "in.jsonl", pages()), "tokenizer": GPT2}
    flags |= {"format": "megatron", "output": tmp_path / "out"}
    run("lm_corpus", **flags | {"output": tmp_path / "expected"})
    calls, real = [], one_pass._tally

    def twice_only(*arguments):
        calls.append(arguments)
        return (real if len(calls) < 2 else stop)(*arguments)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(JobError, match="stopped"):
        patch.setattr(one_pass, "_tally", twice_only)
        run("lm_corpus", **flags)
    return flags, contents_of(tmp_path / "expected")


@pytest.mark.parametrize("workers", [1, MANY])
def test_a_stopped_run_keeps_its_shards(stopped, seen, capsys, workers):
    flags, expected = stopped
    with as_if_workers(workers):
        run("lm_corpus", **flags)
    assert len(seen["begun"]) == 2
    assert "Kept " in capsys.readouterr().err
    assert contents_of(flags["output"]) == expected


@pytest.mark.parametrize("pattern", ["files/*/*.bin", "files/*/*.idx", "early/*/*", "chunks/*/*"])
def test_a_damaged_early_shard_is_written_again(stopped, seen, pattern):
    flags, expected = stopped
    file = min(flags["output"].glob(f".beam-jobs/*/{pattern}"))
    content = file.read_bytes()
    file.write_bytes(content[:-2] + bytes([content[-2] ^ 1, content[-1]]))
    run("lm_corpus", **flags)
    assert len(seen["begun"]) == 3
    assert contents_of(flags["output"]) == expected


def test_chunks_staged_for_two_passes_are_kept_too(tmp_path, seen):
    flags = {"input": write_jsonl(tmp_path / "in.jsonl", rows_with_ids()), "format": "parquet"}
    run("convert", **flags, output=tmp_path / "expected")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(JobError), as_if_workers(MANY):
        patch.setattr(two_pass, "lay_out", stop)
        run("convert", **flags, output=tmp_path / "out")
    sorted(tmp_path.glob("out/.beam-jobs/*/chunks/*/*"))[0].unlink()
    run("convert", **flags, output=tmp_path / "out")
    assert contents_of(tmp_path / "out") == contents_of(tmp_path / "expected")


def test_a_runner_that_repeats_every_bundle(tmp_path):
    records = [*rows_with_ids(), {"input_ids": [70_000]}]
    flags = {"input": write_jsonl(tmp_path / "in.jsonl", records), "format": "megatron"}
    run("convert", **flags, output=tmp_path / "plain")
    run("convert", FnApiRunner(bundle_repeat=1), **flags, output=tmp_path / "repeated")
    assert contents_of(tmp_path / "repeated") == contents_of(tmp_path / "plain")


@pytest.mark.slow
def test_a_kill_at_every_operation(tmp_path, monkeypatch):
    """One stretch is empty, so that another is read again, and the last is staged."""
    monkeypatch.setattr("trainshards.inputs.plan._SMALLEST_PORTION", 10_000)
    flags = {"input": write_jsonl(tmp_path / "in.jsonl", pages()), "max_drop_fraction": 1}
    flags["where"] = "id < 85 or (id > 215 and id < 290) or id > 380"
    output, states, checked = tmp_path / "out", [], set()
    output.mkdir()

    def copy(_):
        states.append(shutil.copytree(output, tmp_path / f"state{len(states)}"))

    with before_each_operation(output, copy):
        run("clean", **flags, output=output)
    assert any(next(state.glob(".beam-jobs/*/files/early-*/*"), None) for state in states)
    for state in states:
        if is_new_state(state, checked):
            run("clean", **flags, output=state)
            assert contents_of(state) == contents_of(output)


def test_an_output_in_a_store(tmp_path, gcs, seen):
    flags = {"input": write_jsonl(tmp_path / "in.jsonl", rows_with_ids()), "format": "megatron"}
    stored = run("convert", **flags, output=gcs).manifest
    assert len(seen["begun"]) == 4
    assert stored["shards"] == run("convert", **flags, output=tmp_path / "out").manifest["shards"]
    rows = trainshards.open(gcs)
    assert [row["input_ids"].tolist() for row in rows] == [
        one["input_ids"] for one in rows_with_ids()
    ]


def test_a_step_that_is_not_repeatable_loses_nothing(tmp_path, seen):
    """The stretches that are read again no longer have the id that made the others unfit."""
    path, calls = write_jsonl(tmp_path / "in.jsonl", rows_with_ids()), []

    def widen(row):
        calls.append(row)
        return {"input_ids": [*row["input_ids"], 70_000 if len(calls) == 1 else 1]}

    def pipeline(p):
        rows = p | ReadShards(path) | MapRows(widen, version=1)
        return rows | WriteToShards(tmp_path / "out", "megatron")

    run_pipeline(pipeline)
    assert len(seen["discarded"]) == 3
    assert [ids[:12] for ids in ids_of(tmp_path / "out")] == [
        r["input_ids"] for r in rows_with_ids()
    ]


@pytest.mark.parametrize("seed", range(20))
def test_stretches_cover_all_portions_in_order(seed):
    sizes = np.random.default_rng(seed).integers(1, 3000 * (seed + 1), 200)
    cut = cut_into_stretches(sizes, 1000)
    if cut:
        ends = np.cumsum([one.portions for one in cut])
        assert [part.sum() for part in np.split(sizes, ends[:-1])] == [one.size for one in cut]
        assert ends[-1] == 200 and [one.number for one in cut] == list(range(cut[0].count))
        assert sum(one.file_bytes for one in cut) == pytest.approx(1000)
    assert cut or sizes.mean() > 2 * 12_000


def test_one_large_portion_or_a_small_input_has_no_stretches():
    assert not cut_into_stretches(np.array([90_000, 10]), 1)
    assert not cut_into_stretches(np.full(10, 1000), 1)
    assert not cut_into_stretches(np.array([], np.int64), 0)


@pytest.mark.parametrize(
    "workers, where, begun", [(4, [], 4), (4, ["id > 0"], 0), (2, ["id > 0"], 4)]
)
def test_a_job_that_filters_needs_two_stretches_for_each_worker(
    tmp_path, seen, workers, where, begun
):
    path = write_jsonl(tmp_path / "in.jsonl", pages())
    flags = {"tokenizer": GPT2, "format": "megatron", **({"where": where} if where else {})}
    with as_if_workers(workers):
        run("lm_corpus", input=path, output=tmp_path / "out", **flags)
    assert len(seen["begun"]) == begun


def test_workers_write_once_only_if_none_would_idle():
    even = cut_into_stretches(np.full(80, 1000), 1)
    assert [workers for workers in range(1, 10) if keep_busy(even, workers)] == [1, 2, 3, 4, 8]
    assert not keep_busy(cut_into_stretches(np.array([*[1000] * 50, 30_000]), 1), 2)
