"""Local copies of objects, for the libraries that read only real files."""

import hashlib
import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from trainshards import storage
from trainshards.storage.private import private_folder
from trainshards.storage.stamps import stamp_of

# A copy may go once whoever asked for it has had the time to open it.
_MAY_GO_SECONDS, _MUST_GO_SECONDS = 60, 86_400


def kept_copy(identity: str, size: int, download: Callable[[Path], None]) -> Path:
    """A folder that `download` fills once per machine, however many processes ask for it.

    It is filled anew if any of its files has been written to or removed since.
    """
    from filelock import FileLock  # reading local shards does not need it

    cache = private_folder("beam-jobs-copies")
    folder = cache / hashlib.sha256(identity.encode()).hexdigest()[:32]
    with FileLock(folder.with_suffix(".lock")):
        record = folder.with_suffix(".stamps")
        if not (folder.exists() and record.exists() and record.read_bytes() == _stamps_in(folder)):
            storage.remove(folder)
            _make_room(cache, size)
            partial = folder.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            download(partial)
            for file in partial.iterdir():  # or a power cut could damage it and leave its stamp
                storage.sync(file)
            partial.rename(folder)
            record.write_bytes(_stamps_in(folder))
        os.utime(folder)
    return folder


def _stamps_in(folder: Path) -> bytes:
    return repr([(file.name, stamp_of(file)) for file in sorted(folder.iterdir())]).encode()


def _make_room(cache: Path, size: int) -> None:
    """The least recently used go first. Whoever has a removed copy open goes on reading it."""
    used = {}
    for folder in cache.iterdir():
        with suppress(FileNotFoundError):
            used[folder] = folder.stat().st_mtime
    for folder in sorted(used, key=used.__getitem__):
        with suppress(FileNotFoundError):
            is_tight = shutil.disk_usage(cache).free < 2 * size
            idle = time.time() - folder.stat().st_mtime
            if not folder.suffix and idle > (_MAY_GO_SECONDS if is_tight else _MUST_GO_SECONDS):
                shutil.rmtree(folder.rename(folder.with_suffix(".old")), ignore_errors=True)
