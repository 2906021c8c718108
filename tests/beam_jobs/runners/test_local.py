"""Real signals, real limits and real sockets."""

import os
import re
import resource
import signal
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from beam_jobs.runners.base import usable_cores
from tests.support.inputs import codegeex_lmdb
from tests.support.jobs import command, command_line
from tests.support.outputs import manifest_of

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    """A small input that padding makes into some seconds of work."""
    database = codegeex_lmdb(tmp_path_factory.mktemp("input") / "db", [[n] for n in range(50_000)])
    return {"input": database, "eod_id": 0, "seq_length": 4096, "direct_num_workers": 2}


@pytest.fixture(scope="module")
def undisturbed(flags, tmp_path_factory):
    output = tmp_path_factory.mktemp("undisturbed")
    command("codegeex", **flags, output=output)
    return manifest_of(output)


@pytest.fixture
def running(flags, tmp_path):
    with started(flags, tmp_path) as job_and_workers:
        yield job_and_workers


@contextmanager
def started(flags, tmp_path, **variables):
    """A job that has staged its first chunk, and its workers."""
    job = psutil.Popen(
        command_line("codegeex", **flags, output=tmp_path / "out"),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        # A limit on the size of files must not leave a cut .pyc behind.
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"} | variables,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while not list(tmp_path.glob("out/.beam-jobs/*/chunks/*/*")):
        assert job.poll() is None, job.stderr.read()
        time.sleep(0.005)
    try:
        yield job, [worker for server in job.children() for worker in server.children()]
    finally:
        if job.poll() is None:
            job.kill()
        job.communicate()


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("stop", "status", "message"),
    [
        (lambda job, _: job.kill(), -signal.SIGKILL, ""),
        (lambda job, _: job.terminate(), 143, "Stopped by SIGTERM"),
        (lambda job, _: os.killpg(job.pid, signal.SIGTERM), 143, "Stopped by SIGTERM"),
        (lambda job, _: os.killpg(job.pid, signal.SIGINT), 130, "Stopped by SIGINT"),
        (lambda _, workers: workers[1].kill(), 1, "Lower --direct_num_workers"),
        (lambda _, workers: workers[1].parent().kill(), 1, "Lower --direct_num_workers"),
        (lambda _, workers: workers[0].terminate(), 1, "died (SIGTERM)"),
    ],
    ids=[
        "driver killed",
        "SIGTERM",
        "SIGTERM to the group",
        "Ctrl-C",
        "worker killed",
        "server killed",
        "worker ended",
    ],
)
def test_a_signal_ends_all_and_a_rerun_resumes(
    running, flags, undisturbed, tmp_path, stop, status, message
):
    job, workers = running
    assert len(workers) == 2
    workers.append(workers[0].parent())
    stop(job, workers)
    error = job.communicate(timeout=10)[1]  # the workers hold this pipe open, too
    assert job.returncode == status
    assert message in error
    assert len(error.splitlines()) <= 2
    psutil.wait_procs(workers, timeout=0.5)
    assert all(map(is_gone, workers))
    assert not (tmp_path / "out/manifest.json").exists()
    assert re.search("Kept [1-9]", command("codegeex", **flags, output=tmp_path / "out").stderr)
    assert manifest_of(tmp_path / "out") == undisturbed


@pytest.mark.parametrize("name", ["a?b%41 #é", "long" * 40])
def test_it_listens_only_on_unix_sockets_in_a_private_folder(flags, tmp_path, name):
    with tempfile.TemporaryDirectory(dir="/tmp") as short:
        (temporary := Path(short, name)).mkdir()
        with started(flags, tmp_path, TMPDIR=str(temporary)) as (job, workers):
            job.suspend()
            processes = (job, *workers)
            assert [one for process in processes for one in process.net_connections("inet")] == []
            (folder,) = {Path(path).parent for path in socket_paths(job)}
            assert folder.stat().st_mode & 0o777 == 0o700
            assert folder.is_relative_to(temporary) == (len(name) < 100)
            job.terminate()
            job.resume()
            assert job.wait(20) == 143
        assert not folder.exists() and not list(temporary.iterdir())


def socket_paths(process):
    """psutil leaves out a path that has a space."""
    own = {os.readlink(link) for link in Path(f"/proc/{process.pid}/fd").iterdir()}
    lines = (line.split(maxsplit=7) for line in Path("/proc/net/unix").read_text().splitlines())
    return [line[7] for line in lines if len(line) == 8 and f"socket:[{line[6]}]" in own]


def test_a_second_command_is_refused(running, flags, tmp_path):
    job, _ = running
    job.suspend()
    error = command("codegeex", **flags, output=tmp_path / "out", status=1).stderr
    job.resume()
    assert f"Another run (process {job.pid}" in error
    job.communicate(timeout=120)
    assert job.returncode == 0


def test_an_error_in_one_worker_stops_the_other(running, tmp_path):
    job, workers = running
    workers[0].suspend()  # it will never get through its share
    workers[1].rlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    error = job.communicate(timeout=20)[1]
    assert job.returncode == 1
    assert error.startswith(f"Error: File too large: {tmp_path}/out")
    assert all(map(is_gone, workers))


def run_on_tmpfs(folder, options, line):
    """The mount is private to the command, and goes with it."""
    script = f'mount -t tmpfs -o {options} none "$0" && exec "$@"'
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, folder]
    if subprocess.run([*private, "true"], capture_output=True).returncode:
        pytest.skip("this machine allows no private mounts")
    return subprocess.run([*private, *line], capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize(
    ("options", "remedy"),
    [("size=1m", "Free some space"), ("size=12m", "Free some space"), ("ro", "Choose an --output")],
    ids=["full while staging", "full while writing shards", "read-only"],
)
def test_a_full_or_read_only_disk(flags, tmp_path, options, remedy):
    line = command_line("codegeex", **flags, limit=2000, output=tmp_path / "out")
    ended = run_on_tmpfs(tmp_path, options, line)
    assert ended.returncode == 1
    problem, advice = ended.stderr.splitlines()
    assert f"{tmp_path}/out" in problem
    assert advice.startswith(remedy)


@pytest.mark.parametrize(("quota", "expected"), [("50000 100000", 1), ("max 100000", None)])
def test_a_containers_quota_limits_the_workers(tmp_path, quota, expected):
    (tmp_path / "cpu.max").write_text(quota)
    assert usable_cores(tmp_path) == (expected or len(os.sched_getaffinity(0)))
