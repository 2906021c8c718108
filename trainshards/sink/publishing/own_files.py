"""Which files in an output folder are provably ours. No other file is ever deleted."""

import posixpath
from typing import Any

from trainshards import storage
from trainshards.catalog.manifest import (
    MANIFEST,
    WORK_FOLDER,
    files_of,
    read_manifest,
    settings_files,
)
from trainshards.catalog.paths import links_out, paths_in, require_inside
from trainshards.core.errors import DamagedFileError, JobError
from trainshards.storage.locations import Location

PLAN_FILE = "publish.json"


def read_plan(output: Location) -> dict[str, Any] | None:
    """The plan of a publication that has not finished, or None if none can be read."""
    plan: dict[str, Any] | None = storage.read_json(output / WORK_FOLDER / PLAN_FILE)
    if plan is not None:
        _check_paths(output, plan)
    return plan


def _check_paths(output: Location, plan: dict[str, Any]) -> None:
    """Carrying a plan out moves and removes files, so none of its folders may lie elsewhere."""
    record = output / WORK_FOLDER / PLAN_FILE
    paths = [*paths_in(plan["manifest"]), *plan["old_files"], *plan.get("replaced", ())]
    require_inside([*paths, plan["waiting"]], record)
    for folder in {plan["waiting"], *map(posixpath.dirname, paths)} - {""}:
        if links_out(output, folder):
            raise DamagedFileError.at(str(record), f"a link leads its {folder!r} out of the output")


def listed_files(output: Location) -> set[str]:
    """The paths that the manifest or a plan lists, and that of any saved settings."""
    ours = set()
    if manifest := read_manifest(output):
        ours |= {MANIFEST, *(file["path"] for file in files_of(manifest))}
        ours |= {name for name in settings_files(manifest).values() if (output / name).is_file()}
    if plan := read_plan(output):
        ours |= {*plan["old_files"], *(file["path"] for file in files_of(plan["manifest"]))}
    return ours


def arriving_files(output: Location) -> set[str]:
    """The paths that an unfinished publication of a further part adds or replaces."""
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
