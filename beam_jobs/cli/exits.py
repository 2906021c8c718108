"""How a command ends: a status, and a few lines for any failure that the user can mend."""

import errno
import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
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


class Stopped(BaseException):
    def __init__(self, number: int) -> None:
        self.number = number


def run_and_exit(name: str, command: Callable[[], int]) -> NoReturn:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # nohup, and a shell for its background jobs, ignore a signal on purpose.
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, _stop)
    try:
        status = _status_of(name, command)
    except Stopped as stop:
        notify(f"Stopped by {signal.Signals(stop.number).name}. The same command resumes.")
        status = 128 + stop.number
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    # After a failure Beam's threads wait for ever, and a normal exit would wait for them.
    os._exit(status)


def _stop(number: int, _: object) -> None:
    # A second signal must not cut the clean-up short, which takes milliseconds.
    for other in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(other, signal.SIG_IGN)
    raise Stopped(number)


def _status_of(name: str, command: Callable[[], int]) -> int:
    try:
        return command()
    except UsageError as error:
        notify(f"Error: {error}\n`beam-jobs {name} --help` lists the flags.")
        return 2
    except JobError as error:
        notify(f"Error: {error}")
    except MemoryError:
        notify(f"Error: out of memory.\n{OUT_OF_MEMORY}")
    except OSError as error:
        notify(f"Error: {_explain(error)}")
    except Exception:
        notify(f"{traceback.format_exc()}This is a fault in beam-jobs. Please report it.")
    return 1


def _explain(error: OSError) -> str:
    problem = os.strerror(error.errno) if error.errno else str(error)
    place = f": {error.filename}" if error.filename else "."
    return f"{problem}{place}\n{_REMEDIES.get(error.errno or 0, '')}".rstrip()
