"""Decides, before a run, what the output folder's present state means for it."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import cast

from trainshards import storage
from trainshards.catalog.manifest import (
    MANIFEST,
    REJECTS,
    WORK_FOLDER,
    FileEntry,
    Manifest,
    file_fault,
    files_of,
    read_manifest,
)
from trainshards.core.errors import JobError
from trainshards.ops.validation import BY_PLACE, VALIDATION
from trainshards.sink.appending import other_settings
from trainshards.sink.identity import differences, settings_for_readers
from trainshards.sink.lock import locked
from trainshards.sink.own_files import check_ours
from trainshards.sink.publish import finish_interrupted_publish
from trainshards.sink.rejects import check_rejects
from trainshards.sink.sweep import remove_staging
from trainshards.sink.target import CHUNKS, Target
from trainshards.storage.locations import Location

Notify = Callable[[str], None]

_IDENTITY_FILE = "identity.json"
_RECORDS_MOVE = (
    "Warning: the input of {} has changed, and records are split by their place in it, so old "
    "validation records can move into train. `append=True` keeps each where it is, and with "
    "`split_by=content` none moves again."
)


def lock_and_recover(output: Location, held: ExitStack, notify: Notify) -> bool:
    """Locks the folder until `held` closes, and finishes any publication that was interrupted.

    Returns whether there was one.
    """
    if not held.enter_context(locked(output)):
        notify(f"{output} cannot be locked. Make sure that no other run writes to it.")
    if has_finished := finish_interrupted_publish(output):
        notify("Finished publishing what an earlier run had written.")
    return has_finished


def up_to_date(target: Target) -> Manifest | None:
    """Returns the manifest, if the folder already holds the rows that this run would write."""
    manifest = _same_run(target)
    if manifest is None or _first_fault(target, manifest):
        return None
    # The threshold does not change the bytes, so it is no part of the fingerprint.
    allowed = target.permissions.max_reject_fraction
    check_rejects(manifest["counts"], manifest["reject_reasons"], allowed, target.output / REJECTS)
    return manifest


def has_stale_settings(target: Target, manifest: Manifest) -> bool:
    """Whether an option changed that is only recorded, for the loaders to go by."""
    return settings_for_readers(manifest, target.identity, target.command) != manifest["settings"]


def record_settings(target: Target, manifest: Manifest) -> Manifest:
    """Replaces the manifest of an output that is up to date, and leaves its files alone."""
    settings = settings_for_readers(manifest, target.identity, target.command)
    fresh = cast(Manifest, {**manifest, **target.identity, "settings": settings})
    fresh["version"] = manifest["version"]
    storage.write_json(target.output / MANIFEST, fresh, scratch=target.output / WORK_FOLDER)
    return fresh


def remove_leftovers(target: Target) -> None:
    """Clears what a stop just after publishing left. Another command's unfinished work stays."""
    unfinished = [path.parent.name for path in _other_identities(target)]
    remove_staging(target.output, keep=unfinished)


def check_may_write(target: Target, notify: Notify) -> None:
    """Raises if the folder holds other people's files, or an output that must stay."""
    check_ours(target.output)
    manifest = read_manifest(target.output)
    if manifest is None:
        return
    if _same_run(target):
        fault = _first_fault(target, manifest)
        notify(f"In {target.output}, {fault}. Making the output again.")
    elif not target.permissions.overwrite:
        changes = [
            f"  {change}" for change in differences(manifest, target.identity, target.command)
        ]
        if len(manifest["parts"]) > 1:
            changes.insert(0, f"  it was made in {len(manifest['parts'])} parts")
        remedy = "Pass `overwrite=True` to replace it, or choose another output folder."
        if target.identity["input"] and not other_settings(manifest, target):
            remedy += " `append=True` adds the files that it lacks."
        raise JobError("\n".join([f"{target.output} holds another output:", *changes, remedy]))
    elif _moves_records(manifest, target):
        notify(target.with_flags(_RECORDS_MOVE.format(target.output)))


def check_is_whole(target: Target) -> None:
    """Raises JobError if a file of the output that a run appends to is missing or cut."""
    assert target.earlier
    if fault := _first_fault(target, target.earlier):
        raise JobError(
            f"In {target.output}, {fault}, so nothing was appended.\n"
            "Restore that file, or make the output again with `overwrite=True`."
        )


def _moves_records(old: Manifest, target: Target) -> bool:
    """A record's place depends on the other files, and on how the input is cut."""
    steps = (step["settings"] for path in target.identity["pipeline"] or () for step in path)
    is_by_place = any(one.get("fraction") and one.get("by") == BY_PLACE for one in steps)
    has_other_input = old["input"] != target.identity["input"]
    return is_by_place and has_other_input and VALIDATION in old["splits"]


def prepare_staging(target: Target, notify: Notify) -> bool:
    """Notes which run it is for. Returns whether an earlier run staged chunks there."""
    for other in _other_identities(target):
        if (other.parent / CHUNKS).is_dir() and (identity := storage.read_json(other)):
            changes = "; ".join(differences(identity, target.identity, target.command))
            cause = changes or f"beam-jobs {identity['version']} made it"
            notify(f"Not using unfinished work, since {cause}. It goes when this run succeeds.")
    storage.remove(target.scratch)
    storage.write_json(target.staging / _IDENTITY_FILE, target.identity, scratch=target.scratch)
    if has_chunks := target.chunks.is_dir():
        notify("Resuming from the chunks that an earlier run staged.")
    return has_chunks


def _other_identities(target: Target) -> list[Location]:
    runs = storage.children(target.output / WORK_FOLDER)
    # The run that made the earlier output has finished, whatever it left.
    finished = target.earlier and target.earlier["fingerprint"]
    others = (run for run in runs if run != target.staging and run.name.split("-")[0] != finished)
    found = (run / _IDENTITY_FILE for run in sorted(others, key=str))
    return [path for path in found if path.is_file()]


def _same_run(target: Target) -> Manifest | None:
    manifest = read_manifest(target.output)
    fingerprint = target.identity["fingerprint"]
    return manifest if manifest and fingerprint and manifest["fingerprint"] == fingerprint else None


def _first_fault(target: Target, manifest: Manifest) -> str | None:
    """Sizes are compared, and checksums too where the run may overwrite."""

    def fault_of(file: FileEntry) -> str | None:
        fault = file_fault(target.output / file["path"], file, read=target.permissions.overwrite)
        return fault and f"{file['path']} {fault}"

    return next(filter(None, storage.for_each(target.output, fault_of, files_of(manifest))), None)
