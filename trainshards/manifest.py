"""manifest.json, whose presence means that an output is whole. docs/output.md lists its keys."""

from pathlib import Path
from typing import Any, TypedDict

from trainshards import storage
from trainshards.errors import JobError

MANIFEST = "manifest.json"
REJECTS = "rejects.jsonl"
FORMAT_VERSION = 1
CREATOR = "beam-jobs"

Manifest = dict[str, Any]


class FileEntry(TypedDict):
    path: str  # relative to the output folder
    bytes: int
    crc32c: str


def read_manifest(folder: Path) -> Manifest | None:
    """Returns None if the folder has no manifest of ours."""
    content = storage.read_json(folder / MANIFEST)
    if not isinstance(content, dict) or content.get("creator") != CREATOR:
        return None
    if content.get("format_version") != FORMAT_VERSION:
        raise JobError(
            f"{folder} has format version {content.get('format_version')}, and this beam-jobs "
            f"knows version {FORMAT_VERSION}. Upgrade beam-jobs."
        )
    return content


def files_of(manifest: Manifest) -> list[FileEntry]:
    return [*(file for shard in manifest["shards"] for file in shard["files"]), *manifest["files"]]


def describe_file(location: Path, path: str) -> FileEntry:
    return FileEntry(path=path, bytes=location.stat().st_size, crc32c=storage.checksum(location))


def file_fault(location: Path, entry: FileEntry, *, read: bool) -> str | None:
    """Says how a file differs from its entry. Without `read`, only its size is compared."""
    size = storage.size_of(location)
    if size is None:
        return "is missing"
    if size != entry["bytes"]:
        return f"has {size:,} bytes, not {entry['bytes']:,}"
    if read and storage.checksum(location) != entry["crc32c"]:
        return "has a wrong checksum"
    return None
