"""From what a user typed to a list of files in natural order, and of those left out.

A disk and an object store follow the same rules.
"""

import fnmatch
import functools
import glob
import itertools
import os
import re
import stat
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from trainshards.core.display import UNPRINTABLE, as_size, one_line
from trainshards.core.errors import JobError, UsageError
from trainshards.storage.files import InputFile, for_each_file
from trainshards.storage.hub import HubPath
from trainshards.storage.locations import PathLike, locate
from trainshards.storage.objects import ObjectPath
from trainshards.storage.signatures import COMPRESSIONS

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
        rf"(?is).*(~|\.(bak\d*|backup|orig|old|te?mp|swp))(\.({COMPRESSIONS}))?"
        r"|#.*#|nohup\.out.*|slurm-\d.*\.out"
    ),
}
_ARCHIVE = re.compile(r"(?i)\.(zip|tgz|tar(\.\w+)?)$")
_POINTER_START = b"version https://git-lfs.github.com/spec/"
_POINTER_SIZES = range(120, 200)  # three lines, of which only the size varies in length
_NAMES_SHOWN = 5
_NUMBER = re.compile(r"([0-9]+)")
MEDIA = re.compile(r"\.(png|jpe?g|gif|webp|ico|psd|mp[34]|wav|flac|ogg|mov|[ot]tf|woff2?)$", re.I)


class Globs(NamedTuple):
    """The user's choice among the files of the input. `matches` says how a glob is read."""

    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()

    def includes(self, path: str, root: str) -> list[str]:
        """The globs of `include` that match."""
        return [one for one in self.include if matches(one, path, root)]

    def excludes(self, path: str, root: str) -> bool:
        """Whether a glob of `exclude` matches."""
        return any(matches(one, path, root) for one in self.exclude)


def matches(pattern: str, path: str, root: str) -> bool:
    """Whether the glob matches the end of the path, or of one of its folders below `root`.

    So `*.txt`, `drafts`, `data/drafts/*.txt` and the whole path all match /data/drafts/a.txt, if
    the search began in /data. `root` is the input that gave the path.
    """
    names = path.split("/")
    above = min(len(os.path.commonprefix([names, root.split("/")])), len(names) - 1)
    # Both are reversed, so that matching their starts matches their ends.
    parts = pattern.removeprefix("./").rstrip("/").split("/")[::-1]
    return any(_starts_like(names[:end][::-1], parts) for end in range(len(names), above, -1))


def literal(path: str) -> str:
    """A glob for exactly this path, which can be printed and does not look like a flag."""
    escaped = UNPRINTABLE.sub("?", glob.escape(path)).replace("`", "[`]")
    return re.sub("^-", "[-]", escaped)


def matching_objects(pattern: ObjectPath) -> list[tuple[InputFile, bool]]:
    """Finds the objects that a path or a glob names, each with whether it is hidden.

    A folder that exists is taken literally, even if its name looks like a glob.
    """
    if info := pattern.info():
        return [(InputFile(pattern, info.size, info.version), False)]
    folder = pattern
    while folder.key and not folder.is_dir():
        if not re.search(r"[*?[]", folder.key):
            return []
        folder = folder.parent
    parts = [part for part in pattern.key.removeprefix(folder.key).split("/") if part]
    return [
        (InputFile(folder / key, size, version, named=False), "/." in f"/{key}")
        for key, size, version in folder.objects()
        if _starts_like(key.split("/"), parts)
    ]


def would_match(pattern: str, path: str) -> bool:
    """Whether a search for `pattern` would find `path`, if there were such a file."""
    parts, names = pattern.split("/"), path.split("/")
    while parts and names and parts[0] == names[0]:
        del parts[0], names[0]
    return _starts_like(names, parts)


def _starts_like(names: list[str], parts: list[str]) -> bool:
    """Whether the pattern matches the path, or a folder that holds it."""
    if not (parts and names):
        return not parts
    if parts[0] == "**":
        return any(_starts_like(names[skip:], parts[1:]) for skip in range(len(names)))
    return fnmatch.fnmatchcase(names[0], parts[0]) and _starts_like(names[1:], parts[1:])


