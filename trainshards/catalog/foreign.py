"""Groups the files that no manifest lists into shards. Each format knows its own files."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from trainshards.catalog.detection import Content, Detected, detect, is_meant
from trainshards.catalog.gaps import NAME_THEM
from trainshards.catalog.selection import Kind, keep_one_kind
from trainshards.catalog.shard import StoredShard
from trainshards.core.display import one_line
from trainshards.core.errors import JobError
from trainshards.formats import FORMATS, format_named
from trainshards.storage.decoding import HEAD_BYTES
from trainshards.storage.files import InputFile, for_each_file
from trainshards.storage.listing import NOT_DATA, Listing, is_pointer
from trainshards.storage.locations import locate
from trainshards.storage.signatures import suffix_of

TABLE = "csv"  # stands in for a format where a file is CSV or TSV, which only a job can read

_USUAL_METADATA = 4  # files beside the shards, such as meta.json
_NOT_A_SHARD = "not a shard"


class _Verdict(NamedTuple):
    """A file's format, or else the error that it is, if it must not be skipped."""

    format: str | None = None
    is_lone_object: bool = False
    error: str = ""


def with_prefixes(patterns: list[str]) -> list[str]:
    """Replaces each path that names a shard without its extension by one of that shard's files."""

    def completed(pattern: str) -> str:
        if locate(pattern).exists():
            return pattern
        files = (format.file_for(pattern) for format in FORMATS.usable.values())
        return next(filter(None, files), pattern)

    return list(map(completed, patterns))


def all_shards(listing: Listing, encoding: str | None = None) -> list[StoredShard]:
    """Groups the listing's files into shards, in their order, and lists the rest as skipped.

    Raises JobError if a file that must be data is in no format, or if a shard's file is missing.
    """
    verdicts = for_each_file(lambda file: _judge(file, encoding), listing.files)
    lone_objects = sum(one.is_lone_object for one in verdicts)
    others = sum(one.format is not None for one in verdicts) - lone_objects
    # A few small JSON objects describe the shards. If they are many, or all, they are the records.
    has_metadata = others and lone_objects <= others + _USUAL_METADATA
    by_format = defaultdict(list)
    for file, verdict in zip(listing.files, verdicts, strict=True):
        if verdict.format and not (has_metadata and verdict.is_lone_object and not file.named):
            by_format[verdict.format].append(file)
        else:
            listing.skipped[_NOT_A_SHARD].append(file.path)
    found = {file: [StoredShard(TABLE, (file,))] for file in by_format.pop(TABLE, ())}
    used: set[str] = set()
    for name, files in by_format.items():
        format, groups = FORMATS.usable[name], FORMATS.usable[name].group(files)
        found |= {file: [StoredShard(name, *group) for group in groups[file]] for file in files}
        own = [shard for file in files for shard in found[file]]
        for problem in format.missing_files(listing, [shard.files[0] for shard in own]):
            raise JobError(f"{problem}\n{NAME_THEM}")
        for shard in own:
            used.update([file.path for file in shard.files], format.side_files(shard.path))
    for file, verdict in zip(listing.files, verdicts, strict=True):
        if file.path not in used and (verdict.error or not verdict.format or not found):
            for broken in sorted(FORMATS.keys() - FORMATS.usable.keys()):
                format_named(broken)  # raises its error, since it might have known the file
            if verdict.error:
                raise JobError(f"{one_line(file.path)} {verdict.error}")
    for reason in (NOT_DATA, _NOT_A_SHARD):
        listing.skipped[reason] = [path for path in listing.skipped[reason] if path not in used]
    return list(dict.fromkeys(shard for file in listing.files for shard in found.get(file, ())))


def of_one_kind(
    listing: Listing, shards: Sequence[StoredShard], *, has_options: bool = True
) -> list[StoredShard]:
    """Applies the rule for folders to shards. Outputs of ours are one kind, whatever the format."""
    found = {file.path: file for file in listing.files}
    kinds = {}
    for shard in shards:
        words = shard.format
        if shard.is_ours:
            words = "outputs of beam-jobs"
        elif words != TABLE and FORMATS.usable[words].is_text:
            words = f"JSON named {suffix_of(shard.path) or 'without an extension'}"
        first = found.get(shard.path) or replace(shard.files[0], named=False)
        kinds[first] = Kind(words)
    slivers = keep_one_kind(listing, kinds, has_options=has_options)
    return [shard for shard in shards if shard.path not in slivers]


def is_shard(file: InputFile) -> bool:
    """Whether a file is in some format. A table, or one JSON object, may be mere metadata."""
    if is_pointer(file):
        return True
    try:
        verdict = _judge(file)
    except JobError:  # it is one, and cannot be read as it is
        return True
    return verdict.format not in (None, TABLE) and not verdict.is_lone_object


def _judge(file: InputFile, encoding: str | None = None) -> _Verdict:
    found = detect(file, FORMATS.usable.values(), encoding)
    if found.mismatch:
        return _Verdict(error=found.mismatch)
    if found.content is Content.TABLE and found.text.strip():
        return _Verdict(TABLE)
    if found.format is None:
        return _Verdict(error=_why_unreadable(file, found) if is_meant(file) else "")
    if found.compression and not found.format.may_be_compressed:
        raise JobError(
            f"{one_line(file.path)} is compressed, and is read in place. Unpack it first."
        )
    is_small_json = found.format.is_text and file.name.endswith(".json") and file.size < HEAD_BYTES
    has_several = found.text.lstrip().startswith("[") or "\n{" in found.text
    return _Verdict(found.format.name, is_small_json and not has_several)


def _why_unreadable(file: InputFile, found: Detected) -> str:
    if found.content is Content.ARCHIVE:
        return "is an archive. Unpack it first."
    if found.other:
        return f"is {found.other}."
    if not file.size or not (file.named or found.text.strip()):  # no record is lost
        return ""
    return "is in none of the formats that beam-jobs reads. A plug-in's format must be installed."
