"""Jobs whose input is on the hub."""

import gzip
import os
import random
import shlex
import subprocess
import sys
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import trainshards
from beam_jobs.__main__ import JOBS
from tests.support.every_job import flags_for
from tests.support.hub import SIGNATURE, TOKEN, files_in, too_many
from tests.support.inputs import json_lines
from tests.support.jobs import run
from tests.support.outputs import contents_of, manifest_of, rejects_of, rows_of
from tests.support.tokenizers import GPT2
from tests.support.tracing import traced
from trainshards.errors import JobError, UsageError
from transforms import ReadDocuments, WriteToParquet

SET = "hf://datasets/me/set"
JOB = f"""
import beam_jobs
from transforms import ReadDocuments, WriteToParquet

paths = ["{SET}/data/train*.parquet", "{SET}/data/train*.gz"]
beam_jobs.run(lambda p: p | ReadDocuments(paths) | WriteToParquet("out"))
"""


def records(start, count=20, size=50):
    return [{"text": random.Random(n).randbytes(size).hex()} for n in range(start, start + count)]


def as_parquet(rows):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(rows), sink, row_group_size=10)
    return sink.getvalue().to_pybytes()


def as_lines(rows):
    return json_lines(rows).encode()


def as_gzip(rows):
    return gzip.compress(as_lines(rows))


def convert(output, input=SET, **flags):
    return run("convert", input=input, format="parquet", output=output, **flags)


def paths_in(output):
    parts = manifest_of(output)["parts"]
    return [file["path"] for part in parts for file in part["input"]["files"]]


@pytest.mark.slow
@pytest.mark.parametrize("job", JOBS)
def test_each_job_gives_the_local_rows(tmp_path, hub, job):
    flags = flags_for(job, tmp_path / "in")
    run(job, **flags, output=tmp_path / "local")
    pinned = hub.push("me/set", files_in(flags["input"]))
    run(job, **flags | {"input": f"{SET}/{flags['input'].name}"}, output=tmp_path / "hub")
    assert manifest_of(tmp_path / "hub")["shards"] == manifest_of(tmp_path / "local")["shards"]
    assert all(path.startswith(f"{pinned}/") for path in paths_in(tmp_path / "hub"))


@pytest.mark.slow
def test_forked_workers_stream_a_private_set_through_429s(tmp_path, hub):
    rows = records(0, 300, 5000)
    files = {
        "data/train-0.parquet": as_parquet(rows[:200]),
        "data/train-1.jsonl.gz": as_gzip(rows[200:]),
    }
    hub.push("me/set", files | {"data/test.jsonl": as_lines(records(900))}, access="private")
    hub.spoil = lambda _, answer: too_many() if len(hub.requests) % 9 == 0 else answer
    environment = os.environ | {"HF_ENDPOINT": hub.endpoint, "HF_TOKEN": TOKEN}
    (tmp_path / "job.py").write_text(JOB)
    line = [sys.executable, "job.py", "--direct_num_workers=2"]
    ended = subprocess.run(line, cwd=tmp_path, env=environment, capture_output=True, timeout=240)
    assert ended.returncode == 0, ended.stderr
    assert rows_of(tmp_path / "out") == rows
    assert (hub.count("revision"), hub.count("tree")) == (1, 2)
    assert not any(one.has_token for one in hub.requests if one.kind == "download")
    written = b"".join([*contents_of(tmp_path / "out").values(), ended.stdout, ended.stderr])
    assert TOKEN.encode() not in written and SIGNATURE.encode() not in written


@pytest.mark.parametrize(("name", "encode"), [("a.parquet", as_parquet), ("a.jsonl", as_lines)])
def test_each_portion_fetches_little_but_its_own_bytes(hub, monkeypatch, name, encode):
    monkeypatch.setattr("trainshards.inputs.plan._SMALLEST_PORTION", 4_200_000)
    hub.push("me/set", {name: (content := encode(records(0, 80, 100_000)))})
    portions = list(ReadDocuments(SET).source.plan().portions())
    hub.bytes_sent, hub.requests = 0, []
    assert sum(chunk.table.num_rows for one in portions for chunk in one.read()) == 80
    assert len(portions) == 4 and hub.bytes_sent < 1.15 * len(content)
    assert hub.count("resolve") <= 3 and hub.count("download") < 40


def test_a_branch_that_moves_during_the_run_changes_nothing(tmp_path, hub):
    pinned = hub.push("me/set", {"a.jsonl": as_lines(records(0))})
    hub.spoil = lambda _, answer: hub.push("me/set", {"a.jsonl": as_lines(records(50))}) and answer
    convert(tmp_path / "out")
    assert rows_of(tmp_path / "out") == records(0)
    assert paths_in(tmp_path / "out") == [f"{pinned}/a.jsonl"]


def test_it_resumes_at_the_same_commit(tmp_path, hub, capsys):
    files = {"a.jsonl": as_lines(records(0, 60, 10_000)) + b"{broken\n" * 9}
    pinned, out = hub.push("me/set", files), tmp_path / "out"
    with pytest.raises(JobError, match="9 of 69 records"):
        convert(out)
    hub.push("me/set", {"README.md": "New words"})
    with pytest.raises(JobError, match="9 of 69 records"):
        convert(out)
    assert f"{pinned}/a.jsonl is gone" in capsys.readouterr().err
    convert(out, pinned, max_reject_fraction=0.5)
    assert "chunks with 69 records" in capsys.readouterr().err
    assert rows_of(out) == records(0, 60, 10_000)
    assert {one["source"] for one in rejects_of(out)} == {f"{pinned}/a.jsonl"}


