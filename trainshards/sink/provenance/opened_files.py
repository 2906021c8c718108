"""The files that a user's steps have read, which decide the rows as much as the input does.

They are known only once the steps have run, so they are no part of the fingerprint. The workers
note them in the staging folder, the output lists them in opened.jsonl, and the next run compares.
"""

import itertools
import os
from collections.abc import Iterable, Sequence

from trainshards import storage
from trainshards.catalog.manifest import Entry, Manifest
from trainshards.core.errors import DamagedFileError, JobError
from trainshards.ops.user.journal import UNKNOWN, entry_of, has_changed, is_written, save_entries
from trainshards.ops.user.watch import FOLDER, WRITTEN, Use
from trainshards.sink.provenance.file_lists import has_stamps, published_list, stage_list
from trainshards.sink.target import Target
from trainshards.storage.files import InputFile
from trainshards.storage.listing import is_within

OPENED = "opened"


def changes_since(manifest: Manifest, target: Target) -> list[str]:
    """Names a file that the output's steps have read and that has changed, if there is one."""
    parts = range(len(manifest["parts"]))
    try:
        lists = [published_list(target.output, manifest, OPENED, part) for part in parts]
    except DamagedFileError:
        return ["its list of the files that the steps read is missing or damaged"]
    return _first_change(itertools.chain(*lists))


def changes_since_staging(target: Target) -> list[str]:
    """Names a file that was read for the staged chunks and has changed, if there is one."""
    return _first_change(_noted(target)[0])


def note_uses(target: Target, uses: Iterable[Use], inputs: Sequence[InputFile]) -> None:
    """Notes the files that the launcher used. The input is left out, since it has its own list."""
    paths = {file.path for file in inputs}
    folders = {os.path.dirname(path) for path in paths}
    for folder in list(folders):
        while folder != os.path.dirname(folder):
            folder = os.path.dirname(folder)
            folders.add(folder)
    others = (
        use
        for use in dict.fromkeys(uses)
        if use.location not in (folders if use.kind == FOLDER else paths)
    )
    save_entries(target.journal, target.scratch, list(map(entry_of, others)))


def stage_opened_files(target: Target) -> None:
    """Stages opened.jsonl. Raises JobError if the rows come from two states of one file."""
    entries: dict[tuple[str, str], Entry] = {}
    read, written = _noted(target)
    written_into = set(map(os.path.dirname, written))
    for entry in sorted(read, key=lambda one: (one["path"], one["kind"], str(one))):
        first = entries.setdefault((entry["path"], entry["kind"]), entry)
        if first["content"] == entry["content"]:
            continue
        if os.path.abspath(entry["path"]) in written_into:  # a step has changed the listing itself
            first["content"] = UNKNOWN
        else:
            raise JobError(
                f"{entry['path']}, which a step reads, changed while the job was running, so "
                "nothing was published.\nRun the command again."
            )
    # 0.2.0 did not record these files, so nothing shows that the parts follow the same rules.
    if entries and target.earlier and not has_stamps(target.earlier):
        raise JobError(
            f"Nothing was appended, since a step reads {min(entries)[0]}, and {target.output} does "
            "not record what that file held.\nMake the output again with `overwrite=True`."
        )
    stage_list(target, OPENED, entries.values())


def _noted(target: Target) -> tuple[list[Entry], set[str]]:
    """Gives the entries of what the steps read, and the paths that they wrote.

    What a step has written itself, such as a log or a temporary file, does not count as read.
    """
    lists = storage.for_each(target.output, storage.read_json, storage.children(target.journal))
    entries = list(itertools.chain(*lists))
    written = {entry["path"] for entry in entries if entry["kind"] == WRITTEN}
    others = (entry for entry in entries if not is_written(entry["path"], written))
    return [entry for entry in others if not is_within(entry["path"], str(target.output))], written


def _first_change(entries: Iterable[Entry]) -> list[str]:
    changed = itertools.islice(filter(has_changed, entries), 1)
    return [f"{entry['path']}, which a step reads, has changed" for entry in changed]
