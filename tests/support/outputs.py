"""Reads output folders."""

import json

import google_crc32c

from trainshards.core.columns import Column, without_auxiliary
from trainshards.formats import FORMATS

# nanoGPT's format has no shards, and holds only small ids.
SHARDED = [name for name, format in FORMATS.items() if not format.has_one_file_per_split]


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_text())


def rejects_of(folder):
    return [json.loads(line) for line in (folder / "rejects.jsonl").read_text().splitlines()]


def reasons_by_position(folder):
    return {reject["position"]: reject["reason"] for reject in rejects_of(folder)}


def shard_files(folder, format=None, split="train"):
    manifest = manifest_of(folder)
    wanted = (format or manifest["formats"][0], split)
    shards = [shard for shard in manifest["shards"] if (shard["format"], shard["split"]) == wanted]
    return [[folder / file["path"] for file in shard["files"]] for shard in shards]


def shard_paths(folder, format=None, split="train"):
    return [files[0] for files in shard_files(folder, format, split)]


def rows_of(folder, format=None, split="train"):
    manifest = manifest_of(folder)
    columns = [Column.from_json(column) for column in manifest["schema"]]
    kind = FORMATS[format or manifest["formats"][0]]
    readers = (kind.open(files, columns) for files in shard_files(folder, format, split))
    return [
        row for r in readers for table in r.tables() for row in without_auxiliary(table).to_pylist()
    ]


def ids_of(folder, format=None, split="train"):
    return [row["input_ids"] for row in rows_of(folder, format, split)]


def contents_of(folder):
    files = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def assert_manifest_describes(folder):
    """Exactly the files that are there, apart from work in progress."""
    manifest = manifest_of(folder)
    listed = [
        *manifest["files"],
        *(file for shard in manifest["shards"] for file in shard["files"]),
    ]
    present = {
        path: (len(content), f"{google_crc32c.value(content):08x}")
        for path, content in contents_of(folder).items()
        if path != "manifest.json" and not path.startswith(".beam-jobs/")
    }
    assert present == {file["path"]: (file["bytes"], file["crc32c"]) for file in listed}
