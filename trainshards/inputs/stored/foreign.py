"""Tells the format of files that have no manifest, and which files make one shard."""

import os
import re
from collections.abc import Iterator

from trainshards.errors import JobError
from trainshards.formats.mindrecord.reader import MindRecordFile
from trainshards.inputs.compression import unpacked_head
from trainshards.inputs.files import InputFile, for_each_file, local_paths
from trainshards.inputs.listing import Listing
from trainshards.inputs.lmdb.database import is_lmdb
from trainshards.inputs.records.lines import wide_encoding
from trainshards.inputs.stored.shard import StoredShard
from trainshards.inputs.tfrecord.source import as_tfrecord
from trainshards.schema import token_column
from trainshards.storage.locations import locate

_PAIRS = {"megatron": ".idx", "bin": ".info"}
_MAPPED = {
    "mindrecord": (rb'.{4}\0{4}\{\s*"', r".*\.mindrecord\d*"),
    "parquet": (rb"PAR1", r".*\.parquet"),
}
# The pairs that CodeGeeX's GPU trainer reads side by side.
_COLUMNS = ("input_ids", "attention_mask", "labels", "loss_mask")


def with_prefixes(patterns: list[str]) -> list[str]:
    """Megatron and LoRA name a pair without its extension."""

    def completed(pattern: str) -> str:
        if locate(pattern).exists():
            return pattern
        files = (pattern + ending for ending in (".bin", "_input_ids.bin"))
        return next((file for file in files if locate(file).is_file()), pattern)

    return list(map(completed, patterns))


def foreign_shards(listing: Listing) -> list[StoredShard]:
    formats = for_each_file(_format_of, listing.files)
    has_others = bool(set(formats) - {"jsonl", None})
    shards: list[StoredShard] = []
    for file, format in zip(listing.files, formats, strict=True):
        # Data sets come with files such as dataset_info.json.
        is_metadata = format == "jsonl" and has_others and file.name.endswith(".json")
        if format is None and file.named and file.size:
            raise JobError(f"{file.path} is in none of the formats that beam-jobs reads.")
        if format is None or (is_metadata and not file.named):
            if not (file.name == "lock.mdb" or file.name.endswith("-lock")):
                listing.skipped["not a shard"].append(file.path)
        elif format in _PAIRS:
            shards.append(_pair(file, format))
        elif format == "mindrecord" and file.named and len(listing.files) == 1:
            shards += _family(file)
        else:
            shards.append(StoredShard(format, (file,)))
    return list(dict.fromkeys(shards))


def _format_of(file: InputFile) -> str | None:
    stem, suffix = os.path.splitext(file.name)
    folder = file.location.parent
    if suffix == ".bin" or suffix in _PAIRS.values():
        for format, partner in _PAIRS.items():
            if all((folder / (stem + one)).is_file() for one in (".bin", partner)):
                return format
    head = file.head(32)
    if is_lmdb(head) or (suffix in (".mdb", ".lmdb") and file.name != "lock.mdb"):
        return "lmdb"
    for format, (magic, _) in _MAPPED.items():
        if re.match(magic, head, re.DOTALL):
            return format
    if as_tfrecord(file):
        return "tfrecord"
    if suffix == ".bin":
        raise JobError(f"{file.path} has neither Megatron's .idx nor LoRA's .info beside it.")
    compression, head = unpacked_head(file)
    for format, (magic, name) in _MAPPED.items():
        if compression and re.match(magic, head, re.DOTALL):
            raise JobError(f"{file.path} is compressed, and is read in place. Unpack it first.")
        if re.fullmatch(name, file.name):
            return format  # its reader says what is wrong
    text = head.decode(wide_encoding(head) or "utf-8-sig", "replace")
    return (
        "jsonl"
        if re.search(r'^\s*(\[\s*)?\{\s*"', text, re.MULTILINE)
        and (text.lstrip().startswith(("{", "[")) or ".json" in file.name)
        else None
    )


def _pair(file: InputFile, format: str) -> StoredShard:
    folder, stem = file.location.parent, os.path.splitext(file.name)[0]
    stems, columns = [stem], None
    match = re.fullmatch(f"(.*)_({'|'.join(_COLUMNS)})", stem)
    # A pair that is named in full is taken alone, unless it is the one with the ids.
    if format == "megatron" and match and not (file.named and match[2] != "input_ids"):
        names = [name for name in _COLUMNS if (folder / f"{match[1]}_{name}.bin").is_file()]
        if len(names) > 1:
            stems, columns = [f"{match[1]}_{n}" for n in names], tuple(map(token_column, names))
    paths = (folder / (one + suffix) for one in stems for suffix in (".bin", _PAIRS[format]))
    return StoredShard(format, tuple(map(InputFile.at, paths)), columns=columns)


def _family(file: InputFile) -> Iterator[StoredShard]:
    """As for MindDataset, one name stands for all the files that were written with it."""
    family = MindRecordFile(local_paths([file])[0]).header.family
    for name in map(os.path.basename, family) if len(family) > 1 else [file.name]:
        if not (member := file.location.parent / name).is_file():
            raise JobError(
                f"{file.path} is one of {len(family)} files, and {name} is missing.\n"
                "Give their folder to read those that are there."
            )
        yield StoredShard("mindrecord", (InputFile.at(member),))
