"""Decides, before a run, what the output folder's present state means for it."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from trainshards import storage
from trainshards.catalog.manifest import (
    REJECTS,
    WORK_FOLDER,
    FileEntry,
    Manifest,
    file_fault,
    files_of,
    read_manifest,
)
from trainshards.core.errors import JobError
from trainshards.core.keys import is_whole
from trainshards.inputs.plan import ReadTask
from trainshards.sink.identity import differences
from trainshards.sink.own_files import check_ours
from trainshards.sink.publish import remove_staging
from trainshards.sink.rejects import check_rejects
from trainshards.sink.staging import Receipt, sound_receipt, staged_names
from trainshards.sink.target import Target
from trainshards.storage.locations import Location

Notify = Callable[[str], None]

_IDENTITY_FILE = "identity.json"


@dataclass(frozen=True)
class Remainder:
    """What an earlier run staged, and what is left to read."""

    kept: list[Receipt]
    tasks: list[ReadTask]


def up_to_date(target: Target, *, read_files: bool) -> Manifest | None:
    """Returns the manifest, if the folder already holds what this run would write."""
    manifest = _same_run(target)
    if manifest is None or _first_fault(target, manifest, read_files):
        return None
    # The threshold does not change the bytes, so it is no part of the fingerprint.
    rejects = target.output / REJECTS
    check_rejects(
        manifest["counts"], manifest["reject_reasons"], target.max_reject_fraction, rejects
    )
    return manifest


def remove_leftovers(target: Target) -> None:
    """Clears what a stop just after publishing left. Another command's unfinished work stays."""
    unfinished = [path.parent.name for path in _other_identities(target)]
    remove_staging(target.output, keep=unfinished)


def check_may_write(target: Target, *, overwrite: bool, notify: Notify) -> None:
    check_ours(target.output)
    manifest = read_manifest(target.output)
    if manifest is None:
        return
    if _same_run(target):
        fault = _first_fault(target, manifest, overwrite)
        notify(f"In {target.output}, {fault}. Making the output again.")
    elif not overwrite:
        changes = [f"  {change}" for change in differences(manifest, target.identity)]
        option = "--overwrite" if target.identity["fingerprint"] else "overwrite=True"
        remedy = f"Pass {option} to replace it, or choose another output folder."
        raise JobError("\n".join([f"{target.output} holds another output:", *changes, remedy]))


def find_remainder(target: Target, tasks: list[ReadTask], notify: Notify) -> Remainder:
    """Prepares the staging folder, and keeps every sound chunk that is in it."""
    for other in _other_identities(target):
        if identity := storage.read_json(other):
            changes = "; ".join(differences(identity, target.identity))
            notify(f"Not using unfinished work, since {changes}. It goes when this run succeeds.")
    storage.remove(target.scratch)
    storage.write_json(target.staging / _IDENTITY_FILE, target.identity, scratch=target.scratch)

    names = staged_names(target)
    if not names:
        return Remainder([], tasks)
    notify(f"Checking {len(names):,} chunks that an earlier run staged.")
    sound = list(filter(None, storage.in_threads(lambda name: sound_receipt(target, name), names)))
    kept = _whole_parts(sound)
    remainder = Remainder(kept, _unfinished(tasks, kept))
    records = sum(receipt.counts["records_read"] for receipt in kept)
    damaged = f" {len(names) - len(sound):,} damaged will be made again." * (
        len(sound) < len(names)
    )
    notify(
        f"Resuming: kept {len(kept):,} chunks with {records:,} records, and "
        f"{len(remainder.tasks):,} of {len(tasks):,} input splits are left.{damaged}"
    )
    return remainder


def _other_identities(target: Target) -> list[Location]:
    runs = storage.children(target.output / WORK_FOLDER)
    found = (run / _IDENTITY_FILE for run in sorted(runs, key=str) if run != target.staging)
    return [path for path in found if path.is_file()]


def _whole_parts(receipts: list[Receipt]) -> list[Receipt]:
    """A reader's part is made again as a whole if any of its pieces is missing."""
    by_part = _by_path({receipt.key: receipt for receipt in receipts}.values(), depth=2)
    whole = (part for part in by_part.values() if is_whole([piece.key for piece in part], 2))
    return [receipt for part in whole for receipt in part]


def _unfinished(tasks: list[ReadTask], kept: list[Receipt]) -> list[ReadTask]:
    by_split = _by_path(kept, depth=1)
    keys = {task.index: [receipt.key for receipt in by_split[task.index,]] for task in tasks}
    return [
        replace(task, skip_parts=frozenset(key.path[1] for key in keys[task.index]))
        for task in tasks
        if not is_whole(keys[task.index], 1)
    ]


def _by_path(receipts: Iterable[Receipt], depth: int) -> dict[tuple[int, ...], list[Receipt]]:
    groups = defaultdict(list)
    for receipt in sorted(receipts, key=lambda receipt: receipt.key):
        groups[receipt.key.path[:depth]].append(receipt)
    return groups


def _same_run(target: Target) -> Manifest | None:
    manifest, fingerprint = read_manifest(target.output), target.identity["fingerprint"]
    return manifest if manifest and fingerprint and manifest["fingerprint"] == fingerprint else None


def _first_fault(target: Target, manifest: Manifest, read: bool) -> str | None:
    def fault_of(file: FileEntry) -> str | None:
        fault = file_fault(target.output / file["path"], file, read=read)
        return fault and f"{file['path']} {fault}"

    return next(filter(None, storage.for_each(target.output, fault_of, files_of(manifest))), None)
