"""Folders that only this user can enter, for caches on machines that people share."""

import os
import re
import stat
import tempfile
from pathlib import Path

_TMP, _LARGE_TMP = Path("/tmp"), Path("/var/tmp")


def cache_folder() -> Path:
    """Gives the path of this user's cache that lasts, which BEAM_JOBS_CACHE may name."""
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("BEAM_JOBS_CACHE") or Path(root, "beam-jobs"))


def temporary_folder() -> Path:
    """Gives TMPDIR. If that is not set and /tmp lies in memory, it gives /var/tmp, for its disk."""
    usual = Path(tempfile.gettempdir())
    is_default = usual == _TMP and "TMPDIR" not in os.environ
    if is_default and is_in_memory(usual) and os.access(_LARGE_TMP, os.W_OK):
        return _LARGE_TMP
    return usual


def private_folder(name: str) -> Path:
    """Gives this user's private temporary folder of that name, and makes it if need be."""
    return make_private(temporary_folder() / f"{name}-{os.getuid()}")


def make_private(folder: Path) -> Path:
    """Makes a folder with mode 0700, or gives it that mode.

    Raises PermissionError if another user could have put something into it.
    """
    folder.parent.mkdir(0o700, parents=True, exist_ok=True)
    folder.mkdir(0o700, exist_ok=True)
    status = folder.lstat()
    if not is_own(status):
        raise PermissionError(
            f"{folder} is a link, is somebody else's, or can be written by other users, so it "
            "cannot hold a cache. Delete it, or give TMPDIR or cache_dir a folder of your own"
        )
    if stat.S_IMODE(status.st_mode) & 0o077:
        folder.chmod(0o700)
    return folder


def is_in_memory(folder: Path) -> bool:
    """Whether a folder's files take up the machine's memory, as those of Linux's tmpfs do."""
    mounts, device = Path("/proc/self/mountinfo"), folder.stat().st_dev
    own = rb"^\S+ \S+ %d:%d .* - (tmpfs|ramfs) " % (os.major(device), os.minor(device))
    return mounts.exists() and bool(re.search(own, mounts.read_bytes(), re.MULTILINE))


def is_own(status: os.stat_result) -> bool:
    """Whether a file or a folder is this user's, and no other user may write to it."""
    is_shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return status.st_uid == os.getuid() and not (is_shared or stat.S_ISLNK(status.st_mode))