class Skipped(NamedTuple):
    """A file that was found and not read. `bytes` is None for a folder that was not entered."""

    path: str
    bytes: int | None
    reason: str


@dataclass
class Listing:
    """The files to read, and the paths that are left out, grouped by the reason.

    Attributes:
        found_by: The folder or glob that led to each path, but for those that the user named.
        sizes: The size of each file that was found, by its path.
        originals: For each link or named copy that is skipped, the path that is read instead.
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
    originals: dict[str, str] = field(default_factory=dict)

    def root_of(self, path: str) -> str:
        """The input that gave a path. For a file that was named, that is the path itself."""
        return self.found_by.get(path, path)

    def reason_to_skip(self, path: str, pattern: str) -> str | None:
        """Why a file that `pattern` gave is left out by its name, if it is."""
        name = path.rpartition("/")[2]
        including = self.globs.includes(path, pattern) if self.globs.include else []
        if self.globs.exclude and self.globs.excludes(path, pattern):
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
        """Whether the file has to be read, because the output does not hold its content yet."""
        return file.path not in self.held

    def leave_out(self, paths: Collection[str], reason: str) -> None:
        """Moves these files from those to read to those that are skipped."""
        if not paths:
            return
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
            if paths:  # looking a reason up leaves an empty list
                lines.append(one_line(f"{line} ({as_size(size)})" if size else line))
        return tuple(lines)

    def nothing_found(self, what: str) -> JobError:
        """The error to raise, which also says what was skipped."""
        headline = one_line(f"No {what} in {', '.join(self.patterns)}.")
        return JobError("\n".join([headline, *self.notices()]))


def as_patterns(paths: Paths) -> list[str]:
    """One path or several, as a list of absolute paths and URLs that is never empty.

    A path on the hub gains the commit that its branch stands at now.
    """
    commits: dict[str, str] = {}
    several = [paths] if isinstance(paths, str | os.PathLike) else paths
    patterns = [str(locate(path, commits)) for path in several]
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
    seen: dict[str, str] = {}  # the first path to each real one
    for pattern in patterns:
        if output := _folder_around(pattern, exclude):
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
    for why, names in _NEVER_DATA.items():
        if names.fullmatch(name):
            return why
    return None


def _visit(
    path: str,
    pattern: str,
    outputs: set[str],
    seen: dict[str, str],
    listing: Listing,
    real_path: str | None = None,
) -> None:
    """Adds a local path to the listing, or notes why it is skipped. It enters folders.

    `real_path` is the path without links, where that is known. Finding it takes a call to the
    system for each folder above.
    """
    named = path == pattern
    if not named:
        listing.found_by.setdefault(path, pattern)
    if file := _regular_file(path, named):
        listing.sizes[path] = file.size
    if not named and path.rpartition("/")[2].startswith("."):
        listing.skipped[HIDDEN].append(path)
    elif not (file or os.path.isdir(path)):
        if named:
            raise JobError(
                f"{one_line(path)} is not a regular file. Save its content to one first."
            )
        listing.skipped[NOT_A_FILE].append(path)
    elif file and (reason := listing.reason_to_skip(path, pattern)):
        listing.skipped[reason].append(path)
    elif (identity := real_path or os.path.realpath(path)) in outputs:
        return
    elif identity in seen:
        listing.skipped[REPEATED].append(path)
        if seen[identity] != path and not listing.globs.excludes(path, pattern):
            listing.originals[path] = seen[identity]
    elif file:
        seen[identity] = path
        listing.files.append(file)
    else:
        seen[identity] = path
        above = os.path.join(identity, "")
        for child in sorted(os.scandir(path), key=_name_key):
            real_path = None if child.is_symlink() else above + child.name
            _visit(child.path, pattern, outputs, seen, listing, real_path)


def _regular_file(path: str, named: bool) -> InputFile | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return InputFile.of_status(path, status, named) if stat.S_ISREG(status.st_mode) else None


def _list_objects(pattern: ObjectPath, exclude: Sequence[str], listing: Listing) -> None:
    """Adds the objects that match to the listing, by the rules that `_visit` applies on a disk."""
    if not (found := matching_objects(pattern)):
        advice = ""
        if isinstance(pattern, HubPath) and pattern.key:
            advice = f"\nPaths name files, and not splits. To see the choices, give {pattern.root}."
        raise JobError(f"No file matches {pattern}.{advice}")
    seen = {file.path for file in listing.files}
    for file, is_hidden in sorted(found, key=lambda match: natural_key(match[0].path)):
        if _folder_around(file.path, exclude):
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
    matches = [path for path in _glob(pattern) if not _folder_around(path, exclude)]
    if not matches:
        raise JobError(f"No file matches {pattern}.")
    return sorted(matches, key=natural_key)


def _folder_around(path: str, folders: Sequence[str]) -> str | None:
    return next((folder for folder in folders if is_within(path, folder)), None)


def natural_key(path: str) -> tuple[list[list[str | int]], str]:
    """A key that sorts the numbers in a path by their value, so that 2 comes before 10."""
    return list(map(_with_numbers, path.split("/"))), path


def _name_key(entry: os.DirEntry[str]) -> tuple[list[str | int], str]:
    return _with_numbers(entry.name), entry.name


@functools.lru_cache(2**10)  # the folders come again for each of their files
def _with_numbers(name: str) -> list[str | int]:
    runs: list[str | int] = list(_NUMBER.split(name))
    runs[1::2] = map(int, runs[1::2])
    return runs


def upwards(path: str) -> Iterator[str]:
    """Yields a path, and then each folder or archive that it lies in, from the nearest on."""
    return (path.rsplit("/", depth)[0] for depth in range(max(1, path.count("/"))))


def is_within(path: str, folder: str) -> bool:
    """Whether the path is the folder or lies in it. Local links are followed."""
    if "://" in path or "://" in folder:
        return f"{path}/".startswith(f"{folder}/")
    real_folder = os.path.realpath(folder)
    return os.path.commonpath([os.path.realpath(path), real_folder]) == real_folder


def _glob(pattern: str) -> Iterator[str]:
    """Expands a glob. Folders that exist are taken literally, so `d[1]/*` never reads `d1`."""
    folder = os.path.dirname(pattern)
    while not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    for match in glob.iglob(os.path.relpath(pattern, folder), root_dir=folder, recursive=True):
        yield os.path.join(folder, match)


def is_pointer(file: InputFile) -> bool:
    """Whether the file is a pointer of Git LFS. Only files of a pointer's size are opened."""
    return file.size in _POINTER_SIZES and file.head(len(_POINTER_START)) == _POINTER_START


def pointers_error(paths: Sequence[str]) -> JobError:
    """The error that names pointers of Git LFS, and says how to get the real files."""
    names = [*paths[:_NAMES_SHOWN], "..."] if len(paths) > _NAMES_SHOWN else paths
    headline = f"Git LFS pointers stand in the place of {len(paths):,} of the input's files:"
    remedy = "Run `git lfs pull` in their repository to download the files."
    return JobError("\n".join([headline, *(f"  {one_line(name)}" for name in names), remedy]))


def refuse_pointers(listing: Listing) -> None:
    """Raises JobError if Git LFS has left pointers in the place of some of the files.

    Pointers to pictures and the like are only skipped, since no job reads those.
    """
    small = [file for file in listing.files if file.size in _POINTER_SIZES]
    pointers = list(itertools.compress(small, for_each_file(is_pointer, small)))
    if needed := [file.path for file in pointers if file.named or not MEDIA.search(file.name)]:
        raise pointers_error(needed)
    listing.leave_out({file.path for file in pointers}, "media that `git lfs pull` has not fetched")
