"""Tells which of the files that a run is to append are in the output already.

A part cannot be taken back, and a file that is appended twice doubles its records without a sign.
So a file is old if its content is, new if nothing links it to an old file, and otherwise an error.
The cheapest test comes first: the path and the stamp, then the first bytes, and only then the whole
content.
"""

import functools
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from trainshards import storage
from trainshards.catalog.copies import are_of_one_output, excluding
from trainshards.catalog.digests import START_BYTES, crc_of, crc_of_first, start_of, unpacked_digest
from trainshards.catalog.manifest import Entry, Manifest
from trainshards.core.display import one_line
from trainshards.core.errors import JobError
from trainshards.inputs.found import Found
from trainshards.sink.provenance.file_lists import (
    COPIES,
    has_stamps,
    inputs_of,
    is_same,
    published_list,
)
from trainshards.sink.provenance.identity import entry_of
from trainshards.storage.files import InputFile, for_each_file
from trainshards.storage.hub import without_commit
from trainshards.storage.locations import Location, locate
from trainshards.storage.signatures import COMPRESSED_SUFFIX

_LEAVE_OUT = "Leave it out of the input, or make the output again with `overwrite=True`."


class KnownInputs:
    """The input files of all the parts of an output, and the copies of them that runs have met."""

    def __init__(self, output: Location, manifest: Manifest) -> None:
        self._by_path: dict[str, Entry] = {}
        self._copies: dict[str, Entry] = {}
        for number, part in enumerate(manifest["parts"]):
            entries = inputs_of(output, manifest, number) if part["input"] else []
            if not part["input"] or len(entries) < part["input"]["file_count"]:
                raise JobError(
                    f"Nothing tells what {output} is made from, so it cannot be appended to."
                )
            if not has_stamps(manifest, number):
                entries = _with_stamps(entries, output / part["rejects"])
            copies = published_list(output, manifest, COPIES, number)
            self._by_path |= {entry["path"]: entry for entry in entries}
            self._copies |= {entry["path"]: entry for entry in copies}
        self._in_any_commit = {without_commit(one): one for one in (*self._copies, *self._by_path)}

    def _as_listed(self, path: str) -> str:
        """Gives the path as the output lists it, which on the hub may be in another commit."""
        if path in self._by_path or path in self._copies:
            return path
        return self._in_any_commit.get(without_commit(path), path)

    def is_listed(self, file: InputFile) -> bool:
        """Whether the output lists the file at this path, and it has not been touched since."""
        path = self._as_listed(file.path)
        entry = self._copies.get(path) or self._by_path.get(path)
        return entry is not None and (entry_of(file) | {"path": path}).items() <= entry.items()

    def among(self, found: Found) -> dict[InputFile, str]:
        """Gives the found files that the output holds, each with the path under which it does.

        Raises JobError for a file that seems to be an old one which has changed.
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
        copies = [file for file in others if held.get(file, file.path) != file.path]
        if copies and found.source.reads_paths:
            raise JobError(
                f"Nothing was appended, since {one_line(copies[0].path)} is a copy of "
                f"{one_line(held[copies[0]])}, which the output has read, and a condition or a "
                f"step may judge the two paths differently.\nLeave it out with "
                f"{excluding(file.path for file in copies)}, or make the output again with "
                "`overwrite=True`."
            )
        self._check_new([file for file in others if file not in held], held, found)
        return held

    def _original_of(self, file: InputFile, present: Mapping[str, InputFile]) -> str | None:
        """Gives the path of the old file that has this one's content, if there is one."""
        listed = self._as_listed(file.path)
        entry = self._by_path.get(listed)
        if entry:
            if "crc32c" in entry and is_same(file, entry):
                return file.path
            raise _changed(file, entry)
        for old in self._index.by_start.get(start_of(file).sha256, ()):
            path = str(old["path"])
            if path in present and are_of_one_output([file, present[path]]):
                continue  # an output of ours has equal shards only on purpose
            if file.size == old["bytes"] and is_same(file, _with_crc(old)):
                return path
            if start_of(file).compression and not old["compression"]:
                crc = int(_with_crc(old)["crc32c"], 16)
                if unpacked_digest(file) == (old["bytes"], crc):
                    return path
        if listed in self._copies:
            raise _changed(file, self._copies[listed])
        return None

    @functools.cached_property
    def _index(self) -> "_Index":
        return _Index(self._by_path.values())

    def _check_new(
        self, new: Sequence[InputFile], held: Mapping[InputFile, str], found: Found
    ) -> None:
        """Raises JobError if one of the new files seems to be an old file that has changed.

        The old files that were recognized elsewhere show which folders were moved or copied. A file
        that came along with them, and is not recognized, has changed on its way.
        """
        moves = defaultdict(set)
        for file, original in held.items():
            if file.path != original and file.name == os.path.basename(original):
                new_folder, old_folder = _differing_folders(file.path, original)
                moves[new_folder].add(old_folder)
        recognized = set(map(self._as_listed, held.values()))
        for file in new:
            moved_from = [path for path in _paths_before(file, moves) if path not in recognized]
            reason = next(self._doubts(file, moved_from, file.path in found.document_paths), None)
            if reason and found.shard_of(file)[0] == file:
                raise JobError(f"Nothing was appended, since {one_line(file.path)} {reason}")

    def _doubts(self, file: InputFile, moved_from: list[str], is_document: bool) -> Iterator[str]:
        """Yields each reason to take a file for an old one, with what the user can do."""
        rename = "Leave it out of the input. If its records are new, rename it."
        for path in filter(self._by_path.__contains__, moved_from):
            # Unrelated folders of documents share some files, such as a licence.
            if not (is_document and _file_at(path)):
                yield f"is a changed form of {one_line(path)}, which the output holds.\n{rename}"
        for entry in self._index.by_start.get(start_of(file).sha256, ()):
            if entry["compression"] or start_of(file).compression:
                yield (
                    f"begins as {entry['path']} does, which the output holds, so it seems to be "
                    f"that file in another packing.\n{_LEAVE_OUT}"
                )
            elif not is_document and _has_grown(file, entry):
                yield f"is {entry['path']}, which the output holds, and more.\n{_LEAVE_OUT}"
            elif not is_document and os.path.basename(entry["path"]) == file.name:
                yield f"is a changed form of {entry['path']}, which the output holds.\n{rename}"
        for entry in self._index.by_name.get(_unpacked_name(file.path), ()):
            is_short = entry["bytes"] < START_BYTES  # so its start is not that of the longer file
            if "start_sha256" not in entry:
                is_repacked = os.path.basename(entry["path"]) != file.name
                if is_repacked or entry["bytes"] == file.size:
                    yield _cannot_tell(entry)
            elif is_short and not is_document and _has_grown(file, entry):
                yield f"is {entry['path']}, which the output holds, and more.\n{_LEAVE_OUT}"
        if not is_document and file.size in self._index.unknown_by_size:
            yield _cannot_tell(self._index.unknown_by_size[file.size])


