"""A stand-in for the Hugging Face hub, on loopback. test_hub.py has the real client try it.

Like the hub, it lists in pages, and sends those who ask for a large file to another host, with a
signed address.
"""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

from tests.support.servers import LOOPBACK

TOKEN = "hf_TheTokenOfTheTests"
SIGNATURE = "TheSignatureOfTheTests"
LARGE_BYTES = 1000

_API = re.compile(r"/api/datasets/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+)(?:/(.*))?)?")
_FILE = re.compile(r"/(?:api/resolve-cache/)?datasets/([^/]+/[^/]+)(?:/(resolve))?/([^/]+)/(.*)")


class Request(NamedTuple):
    """`kind` is revision, tree or resolve at the hub, and download at the other host."""

    kind: str
    path: str
    has_token: bool


class Answer(NamedTuple):
    status: int
    headers: dict = {}  # noqa: RUF012
    body: bytes = b""
    is_cut: bool = False


@dataclass
class Repository:
    access: str = "public"  # or private, or gated
    commits: dict = field(default_factory=dict)
    branches: dict = field(default_factory=dict)


class StandIn:
    """`spoil` may replace the answer to a request. Raising `epoch` ends the signatures so far."""

    def __init__(self):
        self.endpoint = self.downloads = self.links_to = ""
        self.repositories, self.blobs, self.requests = {}, {}, []
        self.page_size, self.epoch, self.bytes_sent = 3, 0, 0
        self.spoil = lambda request, answer: answer

    def push(self, name, files, branch="main", access="public"):
        """Commits the files on top of the branch, and gives the path of that commit."""
        repository = self.repositories.setdefault(name, Repository(access))
        new = {key: one.encode() if isinstance(one, str) else one for key, one in files.items()}
        tree = repository.commits.get(repository.branches.get(branch), {}) | new
        entries = {key: _entry(key, content) for key, content in tree.items()}
        commit = hashlib.sha1(json.dumps([name, entries]).encode()).hexdigest()
        repository.commits[commit], repository.branches[branch] = tree, commit
        self.blobs |= {(commit, key): (entries[key], tree[key]) for key in tree}
        return f"hf://datasets/{name}@{commit}"

    def count(self, kind):
        return sum(request.kind == kind for request in self.requests)

    def at_hub(self, path, query, headers):
        if not (match := _API.fullmatch(path) or _FILE.fullmatch(path)):
            return "other", _error(404, None, "Sorry, we can't find the page you are looking for.")
        name, kind, revision, key = (unquote(part or "") for part in match.groups())
        kind = kind or ("revision" if match.re is _API else "resolve")
        token, repository = headers.get("Authorization"), self.repositories.get(name)
        if token not in (None, f"Bearer {TOKEN}"):
            return kind, _error(401, None, "Invalid credentials in Authorization header")
        if not repository or (repository.access == "private" and not token):
            if token:
                return kind, _error(404, "RepoNotFound", "Repository not found")
            return kind, _error(401, None, "Invalid username or password.")
        commit = repository.branches.get(revision or "main", revision)
        if commit not in repository.commits:
            return kind, _error(404, "RevisionNotFound", f"Invalid rev id: {revision}")
        if kind == "revision":
            return kind, _json({"id": name, "sha": commit})
        if kind == "tree":
            return kind, self._page(commit, repository.commits[commit], key, path, query)
        if repository.access == "gated" and not token and key != "README.md":
            return kind, _error(401, "GatedRepo", f"Access to dataset {name} is restricted.")
        return kind, self._file(name, commit, key, path, headers)

    def at_other_host(self, path, query, headers):
        if query.get("Signature") != f"{SIGNATURE}{self.epoch}":
            return "download", Answer(403)
        _, commit, key = unquote(path).split("/", 2)
        return "download", _range_of(self.blobs[commit, key][1], headers, {})

    def _page(self, commit, tree, folder, path, query):
        prefix, entries = folder and f"{folder}/", {}
        for key in (key for key in tree if key.startswith(prefix)):
            names = key.removeprefix(prefix).split("/")
            for depth in range(len(names) if query.get("recursive", "").lower() == "true" else 1):
                inner = prefix + "/".join(names[: depth + 1])
                directory = {"type": "directory", "oid": commit, "size": 0, "path": inner}
                entries[inner] = self.blobs[commit, key][0] if inner == key else directory
        if not entries:
            return _error(404, "EntryNotFound", f"{folder} does not exist on {commit}")
        start = int(query.get("cursor", 0))
        stop = start + self.page_size
        link = f"{self.links_to or self.endpoint}{path}?{urlencode(query | {'cursor': stop})}"
        more = {"Link": f'<{link}>; rel="next"'} if stop < len(entries) else {}
        return _json([entries[key] for key in sorted(entries)[start:stop]], more)

    def _file(self, name, commit, key, path, headers):
        facts = {"X-Repo-Commit": commit}
        if (commit, key) not in self.blobs:
            return Answer(404, facts | {"X-Error-Code": "EntryNotFound"})
        entry, content = self.blobs[commit, key]
        if "lfs" in entry:
            signed = f"{self.downloads}/{commit}/{quote(key)}?Signature={SIGNATURE}{self.epoch}"
            linked = {"X-Linked-Etag": f'"{entry["lfs"]["oid"]}"', "X-Linked-Size": len(content)}
            return Answer(302, facts | linked | {"Location": signed})
        if not path.startswith("/api/"):
            cached = f"/api/resolve-cache/datasets/{name}/{commit}/{quote(key)}"
            return Answer(307, facts | {"Location": cached})
        return _range_of(content, headers, facts | {"ETag": f'"{entry["oid"]}"'})


