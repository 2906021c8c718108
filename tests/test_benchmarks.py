"""The benchmarks that reach into a job must follow it when it changes."""

import subprocess
import sys

import pytest

import trainshards
from tests.support.inputs import codegeex_lmdb, token_rows

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [("tiny_chunks", ["4"], []), ("counted_reads", [], ["--format=megatron", "--shuffle"])],
)
def test_a_watched_job_runs_and_logs(tmp_path, name, before, after):
    source, log, output = tmp_path / "code.lmdb", tmp_path / "log", tmp_path / "out"
    codegeex_lmdb(source, token_rows(12))
    line = [sys.executable, "-m", f"benchmarks.peers.{name}", *before, log, *after]
    line += ["--input", source, "--output", output]
    ended = subprocess.run(line, capture_output=True, text=True, timeout=120)
    assert ended.returncode == 0, ended.stderr[-2000:]
    assert len(trainshards.open(output)) == 12
    assert log.read_text()
