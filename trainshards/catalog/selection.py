"""The rule for what a folder, a glob or an archive holds.

The files that are never data are gone by now. Of the rest, one kind is read. Other kinds are
skipped only if together they are a sliver. Otherwise the user must choose, and the error gives the
globs to type. Files that the user named, or chose with `include`, are read whatever their kind.
"""

import hashlib
import os
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from trainshards.core.display import as_size, one_line, plural
from trainshards.core.errors import JobError
from trainshards.storage.compression import compression_of, read_blocks, unpacked_head
from trainshards.storage.files import InputFile
from trainshards.storage.globs import literal, matches
from trainshards.storage.listing import Listing
from trainshards.storage.signatures import COMPRESSED_SUFFIX

COPY = "a copy, so read once"
_SLIVER_SHARE, _SLIVER_BYTES = 0.01, 2**20
_SLIVER_FILES, _SLIVER_FILES_OF_A_KIND = 5, 2
_SHORT_OPTION, _LONG_OPTION = 60, 2000  # in characters
_ENDING = re.compile(r"\.[A-Za-z]\w*(\.(gz|gzip|zst|zstd|bz2|xz))?$")
# What browsers, file managers and people add to the name of a copy.
_MARK_OF_COPY = re.compile(r"(?i)( ?\(\d+\)|[ ._-]+(copy|bak|backup|old|orig)( \d+)?|~)(?=[./]|$)")


class Kind(NamedTuple):
    """Files that are alike, by the words that describe them.

    A `doubtful` kind never displaces another, and one that is not `readable` cannot be chosen.
    """

    words: str
    doubtful: bool = False
    readable: bool = True


def searches(listing: Listing, files: Iterable[InputFile]) -> dict[str, list[InputFile]]:
    """The files that the rule applies to, by the folder, glob or archive that gave them."""
    found = defaultdict(list)
    for file in files:
        if not file.named and file.path in listing.found_by:
            found[listing.found_by[file.path]].append(file)
    return {
        pattern: own
        for pattern, own in found.items()
        if not all(listing.globs.includes(file.path, pattern) for file in own)
    }


def keep_one_kind(
    listing: Listing, kinds: Mapping[InputFile, Kind], *, has_options: bool = True
) -> set[str]:
    """Skips the slivers and returns their paths. Raises JobError if the user must choose.

    Without `has_options`, the caller takes no `include` or `exclude`, so the error offers none.
    """
    slivers: set[str] = set()
    for pattern, files in searches(listing, kinds).items():
        by_kind = defaultdict(list)
        for file in files:
            by_kind[kinds[file]].append(file)
        main, *others = ranked = sorted(by_kind, key=lambda kind: -bytes_of(by_kind[kind]))
        if not others or not any(kind.readable for kind in ranked):
            continue
        rest = [file for kind in others for file in by_kind[kind]]
        if main.doubtful or not main.readable or not _is_sliver(rest, by_kind[main], kinds):
            raise _undecided(
                listing, pattern, {kind: by_kind[kind] for kind in ranked}, has_options
            )
        listing.skipped[f"a sliver beside the {main.words}"] += (file.path for file in rest)
        slivers.update(file.path for file in rest)
    return slivers


def skip_copies(listing: Listing, files: Sequence[InputFile]) -> set[str]:
    """Skips the compressed form of a file, or a copy that is named so, and returns their paths.

    Raises JobError if the two differ, since only the user knows which one is wanted.
    """
    by_name: dict[str, dict[str, InputFile]] = defaultdict(dict)
    for file in files:
        by_name[_MARK_OF_COPY.sub("", _unpacked_path(file))][file.path] = file
    equal, doubtful = [], []
    for alike in by_name.values():
        first, *others = sorted(alike.values(), key=lambda file: len(file.path))
        for other in (other for other in others if _is_copy(first, other)):
            # Only the start of an archive's member is at hand.
            if not listing.is_archive and _digest(first) == _digest(other):
                equal.append(other.path)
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


def to_leave_out(listing: Listing, files: Sequence[InputFile], among: Sequence[InputFile]) -> str:
    """The option to type, so that these files are left out and the others stay."""
    return _typed("exclude", globs_for(listing, files, among))


