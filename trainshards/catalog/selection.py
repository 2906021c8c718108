"""The rule for what a folder, a glob or an archive holds.

The files that are never data are gone by now. Of the rest, one kind is read. Other kinds are
skipped only if together they are a sliver. Otherwise the user must choose, and the error gives the
globs to type. Files that the user named, or chose with `include`, are read whatever their kind.
"""

import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from trainshards.core.display import as_size, one_line, plural
from trainshards.core.errors import JobError
from trainshards.storage.files import InputFile
from trainshards.storage.listing import Listing, literal, matches
from trainshards.storage.signatures import COMPRESSIONS

_SLIVER_SHARE, _SLIVER_BYTES = 0.01, 2**20
_SLIVER_FILES, _SLIVER_FILES_OF_A_KIND = 5, 2
_SHORT_OPTION, _LONG_OPTION = 60, 2000  # in characters
_ENDING = re.compile(rf"\.[A-Za-z]\w*(\.({COMPRESSIONS}))?$")


class Kind(NamedTuple):
    """Files that are alike, by the words that describe them.

    A `doubtful` kind never displaces another, and one that is not `readable` cannot be chosen.
    """

    words: str
    doubtful: bool = False
    readable: bool = True


def searches(listing: Listing, files: Iterable[InputFile]) -> dict[str, list[InputFile]]:
    """Groups the files that the rule applies to by the folder, glob or archive that gave them."""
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
        if len(by_kind) == 1 or not any(kind.readable for kind in by_kind):
            continue
        ranked = dict(sorted(by_kind.items(), key=lambda pair: -bytes_of(pair[1])))
        main = next(iter(ranked))
        if main.doubtful or not main.readable or not _are_slivers(*ranked.values()):
            raise _undecided(listing, pattern, ranked, has_options)
        rest = [file.path for file in files if kinds[file] != main]
        listing.skipped[f"a sliver beside the {main.words}"] += rest
        slivers.update(rest)
    return slivers


def to_leave_out(listing: Listing, files: Sequence[InputFile], among: Sequence[InputFile]) -> str:
    """Words the option that leaves these files out, and keeps the others `among` those."""
    return _typed("exclude", _globs_for(listing, files, among))


def _globs_for(
    listing: Listing, files: Sequence[InputFile], among: Sequence[InputFile]
) -> list[str]:
    """Finds globs that match `files` and no others `among` those: by ending, name or path."""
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
    """Adds up the files' sizes as stored."""
    return sum(file.size for file in files)


def _are_slivers(main: list[InputFile], *others: list[InputFile]) -> bool:
    """Whether the other kinds are too small to be the data, beside the largest kind.

    Their number counts too, since many small files may be the data beside one large fixture.
    """
    size, count = sum(map(bytes_of, others)), sum(map(len, others))
    is_small = size <= min(_SLIVER_BYTES, _SLIVER_SHARE * (bytes_of(main) + size))
    are_few = count <= _SLIVER_FILES and max(map(len, others)) <= _SLIVER_FILES_OF_A_KIND
    return is_small and (are_few or count <= len(main))


def _undecided(
    listing: Listing, pattern: str, by_kind: dict[Kind, list[InputFile]], has_options: bool
) -> JobError:
    """Makes the error that shows each kind, with the option that chooses it."""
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
    """Words the option that reads only these files, as `include` unless that is much longer."""
    own = {file.path for file in files}
    indirect = to_leave_out(listing, [file for file in among if file.path not in own], among)
    if len(listing.patterns) > 1 or listing.is_archive:
        return indirect  # `include` holds for all inputs at once, and would cut down the others
    direct = _typed("include", _globs_for(listing, files, among))
    choice = direct if len(direct) <= max(len(indirect), _SHORT_OPTION) else indirect
    # Rather than hundreds of names, take in the odd files with the same endings.
    endings = _globs_for(listing, files, files)
    if len(choice) > _LONG_OPTION and "*" not in endings:
        return _typed("include", endings)
    return choice


def _prefix(listing: Listing, files: Sequence[InputFile]) -> str:
    """Gives the start of a glob that keeps it to these files' input, or to such archives."""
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
