"""The shards of our own output folders, as their manifests list them."""

import functools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from trainshards import storage
from trainshards.errors import DamagedFileError, JobError
from trainshards.inputs.files import InputFile
from trainshards.inputs.listing import Listing
from trainshards.inputs.stored.shard import StoredShard
from trainshards.manifest import (
    MANIFEST,
    FileEntry,
    Manifest,
    files_of,
    origin_of,
    read_manifest,
    schema_of,
)
from trainshards.storage.locations import Location
from trainshards.tokenizer.saved import TOKENIZER_FOLDER, SavedTokenizer

_FASTEST_FIRST = ("bin", "megatron", "mindrecord", "tfrecord", "lmdb", "parquet", "jsonl")
_DEEPEST_FILE = 4  # lmdb/train/part.lmdb/data.mdb


@dataclass(frozen=True)
class Output:
    folder: Location
    manifest: Manifest

    def shards(self, entries: Sequence[Manifest]) -> list[StoredShard]:
        """Of these entries of the manifest, those in the format that reads fastest."""
        format = min((entry["format"] for entry in entries), key=_FASTEST_FIRST.index, default=None)
        chosen = [entry for entry in entries if entry["format"] == format]
        return storage.for_each(self.folder, self.shard, chosen)

    def shard(self, entry: Manifest) -> StoredShard:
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
    folders = tuple(f"{pattern}/" for pattern in listing.patterns)

    def meant(output: Output) -> list[Manifest]:
        is_whole = str(output.folder / MANIFEST) in listed
        return [
            shard
            for shard in output.manifest["shards"]
            for paths in [[str(output.folder / file["path"]) for file in shard["files"]]]
            if is_whole or listed.intersection(paths) or paths[0].startswith(folders)
        ]

    found = [(output, output.shards(meant(output))) for output in outputs.values()]
    return [(output, shards) for output, shards in found if shards]


def heritage(outputs: Sequence[Output]) -> tuple[dict[str, Any] | None, SavedTokenizer | None]:
    """What a conversion hands on: the job that made the rows, and its tokenizer."""
    tokenizers = {
        output.manifest["tokenizer"]["fingerprint"]: output
        for output in outputs
        if output.manifest["tokenizer"]
    }
    # Outputs may differ in the special ids that their jobs looked up.
    if len({_definition(output) for output in tokenizers.values()}) > 1:
        one, other, *_ = (output.folder for output in tokenizers.values())
        raise JobError(f"{one} and {other} have different tokenizers, so their ids do not mix.")
    if not outputs:
        return None, None
    job, settings = origin_of(outputs[0].manifest)
    shared = {
        name: value
        for name, value in settings.items()
        if all(origin_of(output.manifest)[1].get(name) == value for output in outputs)
    }
    tokenizer = None
    for holder in list(tokenizers.values())[:1]:
        folder = holder.folder / TOKENIZER_FOLDER
        tokenizer = SavedTokenizer.in_folder(folder, holder.manifest["tokenizer"])
    return {"job": job, "settings": shared}, tokenizer


def _definition(output: Output) -> str | None:
    wanted = f"{TOKENIZER_FOLDER}/tokenizer.json"
    return next((f["crc32c"] for f in output.manifest["files"] if f["path"] == wanted), None)
