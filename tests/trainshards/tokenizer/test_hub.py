"""Revisions and failures of a hub. No tokenizer lacks a part, now or from the cache."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from tests.support import small_tokenizers
from tests.support.inputs import write_jsonl
from tests.support.jobs import run
from tests.support.outputs import manifest_of
from tests.support.servers import LOOPBACK
from tests.support.tokenizers import _resolve as resolve
from trainshards.errors import JobError

pytestmark = pytest.mark.slow
NAME, COMMIT, EARLIER = "some/model", "a" * 40, "b" * 40
TEMPLATE, FOR_TOOLS = "chat_template.jinja", "additional_chat_templates/tool_use.jinja"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Its `faults` give a status for the requests of a method whose path ends in some way.

    The tag v1 is an earlier commit, which has another chat template.
    """
    state = SimpleNamespace(faults={}, cache=tmp_path / "cache")
    files = {
        "tokenizer.json": small_tokenizers.trained("words", "BPE", ["a b c"], 50).to_str(),
        "tokenizer_config.json": '{"tokenizer_class": "PreTrainedTokenizerFast"}',
        TEMPLATE: "plain",
        FOR_TOOLS: "tools",
    }

    def commit_at(path):
        return EARLIER if {"v1", EARLIER} & set(path.split("/")) else COMMIT

    def content_at(path):
        if "/v0" in path:
            return None
        if commit_at(path) == EARLIER and path.endswith(TEMPLATE):
            return "earlier"
        if "/tree/" in path:
            folder = path.partition("/tree/")[2].partition("/")[2]
            names = [name for name in files if name.startswith(folder)]
            return json.dumps([{"type": "file", "path": n, "size": 1, "oid": "0"} for n in names])
        if path.startswith("/api/models/"):
            return json.dumps({"id": NAME, "sha": commit_at(path)})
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
                missing = "Revision" if "/v0" in path else "Entry"
                self.send_header("X-Error-Code", f"{missing}NotFound")
            if status == 401:
                self.send_header("X-Error-Code", "GatedRepo")
            self.send_header("X-Repo-Commit", commit_at(path))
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


def test_a_pinned_revision_is_loaded_cached_and_recorded(hub, tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", [{"text": "a b c"}])
    flags = {"input": source, "output": tmp_path / "out", "eod_id": 0, "seq_length": 2}
    run("lm_corpus", tokenizer=f"{NAME}@v1", **flags)
    manifest = manifest_of(tmp_path / "out")
    assert manifest["settings"]["tokenizer_commit"] == EARLIER
    assert (tmp_path / "out/tokenizer" / TEMPLATE).read_text() == "earlier"
    by_commit = resolve(f"{NAME}@{EARLIER}")
    assert (by_commit.text_of(TEMPLATE), by_commit.commit) == ("earlier", EARLIER)
    assert len(list(hub.cache.iterdir())) == 1
    # The latest commit gives the same ids, so the output is up to date.
    run("lm_corpus", tokenizer=NAME, **flags)
    assert manifest_of(tmp_path / "out") == manifest
    assert templates() == ("plain", "tools")


def test_a_revision_that_is_missing_is_never_taken_for_the_latest(hub):
    with pytest.raises(JobError, match="v0 is not a valid git identifier"):
        resolve(f"{NAME}@v0")
    with pytest.raises(JobError, match="after the @"):
        resolve(f"{NAME}@")


def test_a_gated_model_asks_to_log_in(hub):
    hub.faults = {("HEAD", ".json"): 401}
    with pytest.raises(JobError, match=r"(?s)status 401.*gated.*hf auth login.*HF_TOKEN"):
        resolve(NAME)
