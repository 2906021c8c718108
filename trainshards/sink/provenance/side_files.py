"""The lists that an output holds beside its shards, such as inputs.jsonl.

The launcher or a worker stages a list at any time before the layout ends. The layout then takes
whatever is staged into the output, and the manifest lists it. Each part has lists of its own.
"""

import json
from collections.abc import Iterable
from typing import Any

from trainshards import storage
from trainshards.catalog.manifest import Manifest, in_part
from trainshards.core.errors import DamagedFileError
from trainshards.inputs.skipped import SKIPPED
from trainshards.sink.target import Target
from trainshards.storage.checksums import crc32c
from trainshards.storage.locations import Location

Entry = dict[str, Any]

_STAGED = "lists"


def stage_list(target: Target, stem: str, entries: Iterable[Entry]) -> None:
    """Stages `stem`.jsonl, with a line for each entry. An empty list makes no file."""
    path = target.staging / _STAGED / _name(stem, target.part)
    if lines := [f"{json.dumps(entry)}\n".encode() for entry in entries]:
        target.save(path, lines)


def staged_list(target: Target, stem: str) -> list[Entry]:
    """The entries that `stage_list` was last given."""
    path = target.staging / _STAGED / _name(stem, target.part)
    return list(map(json.loads, path.read_bytes().splitlines()))


def stage_skipped_members(target: Target, members: list[Entry]) -> None:
    """Adds to the launcher's list of skipped files. It may run twice, and adds them once."""
    if members:
        is_begun = (target.staging / _STAGED / _name(SKIPPED, target.part)).is_file()
        entries = [*(staged_list(target, SKIPPED) if is_begun else ()), *members]
        stage_list(target, SKIPPED, {entry["path"]: entry for entry in entries}.values())


def clear_lists(target: Target) -> None:
    """Removes those of a run that was stopped, since the launcher makes them anew."""
    storage.remove(target.staging / _STAGED)


def take_lists(target: Target) -> list[str]:
    """Has the staged lists wait with the shards, and returns their paths in the output."""
    names = list(storage.files_under(target.staging / _STAGED))
    for name in names:
        content = (target.staging / _STAGED / name).read_bytes()
        target.save(target.waiting / name, [content])
    return names


def published_list(output: Location, manifest: Manifest, stem: str, part: int) -> list[Entry]:
    """The entries of a part's list, if it has one. Raises DamagedFileError if that has changed."""
    name = _name(stem, part)
    listed = next((file for file in manifest["files"] if file["path"] == name), None)
    if listed is None:
        return []
    content = (output / name).read_bytes() if (output / name).is_file() else b""
    if crc32c(content) != int(listed["crc32c"], 16):
        raise DamagedFileError.at(str(output / name), "it is not the list that the manifest names")
    return list(map(json.loads, content.splitlines()))


def _name(stem: str, part: int) -> str:
    return f"{in_part(stem, part)}.jsonl"
