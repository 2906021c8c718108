"""The lists of files that an output holds beside its shards, such as inputs.jsonl.

The launcher or a worker stages a list at any time before the layout ends. The layout takes whatever
is staged into the output, and the manifest names it. Each part has lists of its own.

The manifest itself lists the first 100 input files. Only a larger input has an inputs.jsonl.
"""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict

from trainshards import storage
from trainshards.catalog.digests import crc_of, start_of
from trainshards.catalog.manifest import Entry, Manifest, in_part
from trainshards.core.chunk import FilePiece
from trainshards.core.display import one_line
from trainshards.core.errors import DamagedFileError
from trainshards.core.notices import Notice, SkippedMember
from trainshards.inputs.plan import SKIPPED
from trainshards.sink.drops import line_of
from trainshards.sink.provenance.identity import FILES_LISTED, entry_of, input_change, input_of
from trainshards.sink.target import Target
from trainshards.storage.checksums import crc32c
from trainshards.storage.files import InputFile, for_each_file
from trainshards.storage.hub import HubPath, without_commit
from trainshards.storage.locations import Location

INPUTS, COPIES = "inputs", "copies"


def stage_list(target: Target, stem: str, entries: Iterable[Entry]) -> None:
    """Stages `stem`.jsonl, with a line for each entry. An empty list makes no file."""
    lines = bytearray()
    # A list of the lines would take kilobytes for each, which is what orjson sets aside.
    for entry in entries:
        lines += line_of(entry)
    if lines:
        target.save(target.lists / _name(stem, target.part), [lines])


def _staged_list(target: Target, stem: str) -> list[Entry]:
    path = target.lists / _name(stem, target.part)
    return _entries_in(path.read_bytes())


def _entries_in(content: bytes) -> list[Entry]:
    return list(json.loads(b"[%s]" % b",".join(content.splitlines())))


def stage_skipped_members(target: Target, notices: Iterable[Notice]) -> None:
    """Adds the skipped members of archives to the launcher's list of skipped files, each once."""
    members = [asdict(notice) for notice in notices if isinstance(notice, SkippedMember)]
    if members:
        is_begun = (target.lists / _name(SKIPPED, target.part)).is_file()
        entries = [*(_staged_list(target, SKIPPED) if is_begun else ()), *members]
        stage_list(target, SKIPPED, {entry["path"]: entry for entry in entries}.values())


def clear_lists(target: Target) -> None:
    """Removes the lists that a stopped run has staged, since the launcher makes them anew."""
    storage.remove(target.lists)


def published_list(output: Location, manifest: Manifest, stem: str, part: int) -> list[Entry]:
    """Reads a part's list, if it has one. Raises DamagedFileError if the file has changed."""
    name = _name(stem, part)
    listed = next((file for file in manifest["files"] if file["path"] == name), None)
    if listed is None:
        return []
    content = (output / name).read_bytes() if (output / name).is_file() else b""
    if crc32c(content) != int(listed["crc32c"], 16):
        raise DamagedFileError.at(str(output / name), "it is not the list that the manifest names")
    return _entries_in(content)


def _name(stem: str, part: int) -> str:
    return f"{in_part(stem, part)}.jsonl"


def stage_inputs(
    target: Target, files: Sequence[InputFile], copies: Mapping[InputFile, str]
) -> None:
    """Stages the lists of input files, which may be too long to send to the workers.

    `copies` are the files that are left out for their content, each with its original's path.
    """
    if target.identity["input"] and len(files) > FILES_LISTED:
        stage_list(target, INPUTS, map(entry_of, files))
    entries = (entry_of(file) | {"copy_of": original} for file, original in copies.items())
    stage_list(target, COPIES, entries)


def inputs_with_digests(target: Target, pieces: Iterable[FilePiece]) -> list[Entry] | None:
    """Gives the entry of each input file, with the digest that the workers have computed.

    `pieces` are joined already. A file that was not read to its end, as with `limit`, gets no
    digest. The staged list gets the digests too.
    """
    planned = target.identity["input"]
    if planned is None:
        return None
    is_long = planned["file_count"] > FILES_LISTED
    wholes = {(one.path, one.stop): one for one in pieces if not one.start}
    entries = _staged_list(target, INPUTS) if is_long else list(map(dict, planned["files"]))
    for entry in entries:
        if whole := wholes.get((entry["path"], entry["bytes"])):
            entry["crc32c"], entry["start_sha256"] = f"{whole.crc:08x}", whole.sha256
            entry["compression"] = whole.compression
    if is_long:
        stage_list(target, INPUTS, entries)
    return entries


def inputs_of(output: Location, manifest: Manifest, part: int) -> list[Entry]:
    """Gives the entries of all the files that a part was made from."""
    input = manifest["parts"][part]["input"]
    assert input
    return published_list(output, manifest, INPUTS, part) or input["files"]


def has_stamps(manifest: Manifest, part: int = 0) -> bool:
    """Whether a part records its input's stamps and digests, as releases after 0.2.0 do."""
    input = manifest["parts"][part]["input"]
    return bool(input and all("stamp" in entry for entry in input["files"]))


def is_same(file: InputFile, entry: Entry) -> bool:
    """Whether a file has the content of an entry. It is read only if it was touched or moved."""
    if file.size != entry["bytes"]:
        return False
    # A modification time proves nothing alone, since `cp -p`, `rsync` and `tar` set it.
    is_in_place = file.path == entry["path"] or bool(file.stamp)
    is_hash = isinstance(file.where, HubPath)  # which holds at any path, and in any commit
    if (is_in_place or is_hash) and (file.version, file.stamp) == (
        entry["version"],
        entry.get("stamp"),
    ):
        return True
    if "crc32c" not in entry or start_of(file).sha256 != entry["start_sha256"]:
        return False
    return crc_of(file) == int(entry["crc32c"], 16)


def change_of_input(entries: Sequence[Entry], files: Sequence[InputFile]) -> str | None:
    """Says how the files differ from an output's input, or None if they only lie elsewhere."""
    # A file on the hub is compared with the one at its path in the earlier commit.
    present = {without_commit(file.path): file.path for file in files}
    entries = [
        one | {"path": present.get(without_commit(one["path"]), one["path"])} for one in entries
    ]
    # Names can decide rows, as a file's extension decides its language.
    names = within_folder([entry["path"] for entry in entries])
    if names != within_folder([file.path for file in files]):
        return input_change(input_of(entries), input_of(list(map(entry_of, files))))
    by_file = dict(zip(files, entries, strict=True))
    changed = [file for file in files if file.size != by_file[file]["bytes"]]
    if not changed:
        are_same = for_each_file(lambda file: is_same(file, by_file[file]), files)
        changed = [file for file, same in zip(files, are_same, strict=True) if not same]
    return f"the input {one_line(changed[0].path)} was modified" if changed else None


def within_folder(paths: list[str]) -> list[str]:
    """Strips from the paths the folder that they all lie in, and any commit."""
    paths = list(map(without_commit, paths))
    folder = os.path.commonprefix(paths).rpartition("/")[0]
    return [path.removeprefix(folder) for path in paths]
