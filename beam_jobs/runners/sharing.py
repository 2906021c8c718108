"""Lets idle workers on this machine take chunks from one that reads a long portion.

Beam gives a whole portion to one worker, and a compressed file is one portion. An idle worker makes
an offer: it puts one end of a new connection into a queue that all workers share. A reader that
finds an offer sends a chunk through it, and later gets the results back the same way.
"""

import functools
import pickle
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any, NamedTuple, NoReturn, cast

import cloudpickle

from trainshards.core.chunk import Chunk
from trainshards.sink.staging.chunks import Staged
from transforms.wiring import Stager

_OFFERS_AT_ONCE = 2  # so that the next chunk is there when one is done
_IDLE_SECONDS = 0.02  # more than the pause between two portions of its own


class Queue(NamedTuple):
    """The two ends of the queue of offers, which every worker inherits."""

    sending: socket.socket
    receiving: socket.socket

    @classmethod
    def new(cls) -> "Queue":
        """Makes an empty queue."""
        return cls(*socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM))

    @classmethod
    def inherited(cls, sending: int, receiving: int) -> "Queue":
        """Opens the queue by its file descriptors, in a worker that was not forked."""
        return cls(socket.socket(fileno=sending), socket.socket(fileno=receiving))


_queue: Queue | None = None
_unpickled = functools.cache(pickle.loads)
_is_idle = threading.Event()
_working = ThreadPoolExecutor(1)  # a user's step may hold what only one thread can use


def start_helping(queue: Queue, fail: Callable[[BaseException], NoReturn]) -> None:
    """Has this worker take chunks whenever it reads none of its own."""
    global _queue
    _queue = queue
    queue.receiving.setblocking(False)
    _is_idle.set()
    for _ in range(_OFFERS_AT_ONCE):
        threading.Thread(target=_help, args=(queue, fail), daemon=True).start()


def shared(stager: Stager) -> Stager:
    """Returns a function that does the same, but passes chunks to idle workers where it can."""
    return functools.partial(_share, cloudpickle.dumps(stager))


def _share(stager: bytes, chunks: Iterable[Chunk | Staged]) -> Iterator[Any]:
    """Yields what the pickled `stager` gives for the chunks, in any order."""
    pending: list[socket.socket] = []
    _is_idle.clear()
    try:
        for chunk in chunks:
            # After a portion's last chunk this worker has nothing to read, so it keeps that one.
            stays = isinstance(chunk, Staged) or chunk.key.is_last[0]
            helper = None if stays else _take_offer()
            if helper:
                _send(helper, (stager, chunk))
                pending.append(helper)
            else:
                yield from _results_of(stager, chunk)
            for done in cast(list[socket.socket], wait(pending, 0)):
                pending.remove(done)
                yield from _answer_of(done)
    finally:
        _is_idle.set()
    for helper in pending:
        yield from _answer_of(helper)


def _take_offer() -> socket.socket | None:
    """Returns a connection to an idle worker, if there is one."""
    if _queue:
        with suppress(BlockingIOError):
            return socket.socket(fileno=socket.recv_fds(_queue.receiving, 1, 1)[1][0])
    return None


def _help(queue: Queue, fail: Callable[[BaseException], NoReturn]) -> None:
    """Whenever this worker is idle, makes an offer and handles the chunk that comes for it."""
    try:
        while _is_idle.wait():
            time.sleep(_IDLE_SECONDS)
            if not _is_idle.is_set():
                continue
            ours, theirs = socket.socketpair()
            with ours:
                with theirs:
                    socket.send_fds(queue.sending, [b"."], [theirs.fileno()])
                _send(ours, _results_of(*_receive(ours)))
    except BaseException as error:
        fail(error)


def _results_of(stager: bytes, chunk: Chunk | Staged) -> list[Any]:
    return _working.submit(lambda: list(_unpickled(stager)([chunk]))).result()


def _answer_of(helper: socket.socket) -> list[Any]:
    with helper:
        return _receive(helper)


def _send(connection: socket.socket, message: Any) -> None:
    try:
        with connection.makefile("wb") as stream:
            pickle.dump(message, stream, pickle.HIGHEST_PROTOCOL)
    except ConnectionError:
        _wait_for_the_end()


def _receive(connection: socket.socket) -> Any:
    try:
        with connection.makefile("rb") as stream:
            return pickle.load(stream)
    except (ConnectionError, EOFError, pickle.UnpicklingError):
        _wait_for_the_end()


def _wait_for_the_end() -> None:
    """Blocks until the launcher kills this worker, after the other end of a connection has died.

    The launcher knows why that died, and an error from here would hide the cause.
    """
    threading.Event().wait()
