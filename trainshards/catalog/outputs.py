"""The shards of our own output folders, as their manifests list them."""

import functools
import itertools
import os
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from trainshards import storage
from trainshards.catalog import block_checksums
from trainshards.catalog.manifest import (
    MANIFEST,
    FileEntry,
    Manifest,
    ShardEntry,
    files_of,
    in_part,
    is_special,
    read_manifest,
    schema_of,
    settings_files,
)
from trainshards.catalog.origins import OriginFile, Placed
from trainshards.catalog.shard import BlockPlace, StoredShard, check_file
from trainshards.core.columns import Column
from trainshards.core.display import one_line
from trainshards.core.errors import DamagedFileError, JobError
from trainshards.formats import FORMATS, format_named
from trainshards.storage.files import InputFile, for_each_folder
from trainshards.storage.listing import NOT_DATA, Listing, is_pointer, pointers_error, upwards
from trainshards.storage.locations import Location
from trainshards.storage.objects import ObjectPath

_DEEPEST_FILE = 5  # codegeex/train/part/ids.lmdb/data.mdb
_FEW_SHARDS = 4
_NOT_LISTED = "not in its folder's manifest"


@dataclass(frozen=True)
class Output:
    """A finished output, as a trainer's `check` gets it.

    Attributes:
        folder: Its folder. `str` gives the path or the URL, which `trainshards.open` takes.
        manifest: The content of its `manifest.json`.
    """

    folder: Location
    manifest: Manifest

    def files(self, format: str, split: str = "train") -> list[str]:
        """Lists the paths of a split's files, shard by shard. Empty if there is no such split.

        Args:
            format: The name of a format. Raises JobError if the output lacks it.
            split: The name of a split.
        """
        if format not in self.manifest["formats"]:
            raise JobError(f"{self.folder} has no {format} shards. `beam-jobs convert` makes them.")
        own = (s for s in self.manifest["shards"] if (s["format"], s["split"]) == (format, split))
        return [str(self.folder / file["path"]) for shard in own for file in shard["files"]]

    def paths(self) -> set[str]:
        """Gives the paths of the manifest, of all that it lists, and of any saved settings."""
        names = (MANIFEST, *(entry["path"] for entry in files_of(self.manifest)))
        return {
            str(self.folder / name) for name in (*names, *settings_files(self.manifest).values())
        }

    def shards(self, entries: Sequence[ShardEntry]) -> list[StoredShard]:
        """Picks from the manifest's entries the shards of the fastest format with all columns."""
        format = self._best_format({entry["format"] for entry in entries})
        chosen = [entry for entry in entries if entry["format"] == format]
        listed = self._listed(chosen) if len(chosen) > _FEW_SHARDS else {}
        return storage.for_each(self.folder, lambda entry: self.shard(entry, listed), chosen)

    def _best_format(self, names: set[str]) -> str | None:
        ours = [name for name in FORMATS.built_in if name in names]
        for name in ours:
            if len(self.columns_in(name)) == len(self.manifest["schema"]):
                return name  # so a plug-in that wrote the same rows need not be installed
        every = [*ours, *sorted(names.difference(ours))]
        return max(every, key=lambda name: len(self.columns_in(name)), default=None)

    def _listed(self, entries: Sequence[ShardEntry]) -> dict[str, InputFile]:
        """Lists the shards' folders in a store, which takes one request for a thousand files."""
        folders = {(self.folder / entry["files"][0]["path"]).parent for entry in entries}
        files = (
            InputFile(folder / found.key, found.size, found.version)
            for folder in folders
            if isinstance(folder, ObjectPath)
            for found in folder.objects()
        )
        return {file.path: file for file in files} if len(folders) <= _FEW_SHARDS else {}

    def columns_in(self, format: str) -> list[Column]:
        """Gives the columns of the schema that the shards of this format hold."""
        return format_named(format).columns_among(schema_of(self.manifest))

    def shard(
        self, entry: ShardEntry, listed: Mapping[str, InputFile] | None = None
    ) -> StoredShard:
        """Looks up an entry's files. Raises JobError if one is missing or has the wrong size."""
        unread = format_named(entry["format"]).side_files(entry["files"][0]["path"])
        needed = [file for file in entry["files"] if file["path"] not in unread]
        return StoredShard(
            entry["format"],
            tuple(self._file(file, listed or {}) for file in needed),
            entry["split"],
            tuple(self.columns_in(entry["format"])),
            entry["rows"],
            tuple(int(file["crc32c"], 16) for file in needed),
            tuple(self._block_places.get(file["path"]) for file in needed),
            records=self._record_places.get(entry["files"][0]["path"]),
            origins=self._origin_places.get(entry["files"][0]["path"], ()),
        )

    def origin_files(self, split: str) -> list[OriginFile]:
        """Gives the side files with a split's origins, in the order of its rows."""
        listed = {entry["path"]: entry for entry in self.manifest["files"]}
        files = []
        for own in self.manifest["origins"].get(split, ()):
            if (entry := listed.get(own["path"])) is None:
                problem = f"it does not list {own['path']!r} among its files"
                raise DamagedFileError.at(str(self.folder / MANIFEST), problem)
            checksum = int(entry["crc32c"], 16)
            files.append(
                OriginFile(self.folder / own["path"], entry["bytes"], checksum, own["rows"])
            )
        return files

    @functools.cached_property
    def _origin_places(self) -> dict[str, tuple[Placed, ...]]:
        """Finds the side files with each shard's origins, by the shard's first file.

        They are cut like the shards of the first format, and another format may be cut otherwise.
        """
        places, rows_before = {}, Counter[str]()
        for split in self.manifest["origins"]:
            files = self.origin_files(split)
            firsts = [0, *itertools.accumulate(file.rows for file in files)]
            rows_before.clear()
            for shard in (one for one in self.manifest["shards"] if one["split"] == split):
                start = rows_before[shard["format"]]
                stop = rows_before[shard["format"]] = start + shard["rows"]
                own = range(len(files))[bisect_right(firsts, start) - 1 : bisect_left(firsts, stop)]
                places[shard["files"][0]["path"]] = tuple(
                    (files[n], firsts[n] - start) for n in own
                )
        return places

    @functools.cached_property
    def _record_places(self) -> dict[str, tuple[InputFile, int]]:
        """Finds each shard's place in the side files of records, by the shard's first file.

        Training does not need those files, so they may be missing. The result is then empty.
        """
        listed = {entry["path"]: entry for entry in self.manifest["files"]}
        places, files, rows_before = {}, {}, Counter[tuple[str, str]]()
        for shard in self.manifest["shards"]:
            path = f"records/{in_part(shard['split'], shard['part'])}.i64"
            if path not in files:
                if path not in listed or not (self.folder / path).is_file():
                    return {}
                files[path] = self._file(listed[path], {})
            places[shard["files"][0]["path"]] = files[path], rows_before[path, shard["format"]]
            rows_before[path, shard["format"]] += shard["rows"]
        return places

    @property
    def has_records(self) -> bool:
        """Whether side files tell which record each of its rows came from."""
        return bool(self._record_places)

    def check_files(self, prefix: str) -> list[str]:
        """Checks the files beside the shards whose paths start so, and gives those paths."""
        entries = [entry for entry in self.manifest["files"] if entry["path"].startswith(prefix)]
        for entry in entries:
            check_file(self._file(entry, {}), int(entry["crc32c"], 16))
        return [entry["path"] for entry in entries]

    @functools.cached_property
    def _block_places(self) -> dict[str, BlockPlace]:
        places = block_checksums.places_in(self.manifest).items()
        return {path: (self.folder / holder["path"], start) for path, (holder, start) in places}

    def _file(self, entry: FileEntry, listed: Mapping[str, InputFile]) -> InputFile:
        location = self.folder / entry["path"]
        try:
            file = listed.get(str(location)) or InputFile.at(location)
        except FileNotFoundError:
            raise JobError(f"{location} is missing, and its manifest lists it.") from None
        if not file.size and is_special(location):  # a device or a pipe has no size
            raise DamagedFileError.at(file.path, "it is not a regular file")
        if file.size != entry["bytes"]:
            if is_pointer(file):
                raise pointers_error([file.path])
            problem = f"it has {file.size:,} bytes, and its manifest says {entry['bytes']:,}"
            raise DamagedFileError.at(file.path, problem)
        return file


