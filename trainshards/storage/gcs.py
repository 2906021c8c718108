"""Google Cloud Storage."""

import functools
import io
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import Any

from trainshards.storage import retries
from trainshards.storage.failures import Failure
from trainshards.storage.retries import Retries
from trainshards.storage.stores import ObjectInfo, Store

_UPLOAD_PIECE_BYTES = 2**25


@dataclass(frozen=True)
class GCS(Store):
    """Goes through Google's client. An `emulator` address implies no credentials."""

    emulator: str | None = None
    anonymous: bool = False

    scheme = "gs"
    extra = "gcp"

    def failure_of(self, error: Exception) -> Failure:
        """The errors come from four libraries, one on top of the other."""
        import requests
        import urllib3
        from google.api_core.exceptions import GoogleAPICallError
        from google.auth import exceptions as auth
        from google.cloud.storage.exceptions import DataCorruption, InvalidResponse

        if isinstance(error, GoogleAPICallError) and error.code:
            # A resumable upload that the store has forgotten can start again.
            is_lost = error.code in (404, 410) and "upload_id=" in getattr(
                error.response, "url", ""
            )
            return Failure.answer(int(error.code), _words_of(error), may_pass=is_lost)
        if isinstance(error, InvalidResponse):  # of one step of a transfer
            return Failure.answer(error.response.status_code, _words_of(error))
        if isinstance(error, auth.InvalidOperation):  # the client's reply to a 401, when anonymous
            return Failure.answer(401, "the request had no credentials")
        broken = (
            *(requests.ConnectionError, requests.Timeout, requests.exceptions.ChunkedEncodingError),
            *(urllib3.exceptions.HTTPError, HTTPException, ConnectionError, auth.TransportError),
        )
        if isinstance(error, broken):
            return Failure.of_connection(error)
        if isinstance(error, requests.JSONDecodeError | DataCorruption):
            return Failure("the answer was cut short, or is not what was asked", may_pass=True)
        is_auth = isinstance(error, auth.GoogleAuthError)
        may_pass = is_auth and bool(getattr(error, "retryable", False))
        return Failure.other(error, may_pass=may_pass, is_about_credentials=is_auth)

    def endpoint_advice(self) -> str:
        """Only an emulator's can be wrong."""
        return f"Check STORAGE_EMULATOR_HOST, which is {self.emulator}." if self.emulator else ""

    def stat(self, bucket: str, key: str) -> ObjectInfo:
        """The version is the object's generation."""
        blob = self._blob(bucket, key)
        self._call(bucket, blob.reload)
        return _info(blob)

    def list(self, bucket: str, prefix: str, *, shallow: bool) -> Iterator[ObjectInfo]:
        """Fetches a page at a time, as the entries are used."""
        import requests

        options = {"prefix": prefix, "delimiter": "/" if shallow else None}

        def fetch(**more: Any) -> tuple[Any, str | None]:
            blobs = _client(self, os.getpid()).list_blobs(bucket, **options, **more)
            with suppress(AttributeError):  # the client's, for an empty answer
                page = next(blobs.pages)
                if page.raw_page.keys() & {"kind", "items", "prefixes"}:
                    return page, blobs.next_page_token
            raise requests.JSONDecodeError("not a listing", "", 0)

        token = None
        while True:
            page, token = self._call(bucket, fetch, page_token=token)
            yield from map(_info, page)
            yield from (ObjectInfo(folder, 0, "") for folder in page.prefixes)
            if not token:
                return

    def read(self, bucket: str, key: str, span: range | None) -> bytes:
        """Gives the stored bytes, even of an object with a gzip content encoding.

        The client goes on with a cut body from that byte, and names the generation that it began.
        """
        part = {} if span is None else {"start": span.start, "end": span.stop - 1, "checksum": None}
        content = io.BytesIO()
        tries = Retries(self, bucket, content.tell)

        def receive() -> bool:
            content.seek(0)
            content.truncate()
            try:
                self._blob(bucket, key).download_to_file(
                    content, raw_download=True, **part, **_settings(tries)
                )
            except Exception as error:
                if not content.tell() or self.failure_of(error).status != 404:
                    raise
                return False  # that generation has been replaced
            return True

        while not tries.run(receive):
            pass
        return content.getvalue()

    def write(self, bucket: str, key: str, content: bytes, *, only_new: bool) -> None:
        """`only_new` asks for generation 0, which means no object."""
        self._call(
            bucket,
            self._blob(bucket, key).upload_from_string,
            data=content,
            content_type="application/octet-stream",
            if_generation_match=0 if only_new else None,
        )

    def upload(self, bucket: str, key: str, source: Path) -> None:
        """Sends a large file in resumable pieces of 32 MiB, and only a piece that fails again."""
        blob = self._blob(bucket, key)
        blob.chunk_size = _UPLOAD_PIECE_BYTES
        size = source.stat().st_size
        with open(source, "rb") as file:
            tries = Retries(self, bucket, lambda: (file.tell() - 1) // _UPLOAD_PIECE_BYTES)
            tries.run(
                lambda: blob.upload_from_file(file, rewind=True, size=size, **_settings(tries))
            )

    def copy(self, bucket: str, source: str, target: str) -> None:
        """A large object takes several rewrite requests."""
        rewrite = functools.partial(self._blob(bucket, target).rewrite, self._blob(bucket, source))
        timeout = (retries.CONNECT_SECONDS, 2 * retries.READ_SECONDS)  # it answers when it is done
        token = self._call(bucket, rewrite, timeout=timeout)[0]
        while token:
            token = self._call(bucket, rewrite, token=token, timeout=timeout)[0]

    def delete(self, bucket: str, key: str) -> None:
        """An absent object is a 404."""
        self._call(bucket, self._blob(bucket, key).delete)

    def _call(self, bucket: str, request: Callable[..., Any], **arguments: Any) -> Any:
        return Retries(self, bucket).run(lambda: request(**_settings() | arguments))

    def _blob(self, bucket: str, key: str) -> Any:
        return _client(self, os.getpid()).bucket(bucket).blob(key)


def _settings(tries: Retries | None = None) -> dict[str, Any]:
    """With `tries`, the client repeats a step of a transfer itself, after our pauses."""
    from google.api_core.retry import Retry

    retry = tries and Retry(predicate=tries.wait, initial=0, maximum=0, timeout=None)
    return {"retry": retry, "timeout": (retries.CONNECT_SECONDS, retries.READ_SECONDS)}


def _words_of(error: Any) -> str:
    """The store's own, without the URL that the client puts first."""
    with suppress(AttributeError, LookupError, TypeError, ValueError):
        return str(error.response.json()["error"]["message"])
    return str(getattr(error.response, "text", ""))


def _info(blob: Any) -> ObjectInfo:
    return ObjectInfo(blob.name, int(blob.size), str(blob.generation))


@functools.cache
def _client(store: GCS, _process: int) -> Any:
    """A connection does not survive a fork."""
    from google.auth.credentials import AnonymousCredentials
    from google.cloud.storage import Client

    credentials = AnonymousCredentials() if store.anonymous or store.emulator else None
    endpoint = {"api_endpoint": store.emulator} if store.emulator else None
    return Client(project=None, credentials=credentials, client_options=endpoint)
