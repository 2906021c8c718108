"""manifest.json, whose presence means that an output is whole. docs/output.md lists its keys."""

from typing import Any, TypedDict

from trainshards import storage
from trainshards.core.columns import Column
from trainshards.core.errors import DamagedFileError, JobError
from trainshards.storage.checksums import crc32c_of_file
from trainshards.storage.locations import Location

MANIFEST = "manifest.json"
REJECTS = "rejects.jsonl"
WORK_FOLDER = ".beam-jobs"
FORMAT_VERSION = 1
CREATOR = "beam-jobs"
_KEYS = (
    *("job", "version", "settings", "tokenizer", "input", "fingerprint", "schema", "lengths"),
    *("counts", "reject_reasons", "notices", "splits", "formats", "shards", "files"),
)

Manifest = dict[str, Any]


class FileEntry(TypedDict):
    path: str  # relative to the output folder
    bytes: int
    crc32c: str


def read_manifest(folder: Location) -> Manifest | None:
    """Returns None if the folder has no manifest of ours."""
    content = storage.read_json(folder / MANIFEST)
    if not isinstance(content, dict) or content.get("creator") != CREATOR:
        return None
    if content.get("format_version") != FORMAT_VERSION:
        raise JobError(
            f"{folder} has format version {content.get('format_version')}, and this beam-jobs "
            f"knows version {FORMAT_VERSION}. Upgrade beam-jobs."
        )
    if missing := [key for key in _KEYS if key not in content]:
        raise DamagedFileError.at(str(folder / MANIFEST), f"it has no {missing[0]!r}")
    return content


def files_of(manifest: Manifest) -> list[FileEntry]:
    return [*(file for shard in manifest["shards"] for file in shard["files"]), *manifest["files"]]


def schema_of(manifest: Manifest) -> list[Column]:
    return [Column.from_json(column) for column in manifest["schema"]]


def origin_of(manifest: Manifest) -> tuple[str, dict[str, Any]]:
    """The job that made the rows, and its settings. A conversion hands them on."""
    origin = manifest["settings"].get("converted_from") or manifest
    return origin["job"], origin["settings"]


def describe_file(location: Location, path: str, checksum: int | None = None) -> FileEntry:
    checksum = crc32c_of_file(location) if checksum is None else checksum
    return FileEntry(path=path, bytes=storage.size_of(location) or 0, crc32c=f"{checksum:08x}")


def file_fault(location: Location, entry: FileEntry, *, read: bool) -> str | None:
    """Says how a file differs from its entry. Without `read`, only its size is compared."""
    size = storage.size_of(location)
    if size is None:
        return "is missing"
    if location.name == "lock.mdb":  # LMDB's readers write to it
        return None
    if size != entry["bytes"]:
        return f"has {size:,} bytes, not {entry['bytes']:,}"
    if read and crc32c_of_file(location) != int(entry["crc32c"], 16):
        return "has a wrong checksum"
    return None
