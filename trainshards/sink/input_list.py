"""Which input files an output holds. A manifest lists the first, and a file beside it lists all."""

import json
import os
import re
from collections.abc import Sequence
from typing import Any

from trainshards import storage
from trainshards.catalog.manifest import Manifest, in_part
from trainshards.catalog.outputs import Output
from trainshards.core.errors import DamagedFileError, JobError
from trainshards.sink.identity import FILES_LISTED, entries_of, json_digest
from trainshards.sink.target import Target
from trainshards.storage.files import InputFile
from trainshards.storage.listing import Held

_STAGED = "inputs"
_COMPRESSED = re.compile(r"\.(gz|zstd?|bz2|xz)$")
_REPEATED = (
    "Nothing was appended, since {} seems to be {}, which the output holds, only {}.\n"
    "Leave it out of the input. If its records are new, {}."
)
_LIKELY_REPEATED = (
    "Warning: {} is new, and looks like {}, which the output holds. If it is a copy, its records "
    "will be in the output twice."
)


def stage_input_list(target: Target, files: Sequence[InputFile]) -> None:
    """A list may be too long to send to the workers."""
    if target.identity["input"] and len(files) > FILES_LISTED:
        lines = (f"{json.dumps(entry)}\n".encode() for entry in entries_of(files))
        target.save(target.staging / _STAGED / _name_of_list(target.part), lines)


def take_input_lists(target: Target) -> list[str]:
    """Has the staged lists wait with the shards, and returns their paths in the output."""
    names = list(storage.files_under(target.staging / _STAGED))
    for name in names:
        content = (target.staging / _STAGED / name).read_bytes()
        target.save(target.waiting / name, [content])
    return names


def held_files(output: Output) -> Held:
    """Those of all parts."""
    held: dict[str, tuple[int, str]] = {}
    for number, part in enumerate(output.manifest["parts"]):
        if (input := part["input"]) is None:
            raise JobError(
                f"Nothing tells what {output.folder} is made from, so it cannot be appended to."
            )
        if _has_list(output.manifest, number):
            entries = _listed_in(output, _name_of_list(number), input["fingerprint"])
        elif input["file_count"] > len(input["files"]):
            raise JobError(
                f"{output.folder} does not list all its input files, so it cannot be appended to."
            )
        else:
            entries = input["files"]
        held |= {entry["path"]: (entry["bytes"], entry["version"]) for entry in entries}
    return held


def check_for_repeats(held: Held, new: Sequence[InputFile]) -> list[str]:
    """A part cannot be taken back, so it raises JobError for an old file under a new path.

    Gives a warning where that is only likely.
    """
    by_unpacked_path = {_COMPRESSED.sub("", path): path for path in held}
    by_facts = {facts: path for path, facts in held.items()}
    by_name = {(os.path.basename(path), size): path for path, (size, _) in held.items()}
    warnings = []
    for file in new:
        twin = by_facts.get((file.size, file.version))
        is_gone = twin and not os.path.exists(twin)
        if is_gone and twin and os.path.basename(twin) == file.name:
            raise JobError(_REPEATED.format(file.path, twin, "moved", "touch it"))
        if old := by_unpacked_path.get(_COMPRESSED.sub("", file.path)):
            raise JobError(_REPEATED.format(file.path, old, "compressed or unpacked", "rename it"))
        old = by_name.get((file.name, file.size)) or twin
        if old and not os.path.exists(old):
            warnings.append(_LIKELY_REPEATED.format(file.path, old))
    return warnings[:1]


def _name_of_list(part: int) -> str:
    return f"{in_part('inputs', part)}.jsonl"


def _has_list(manifest: Manifest, part: int) -> bool:
    return any(file["path"] == _name_of_list(part) for file in manifest["files"])


def _listed_in(output: Output, path: str, fingerprint: str) -> list[dict[str, Any]]:
    location = output.folder / path
    try:
        entries = list(map(json.loads, location.read_bytes().splitlines()))
    except (FileNotFoundError, ValueError):
        entries = []
    if json_digest(entries) != fingerprint:
        raise DamagedFileError.at(str(location), "it is not the list that the manifest describes")
    return entries
