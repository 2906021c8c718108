"""Tells the format of files that have no manifest, and which files make one shard."""

import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from trainshards import storage
from trainshards.catalog.gaps import NAME_THEM
from trainshards.catalog.selection import Kind, keep_one_kind
from trainshards.catalog.shard import StoredShard
from trainshards.core.columns import RAGGED, Column
from trainshards.core.display import one_line
from trainshards.core.errors import JobError
from trainshards.formats import olmo
from trainshards.formats.arrow import ARROW
from trainshards.formats.lmdb import LOCK_FILE, is_lock_file
from trainshards.formats.lmdb.database import is_lmdb
from trainshards.formats.mindrecord.reader import MindRecordFile
from trainshards.formats.streams import LENGTHS, NANOGPT_SPLITS, llmc_type, may_be_uint16
from trainshards.formats.tfrecord.detection import as_tfrecord
from trainshards.storage.compression import HEAD_BYTES, unpacked_head
from trainshards.storage.files import InputFile, for_each_file, local_paths
from trainshards.storage.globs import would_match
from trainshards.storage.lfs import is_pointer
from trainshards.storage.listing import NOT_DATA, Listing
from trainshards.storage.locations import Location, locate
from trainshards.storage.signatures import (
    ARROW_START,
    TABLE_SUFFIXES,
    broken_promise,
    is_archive,
    is_table,
    other_kind,
    suffix_of,
    wrongly_empty,
)
from trainshards.storage.text import start_of_text

TABLE = "csv"  # the format of CSV and TSV files, which only a job can read

_USUAL_METADATA = 4
_NOT_A_SHARD = "not a shard"
_SHARD_SUFFIXES = (".jsonl", ".ndjson", ".arrow", ".feather", *TABLE_SUFFIXES)
_PAIRS = {"megatron": ".idx", "bin": ".info"}
_INDEXES = {".idx": "megatron", ".info": "bin", ".db": "mindrecord"}
_MAPPED = {
    "mindrecord": (rb'.{4}\0{4}\{\s*"', r".*\.mindrecord\d*"),
    "parquet": (rb"PAR1", r".*\.parquet"),
    ARROW: (ARROW_START, r"(?!)"),  # its name proves nothing, since old Feather files share it
}
_OUR_PREFIX = re.compile(r"part-(added-\d+-)?\d+-of-\d+")


def with_prefixes(patterns: list[str]) -> list[str]:
    """Megatron and LoRA name a pair without its extension."""

    def completed(pattern: str) -> str:
        if locate(pattern).exists():
            return pattern
        if (place := locate(f"{pattern}.bin")).is_file():
            return str(place)
        columns = _columns_after(locate(pattern).name, _stems_in(place.parent))
        return f"{pattern}_{columns[0]}.bin" if columns else pattern

    return list(map(completed, patterns))


def foreign_shards(listing: Listing, *, beside_ours: bool = False) -> list[StoredShard]:
    """The shards that a trainer can open. A table counts only if there is nothing else."""
    shards = all_shards(listing)
    others = [shard for shard in shards if shard.format != TABLE]
    shards = others if others or beside_ours else shards
    return of_one_kind(listing, shards, has_options=False)


def of_one_kind(
    listing: Listing, shards: Sequence[StoredShard], *, has_options: bool = True
) -> list[StoredShard]:
    """Applies the rule for folders to shards. Outputs of ours are one kind, whatever the format."""
    found = {file.path: file for file in listing.files}
    kinds = {}
    for shard in shards:
        words = "outputs of beam-jobs" if shard.is_ours else shard.format
        if words == "jsonl":
            words = f"JSON named {suffix_of(shard.path) or 'without an extension'}"
        first = found.get(shard.files[0].path) or replace(shard.files[0], named=False)
        kinds[first] = Kind(words)
    slivers = keep_one_kind(listing, kinds, has_options=has_options)
    return [shard for shard in shards if shard.files[0].path not in slivers]


def all_shards(listing: Listing, encoding: str | None = None) -> list[StoredShard]:
    """Groups files into shards. A named file in no format raises JobError; others are skipped."""
    formats = for_each_file(functools.partial(_format_of, encoding=encoding), listing.files)
    metadata = _metadata_among(dict(zip(listing.files, formats, strict=True)))
    shards: list[StoredShard] = []
    stems_in = functools.cache(_stems_in)
    for file, format in zip(listing.files, formats, strict=True):
        if format is None:
            _refuse_if_meant(file)
        if format is None or (file in metadata and not file.named):
            if not is_lock_file(file.name):
                listing.skipped[_NOT_A_SHARD].append(file.path)
        elif format in _PAIRS:
            shards.append(_pair(file, format, stems_in))
        elif format in ("nanogpt", "llmc"):
            shards.append(_stream(file, format))
        elif format == "olmo":
            shards.append(StoredShard(format, tuple(map(InputFile.at, _olmo_files(file)))))
        elif format == "mindrecord" and file.named and formats.count(format) == 1:
            shards += _family(file)
        else:
            shards.append(StoredShard(format, (file,)))
    _check_families(listing, shards)
    _check_partners(listing, shards)
    used = {file.path for shard in shards for file in shard.files}
    used |= {f"{path}.db" for path in used}
    for reason in (NOT_DATA, _NOT_A_SHARD):
        listing.skipped[reason] = [path for path in listing.skipped[reason] if path not in used]
    return list(dict.fromkeys(shards))


