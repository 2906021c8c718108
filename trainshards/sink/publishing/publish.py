"""Moves finished files into the output folder, so that no manifest ever describes wrong files.

1. Record the plan: the new manifest, and the files of ours that are in the folder now.
2. Remove the old manifest, then the old files.
3. Move the new files in, then write the new manifest.
4. Remove the plan. What was staged can then go too.

A run that appends removes nothing. It moves its files in beside the old ones, and then swaps the
manifest, so there always is one. Last come the catalog files that other tools go by.

Whoever finds a plan carries it out, so a stop at any point is finished by the next run. A plan has:

    manifest    the new manifest
    waiting     the folder in which the new files wait
    early       where in that folder the files of early shards wait, by their paths in the output
    old_files   our files before the run, which may be removed
    kept        only when appending: the files that stay as they are
    replaced    only when appending: the catalog files that get new content
"""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any, cast

from trainshards import storage
from trainshards.catalog import block_checksums
from trainshards.catalog.manifest import (
    MANIFEST,
    WORK_FOLDER,
    FileEntry,
    Manifest,
    OriginEntry,
    describe_file,
    file_fault,
    files_of,
)
from trainshards.core.errors import JobError
from trainshards.sink.appending.parts import with_part
from trainshards.sink.provenance.identity import json_digest
from trainshards.sink.publishing.own_files import (
    PLAN_FILE,
    check_ours,
    listed_files,
    read_plan,
    remove_staging,
)
from trainshards.sink.target import Target
from trainshards.sink.writing import WrittenShard
from trainshards.storage.locations import Location


def publish(target: Target, draft: Manifest, shards: Iterable[WrittenShard]) -> Manifest:
    """Completes the manifest and moves the output into place. It is safe to call again."""
    output = target.output
    shards = list(shards)
    manifest = _complete(target, draft, shards)
    plan = read_plan(output)
    if plan is None or plan["manifest"] != manifest or not _can_finish(output, plan):
        plan = {"manifest": manifest, "waiting": str(target.waiting).removeprefix(f"{output}/")}
        plan["early"] = {path: place for shard in shards for path, place in shard.early.items()}
        if target.earlier:
            plan |= _plan_for_part(target, manifest)
        else:
            plan["old_files"] = check_ours(output)
        if not _can_finish(output, plan):
            raise JobError(f"Shards in {target.waiting} have gone. Run the command again.")
        work = output / WORK_FOLDER
        # The old files go once there is a plan, so the names of the new ones must be on the disk.
        places = (_place_of(plan, file["path"]) for file in _new_files(plan))
        for folder in _folders(f"{plan['waiting']}/{place}" for place in places):
            if isinstance(output, Path) and (output / folder).is_dir():
                storage.sync(output / folder)
        # From here on, any run will finish this publication.
        storage.write_json(work / PLAN_FILE, plan, scratch=work)
    _carry_out(output, plan)
    return manifest


def finish_interrupted_publish(output: Location) -> bool:
    """Carries out the plan that a stopped run has left, if it can, and says whether it did.

    If new files have been lost, the plan stays, as the proof of which files are ours.
    """
    plan = read_plan(output)
    if plan is None or not _can_finish(output, plan):
        return False
    _carry_out(output, plan)
    remove_staging(output)
    return True


def _complete(target: Target, draft: Manifest, shards: Iterable[WrittenShard]) -> Manifest:
    """Adds the shards to the draft manifest. Raises JobError if they do not hold all the rows."""
    formats = [format.name for format in target.formats]
    splits = list(draft["splits"])
    ordered = sorted(
        shards, key=lambda s: (formats.index(s.format), splits.index(s.split), s.index)
    )
    # A side file is not written if a step has dropped its columns.
    for format in dict.fromkeys([*draft["formats"], *(shard.format for shard in ordered)]):
        for split, expected in draft["splits"].items():
            rows = sum(s.rows for s in ordered if (s.format, s.split) == (format, split))
            if rows != expected["rows"]:
                raise JobError(
                    f"The {format} shards of {split} hold {rows:,} rows, not {expected['rows']:,}, "
                    "so nothing was published. Run the command again."
                )
    beside = [file for s in ordered if s.format not in draft["formats"] for file in s.files]
    own = [shard for shard in ordered if shard.format in draft["formats"]]
    origins: dict[str, list[OriginEntry]] = {}
    for shard in own:
        if shard.origins:
            beside.append(shard.origins)
            entry = OriginEntry(path=shard.origins["path"], rows=shard.rows)
            origins.setdefault(shard.split, []).append(entry)
    listed = {
        "origins": origins,
        "files": [*draft["files"], *beside, *_checksum_files(target, own)],
        "shards": [shard.entry for shard in own],
    }
    manifest = cast(Manifest, {**draft, **listed})
    if target.earlier:
        manifest = with_part(target, manifest)
    files = (*manifest["files"], *_catalog_files(target, manifest))
    manifest["files"] = list({file["path"]: file for file in files}.values())
    # The round trip makes it equal to a copy that was read from a file.
    return cast(Manifest, json.loads(json.dumps(manifest)))


