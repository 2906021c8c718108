"""Ends a job that runs elsewhere, so that nothing writes to an output once its lock is free."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any

from apache_beam.runners.runner import PipelineState

from beam_jobs.cli.console import notify
from beam_jobs.runners.base import Tick, in_background, in_thread

_QUIET_SECONDS = 2
_LONGEST_PAUSE_SECONDS = 5
_MAY_GO_ON = "The job may still write to its output, so see that it has ended before you run again."


@contextmanager
def submitted(
    submit: Callable[[], Any], stop: Callable[[Future[Any]], None], tick: Tick
) -> Iterator[Any]:
    """Yields what `submit` gives. After any error or signal, it waits for `stop` to end the job.

    A signal in the middle of a request would lose a job that has been accepted. So the submission
    goes on in a thread, and `stop` gets its future.
    """
    submission = in_thread(submit)
    try:
        yield in_background(submission.result, tick)
    except BaseException:
        _wait_for(lambda: stop(submission))
        raise


def cancel_job(submission: Future[Any]) -> None:
    """Cancels the job of one of Beam's results, and returns when its runner says it has ended."""
    if submission.exception():
        return
    result = submission.result()
    if not PipelineState.is_terminal(result.state):
        result.cancel()
        poll(lambda: PipelineState.is_terminal(result.state))


def poll(is_done: Callable[[], bool]) -> None:
    """Waits until `is_done()`. It asks ever more seldom, since a service may take minutes."""
    pause = 0.05
    while not is_done():
        time.sleep(pause)
        pause = min(1.5 * pause, _LONGEST_PAUSE_SECONDS)


def _wait_for(stop: Callable[[], None]) -> None:
    """Calls `stop`. If that takes long, it says so, and lets another Ctrl-C give up waiting."""
    stopping = in_thread(stop)
    # One Ctrl-C may arrive twice, by way of a wrapper, so a second one counts only after a while.
    if not wait([stopping], _QUIET_SECONDS).done:
        try:
            with _interruptible():
                notify("Waiting for the job to stop. Ctrl-C gives up waiting.")
                wait([stopping])
        except KeyboardInterrupt:
            notify(_MAY_GO_ON)
            return
    if error := stopping.exception():
        notify(f"The job could not be cancelled: {error}\n{_MAY_GO_ON}")


@contextmanager
def _interruptible() -> Iterator[None]:
    """Lets Ctrl-C raise KeyboardInterrupt again. A command ignores signals once it has had one."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
