"""Amazon S3, and the stores that speak its protocol."""

import functools
import os
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from trainshards.core.errors import UsageError
from trainshards.core.forks import lock_that_forks_wait_for
from trainshards.storage import retries
from trainshards.storage.objects import ObjectInfo, Store, is_transient_status

ADDRESSING_STYLES = ("path", "virtual")
_STYLE_VARIABLE = "AWS_S3_ADDRESSING_STYLE"
_CONNECTIONS = 32
_AMAZON = (".amazonaws.com", ".amazonaws.com.cn", ".api.aws")
# These are worth another try, though their status is a 4xx. A store forgets an upload once it is
# complete, so NoSuchUpload comes when the answer to that last step was lost.
_TRANSIENT_CODES = {
    *("RequestTimeout", "IncompleteBody", "BadDigest", "ConditionalRequestConflict"),
    *("OperationAborted", "SlowDown", "Throttling", "ThrottlingException", "NoSuchUpload"),
}
_NO_SUCH_HEADER = ("NotImplemented", "501", "InvalidArgument", "InvalidRequest")
_TRIES_OF_A_PART = 6
_creating = lock_that_forks_wait_for()


@dataclass(frozen=True)
class S3(Store):
    """Goes through boto3, which takes `options` and finds its other settings in the environment."""

    options: tuple[tuple[str, Any], ...] = field(default=(), repr=False)
    addressing_style: str | None = field(
        default_factory=lambda: os.environ.get(_STYLE_VARIABLE), repr=False
    )

    scheme = "s3"
    extra = "aws"

    def status_of(self, error: BaseException) -> int | None:
        """Takes the status from the answer that botocore's error carries."""
        status: int | None = _answer_in(error).get("ResponseMetadata", {}).get("HTTPStatusCode")
        return status

    def is_transient(self, error: BaseException) -> bool:
        """True for a busy store, a broken connection, and an answer that is cut or garbled."""
        from botocore import exceptions as boto
        from botocore.parsers import ResponseParserError
        from urllib3.exceptions import HTTPError

        if status := self.status_of(error):
            return is_transient_status(status) or _code_of(error) in _TRANSIENT_CODES
        broken = ConnectionError | boto.ConnectionError | boto.HTTPClientError | HTTPError
        garbled = boto.IncompleteReadError | boto.FlexibleChecksumError | ResponseParserError
        return isinstance(error, broken | garbled) and "CERTIFICATE_VERIFY" not in str(error)

    def endpoint_advice(self) -> str:
        """Suggests the other addressing style, since a store does not say that it wants that."""
        meta = self._client.meta
        if is_amazon(meta.endpoint_url):
            return ""
        is_virtual = (meta.config.s3 or {}).get("addressing_style") == "virtual"
        place, style = ("path", "path") if is_virtual else ("host name", "virtual")
        return (
            f"Check the endpoint, {meta.endpoint_url}. "
            f"If it wants the bucket in the {place}, set {_STYLE_VARIABLE}={style}."
        )

    def stat(self, bucket: str, key: str) -> ObjectInfo:
        """Describes one object. Its version is the ETag, with the quotes."""
        head = self._client.head_object(Bucket=bucket, Key=key)
        return ObjectInfo(key, head["ContentLength"], head["ETag"])

    def list_page(
        self, bucket: str, prefix: str, shallow: bool, token: Any
    ) -> tuple[list[ObjectInfo], Any]:
        """Lists one page. A token is the arguments that make the next request go on from there."""
        token = token or {}
        request = self._client.list_objects if "Marker" in token else self._client.list_objects_v2
        page = request(
            Bucket=bucket, Prefix=prefix, **token, **{"Delimiter": "/"} if shallow else {}
        )
        # botocore takes a gateway's page of HTML, or an empty answer, for the end of the listing.
        if "IsTruncated" not in page:
            raise ConnectionError("the answer is not a listing")
        entries = [ObjectInfo(o["Key"], o["Size"], o["ETag"]) for o in page.get("Contents", [])]
        entries += [ObjectInfo(o["Prefix"], 0, "") for o in page.get("CommonPrefixes", [])]
        new = [entry for entry in entries if entry.key != token.get("Marker")]
        if not page["IsTruncated"]:
            return new, None
        if page.get("NextContinuationToken"):
            return new, {"ContinuationToken": page["NextContinuationToken"]}
        # Huawei OBS gives no token, and boto3's paginator would end here without a word. The
        # older kind of listing can go on after a key.
        return new, {"Marker": page.get("NextMarker") or max(entries).key}

    def read(self, bucket: str, key: str, span: range | None) -> bytes:
        """Fetches the bytes in one request. botocore checks the length of the body."""
        part = {"Range": f"bytes={span.start}-{span.stop - 1}"} if span else {}
        with closing(self._client.get_object(Bucket=bucket, Key=key, **part)["Body"]) as body:
            return bytes(body.read())

    def write(self, bucket: str, key: str, content: bytes, only_new: bool) -> None:
        """Stores a small object. A store without If-None-Match, such as OSS, ignores `only_new`."""
        if only_new:
            try:
                self._client.put_object(Bucket=bucket, Key=key, Body=content, IfNoneMatch="*")
                return
            except Exception as error:
                if _code_of(error) not in _NO_SUCH_HEADER:
                    raise
        self._client.put_object(Bucket=bucket, Key=key, Body=content)

    def upload(self, bucket: str, key: str, source: Path) -> None:
        """Has boto3 send the file. It sends a large one in parts, and aborts them on an error."""
        with open(source, "rb") as file:
            self._client.upload_fileobj(file, bucket, key)

    def copy(self, bucket: str, source: str, target: str) -> None:
        """Has boto3 copy the object, in parts if it is large."""
        self._client.copy({"Bucket": bucket, "Key": source}, bucket, target)

    def delete(self, bucket: str, key: str) -> None:
        """Removes one object. Some stores refuse the request that removes several at once."""
        try:
            self._client.delete_object(Bucket=bucket, Key=key)
        except Exception as error:
            # SeaweedFS 4.09 answers 500, however often it is asked, if the key names a folder.
            if self.status_of(error) == 500:
                self.stat(bucket, key)  # raises a 404 in that case
            raise

    @property
    def _client(self) -> Any:
        with _creating:
            return _client(self, os.getpid())


