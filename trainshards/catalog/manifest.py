"""manifest.json, whose presence means that an output is whole. docs/output.md lists its keys."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypedDict, cast

from trainshards import storage
from trainshards.core.columns import TOKENS, Column
from trainshards.core.conventions import usual_roles
from trainshards.core.errors import DamagedFileError, JobError
from trainshards.storage.checksums import crc32c_of_file
from trainshards.storage.locations import Location

MANIFEST = "manifest.json"
RECIPE_SOURCES = "sources"  # the folder in which a recipe keeps the output of each source
REJECTS = "rejects.jsonl"
DROPPED = "dropped"  # the stem of the name of the list of filtered records
FLAGGED = "flagged"  # likewise for the records that a step only reports
BORDERLINE = "borderline"  # and for the few that came nearest to each threshold
WORK_FOLDER = ".beam-jobs"
FORMAT_VERSION = 3
CREATOR = "beam-jobs"

# Version 1 lacks these, and so do early outputs of version 2. Only version 3 has the second line.
_OPTIONAL_KEYS = (
    *("parts", "counts_by_source", "tokenizer_backends"),
    *("origins", "dedup_keys", "funnel", "contamination"),
)
_FITTING_SETTINGS = ("objective", "fit", "seq_length", "eod_id", "append_eod")
_LAYOUT_SETTINGS = ("trainer", "fit", "max_length", "pad_multiple")
CONVERSATIONS = "conversations"

_LATER_KEYS = ("pipeline", "counts_by_step")  # only version 1 lacks these
_OBJECTIVES = {"codegeex": "causal_lm", "lm_corpus": "causal_lm"}

Entry = dict[str, Any]
"""A line of one of the lists of files beside the manifest, such as inputs.jsonl."""


class FileEntry(TypedDict):
    """A file of an output. Its `path` is relative to the folder."""

    path: str
    bytes: int
    crc32c: str


class ShardEntry(TypedDict):
    """A shard of an output, which may be several files."""

    split: str
    format: str
    index: int
    rows: int
    files: list[FileEntry]
    part: int


class OriginEntry(TypedDict):
    """A side file with the origins of so many rows. The manifest's `files` has its checksum."""

    path: str
    rows: int


class KeysEntry(TypedDict):
    """A file with the keys of so many records, made for `dedup` by the version `method`."""

    path: str
    rows: int
    dedup: str
    method: int


class Part(TypedDict):
    """What one run added. `rejects` is the path of its file of them."""

    version: str
    input: dict[str, Any] | None
    counts: dict[str, int]
    rejects: str
    notices: list[str]


class Identity(TypedDict):
    """What an output was made from, and how. The fingerprint is None where that is not known."""

    job: str
    version: str
    settings: dict[str, Any]
    tokenizer: dict[str, Any] | None
    input: dict[str, Any] | None
    pipeline: list[list[dict[str, Any]]] | None
    fingerprint: str | None


class Manifest(Identity):
    """The content of manifest.json."""

    creator: str
    format_version: int
    schema: list[dict[str, Any]]
    lengths: dict[str, list[int]]
    counts: dict[str, int]
    counts_by_step: dict[str, dict[str, int]]
    counts_by_source: dict[str, dict[str, int]]
    funnel: dict[str, dict[str, Any]]
    reject_reasons: list[dict[str, Any]]
    notices: list[str]
    tokenizer_backends: list[str]
    splits: dict[str, dict[str, int]]
    formats: list[str]
    files: list[FileEntry]
    shards: list[ShardEntry]
    parts: list[Part]
    origins: dict[str, list[OriginEntry]]
    dedup_keys: list[KeysEntry]
    contamination: list[Entry]


