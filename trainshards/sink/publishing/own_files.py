"""Which files in an output folder are provably ours. No other file is ever deleted.

A file is ours if it lies in the work folder, or if the manifest or the plan of an unfinished
publication lists it.
"""

import posixpath
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from trainshards import storage
from trainshards.catalog.manifest import (
    MANIFEST,
    WORK_FOLDER,
    files_of,
    links_out,
    paths_in,
    read_manifest,
    require_inside,
    settings_files,
)
from trainshards.core.errors import DamagedFileError, JobError
from trainshards.sink.publishing.lock import LOCK_FILE
from trainshards.sink.target import CHUNKS, EARLY, EXCHANGES, KEYS, MERGES
from trainshards.storage.locations import Location

PLAN_FILE = "publish.json"


def read_plan(output: Location) -> dict[str, Any] | None:
    """Reads the plan of a publication that has not finished. None if there is none to be read."""
    plan: dict[str, Any] | None = storage.read_json(output / WORK_FOLDER / PLAN_FILE)
    if plan is not None:
        _check_paths(output, plan)
    return plan


def _check_paths(output: Location, plan: dict[str, Any]) -> None:
    """Raises DamagedFileError if a plan, which moves and removes files, leads out of the output."""
    record = output / WORK_FOLDER / PLAN_FILE
    paths = [*paths_in(plan["manifest"]), *plan["old_files"], *plan.get("replaced", ())]
    paths += (f"{plan['waiting']}/{path}" for path in plan.get("early", {}).values())
    require_inside([*paths, plan["waiting"]], record)
    for folder in {plan["waiting"], *map(posixpath.dirname, paths)} - {""}:
        if links_out(output, folder):
            raise DamagedFileError.at(str(record), f"a link leads its {folder!r} out of the output")


def listed_files(output: Location) -> set[str]:
    """Gives the paths that the manifest or a plan lists, and those of any saved settings."""
    ours = set()
    if manifest := read_manifest(output):
        ours |= {MANIFEST, *(file["path"] for file in files_of(manifest))}
        ours |= {name for name in settings_files(manifest).values() if (output / name).is_file()}
    if plan := read_plan(output):
        ours |= {*plan["old_files"], *(file["path"] for file in files_of(plan["manifest"]))}
    return ours


def arriving_files(output: Location) -> set[str]:
    """Gives the paths that an unfinished append adds or replaces."""
    plan = read_plan(output)
    if plan is None or "kept" not in plan:
        return set()
    return {file["path"] for file in files_of(plan["manifest"])}.difference(plan["kept"])


def check_ours(output: Location) -> list[str]:
    """Returns the files in the folder, after checking that a manifest or a plan lists each."""
    if output.is_file():
        raise JobError(f"{output} is a file, and the output is a folder. Choose another `output`.")
    ours, present = listed_files(output), []
    for path in storage.files_under(output, skip=WORK_FOLDER):
        if path == MANIFEST and path not in ours:
            raise JobError(
                f"{output / MANIFEST} is damaged, or another tool's, so nothing shows which files "
                "are ours.\nChoose a new `output`, or delete the folder yourself."
            )
        if path not in ours:
            raise JobError(
                f"{output} holds {path}, which beam-jobs did not write, so it leaves the folder "
                "alone.\nChoose an empty or new `output`, or move such files away."
            )
        present.append(path)
    return present


def remove_staging(output: Location, keep: Iterable[str] = ()) -> None:
    """Empties the work folder, but for the lock and the entries named in `keep`."""
    work = output / WORK_FOLDER
    storage.remove(work / PLAN_FILE)
    for entry in storage.children(work):
        if entry.name not in (LOCK_FILE, *keep):
            storage.remove(entry)
    storage.remove_if_empty(work)


def full_folders(output: Location) -> Iterator[Location]:
    """Yields the folders that hold nearly all staged files, for workers to remove side by side."""
    for run in _inside(output / WORK_FOLDER):
        for folder in _inside(run):
            if folder.name in (CHUNKS, KEYS, EXCHANGES, EARLY):
                yield from _inside(folder)
            elif folder.name == MERGES:
                yield from (files for plan in _inside(folder) for files in _inside(plan))


def _inside(folder: Location) -> list[Location]:
    """Lists a folder without its links, since what a link leads to is not ours to remove."""
    entries = storage.children(folder)
    return [entry for entry in entries if not (isinstance(entry, Path) and entry.is_symlink())]