def is_amazon(endpoint: str) -> bool:
    """Whether the endpoint is Amazon's. Other stores may lack the protocol's later additions."""
    return (urlsplit(endpoint).hostname or "").endswith(_AMAZON)


def _answer_in(error: BaseException) -> Any:
    return getattr(error, "response", None) or {}


def _code_of(error: BaseException) -> Any:
    return _answer_in(error).get("Error", {}).get("Code")


def _pause_for_part(attempts: int, response: Any, **_: Any) -> float | None:
    """Tells botocore when to send a step of a large upload again. With None, the upload fails."""
    if response is None or is_transient_status(response[0].status_code):
        return retries.FIRST_PAUSE_SECONDS * attempts if attempts < _TRIES_OF_A_PART else None
    return None


@functools.cache
def _client(store: S3, _process: int) -> Any:
    """Makes one client for each process, since a connection does not survive a fork."""
    import boto3
    from botocore.config import Config
    from botocore.session import Session

    style = store.addressing_style
    if style and style not in (*ADDRESSING_STYLES, "auto"):
        raise UsageError(f"{_STYLE_VARIABLE} must be path or virtual, got {style!r}")
    config = Config(
        max_pool_connections=_CONNECTIONS,
        connect_timeout=retries.CONNECT_SECONDS,
        read_timeout=retries.READ_SECONDS,
        retries={"mode": "standard", "total_max_attempts": 1},
        s3={"addressing_style": style} if style else None,
    )
    settings = Session()
    create = functools.partial(
        boto3.Session(botocore_session=settings).client, "s3", config=config, **dict(store.options)
    )
    client = create()  # only a client knows all the places that an endpoint can come from
    if not is_amazon(client.meta.endpoint_url):
        # Several stores refuse the checksums that boto3 adds by default.
        for name in ("request_checksum_calculation", "response_checksum_validation"):
            chosen = os.environ.get(f"AWS_{name.upper()}") or settings.get_scoped_config().get(name)
            settings.set_config_variable(name, chosen or "when_required")
        client = create()
    # One part that fails should not cost all the others.
    for step in ("UploadPart", "UploadPartCopy", "CompleteMultipartUpload", "AbortMultipartUpload"):
        client.meta.events.register(f"needs-retry.s3.{step}", _pause_for_part)
    return client
