"""Decides, before a run, what the output folder's present state means for it.

a plan to publish        is carried out first          lock_and_recover
this run's output        is left as it is              up_to_date
another run's output     is refused, or replaced       check_may_write
this run's staged work   is resumed                    prepare_staging
another's staged work    goes once this run succeeds   prepare_staging
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

from trainshards import storage
from trainshards.catalog.manifest import (
    DROPPED,
    MANIFEST,
    REJECTS,
    WORK_FOLDER,
    FileEntry,
    Identity,
    Manifest,
    file_fault,
    files_of,
    links_out,
    read_manifest,
)
from trainshards.core.errors import DamagedFileError, JobError
from trainshards.ops.text_checks import check_unknown
from trainshards.ops.validation import BY_PLACE, VALIDATION
from trainshards.sink.appending.parts import other_settings
from trainshards.sink.drop_limit import check_drops
from trainshards.sink.provenance.file_lists import change_of_input, has_stamps, inputs_of
from trainshards.sink.provenance.identity import differences, input_change, settings_for_readers
from trainshards.sink.provenance.opened_files import changes_since, changes_since_staging
from trainshards.sink.provenance.recipe import check_digests, with_files
from trainshards.sink.publishing.lock import locked
from trainshards.sink.publishing.own_files import check_ours, remove_staging
from trainshards.sink.publishing.publish import finish_interrupted_publish
from trainshards.sink.rejects import check_rejects
from trainshards.sink.target import CHUNKS, KEYS, OWNER, SOURCES_DIGEST, Target
from trainshards.storage.files import InputFile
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
    if links_out(output, WORK_FOLDER):
        raise JobError(
            f"{output / WORK_FOLDER} is a link, and a run empties that folder. Remove the link."
        )
    if not held.enter_context(locked(output)):
        notify(f"{output} cannot be locked. Make sure that no other run writes to it.")
    has_finished = finish_interrupted_publish(output)
    if has_finished:
        notify("Finished publishing what an earlier run had written.")
    return has_finished


def up_to_date(target: Target, files: Sequence[InputFile]) -> Manifest | None:
    """Returns the manifest, if the folder already holds the rows that `files` would give."""
    if _must_run_again(target):
        return None
    manifest = read_manifest(target.output)
    if manifest is None or _changes(manifest, target, files) or _first_fault(target, manifest):
        return None
    if digests := target.command.from_recipe.digests:
        assert target.command.recipe
        entries = inputs_of(target.output, manifest, 0)
        check_digests(digests, with_files(target.command.recipe, entries)["digests"])
    # The thresholds do not change the bytes, so they are no part of the fingerprint.
    allowed = target.permissions.max_reject_fraction
    check_rejects(manifest["counts"], manifest["reject_reasons"], allowed, target.output / REJECTS)
    drops = target.output / f"{DROPPED}.jsonl"
    check_drops(manifest["funnel"], target.permissions.max_drop_fraction, drops)
    check_unknown(manifest["counts"], target.permissions.max_unknown_fraction)
    return manifest


def has_stale_settings(target: Target, manifest: Manifest) -> bool:
    """Whether an option changed that is only recorded, for the loaders to go by."""
    return settings_for_readers(manifest, target.identity, target.command) != manifest["settings"]


def record_settings(target: Target, manifest: Manifest) -> Manifest:
    """Writes the new settings into an up-to-date output's manifest, and leaves its files alone."""
    settings = settings_for_readers(manifest, target.identity, target.command)
    fresh: Manifest = {**manifest, "settings": settings}
    storage.write_json(target.output / MANIFEST, fresh, scratch=target.output / WORK_FOLDER)
    return fresh


def remove_leftovers(target: Target) -> None:
    """Clears what a stop just after publishing left. Another command's unfinished work stays."""
    unfinished = [path.parent.name for path in _other_identities(target)]
    remove_staging(target.output, keep=unfinished)


def check_may_write(target: Target, files: Sequence[InputFile], notify: Notify) -> None:
    """Raises if the folder holds other people's files, or an output that must stay."""
    check_ours(target.output)
    manifest = read_manifest(target.output)
    if manifest is None:
        return
    owner = target.command.from_recipe.owner
    is_own = owner is not None and manifest["settings"].get(OWNER) == owner
    if is_own and (changes := _changes(manifest, target, files)):
        notify(target.with_flags(f"Making {target.output} again, since {changes[0]}."))
    if target.permissions.overwrite or is_own:
        if _moves_records(manifest, target, files):
            notify(target.with_flags(_RECORDS_MOVE.format(target.output)))
    elif changes := _changes(manifest, target, files):
        remedy = "Pass `overwrite=True` to replace it, or choose another output folder."
        if target.identity["input"] and not other_settings(manifest, target):
            remedy += " `append=True` adds the files that it lacks."
        lines = (f"  {change}" for change in changes)
        raise JobError("\n".join([f"{target.output} holds another output:", *lines, remedy]))
    elif fault := _first_fault(target, manifest):
        notify(f"In {target.output}, {fault}. Making the output again.")


