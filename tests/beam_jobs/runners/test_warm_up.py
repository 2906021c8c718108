"""How the local runner starts: the tokenizer is loaded early and once, for one worker or many."""

import gzip
import json
import os
import subprocess
import sys
import time
from contextlib import closing
from unittest import mock

import psutil
import pytest

from beam_jobs.runners import local
from beam_jobs.runners.workers import Workers
from tests.support.jobs import run_pipeline
from tests.support.outputs import manifest_of
from tests.support.tokenizers import GPT2
from transforms import Deduplicate, FilterRows, ReadDocuments, WriteToParquet

# The listing waits until the fork server has begun to load the tokenizer.
PROGRAM = """
import os, select, sys

import beam_jobs
from trainshards.inputs.plan import Source
from trainshards.ops.tokenize import Tokenization
from transforms import ApplyStep, ReadDocuments, Step, Tokenize, WriteToMegatron


def note(name):
    os.write(2, f"<{name} {os.environ.get('RAYON_NUM_THREADS')}>".encode())


begun, begin = os.pipe()  # a file would count as one that the steps read


def preload(self):
    os.write(begin, b".")


def listing(self, *given, usual=Source.listing):
    assert select.select([begun], [], [], 60)[0], "the tokenizer is not being loaded"
    return usual(self, *given)


class Own(Step):
    def setup(self):
        note("own")

    def process(self, row):
        return True


Tokenization.preload, Source.listing = preload, listing
steps = ApplyStep(Own(), version="1"), Tokenize(sys.argv[1])
beam_jobs.run(
    lambda p: p | ReadDocuments("in.jsonl.gz") | steps[0] | steps[1] | WriteToMegatron("out"),
    ["--direct_num_workers", "2"],
)
"""


@pytest.mark.slow
def test_it_costs_a_lone_worker_no_thread_and_runs_no_set_up_of_a_users(tmp_path):
    def run():
        unset = {"RAYON_NUM_THREADS", "TOKENIZERS_PARALLELISM"}
        environment = {name: value for name, value in os.environ.items() if name not in unset}
        line = [sys.executable, "program.py", GPT2]
        ended = subprocess.run(line, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert ended.returncode == 0, ended.stderr
        return ended.stdout + ended.stderr

    (tmp_path / "program.py").write_text(PROGRAM)
    # One portion that is not tiny, which leaves the second core to the tokenizer's threads.
    lines = (json.dumps({"text": os.urandom(500).hex()}) + "\n" for _ in range(1400))
    (tmp_path / "in.jsonl.gz").write_bytes(gzip.compress("".join(lines).encode()))
    assert "<own 2>" in run()
    again = run()
    assert "is up to date" in again and "<own" not in again


COUNTING = """
import os
from beam_jobs.__main__ import main
from trainshards.tokenizer.encoder import Encoder


def made(self, *given, usual=Encoder.__init__, **named):
    os.write(2, b"<loaded>")
    usual(self, *given, **named)


def fork(usual=os.fork):
    names = [open(f"/proc/self/task/{one}/comm").read() for one in os.listdir("/proc/self/task")]
    assert len([name for name in names if "jemalloc" not in name]) == 1, names
    return usual()


Encoder.__init__, os.fork = made, fork
main()
"""


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["auto", "fastokens"])
def test_all_workers_share_one_load_that_starts_no_thread(tmp_path, backend):
    texts = [os.urandom(500).hex() for _ in range(2500)]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps({"text": one}) + "\n" for one in texts))
    flags = f"--input in.jsonl --output out --tokenizer {GPT2} --tokenizer_backend {backend}"
    line = [sys.executable, "-c", COUNTING, "lm_corpus", *flags.split(), "--direct_num_workers=3"]
    ended = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert ended.returncode == 0, ended.stderr
    assert ended.stderr.count("<loaded>") == 1
    assert manifest_of(tmp_path / "out")["counts"]["records_read"] == len(texts)


def test_dismissed_workers_are_followed_by_new_ones_from_the_same_server():
    def children(server, count):
        deadline = time.monotonic() + 30
        while len(found := server.children()) != count and time.monotonic() < deadline:
            time.sleep(0.01)
        assert len(found) == count
        return set(found)

    with closing(Workers()) as workers:
        server = psutil.Process(workers._pid)
        workers.start(2)
        first = children(server, 2)
        workers.dismiss()
        children(server, 0)
        workers.start(3)
        assert not first & (later := children(server, 3)) and workers.are_alive
    assert not any(one.is_running() for one in (server, *later))


@pytest.mark.parametrize(
    ("step", "given", "used"),
    [
        (None, 0, 1),
        (None, 3, 3),
        (lambda: Deduplicate("exact"), 0, 4),
        (lambda: FilterRows(lambda _: True), 0, 4),
    ],
)
def test_a_tiny_job_has_one_worker_unless_it_may_be_slow(tmp_path, monkeypatch, step, given, used):
    def stop(_workers, count, *_, **__):
        raise InterruptedError(count)

    def pipeline(p):
        rows = p | ReadDocuments(tmp_path / "in.jsonl")
        return (rows | step() if step else rows) | WriteToParquet(tmp_path / "out")

    (tmp_path / "in.jsonl").write_text('{"text": "a"}\n')
    monkeypatch.setattr(local, "usable_cores", lambda: 4)
    monkeypatch.setattr(local, "Workers", mock.Mock)
    monkeypatch.setattr(local, "_run_on", stop)
    with pytest.raises(InterruptedError, match=f"^{used}$"):
        run_pipeline(pipeline, "DirectRunner", {"job_name": "tiny"}, direct_num_workers=given)
