"""From what a user typed to a list of files, in natural order."""

import fnmatch
import glob
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from trainshards.core.display import as_size, one_line
from trainshards.core.errors import JobError, UsageError
from trainshards.storage.files import InputFile
from trainshards.storage.globs import Globs, matching_objects
from trainshards.storage.locations import PathLike, locate
from trainshards.storage.objects import ObjectPath

Paths = PathLike | Sequence[PathLike]
Held = Mapping[str, tuple[int, str]]  # the size and the version of each file, by its path

NOT_DATA = "a README, licence, marker or index"
HIDDEN = "hidden"
NOT_A_FILE = "a broken link or a special file"
MISNAMED = "not what its name says"
REPEATED = "given or found twice, and read once"
EXCLUDED = "excluded"
NOT_INCLUDED = "not included"

# A name counts only with the extensions of prose, so license.jsonl and readme_data.txt are data.
_NEVER_DATA = {
    NOT_DATA: re.compile(
        r"((?i:readme([._-][a-z]{2}([_-][a-z]{2,4})?)?|licen[cs]e)"
        r"|(?i:licen[cs]e[._-](mit|apache|bsd|[al]?gpl|cc|odc)\b)([\w-]|\.\d)*"
        r"|(README|LICEN[CS]E)[_-][\w-]+|COPYING|NOTICE|AUTHORS|CHANGELOG|CITATION"
        r")(?i:\.md|\.txt|\.rst|\.cff)?|(?i:readme[._-].*\.md)"
        r"|_SUCCESS|checksums?\.txt|(MD5|SHA\d+)SUMS|.*\.(idx|index|crc|md5|sha256)"
        r"|.*mindrecord\d*\.db|dataset_(infos?|dict)\.json|requirements\.txt"
        r"|package-lock\.json|.*\.lock"
    ),
    "a backup or a scratch file": re.compile(
        r"(?is).*(~|\.(bak\d*|backup|orig|old|te?mp|swp))(\.(gz|zst|bz2|xz))?"
        r"|#.*#|nohup\.out.*|slurm-\d.*\.out"
    ),
}
_ARCHIVE = re.compile(r"(?i)\.(zip|tgz|tar(\.\w+)?)$")


class Skipped(NamedTuple):
    """A file that was found and not read. `bytes` is None for a folder that was not entered."""

    path: str
    bytes: int | None
    reason: str


@dataclass
class Listing:
    """The files to read, and by reason those that are left out.

    Attributes:
        found_by: The folder or glob that led to each path, but for those that the user named.
        sizes: The size of each file that was found, by its path.
        is_archive: Whether the files are the members of an archive, which is the only pattern.
        held: The files whose content the output has or gets anyway. They count for the kinds.
    """

    patterns: list[str]
    files: list[InputFile] = field(default_factory=list)
    skipped: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    found_by: dict[str, str] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)
    globs: Globs = field(default_factory=Globs)
    is_archive: bool = False
    held: Held = field(default_factory=dict)

    def root_of(self, path: str) -> str:
        """The input that gave a path. For a file that was named, that is the path itself."""
        return self.found_by.get(path, path)

    def reason_to_skip(self, path: str, pattern: str) -> str | None:
        """Why a file that `pattern` gave is left out by its name, if it is."""
        name, including = os.path.basename(path), self.globs.includes(path, pattern)
        if self.globs.excludes(path, pattern):
            return EXCLUDED
        # An archive that is named is searched like a folder that is named.
        if self.globs.include and not including and not (path == pattern and _ARCHIVE.search(name)):
            return NOT_INCLUDED
        if path == pattern or not (reason := _never_data(name)):
            return None
        # A glob such as *.bak asks for these very files, and * does not.
        asked = [os.path.basename(one) for one in (pattern, *including)]
        asked = [one.replace("*", "") for one in asked if fnmatch.fnmatchcase(name, one)]
        return None if any(map(_never_data, asked)) else reason

    def unchosen(self) -> set[str]:
        """The paths that `include` or `exclude` left out."""
        return {*self.skipped[EXCLUDED], *self.skipped[NOT_INCLUDED]}

    def is_new(self, file: InputFile) -> bool:
        """Whether it is to be read, and is not among those that are held."""
        return file.path not in self.held

    def leave_out(self, paths: Collection[str], reason: str) -> None:
        """Moves these files from those to read to those that are skipped."""
        self.skipped[reason] += [file.path for file in self.files if file.path in paths]
        self.files = [file for file in self.files if file.path not in paths]

    def skipped_files(self) -> list[Skipped]:
        """All that is left out, in natural order."""
        reasons = {path: reason for reason, paths in self.skipped.items() for path in paths}
        in_order = sorted(reasons, key=natural_key)
        return [Skipped(path, self.sizes.get(path), reasons[path]) for path in in_order]

    def notices(self) -> tuple[str, ...]:
        """A line for each reason to skip, with a count, up to three names and the size."""
        lines = []
        for reason, paths in self.skipped.items():
            names = [*map(os.path.basename, paths[:3]), *(["..."] if paths[3:] else [])]
            size = sum(self.sizes.get(path, 0) for path in paths)
            line = f"Skipped {len(paths):,} ({reason}): {', '.join(names)}"
            if paths:
                lines.append(one_line(f"{line} ({as_size(size)})" if size else line))
        return tuple(lines)

    def nothing_found(self, what: str) -> JobError:
        """The error to raise, which also says what was skipped."""
        headline = one_line(f"No {what} in {', '.join(self.patterns)}.")
        return JobError("\n".join([headline, *self.notices()]))


