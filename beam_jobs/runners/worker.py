"""What a local worker does, from its fork until it is killed."""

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
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import pyarrow as pa

from beam_jobs.runners.patching import guarded_harness, internal, require
from beam_jobs.runners.sharing import Queue, become_idle, forget_stagers, start_helping
from trainshards.core.errors import JobError

_PARALLELISM = "TOKENIZERS_PARALLELISM"
_SAMPLING_MILLISECONDS = 10
# After the usual 700, a collection would find a batch of records still alive.
_OBJECTS_PER_COLLECTION = 20_000
# From Linux's prctl.h and glibc's malloc.h.
_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def live(pipe: Connection, server: int, offers: Queue) -> NoReturn:
    """Is the whole life of a worker.

    The launcher sends any number of lists of calls, and then the address to connect to.
    It may do so again for another pipeline. The worker sends back only its first error.
    """

    def fail(error: BaseException) -> NoReturn:
        send_error(pipe, error)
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

    end_with(server)
    for end in (pipe, *offers):  # or a program that a step starts would hold them open
        os.set_inheritable(end.fileno(), False)
    # A worker is killed at the end, with whatever it has buffered.
    with suppress(AttributeError):
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    help_once = functools.cache(lambda: start_helping(offers, fail))
    while True:  # `recv` fails when the launcher lets go of it
        if isinstance(message := pipe.recv(), list):
            call_all(message)
        else:
            help_once()
            forget_stagers()
            threading.Thread(target=run, args=message, daemon=True).start()


def import_harness() -> None:
    """Imports the parts of Beam that only a worker needs."""
    for name in ("sdk_worker", "bundle_processor"):
        internal(f"runners.worker.{name}")


def call_all(calls: list[bytes]) -> None:
    """Calls pickled functions. A failure is ignored, since its step will meet and report it."""
    for call in calls:
        with suppress(BaseException):
            pickle.loads(call)()


def send_error(pipe: Connection, error: BaseException) -> None:
    """Tells the launcher of an error, if it still listens."""
    with suppress(OSError):
        pipe.send(_picklable(error))


def end_with(parent: int) -> None:
    """Has Linux kill this process when its parent dies."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # it has died already
        os._exit(0)


def use_threads(count: int) -> None:
    """Sets the tokenizer libraries' number of threads, unless that has been set already."""
    os.environ.setdefault("RAYON_NUM_THREADS", str(count))
    os.environ.setdefault(_PARALLELISM, str(count > 1).lower())
    if os.environ["RAYON_NUM_THREADS"] == "1":
        _tune_malloc(_M_ARENA_MAX, 1)  # or each of our threads would keep freed memory of its own


@contextmanager
def one_thread() -> Iterator[None]:
    """Keeps `tokenizers` from starting its threads within the block, since a fork loses them."""
    usual = os.environ.get(_PARALLELISM)
    os.environ[_PARALLELISM] = "false"
    try:
        yield
    finally:
        del os.environ[_PARALLELISM]
        if usual is not None:
            os.environ[_PARALLELISM] = usual


def sample_often() -> None:
    """Patches Beam's profiler in this process, since each bundle's end waits for its next sample.

    By default that takes up to 200 ms.
    """
    constructor = internal("runners.worker.statesampler.StateSampler").__init__
    constructor.__defaults__ = (_SAMPLING_MILLISECONDS,)
    period = inspect.signature(constructor).parameters.get("sampling_period_ms")
    has_taken_hold = period and period.default == _SAMPLING_MILLISECONDS
    require(has_taken_hold, "the period of its profiler could not be set")


def tune_memory() -> None:
    """Makes collections rare, and stops glibc from handing each large array back to the kernel."""
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    if sys.platform == "linux":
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