def read_manifest(folder: Location) -> Manifest | None:
    """Reads a folder's manifest, and gives an older one today's keys. None if it has none."""
    content = storage.read_json(folder / MANIFEST)
    if not isinstance(content, dict) or content.get("creator") != CREATOR:
        return None
    if (version := content.get("format_version")) not in range(1, FORMAT_VERSION + 1):
        raise JobError(
            f"{folder} has format version {version}, and this beam-jobs knows the versions up to "
            f"{FORMAT_VERSION}. Upgrade beam-jobs."
        )
    later = _LATER_KEYS if version == 1 else ()
    if missing := sorted(Manifest.__required_keys__.difference(content, later, _OPTIONAL_KEYS)):
        raise DamagedFileError.at(str(folder / MANIFEST), f"it has no {missing[0]!r}")
    require_inside(paths_in(content), folder / MANIFEST)
    content = _from_version_1(content) if version == 1 else content
    content.setdefault("tokenizer_backends", [])
    content.setdefault("origins", {})
    content.setdefault("funnel", {})
    content.setdefault("dedup_keys", [])
    content.setdefault("contamination", [])
    return cast(Manifest, content if "parts" in content else _as_one_part(content))


def _as_one_part(content: dict[str, Any]) -> dict[str, Any]:
    """Describes an output from before `append` existed as one of a single part."""
    part = {name: content[name] for name in ("version", "input", "counts", "notices")}
    shards = [shard | {"part": 0} for shard in content["shards"]]
    return content | {
        "parts": [part | {"rejects": REJECTS}],
        "shards": shards,
        "counts_by_source": {},
    }


def in_part(stem: str, part: int) -> str:
    """Gives a file's stem in an appended part, such that the parts sort in their order."""
    return f"{stem}-added-{part:04d}" if part else stem


def files_of(manifest: Manifest) -> list[FileEntry]:
    """Lists every shard's files and then the others. The manifest itself is not among them."""
    return [*(file for shard in manifest["shards"] for file in shard["files"]), *manifest["files"]]


def settings_files(manifest: Manifest) -> dict[str, str]:
    """The names under which a job may have saved its trainer's settings, by their syntax.

    The manifest does not list them, since they hold the output's path, and an output may move.
    Where the stages of a schedule are splits, each has a file, with a key such as "stage2.py".
    """
    trainer = manifest["settings"].get("trainer")
    if not (isinstance(trainer, str) and trainer.isidentifier()):
        return {}
    stages = [f"stage{number}." for number, _ in enumerate(stage_splits(manifest), 1)]
    endings = (stage + syntax for stage in ("", *stages) for syntax in ("py", "sh", "yaml"))
    return {ending: f"settings-for-{trainer}.{ending}" for ending in endings}


def schema_of(manifest: Manifest) -> list[Column]:
    """The columns as the job declared them, with their roles and without auxiliary ones."""
    return [Column.from_json(column) for column in manifest["schema"]]


def origin_of(manifest: Identity) -> tuple[str, dict[str, Any]]:
    """Gives the job that first made the rows, and its settings as conversions have changed them."""
    own = manifest["settings"]
    origin = own.get("converted_from") or manifest
    # A conversion that fits the rows anew decides what they are for.
    refitted = {name: own.get(name) for name in _FITTING_SETTINGS} if own.get("objective") else {}
    settings = origin["settings"] | (refitted if origin is not manifest else {})
    if own.get("append_eod"):  # it made documents for a trainer that cuts its own samples
        settings |= {n: own[n] for n in ("append_eod", "eod_id", "seq_length") if own.get(n)}
    if "train_on" in settings:  # earlier releases record only that
        settings["sequences"] = CONVERSATIONS
    if own.get("sequences"):  # it laid conversations out anew
        settings |= {name: own.get(name) for name in _LAYOUT_SETTINGS}
    counts = cast(dict[str, int], manifest.get("counts", {}))
    if counts.get("pieces_ended") or counts.get("documents_in_sections"):
        settings["has_pieces"] = True
    if own.get("schedule"):
        settings["has_schedule"] = True
    elif manifest["job"] != "convert" or own.get("shuffle"):  # the rows are in another order now
        settings.pop("has_schedule", None)
    return origin["job"], settings


