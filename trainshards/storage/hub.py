"""Data sets on the Hugging Face hub, as a store that can only be read.

A bucket is one commit of a repository: `datasets/OWNER/NAME@COMMIT`. A commit never changes, so a
process lists each folder at most once, and nobody has to check a file after reading it.

huggingface_hub gives the addresses, the token and the connections. Its own listing and its files
are not used. The listing has no timeout, and follows a mirror's link to the next page wherever that
leads. The files ask the hub anew for each range, and the hub limits such requests.
"""

import errno
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NoReturn
from urllib.parse import quote, urlsplit

from trainshards.core.display import one_line
from trainshards.core.errors import JobError, UsageError
from trainshards.core.forks import lock_that_forks_wait_for
from trainshards.storage import retries
from trainshards.storage.objects import ObjectInfo, ObjectPath, Store, is_transient_status

PREFIX = "hf://"
FORM = "hf://datasets/OWNER/NAME[@REVISION][/PATH]"

_COMMIT = r"[0-9a-f]{40}|[0-9a-f]{64}"
_PINNED = re.compile(rf"^(hf://datasets/[^/]+/[^/@]+)@(?:{_COMMIT})(?=/|$)")
_REVISED = re.compile(r"^(hf://datasets/[^/]+/[^/@]+)@(?:refs/\w+/)?[^/]+")
_LOG_IN = "set HF_TOKEN or run `hf auth login`, also on the machines of any remote workers"

_download_urls: dict[str, str] = {}  # where the hub sends those who ask for a file
_folders: dict["HubPath", dict[str, ObjectInfo]] = {}  # what lies directly in each, by key
_listing = lock_that_forks_wait_for()


def without_commit(path: str) -> str:
    """A path on the hub without its `@COMMIT`, so that it names a file across commits."""
    return _PINNED.sub(r"\1", path) if "@" in path else path


def without_branch(path: str) -> str:
    """A path on the hub without its branch or tag. A commit stays."""
    return path if _PINNED.match(path) else _REVISED.sub(r"\1", path)


def read_only_error(path: str) -> UsageError:
    """The error for an attempt to write to the hub."""
    return UsageError(
        f"{path} is on the hub, which is only read. Write to a folder, gs:// or s3://, "
        "and then send that with `hf upload`"
    )


class _RefusalError(Exception):
    """An answer with an error's status. It leaves out the URL, whose signature gives access."""

    def __init__(self, response: Any) -> None:
        from huggingface_hub.utils import parse_ratelimit_headers

        headers = response.headers
        self.status, self.code = response.status_code, headers.get("X-Error-Code")
        self.had_token = "authorization" in response.request.headers
        limit, after = parse_ratelimit_headers(headers), headers.get("Retry-After", "")
        self.seconds = int(after) if after.isdigit() else 0
        if limit and not limit.remaining:
            self.seconds = limit.reset_in_seconds
        reason = headers.get("X-Error-Message", response.reason_phrase)
        super().__init__(f"{response.url.host} answered {self.status}: {reason}")


@contextmanager
def _refusals() -> Iterator[None]:
    """Turns the library's errors for a status into _RefusalError."""
    from huggingface_hub.errors import HfHubHTTPError

    try:
        yield
    except HfHubHTTPError as error:
        raise _RefusalError(error.response) from None