def _checksum_files(target: Target, shards: list[WrittenShard]) -> Iterator[FileEntry]:
    """Writes the file with the checksums of the shards' blocks, if any shard has such."""
    shares = {path: share for shard in shards for path, share in shard.blocks.items()}
    if any(shares.values()):
        path, content = block_checksums.name_in(target.part), block_checksums.content_of(shares)
        target.save(target.waiting / path, content)
        yield describe_file(target.waiting / path, path)


def _catalog_files(target: Target, manifest: Manifest) -> Iterator[FileEntry]:
    """Writes the files in which a format lists its shards."""
    for format in target.formats:
        shards = [shard for shard in manifest["shards"] if shard["format"] == format.name]
        names: dict[str, list[str]] = {}
        for shard in shards:
            names.setdefault(shard["split"], []).append(shard["files"][0]["path"].split("/")[-1])
        for name, content in format.catalog_files(names, json_digest(shards)).items():
            path = target.folder_of(format) + name
            storage.write_json(target.waiting / path, content, scratch=target.scratch)
            yield describe_file(target.waiting / path, path)


def _plan_for_part(target: Target, manifest: Manifest) -> dict[str, list[str]]:
    """Sorts the files for the plan of an append.

    Other people's files may stay, such as a trainer's caches, unless they are in the way.
    """
    assert target.earlier
    earlier = {file["path"]: file for file in files_of(target.earlier)}
    ours, files = listed_files(target.output), files_of(manifest)
    for path in {file["path"] for file in files} - ours:
        if (target.output / path).is_file():
            raise JobError(f"{target.output / path} is not ours, and is in the way. Move it.")
    return {
        "old_files": sorted(ours - {MANIFEST}),
        "kept": [file["path"] for file in files if earlier.get(file["path"]) == file],
        "replaced": [f["path"] for f in files if earlier.get(f["path"], f) != f],
    }


def _can_finish(output: Location, plan: dict[str, Any]) -> bool:
    """Whether each new file is still waiting, or is in place already.

    A file in place is read for its checksum, since an old file may have the same name and size.
    """
    waiting, old_files = output / plan["waiting"], set(plan["old_files"])

    def is_there(file: FileEntry) -> bool:
        if (place := waiting / _place_of(plan, file["path"])).is_file():
            return not file_fault(place, file, read=False)
        # An object is stored whole or not at all.
        is_in_doubt = isinstance(output, Path) or file["path"] in old_files
        return not file_fault(output / file["path"], file, read=is_in_doubt)

    return all(storage.for_each(output, is_there, _new_files(plan)))


def _place_of(plan: dict[str, Any], path: str) -> str:
    """Says where a file waits. Each attempt at an early shard has a folder of its own."""
    return str(plan.get("early", {}).get(path, path))


def _new_files(plan: dict[str, Any]) -> list[FileEntry]:
    kept = set(plan.get("kept", ()))
    return [file for file in files_of(plan["manifest"]) if file["path"] not in kept]


def _carry_out(output: Location, plan: dict[str, Any]) -> None:
    """Does what is left of a plan. Each step is skipped or harmless if it was done before."""
    waiting, new_files = output / plan["waiting"], [file["path"] for file in _new_files(plan)]
    present, replaced = set(storage.files_under(waiting)), plan.get("replaced", [])
    is_waiting = {path for path in new_files if _place_of(plan, path) in present}

    def move(path: str) -> None:
        storage.move(waiting / _place_of(plan, path), output / path)

    def move_in(paths: list[str]) -> None:
        storage.for_each(output, move, [path for path in paths if path in is_waiting])
        if paths:
            for folder in [*_folders(paths), PurePosixPath()]:
                storage.sync(output / folder)

    if is_waiting or storage.read_json(output / MANIFEST) != plan["manifest"]:
        if "kept" not in plan:
            # The old manifest must be gone for good before any file that it lists changes.
            storage.remove(output / MANIFEST)
            storage.sync(output)
        _remove_outdated(output, plan)
        # A shard's index comes before its data, by which a trainer finds it.
        move_in([path for path in reversed(new_files) if path not in replaced])
        storage.write_json(output / MANIFEST, plan["manifest"], scratch=output / WORK_FOLDER)
        # These name the new shards, so other tools must not see them any sooner.
        move_in(replaced)
    storage.remove(output / WORK_FOLDER / PLAN_FILE)


def _remove_outdated(output: Location, plan: dict[str, Any]) -> None:
    """Removes the old files that the new manifest does not list, and their empty folders."""
    # Going by what is really there, a tampered plan cannot reach outside the folder.
    present = set(storage.files_under(output, skip=WORK_FOLDER))
    wanted = (file["path"] for file in files_of(plan["manifest"]))
    outdated = sorted(present.intersection(plan["old_files"]).difference(wanted))
    storage.for_each(output, storage.remove, [output / path for path in outdated])
    for folder in _folders(plan["old_files"]):
        storage.remove_if_empty(output / folder)


def _folders(paths: Iterable[str]) -> list[PurePosixPath]:
    """Lists all the folders that these paths lie in, the deepest first."""
    folders = {folder for path in paths for folder in PurePosixPath(path).parents[:-1]}
    return sorted(folders, reverse=True)