def _changes(old: Manifest, target: Target, files: Sequence[InputFile]) -> list[str]:
    """Lists why a finished output is not the one that this run would write. Empty if it is.

    Fingerprints that differ do not settle it, since they cover the input's paths and stamps. The
    files may only have been moved or touched, which their digests show.
    """
    new = target.identity
    # A source's new files may give the same shards, and yet other origins and another recipe.
    if (digest := new["settings"].get(SOURCES_DIGEST)) and digest != old["settings"].get(
        SOURCES_DIGEST
    ):
        return [*differences(old, new, target.command), "its sources have changed"]
    if new["fingerprint"] and old["fingerprint"] == new["fingerprint"]:
        return changes_since(old, target)
    changes = differences(old, new, target.command)
    if len(old["parts"]) > 1:
        return [f"it was made in {len(old['parts'])} parts", *changes]
    if not (old["pipeline"] and new["pipeline"]):
        return changes
    if not has_stamps(old):
        return [*changes, "an earlier release made it, and recorded no digests of its input"]
    if not changes and old["pipeline"] != new["pipeline"]:
        changes.append("its steps were set up otherwise")
    changes += changes_since(old, target)
    return [*changes, *filter(None, [_input_change(old, target, files)])]


def _input_change(old: Manifest, target: Target, files: Sequence[InputFile]) -> str | None:
    try:
        return change_of_input(inputs_of(target.output, old, 0), files)
    except DamagedFileError:
        return "its list of input files is missing or damaged"


def check_is_whole(target: Target) -> None:
    """Raises JobError if a file of the output that a run appends to is missing or cut."""
    assert target.earlier
    if fault := _first_fault(target, target.earlier):
        raise JobError(
            f"In {target.output}, {fault}, so nothing was appended.\n"
            "Restore that file, or make the output again with `overwrite=True`."
        )


def _moves_records(old: Manifest, target: Target, files: Sequence[InputFile]) -> bool:
    """Whether replacing the output may move records between train and validation.

    That happens if they are split by their place, which depends on the other input files.
    """
    steps = (step["settings"] for path in target.identity["pipeline"] or () for step in path)
    is_by_place = any(one.get("fraction") and one.get("by") == BY_PLACE for one in steps)
    if not (is_by_place and old["input"] and VALIDATION in old["splits"]):
        return False
    return len(old["parts"]) > 1 or bool(_input_change(old, target, files))


def drop_stale_staging(target: Target, notify: Notify) -> None:
    """Removes the staged work under this fingerprint, if a user's code may now give other rows."""
    if not (target.has_user_code and target.staging.is_dir()):
        return
    if _must_run_again(target):
        cause = "`overwrite` runs your steps again"
    elif changes := changes_since_staging(target):
        cause = changes[0]
    else:
        return
    notify(target.with_flags(f"Not using unfinished work, since {cause}."))
    # The journal goes last, so that a stop here leaves no chunk without it.
    for entry in sorted(storage.children(target.staging), key=lambda one: one == target.journal):
        storage.remove(entry)


def _must_run_again(target: Target) -> bool:
    """Whether `overwrite` asks for a user's steps to run, although nothing known has changed.

    Such code may depend on what nothing records, such as the environment or a server.
    """
    return target.has_user_code and target.permissions.overwrite


def prepare_staging(target: Target, notify: Notify) -> bool:
    """Notes in the staging folder which run it is for, and says whether it has chunks already."""
    for other in _other_identities(target):
        if _has_chunks(other.parent) and (identity := storage.read_json(other)):
            cause = _why_unused(identity, target)
            notify(f"Not using unfinished work, since {cause}. It goes when this run succeeds.")
    storage.remove(target.scratch)
    storage.write_json(target.staging / _IDENTITY_FILE, target.identity, scratch=target.scratch)
    has_chunks = _has_chunks(target.staging)
    if has_chunks:
        notify("Resuming from the chunks that an earlier run staged.")
    return has_chunks


def _has_chunks(staging: Location) -> bool:
    return any((staging / name).is_dir() for name in (CHUNKS, KEYS))


def _why_unused(old: Identity, target: Target) -> str:
    """Says how the run that left some unfinished work differs from this one."""
    new = target.identity
    changes = differences(old, new, target.command)
    if old["input"] and new["input"] and old["input"] != new["input"]:
        changes.append(input_change(old["input"], new["input"]))
    return "; ".join(changes) or f"beam-jobs {old['version']} made it"


def _other_identities(target: Target) -> list[Location]:
    """Finds the identity file of each other run that has left unfinished work."""
    runs = storage.children(target.output / WORK_FOLDER)
    # The run that made the earlier output has finished, whatever it left.
    finished = target.earlier and target.earlier["fingerprint"]
    others = (run for run in runs if run != target.staging and run.name.split("-")[0] != finished)
    found = (run / _IDENTITY_FILE for run in sorted(others, key=str))
    return [path for path in found if path.is_file()]


def _first_fault(target: Target, manifest: Manifest) -> str | None:
    """Describes the first file that does not match the manifest, if there is one.

    It compares sizes. Only a run that may overwrite also reads the files for their checksums.
    """

    def fault_of(file: FileEntry) -> str | None:
        fault = file_fault(target.output / file["path"], file, read=target.permissions.overwrite)
        return fault and f"{file['path']} {fault}"

    return next(filter(None, storage.for_each(target.output, fault_of, files_of(manifest))), None)
