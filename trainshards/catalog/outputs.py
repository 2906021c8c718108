"""The shards of our own output folders, as their manifests list them."""

import functools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from trainshards import storage
from trainshards.catalog.manifest import (
    MANIFEST,
    FileEntry,
    Manifest,
    ShardEntry,
    files_of,
    read_manifest,
    schema_of,
)
from trainshards.catalog.shard import StoredShard
from trainshards.core.errors import DamagedFileError, JobError
from trainshards.formats import FORMATS
from trainshards.storage.files import InputFile
from trainshards.storage.listing import NOT_DATA, Listing
from trainshards.storage.locations import Location

_DEEPEST_FILE = 4  # lmdb/train/part.lmdb/data.mdb


@dataclass(frozen=True)
class Output:
    """A finished output folder, with the manifest that was read from it."""

    folder: Location
    manifest: Manifest

    def shards(self, entries: Sequence[ShardEntry]) -> list[StoredShard]:
        """Of these entries of the manifest, those in the format that reads fastest."""
        format = min((entry["format"] for entry in entries), key=list(FORMATS).index, default=None)
        chosen = [entry for entry in entries if entry["format"] == format]
        return storage.for_each(self.folder, self.shard, chosen)

    def shard(self, entry: ShardEntry) -> StoredShard:
        """Raises JobError if a file that the reader needs is missing or has the wrong size."""
        needed = [file for file in entry["files"] if not file["path"].endswith((".db", "lock.mdb"))]
        return StoredShard(
            entry["format"],
            tuple(map(self._file, needed)),
            entry["split"],
            tuple(schema_of(self.manifest)),
            entry["rows"],
            tuple(int(file["crc32c"], 16) for file in needed),
        )

    def _file(self, entry: FileEntry) -> InputFile:
        location = self.folder / entry["path"]
        try:
            file = InputFile.at(location)
        except FileNotFoundError:
            raise JobError(f"{location} is missing, and its manifest lists it.") from None
        if file.size != entry["bytes"]:
            problem = f"it has {file.size:,} bytes, and its manifest says {entry['bytes']:,}"
            raise DamagedFileError.at(file.path, problem)
        return file


def take_outputs(listing: Listing) -> list[tuple[Output, list[StoredShard]]]:
    """Removes from the listing whatever belongs to an output, and gives the shards it meant."""

    @functools.cache
    def output_at(folder: Location, depth: int) -> Output | None:
        with suppress(PermissionError):
            if manifest := read_manifest(folder):
                return Output(folder, manifest)
        return output_at(folder.parent, depth - 1) if depth > 1 else None

    outputs: dict[Location, Output] = {}
    paths_of_outputs: set[str] = set()
    listed, others = {file.path for file in listing.files}, []
    for file in listing.files:
        output = output_at(file.location.parent, _DEEPEST_FILE)
        if output and output.folder not in outputs:
            outputs[output.folder] = output
            names = (MANIFEST, *(entry["path"] for entry in files_of(output.manifest)))
            paths_of_outputs.update(str(output.folder / name) for name in names)
        if file.path in paths_of_outputs:
            continue
        if output and not file.named:
            listing.skipped["not in its folder's manifest"].append(file.path)
        else:
            others.append(file)
    listing.files = others

    listing.skipped[NOT_DATA] = [p for p in listing.skipped[NOT_DATA] if p not in paths_of_outputs]
    found = [(one, one.shards(_meant(one, listed, listing.patterns))) for one in outputs.values()]
    return [(output, shards) for output, shards in found if shards]


def _meant(output: Output, listed: set[str], patterns: list[str]) -> list[ShardEntry]:
    shards = output.manifest["shards"]
    if str(output.folder / MANIFEST) in listed:
        return shards
    folders = tuple(f"{pattern}/" for pattern in patterns)
    paths = [[str(output.folder / file["path"]) for file in shard["files"]] for shard in shards]
    meant = [
        n for n, own in enumerate(paths) if listed.intersection(own) or own[0].startswith(folders)
    ]
    if len(meant) == 1 and paths[meant[0]][0] in patterns:
        named = shards[meant[0]]
        # As for MindDataset, one name stands for its family.
        if named["format"] == "mindrecord" and not output.manifest["settings"].get("per_file"):
            return [
                s for s in shards if (s["format"], s["split"]) == ("mindrecord", named["split"])
            ]
    return [shards[number] for number in meant]
