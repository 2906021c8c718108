"""File operations that work alike on this machine and in an object store."""

import itertools
import json
import os
import shutil
import sys
import tempfile
import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np
import pyarrow as pa

from trainshards.core.arrays import Array
from trainshards.storage.locations import Location
from trainshards.storage.objects import ObjectPath
from trainshards.storage.retries import giving_up_at

T = TypeVar("T")
R = TypeVar("R")

_REQUESTS_AT_ONCE = 10  # the connections that Google's client keeps
_SMALLEST_MAPPED_BYTES = 2**20
_REMOVED_AT_ONCE = 1000


def for_each(place: Location, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Maps `function` over the items: in threads if `place` is in a store, and else in turn."""
    if isinstance(place, Path):
        return list(map(function, items))
    return in_threads(function, items)


def in_threads(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Maps `function` over the items in ten threads, and keeps their order.

    The first error cancels the calls that wait to start or to retry a request.
    """
    return list(ahead(function, items, sys.maxsize))


def ahead(function: Callable[[T], R], items: Iterable[T], count: int) -> Iterator[R]:
    """Like `map`, but up to ten threads work on the next `count` items while the caller is busy.

    When the iterator ends or fails, the calls that wait to start or to retry a request are
    cancelled.
    """
    pending, ended = deque[Future[R]](), threading.Event()

    def work(item: T) -> R:
        with giving_up_at(ended):
            return function(item)

    pool = ThreadPoolExecutor(min(count, _REQUESTS_AT_ONCE))
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        ended.set()
        pool.shutdown(cancel_futures=True)


def write_atomically(
    path: Location, parts: Iterable[Any], *, scratch: Location, durable: bool
) -> None:
    """Writes buffers so that `path` is whole or absent. With `durable`, it outlasts a power cut.

    `scratch` is a folder for the temporary file, on the same file system as `path`.
    """
    with ExitStack() as held:
        # A folder for each file would take longer to make and remove than a small file to write.
        if not isinstance(scratch, Path):
            scratch = held.enter_context(making_folder(scratch))
        scratch.mkdir(parents=True, exist_ok=True)
        partial = scratch / f"beam-jobs-{uuid.uuid4().hex}"
        held.callback(partial.unlink, missing_ok=True)
        with open(partial, "wb") as file:
            file.writelines(parts)
        if durable and isinstance(path, Path):
            sync(partial)
        move(partial, path)
    if durable:
        sync(path.parent)


@contextmanager
def making_folder(scratch: Location) -> Iterator[Path]:
    """Yields a temporary local folder, whose files can `move` to any place beside `scratch`."""
    parent = scratch if isinstance(scratch, Path) else Path(tempfile.gettempdir())
    folder = parent / f"beam-jobs-{uuid.uuid4().hex}"
    folder.mkdir(0o700, parents=True)
    try:
        yield folder
    finally:
        remove(folder)


def write_json(path: Location, content: Any, *, scratch: Location) -> None:
    """Writes indented JSON and syncs it. The file is whole or absent."""
    text = json.dumps(content, indent=1, ensure_ascii=False) + "\n"
    write_atomically(path, [encode_json_text(text)], scratch=scratch, durable=True)


def encode_json_text(text: str) -> bytes:
    """Encodes JSON as UTF-8. Lone surrogates, as in a name that is not UTF-8, become escapes."""
    return text.encode(errors="backslashreplace")


def read_json(path: Location) -> Any:
    """Parses a file of JSON. Gives None if it is absent or is not JSON."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
        return None


def sync(path: Location) -> None:
    """Flushes a file or a folder to the disk. An object is durable already."""
    if isinstance(path, ObjectPath):
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def move(source: Location, target: Location) -> None:
    """Renames a local file, uploads one, or moves an object within its bucket.

    A stop may leave an object in both places. A local file that is uploaded stays.
    """
    if isinstance(target, Path):
        assert isinstance(source, Path)
        target.parent.mkdir(parents=True, exist_ok=True)
        os.replace(source, target)
    elif isinstance(source, Path):
        target.upload(source)
    else:
        source.copy_to(target)
        source.delete()


def remove(path: Location) -> None:
    """Removes a file, or a whole folder, if it is there."""
    if isinstance(path, ObjectPath):
        objects = itertools.chain([path], (path / entry.key for entry in path.objects()))
        while page := list(itertools.islice(objects, _REMOVED_AT_ONCE)):
            in_threads(ObjectPath.delete, page)
        return
    with suppress(FileNotFoundError):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def remove_if_empty(folder: Location) -> None:
    """Removes a local folder if it is empty, and never fails. A store has no folders."""
    if isinstance(folder, Path):
        with suppress(OSError):
            folder.rmdir()


def size_of(path: Location) -> int | None:
    """A file's size in bytes, or None if it is absent."""
    if isinstance(path, ObjectPath):
        info = path.info()
        return None if info is None else info.size
    try:
        return path.stat().st_size
    except (FileNotFoundError, NotADirectoryError):
        return None


def open_binary(
    path: Location | str, size: int | None = None, until: int | None = None
) -> BinaryIO:
    """Opens a file or an object for reading. Giving an object's `size` saves a request.

    Little of an object is fetched ahead of its use past the byte `until`.
    """
    if not isinstance(path, ObjectPath):
        return open(path, "rb")
    if size is None:
        size = size_of(path) or 0
    return path.reader(size, until)


def read_range(path: Location, span: range) -> Array:
    """Reads the bytes in `span`, or fewer if the file ends sooner."""
    if isinstance(path, ObjectPath):
        return np.frombuffer(path.read_bytes(span), np.uint8)
    if len(span) >= _SMALLEST_MAPPED_BYTES:
        return mapped(path)[span.start : span.stop]
    with open(path, "rb", buffering=0) as file:
        return np.frombuffer(os.pread(file.fileno(), len(span), span.start), np.uint8)


def children(folder: Location) -> list[Location]:
    """A folder's own entries; none if it is absent."""
    return list(folder.iterdir()) if folder.is_dir() else []


def files_under(folder: Location, skip: str | None = None) -> Iterator[str]:
    """Yields the relative path of each file in a folder, at any depth.

    A link counts as a file. `skip` names a top-level entry to leave out.
    """
    if isinstance(folder, ObjectPath):
        for name, *_ in sorted(folder.objects(shallow=True)):
            if name.endswith("/") and name[:-1] != skip:
                yield from sorted(name + entry.key for entry in (folder / name[:-1]).objects())
            elif name and not name.endswith("/"):
                yield name
        return
    for entry in sorted(folder.iterdir()) if folder.is_dir() else []:
        if entry.name == skip:
            continue
        if entry.is_symlink() or not entry.is_dir():
            yield entry.name
        elif entry.name != "lost+found":
            yield from (f"{entry.name}/{path}" for path in files_under(entry))


def mapped(path: Path) -> Array:
    """Maps a file into memory. Unlike Python's `mmap`, it keeps no descriptor open."""
    if not path.stat().st_size:
        return np.empty(0, np.uint8)
    with open(path, "rb") as file:  # Arrow cannot open a name that is not UTF-8 itself
        source = pa.memory_map(f"/dev/fd/{file.fileno()}")
    with source:
        return np.frombuffer(source.read_buffer(), np.uint8)
