"""Refuses a folder in which some of the numbered shards are missing."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from trainshards.core.display import one_line
from trainshards.core.errors import JobError
from trainshards.storage.listing import MISNAMED, NOT_A_FILE, Listing, would_match
from trainshards.storage.signatures import COMPRESSED_SUFFIX

NAME_THEM = "Fetch what is missing, or name the files one by one to read only those."

_SHARD = r"(?:_[a-z_]+)?\.(?:jsonl|parquet|arrow|tfrecords?|mindrecord|bin|tar)\b"
_RECORDS = rf"(?:{_SHARD}|\.(?:json|[ct]sv|lmdb)\b)"
# Numbers that a program gave, which leaves none out. People number their documents as they like.
_WITH_TOTAL = re.compile(
    rf"(?s)(.*\D)(0\d{{3,5}}|\d{{1,6}}(?=[-_]of[-_].*{_RECORDS}))([-_]of[-_](\d{{1,6}})(?!\d).*)"
)
_NAMED_AS_SHARD = re.compile(
    r"(?s)(.*(?<![a-z])(?:part(?:-[mr])?|shard|chunk|mindrecord|tfrecords?)[-_.]?)"
    rf"(\d{{5}}(?=(?:\.\w+)*$)|\d{{1,6}}(?={_SHARD}))([^/]*)"
)
_PADDED = re.compile(rf"(?s)(.*\D)(0\d{{2,5}})({_SHARD}[^/]*)")
_HASH = re.compile(r"-[0-9a-f]{16}(?=\.)")  # the Hugging Face Hub adds one to each name


class _Numbered(NamedTuple):
    """A path, cut around its number. `total` is None if the name does not tell it."""

    before: str
    number: str
    after: str
    total: int | None = None

    @property
    def family(self) -> tuple[str, str]:
        """Shared by the paths that differ only in the number, a hash or the compression."""
        return self.before, _HASH.sub("", COMPRESSED_SUFFIX.sub("", self.after.partition("/")[0]))


def check_numbers(listing: Listing, read: Iterable[str]) -> None:
    """Raises JobError if the numbered files that a folder or a glob gave have a gap.

    Only the families of the files that are `read` count.
    """
    absent = {*listing.skipped[NOT_A_FILE], *listing.skipped[MISNAMED]}
    present, numbered = defaultdict(set), {}
    for path in {*listing.found_by, *listing.sizes} - absent:
        if one := _numbered(path):
            present[one.family].add(int(one.number))
            numbered[path] = one
    firsts: dict[tuple[tuple[str, str], str], _Numbered] = {}
    for path in read:
        if path in listing.found_by and (one := numbered.get(path)):
            firsts.setdefault((one.family, listing.found_by[path]), one)
    for (family, pattern), first in firsts.items():
        numbers = present[family]
        for number in _expected(first, numbers):
            path = f"{first.before}{number:0{len(first.number)}}{first.after}"
            # A glob that leaves a file out, such as `train-0000[0-3]*`, does so on purpose.
            if number in numbers or not would_match(pattern, path):
                continue
            if not listing.reason_to_skip(path, pattern):
                problem = _problem(pattern, _HASH.sub("-*", path), numbers, first.total)
                raise JobError(f"{one_line(problem)}\n{NAME_THEM}")


def _numbered(path: str) -> _Numbered | None:
    # The patterns try each place in a path, so they get as few as can match.
    match = _WITH_TOTAL.fullmatch(path) if "of" in path else None
    if match and int(match[2]) <= int(match[4]):
        return _Numbered(match[1], match[2], match[3], int(match[4]))
    _, slash, name = path.rpartition("/")
    match = _NAMED_AS_SHARD.fullmatch(name) or _PADDED.fullmatch(slash + name)
    return _Numbered(path[: -len(match[2] + match[3])], match[2], match[3]) if match else None


def _expected(first: _Numbered, numbers: set[int]) -> range:
    """Gives the numbers that a family of files should have, as far as their names tell."""
    if first.total is None:
        # Padded numbers that start late may be dates or ids.
        is_count = min(numbers) <= 1 or _NAMED_AS_SHARD.fullmatch("".join(first[:3]))
        return range(min(numbers), max(numbers) if is_count else 0)
    start = int(first.total in numbers and 0 not in numbers)
    return range(start, start + first.total)


def _problem(pattern: str, missing: str, numbers: set[int], total: int | None) -> str:
    if total is None:
        return f"The numbered files of {pattern} have a gap: {missing} is missing."
    doubt = ", or the last if they count from 1" if numbers.isdisjoint((0, total)) else ""
    return (
        f"{pattern} has {len(numbers):,} of {total:,} numbered files. {missing} is missing{doubt}."
    )
