"""Servers that tests start for themselves, on loopback."""

import json
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from trainshards import storage
from trainshards.storage.locations import locate

LOOPBACK = "127.0.0.1"


def free_port():
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return probe.getsockname()[1]


def start(module, *arguments, **options):
    line = [sys.executable, "-m", module, *map(str, arguments)]
    return subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options)


@contextmanager
def serving(port, module, *arguments, **options):
    with start(module, *arguments, **options) as process:
        try:
            while process.poll() is None:
                with suppress(ConnectionError), socket.create_connection((LOOPBACK, port)):
                    break
                time.sleep(0.05)
            assert process.poll() is None
            yield
        finally:
            process.kill()


def upload(path, url):
    names = list(storage.files_under(path)) if path.is_dir() else [None]
    for name in names:
        (locate(url) / name if name else locate(url)).upload(path / name if name else path)
    return url


def download(url, folder):
    for entry in locate(url).objects():
        (folder / entry.key).parent.mkdir(parents=True, exist_ok=True)
        (folder / entry.key).write_bytes((locate(url) / entry.key).read_bytes())
    return folder


@contextmanager
def dataflow_stand_in(on_submit, job=None):
    """Answers the few calls of Dataflow's REST API that a submission makes. Yields its address.

    It keeps the job's state in the dict `job`. A job that is cancelled stays CANCELLING.
    """
    job = {} if job is None else job
    job["id"] = "stand-in"

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            submitted = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            job["currentState"] = on_submit(submitted)
            self.answer(job | {"currentState": "JOB_STATE_RUNNING"})

        def do_PUT(self):
            job.update(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            job["currentState"] = "JOB_STATE_CANCELLING"
            self.answer(job)

        def do_GET(self):
            error = {"messageImportance": "JOB_MESSAGE_ERROR", "time": "2026-01-01T00:00:00Z"}
            error["messageText"] = "Traceback (most recent call last):\nJobError: A file is bad."
            messages = {"jobMessages": [error] * ("FAILED" in job["currentState"])}
            self.answer(messages if "/messages" in self.path else job)

        def answer(self, content):
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer((LOOPBACK, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        # With 127.0.0.1, Beam would take it for the real service.
        yield f"http://localhost:{server.server_port}"
        server.shutdown()