def take_outputs(listing: Listing) -> list[tuple[Output, list[StoredShard]]]:
    """Removes from the listing whatever belongs to an output, and gives the shards it meant."""
    listed, outputs = {file.path for file in listing.files}, _by_output(listing.files)
    for output, files in outputs:
        own = output.paths()
        listing.files = [file for file in listing.files if file.path not in own]
        strays = {file.path for file in files if not file.named}
        listing.leave_out(strays, _NOT_LISTED)
        listing.skipped[NOT_DATA] = [path for path in listing.skipped[NOT_DATA] if path not in own]
    found = [(one, one.shards(_meant(one, listed, listing.patterns))) for one, _ in outputs]
    return [(output, shards) for output, shards in found if shards]


def keep_shards(listing: Listing, formats: Sequence[str]) -> None:
    """Of each output that a search found, keeps the shards in the first of `formats` that it has.

    Raises JobError if one of them is missing, or if one search gave those of several splits.
    """
    listed = {file.path for file in listing.files}
    for output, files in _by_output([file for file in listing.files if not file.named]):
        own, found = output.paths(), {file.path for file in files}
        if own.isdisjoint(found):  # the user keeps other files in it, and means those
            continue
        entries = _meant(output, listed, listing.patterns)
        format = next((one for one in formats if one in {e["format"] for e in entries}), None)
        shards = output.shards([entry for entry in entries if entry["format"] == format])
        _require_one_split(listing, output, [s for s in shards if s.files[0].path in found])
        unread = (own & found).difference(file.path for shard in shards for file in shard.files)
        listing.files = [file for file in listing.files if file.path not in unread]
        listing.leave_out(found - own, _NOT_LISTED)
        if not shards:
            reason = f"an output of beam-jobs with no {' or '.join(formats)} shards"
            listing.skipped[reason].append(str(output.folder))


