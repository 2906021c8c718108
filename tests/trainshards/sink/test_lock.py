import errno
import fcntl
import os
import signal
import subprocess
import sys

import pytest

from trainshards.errors import JobError
from trainshards.sink.publishing.lock import locked

HOLD = """
import pathlib, sys
from trainshards.sink.publishing.lock import locked
with locked(pathlib.Path(sys.argv[1])):
    print(flush=True)
    sys.stdin.read()
"""


@pytest.mark.slow
def test_the_holder_is_named_and_its_death_frees_the_lock(tmp_path):
    line = [sys.executable, "-c", HOLD, tmp_path]
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        for _ in range(2):  # a refused run leaves the lock as it was
            with pytest.raises(JobError, match=f"process {holder.pid} on"), locked(tmp_path):
                pass
        holder.kill()
        assert holder.wait() == -signal.SIGKILL
    with locked(tmp_path) as has_lock:
        assert has_lock
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_is_still_written_to(tmp_path, monkeypatch, number):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", refuse)
    with locked(tmp_path / "out") as has_lock:
        assert not has_lock
    assert not (tmp_path / "out").exists()