def is_shard(file: InputFile) -> bool:
    """Whether it is in one of the formats. A table, or JSON with one object, may be metadata."""
    if is_pointer(file):
        return True
    try:
        format = _format_of(file)
    except JobError:  # it is one, and cannot be read as it is
        return True
    return format not in (None, TABLE) and not _is_lone_object(file, format)


def _is_lone_object(file: InputFile, format: str | None) -> bool:
    if format != "jsonl" or not file.name.endswith(".json") or file.size >= HEAD_BYTES:
        return False
    head = unpacked_head(file)[1]
    return not (head.lstrip().startswith(b"[") or b"\n{" in head)


def _metadata_among(formats: dict[InputFile, str | None]) -> set[InputFile]:
    """Shards come with files such as meta.json. If those are many, or all, they are the records."""
    objects = {file for file, format in formats.items() if _is_lone_object(file, format)}
    others = sum(format is not None for format in formats.values()) - len(objects)
    return objects if others and len(objects) <= others + _USUAL_METADATA else set()


def _refuse_if_meant(file: InputFile) -> None:
    """Raises JobError for a file in no format, if it was named or its name promises one."""
    if not file.size:
        if problem := wrongly_empty(file.path):
            raise JobError(f"{one_line(file.path)} {problem}")
        return
    compression, head = unpacked_head(file)
    if file.named and is_archive(file.path, head):
        raise JobError(f"{one_line(file.path)} is an archive. Unpack it first.")
    is_promised = suffix_of(file.path) in _SHARD_SUFFIXES and bool(head.strip())
    if (file.named or is_promised) and (other := other_kind(file.path, head)):
        raise JobError(f"{one_line(file.path)} is {other}.")
    if is_promised and (problem := broken_promise(file.path, head, False, bool(compression))):
        raise JobError(f"{one_line(file.path)} {problem}")
    if file.named or is_promised:
        raise JobError(f"{one_line(file.path)} is in none of the formats that beam-jobs reads.")


def _check_families(listing: Listing, shards: list[StoredShard]) -> None:
    """MindRecord files name their family. Objects would have to be downloaded to tell."""
    checked: set[Path] = set()
    for file in (shard.files[0] for shard in shards if shard.format == "mindrecord"):
        path, pattern = file.location, listing.found_by.get(file.path)
        if not isinstance(path, Path) or pattern is None or path in checked:
            continue
        family = [path.with_name(os.path.basename(n)) for n in MindRecordFile(path).header.family]
        checked.update(family)
        for member in family if path in family else ():  # they may have been renamed
            if not member.is_file() and would_match(pattern, str(member)):
                raise JobError(
                    f"{one_line(file.path)} is one of {len(family)} files, and {member.name} is "
                    "missing.\n" + NAME_THEM
                )


def _check_partners(listing: Listing, shards: list[StoredShard]) -> None:
    """An index without its data is what is left of a shard."""
    formats = {shard.format for shard in shards}
    for path in listing.found_by:
        stem, suffix = os.path.splitext(path)
        format = _INDEXES.get(suffix)
        if format not in formats or (
            suffix == ".db" and "mindrecord" not in os.path.basename(stem)
        ):
            continue
        if not locate(data := stem if suffix == ".db" else f"{stem}.bin").is_file():
            raise JobError(
                f"{data} is missing, and its index {one_line(path)} is there.\n{NAME_THEM}"
            )


def _format_of(file: InputFile, encoding: str | None = None) -> str | None:
    stem, suffix = os.path.splitext(file.name)
    if format := _format_by_partners(file):
        return format
    head = file.head(32)
    if is_lmdb(head) or (suffix in (".mdb", ".lmdb") and file.name != LOCK_FILE):
        return "lmdb"
    for format, (magic, _) in _MAPPED.items():
        if re.match(magic, head, re.DOTALL):
            return format
    if as_tfrecord(file):
        return "tfrecord"
    if suffix == ".bin":
        return _stream_format(file, stem)
    compression, head = unpacked_head(file)
    for format, (magic, name) in _MAPPED.items():
        if compression and re.match(magic, head, re.DOTALL):
            raise JobError(
                f"{one_line(file.path)} is compressed, and is read in place. Unpack it first."
            )
        if re.fullmatch(name, file.name):
            return format  # its reader says what is wrong
    return _text_format(file, start_of_text(head, encoding))


