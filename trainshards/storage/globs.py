"""Matches globs without a disk: for objects, for absent files, and for `include` and `exclude`."""

import fnmatch
import glob
import os
import re
from typing import NamedTuple

from trainshards.core.display import UNPRINTABLE
from trainshards.storage.files import InputFile
from trainshards.storage.objects import ObjectPath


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
    parts = pattern.removeprefix("./").rstrip("/").split("/")[::-1]
    return any(_starts_like(names[:end][::-1], parts) for end in range(len(names), above, -1))


def literal(path: str) -> str:
    """A glob for exactly this path, which can be printed and does not look like a flag."""
    escaped = UNPRINTABLE.sub("?", glob.escape(path)).replace("`", "[`]")
    return re.sub("^-", "[-]", escaped)


def matching_objects(pattern: ObjectPath) -> list[tuple[InputFile, bool]]:
    """Each with whether it is hidden. A folder that exists is taken literally."""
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
