"""Lets the launcher use all its cores for a look into each of many files."""

import os
import pickle
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import BinaryIO, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_FEWEST_ITEMS = 1000  # in a share, since a fork takes as long as a few hundred items

_processes: ContextVar[int] = ContextVar("processes", default=1)


@contextmanager
def using_processes(count: int) -> Iterator[None]:
    """Allows `in_processes` so many within the block. Elsewhere it never forks."""
    token = _processes.set(count)
    try:
        yield
    finally:
        _processes.reset(token)


def in_processes(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Maps a function without side effects over the items, in forks if they are many.

    Unlike a pool, it pickles only the results, and starts no thread. The share of a fork that fails
    is done again here, so the error is the one that a plain loop would raise.
    """
    count = min(_processes.get(), len(items) // _FEWEST_ITEMS)
    if count < 2 or threading.active_count() > 1:  # a fork would lose the other threads
        return list(map(function, items))
    bounds = [len(items) * number // count for number in range(count + 1)]
    own, *shares = (items[bounds[number] : bounds[number + 1]] for number in range(count))
    with ExitStack() as forks:
        try:
            pipes = [forks.enter_context(_mapping(function, share)) for share in shares]
        except OSError:  # no memory or no process is left for a fork
            return list(map(function, items))
        results = list(map(function, own))
        for share, pipe in zip(shares, pipes, strict=True):
            try:
                results += pickle.load(pipe)
            except (EOFError, pickle.UnpicklingError):
                results += map(function, share)
        return results


@contextmanager
def _mapping(function: Callable[[T], R], items: Sequence[T]) -> Iterator[BinaryIO]:
    """Yields the pipe through which a fork sends its results. The fork ends with the block."""
    reading, writing = os.pipe()
    with open(reading, "rb") as pipe, open(writing, "wb") as theirs:
        if (pid := os.fork()) == 0:
            try:
                pipe.close()  # so that the write fails if the launcher has been killed
                with theirs:
                    theirs.write(pickle.dumps(list(map(function, items))))
            finally:
                os._exit(0)
        try:
            theirs.close()
            yield pipe
        finally:
            with suppress(ProcessLookupError, ChildProcessError):  # if SIGCHLD is ignored
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
