"""Which input files an output holds. A manifest lists the first, and inputs.jsonl lists all."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from trainshards.catalog.manifest import Manifest
from trainshards.core.chunk import FilePiece
from trainshards.core.display import one_line
from trainshards.inputs.digests import crc_of, joined_pieces, start_of
from trainshards.sink.provenance.identity import FILES_LISTED, entry_of, input_change, input_of
from trainshards.sink.provenance.side_files import Entry, published_list, stage_list, staged_list
from trainshards.sink.target import Target
from trainshards.storage.files import InputFile, for_each_file
from trainshards.storage.locations import Location

INPUTS, COPIES = "inputs", "copies"


def stage_inputs(
    target: Target, files: Sequence[InputFile], copies: Mapping[InputFile, str]
) -> None:
    """Stages the lists, which may be too long to send to the workers.

    `copies` are the files that are left out for their content, each with its original's path.
    """
    if target.identity["input"] and len(files) > FILES_LISTED:
        stage_list(target, INPUTS, map(entry_of, files))
    entries = (entry_of(file) | {"copy_of": original} for file, original in copies.items())
    stage_list(target, COPIES, entries)


def input_with_digests(target: Target, pieces: Iterable[FilePiece]) -> dict[str, Any] | None:
    """The manifest's `input`, once the workers have digested the files. Updates the staged list."""
    planned = target.identity["input"]
    if planned is None:
        return None
    is_long = planned["file_count"] > FILES_LISTED
    wholes = {(one.path, one.start, one.stop): one for one in joined_pieces(pieces)}
    entries = []
    for entry in staged_list(target, INPUTS) if is_long else planned["files"]:
        if whole := wholes.get((entry["path"], 0, entry["bytes"])):
            entry = entry | _digest(whole.crc, whole.sha256, whole.compression)
        entries.append(entry)
    if is_long:
        stage_list(target, INPUTS, entries)
    return input_of(entries)


def digested(file: InputFile) -> Entry:
    """A file's entry with its digest, for which the file is read here and now."""
    return entry_of(file) | _digest(crc_of(file), *start_of(file))


def inputs_of(output: Location, manifest: Manifest, part: int) -> list[Entry]:
    """The entries of the files that a part was made from."""
    input = manifest["parts"][part]["input"]
    assert input
    return published_list(output, manifest, INPUTS, part) or input["files"]


def has_stamps(manifest: Manifest, part: int = 0) -> bool:
    """Whether a part is from a release that records enough to tell that it is up to date."""
    input = manifest["parts"][part]["input"]
    return bool(input and all("stamp" in entry for entry in input["files"]))


def is_same(file: InputFile, entry: Entry) -> bool:
    """Whether a file has the content of an entry. It is read only if it was touched or moved."""
    if file.size != entry["bytes"]:
        return False
    # A modification time proves nothing alone, since `cp -p`, `rsync` and `tar` set it.
    is_in_place = file.path == entry["path"] or bool(file.stamp)
    if is_in_place and (file.version, file.stamp) == (entry["version"], entry.get("stamp")):
        return True
    if "crc32c" not in entry or start_of(file).sha256 != entry["start_sha256"]:
        return False
    return crc_of(file) == int(entry["crc32c"], 16)


def change_of_input(entries: Sequence[Entry], files: Sequence[InputFile]) -> str | None:
    """Says how the files differ from those of an output, unless they only lie elsewhere."""
    # Names can decide rows, as a file's extension decides its language.
    names = _within_folder([entry["path"] for entry in entries])
    if names != _within_folder([file.path for file in files]):
        return input_change(input_of(entries), input_of(list(map(entry_of, files))))
    by_file = dict(zip(files, entries, strict=True))
    changed = [file for file in files if file.size != by_file[file]["bytes"]]
    if not changed:
        are_same = for_each_file(lambda file: is_same(file, by_file[file]), files)
        changed = [file for file, same in zip(files, are_same, strict=True) if not same]
    return f"the input {one_line(changed[0].path)} was modified" if changed else None


def _within_folder(paths: list[str]) -> list[str]:
    folder = os.path.commonprefix(paths).rpartition("/")[0]
    return [path.removeprefix(folder) for path in paths]


def _digest(crc: int, sha256: str, compression: str | None) -> Entry:
    return {"crc32c": f"{crc:08x}", "start_sha256": sha256, "compression": compression}
