"""Matches globs without a disk, by the rules of one: for objects, and for files that are absent."""

import fnmatch
import re

from trainshards.storage.files import InputFile
from trainshards.storage.objects import ObjectPath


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