def _require_one_split(listing: Listing, output: Output, shards: Sequence[StoredShard]) -> None:
    """A source sends all that it reads to one split, which would leak the validation set."""
    by_search: dict[str, dict[str | None, str]] = defaultdict(dict)
    for shard in shards:
        path = shard.files[0].path
        inner = (one for one in upwards(path) if one.startswith(f"{output.folder}/"))
        folder = next((one for one in inner if os.path.basename(one) == shard.split), path)
        by_search[listing.root_of(path)][shard.split] = folder
    for search, folders in by_search.items():
        if len(folders) > 1:
            lines = [
                f"{search} holds several splits, which this job would merge. Give it one of:",
                *(f"  {folder}" for folder in folders.values()),
                "To merge them on purpose, give the path of each.",
            ]
            raise JobError("\n".join(map(one_line, lines)))


def shards_among(files: Sequence[InputFile]) -> list[StoredShard]:
    """The shards of ours that start with one of these files, in the files' order."""
    places, shards = {file.path: place for place, file in enumerate(files)}, []
    for output, own in _by_output(files):
        listed = {file.path: file for file in own}
        for entry in output.manifest["shards"]:
            if str(output.folder / entry["files"][0]["path"]) in listed:
                shards.append(output.shard(entry, listed))
    return sorted(shards, key=lambda shard: places[shard.path])


def output_around(folder: Location, is_output: Callable[[Location], object]) -> Location | None:
    """Finds the output that a folder is or lies in. A folder that may not be read is none."""
    for _ in range(_DEEPEST_FILE):
        with suppress(PermissionError):
            if is_output(folder):
                return folder
        folder = folder.parent
    return None


def _by_output(files: Sequence[InputFile]) -> list[tuple[Output, list[InputFile]]]:
    """Gives the finished outputs that some of these files lie in, each with those files."""
    manifest_in = functools.cache(read_manifest)
    owners = for_each_folder(lambda folder: output_around(folder, manifest_in), files)
    found: dict[Location, tuple[Output, list[InputFile]]] = {}
    for file, folder in zip(files, owners, strict=True):
        if folder and (manifest := manifest_in(folder)):
            found.setdefault(folder, (Output(folder, manifest), []))[1].append(file)
    return list(found.values())


def _meant(output: Output, listed: set[str], patterns: list[str]) -> list[ShardEntry]:
    """Picks the shards of an output that the user meant, by the paths that were given and found."""
    shards = output.manifest["shards"]
    if str(output.folder / MANIFEST) in listed:
        return shards
    folders = tuple(f"{pattern}/" for pattern in patterns)
    paths = [[str(output.folder / file["path"]) for file in shard["files"]] for shard in shards]
    meant = [
        n for n, own in enumerate(paths) if listed.intersection(own) or own[0].startswith(folders)
    ]
    if len(meant) == 1 and paths[meant[0]][0] in patterns:
        format, split = shards[meant[0]]["format"], shards[meant[0]]["split"]
        if format_named(format).has_families and not output.manifest["settings"].get("per_file"):
            return [one for one in shards if (one["format"], one["split"]) == (format, split)]
    return [shards[number] for number in meant]