def globs_for(
    listing: Listing, files: Sequence[InputFile], among: Sequence[InputFile]
) -> list[str]:
    """Globs that match `files` and no others `among` those: by ending, or else by name or path."""
    wanted = {file.path for file in files}
    others = [file.path for file in among if file.path not in wanted]
    names = {os.path.basename(path) for path in others}
    by_ending = defaultdict(list)
    for file in files:
        ending = _ENDING.search(file.name)
        by_ending[f"*{literal(ending[0])}" if ending else "*"].append(file)
    prefix, globs = _prefix(listing, files), []
    for glob, own in by_ending.items():
        if not any(matches(prefix + glob, path, listing.root_of(path)) for path in others):
            globs.append(prefix + glob)
            continue
        for file in own:
            globs.append(literal(file.path) if file.name in names else prefix + literal(file.name))
    return list(dict.fromkeys(globs))


def bytes_of(files: Iterable[InputFile]) -> int:
    """The sum of their sizes as stored."""
    return sum(file.size for file in files)


def _is_sliver(
    rest: list[InputFile], main: list[InputFile], kinds: Mapping[InputFile, Kind]
) -> bool:
    """Many small files may be the data, beside one large fixture, so their number counts too."""
    most_bytes = min(_SLIVER_BYTES, _SLIVER_SHARE * bytes_of([*main, *rest]))
    most_alike = max(Counter(kinds[file] for file in rest).values())
    are_few = len(rest) <= _SLIVER_FILES and most_alike <= _SLIVER_FILES_OF_A_KIND
    return bytes_of(rest) <= most_bytes and (are_few or len(rest) <= len(main))


def _undecided(
    listing: Listing, pattern: str, by_kind: dict[Kind, list[InputFile]], has_options: bool
) -> JobError:
    everything = [file for files in by_kind.values() for file in files]
    lines = [f"{one_line(pattern)} holds several kinds of files. Choose which are the data:"]
    for kind, files in by_kind.items():
        amount = f"{plural(len(files), 'file')}, {as_size(bytes_of(files))}"
        lines.append(f"  {one_line(kind.words)}: {amount}, such as {one_line(files[0].name)}")
        if kind.readable and has_options:
            lines.append(f"    to read only these: {_to_read_only(listing, files, everything)}")
    if not has_options:
        lines.append("Give a glob that matches only one kind.")
    elif sum(kind.readable for kind in by_kind) > 1:
        lines.append(f"To read them all: {_typed('include', ['*'])}")
    return JobError("\n".join(lines))


def _to_read_only(listing: Listing, files: list[InputFile], among: list[InputFile]) -> str:
    own = {file.path for file in files}
    indirect = to_leave_out(listing, [file for file in among if file.path not in own], among)
    if len(listing.patterns) > 1 or listing.is_archive:
        return indirect  # `include` holds for all inputs at once, and would cut down the others
    direct = _typed("include", globs_for(listing, files, among))
    choice = direct if len(direct) <= max(len(indirect), _SHORT_OPTION) else indirect
    # Rather than hundreds of names, take in the odd files with the same endings.
    endings = globs_for(listing, files, files)
    if len(choice) > _LONG_OPTION and "*" not in endings:
        return _typed("include", endings)
    return choice


def _prefix(listing: Listing, files: Sequence[InputFile]) -> str:
    """Keeps a glob to the input that these files are from. Archives alike get the same choice."""
    if listing.is_archive:
        name = os.path.basename(listing.patterns[0])
        ending = _ENDING.search(name)
        return f"*{literal(ending[0])}/**/" if ending else f"{literal(name)}/**/"
    if len(listing.patterns) == 1:
        return ""
    folders = os.path.commonprefix([file.path.split("/")[:-1] for file in files])
    return f"{literal('/'.join(folders))}/**/"


def _typed(option: str, globs: Sequence[str]) -> str:
    return f"`{option}` {shlex.join(globs)}"


def _unpacked_path(file: InputFile) -> str:
    return COMPRESSED_SUFFIX.sub("", re.sub(r"\.tgz$", ".tar", file.path))


def _digest(file: InputFile) -> bytes:
    digest = hashlib.sha256()
    with file.open() as stream:
        for block in read_blocks(stream, file.path, compression_of(file.head(16))):
            digest.update(block)
    return digest.digest()


def _is_copy(original: InputFile, other: InputFile) -> bool:
    """A compressed form counts even if it differs, since the file was edited after unpacking."""
    if _unpacked_path(original) == _unpacked_path(other) and not (original.named and other.named):
        return True
    start, longer = sorted((unpacked_head(file)[1] for file in (original, other)), key=len)
    return bool(start) and longer.startswith(start)
