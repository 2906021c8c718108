"""The launcher's hold on the worker processes for Beam's FnApiRunner.

Beam's own `multi_processing` mode starts a fresh Python for each worker, listens on every
interface, reports an error only when all workers are through, and hangs when one is killed.
These workers come from a fork server that has imported Beam, and they are watched.
"""

import functools
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import cast

import cloudpickle
import grpc

from beam_jobs.cli.exits import STOP_SIGNALS
from beam_jobs.runners import fork_server
from beam_jobs.runners.sharing import Queue
from beam_jobs.runners.worker import import_harness


class Workers:
    """A fork server and its workers, for one pipeline or for several in a row.

    The server is itself a fork of this process. That would lose the threads of gRPC and of other
    libraries, so once there may be any, it is a fresh Python instead, which takes a second longer.
    """

    _has_used_grpc = False

    def __init__(self) -> None:
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")
        if getattr(threading.excepthook, "func", None) is not _ignore_broken_connections:
            threading.excepthook = functools.partial(
                _ignore_broken_connections, threading.excepthook
            )
        self._pipes: list[Connection] = []  # one to each worker
        may_fork = threading.active_count() == 1 and not Workers._has_used_grpc
        for stream in (sys.stdout, sys.stderr):  # or the child would print it again
            with suppress(OSError):
                stream.flush()
        self._server, theirs = Pipe()
        launcher = os.getpid()
        # A signal must neither reach the child before it has its handlers, nor make us lose its id.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            self._pid = os.fork() if may_fork else _spawn(theirs, launcher)
            if self._pid == 0:
                self._server.close()
                fork_server.serve(theirs, launcher)
            theirs.close()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self._offers = Queue.new()
        self.preload([import_harness])

    def preload(self, functions: Iterable[Callable[[], None]]) -> None:
        """Has the server call functions that start no thread. Its workers share what they load."""
        _send_calls(functions, [self._server])

    def start(self, count: int) -> None:
        """Asks for as many more workers as are needed to have `count`, and does not wait."""
        while len(self._pipes) < count:
            ours, theirs = Pipe()
            with theirs, suppress(ConnectionError):  # `check` reports a dead server
                fork_server.ask_for_worker(self._server, theirs, self._offers)
            self._pipes.append(ours)

    def dismiss(self) -> None:
        """Lets the idle workers end. The server stays, and can start others."""
        self._close_pipes()
        self._offers = Queue.new()  # the old one holds their offers

    def prepare(self, functions: Iterable[Callable[[], None]]) -> None:
        """Has the workers call functions before they connect. A failure is ignored."""
        _send_calls(functions, self._pipes)

    def connector(self) -> Callable[[str, str], None]:
        """Returns the function that tells the next worker where to connect."""
        Workers._has_used_grpc, idle = True, self._pipes[::-1]

        def connect(address: str, worker_id: str) -> None:
            with suppress(OSError):  # `check` reports a dead worker
                idle.pop().send((address, worker_id))

        return connect

    def check(self) -> None:
        """Raises the failure of any worker that has failed or died."""
        if ready := wait(self._pipes, 0):
            failure = _error_in(cast(Connection, ready[0])) or _error_in(self._server)
            status = self._end_server()
            self.close()
            # The server tells how a worker has died, so silence means that it was killed itself.
            raise failure or fork_server.death_of(self._pid, status)

    @property
    def are_alive(self) -> bool:
        """Whether neither the server nor a worker has been closed, has failed or has died."""
        return not (self._server.closed or wait([self._server, *self._pipes], 0))

    def close(self) -> None:
        """Kills all the workers and the server, and waits until they are gone."""
        if not self._server.closed:
            self._end_server()
        self._close_pipes()

    def _close_pipes(self) -> None:
        while self._pipes:
            self._pipes.pop().close()
        for end in self._offers:
            end.close()

    def _end_server(self) -> int:
        """Gives the server's wait status, which is unknown to a program that ignores SIGCHLD."""
        with self._server, suppress(ProcessLookupError, ChildProcessError):
            os.kill(self._pid, signal.SIGTERM)
            return os.waitpid(self._pid, 0)[1]
        return 0


def _error_in(pipe: Connection) -> BaseException | None:
    with suppress(EOFError, ConnectionError):
        return pipe.recv() if pipe.poll() else None
    return None


def _send_calls(functions: Iterable[Callable[[], None]], pipes: list[Connection]) -> None:
    calls = []
    for function in functions:
        with suppress(Exception):  # the pipeline will meet that too, and report it
            calls.append(cloudpickle.dumps(function))
    for pipe in pipes:
        with suppress(OSError):  # `check` reports a dead process
            pipe.send(calls)


def _ignore_broken_connections(
    usual: Callable[[threading.ExceptHookArgs], object], failure: threading.ExceptHookArgs
) -> None:
    """Hides the traceback that each of Beam's threads prints when a worker's connection ends."""
    if not issubclass(failure.exc_type, grpc.RpcError):
        usual(failure)


def _spawn(pipe: Connection, launcher: int) -> int:
    """Starts the server as a fresh Python, and returns its process id."""
    os.set_inheritable(pipe.fileno(), True)
    code = (
        f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; "
        "from beam_jobs.cli.startup import import_beam; import_beam(local_only=True); "
        f"from {fork_server.__name__} import Connection, serve; "
        f"serve(Connection({pipe.fileno()}), {launcher})"
    )
    return os.posix_spawn(sys.executable, [sys.executable, "-c", code], os.environ)
