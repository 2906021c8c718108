"""Refuses a folder in which some of the numbered shards are missing."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from trainshards.core.errors import JobError
from trainshards.storage.globs import would_match
from trainshards.storage.listing import NOT_A_FILE, NOT_DATA, Listing

NAME_THEM = "Fetch what is missing, or name the files one by one to read only those."

# The number may be in a folder's name, as with LMDB.
_WITH_TOTAL = re.compile(r"(?s)(.*\D)(\d{1,6})([-_]of[-_](\d{1,6})(?!\d)[^/]*)(/.*)?")
_WITHOUT_TOTAL = re.compile(r"(?s)(.*\D)(\d{1,6})((?:_[a-z_]+)?(?:\.[a-z]\w*)*)")
_SHARD_NAME = re.compile(
    r"(?<![a-z])(part(-[mr])?|shard|chunk|mindrecord|tfrecords?)[-_.]?\d+$"
    r"|(?<![a-z])(train|valid|validation|test|data)[-_.]?0\d\d+$"
)
_SHARD_SUFFIX = re.compile(r"\.(jsonl|parquet|arrow|tfrecords?|mindrecord|bin)\b")
_PADDED = re.compile(r"0\d{3,}")
_COMPRESSED = re.compile(r"\.(gz|zstd?|bz2|xz)$")
_HASH = re.compile(r"-[0-9a-f]{16}(?=\.)")  # the Hugging Face Hub adds one to each name


class _Numbered(NamedTuple):
    """A path, cut around its number. `total` is None if the name does not tell it."""

    before: str
    number: str
    after: str
    total: int | None

    @property
    def family(self) -> tuple[str, str]:
        """Shared by the paths that differ only in the number, a hash or the compression."""
        return self.before, _HASH.sub("", _COMPRESSED.sub("", self.after.partition("/")[0]))

    def sibling(self, number: int) -> str:
        return f"{self.before}{number:0{len(self.number)}}{self.after}"


def check_numbers(listing: Listing, read: Iterable[str]) -> list[str]:
    """Raises JobError for a gap among those of the files `read` that a folder or a glob gave.

    Gives a notice for a gap that need not be a loss, as where files are numbered by date.
    """
    absent = {*listing.skipped[NOT_A_FILE], *listing.skipped[NOT_DATA]}
    present = defaultdict(set)
    for path in {*listing.found_by, *(file.path for file in listing.files)} - absent:
        if one := _numbered(path):
            present[one.family].add(int(one.number))
    firsts: dict[tuple[tuple[str, str], str], _Numbered] = {}
    for path in read:
        if path in listing.found_by and (one := _numbered(path)):
            firsts.setdefault((one.family, listing.found_by[path]), one)
    notices = []
    for (family, pattern), first in firsts.items():
        # A glob that leaves a file out, such as `train-0000[0-3]*`, does so on purpose.
        paths = map(first.sibling, _missing(present[family], first.total))
        if missing := next((path for path in paths if would_match(pattern, path)), None):
            problem = _problem(pattern, _HASH.sub("-*", missing), present[family], first.total)
            if first.total or _SHARD_NAME.search(first.before + first.number):
                raise JobError(f"{problem}\n{NAME_THEM}")
            # Numbers that lie far apart, such as sizes, are no series.
            if max(present[family]) - min(present[family]) < 2 * len(present[family]):
                notices.append(problem)
    return notices[:1]


def _numbered(path: str) -> _Numbered | None:
    if (match := _WITH_TOTAL.fullmatch(path)) and int(match[2]) <= int(match[4]):
        return _Numbered(match[1], match[2], path[match.end(2) :], int(match[4]))
    if not (match := _WITHOUT_TOTAL.fullmatch(_COMPRESSED.sub("", path))):
        return None
    # Documents, such as part_012.txt, are numbered as their owner likes.
    is_table = match[3] in ("", ".json", ".csv", ".tsv") and _PADDED.fullmatch(match[2])
    if is_table or _SHARD_SUFFIX.search(path.rpartition("/")[2].rstrip("0123456789")):
        return _Numbered(match[1], match[2], path[match.end(2) :], None)
    return None


def _missing(numbers: set[int], total: int | None) -> Iterator[int]:
    if total is None:
        expected = range(min(numbers), max(numbers))
    else:
        first = int(total in numbers and 0 not in numbers)
        expected = range(first, first + total)
    return (number for number in expected if number not in numbers)


def _problem(pattern: str, missing: str, numbers: set[int], total: int | None) -> str:
    if total is None:
        return f"The numbered files of {pattern} have a gap: {missing} is missing."
    doubt = ", or the last if they count from 1" if numbers.isdisjoint((0, total)) else ""
    return (
        f"{pattern} has {len(numbers):,} of {total:,} numbered files. {missing} is missing{doubt}."
    )
