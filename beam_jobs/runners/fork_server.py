"""The process from which the local workers are forked.

It loads the tokenizer once, while the launcher lists the input, and its workers share that memory.
It has no threads, so it can also fork for a later pipeline, when the launcher no longer can.
"""

import os
import signal
import socket
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NoReturn

from beam_jobs.cli.exits import OUT_OF_MEMORY, STOP_SIGNALS
from beam_jobs.runners import worker
from beam_jobs.runners.sharing import Queue, blocking
from trainshards.core.errors import JobError
from trainshards.core.garbage import long_lived

_HANDLED = (signal.SIGCHLD, signal.SIGTERM)


def ask_for_worker(server: Connection, pipe: Connection, offers: Queue) -> None:
    """Asks the server for a worker that listens to `pipe`."""
    server.send(None)
    with _as_socket(server) as sender:
        socket.send_fds(sender, [b"."], [end.fileno() for end in (pipe, *offers)])


def death_of(pid: int, wait_status: int) -> JobError:
    """Makes the error for a process that has died without a word."""
    status = os.waitstatus_to_exitcode(wait_status)
    if status == -signal.SIGKILL:
        return JobError(
            f"Worker {pid} was killed (SIGKILL), most likely for want of memory.\n{OUT_OF_MEMORY}"
        )
    how = signal.Signals(-status).name if status < 0 else f"exit status {status}"
    return JobError(f"Worker {pid} died ({how}).\nThe same command resumes.")


def serve(requests: Connection, launcher: int) -> NoReturn:
    """Is the whole life of the server. A request is a list of calls, or None for a worker.

    It sends back only an error of its own. SIGTERM ends it, once it has killed its workers.
    """
    children = _Children()
    try:
        # Ctrl-C reaches the whole process group, and is the launcher's to act on.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a handler would wait for a long load
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        worker.end_with(launcher)
        worker.tune_memory()
        while True:  # `recv` fails when the launcher ends
            if (calls := requests.recv()) is None:
                children.add(requests)
            else:
                with long_lived(), worker.one_thread():
                    worker.call_all(calls)
    except Exception as error:
        problem = f"A worker could not be started: {error!r}.\n{OUT_OF_MEMORY}"
        worker.send_error(requests, JobError(problem))
    finally:
        children.end_all()


class _Children:
    """The server's workers. It keeps each one's end of the pipe, to tell there how it has died."""

    def __init__(self) -> None:
        self._pipes: dict[int, Connection] = {}  # by process id

    def add(self, requests: Connection) -> None:
        """Forks a worker, on the file descriptors that come next among the requests."""
        with _as_socket(requests) as receiver:
            pipe, *offers = socket.recv_fds(receiver, 1, 3)[1]
        server = os.getpid()
        signal.pthread_sigmask(signal.SIG_BLOCK, _HANDLED)
        if (pid := os.fork()) == 0:
            try:
                for other in (requests, *self._pipes.values()):
                    other.close()
                for number in _HANDLED:
                    signal.signal(number, signal.SIG_DFL)
                signal.pthread_sigmask(signal.SIG_UNBLOCK, _HANDLED)
                worker.live(Connection(pipe), server, Queue.inherited(*offers))
            finally:
                os._exit(0)
        self._pipes[pid] = Connection(pipe)
        for descriptor in offers:
            os.close(descriptor)
        signal.signal(signal.SIGCHLD, self._report_deaths)
        signal.signal(signal.SIGTERM, self.end_all)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _HANDLED)

    def end_all(self, *_: object) -> NoReturn:
        """Kills the workers, waits until they are gone, and ends the server."""
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for pid in self._pipes:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        with suppress(ChildProcessError):
            while True:
                os.wait()
        os._exit(0)

    def _report_deaths(self, *_: object) -> None:
        for pid in list(self._pipes):
            with suppress(OSError):  # a later signal's call has reaped it, or its pipe is closed
                ended, status = os.waitpid(pid, os.WNOHANG)
                if ended:
                    with self._pipes.pop(pid) as pipe:
                        pipe.send(death_of(pid, status))


def _as_socket(pipe: Connection) -> socket.socket:
    return blocking(socket.fromfd(pipe.fileno(), socket.AF_UNIX, socket.SOCK_STREAM))