@dataclass(frozen=True)
class Hub(Store):
    """The hub or a mirror of it. It holds no token, since each process finds its own."""

    endpoint: str

    scheme = "hf"
    extra = "hub"

    def status_of(self, error: BaseException) -> int | None:
        """Takes the status from a refusal."""
        return error.status if isinstance(error, _RefusalError) else None

    def is_transient(self, error: BaseException) -> bool:
        """True for a busy hub, a broken connection, and an answer that is cut or garbled."""
        import httpx2
        from huggingface_hub.errors import OfflineModeIsEnabled

        if isinstance(error, _RefusalError):
            return is_transient_status(error.status) and error.code != "EgressLimitReached"
        broken = httpx2.TimeoutException | httpx2.NetworkError | httpx2.RemoteProtocolError
        is_final = isinstance(error, OfflineModeIsEnabled) or "CERTIFICATE_VERIFY" in str(error)
        return isinstance(error, broken | ConnectionError) and not is_final

    def pause_asked(self, error: BaseException) -> float:
        """The seconds until the hub's limit on requests starts afresh, if it has told them."""
        return error.seconds if isinstance(error, _RefusalError) else 0

    def commit_of(self, bucket: str) -> str:
        """The commit that the bucket's branch or tag stands at."""
        repository, revision = _parts_of(bucket)
        url = f"{self.endpoint}/api/datasets/{repository}/revision/{quote(revision, safe='')}"
        commit = self._json(f"{url}?expand=sha", dict)[0].get("sha")
        if not re.fullmatch(_COMMIT, str(commit)):
            raise ConnectionError("the answer names no commit")
        return str(commit)

    def list_page(
        self, bucket: str, prefix: str, shallow: bool, token: Any
    ) -> tuple[list[ObjectInfo], Any]:
        """Lists one page. A token is the next page's query. A version is a hash of the content."""
        repository, commit = _parts_of(bucket)
        folder = quote(prefix.removesuffix("/"), safe="")
        url = f"{self.endpoint}/api/datasets/{repository}/tree/{commit}/{folder}".removesuffix("/")
        query = token or f"recursive={str(not shallow).lower()}&expand=false"
        page, links = self._json(f"{url}?{query}", list)
        entries = [
            ObjectInfo(one["path"], one["size"], (one.get("lfs") or one)["oid"])
            if one["type"] == "file"
            else ObjectInfo(f"{one['path']}/", 0, "")
            for one in page
        ]
        return entries, urlsplit(links["next"]["url"]).query if "next" in links else None

    def read(self, bucket: str, key: str, span: range | None) -> bytes:
        """Fetches a range. Past a file's start, it goes straight to the host that has the bytes."""
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        assert span is not None
        repository, commit = _parts_of(bucket)
        url = hf_hub_url(
            repository, key, repo_type="dataset", revision=commit, endpoint=self.endpoint
        )
        if (direct := _download_urls.get(url)) is None:
            if not span.start:  # of many files nothing more is read, so asking where would not pay
                return self._range(url, span)
            with _refusals():
                # By default it accepts an answer that only Xet's client can use.
                found = get_hf_file_metadata(
                    url, timeout=retries.READ_SECONDS, headers={"Accept": "*/*"}
                )
            direct = _download_urls[url] = found.location
        try:
            return self._range(direct, span)
        except _RefusalError as error:
            if self.is_transient(error):
                raise
            _download_urls.pop(url, None)  # its signature has run out
            return self._range(url, span)

    def stat(self, bucket: str, key: str) -> ObjectInfo:
        """Is never asked for, since `HubPath` looks a file up in its folder's listing."""
        raise NotImplementedError

    def write(self, *place: Any, **_: Any) -> NoReturn:
        """Refuses, as do all other changes."""
        raise read_only_error(f"{PREFIX}{place[0]}/{place[1]}")

    upload = copy = delete = write

    def _json(self, url: str, kind: type) -> tuple[Any, Any]:
        """Gives an answer of the hub's API, which must be of this kind, and its links."""
        with self._get(url, {}) as response:
            response.read()
        try:
            content = response.json()
        except ValueError:  # a gateway's page of HTML
            content = None
        if not isinstance(content, kind):
            raise ConnectionError("the answer is not the hub's")
        return content, response.links

    def _range(self, url: str, span: range) -> bytes:
        wanted = {"Range": f"bytes={span.start}-{span.stop - 1}", "Accept-Encoding": "identity"}
        with self._get(url, wanted) as response:
            # A server may ignore the range, which is harmless only if that is the whole file.
            is_whole = not span.start and response.headers.get("Content-Length") == str(span.stop)
            sent = response.headers.get("Content-Range", "")
            if not (sent.startswith(f"bytes {span.start}-") if sent else is_whole):
                raise ConnectionError(f"{response.url.host} did not send the range of bytes")
            return bytes(response.read())

    @contextmanager
    def _get(self, url: str, headers: dict[str, str]) -> Iterator[Any]:
        """Yields an answer whose body is unread. The client drops the token at a redirect away."""
        from huggingface_hub import get_session
        from huggingface_hub.utils import build_hf_headers

        is_hub = urlsplit(url)[:2] == urlsplit(self.endpoint)[:2]
        headers = build_hf_headers(token=None if is_hub else False, headers=headers)
        timeout = (retries.CONNECT_SECONDS, retries.READ_SECONDS)
        with get_session().stream(
            "GET", url, headers=headers, timeout=timeout, follow_redirects=True
        ) as response:
            if not response.is_success:
                raise _RefusalError(response)
            yield response


def _parts_of(bucket: str) -> tuple[str, str]:
    """Gives OWNER/NAME and the revision."""
    repository, _, revision = bucket.removeprefix("datasets/").partition("@")
    return repository, revision


