"""Notices the files that a user's code opens, lists or looks for, through Python's audit hook.

A hook cannot be removed, so it is added only to a process that runs a user's code. This module
imports nothing heavy, since a program's `import beam_jobs` loads it.
"""

import functools
import itertools
import os
import stat
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import CodeType, FrameType
from typing import Any, NamedTuple

from trainshards.ops.user.modules import Owner, owner_of

FILE, FOLDER, WRITTEN = "file", "folder", "written"
TEMPORARY = "temporary"  # written, under a name that `tempfile` made up
UPDATED = "updated"  # opened for reading and writing, so it is the code's own only if it changes

_KINDS = {
    "open": FILE,
    "os.listdir": FOLDER,
    "os.scandir": FOLDER,
    "os.mkdir": WRITTEN,
    "os.rename": WRITTEN,
    "sqlite3.connect": UPDATED,
}
_NO_DATA = ("/proc/", "/sys/", "/dev/")
# These open Python's own files, clean up after collected objects, or word a step's failure.
_HOUSEKEEPERS = (
    *("importlib._bootstrap", "zipimport", "linecache", "gettext"),
    *("weakref", "trainshards.inputs.places"),
)
_stat = os.stat


class Use(NamedTuple):
    """A path as the code gave it, with its `stamp_of` and the working folder at that moment."""

    path: str
    kind: str
    stamp: str | None
    cwd: str = ""

    @property
    def location(self) -> str:
        """The absolute path."""
        return os.path.abspath(os.path.join(self.cwd, self.path))


class Watch:
    """Gathers the uses of files in one process.

    Attributes:
        uses: Each with its callers, which are the user's functions and the libraries' names.
        threads: Those that are inside `active`.
    """

    def __init__(self) -> None:
        self.uses: dict[Use, set[CodeType | str]] = {}
        self.threads: list[int] = []

    @contextmanager
    def active(self) -> Iterator[None]:
        """Watches the block, and the user's code in other threads meanwhile."""
        _add_hook()
        with _lock:
            if not _active:
                _replace_stat(_stat, _noting_stat)
            _active.append(self)
            self.threads.append(threading.get_ident())
        try:
            yield
        finally:
            with _lock:
                self.threads.remove(threading.get_ident())
                _active.remove(self)
                if not _active:
                    _replace_stat(_noting_stat, _stat)


PROGRAM = Watch()  # the user's modules, and the function that builds the pipeline
_active: list[Watch] = []
_lock = threading.Lock()


def watch_program() -> None:
    """From now on PROGRAM gathers what the user's modules open, if one of them is the caller."""
    if _is_in_users_module(sys._getframe()):
        _add_hook()


@contextmanager
def building() -> Iterator[None]:
    """Has PROGRAM gather what a pipeline function opens, in place of what earlier ones did."""
    for use, callers in list(PROGRAM.uses.items()):
        if not any(getattr(caller, "co_name", None) == "<module>" for caller in callers):
            del PROGRAM.uses[use]
    with PROGRAM.active():
        yield


def stamp_of(path: str) -> str | None:
    """A text that changes whenever the file or the folder does, or None if it is absent."""
    try:
        status = _stat(path)
    except OSError:
        return None
    if not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
        return "special"
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}:{status.st_ino}"


@functools.cache
def _add_hook() -> None:
    sys.addaudithook(_hook)


def _hook(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _KINDS:
        return
    path, kind = arguments[1 if event == "os.rename" else 0], _KINDS[event]
    if event == "open" and arguments[2] & (os.O_WRONLY | os.O_CREAT | os.O_TRUNC):
        kind = WRITTEN
    elif event == "open" and arguments[2] & os.O_RDWR:
        kind = UPDATED
    _note("." if path is None else path, kind, sys._getframe().f_back)


@functools.wraps(_stat)
def _noting_stat(path: Any, *arguments: Any, **options: Any) -> os.stat_result:
    """Replaces `os.stat`, to note the files that code looks for in vain. No audit event does."""
    try:
        return _stat(path, *arguments, **options)
    except FileNotFoundError:
        _note(path, FILE, sys._getframe().f_back)
        raise


def _replace_stat(old: Any, new: Any) -> None:
    if os.stat is old:
        os.stat = new
    for known in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if old in known:  # shutil asks
            known.add(new)


def _note(given: Any, kind: str, frame: FrameType | None) -> None:
    """Adds a use of a file to the watches that it concerns, judged by the calling frames."""
    steps = [one for one in list(_active) if one is not PROGRAM]
    if not any(threading.get_ident() in one.threads for one in steps) and _is_ours(frame):
        return  # as for each input file, so it must be quick
    inner = list(itertools.takewhile(lambda one: not _is_users(one), _frames(frame)))
    modules = [one.f_globals.get("__name__") or "" for one in inner]
    if any(module.startswith(_HOUSEKEEPERS) for module in modules):
        return
    outer = [one for one in _frames(frame) if _is_users(one)]
    owners = [owner_of(one.f_code.co_filename) for one in inner]
    is_users = bool(outer) and Owner.OURS not in owners
    # A step's function may be a library's, so all that happens in its thread counts.
    watches = [one for one in steps if is_users or threading.get_ident() in one.threads]
    if not watches and is_users and (PROGRAM.threads or _is_in_users_module(frame)):
        watches = [PROGRAM]
    if not watches:
        return
    with suppress(TypeError, ValueError, OSError):  # a descriptor, or what the call itself refuses
        path = os.fsdecode(given)
        if not _may_be_data(os.path.abspath(path)):
            return
        if kind != FOLDER and _is_folder(path):  # as when `makedirs` asks for one that exists
            return
        stamp = None if kind == WRITTEN else stamp_of(path)
        is_temporary = kind == WRITTEN and "tempfile" in modules
        use = Use(path, TEMPORARY if is_temporary else kind, stamp, os.getcwd())
        callers: set[CodeType | str] = {one.f_code for one in outer}
        callers |= {
            module.partition(".")[0]
            for module, owner in zip(modules, owners, strict=True)
            if owner is Owner.LIBRARY
        }
        for watch in watches:
            watch.uses.setdefault(use, set()).update(callers if watch is PROGRAM else ())


def _is_folder(path: str) -> bool:
    return stamp_of(path) is not None and stat.S_ISDIR(_stat(path).st_mode)


def _may_be_data(path: str) -> bool:
    """Whether a file may decide rows. The system's do not, and the digest covers libraries'."""
    is_system = path.startswith(_NO_DATA) and not path.startswith("/dev/shm/")
    is_installed = owner_of(path) in (Owner.PYTHON, Owner.LIBRARY)
    return not (is_system or is_installed)


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _is_ours(frame: FrameType | None) -> bool:
    """Whether code of ours is nearer to the call than any of the user's."""
    owners = (owner_of(one.f_code.co_filename) for one in _frames(frame))
    return next((one for one in owners if one in (Owner.OURS, Owner.USER)), None) is Owner.OURS


def _is_users(frame: FrameType) -> bool:
    return owner_of(frame.f_code.co_filename) is Owner.USER


def _is_in_users_module(frame: FrameType | None) -> bool:
    return any(one.f_code.co_name == "<module>" and _is_users(one) for one in _frames(frame))
