"""Writes down the files that a user's code has used, by their content, for the sinks below it."""

import functools
import hashlib
import json
import os
import sys
import threading
import uuid
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from trainshards import storage
from trainshards.catalog.manifest import Entry
from trainshards.core.errors import UsageError
from trainshards.ops.step import Step
from trainshards.ops.user.digest import Reach
from trainshards.ops.user.watch import (
    FILE,
    FOLDER,
    PROGRAM,
    TEMPORARY,
    UPDATED,
    WRITTEN,
    Use,
    Watch,
    stamp_of,
)
from trainshards.storage.locations import Location

UNKNOWN = "unknown"  # the content of a file that has changed since it was opened
_READ_BYTES = 2**20
_DEEPEST_JOIN = 3


@dataclass(frozen=True)
class Journal:
    """Where a step notes its files in one run.

    Attributes:
        folders: One for each sink, each with a scratch folder.
        run: Tells this run from others that the same worker serves.
        caches: The module and the name of each function of the step's that has an `lru_cache`.
    """

    folders: tuple[tuple[Location, Location], ...]
    run: str
    caches: Sequence[tuple[str, str]] = ()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Saves what the block has used before it ends, and so before its rows can be staged."""
        seen = _seen_in(self.run)
        with seen.lock:
            # A cache that the program or an earlier run has filled would hide the file.
            for module, name in set(self.caches) - seen.cleared:
                with suppress(KeyError, AttributeError):
                    functools.reduce(getattr, name.split("."), sys.modules[module]).cache_clear()
            seen.cleared.update(self.caches)
        try:
            with seen.watch.active():
                yield
        finally:
            with seen.lock:
                seen.save_to(self.folders)


class _Seen:
    """The files that all steps have used in this process, during one run.

    Steps may share a cache, in which case only the first opens the file. So each gets the whole
    list.
    """

    def __init__(self) -> None:
        self.watch, self.lock = Watch(), threading.Lock()
        self.cleared: set[tuple[str, str]] = set()
        self._uses: set[Use] = set()
        self._entries: list[Entry] = []
        self._saved: dict[Location, int] = {}

    def save_to(self, folders: Iterable[tuple[Location, Location]]) -> None:
        while self.watch.uses:
            use, _ = self.watch.uses.popitem()
            if use not in self._uses:
                self._uses.add(use)
                self._entries += _entries_of(use)
        for folder, scratch in folders:
            save_entries(folder, scratch, self._entries[self._saved.get(folder, 0) :])
            self._saved[folder] = len(self._entries)


@functools.lru_cache(8)
def _seen_in(run: str) -> _Seen:
    return _Seen()


def used_by_program(reach: Reach, has_version: bool) -> list[Use]:
    """The files from outside a step's calls that may decide its rows.

    What the program has read into plain values is in the step's digest, unless a version replaces
    that. The digest misses what the step's own functions or libraries have read and keep hidden,
    and what compiled code opens, of which only a path among its values gives a sign.
    """
    uses = dict(PROGRAM.uses)
    temporary = {use.location for use in uses if use.kind == TEMPORARY}
    written = {use.location for use in uses if use.kind == WRITTEN}
    found = {}
    for use, callers in uses.items():
        is_read = use.kind not in (WRITTEN, TEMPORARY) and not is_written(use.location, temporary)
        is_rewritten = use.location in written and stamp_of(use.location) != use.stamp
        if is_read and not is_rewritten and (has_version or not callers.isdisjoint(reach.callers)):
            # The last reading counts. A notebook may read a file again once it is edited.
            found[use.location, use.kind] = use
    named = _files_spelled_by(reach.paths)
    return [
        *found.values(),
        *(
            Use(path, FILE, stamp_of(path), os.getcwd())
            for path in named
            if not path.endswith(".py")
        ),
    ]


def declared_files(steps: Iterable[Step]) -> dict[str, str]:
    """Hashes the `files` of these steps, by path. Raises UsageError if one cannot be read."""
    contents = {}
    for step in steps:
        name, files = type(step).__name__, step.files
        if not isinstance(files, list | tuple) or not all(
            isinstance(path, str | os.PathLike) for path in files
        ):
            raise UsageError(f"the files of {name} must be a list of paths, got {files!r}")
        for given in files:
            for path in _files_at(os.fspath(given)):
                if (content := content_of(path, FILE)) is None:
                    raise UsageError(f"{name} depends on {path!r}, which this machine cannot read")
                contents[path] = content
    return dict(sorted(contents.items()))


def _files_at(path: str) -> Iterator[str]:
    """Yields the files within a folder, or else the path itself.

    It leaves out hidden folders and lock files, which change when a model is fetched or opened.
    """
    if not (os.path.isdir(path) and os.access(path, os.R_OK)):
        yield path
        return
    for entry in list(os.scandir(path)):
        is_lock = entry.name == "lock.mdb" or entry.name.endswith(".lock")
        is_left_out = entry.name.startswith(".") if os.path.isdir(entry) else is_lock
        if not is_left_out:
            yield from _files_at(entry.path)


def _files_spelled_by(values: set[str]) -> list[str]:
    """The files that these values name, alone or after folders that others of them name."""
    scripts = (value for value in values if value.endswith(".py") and os.path.isfile(value))
    # A lone dot or slash is a separator.
    parts = {value for value in values if value.strip("./")}
    paths, folders = set(parts), set(map(os.path.dirname, scripts))
    folders |= set(filter(os.path.isdir, parts))
    for _ in range(_DEEPEST_JOIN):
        joined = {os.path.join(folder, part.lstrip("/")) for folder in folders for part in parts}
        folders = set(filter(os.path.isdir, joined - paths))
        paths |= joined
    like_paths = (path for path in paths if "." in path or "/" in path)
    return sorted(path for path in like_paths if os.path.isfile(path) and os.path.getsize(path))


def is_written(path: str, written: Container[str]) -> bool:
    """Whether the code made the file itself, or a folder around it. `written` are absolute."""
    path = os.path.abspath(path)
    while path not in written and path != os.path.dirname(path):
        path = os.path.dirname(path)
    return path in written


def entry_of(use: Use) -> Entry:
    """Hashes a used file for the journal. The entry's `content` is None if the file is absent."""
    # A relative path stays so, since a run from another folder would open another file.
    path = use.path if use.cwd == os.getcwd() else use.location
    kind = FOLDER if use.kind == FOLDER else FILE
    content = content_of(path, kind)
    is_same = stamp_of(path) == use.stamp
    return {
        "path": path,
        "kind": kind,
        "content": content if is_same else UNKNOWN,
        "stamp": use.stamp,
    }