class _Index:
    """The old files by their start, name and size, for finding those that a file may be."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self.by_start: dict[str, list[Entry]] = defaultdict(list)
        self.by_name: dict[str, list[Entry]] = defaultdict(list)
        self.unknown_by_size: dict[int, Entry] = {}
        for entry in map(_with_start, entries):
            self.by_name[_unpacked_name(entry["path"])].append(entry)
            if "start_sha256" in entry:
                self.by_start[entry["start_sha256"]].append(entry)
            else:
                self.unknown_by_size[entry["bytes"]] = entry


def _with_stamps(entries: list[Entry], written: Location) -> list[Entry]:
    """Gives the entries of a part that 0.2.0 wrote the stamps which that release did not record.

    A file whose ctime is older than `written`, a file of that part, has not been touched since it
    was read, so its stamp is still the same. Any other gets a stamp that no file has.
    """
    written_at = math.inf
    if isinstance(written, Path) and written.exists():
        written_at = written.stat().st_mtime_ns

    def stamped(entry: Entry) -> Entry:
        file = _file_at(entry["path"])
        return entry | {"stamp": file.stamp if file and file.changed_at <= written_at else None}

    return storage.in_threads(stamped, entries)


def _with_start(entry: Entry) -> Entry:
    """Adds the hash of its start to an entry without a digest, if its file is still untouched."""
    file = None if "crc32c" in entry else _file_at(entry["path"])
    if file is None or not entry_of(file).items() <= entry.items():
        return entry
    sha256, compression = start_of(file)
    return entry | {"start_sha256": sha256, "compression": compression}


def _has_grown(file: InputFile, entry: Entry) -> bool:
    """Whether the file is the old one with more bytes at its end."""
    if not 0 < entry["bytes"] < file.size:
        return False
    return crc_of_first(file, entry["bytes"]) == int(_with_crc(entry)["crc32c"], 16)


def _with_crc(entry: Entry) -> Entry:
    """Adds the CRC to an entry without one, by reading the file that `_with_start` has found."""
    if "crc32c" in entry:
        return entry
    return entry | {"crc32c": f"{crc_of(InputFile.at(locate(entry['path']))):08x}"}


def _changed(file: InputFile, entry: Entry) -> JobError:
    """Makes the error for a file that the output lists at this path, with other content."""
    if file.size != entry["bytes"]:
        change = f"had {entry['bytes']:,} bytes and has {file.size:,}"
    elif "crc32c" in entry:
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
    """Strips from two paths the names that they share at their ends."""
    while "/" in new and "/" in old and new.rpartition("/")[2] == old.rpartition("/")[2]:
        new, old = new.rpartition("/")[0], old.rpartition("/")[0]
    return new, old


def _paths_before(file: InputFile, moves: Mapping[str, set[str]]) -> Iterator[str]:
    """Yields where the file lay, if it came along with others. `moves` maps new folders to old."""
    folder = file.path
    while "/" in folder:
        folder = folder.rpartition("/")[0]
        for old in sorted(moves.get(folder, ())):
            yield old + file.path.removeprefix(folder)
