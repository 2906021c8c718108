"""The launcher looks into many small files on several processes."""

import os
import signal
import subprocess
import sys
from unittest import mock

import psutil
import pytest

from tests.support.outputs import manifest_of
from trainshards.core import parallel
from trainshards.core.parallel import in_processes, using_processes


@pytest.fixture
def three(monkeypatch):
    monkeypatch.setattr(parallel, "_FEWEST_ITEMS", 2)
    monkeypatch.setattr(parallel.threading, "active_count", lambda: 1)  # pytest's are harmless
    before = set(psutil.Process().children())
    with using_processes(3):
        yield
    assert set(psutil.Process().children()) <= before


def test_the_results_keep_their_order(three):
    results = in_processes(lambda n: (n, os.getpid()), range(20))
    assert [n for n, _ in results] == list(range(20))
    assert len({pid for _, pid in results}) == 3


def test_nothing_forks_unless_it_is_allowed():
    assert set(in_processes(lambda _: os.getpid(), range(5000))) == {os.getpid()}


@pytest.mark.parametrize("first", [0, 8, 19])
def test_the_error_is_that_of_the_first_bad_item(three, first):
    def look(n):
        if n >= first:
            raise ValueError(n)

    with pytest.raises(ValueError, match=f"^{first}$"):
        in_processes(look, range(20))


def test_the_share_of_a_killed_fork_is_not_lost(three):
    launcher = os.getpid()

    def look(n):
        if n == 10 and os.getpid() != launcher:
            os.kill(os.getpid(), signal.SIGKILL)
        return n

    assert in_processes(look, range(20)) == list(range(20))


def test_a_fork_that_is_refused_costs_only_time(three, monkeypatch):
    monkeypatch.setattr(parallel.os, "fork", mock.Mock(side_effect=BlockingIOError))
    assert in_processes(str, range(20)) == list(map(str, range(20)))


@pytest.mark.slow
def test_a_job_reads_and_skips_the_same_files_with_one_process_and_two(tmp_path):
    (tmp_path / "in").mkdir()
    for number in range(2100):
        content = {5: b"", 6: b"\0\1", 7: "é".encode("utf-16")}.get(number % 300)
        (tmp_path / f"in/{number}.py").write_bytes(
            b"x = %d" % number if content is None else content
        )
    for workers in "12":
        flags = f"--input in --output out{workers} --direct_num_workers {workers}"
        line = [sys.executable, "-m", "beam_jobs", "clean", *flags.split()]
        subprocess.run(line, cwd=tmp_path, check=True, capture_output=True)
    assert manifest_of(tmp_path / "out2")["counts"]["records_read"] == 2100 - 14
    for name in ("inputs.jsonl", "skipped.jsonl", "train/part-00000-of-00001.jsonl"):
        assert (tmp_path / "out1" / name).read_bytes() == (tmp_path / "out2" / name).read_bytes()
