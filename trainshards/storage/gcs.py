"""Google Cloud Storage."""

import functools
import os
from contextlib import suppress
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import Any

from trainshards.storage import retries
from trainshards.storage.objects import ObjectInfo, Store, is_transient_status

_UPLOAD_PIECE_BYTES = 2**25


@dataclass(frozen=True)
class GCS(Store):
    """Goes through Google's client. With the address of an `emulator`, it sends no credentials."""

    emulator: str | None = None
    anonymous: bool = False

    scheme = "gs"
    extra = "gcp"

    def status_of(self, error: BaseException) -> int | None:
        """Takes the status from the response that the client's error carries."""
        return getattr(_response_in(error), "status_code", None)

    def is_transient(self, error: BaseException) -> bool:
        """True for a busy store, a broken connection, and an answer that is cut or garbled."""
        import requests
        from google.api_core.exceptions import RetryError
        from google.auth.exceptions import TransportError
        from google.cloud.storage.exceptions import DataCorruption
        from urllib3.exceptions import HTTPError

        status = self.status_of(error)
        if status and status >= 400:
            # A resumable upload that the store has forgotten can start again.
            is_lost = status in (404, 410) and "upload_id=" in _response_in(error).url
            return is_transient_status(status) or is_lost
        broken = (
            *(requests.ConnectionError, requests.Timeout, requests.exceptions.ChunkedEncodingError),
            *(ConnectionError, HTTPException, HTTPError, TransportError, RetryError),
        )
        if isinstance(error, (*broken, requests.JSONDecodeError, DataCorruption)):
            return "CERTIFICATE_VERIFY" not in str(error)
        return bool(getattr(error, "retryable", False))  # as google.auth marks its errors

    def stat(self, bucket: str, key: str) -> ObjectInfo:
        """Describes one object. Its version is the generation."""
        blob = self._blob(bucket, key)
        blob.reload(**_one_try())
        return _info(blob)

    def list_page(
        self, bucket: str, prefix: str, shallow: bool, token: Any
    ) -> tuple[list[ObjectInfo], Any]:
        """Lists one page."""
        blobs = _client(self, os.getpid()).list_blobs(
            bucket,
            prefix=prefix,
            delimiter="/" if shallow else None,
            page_token=token,
            **_one_try(),
        )
        # The client raises AttributeError for an empty answer, and takes `{}` for the end.
        with suppress(AttributeError):
            page = next(blobs.pages)
            if page.raw_page.keys() & {"kind", "items", "prefixes"}:
                folders = [ObjectInfo(folder, 0, "") for folder in page.prefixes]
                return [*map(_info, page), *folders], blobs.next_page_token
        raise ConnectionError("the answer is not a listing")

    def read(self, bucket: str, key: str, span: range | None) -> bytes:
        """Fetches the bytes as they are stored, even of an object with a gzip content encoding."""
        part = {"start": span.start, "end": span.stop - 1, "checksum": None} if span else {}
        blob = self._blob(bucket, key)
        return bytes(blob.download_as_bytes(raw_download=True, **part, **_one_try()))

    def write(self, bucket: str, key: str, content: bytes, only_new: bool) -> None:
        """Stores a small object. `only_new` asks for generation 0, which means no object."""
        self._blob(bucket, key).upload_from_string(
            content,
            content_type="application/octet-stream",
            if_generation_match=0 if only_new else None,
            **_one_try(),
        )

    def upload(self, bucket: str, key: str, source: Path) -> None:
        """Sends a large file in pieces of 32 MiB. The client itself repeats a piece that fails."""
        from google.cloud.storage.retry import DEFAULT_RETRY

        blob, size, settings = self._blob(bucket, key), source.stat().st_size, _one_try()
        blob.chunk_size = _UPLOAD_PIECE_BYTES
        if size > _UPLOAD_PIECE_BYTES:
            settings["retry"] = DEFAULT_RETRY
        with open(source, "rb") as file:
            blob.upload_from_file(file, size=size, **settings)

    def copy(self, bucket: str, source: str, target: str) -> None:
        """Copies by rewrite requests, of which a large object takes several."""
        rewrite = functools.partial(
            self._blob(bucket, target).rewrite,
            self._blob(bucket, source),
            retry=None,
            timeout=(retries.CONNECT_SECONDS, 2 * retries.READ_SECONDS),  # it answers when done
        )
        token = rewrite()[0]
        while token:
            token = rewrite(token=token)[0]

    def delete(self, bucket: str, key: str) -> None:
        """Removes one object."""
        self._blob(bucket, key).delete(**_one_try())

    def _blob(self, bucket: str, key: str) -> Any:
        return _client(self, os.getpid()).bucket(bucket).blob(key)


def _one_try() -> dict[str, Any]:
    return {"retry": None, "timeout": (retries.CONNECT_SECONDS, retries.READ_SECONDS)}


def _response_in(error: BaseException) -> Any:
    return getattr(error, "response", None)


def _info(blob: Any) -> ObjectInfo:
    return ObjectInfo(blob.name, int(blob.size), str(blob.generation))


@functools.cache
def _client(store: GCS, _process: int) -> Any:
    """Makes one client for each process, since a connection does not survive a fork."""
    from google.auth.credentials import AnonymousCredentials
    from google.cloud.storage import Client

    credentials = AnonymousCredentials() if store.anonymous or store.emulator else None
    endpoint = {"api_endpoint": store.emulator} if store.emulator else None
    return Client(project=None, credentials=credentials, client_options=endpoint)