def _format_by_partners(file: InputFile) -> str | None:
    """Files of bare ids are known by the files beside them."""
    stem, suffix = os.path.splitext(file.name)
    if suffix == ".bin" or suffix in _PAIRS.values():
        for format, partner in _PAIRS.items():
            if all((file.location.parent / (stem + one)).is_file() for one in (".bin", partner)):
                return format
    return "olmo" if _olmo_files(file) else None


def _olmo_files(file: InputFile) -> list[Location]:
    """All files of its shard, if it is one of OLMo-core's. NumPy's own .npy files have a header."""
    ending = next((e for e in (olmo.MASK, olmo.IDS, olmo.BOUNDS) if file.name.endswith(e)), None)
    if ending is None:
        return []
    # OLMo-core's scripts for fine-tuning look for token_ids_part_N.npy and labels_mask_part_N.npy.
    folder, stem = file.location.parent, file.name.removesuffix(ending)
    stem = re.sub("^labels_mask_", "token_ids_", stem)
    ids, bounds = folder / (stem + olmo.IDS), folder / (stem + olmo.BOUNDS)
    if not (ids.is_file() and bounds.is_file()) or InputFile.at(ids).head(6) == b"\x93NUMPY":
        return []
    masks = [folder / (stem + olmo.MASK)]
    if stem.startswith("token_ids_"):
        masks.append(folder / (stem.replace("token_ids_", "labels_mask_", 1) + olmo.IDS))
    return [bounds, ids, *[mask for mask in masks if mask.is_file()][:1]]


def _stream_format(file: InputFile, stem: str) -> str:
    """Nothing but its name marks nanoGPT's file."""
    if llmc_type(head := file.head(4096)):
        return "llmc"
    if stem in NANOGPT_SPLITS and may_be_uint16(head):
        return "nanogpt"
    raise JobError(
        f"{one_line(file.path)} has neither Megatron's .idx nor LoRA's .info beside it, nor "
        "llm.c's header.\n"
        "nanoGPT's files are read if they hold uint16, and are named train.bin or val.bin."
    )


def _stream(file: InputFile, format: str) -> StoredShard:
    stem = os.path.splitext(file.name)[0]
    lengths = file.location.parent / (stem + LENGTHS)
    files = (file, InputFile.at(lengths)) if lengths.is_file() else (file,)
    return StoredShard(format, files, NANOGPT_SPLITS[stem] if format == "nanogpt" else "train")


def _text_format(file: InputFile, text: str) -> str | None:
    head = text.encode(errors="replace")
    has_objects = re.search(r'^\s*(\[\s*)?\{\s*"', text, re.MULTILINE)
    if has_objects and (text.lstrip().startswith(("{", "[")) or ".json" in file.name):
        return "jsonl"
    is_sound = not broken_promise(file.path, head, is_records=True, is_compressed=True)
    return TABLE if is_sound and is_table(file.path, head) else None


def _stems_in(folder: Location) -> list[str]:
    return sorted(one.name[:-4] for one in storage.children(folder) if one.name.endswith(".bin"))


def _columns_after(prefix: str, stems: list[str]) -> list[str]:
    """Pairs named PREFIX_COLUMN lie side by side, if one is `input_ids` or the prefix is ours."""
    names = [stem.removeprefix(f"{prefix}_") for stem in stems if stem.startswith(f"{prefix}_")]
    if "input_ids" not in names and not _OUR_PREFIX.fullmatch(prefix):
        return []
    others = tuple(name.removesuffix("input_ids") for name in names if name.endswith("_input_ids"))
    return sorted((n for n in names if not n.startswith(others)), key=lambda n: n != "input_ids")


def _pair(file: InputFile, format: str, stems_in: Callable[[Location], list[str]]) -> StoredShard:
    folder, stem = file.location.parent, os.path.splitext(file.name)[0]
    stems, columns = [stem], None
    for cut in reversed(list(re.finditer("_", stem))) if format == "megatron" else ():
        prefix, own = stem[: cut.start()], stem[cut.end() :]
        names = _columns_after(prefix, stems_in(folder))
        # A pair that is named in full is taken alone, unless it is the first.
        if len(names) > 1 and own in (names[:1] if file.named else names):
            stems = [f"{prefix}_{name}" for name in names]
            columns = tuple(Column(name, "int64", RAGGED) for name in names)
            break
    paths = (folder / (one + suffix) for one in stems for suffix in (".bin", _PAIRS[format]))
    return StoredShard(format, tuple(map(InputFile.at, paths)), columns=columns)


def _family(file: InputFile) -> Iterator[StoredShard]:
    """As for MindDataset, one name stands for all the files that were written with it."""
    family = MindRecordFile(local_paths([file])[0]).header.family
    for name in map(os.path.basename, family) if len(family) > 1 else [file.name]:
        if not (member := file.location.parent / name).is_file():
            raise JobError(
                f"{one_line(file.path)} is one of {len(family)} files, and {name} is missing.\n"
                "Fetch it, or name two or more files one by one to read only those."
            )
        yield StoredShard("mindrecord", (InputFile.at(member),))
