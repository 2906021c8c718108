"""Lets idle workers on this machine take chunks from one that has many to read.

Beam gives a whole batch to one worker, and that may be a compressed file or a stretch. An idle
worker makes an offer: it puts one end of a new connection into a queue that all workers share. A
reader that finds an offer sends a chunk through it, and later gets the results back the same way.
"""

import functools
import itertools
import pickle
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any, NamedTuple, NoReturn

import cloudpickle

from trainshards.core.chunk import Chunk
from trainshards.sink.staging.chunks import Staged
from transforms.wiring import Stager

_OFFERS_AT_ONCE = 2  # so that the next chunk is there when one is done
_IDLE_SECONDS = 0.02  # more than the pause between two bundles of its own
# Results go on in order. While a helper's are due, a reader works ahead on so many chunks of its
# own, and makes so many results of each. A step may give far more than fit into memory.
_OWN_AHEAD, _RESULTS_AHEAD = 3, 4


class Queue(NamedTuple):
    """The two ends of the queue of offers, which every worker holds."""

    sending: socket.socket
    receiving: socket.socket

    @classmethod
    def new(cls) -> "Queue":
        """Makes an empty queue."""
        return cls(*socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM))

    @classmethod
    def inherited(cls, sending: int, receiving: int) -> "Queue":
        """Opens the queue by the file descriptors that were sent to the fork server."""
        return cls(blocking(socket.socket(fileno=sending)), socket.socket(fileno=receiving))


def blocking(connection: socket.socket) -> socket.socket:
    """Frees a new socket of the timeout that a user's program may have set for all sockets."""
    connection.setblocking(True)
    return connection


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


def become_idle() -> None:
    """Has this worker help others again, now that it is through with its own elements."""
    _is_idle.set()


def forget_stagers() -> None:
    """Lets go of an earlier pipeline's steps, and of any models that they have loaded."""
    _unpickled.cache_clear()


def _share(stager: bytes, chunks: Iterable[Chunk | Staged]) -> Iterator[Any]:
    """Yields what the pickled `stager` gives for the chunks, in order."""
    due = deque[tuple[socket.socket | None, Iterator[Any]]]()
    _is_idle.clear()

    def can_go_on() -> bool:
        helper, own = due[0][0], sum(helper is None for helper, _ in due)
        return helper is None or own >= _OWN_AHEAD or bool(wait([helper], 0))

    try:
        for chunk in chunks:
            # After a lone portion's last chunk this worker has nothing to read, so it keeps that.
            stays = isinstance(chunk, Staged) or (chunk.key.is_last[0] and not chunk.stretch)
            if helper := None if stays else _take_offer():
                _send(helper, (stager, chunk))
                due.append((helper, _answers_of(helper)))
            else:
                due.append((None, _results_of(stager, chunk, _RESULTS_AHEAD if due else 0)))
            del chunk
            while due and can_go_on():
                yield from _first_of(due)
        while due:
            yield from _first_of(due)
    except GeneratorExit:  # a helper would wait for ever to hand its results over
        deque(itertools.chain(*(answers for helper, answers in due if helper)), maxlen=0)
        raise


def _first_of(due: deque[tuple[socket.socket | None, Iterator[Any]]]) -> Iterator[Any]:
    for result in due[0][1]:  # noqa: UP028 - `yield from` would close them if the caller stops
        yield result
    due.popleft()


def _take_offer() -> socket.socket | None:
    """Returns a connection to an idle worker, if there is one."""
    with suppress(BlockingIOError):
        while _queue:
            (offer,) = socket.recv_fds(_queue.receiving, 1, 1)[1]
            helper = blocking(socket.socket(fileno=offer))
            _send(helper, None)  # it may have got work of its own since it made the offer
            if _receive(helper):
                return helper
            helper.close()
    return None


def _help(queue: Queue, fail: Callable[[BaseException], NoReturn]) -> None:
    """Whenever this worker is idle, makes an offer and handles the chunk that comes for it."""
    try:
        while _is_idle.wait():
            time.sleep(_IDLE_SECONDS)
            if not _is_idle.is_set():
                continue
            ours, theirs = map(blocking, socket.socketpair())
            with ours:
                with theirs:
                    socket.send_fds(queue.sending, [b"."], [theirs.fileno()])
                _receive(ours)
                _send(ours, is_idle := _is_idle.is_set())
                if is_idle:
                    _answer(ours, *_receive(ours))
    except BaseException as error:
        fail(error)


def _answer(reader: socket.socket, stager: bytes, chunk: Chunk) -> None:
    for result in _results_of(stager, chunk, _RESULTS_AHEAD):
        _send(reader, result)
    _send(reader, None)


def _results_of(stager: bytes, chunk: Chunk | Staged, at_once: int) -> Iterator[Any]:
    """Makes so many of the stager's results now, and the others when they are asked for."""
    results = _working.submit(lambda: iter(_unpickled(stager)([chunk]))).result()
    later = iter(lambda: _working.submit(next, results, None).result(), None)
    return itertools.chain(list(itertools.islice(later, at_once)), later)


def _answers_of(helper: socket.socket) -> Iterator[Any]:
    with helper:
        yield from iter(lambda: _receive(helper), None)


def _send(connection: socket.socket, message: Any) -> None:
    content = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    try:
        connection.sendall(len(content).to_bytes(8, "little"))
        connection.sendall(content)
    except ConnectionError:
        _wait_for_the_end()


def _receive(connection: socket.socket) -> Any:
    size = int.from_bytes(_bytes_from(connection, 8), "little")
    return pickle.loads(_bytes_from(connection, size))


def _bytes_from(connection: socket.socket, size: int) -> bytearray:
    """Takes just so many, since a buffer would hide the next message from `wait`."""
    content = bytearray(size)
    rest = memoryview(content)
    with suppress(ConnectionError):
        while rest and (count := connection.recv_into(rest)):
            rest = rest[count:]
    if rest:
        _wait_for_the_end()
    return content


def _wait_for_the_end() -> None:
    """Blocks until the launcher kills this worker, after the other end of a connection has died.

    The launcher knows why that died, and an error from here would hide the cause.
    """
    threading.Event().wait()