def test_a_rerun_goes_by_the_files_and_not_by_the_commit(tmp_path, hub, monkeypatch):
    content, out = as_lines(records(0)), tmp_path / "out"
    (local := tmp_path / "local.jsonl").write_bytes(as_lines(records(500)))
    first = hub.push("me/set", {"a.jsonl": content})
    convert(out, [SET, local])
    hub.push("me/set", {"README.md": "New words"})
    with monkeypatch.context() as patch:
        patch.delattr("trainshards.sink.provenance.file_lists.crc_of")  # which downloads a file
        assert not convert(out, [SET, local]).is_new
    assert paths_in(out)[0] == f"{first}/a.jsonl"
    hub.push("me/set", {"b.jsonl": as_lines(records(200))})
    with pytest.raises(JobError, match=r"has 3 \(\S+/b.jsonl is new\)"):
        convert(out, [SET, local])
    hub.push("me/set", {"a.jsonl": content[:-9] + b"000000" + content[-3:]})
    with pytest.raises(JobError, match=r"a\.jsonl was modified"):
        convert(out, [f"{SET}/a.jsonl", local])
    assert not convert(out, [first, local]).is_new


def test_appending_takes_the_new_files_of_a_later_commit(tmp_path, hub):
    first, out = hub.push("me/set", {"a.jsonl.gz": as_gzip(records(0))}), tmp_path / "out"
    convert(out, append=True)
    second = hub.push("me/set", {"b.jsonl.gz": as_gzip(records(20))})
    convert(out, append=True)
    assert paths_in(out) == [f"{first}/a.jsonl.gz", f"{second}/b.jsonl.gz"]
    assert not list(out.glob("copies*"))
    hub.push("me/set", {"c.jsonl.gz": hub.blobs[first[-40:], "a.jsonl.gz"][1]})
    assert not convert(out, append=True).is_new
    hub.push("me/set", {"a.jsonl.gz": as_gzip([*records(90, 1), *records(0)])})
    with pytest.raises(JobError, match=r"a\.jsonl\.gz is in the output already"):
        convert(out, append=True)
    assert rows_of(out) == records(0, 40)


def test_an_uploaded_output_keeps_its_splits_apart(tmp_path, hub):
    flags = flags_for("convert", tmp_path) | {"format": "parquet", "validation_fraction": 0.3}
    run("convert", **flags, output=tmp_path / "made")
    hub.push("me/set", files_in(tmp_path / "made"))
    convert(tmp_path / "out", f"{SET}/made")
    for split in ("train", "validation"):
        rows = rows_of(tmp_path / "made", split=split)
        assert rows_of(tmp_path / "out", split=split) == rows
        assert len(trainshards.open(f"{SET}/made", split)) == len(rows)
    with pytest.raises(JobError, match="several splits"):
        run("lm_corpus", input=f"{SET}/made", tokenizer=GPT2, output=tmp_path / "text")


@pytest.mark.parametrize(
    ("folder", "name"), [("set", "train"), ("train_dev", "train"), ("set", "corpus")]
)
def test_an_archive_hides_no_test_set(tmp_path, hub, folder, name):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr(f"{folder}/{name}.jsonl", as_lines(records(0)))
        archive.writestr(f"{folder}/dev.jsonl", as_lines(records(20)))
    hub.push("me/set", files_in(tmp_path / "all.zip"))

    def texts(**globs):
        portions = ReadDocuments(SET, **globs).source.plan().portions()
        return [
            text for one in portions for c in one.read() for text in c.table["text"].to_pylist()
        ]

    with pytest.raises(JobError, match="several splits") as error:
        texts()
    _, only, both = (shlex.split(line.rpartition("`")[2]) for line in str(error.value).splitlines())
    assert texts(exclude=only) == [record["text"] for record in records(0)]
    assert len(texts(include=both)) == 40


def test_the_hub_is_no_output(hub):
    for write in (lambda: convert(SET), lambda: WriteToParquet(f"{SET}/out")):
        with pytest.raises(UsageError, match="is on the hub, which is only read"):
            write()
    assert not hub.requests


def test_trace_knows_a_file_by_the_path_that_the_job_was_given(tmp_path, hub):
    pinned = hub.push("me/set", {"a.jsonl": as_lines(records(0))})
    convert(tmp_path / "out")
    hub.requests.clear()
    for typed in (SET, f"{SET}@main", f"{SET}@refs/convert/parquet", pinned):
        found = traced(tmp_path / "out", source=f"{typed}/a.jsonl:3")
        assert (found["source"], [row["row"] for row in found["rows"]]) == (
            f"{pinned}/a.jsonl",
            [2],
        )
    found = traced(tmp_path / "out", source=f"{SET}@{'0' * 40}/a.jsonl:3")
    assert [one["kind"] for one in found["reasons"]] == ["no_such_input"]
    assert not hub.requests
