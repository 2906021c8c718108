"""Google Cloud Storage."""

import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

from trainshards.storage.stores import ObjectInfo, Store

_UPLOAD_PIECE_BYTES = 2**25


@dataclass(frozen=True)
class GCS(Store):
    """Goes through Google's client. An `emulator` address implies no credentials."""

    emulator: str | None = None
    anonymous: bool = False

    scheme = "gs"
    extra = "gcp"

    def status_of(self, error: Exception) -> int | None:
        """Google's errors carry it as `code`."""
        return getattr(error, "code", None)

    def stat(self, bucket: str, key: str) -> ObjectInfo:
        """The version is the object's generation."""
        blob = self._blob(bucket, key)
        blob.reload()
        return _info(blob)

    def list(self, bucket: str, prefix: str, *, shallow: bool) -> Iterator[ObjectInfo]:
        """Folders come last, since they are known only after the last page."""
        client = _client(self, os.getpid())
        blobs = client.list_blobs(bucket, prefix=prefix, delimiter="/" if shallow else None)
        yield from map(_info, blobs)
        yield from (ObjectInfo(folder, 0, "") for folder in blobs.prefixes)

    def read(self, bucket: str, key: str, span: range | None) -> bytes:
        """Gives the stored bytes, even of an object with a gzip content encoding."""
        part = {} if span is None else {"start": span.start, "end": span.stop - 1, "checksum": None}
        return self._blob(bucket, key).download_as_bytes(raw_download=True, **part)

    def write(self, bucket: str, key: str, content: bytes, *, only_new: bool) -> None:
        """`only_new` asks for generation 0, which means no object."""
        self._blob(bucket, key).upload_from_string(
            content, "application/octet-stream", if_generation_match=0 if only_new else None
        )

    def upload(self, bucket: str, key: str, file: BinaryIO, size: int) -> None:
        """Sends a large file in resumable pieces of 32 MiB."""
        blob = self._blob(bucket, key)
        blob.chunk_size = _UPLOAD_PIECE_BYTES
        blob.upload_from_file(file, size=size)

    def copy(self, bucket: str, source: str, target: str) -> None:
        """A large object takes several rewrite requests."""
        original, copy = self._blob(bucket, source), self._blob(bucket, target)
        token = copy.rewrite(original)[0]
        while token:
            token = copy.rewrite(original, token)[0]

    def delete(self, bucket: str, key: str) -> None:
        """An absent object is a 404."""
        self._blob(bucket, key).delete()

    def _blob(self, bucket: str, key: str) -> Any:
        return _client(self, os.getpid()).bucket(bucket).blob(key)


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
