"""A proxy on loopback, in front of a store's stand-in, that spoils the requests it is told to."""

import http.client
import socket
import struct
import threading
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from tests.support.servers import LOOPBACK

# "reset" and "stall" keep the request from the store. With the others the store has done the work.
FAULTS = [429, 500, 502, 503, 504, "reset", "stall", "lose the answer", "cut", "stall in the body"]


class Request(NamedTuple):
    method: str
    path: str
    headers: http.client.HTTPMessage


class Proxy(ThreadingHTTPServer):
    """`fault` gives for a request None, one of FAULTS, or a status with an error code."""

    request_queue_size = 128

    def __init__(self, upstream):
        super().__init__((LOOPBACK, 0), _Handler)
        self.upstream, self.url = upstream, f"http://{LOOPBACK}:{self.server_port}"
        self.fault = lambda request: None
        self.edit = lambda request, status, headers, body: (status, headers, body)
        self.requests, self.faults = [], []
        self.deciding, self.forwarding = threading.Lock(), threading.Lock()

    def handle_error(self, *_):
        """A client that has given up is no error."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_any(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, self.path, self.headers)
        with self.server.deciding:
            self.server.requests.append(request)
            if fault := self.server.fault(request) or None:
                self.server.faults.append(fault)
        if isinstance(fault, int):
            return self.answer(fault, {}, b"")
        if isinstance(fault, tuple):
            status, code = fault
            return self.answer(status, {}, f"<Error><Code>{code}</Code></Error>".encode())
        if fault not in ("reset", "stall"):
            status, headers, content = self.server.edit(request, *self.forward(body))
            if not fault:
                return self.answer(status, headers, content)
            if fault != "lose the answer" and content:
                self.answer(status, headers, content, sent=len(content) // 2)
        if fault.startswith("stall"):
            with suppress(OSError):
                self.connection.recv(1)  # until the client hangs up
        if fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.rfile.close()
            self.connection.close()
        self.close_connection = True

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = handle_any

    def forward(self, body):
        upstream = self.server.upstream
        headers = {k: v for k, v in self.headers.items() if k.lower() not in ("host", "expect")}
        link = http.client.HTTPConnection(upstream.removeprefix("http://"))
        with self.server.forwarding, closing(link):
            link.request(self.command, self.path, body, headers)
            answer = link.getresponse()
            headers = {
                name.lower(): value.replace(upstream, self.server.url)
                for name, value in answer.getheaders()
                if name.lower() not in ("connection", "transfer-encoding", "date", "server")
            }
            return answer.status, headers, answer.read()

    def answer(self, status, headers, content, sent=None):
        self.send_response(status)
        length = {} if self.command == "HEAD" and headers else {"content-length": len(content)}
        for name, value in (headers | length).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content[:sent])

    def log_message(self, *_):
        pass


@contextmanager
def proxy_to(upstream):
    with Proxy(upstream) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        yield proxy
        proxy.shutdown()