def are_conversations(settings: Mapping[str, Any]) -> bool:
    """Whether the sequences of an output with this origin are never cut, and gain no token."""
    return settings.get("sequences") == CONVERSATIONS


def has_schedule(manifest: Manifest) -> bool:
    """Whether the split "train" holds several stages of a mixture, so that its order matters."""
    return "has_schedule" in origin_of(manifest)[1] and not stage_splits(manifest)


def stage_split(stage: int) -> str:
    """Names the split of a stage of the schedule, where each has its own. They count from 1."""
    return "train" if stage == 1 else f"train_{stage}"


def stage_splits(manifest: Manifest) -> list[str]:
    """Lists the splits that are stages of a schedule, in order. Empty if there is only "train"."""
    found = [name for name in manifest["splits"] if re.fullmatch(r"train(_\d+)?", name)]
    return sorted(found, key=lambda name: (len(name), name)) if len(found) > 1 else []


def shared_settings(settings: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Keeps the settings that have the same value in all of these."""
    return {
        n: value for n, value in settings[0].items() if all(s.get(n) == value for s in settings)
    }


def describe_file(location: Location, path: str, checksum: int | None = None) -> FileEntry:
    """Makes the entry under `path`. The file is read only if no CRC-32C is given."""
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


def _from_version_1(manifest: dict[str, Any]) -> dict[str, Any]:
    """Fills in, in place, what format version 1 left to the names of its job and its columns.

    `format_version` goes on telling what is on the disk.
    """
    origin = manifest["settings"].get("converted_from") or manifest
    settings, lengths = origin["settings"], manifest["lengths"]
    if origin["job"] in _OBJECTIVES:
        settings["objective"] = _OBJECTIVES[origin["job"]]

    def is_as_long(name: str, other: str) -> bool:
        is_own_text = origin["job"] == "dialog" and name == "labels"
        return lengths.get(name) == lengths.get(other) and not is_own_text

    columns = usual_roles([Column.from_json(entry) for entry in manifest["schema"]], is_as_long)
    if origin["job"] == "codegeex":
        columns = [
            replace(c, pad=settings.get("eod_id")) if c.role == TOKENS else c for c in columns
        ]
    manifest["schema"] = [asdict(column) | {"shape": list(column.shape)} for column in columns]
    manifest["counts"].setdefault("records_filtered", 0)
    return manifest | {"pipeline": None, "counts_by_step": {}}


# An output may come from anyone, so the paths that it lists must not lead out of its folder.


def paths_in(manifest: Mapping[str, Any]) -> list[Any]:
    """Lists every name in a manifest that is ever joined to a folder, including the splits."""
    shards = manifest["shards"]
    return [
        *(file["path"] for shard in shards for file in shard["files"]),
        *(file["path"] for file in manifest["files"]),
        *(part["rejects"] for part in manifest.get("parts", ())),
        *{shard["split"] for shard in shards},
        *manifest["splits"],
    ]


def require_inside(paths: Iterable[Any], record: Location) -> None:
    """Raises DamagedFileError for `record`, which lists the paths, unless all lead downwards."""
    for path in paths:
        if not isinstance(path, str) or "\0" in path or {"", ".", ".."} & set(path.split("/")):
            problem = f"it lists {path!r}, which is no path inside its output"
            raise DamagedFileError.at(str(record), problem)


def is_special(location: Location) -> bool:
    """Whether it is a device, a pipe or a folder, or a link to one. Reading it may never end."""
    return isinstance(location, Path) and not location.is_file() and location.exists()


def links_out(folder: Location, path: str) -> bool:
    """Whether a symbolic link on the way to one of an output's files leads out of its folder."""
    return isinstance(folder, Path) and not _real(folder / path).is_relative_to(_real(folder))


def _real(path: Path) -> Path:
    """Follows links, and unlike `resolve` does not fail on a loop of them."""
    return Path(os.path.realpath(path))
