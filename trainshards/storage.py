"""Every change that the sink makes to an output folder, apart from a format's own writing."""

import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from trainshards.arrays import Array


def write_atomically(path: Path, parts: Iterable[Any], *, scratch: Path, durable: bool) -> None:
    """Writes buffers to a file in `scratch`, and then renames it: `path` is whole or absent."""
    scratch.mkdir(parents=True, exist_ok=True)
    temporary = scratch / f"{uuid.uuid4().hex}.tmp"
    try:
        with open(temporary, "wb") as file:
            for part in parts:
                file.write(part)
        if durable:
            sync(temporary)
        move(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
    if durable:
        sync(path.parent)


def write_json(path: Path, content: Any, *, scratch: Path) -> None:
    text = json.dumps(content, indent=1, ensure_ascii=False) + "\n"
    write_atomically(path, [encode_json_text(text)], scratch=scratch, durable=True)


def encode_json_text(text: str) -> bytes:
    """A file name that is not UTF-8 holds lone surrogates. They become JSON escapes."""
    return text.encode(errors="backslashreplace")


def read_json(path: Path) -> Any:
    """Returns None if the file is absent or is not JSON."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
        return None


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    os.replace(source, target)


def remove(path: Path) -> None:
    """Removes a file or a whole folder, if it is there."""
    with suppress(FileNotFoundError):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def size_of(path: Path) -> int | None:
    try:
        return path.stat().st_size
    except (FileNotFoundError, NotADirectoryError):
        return None


def files_under(folder: Path, skip: str | None = None) -> Iterator[str]:
    """Yields relative paths. A link counts as a file. `skip` names a top-level entry."""
    for entry in sorted(folder.iterdir()) if folder.is_dir() else []:
        if entry.name == skip:
            continue
        if entry.is_symlink() or not entry.is_dir():
            yield entry.name
        elif entry.name != "lost+found":
            yield from (f"{entry.name}/{path}" for path in files_under(entry))


def mapped(path: Path) -> Array:
    """A file's bytes, in memory that holds no descriptor open."""
    if not path.stat().st_size:
        return np.empty(0, np.uint8)
    with open(path, "rb") as file:
        source = pa.memory_map(f"/dev/fd/{file.fileno()}")
    with source:
        return np.frombuffer(source.read_buffer(), np.uint8)