def has_changed(entry: Entry) -> bool:
    """Whether a journal's file differs now. It is read again only if it has been touched."""
    if entry["content"] == UNKNOWN:
        return True
    is_touched = stamp_of(entry["path"]) != entry["stamp"]
    return is_touched and content_of(entry["path"], entry["kind"]) != entry["content"]


def content_of(path: str, kind: str) -> str | None:
    """The SHA-256 of a file's bytes or of a folder's names. None if there are none to read."""
    digest = hashlib.sha256()
    try:
        if kind == FOLDER:
            names = set(os.listdir(path)) - {"__pycache__"}
            digest.update(json.dumps(sorted(names)).encode())
        elif os.path.isfile(path):
            with open(path, "rb") as file:
                while block := file.read(_READ_BYTES):
                    digest.update(block)
        else:
            return "not a file" if os.access(path, os.R_OK) else None
    except OSError:
        return None
    return digest.hexdigest()


def save_entries(folder: Location, scratch: Location, entries: list[Entry]) -> None:
    """Adds a file to a journal's folder. It is synced, since a staged chunk must not outlast it."""
    if entries:
        storage.write_json(folder / f"{uuid.uuid4().hex}.json", entries, scratch=scratch)


def _entries_of(use: Use) -> list[Entry]:
    """Makes the journal's entries for a use of a file by a step that has just returned."""
    now = stamp_of(use.location)
    if use.kind in (WRITTEN, TEMPORARY) or (use.kind == UPDATED and now != use.stamp):
        return [{"path": use.location, "kind": WRITTEN}]
    if now == use.stamp:
        return [entry_of(use)]
    if None in (now, use.stamp):  # the step has had another program make it, or remove it
        return []
    return [entry_of(use), entry_of(use._replace(stamp=now))]
