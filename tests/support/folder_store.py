"""A store on loopback that only reads. It serves a folder by S3's protocol, and counts the bytes.

The kernel sends the files, so it takes almost no CPU from its clients, like a store elsewhere.
"""

import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

from tests.support.servers import LOOPBACK


class FolderStore(ThreadingHTTPServer):
    """The folder is the content of any bucket. `sent` has the size of each body of an object."""

    request_queue_size = 128

    def __init__(self, folder):
        super().__init__((LOOPBACK, 0), _Handler)
        self.folder, self.url, self.sent = folder, f"http://{LOOPBACK}:{self.server_port}", []

    def handle_error(self, *_):
        """A client that has given up is no error."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        url = urlsplit(self.path)
        key = unquote(url.path[1:].partition("/")[2])
        if not key:
            return self.send_listing(dict(parse_qsl(url.query)).get("prefix", ""))
        if not (path := self.server.folder / key).is_file():
            return self.send_head(404, 0)
        status, size = 200, path.stat().st_size
        span, headers = range(size), {"ETag": _version(path)}
        if found := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            status, span = 206, span[int(found[1]) : int(found[2]) + 1]
            headers["Content-Range"] = f"bytes {span.start}-{span.stop - 1}/{size}"
        self.send_head(status, len(span), **headers)
        if self.command == "GET" and span:
            self.server.sent.append(len(span))
            with open(path, "rb") as file:
                self.connection.sendfile(file, span.start, len(span))

    do_HEAD = do_GET

    def send_listing(self, prefix):
        """Lists all that lies under a folder's prefix, on one page."""
        folder = self.server.folder
        entries = "".join(
            f"<Contents><Key>{escape(str(path.relative_to(folder)))}</Key>"
            f"<Size>{path.stat().st_size}</Size><ETag>{_version(path)}</ETag></Contents>"
            for path in sorted((folder / prefix).rglob("*"))
            if path.is_file()
        )
        page = f"<ListBucketResult><IsTruncated>false</IsTruncated>{entries}</ListBucketResult>"
        self.send_head(200, len(page.encode()))
        self.wfile.write(page.encode())

    def send_head(self, status, length, **headers):
        self.send_response(status)
        usual = {"Content-Length": length, "Last-Modified": self.date_time_string(0)}
        for name, value in (headers | usual).items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


def _version(path):
    return f'"{path.stat().st_mtime_ns}"'


@contextmanager
def folder_store(folder):
    with FolderStore(folder) as store:
        threading.Thread(target=store.serve_forever, args=(0.01,), daemon=True).start()
        yield store
        store.shutdown()
