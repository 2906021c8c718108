"""Amazon S3, and the stores that speak its protocol."""

import functools
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from trainshards.storage.stores import ObjectInfo, Store

_CONNECTIONS = 32
_creating = threading.Lock()


@dataclass(frozen=True)
class S3(Store):
    """`options` are arguments of boto3's client. It finds the others in the environment."""

    options: tuple[tuple[str, Any], ...] = field(default=(), repr=False)

    scheme = "s3"
    extra = "aws"

    def status_of(self, error: Exception) -> int | None:
        """botocore's errors carry it in their response."""
        response = getattr(error, "response", None)
        if not isinstance(response, dict):
            return None
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")

    def stat(self, bucket: str, key: str) -> ObjectInfo:
        """The version is the ETag, with its quotes."""
        head = self._client.head_object(Bucket=bucket, Key=key)
        return ObjectInfo(key, head["ContentLength"], head["ETag"])

    def list(self, bucket: str, prefix: str, *, shallow: bool) -> Iterator[ObjectInfo]:
        """Fetches a page at a time, as the entries are used."""
        options = {"Bucket": bucket, "Prefix": prefix} | ({"Delimiter": "/"} if shallow else {})
        for page in self._client.get_paginator("list_objects_v2").paginate(**options):
            yield from (
                ObjectInfo(o["Key"], o["Size"], o["ETag"]) for o in page.get("Contents", [])
            )
            yield from (ObjectInfo(o["Prefix"], 0, "") for o in page.get("CommonPrefixes", []))

    def read(self, bucket: str, key: str, span: range | None) -> bytes:
        """One GET, whose Range header includes its last byte."""
        part = {} if span is None else {"Range": f"bytes={span.start}-{span.stop - 1}"}
        return self._client.get_object(Bucket=bucket, Key=key, **part)["Body"].read()

    def write(self, bucket: str, key: str, content: bytes, *, only_new: bool) -> None:
        """`only_new` needs a store that honours If-None-Match."""
        condition = {"IfNoneMatch": "*"} if only_new else {}
        self._client.put_object(Bucket=bucket, Key=key, Body=content, **condition)

    def upload(self, bucket: str, key: str, file: BinaryIO, size: int) -> None:
        """boto3 sends a large file in parts, and aborts them on an error."""
        self._client.upload_fileobj(file, bucket, key)

    def copy(self, bucket: str, source: str, target: str) -> None:
        """boto3 copies a large object in parts."""
        self._client.copy({"Bucket": bucket, "Key": source}, bucket, target)

    def delete(self, bucket: str, key: str) -> None:
        """An absent object is no error."""
        self._client.delete_object(Bucket=bucket, Key=key)

    @property
    def _client(self) -> Any:
        with _creating:
            return _client(self, os.getpid())


@functools.cache
def _client(store: S3, _process: int) -> Any:
    """A connection does not survive a fork."""
    import boto3
    from botocore.config import Config

    config = Config(max_pool_connections=_CONNECTIONS, retries={"mode": "standard"})
    return boto3.Session().client("s3", config=config, **dict(store.options))
