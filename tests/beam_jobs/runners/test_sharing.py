"""Idle workers take chunks from the one that reads a compressed file or a stretch."""

import gzip
import json
import subprocess
import sys

import pytest

from tests.support.inputs import write_jsonl
from tests.support.outputs import contents_of, manifest_of, rows_of

pytestmark = pytest.mark.slow

PROGRAM = """
import os, signal, sys, threading, time
import beam_jobs, psutil
from transforms import FilterRows, MapRows, ReadDocuments, WriteToParquet

source, output, trouble, *flags = sys.argv[1:]
if trouble == "threads":  # so that the workers are not forked
    threading.Thread(target=time.sleep, args=[999], daemon=True).start()

threads = {}

def note(row):
    with open(f"{output}.workers", "a") as log:
        print(os.getpid(), file=log)
    assert threads.setdefault("first", threading.get_ident()) == threading.get_ident()
    is_helper = source not in (file.path for file in psutil.Process().open_files())
    if is_helper and trouble == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if is_helper and trouble == "raise":
        raise ValueError("not today")
    return {"text": row["text"][:9]}

beam_jobs.run(
    lambda p: p | ReadDocuments(source) | MapRows(note, version=1)
    | FilterRows(lambda row: "7" not in row["text"]) | WriteToParquet(output, shuffle_seed=1),
    ["--max_reject_fraction=0.1", *flags],
)
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Several chunks, in a file that is large enough even when compressed."""
    path = tmp_path_factory.mktemp("input") / "in.jsonl.gz"
    lines = [json.dumps({"text": f"{n} " * 100_000}) if n % 50 else "{" for n in range(1, 400)]
    path.write_bytes(gzip.compress("\n".join(lines[:30]).encode() + b"\n", 0))
    with open(path, "ab") as file:
        file.write(gzip.compress("\n".join(lines[30:]).encode(), 1))
    return path


def job(source, output, trouble, workers):
    (program := output.with_suffix(".py")).write_text(PROGRAM)
    line = [sys.executable, program, source, output, trouble, f"--direct_num_workers={workers}"]
    return subprocess.run(line, capture_output=True, text=True, timeout=240)


@pytest.fixture(scope="module")
def alone(source):
    assert job(source, source.parent / "out", "none", 1).returncode == 0
    assert manifest_of(source.parent / "out")["counts"]["records_rejected"] == 7
    return contents_of(source.parent / "out")


@pytest.mark.parametrize("trouble", ["none", "threads"])
def test_several_workers_give_the_bytes_of_one(tmp_path, source, alone, trouble):
    ended = job(source, tmp_path / "out", trouble, 3)
    assert ended.returncode == 0, ended.stderr
    assert contents_of(tmp_path / "out") == alone
    assert len(set((tmp_path / "out.workers").read_text().split())) > 1


@pytest.mark.parametrize(("trouble", "message"), [("kill", "was killed"), ("raise", "not today")])
def test_a_helpers_failure_is_the_jobs_and_it_resumes(tmp_path, source, alone, trouble, message):
    ended = job(source, tmp_path / "out", trouble, 2)
    assert ended.returncode == 1 and message in ended.stderr
    assert job(source, tmp_path / "out", "none", 2).returncode == 0
    assert contents_of(tmp_path / "out") == alone


WRITING_ONCE = """
import os, sys, time
import beam_jobs
from trainshards.core import stretches
from trainshards.inputs import plan
from transforms import MapRows, ReadShards, WriteToMegatron

stretches._SHARD_BYTES, plan._SMALLEST_PORTION, plan._PORTIONS_WANTED = 30_000, 1000, 200
source, output, *flags = sys.argv[1:]

def note(row):
    if row["ids"][0] < 500:  # all the work lies in the first stretch
        time.sleep(0.004)
        with open(f"{output}.workers", "a") as log:
            print(os.getpid(), file=log)
    return row

beam_jobs.run(
    lambda p: p | ReadShards(source) | MapRows(note, version=1) | WriteToMegatron(output), flags
)
"""


@pytest.mark.parametrize("late_id", [1, 70_000])  # with the second, the shard is broken off
def test_idle_workers_help_with_a_slow_stretch(tmp_path, late_id):
    rows = [{"ids": [n, late_id if n == 400 else 1, *[20_000] * 3]} for n in range(5000)]
    source = write_jsonl(tmp_path / "in.jsonl", rows)
    (program := tmp_path / "program.py").write_text(WRITING_ONCE)
    for name, workers in {"one": 1, "four": 4}.items():
        line = [sys.executable, program, source, tmp_path / name, f"--direct_num_workers={workers}"]
        ended = subprocess.run(line, capture_output=True, text=True, timeout=240)
        assert ended.returncode == 0, ended.stderr
    assert contents_of(tmp_path / "four") == contents_of(tmp_path / "one")
    assert rows_of(tmp_path / "four") == rows and len(manifest_of(tmp_path / "four")["shards"]) == 8
    assert len(set((tmp_path / "four.workers").read_text().split())) > 1
