"""How a command ends: a status, and a few lines for any failure that the user can mend."""

import errno
import logging
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from beam_jobs.cli.console import notify
from trainshards.core.errors import JobError, UsageError

_FREE_SPACE = "Free some space, then run the same command again: it resumes."
_CHOOSE_WRITABLE = "Change its permissions, or choose another path."
_REMEDIES = {
    errno.ENOSPC: _FREE_SPACE,
    errno.EDQUOT: _FREE_SPACE,
    errno.EFBIG: "Raise --num_shards for smaller files, or raise the limit (ulimit -f).",
    errno.EACCES: _CHOOSE_WRITABLE,
    errno.EPERM: _CHOOSE_WRITABLE,
    errno.EROFS: "Choose an --output that can be written.",
    errno.EMFILE: "Raise the limit on open files (ulimit -n).",
}
OUT_OF_MEMORY = "Lower --direct_num_workers, then run the same command again: it resumes."
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class _Stopped(BaseException):
    def __init__(self, number: int) -> None:
        self.number = number


def status_of(command: Callable[[], int], program: str, *, is_ours: bool = True) -> int:
    """Runs a command, and turns a failure or a signal into a message and an exit status.

    `is_ours` is false for a user's own pipeline, whose crash is not blamed on beam-jobs.
    """
    with on_stop_signals(_stop):
        try:
            with _telling_of_waits():
                return _explained(command, program, is_ours)
        except _Stopped as stop:
            notify(f"Stopped by {signal.Signals(stop.number).name}. The same command resumes.")
            return 128 + stop.number


@contextmanager
def on_stop_signals(handler: Callable[[int, object], None]) -> Iterator[None]:
    """Sets the handler of the signals that stop a command, if this is the main thread."""
    is_main = threading.current_thread() is threading.main_thread()
    usual = {number: signal.getsignal(number) for number in STOP_SIGNALS if is_main}
    for number, earlier in usual.items():
        # nohup, and a shell for its background jobs, ignore a signal on purpose.
        if earlier is not signal.SIG_IGN:
            signal.signal(number, handler)
    try:
        yield
    finally:
        for number, earlier in usual.items():
            signal.signal(number, earlier)


def exit_at_once(status: int) -> NoReturn:
    """Ends the process without Python's clean-up, which would cost a tenth of a short run.

    Only our own commands do so, since a user's program may have more to do.
    """
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    os._exit(status)


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        notify(record.getMessage())


@contextmanager
def _telling_of_waits() -> Iterator[None]:
    """The runners quieten the root logger, and a wait for a store must not look like a hang."""
    logger, handler = logging.getLogger("trainshards.storage"), _Notices()
    logger.setLevel(logging.WARNING)
    logger.addHandler(handler)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = True


def _stop(number: int, _: object) -> None:
    # A second signal must not cut the clean-up short, which takes milliseconds.
    for other in STOP_SIGNALS:
        signal.signal(other, signal.SIG_IGN)
    raise _Stopped(number)


def _explained(command: Callable[[], int], program: str, is_ours: bool) -> int:
    try:
        return command()
    except UsageError as error:
        notify(f"Error: {error}\n`{program} --help` lists the flags.")
        return 2
    except JobError as error:
        notify(f"Error: {error}")
    except MemoryError:
        notify(f"Error: out of memory.\n{OUT_OF_MEMORY}")
    except OSError as error:
        notify(f"Error: {_explain(error)}")
    except Exception:
        plea = "\nThis is a fault in beam-jobs. Please report it." if is_ours else ""
        notify(traceback.format_exc().rstrip() + plea)
    return 1


def _explain(error: OSError) -> str:
    problem = os.strerror(error.errno) if error.errno else str(error)
    place = f": {error.filename}" if error.filename else "."
    return f"{problem}{place}\n{_REMEDIES.get(error.errno or 0, '')}".rstrip()
