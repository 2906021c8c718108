"""Finds the input files that repeat another, so that their records are read only once.

`skip_copies` goes by names while a source is planned, and so can also stop at a copy that was
edited. `copies_among` then goes by content alone, across all of a job's sources.
"""

import os
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

from trainshards.catalog.digests import START_BYTES, start_of, unpacked_digest
from trainshards.catalog.manifest import read_manifest
from trainshards.catalog.outputs import output_around
from trainshards.catalog.selection import to_leave_out
from trainshards.core.display import one_line
from trainshards.core.errors import JobError
from trainshards.storage.decoding import unpacked_head
from trainshards.storage.files import InputFile, for_each_file
from trainshards.storage.listing import Listing, literal
from trainshards.storage.signatures import COMPRESSED_SUFFIX

COPY = "a copy, so read once"
_PATHS_SHOWN = 10

# What browsers, file managers and people add to the name of a copy.
_MARK_OF_COPY = re.compile(r"(?i)( ?\(\d+\)|[ ._-]+(copy|bak|backup|old|orig)( \d+)?|~)(?=[./]|\Z)")


def skip_copies(listing: Listing, files: Sequence[InputFile]) -> set[str]:
    """Skips the compressed form of a file, or a copy that is named so, and returns their paths.

    Raises JobError if the two differ, since only the user knows which one is wanted.
    """
    keys = _unmarked(list(map(_unpacked_path, files)))
    counts = Counter(keys)
    by_name: dict[str, dict[str, InputFile]] = defaultdict(dict)
    for key, file in zip(keys, files, strict=True):
        if counts[key] > 1:
            by_name[key][file.path] = file
    equal, doubtful = [], []
    for alike in by_name.values():
        first, *others = sorted(alike.values(), key=lambda file: len(file.path))
        for other in (other for other in others if _is_copy(first, other)):
            # Only the start of an archive's member is at hand.
            if not listing.is_archive and unpacked_digest(first) == unpacked_digest(other):
                equal.append(other.path)
                listing.originals[other.path] = first.path
            else:
                doubtful.append((first, other))
    if doubtful:
        original, copy = doubtful[0]
        count = f", and {len(doubtful) - 1:,} more files are such copies" if doubtful[1:] else ""
        option = to_leave_out(listing, [copy for _, copy in doubtful], files)
        raise JobError(
            f"{one_line(copy.path)} seems to be a copy of {one_line(original.name)}{count}, "
            f"so the records would be read twice.\nTo read them once: {option}"
        )
    listing.skipped[COPY] += equal
    return set(equal)


def copies_among(files: Sequence[InputFile]) -> dict[InputFile, str]:
    """Maps each file that has an earlier one's content, packed or not, to that one's path.

    Each test is dearer than the one before, and is only for the files that are still alike.
    """
    is_packed_alike = len({"".join(COMPRESSED_SUFFIX.findall(file.name)) for file in files}) <= 1
    by_size = defaultdict(list)
    for file in files:
        by_size[file.size if is_packed_alike else None].append(file)
    groups = _alike(by_size.values(), lambda file: start_of(file).sha256)
    groups = [group for group in groups if not are_of_one_output(group)]
    if is_packed_alike:
        groups = _alike(groups, _middle)
    return {
        file: first.path
        for first, *others in _alike(groups, unpacked_digest)
        for file in others
        if not are_of_one_output([first, file])
    }


def copy_notices(copies: Mapping[InputFile, str]) -> list[str]:
    """Words a notice about the copies, if there are any. A file is no copy of its own path."""
    pairs = [(file.path, original) for file, original in copies.items() if file.path != original]
    if not pairs:
        return []
    more = ", ..." if pairs[1:] else ""
    return [f"Skipped {len(pairs):,} ({COPY}): {' is '.join(map(one_line, pairs[0]))}{more}"]


def refuse_copies(originals: Mapping[str, str]) -> None:
    """Raises JobError if there are copies, for a job with a step that reads a file's path.

    `originals` maps the path of each copy to that of the file which would be read for it.
    """
    if originals:
        (copy, original), *others = originals.items()
        count = f", and {len(others):,} more paths are such copies" if others else ""
        # A link to a folder is passed over even if that folder's files are excluded.
        is_folder = os.path.isdir(original)
        first = "give it as the input" if is_folder else excluding(originals.values())
        raise JobError(
            f"{one_line(copy)} is a copy of {one_line(original)}{count}. Only one would "
            "be read, and a condition or a step may judge the two paths differently.\n"
            f"To read only the copy: {first}\n"
            f"To read only the other: {excluding(originals)}"
        )


def excluding(paths: Iterable[str]) -> str:
    """Words the option that leaves out these very paths, or the first of many."""
    globs = list(dict.fromkeys(map(literal, paths)))
    return f"`exclude` {shlex.join(globs[:_PATHS_SHOWN])}{' ...' if globs[_PATHS_SHOWN:] else ''}"


def are_of_one_output(files: Iterable[InputFile]) -> bool:
    """Whether the files are shards of one output of ours, which repeats rows only on purpose."""
    folders = {file.location.parent for file in files}
    outputs = {output_around(folder, read_manifest) for folder in folders}
    return len(outputs) == 1 and None not in outputs


def _alike(
    groups: Iterable[Sequence[InputFile]], key: Callable[[InputFile], Hashable]
) -> list[list[InputFile]]:
    """Divides the groups by a key. A file that is alone, before or after, is dropped."""
    numbered = [(n, file) for n, group in enumerate(groups) if len(group) > 1 for file in group]
    keys = for_each_file(key, [file for _, file in numbered])
    by_key = defaultdict(list)
    for (number, file), own in zip(numbered, keys, strict=True):
        by_key[number, own].append(file)
    return [group for group in by_key.values() if len(group) > 1]


def _middle(file: InputFile) -> int:
    """Hashes the middle of a file, which tells apart shards that begin with a long header."""
    with file.open() as stream:
        stream.seek(file.size // 2)
        return hash(stream.read(START_BYTES))


def _unmarked(paths: list[str]) -> list[str]:
    """Takes the marks of a copy out of the paths. It searches each folder only once."""
    parts = [path.rpartition("/") for path in paths]
    folders = {folder: _MARK_OF_COPY.sub("", folder) for folder in {part[0] for part in parts}}
    # One search serves all names, since a slash ends a name as the end of the text does.
    names = _MARK_OF_COPY.sub("", "".join([f"{part[2]}/" for part in parts])).split("/")[:-1]
    return [f"{folders[part[0]]}/{name}" for part, name in zip(parts, names, strict=True)]


def _unpacked_path(file: InputFile) -> str:
    if file.path.endswith(".tgz"):
        return f"{file.path.removesuffix('.tgz')}.tar"
    return COMPRESSED_SUFFIX.sub("", file.path)


def _is_copy(original: InputFile, other: InputFile) -> bool:
    """Whether a file that is named like a copy also starts like the original.

    A compressed form counts whatever it holds, since the other may have been edited after
    unpacking.
    """
    if _unpacked_path(original) == _unpacked_path(other) and not (original.named and other.named):
        return True
    start, longer = sorted((unpacked_head(file)[1] for file in (original, other)), key=len)
    return bool(start) and longer.startswith(start)
