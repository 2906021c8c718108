"""Tells cheaply whether a local file has been written to."""

import os
from pathlib import Path
from typing import NamedTuple


class Stamp(NamedTuple):
    """What every write to a file changes. Unlike the modification time, no copy keeps the ctime."""

    size: int
    modified_at: int
    changed_at: int
    inode: int


def stamp_of(path: str | Path) -> Stamp | None:
    """Looks a file up now. None if it is absent."""
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
