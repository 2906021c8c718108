"""Tells which of the files that a run is to append are in the output already.

A part cannot be taken back. So a file that is neither surely old nor surely new is an error.
"""

import functools
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from trainshards.catalog.manifest import Manifest
from trainshards.core.display import one_line
from trainshards.core.errors import JobError
from trainshards.inputs.copies import Found, are_of_one_output
from trainshards.inputs.digests import START_BYTES, crc_of_first, start_of, unpacked_digest
from trainshards.sink.provenance.identity import entry_of
from trainshards.sink.provenance.input_list import COPIES, digested, inputs_of, is_same
from trainshards.sink.provenance.side_files import Entry, published_list
from trainshards.storage.files import InputFile, for_each_file
from trainshards.storage.locations import Location, locate
from trainshards.storage.signatures import COMPRESSED_SUFFIX

_LEAVE_OUT = "Leave it out of the input, or make the output again with `overwrite=True`."


class HeldFiles:
    """The input files of all the parts of an output, and the copies of them that runs have met."""

    def __init__(self, output: Location, manifest: Manifest) -> None:
        self._by_path: dict[str, Entry] = {}
        self._copies: dict[str, Entry] = {}
        self._written: dict[str, int] = {}
        for number, part in enumerate(manifest["parts"]):
            entries = inputs_of(output, manifest, number) if part["input"] else []
            if not part["input"] or len(entries) < part["input"]["file_count"]:
                raise JobError(
                    f"Nothing tells what {output} is made from, so it cannot be appended to."
                )
            copies = published_list(output, manifest, COPIES, number)
            self._by_path |= {entry["path"]: entry for entry in entries}
            self._copies |= {entry["path"]: entry for entry in copies}
            if isinstance(rejects := output / part["rejects"], Path) and rejects.exists():
                written = rejects.stat().st_mtime_ns
                self._written |= {one["path"]: written for one in entries if "stamp" not in one}

    def is_listed(self, file: InputFile) -> bool:
        """Whether the output lists it at this path, and it has not been touched since."""
        entry = self._copies.get(file.path) or self._by_path.get(file.path)
        if entry is None or (file.size, file.version) != (entry["bytes"], entry["version"]):
            return False
        if "stamp" in entry:
            return bool(file.stamp == entry["stamp"])
        # An older output has no stamps, but a file that was swapped has changed after it.
        return file.changed_at <= self._written.get(file.path, file.changed_at)

    def among(self, found: Found) -> dict[InputFile, str]:
        """The found files that the output holds, each with the path under which it does.

        Raises JobError for one that is an old file in another state.
        """
        files = found.plan.files
        held = {file: file.path for file in files if self.is_listed(file)}
        others = [file for file in files if file not in held]
        if not others:
            return held
        present = {file.path: file for file in files}
        originals = for_each_file(lambda file: self._original_of(file, present), others)
        held |= {file: path for file, path in zip(others, originals, strict=True) if path}
        held = found.whole_shards(held)
        self._check_new([file for file in others if file not in held], held, found)
        return held

    def _original_of(self, file: InputFile, present: Mapping[str, InputFile]) -> str | None:
        if entry := self._by_path.get(file.path):
            if "crc32c" in entry and is_same(file, entry):
                return file.path
            raise _changed(file, entry)
        for old in self._by_start.get(start_of(file).sha256, ()):
            path = old["path"]
            if path in present and are_of_one_output([file, present[path]]):
                continue
            if file.size == old["bytes"] and is_same(file, _with_digest(old)):
                return str(path)
            if start_of(file).compression and not old["compression"]:
                crc = int(_with_digest(old)["crc32c"], 16)
                if unpacked_digest(file) == (old["bytes"], crc):
                    return str(path)
        if entry := self._copies.get(file.path):
            raise _changed(file, entry)
        return None

    def _check_new(
        self, new: Sequence[InputFile], held: Mapping[InputFile, str], found: Found
    ) -> None:
        """Raises JobError if one of them seems to be an old file that has changed on its way."""
        moves = defaultdict(set)
        for file, original in held.items():
            if file.path != original and file.name == os.path.basename(original):
                new_folder, old_folder = _differing_folders(file.path, original)
                moves[new_folder].add(old_folder)
        recognized = set(held.values())
        for file in new:
            moved_from = [path for path in _paths_before(file, moves) if path not in recognized]
            reason = next(self._doubts(file, moved_from, found.are_documents), None)
            if reason and found.shard_of(file)[0] == file:
                raise JobError(f"Nothing was appended, since {one_line(file.path)} {reason}")

    def _doubts(self, file: InputFile, moved_from: list[str], is_document: bool) -> Iterator[str]:
        """Yields each reason to take a file for an old one, with what to do."""
        rename = "Leave it out of the input. If its records are new, rename it."
        for path in filter(self._by_path.__contains__, moved_from):
            # Unrelated folders of documents share some files, such as a licence.
            if not (is_document and _file_at(path)):
                yield f"is a changed form of {one_line(path)}, which the output holds.\n{rename}"
        for entry in self._by_start.get(start_of(file).sha256, ()):
            if entry["compression"] or start_of(file).compression:
                yield (
                    f"begins as {entry['path']} does, which the output holds, so it seems to be "
                    f"that file in another packing.\n{_LEAVE_OUT}"
                )
            elif not is_document and _has_grown(file, entry):
                yield f"is {entry['path']}, which the output holds, and more.\n{_LEAVE_OUT}"
            elif not is_document and os.path.basename(entry["path"]) == file.name:
                yield f"is a changed form of {entry['path']}, which the output holds.\n{rename}"
        for entry in self._by_name.get(_unpacked_name(file.path), ()):
            is_short = entry["bytes"] < START_BYTES  # so its start is not that of the longer file
            if "start_sha256" not in entry:
                is_repacked = os.path.basename(entry["path"]) != file.name
                if is_repacked or entry["bytes"] == file.size:
                    yield _cannot_tell(entry)
            elif is_short and not is_document and _has_grown(file, entry):
                yield f"is {entry['path']}, which the output holds, and more.\n{_LEAVE_OUT}"
        if not is_document and file.size in self._unknown_by_size:
            yield _cannot_tell(self._unknown_by_size[file.size])

    @functools.cached_property
    def _entries(self) -> list[Entry]:
        """Where an entry has no digest and its file is still there, the file gives its start."""
        entries = []
        for entry in self._by_path.values():
            file = None if "crc32c" in entry else _file_at(entry["path"])
            if file and self.is_listed(file):
                sha256, compression = start_of(file)
                entry = entry_of(file) | {"start_sha256": sha256, "compression": compression}
            entries.append(entry)
        return entries

    @functools.cached_property
    def _by_start(self) -> dict[str, list[Entry]]:
        by_start = defaultdict(list)
        for entry in self._entries:
            by_start[entry.get("start_sha256", "")].append(entry)
        return by_start

    @functools.cached_property
    def _by_name(self) -> dict[str, list[Entry]]:
        by_name = defaultdict(list)
        for entry in self._entries:
            by_name[_unpacked_name(entry["path"])].append(entry)
        return by_name

    @functools.cached_property
    def _unknown_by_size(self) -> dict[int, Entry]:
        return {entry["bytes"]: entry for entry in self._by_start.get("", ())}


