"""A user's pipeline whose step a test can hold, and what a stop in that state must look like."""

import signal
import time

from tests.support.inputs import write_jsonl

WAITING = "Waiting for the job to stop"

_PROGRAM = """
import pathlib, signal, time

import beam_jobs
from transforms import FilterRows, ReadDocuments, WriteToParquet

HERE = pathlib.Path(__file__).absolute().parent


def held(row):
    (HERE / "held").touch()
    while (HERE / "hold").exists():
        time.sleep(0.02)
    return True


signal.signal(signal.SIGINT, signal.default_int_handler)  # a test in the background ignores it
beam_jobs.run(
    lambda p: p | ReadDocuments(HERE / "in") | FilterRows(held) | WriteToParquet(HERE / "out")
)
"""


def write_held_job(folder):
    """The program is `held.py`. Its step waits while the file `hold` is there."""
    write_jsonl(folder / "in/a.jsonl", [{"text": "x" * 20_000}] * 100)
    (folder / "hold").touch()
    (folder / "held.py").write_text(_PROGRAM)


def wait_until(condition, job):
    deadline = time.monotonic() + 120
    while not condition():
        assert job.poll() is None and time.monotonic() < deadline
        time.sleep(0.02)


def assert_lock_outlasts_the_step(job, folder, printed, number=signal.SIGINT):
    """Stops the job while its step is held. `printed` gives what it has printed so far."""
    wait_until((folder / "held").exists, job)
    job.send_signal(number)
    wait_until(lambda: WAITING in printed(), job)
    assert (folder / "out/.beam-jobs/lock").exists()
    (folder / "hold").unlink()
    assert job.wait(60) == 128 + number
    assert printed().splitlines()[-2:] == [
        f"{WAITING}. Ctrl-C gives up waiting.",
        f"Stopped by {number.name}. The same command resumes.",
    ]
    assert not (folder / "out/manifest.json").exists()
    assert not (folder / "out/.beam-jobs/lock").exists()
