"""A request that fails never gives a tokenizer with a part missing, now or from the cache."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from tests.support import small_tokenizers
from tests.support.servers import LOOPBACK
from tests.support.tokenizers import _resolve as resolve
from trainshards.errors import JobError

pytestmark = pytest.mark.slow
NAME, COMMIT = "some/model", "a" * 40
TEMPLATE, FOR_TOOLS = "chat_template.jinja", "additional_chat_templates/tool_use.jinja"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Its `faults` give a status for the requests of a method whose path ends in some way."""
    state = SimpleNamespace(faults={}, cache=tmp_path / "cache")
    files = {
        "tokenizer.json": small_tokenizers.trained("words", "BPE", ["a b c"], 50).to_str(),
        "tokenizer_config.json": '{"tokenizer_class": "PreTrainedTokenizerFast"}',
        TEMPLATE: "plain",
        FOR_TOOLS: "tools",
    }

    def content_at(path):
        if "/tree/" in path:
            folder = path.partition("/tree/")[2].partition("/")[2]
            names = [name for name in files if name.startswith(folder)]
            return json.dumps([{"type": "file", "path": n, "size": 1, "oid": "0"} for n in names])
        if path.startswith("/api/models/"):
            return json.dumps({"id": NAME, "sha": COMMIT})
        return files.get(path.partition("/resolve/")[2].partition("/")[2])

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = self.path.partition("?")[0]
            content = content_at(path)
            faults = (
                s
                for (m, end), s in state.faults.items()
                if m == self.command and path.endswith(end)
            )
            status = next(faults, 404 if content is None else 200)
            body = content.encode() if status == 200 else b""
            self.send_response(status)
            if status == 404:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Retry-After", "0")
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer((LOOPBACK, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://{LOOPBACK}:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hf/hub"))
        monkeypatch.setenv("BEAM_JOBS_CACHE", str(state.cache))
        yield state
        server.shutdown()


def templates():
    tokenizer = resolve(NAME)
    return tokenizer.text_of(TEMPLATE), tokenizer.text_of(FOR_TOOLS)


def test_a_failed_request_stops_the_load_and_is_not_cached(hub, monkeypatch):
    for fault, status in [(("HEAD", TEMPLATE), 502), (("GET", "_templates"), 500)]:
        hub.faults = {fault: status}
        with pytest.raises(JobError, match=f"{fault[1]} failed with status {status}"):
            resolve(NAME)
        assert not list(hub.cache.iterdir())
    hub.faults = {}
    assert templates() == ("plain", "tools")


def test_nothing_that_was_once_absent_stays_so(hub, monkeypatch):
    """The hub's library notes a 404 for good, and offline it has only what was downloaded."""
    hub.faults = {("GET", TEMPLATE): 404}
    with pytest.raises(JobError, match="failed with status 404"):
        resolve(NAME)
    (note := hub.cache.parent / f"hf/hub/models--some--model/.no_exist/{COMMIT}/{TEMPLATE}").touch()
    hub.faults = {}
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert templates()[0] is None
    monkeypatch.delenv("HF_HUB_OFFLINE")
    assert (templates(), note.exists()) == (("plain", "tools"), False)
