"""Moves finished files into the output folder, so that no manifest ever describes wrong files.

1. Record the plan: the new manifest, and the files of ours that are in the folder now.
2. Remove the old manifest, then the old files.
3. Move the new files in, then write the new manifest.
4. Remove the plan and all staging.

Whoever finds a plan carries it out, so a stop at any point is finished by the next run.
"""

import json
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import PurePosixPath
from typing import Any, cast

from trainshards import storage
from trainshards.catalog.manifest import (
    MANIFEST,
    WORK_FOLDER,
    FileEntry,
    Manifest,
    file_fault,
    files_of,
)
from trainshards.core.errors import JobError
from trainshards.sink.lock import LOCK_FILE
from trainshards.sink.own_files import PLAN_FILE, check_ours, read_plan
from trainshards.sink.shards import WrittenShard
from trainshards.sink.target import Target
from trainshards.storage.locations import Location


def publish(target: Target, draft: Manifest, shards: Iterable[WrittenShard]) -> Manifest:
    """Checks the shards' row counts first. It is safe to call again after an interruption."""
    output = target.output
    manifest = _complete(target, draft, shards)
    plan = read_plan(output)
    if plan is None or plan["manifest"] != manifest or not _can_finish(output, plan):
        plan = {
            "manifest": manifest,
            "waiting": str(target.waiting).removeprefix(f"{output}/"),
            "old_files": check_ours(output),
        }
        if not _can_finish(output, plan):
            raise JobError(f"Shards in {target.waiting} have gone. Run the command again.")
        work = output / WORK_FOLDER
        storage.write_json(work / PLAN_FILE, plan, scratch=work)
    _carry_out(output, plan)
    return manifest


def finish_interrupted_publish(output: Location) -> bool:
    """If new files have been lost, the plan stays, as the proof of which files are ours."""
    plan = read_plan(output)
    if plan is None or not _can_finish(output, plan):
        return False
    _carry_out(output, plan)
    return True


def remove_staging(output: Location, keep: Iterable[str] = ()) -> None:
    """Empties the work folder, but for the lock and the entries named in `keep`."""
    work = output / WORK_FOLDER
    storage.remove(work / PLAN_FILE)
    for entry in storage.children(work):
        if entry.name not in (LOCK_FILE, *keep):
            storage.remove(entry)
    storage.remove_if_empty(work)


def _complete(target: Target, draft: Manifest, shards: Iterable[WrittenShard]) -> Manifest:
    formats = [format.name for format in target.formats]
    splits = list(draft["splits"])
    ordered = sorted(
        shards, key=lambda s: (formats.index(s.format), splits.index(s.split), s.index)
    )
    for format in formats:
        for split, expected in draft["splits"].items():
            rows = sum(s.rows for s in ordered if (s.format, s.split) == (format, split))
            if rows != expected["rows"]:
                raise JobError(
                    f"The {format} shards of {split} hold {rows:,} rows, not {expected['rows']:,}, "
                    "so nothing was published. Run the command again."
                )
    beside = [file for s in ordered if s.format not in draft["formats"] for file in s.files]
    listed = {
        "files": [*draft["files"], *beside],
        "shards": [asdict(shard) for shard in ordered if shard.format in draft["formats"]],
    }
    # The round trip makes it equal to a copy that was read from a file.
    return cast(Manifest, json.loads(json.dumps({**draft, **listed})))


def _can_finish(output: Location, plan: dict[str, Any]) -> bool:
    """Each new file is still waiting, or is in place. An old file may have its name and size."""
    waiting = output / plan["waiting"]

    def is_there(file: FileEntry) -> bool:
        if (waiting / file["path"]).is_file():
            return not file_fault(waiting / file["path"], file, read=False)
        return not file_fault(output / file["path"], file, read=True)

    return all(storage.for_each(output, is_there, files_of(plan["manifest"])))


def _carry_out(output: Location, plan: dict[str, Any]) -> None:
    waiting = output / plan["waiting"]
    new_files = [file["path"] for file in files_of(plan["manifest"])]
    to_move = sorted(set(new_files).intersection(storage.files_under(waiting)))
    if to_move or storage.read_json(output / MANIFEST) != plan["manifest"]:
        storage.remove(output / MANIFEST)
        storage.sync(output)
        # Going by what is really there, a tampered plan cannot reach outside the folder.
        present = set(storage.files_under(output, skip=WORK_FOLDER))
        outdated = sorted(present.intersection(plan["old_files"]).difference(new_files))
        storage.for_each(output, storage.remove, [output / path for path in outdated])
        for folder in _folders(plan["old_files"]):
            storage.remove_if_empty(output / folder)
        storage.for_each(output, lambda path: storage.move(waiting / path, output / path), to_move)
        for folder in _folders(new_files):
            storage.sync(output / folder)
        storage.write_json(output / MANIFEST, plan["manifest"], scratch=output / WORK_FOLDER)
    remove_staging(output)


def _folders(paths: Iterable[str]) -> list[PurePosixPath]:
    """Deepest first."""
    folders = {folder for path in paths for folder in PurePosixPath(path).parents[:-1]}
    return sorted(folders, reverse=True)
