"""Worker processes for Beam's FnApiRunner.

Beam's own `multi_processing` mode starts a fresh Python for each worker, listens on every
interface, reports an error only when all workers are through, and hangs when one is killed.
These workers are forked from a process that has imported Beam, and they are watched.
"""

import ctypes
import functools
import gc
import inspect
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NoReturn, cast

import cloudpickle
import grpc
import pyarrow as pa

from beam_jobs.cli.exits import OUT_OF_MEMORY, STOP_SIGNALS
from beam_jobs.runners.patching import guarded_harness, internal, require
from beam_jobs.runners.sharing import Queue, become_idle, forget_stagers, start_helping
from trainshards.core.errors import JobError

_SAMPLING_MILLISECONDS = 10
# After the usual 700, a collection would find a batch of records still alive.
_OBJECTS_PER_COLLECTION = 20_000
# From Linux's prctl.h and glibc's malloc.h.
_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


class Workers:
    """The worker processes for one pipeline, or for several in a row.

    A fork would lose the threads of gRPC and of other libraries. So once there may be any, each
    worker is a fresh Python instead, which takes a second longer.
    """

    _has_used_grpc = False

    def __init__(self, count: int) -> None:
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")
        if getattr(threading.excepthook, "func", None) is not _ignore_broken_connections:
            threading.excepthook = functools.partial(
                _ignore_broken_connections, threading.excepthook
            )
        self.count = count
        self._pids: dict[Connection, int] = {}  # by the pipe to each worker
        self._offers = Queue.new()
        for _ in range(count):
            self._start()

    def replace_first(self) -> None:
        """Ends the first worker, and starts another."""
        with next(iter(self._pids)) as pipe:
            os.kill(self._pids[pipe], signal.SIGKILL)
            os.waitpid(self._pids.pop(pipe), 0)
        self._start()

    def prepare(self, function: Callable[[], None], count: int) -> None:
        """Has the first workers call a function before they connect. A failure is ignored."""
        with suppress(Exception):
            message = cloudpickle.dumps(function)
            for pipe in list(self._pids)[:count]:
                pipe.send(message)

    def connector(self, count: int) -> Callable[[str, str], None]:
        """Returns the function that tells the next of the first workers where to connect."""
        Workers._has_used_grpc, idle = True, list(self._pids)[:count]

        def connect(address: str, worker_id: str) -> None:
            with suppress(OSError):  # `check` reports a dead worker
                idle.pop().send((address, worker_id))

        return connect

    def check(self) -> None:
        """Raises the failure of any worker that has failed or died."""
        if ready := wait(list(self._pids), 0):
            failure = self._failure_of(cast(Connection, ready[0]))
            self.close()
            raise failure

    @property
    def are_alive(self) -> bool:
        """Whether none has been closed, has failed or has died."""
        return len(self._pids) == self.count and not wait(list(self._pids), 0)

    def close(self) -> None:
        """Kills all the workers, and waits until they are gone."""
        for pid in self._pids.values():
            os.kill(pid, signal.SIGKILL)
        while self._pids:
            os.waitpid(self._pids.popitem()[1], 0)
        for end in self._offers:
            end.close()

    def _start(self) -> None:
        may_fork = threading.active_count() == 1 and not Workers._has_used_grpc
        for stream in (sys.stdout, sys.stderr):  # or the child would print it again
            with suppress(OSError):
                stream.flush()
        (ours, theirs), offers = Pipe(), self._offers
        launcher = os.getpid()
        # A signal must neither reach the child before it has its handlers, nor make us lose its id.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            pid = os.fork() if may_fork else _spawn(theirs, launcher, offers)
            if pid == 0:
                for pipe in (ours, *self._pids):
                    pipe.close()
                _serve(theirs, launcher, offers)
            self._pids[ours] = pid
            theirs.close()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _failure_of(self, pipe: Connection) -> BaseException:
        """Returns the error that a worker has sent, or else one that says how it died."""
        with suppress(EOFError, ConnectionError):
            return pipe.recv()
        pid = self._pids.pop(pipe)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if status == -signal.SIGKILL:
            return JobError(
                f"Worker {pid} was killed (SIGKILL), most likely for want of memory.\n"
                + OUT_OF_MEMORY
            )
        how = signal.Signals(-status).name if status < 0 else f"exit status {status}"
        return JobError(f"Worker {pid} died ({how}).\nThe same command resumes.")