def _has_grown(file: InputFile, entry: Entry) -> bool:
    if not 0 < entry["bytes"] < file.size:
        return False
    return crc_of_first(file, entry["bytes"]) == int(_with_digest(entry)["crc32c"], 16)


def _with_digest(entry: Entry) -> Entry:
    """Adds the digest to an entry of an older output, by reading its file, which still exists."""
    return entry if "crc32c" in entry else digested(InputFile.at(locate(entry["path"])))


def _changed(file: InputFile, entry: Entry) -> JobError:
    if file.size != entry["bytes"]:
        change = f"had {entry['bytes']:,} bytes and has {file.size:,}"
    elif "stamp" in entry:
        change = "was modified"
    else:
        change = "was modified or touched. The output has no digest that would tell which"
    return JobError(
        f"Nothing was appended, since {one_line(file.path)} is in the output already and "
        f"{change}.\n{_LEAVE_OUT} If all its records are new, give it a new name."
    )


def _cannot_tell(entry: Entry) -> str:
    return (
        f"may be {entry['path']}, which the output holds. That file is gone or changed, and the "
        f"output has no digest of it.\n{_LEAVE_OUT}"
    )


def _file_at(path: str) -> InputFile | None:
    with suppress(OSError):
        return InputFile.at(locate(path))
    return None


def _unpacked_name(path: str) -> str:
    return COMPRESSED_SUFFIX.sub("", os.path.basename(path))


def _differing_folders(new: str, old: str) -> tuple[str, str]:
    """What is left of two paths without the names that they share at their ends."""
    while "/" in new and "/" in old and new.rpartition("/")[2] == old.rpartition("/")[2]:
        new, old = new.rpartition("/")[0], old.rpartition("/")[0]
    return new, old


def _paths_before(file: InputFile, moves: Mapping[str, set[str]]) -> Iterator[str]:
    """Where the file lay, if it has come along with others. `moves` maps new folders to old."""
    folder = file.path
    while "/" in folder:
        folder = folder.rpartition("/")[0]
        for old in sorted(moves.get(folder, ())):
            yield old + file.path.removeprefix(folder)