def _entry(key, content):
    entry = {"type": "file", "oid": hashlib.sha1(content).hexdigest(), "path": key}
    large = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 130}
    return entry | {"size": len(content)} | ({"lfs": large} if len(content) >= LARGE_BYTES else {})


def _json(content, headers=None, status=200):
    kind = {"Content-Type": "application/json"}
    return Answer(status, kind | (headers or {}), json.dumps(content).encode())


def _error(status, code, message):
    headers = {"X-Error-Message": message} | ({"X-Error-Code": code} if code else {})
    return _json({"error": message}, headers, status)


def _range_of(content, headers, facts):
    if not (wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", headers.get("Range", ""))):
        return Answer(200, facts, content)
    start = int(wanted[1])
    if not (part := content[start : int(wanted[2] or len(content)) + 1]):
        return Answer(416)
    sent = f"bytes {start}-{start + len(part) - 1}/{len(content)}"
    return Answer(206, facts | {"Content-Range": sent}, part)


def too_many(seconds=0):
    return Answer(429, {"RateLimit": f'"api";r=0;t={seconds}'})


@contextmanager
def _serving(hub, answer_for):
    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_GET(self):
            url = urlsplit(self.path)
            kind, answer = answer_for(url.path, dict(parse_qsl(url.query)), self.headers)
            hub.requests.append(request := Request(kind, self.path, TOKEN in str(self.headers)))
            answer = hub.spoil(request, answer)
            self.send_response(answer.status)
            for name, value in (answer.headers | {"Content-Length": len(answer.body)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.close_connection = answer.is_cut
            if self.command == "GET":
                hub.bytes_sent += len(answer.body)
                self.wfile.write(answer.body[: -1 if answer.is_cut else None])

        do_HEAD = do_GET

        def handle(self):
            with suppress(ConnectionError):
                super().handle()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer((LOOPBACK, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://{LOOPBACK}:{server.server_port}"
        server.shutdown()


@contextmanager
def stand_in():
    hub = StandIn()
    with _serving(hub, hub.at_hub) as endpoint, _serving(hub, hub.at_other_host) as downloads:
        hub.endpoint, hub.downloads = endpoint, downloads
        yield hub


def files_in(path):
    """The content of a file, or of a folder's files, as `push` takes it."""
    files = [one for one in path.rglob("*") if one.is_file()] if path.is_dir() else [path]
    return {file.relative_to(path.parent).as_posix(): file.read_bytes() for file in files}
