"""Has resolver.py find a tokenizer, unless the cache has what it would answer."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from trainshards.tokenizer import cache
from trainshards.tokenizer.hub_names import name_and_revision

_REVISION = b"revision: "

_waiting: list[tuple[str, subprocess.Popen[bytes]]] = []


def start_early(name: str) -> None:
    """Lets the resolver ask the hub, and import transformers, while this process imports Beam."""
    _waiting.append((name, _start(name)))


def resolve(name: str, options: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Saves its files in `folder`, and gives its facts, or on a failure the key "error"."""
    with ExitStack() as started:

        def resolver_for(name: str) -> subprocess.Popen[bytes]:
            early, process = _waiting.pop() if _waiting else (name, _start(name))
            started.enter_context(process)
            started.callback(process.kill)
            return process if early == name else resolver_for(name)

        resolver = resolver_for(name) if _waiting or not os.path.exists(name) else None
        if resolver and not os.path.exists(name):
            revision = _hub_revision(resolver)
        else:
            revision = cache.local_revision(Path(name))
        entry = cache.entry_for(revision, options) if revision else None
        if entry and (facts := cache.restore(entry, folder)):
            return facts
        facts = _ask(
            resolver or resolver_for(name), {"name": name, "folder": str(folder), **options}
        )
        if entry and "error" not in facts:
            cache.keep(entry, folder, facts)
        return facts


def _hub_revision(resolver: subprocess.Popen[bytes]) -> str | None:
    assert resolver.stdout
    lines = (line for line in resolver.stdout if line.startswith(_REVISION))
    return next(lines, b"").removeprefix(_REVISION).decode().strip() or None


def _ask(resolver: subprocess.Popen[bytes], request: dict[str, Any]) -> dict[str, Any]:
    assert resolver.stdin and resolver.stdout
    with suppress(BrokenPipeError):  # its output says why it ended
        resolver.stdin.write(json.dumps(request).encode() + b"\n")
    last_line = resolver.stdout.read().decode(errors="replace").strip().rpartition("\n")[2]
    if status := resolver.wait():
        return {"error": last_line or f"its loader ended with status {status}"}
    return dict(json.loads(last_line))


def _start(name: str) -> subprocess.Popen[bytes]:
    """It ends when its standard input closes, so it cannot outlive this process."""
    # -P keeps this folder's module names from hiding installed ones.
    command = [sys.executable, "-P", str(Path(__file__).with_name("resolver.py"))]
    name, revision = name_and_revision(name)
    command += [name, revision] if revision else [name]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, bufsize=0, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT)
