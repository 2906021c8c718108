"""Paths in an object store, and the few requests that we make of a store.

`ObjectPath` has the part of pathlib's interface that we use. It retries each request, and turns the
clients' errors into ours. A `Store` only makes single requests.
"""

import errno
import io
import os
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, ClassVar, NamedTuple, TypeVar

from trainshards.core.errors import JobError
from trainshards.storage.retries import cause_of, with_retries

R = TypeVar("R")
P = TypeVar("P", bound="ObjectPath")

# 416 answers a range beyond the end, so the object that was listed is gone.
_ERRNOS = {404: errno.ENOENT, 416: errno.ENOENT, 412: errno.EEXIST}
_FIRST_READ_BYTES, _LARGEST_READ_BYTES = 2**16, 2**24
_BLIND_READ_BYTES = 2**18

_answered: set["Store"] = set()  # the stores that are known to be there


class ObjectInfo(NamedTuple):
    """An entry of a listing. `version` changes when the content does."""

    key: str
    size: int
    version: str


class Store(ABC):
    """The settings for one kind of store. It holds no connection, so it can be pickled.

    Each request is tried once, and raises the client's own errors. An object appears whole or not
    at all.
    """

    scheme: ClassVar[str]
    extra: ClassVar[str]  # the extra of this package that installs the client

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A worker gets its stores from a launcher that has reached them, so it waits for them."""
        vars(self).update(state)
        _answered.add(self)

    @abstractmethod
    def status_of(self, error: BaseException) -> int | None:
        """The HTTP status with which the store refused a request, or None if it did not answer."""

    @abstractmethod
    def is_transient(self, error: BaseException) -> bool:
        """Whether the request that raised this error is worth another try."""

    def pause_asked(self, error: BaseException) -> float:
        """The seconds that the store asked us to wait with this error, or 0."""
        return 0

    def endpoint_advice(self) -> str:
        """What to check if the requests may be going to the wrong place. It can be empty."""
        return ""

    @abstractmethod
    def stat(self, bucket: str, key: str) -> ObjectInfo:
        """Describes one object. An absent one raises the client's 404."""

    @abstractmethod
    def list_page(
        self, bucket: str, prefix: str, shallow: bool, token: Any
    ) -> tuple[list[ObjectInfo], Any]:
        """Gives one page of a listing, and the `token` for the next page or else None.

        The first page's token is None. A shallow listing does not enter folders, and gives each as
        a key that ends in a slash.
        """

    @abstractmethod
    def read(self, bucket: str, key: str, span: range | None) -> bytes:
        """The bytes in `span`, or with None the whole object. A body that is cut short raises."""

    @abstractmethod
    def write(self, bucket: str, key: str, content: bytes, only_new: bool) -> None:
        """Stores a small object. With `only_new`, an existing one raises the client's 412."""

    @abstractmethod
    def upload(self, bucket: str, key: str, source: Path) -> None:
        """Streams a file of any size, and replaces what is there."""

    @abstractmethod
    def copy(self, bucket: str, source: str, target: str) -> None:
        """Copies inside the bucket, with no download."""

    @abstractmethod
    def delete(self, bucket: str, key: str) -> None:
        """Removes one object, never a folder. An absent one may raise the client's 404."""


def is_transient_status(status: int) -> bool:
    """Whether an HTTP status says that the store is busy or down for the moment."""
    # These mean: not implemented, wrong version of HTTP, and no room left.
    return status in (408, 429) or (status >= 500 and status not in (501, 505, 507))


