"""Worker processes for Beam's FnApiRunner. All use of Beam's internals is in this file.

Beam's own `multi_processing` mode starts a fresh Python for each worker, listens on every
interface, reports an error only when all workers are through, and hangs when one is killed.
These workers are forked from a process that has imported Beam, and they are watched.
"""

import ctypes
import os
import pickle
import signal
import sys
import threading
import traceback
import types
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NoReturn

import grpc
from apache_beam.portability import python_urns
from apache_beam.runners.portability.fn_api_runner import FnApiRunner, worker_handlers
from apache_beam.runners.worker.sdk_worker import SdkHarness
from apache_beam.transforms.environments import SubprocessSDKEnvironment

from beam_jobs.cli.exits import OUT_OF_MEMORY
from trainshards.core.errors import JobError

_LOOPBACK = "127.0.0.1"
_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_TICK_SECONDS = 0.1
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@dataclass
class _Worker:
    pid: int
    pipe: Connection


class LocalWorkers:
    """Make this before gRPC, Arrow or a tokenizer starts threads, which a fork would lose."""

    def __init__(self, count: int) -> None:
        # gRPC would send even loopback traffic through a proxy that the environment names.
        os.environ["no_grpc_proxy"] = _LOOPBACK  # noqa: SIM112
        threading.excepthook = _ignore_broken_connections
        self._workers: list[_Worker] = []
        for _ in range(count):
            self._fork()
        self.runner = FnApiRunner(SubprocessSDKEnvironment.from_command_string("forked"))

    def watch(self, run: Callable[[], object], tick: Callable[[], None], splits: int) -> None:
        """Calls `run`, and raises the first failure of any worker as soon as it happens."""
        # Where splits are few, as with one compressed file, a tokenizer may use the idle cores.
        count = len(self._workers)
        _use_loopback_and(list(self._workers), threads=count // max(1, min(count, splits)))
        outcome, report = Pipe(duplex=False)

        def run_and_report() -> None:
            try:
                run()
                report.send(None)
            except BaseException as error:
                report.send(_portable(error))

        threading.Thread(target=run_and_report, daemon=True).start()
        # No worker may go on writing once the caller lets go of the output folder.
        with closing(self):
            while not self._has_ended(outcome):
                tick()

    def close(self) -> None:
        for worker in self._workers:
            os.kill(worker.pid, signal.SIGKILL)
        while self._workers:
            os.waitpid(self._workers.pop().pid, 0)

    def _fork(self) -> None:
        ours, theirs = Pipe()
        driver = os.getpid()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        try:
            if not (pid := os.fork()):
                for pipe in (ours, *(worker.pipe for worker in self._workers)):
                    pipe.close()
                _serve(theirs, driver)
            self._workers.append(_Worker(pid, ours))
            theirs.close()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _has_ended(self, outcome: Connection) -> bool:
        ready = wait([*(worker.pipe for worker in self._workers), outcome], _TICK_SECONDS)
        for worker in self._workers:
            if worker.pipe in ready:
                raise self._failure_of(worker)
        if outcome in ready and (error := outcome.recv()):
            raise error
        return outcome in ready

    def _failure_of(self, worker: _Worker) -> BaseException:
        with suppress(EOFError, ConnectionError):
            error: BaseException = worker.pipe.recv()
            return error
        self._workers.remove(worker)
        status = os.waitstatus_to_exitcode(os.waitpid(worker.pid, 0)[1])
        if status == -signal.SIGKILL:
            return JobError(
                f"Worker {worker.pid} was killed (SIGKILL), most likely for want of memory.\n"
                + OUT_OF_MEMORY
            )
        how = signal.Signals(-status).name if status < 0 else f"exit status {status}"
        return JobError(f"Worker {worker.pid} died ({how}).\nThe same command resumes.")


def _ignore_broken_connections(failure: threading.ExceptHookArgs) -> None:
    """Each of Beam's threads would print a traceback when the process at its other end goes."""
    if not issubclass(failure.exc_type, grpc.RpcError):
        threading.__excepthook__(failure)


def _use_loopback_and(idle: list[_Worker], threads: int) -> None:
    """Has FnApiRunner take its workers from `idle`, and bind its open servers to loopback."""

    class Handler(worker_handlers.GrpcWorkerHandler):
        def __init__(self, _payload: bytes, *others: Any) -> None:
            super().__init__(*others)

        def host_from_worker(self) -> str:
            return _LOOPBACK

        def start_worker(self) -> None:
            with suppress(OSError):  # `watch` reports a dead worker
                idle.pop().pipe.send((self.control_address, self.worker_id, threads))

        def stop_worker(self) -> None:
            pass

    def server(*arguments: Any, **options: Any) -> Any:
        made = grpc.server(*arguments, **options)
        bind = made.add_insecure_port
        made.add_insecure_port = lambda _: bind(f"{_LOOPBACK}:0")
        return made

    worker_handlers.WorkerHandler.register_environment(python_urns.SUBPROCESS_SDK, bytes)(Handler)
    worker_handlers.grpc = types.SimpleNamespace(**vars(grpc) | {"server": server})


def _serve(pipe: Connection, driver: int) -> NoReturn:
    class Harness(SdkHarness):
        def _execute(self, task: Callable[[], Any], request: Any) -> None:
            try:
                response = task()
            except BaseException as error:
                fail(error)
            self._responses.put(response)

    def fail(error: BaseException) -> NoReturn:
        with suppress(OSError):
            pipe.send(_portable(error))
        os._exit(1)

    def run(address: str, worker_id: str, threads: int) -> None:
        os.environ.setdefault("RAYON_NUM_THREADS", str(threads))
        os.environ.setdefault("TOKENIZERS_PARALLELISM", str(threads > 1).lower())
        try:
            Harness(address, worker_id=worker_id).run()
        except Exception as error:
            fail(error)

    try:
        # Ctrl-C reaches the whole process group, and is the driver's to act on.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            _keep_freed_memory()
        if os.getppid() == driver:
            threading.Thread(target=run, args=pipe.recv(), daemon=True).start()
            pipe.recv()  # ends when the driver does
    finally:
        os._exit(0)


def _keep_freed_memory() -> None:
    """glibc hands each large array back to the kernel, and faults it in again for the next."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 2**25)
        mallopt(_M_TRIM_THRESHOLD, 2**27)


def _portable(error: BaseException) -> BaseException:
    """The error as it was raised, before Beam wrapped it, in a form that crosses a pipe."""
    while getattr(error, "_tagged_with_step", False) and error.__context__:
        error = error.__context__
    if isinstance(error, JobError | OSError | MemoryError):
        with suppress(Exception):
            copy: BaseException = pickle.loads(pickle.dumps(error))
            return copy
    return RuntimeError("".join(traceback.format_exception(error)))
