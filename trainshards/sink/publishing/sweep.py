"""Removes what runs have staged, once their output is published."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from trainshards import storage
from trainshards.catalog.manifest import WORK_FOLDER
from trainshards.sink.publishing.lock import LOCK_FILE
from trainshards.sink.publishing.own_files import PLAN_FILE
from trainshards.sink.target import CHUNKS, MERGES
from trainshards.storage.locations import Location


def remove_staging(output: Location, keep: Iterable[str] = ()) -> None:
    """Empties the work folder, but for the lock and the entries named in `keep`."""
    work = output / WORK_FOLDER
    storage.remove(work / PLAN_FILE)
    for entry in storage.children(work):
        if entry.name not in (LOCK_FILE, *keep):
            storage.remove(entry)
    storage.remove_if_empty(work)


def full_folders(output: Location) -> Iterator[Location]:
    """Those that hold nearly all staged files, some hundred each, for workers to remove first."""
    for run in _inside(output / WORK_FOLDER):
        for folder in _inside(run):
            if folder.name == CHUNKS:
                yield from _inside(folder)
            elif folder.name == MERGES:
                yield from (files for plan in _inside(folder) for files in _inside(plan))


def _inside(folder: Location) -> list[Location]:
    """What a link leads to is not ours to remove."""
    entries = storage.children(folder)
    return [entry for entry in entries if not (isinstance(entry, Path) and entry.is_symlink())]
