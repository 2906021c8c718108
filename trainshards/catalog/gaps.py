"""Refuses a folder in which some of the numbered shards are missing."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from trainshards.core.errors import JobError
from trainshards.storage.globs import would_match
from trainshards.storage.listing import MISNAMED, NOT_A_FILE, NOT_DATA, Listing

NAME_THEM = "Fetch what is missing, or name the files one by one to read only those."

# The number may be in a folder's name, as with LMDB.
_WITH_TOTAL = re.compile(r"(?s)(.*\D)(\d{1,6})([-_]of[-_](\d{1,6})(?!\d)[^/]*)(/.*)?")
_WITHOUT_TOTAL = re.compile(r"(?s)(.*\D)(\d{1,6})((?:_[a-z_]+)?(?:\.[a-z]\w*)*)")
_SHARD_NAME = re.compile(
    r"(?<![a-z])(part(-[mr])?|shard|chunk|mindrecord|tfrecords?)[-_.]?\d+$"
    r"|(?<![a-z])(train|valid|validation|test|data)[-_.]?0\d\d+$"
)
_SHARD_SUFFIX = re.compile(r"\.(jsonl|parquet|arrow|tfrecords?|mindrecord|bin|tar)\b")
_RECORDS_SUFFIX = re.compile(r"\.(json|csv|tsv|lmdb)\b")
_PADDED = re.compile(r"0\d{3,}")
_HADOOPS_PART = re.compile(r"/part-\d{5}$")
# Spark writes no file for an empty partition, so its numbers may have gaps.
_SPARKS_PART = re.compile(r"(?s)(.*/part-)(\d{5})(-[0-9a-f-]{36})[-.]c\d{3}[^/]*")
_MOST_UNPADDED = 100
_COMPRESSED = re.compile(r"\.(gz|zstd?|bz2|xz)$")
_HASH = re.compile(r"-[0-9a-f]{16}(?=\.)")  # the Hugging Face Hub adds one to each name


class _Numbered(NamedTuple):
    """A path, cut around its number. `total` is None if the name does not tell it."""

    before: str
    number: str
    after: str
    total: int | None
    is_sparks: bool = False

    @property
    def family(self) -> tuple[str, str]:
        """Shared by the paths that differ only in the number, a hash or the compression."""
        return self.before, _HASH.sub("", _COMPRESSED.sub("", self.after.partition("/")[0]))

    @property
    def is_shard(self) -> bool:
        """Whether its name has the extension of one, before the number or after it."""
        name = self.before.rpartition("/")[2] + self.after
        return bool(_SHARD_SUFFIX.search(name.rstrip("0123456789")))

    @property
    def is_hadoops(self) -> bool:
        """Such files count from 0."""
        return bool(_HADOOPS_PART.search(self.before + self.number))

    def sibling(self, number: int) -> str:
        return f"{self.before}{number:0{len(self.number)}}{self.after}"

    def shown(self, sibling: str) -> str:
        """With a star for what cannot be known of its name."""
        return f"{sibling}*" if self.is_sparks else _HASH.sub("-*", sibling)


def check_numbers(listing: Listing, read: Iterable[str]) -> list[str]:
    """Raises JobError for a gap among those of the files `read` that a folder or a glob gave.

    Gives a notice for a gap that need not be a loss, as among documents, or before the first.
    """
    absent = {path for why in (NOT_A_FILE, NOT_DATA, MISNAMED) for path in listing.skipped[why]}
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
        paths = map(first.sibling, _missing(first, numbers := present[family]))
        if missing := next((path for path in paths if would_match(pattern, path)), None):
            problem = _problem(pattern, first.shown(missing), numbers, first.total)
            if _is_loss(first, numbers, listing.holds_code):
                raise JobError(f"{problem}\n{NAME_THEM}")
            # Numbers that lie far apart, such as sizes, are no series.
            if first.total or max(numbers) - min(numbers) < 2 * len(numbers):
                notices.append(problem)
    return notices[:1]


def _numbered(path: str) -> _Numbered | None:
    if match := _SPARKS_PART.fullmatch(path):
        return _Numbered(match[1], match[2], match[3], None, is_sparks=True)
    if (match := _WITH_TOTAL.fullmatch(path)) and int(match[2]) <= int(match[4]):
        one = _Numbered(match[1], match[2], path[match.end(2) :], int(match[4]))
        # In top-10-of-2020.txt, the second number is no total.
        is_aligned = len(match[2]) == len(match[4]) or match[2].startswith("0")
        return one if is_aligned or int(match[4]) <= _MOST_UNPADDED or one.is_shard else None
    if not (match := _WITHOUT_TOTAL.fullmatch(_COMPRESSED.sub("", path))):
        return None
    one = _Numbered(match[1], match[2], path[match.end(2) :], None)
    # Documents, such as part_012.txt, are numbered as their owner likes.
    is_table = match[3] in ("", ".json", ".csv", ".tsv") and _PADDED.fullmatch(match[2])
    return one if is_table or one.is_shard or one.is_hadoops else None


def _missing(first: _Numbered, numbers: set[int]) -> Iterator[int]:
    if first.total is None:
        expected = range(0 if first.is_hadoops else min(numbers), max(numbers))
    else:
        start = int(first.total in numbers and 0 not in numbers)
        expected = range(start, start + first.total)
    return (number for number in expected if number not in numbers)


def _is_loss(first: _Numbered, numbers: set[int], among_code: bool) -> bool:
    """Whether a program numbered these files, and would have left no number out."""
    is_padded = bool(_PADDED.fullmatch(first.number))
    if first.total:
        is_records = first.is_shard or bool(_RECORDS_SUFFIX.search(first.after))
        return is_padded or (is_records and not among_code)
    if first.is_sparks or among_code or max(numbers) - min(numbers) < len(numbers):
        return False
    is_counted = is_padded and first.is_shard and min(numbers) <= 1
    return is_counted or bool(_SHARD_NAME.search(first.before + first.number))


def _problem(pattern: str, missing: str, numbers: set[int], total: int | None) -> str:
    if total is None:
        return f"The numbered files of {pattern} have a gap: {missing} is missing."
    doubt = ", or the last if they count from 1" if numbers.isdisjoint((0, total)) else ""
    return (
        f"{pattern} has {len(numbers):,} of {total:,} numbered files. {missing} is missing{doubt}."
    )