def use_threads(count: int) -> None:
    """Sets the tokenizer libraries' number of threads, unless that has been set already."""
    os.environ.setdefault("RAYON_NUM_THREADS", str(count))
    os.environ.setdefault("TOKENIZERS_PARALLELISM", str(count > 1).lower())
    if os.environ["RAYON_NUM_THREADS"] == "1":
        _tune_malloc(_M_ARENA_MAX, 1)  # or each of our threads would keep freed memory of its own


def sample_often() -> None:
    """Patches Beam's profiler in this process, since each bundle's end waits for its next sample.

    By default that takes up to 200 ms.
    """
    constructor = internal("runners.worker.statesampler.StateSampler").__init__
    constructor.__defaults__ = (_SAMPLING_MILLISECONDS,)
    period = inspect.signature(constructor).parameters.get("sampling_period_ms")
    has_taken_hold = period and period.default == _SAMPLING_MILLISECONDS
    require(has_taken_hold, "the period of its profiler could not be set")


def _ignore_broken_connections(
    usual: Callable[[threading.ExceptHookArgs], object], failure: threading.ExceptHookArgs
) -> None:
    """Hides the traceback that each of Beam's threads prints when a worker's connection ends."""
    if not issubclass(failure.exc_type, grpc.RpcError):
        usual(failure)


def _spawn(pipe: Connection, launcher: int, offers: Queue) -> int:
    """Starts a worker as a fresh Python, and returns its process id."""
    own, *shared = descriptors = [end.fileno() for end in (pipe, *offers)]
    for descriptor in descriptors:
        os.set_inheritable(descriptor, True)
    code = (
        f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; "
        "from beam_jobs.cli.startup import import_beam; import_beam(local_only=True); "
        f"from {__name__} import Connection, Queue, _serve; "
        f"_serve(Connection({own}), {launcher}, Queue.inherited(*{shared}))"
    )
    return os.posix_spawn(sys.executable, [sys.executable, "-c", code], os.environ)


def _serve(pipe: Connection, launcher: int, offers: Queue) -> NoReturn:
    """Is the whole life of a worker.

    The launcher sends any number of pickled functions to call, and then the address to connect to.
    It may do so again for another pipeline. The worker sends back only its first error.
    """

    def fail(error: BaseException) -> NoReturn:
        with suppress(OSError):
            pipe.send(_picklable(error))
        os._exit(1)

    def fail_at_once(task: Callable[[], Any], request: Any) -> Any:
        # Beam would report an error only when all the workers are through.
        try:
            return task()
        except BaseException as error:
            fail(error)
        finally:
            if request.HasField("process_bundle"):
                become_idle()

    def run(address: str, worker_id: str) -> None:
        use_threads(1)
        try:
            sample_often()
            guarded_harness(fail_at_once)(address, worker_id=worker_id).run()
        except Exception as error:
            fail(error)

    try:
        # Ctrl-C reaches the whole process group, and is the launcher's to act on.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        # A worker is killed at the end, with whatever it has buffered.
        with suppress(AttributeError):
            sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            _keep_freed_memory()
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
        if os.getppid() == launcher:  # or else it died before prctl could tie us to it
            help_once = functools.cache(lambda: start_helping(offers, fail))
            while True:  # `recv` fails when the launcher ends
                if isinstance(message := pipe.recv(), bytes):
                    with suppress(BaseException):  # the step itself will meet it, and report it
                        pickle.loads(message)()
                else:
                    help_once()
                    forget_stagers()
                    threading.Thread(target=run, args=message, daemon=True).start()
    finally:
        os._exit(0)


def _keep_freed_memory() -> None:
    """Stops glibc from handing each large array back to the kernel, only to fault in the next."""
    _tune_malloc(_M_MMAP_THRESHOLD, 2**24)  # larger arrays would leave holes that none fills
    _tune_malloc(_M_TRIM_THRESHOLD, 2**27)
    pa.set_memory_pool(pa.system_memory_pool())  # or Arrow would keep as much again for itself


def _tune_malloc(option: int, value: int) -> None:
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(option, value)


def _picklable(error: BaseException) -> BaseException:
    """Returns the error as it was raised, before Beam wrapped it, in a form that crosses a pipe."""
    while getattr(error, "_tagged_with_step", False) and error.__context__:
        error = error.__context__
    if isinstance(error, JobError | OSError | MemoryError):
        with suppress(Exception):
            return pickle.loads(pickle.dumps(error))
    return RuntimeError("".join(traceback.format_exception(error)))