@dataclass(frozen=True)
class ObjectPath:
    """A key in a bucket. It counts as a folder as long as some key lies under it."""

    store: Store
    bucket: str
    key: str

    def __str__(self) -> str:
        return f"{self._bucket_url}/{self.key}".removesuffix("/")

    def __truediv__(self: P, name: str | os.PathLike[str]) -> P:
        return replace(self, key=self._prefix + os.fspath(name))

    @property
    def name(self) -> str:
        """The key's last part."""
        return posixpath.basename(self.key)

    @property
    def parent(self: P) -> P:
        """The folder above. A bucket is its own parent."""
        return replace(self, key=posixpath.dirname(self.key))

    def info(self) -> ObjectInfo | None:
        """The size and version, or None if no object has this key."""
        if self.key:
            with suppress(FileNotFoundError):
                return self._request(self.store.stat, self.key)
        return None

    def is_file(self) -> bool:
        """Whether an object has exactly this key."""
        return self.info() is not None

    def is_dir(self) -> bool:
        """Whether any key lies under this one."""
        # Not a shallow listing, in which SeaweedFS still names folders that have been emptied.
        return next(self._entries(shallow=False), None) is not None

    def exists(self) -> bool:
        """Whether it is an object or a folder. That may take two requests."""
        return self.is_file() or self.is_dir()

    def iterdir(self) -> Iterator["ObjectPath"]:
        """The objects and folders directly inside, sorted by name."""
        names = {entry.key.removesuffix("/") for entry in self.objects(shallow=True)}
        return (self / name for name in sorted(names) if name)

    def objects(self, *, shallow: bool = False) -> Iterator[ObjectInfo]:
        """What lies in this folder, with keys relative to it."""
        for entry in self._entries(shallow=shallow):
            # A web console creates a folder as an empty object whose key ends in a slash.
            if shallow or not entry.key.endswith("/"):
                yield entry._replace(key=entry.key.removeprefix(self._prefix))

    def _entries(self, *, shallow: bool) -> Iterator[ObjectInfo]:
        """Fetches a page at a time, as the entries are used."""
        token = None
        while True:
            try:
                entries, token = self._request(self.store.list_page, self._prefix, shallow, token)
            except FileNotFoundError as error:
                raise self._no_bucket() from error
            yield from entries
            if not token:
                return

    def read_bytes(self, span: range | None = None) -> bytes:
        """The whole object, or the bytes in `span`, all from one version of it."""
        if span is not None and not span:  # HTTP cannot ask for an empty range
            return b""
        return self._request(self.store.read, self.key, span)

    def reader(self, size: int, until: int | None = None) -> BinaryIO:
        """A seekable stream that fetches ranges on demand. `size` is the object's.

        It fetches far ahead only up to the byte `until`, or with None up to the end.
        """
        ahead = _ReadAhead(self, size, size if until is None else until)
        return io.BufferedReader(RangeStream(size, ahead.read))

    def write_bytes(self, content: bytes, *, only_new: bool = False) -> None:
        """Stores a small object. With `only_new`, an existing one raises FileExistsError."""
        self._request(self.store.write, self.key, content, only_new, creates=True)

    def upload(self, source: Path) -> None:
        """Stores a local file here, whole or not at all."""
        self._request(self.store.upload, self.key, source, creates=True)

    def copy_to(self, target: "ObjectPath") -> None:
        """Copies the object inside the store. `target` must lie in the same bucket."""
        self._request(self.store.copy, self.key, target.key)

    def delete(self) -> None:
        """Removes this one object, if it is there."""
        with suppress(FileNotFoundError):
            self._request(self.store.delete, self.key)

    @property
    def _prefix(self) -> str:
        return f"{self.key}/" if self.key else ""

    @property
    def _bucket_url(self) -> str:
        return f"{self.store.scheme}://{self.bucket}"

    def _request(self, method: Callable[..., R], *arguments: Any, creates: bool = False) -> R:
        """Calls a method of the store on our bucket, with retries.

        It raises FileNotFoundError and FileExistsError as a disk would, and else JobError.
        """
        store = self.store

        def attempt() -> R:
            try:
                result = method(self.bucket, *arguments)
            except Exception as error:
                if store.status_of(error):
                    _answered.add(store)
                raise
            _answered.add(store)
            return result

        try:
            return with_retries(
                attempt,
                store.is_transient,
                lambda: store in _answered,
                self._bucket_url,
                store.pause_asked,
            )
        except ImportError as error:
            install = f'pip install "beam-jobs[{store.extra}]"'
            raise JobError(f"{self} needs a client for its store: {install}") from error
        except (MemoryError, JobError):
            raise
        except Exception as error:  # the clients' errors have no base class in common
            if isinstance(error, OSError) and error.filename:  # about a local file
                raise
            raise self._our_error(error, creates) from error

    def _our_error(self, error: Exception, creates: bool) -> Exception:
        """Words a client's error, after the last try."""
        store, status, advice = self.store, self.store.status_of(error), ""
        if store.is_transient(error) and store not in _answered:
            advice = "The store has never answered. Check its endpoint, and the network."
        elif store.is_transient(error):
            advice = "Trying again did not help. Once the store answers, run the command again."
        elif status == 404 and creates:
            return self._no_bucket()
        elif status in _ERRNOS:
            return OSError(_ERRNOS[status], os.strerror(_ERRNOS[status]), str(self))
        elif status in (400, 401, 403) and not creates:
            # A job reads before it writes, so this is where wrong settings show.
            advice = f"Check the credentials. {store.endpoint_advice()}"
        return JobError(f"A request for {self} failed: {cause_of(error)}\n{advice}".rstrip())

    def _no_bucket(self) -> JobError:
        problem = f"The bucket {self._bucket_url} does not exist."
        return JobError(f"{problem}\n{self.store.endpoint_advice()}".rstrip())


class RangeStream(io.RawIOBase):
    """A read-only file of `size` bytes. `fetch` gives a range's bytes, or the first of them."""

    def __init__(self, size: int, fetch: Callable[[range], bytes | memoryview]) -> None:
        self._size, self._fetch, self._position = size, fetch, 0

    def readable(self) -> bool:
        """Always true."""
        return True

    def seekable(self) -> bool:
        """Always true."""
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        """Sets the position, without a request."""
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        """Fetches the next bytes, and gives their number."""
        span = range(self._position, min(self._position + len(buffer), self._size))
        content = self._fetch(span) if span else b""
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)


class _ReadAhead:
    """Streams an object in few requests, and still reads its first bytes in a small one.

    While the reading goes straight on, each request asks for twice as much as the one before.
    """

    def __init__(self, path: ObjectPath, size: int, until: int) -> None:
        self._path, self._size, self._until = path, size, until
        self._start, self._held = 0, memoryview(b"")

    def read(self, span: range) -> memoryview:
        skip = span.start - self._start
        if not 0 <= skip < len(self._held):
            goes_straight_on = skip == len(self._held)
            room = max(self._until - span.start, _BLIND_READ_BYTES)
            ahead = min(2 * skip, room, _LARGEST_READ_BYTES) if goes_straight_on else 0
            stop = span.start + max(len(span), ahead, _FIRST_READ_BYTES)
            content = self._path.read_bytes(range(span.start, min(stop, self._size)))
            self._held, self._start, skip = memoryview(content), span.start, 0
        return self._held[skip : skip + len(span)]