class HubPath(ObjectPath):
    """A file or a folder in one commit of a data set. It remembers the listings that it gets."""

    store: Hub

    @classmethod
    def pinned(cls, text: str, store: Store | None, commits: dict[str, str]) -> "HubPath":
        """Parses a path, and asks the hub for its commit unless it names one.

        Args:
            text: The path, as the user typed it.
            store: The hub to ask. None stands for the one that HF_ENDPOINT names.
            commits: The commit of each branch or tag that has been asked for. It gains this one.
        """
        try:
            from huggingface_hub import constants
            from huggingface_hub.utils import parse_hf_uri
        except ImportError as error:
            raise JobError(f'{text} needs a client: pip install "trainshards[hub]"') from error
        if not text.startswith(f"{PREFIX}datasets/"):
            raise UsageError(f"{text} is not a data set's path, which is {FORM}")
        try:
            uri = parse_hf_uri(text)
        except ValueError as error:
            raise UsageError(f"{text} is not of the form {FORM}") from error
        hub, revision = store or Hub(constants.ENDPOINT), uri.revision or "main"
        typed = cls(hub, f"datasets/{uri.id}@{revision}", uri.path_in_repo)
        if re.fullmatch(_COMMIT, revision):
            return typed
        if typed.bucket not in commits:
            commits[typed.bucket] = typed._request(typed.store.commit_of)
        return replace(typed, bucket=f"datasets/{uri.id}@{commits[typed.bucket]}")

    @property
    def root(self) -> "HubPath":
        """The top folder of the repository."""
        return replace(self, key="")

    def info(self) -> ObjectInfo | None:
        """The size and the content's hash, or None if no file has this path."""
        return self.parent._children().get(self.key)

    def is_dir(self) -> bool:
        """Whether it is a folder. That takes no listing of the folder itself."""
        return not self.key or self._prefix in self.parent._children()

    def read_bytes(self, span: range | None = None) -> bytes:
        """The whole file, or the bytes in `span`."""
        if span is None:
            if (info := self.info()) is None:
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
            span = range(info.size)
        return super().read_bytes(span)

    def _entries(self, *, shallow: bool) -> Iterator[ObjectInfo]:
        yield from self._children().values() if shallow else self._files()

    def _children(self) -> dict[str, ObjectInfo]:
        """The entries directly inside, by key. That of a folder ends in a slash."""
        if self not in _folders and self.is_dir():
            with _listing:
                if self not in _folders:
                    _folders[self] = {one.key: one for one in super()._entries(shallow=True)}
        return _folders.get(self, {})

    def _files(self) -> Iterator[ObjectInfo]:
        """The files at any depth. One listing fetches all the folders, unless they are known."""
        if self.is_dir() and not self._is_known():
            found: dict[str, dict[str, ObjectInfo]] = defaultdict(dict)
            for entry in super()._entries(shallow=False):
                found[entry.key.removesuffix("/").rpartition("/")[0]][entry.key] = entry
            _folders.update({replace(self, key=key): inside for key, inside in found.items()})
        for key, entry in self._children().items():
            yield from replace(self, key=key[:-1])._files() if key.endswith("/") else [entry]

    def _is_known(self) -> bool:
        inside = (key[:-1] for key in _folders.get(self, ()) if key.endswith("/"))
        return self in _folders and all(replace(self, key=key)._is_known() for key in inside)

    def _our_error(self, error: Exception, creates: bool) -> Exception:
        """Words a refusal of the repository. The hub answers alike for private and absent ones."""
        if not isinstance(error, _RefusalError):
            return super()._our_error(error, creates)
        repository, revision = _parts_of(self.bucket)
        host = urlsplit(self.store.endpoint).hostname
        with_token = f"Use a token that may read it: {_LOG_IN}."
        if error.code == "GatedRepo":
            problem = f"The data set {repository} is gated."
            remedy = f"Ask for access on its page on the hub. {with_token}"
        elif error.code == "RevisionNotFound":
            problem = f"The data set {repository} has no branch, tag or commit {revision!r}."
            remedy = "In a revision's name, write a slash as %2F."
        elif error.status in (401, 404) and error.code != "EntryNotFound":
            problem = f"{host} has no data set {repository}, or it is private ({error})."
            sent = (
                "The token that was sent does not open it"
                if error.had_token
                else "No token was sent"
            )
            remedy = f"Check the name. {sent}. {with_token}"
        elif error.status == 429:
            problem = f"{host} goes on limiting the requests for {repository} ({error})."
            remedy = f"Run the command again later, with fewer workers or with a token: {_LOG_IN}."
        else:
            return super()._our_error(error, creates)
        return JobError(f"{one_line(problem)}\n{remedy}")