def as_patterns(paths: Paths) -> list[str]:
    """One path or several, as a list of absolute paths and URLs that is never empty."""
    several = [paths] if isinstance(paths, str | os.PathLike) else paths
    patterns = [str(locate(path)) for path in several]
    if not patterns:
        raise UsageError("no input path was given")
    return patterns


def list_files(
    patterns: list[str], exclude: Sequence[str] = (), globs: Globs | None = None
) -> Listing:
    """Expands files, folders and globs, in the order given. A file is listed once.

    `exclude` are the run's output folders, which may lie inside an input folder.
    """
    listing = Listing(patterns, globs=globs or Globs())
    outputs = {os.path.realpath(folder) for folder in exclude if os.path.isdir(folder)}
    seen: set[str] = set()
    for pattern in patterns:
        if output := _holder(pattern, exclude):
            raise JobError(
                f"The output folder {output} holds the job's own input. Choose another `output`."
            )
        if isinstance(location := locate(pattern), ObjectPath):
            _list_objects(location, exclude, listing)
        else:
            for path in _matches(pattern, exclude):
                _visit(path, pattern, outputs, seen, listing)
    # A file that is named is wanted, even if a search found it first.
    named = set(patterns)
    listing.files = [replace(f, named=True) if f.path in named else f for f in listing.files]
    for paths in map(listing.skipped.__getitem__, _NEVER_DATA):
        paths[:] = [path for path in paths if path not in named]
    return listing


def _never_data(name: str) -> str | None:
    return next((why for why, names in _NEVER_DATA.items() if names.fullmatch(name)), None)


def _visit(path: str, pattern: str, outputs: set[str], seen: set[str], listing: Listing) -> None:
    if not (named := path == pattern):
        listing.found_by.setdefault(path, pattern)
    file = InputFile.at(Path(path), named) if os.path.isfile(path) else None
    if file:
        listing.sizes[path] = file.size
    if not named and os.path.basename(path).startswith("."):
        listing.skipped[HIDDEN].append(path)
    elif not (file or os.path.isdir(path)):
        if named:
            raise JobError(
                f"{one_line(path)} is not a regular file. Save its content to one first."
            )
        listing.skipped[NOT_A_FILE].append(path)
    elif file and (reason := listing.reason_to_skip(path, pattern)):
        listing.skipped[reason].append(path)
    elif (identity := os.path.realpath(path)) in outputs:
        return
    elif identity in seen:
        listing.skipped[REPEATED].append(path)
    elif file:
        seen.add(identity)
        listing.files.append(file)
    else:
        seen.add(identity)
        for child in sorted(os.listdir(path), key=natural_key):
            _visit(os.path.join(path, child), pattern, outputs, seen, listing)


def _list_objects(pattern: ObjectPath, exclude: Sequence[str], listing: Listing) -> None:
    if not (found := matching_objects(pattern)):
        raise JobError(f"No file matches {pattern}.")
    seen = {file.path for file in listing.files}
    for file, is_hidden in sorted(found, key=lambda match: natural_key(match[0].path)):
        if _holder(file.path, exclude):
            continue
        if not file.named:
            listing.found_by.setdefault(file.path, str(pattern))
        listing.sizes[file.path] = file.size
        if is_hidden or file.path in seen:
            listing.skipped[HIDDEN if is_hidden else REPEATED].append(file.path)
        elif reason := listing.reason_to_skip(file.path, str(pattern)):
            listing.skipped[reason].append(file.path)
        else:
            listing.files.append(file)


def _matches(pattern: str, exclude: Sequence[str]) -> list[str]:
    if os.path.exists(pattern):
        return [pattern]
    matches = [path for path in _glob(pattern) if not _holder(path, exclude)]
    if not matches:
        raise JobError(f"No file matches {pattern}.")
    return sorted(matches, key=natural_key)


def _holder(path: str, folders: Sequence[str]) -> str | None:
    return next((folder for folder in folders if is_within(path, folder)), None)


def natural_key(path: str) -> tuple[list[list[str | int]], str]:
    """Sorts 2 before 10."""
    parts = [re.split(r"([0-9]+)", name) for name in path.split("/")]
    return [[int(run) if i % 2 else run for i, run in enumerate(part)] for part in parts], path


def is_within(path: str, folder: str) -> bool:
    """A folder is within itself. Local links are followed."""
    if "://" in path or "://" in folder:
        return f"{path}/".startswith(f"{folder}/")
    real_folder = os.path.realpath(folder)
    return os.path.commonpath([os.path.realpath(path), real_folder]) == real_folder


def _glob(pattern: str) -> Iterator[str]:
    """The folders that exist are taken literally, so that `d[1]/*` never reads `d1`."""
    folder = os.path.dirname(pattern)
    while not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    for match in glob.iglob(os.path.relpath(pattern, folder), root_dir=folder, recursive=True):
        yield os.path.join(folder, match)
