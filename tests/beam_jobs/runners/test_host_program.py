"""A job inside a program that has changed the state of its process, and goes on afterwards."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.outputs import manifest_of

pytestmark = pytest.mark.slow

PROGRAM = """
import errno, gc, os, signal, socket, time, weakref
SECONDS = 0.3
{before}
import beam_jobs
from transforms import MapTables, ReadDocuments, WriteToParquet


def slowly(table):
    time.sleep(SECONDS)
    return table


beam_jobs.run(
    lambda p: p | ReadDocuments("in.jsonl") | MapTables(slowly) | WriteToParquet("out"),
    ["--direct_num_workers", "2"],
)
{after}
"""

NO_SECOND_FORK = """
def fork(usual=os.fork, launcher=os.getpid()):
    if os.getpid() != launcher:
        raise OSError(errno.EAGAIN, "No process is left")
    return usual()
os.fork = fork
"""


def run(folder, before, after=""):
    lines = (json.dumps({"text": os.urandom(50).hex()}) + "\n" for _ in range(10))
    (folder / "in.jsonl").write_text("".join(lines))
    (folder / "program.py").write_text(PROGRAM.format(before=before, after=after))
    line = [sys.executable, "program.py"]
    return subprocess.run(line, cwd=folder, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize(
    "before", ["socket.setdefaulttimeout(0.05)", "signal.signal(signal.SIGCHLD, signal.SIG_IGN)"]
)
def test_its_settings_do_not_break_the_workers(tmp_path, before):
    ended = run(tmp_path, before)
    assert ended.returncode == 0, ended.stderr
    assert manifest_of(tmp_path / "out")["counts"]["records_read"] == 10


def test_it_can_still_free_what_it_made_before(tmp_path):
    before = "class Model: ...\nmodel = Model(); model.itself = model; seen = weakref.ref(model)"
    ended = run(tmp_path, before, "del model; gc.collect(); print(seen())")
    assert ended.stdout.endswith("\nNone\n"), ended.stderr


@pytest.mark.parametrize("first", ["", "import apache_beam"])
def test_a_failure_shows_none_of_beams_logging_without_googles_clients(tmp_path, first):
    before = f"import sys; sys.modules['apitools'] = None\n{first}\nSECONDS = None"
    ended = run(tmp_path, before)
    assert ended.returncode == 1
    assert "grpc" not in ended.stderr and "ERROR:" not in ended.stderr
    assert ("apitools" in ended.stderr) == bool(first)


def test_the_fork_servers_own_error_is_shown(tmp_path):
    ended = run(tmp_path, NO_SECOND_FORK)
    assert ended.returncode == 1
    assert ended.stderr.startswith("Error: A worker could not be started")
    assert "No process is left" in ended.stderr
