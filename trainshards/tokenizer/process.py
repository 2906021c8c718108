"""Starts resolver.py, and puts one question to it."""

import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

_waiting: list[subprocess.Popen[bytes]] = []


def start_early() -> None:
    """Lets the resolver import transformers while this process imports Beam."""
    _waiting.append(_start())


def ask(request: dict[str, Any]) -> dict[str, Any]:
    """Each question uses up one process. If it fails, the answer has the key "error"."""
    with _waiting.pop() if _waiting else _start() as resolver:
        assert resolver.stdin and resolver.stdout
        with suppress(BrokenPipeError):  # its output says why it ended
            resolver.stdin.write(json.dumps(request).encode() + b"\n")
        try:
            output = resolver.stdout.read().decode(errors="replace").strip()
        except BaseException:
            resolver.kill()
            raise
    last_line = output.rpartition("\n")[2]
    if resolver.returncode:
        return {"error": last_line or f"its loader ended with status {resolver.returncode}"}
    return dict(json.loads(last_line))


def _start() -> subprocess.Popen[bytes]:
    """It ends when its standard input closes, so it cannot outlive this process."""
    # -P keeps this folder's module names from hiding installed ones.
    command = [sys.executable, "-P", str(Path(__file__).with_name("resolver.py"))]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, bufsize=0, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT)
