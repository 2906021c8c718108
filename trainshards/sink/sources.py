"""Tells which source of the funnel an input file belongs to. A source is a path that was given."""

import functools
import glob
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from trainshards.storage.hub import without_commit
from trainshards.storage.listing import upwards, would_match

DOCUMENTS = "single documents"
"""The source of all the files that were given by name, and are one record each."""

_MOST_SOURCES = 100
_NUMBER = re.compile(r"([0-9]+)")


@dataclass(frozen=True)
class Sources:
    """The sources of a run. They are few, since every worker gets them.

    Attributes:
        paths: Files, folders and globs, without the commit of any on the hub.
        rest: The name for the files that lie under none of those.
    """

    paths: tuple[str, ...] = ()
    rest: str = "other input"

    @classmethod
    def given(cls, patterns: Iterable[str], documents: Collection[str]) -> "Sources":
        """Takes the paths of the input, and those of them that are single documents.

        A shell may have made thousands of paths of one glob. Of more than a hundred, those that
        differ only in their numbers therefore count as one, or failing that those in one folder.
        """
        paths = list(dict.fromkeys(without_commit(p) for p in patterns if p not in documents))
        if len(paths) > _MOST_SOURCES:
            paths = _joined(paths, functools.partial(_NUMBER.sub, "0"), _glob_for)
        depth = max((path.count("/") for path in paths), default=0)
        while len(paths) > _MOST_SOURCES:
            paths = _joined(paths, functools.partial(_first_names, depth), _shared_folder)
            depth -= 1
        return cls(tuple(paths), DOCUMENTS if documents else cls.rest)

    def of_files(self, files: Iterable[str]) -> dict[str, str]:
        """Names each file's source: the nearest path above it, or else a glob that finds it."""
        known, globs = set(self.paths), list(filter(glob.has_magic, self.paths))

        @functools.cache
        def around(folder: str) -> str | None:
            return next((one for one in upwards(folder) if one in known), None)

        def source_of(path: str) -> str:
            if path in known:
                return path
            if nearest := around(path.rpartition("/")[0]):
                return nearest
            return next((pattern for pattern in globs if would_match(pattern, path)), self.rest)

        return {file: source_of(without_commit(file)) for file in files}


def _joined(
    paths: list[str], key: Callable[[str], str], name: Callable[[list[str]], str]
) -> list[str]:
    """Puts one name in the place of the paths that share a key."""
    groups = defaultdict(list)
    for path in paths:
        groups[key(path)].append(path)
    return [name(group) if group[1:] else group[0] for group in groups.values()]


def _glob_for(paths: list[str]) -> str:
    """Puts a star for each number in which the paths differ."""
    pieces = zip(*map(_NUMBER.split, paths), strict=True)
    return "".join(own[0] if len(set(own)) == 1 else "*" for own in pieces)


def _first_names(count: int, path: str) -> str:
    return "/".join(path.split("/")[:count])


def _shared_folder(paths: list[str]) -> str:
    return os.path.commonprefix([f"{path}/" for path in paths]).rpartition("/")[0] or "/*"
