"""How an input is cut into portions. That depends on the input and the flags, never on workers."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Protocol, TypeVar

from trainshards.catalog.foreign import is_shard
from trainshards.catalog.gaps import check_numbers
from trainshards.catalog.outputs import keep_shards
from trainshards.catalog.search import find_input
from trainshards.core.chunk import TARGET_BYTES, Chunk
from trainshards.core.errors import UsageError, require_at_least
from trainshards.inputs.checked import checks_of, cut_after
from trainshards.inputs.kept_fields import Keep
from trainshards.inputs.surveys import Findings, Survey
from trainshards.storage.files import InputFile
from trainshards.storage.globs import Globs
from trainshards.storage.listing import (
    EXCLUDED,
    REPEATED,
    Held,
    Listing,
    Paths,
    Skipped,
    as_patterns,
)
from trainshards.storage.text import codec_named

T = TypeVar("T")

_SMALLEST_PORTION = 2**19
_PORTIONS_WANTED = 48
_USUAL_COMPRESSION = 4
_COST_OF_OPENING = 2**11  # in bytes read
_QUICK_BYTES = 2**33


class Portion(Protocol):
    """A share of the input that one worker reads. It is small, and can be pickled."""

    @property
    def size(self) -> int:
        """About how many bytes of input it covers."""

    def read(self) -> Iterator[Chunk]:
        """Yields at least one chunk, and the same chunks every time."""


Cut = Callable[[Findings], Iterable[Portion]]


@dataclass(frozen=True)
class Plan:
    """The files to read, and how to cut them. It can be pickled, and holds no list of portions.

    Attributes:
        cut: Gives the portions in reading order, and the same ones every time.
        notices: For the user. The findings have more, once the input has been cut.
        skipped: The files that were found and are not read. Workers add those in archives.
        surveys: Those that `cut` will ask for, so that workers can do them side by side.
        reads_records: Whether cutting may read from any of the files, and not only the surveyed.
        has_archives: Whether workers choose among the members of some of the files.
        unused: The source's options that change nothing for these files, each with the reason.
        probe: Makes of a portion one that quickly gives a typical record, if it can. It is set
            where a wrong option could make all records unusable.
        findings: What the surveys have found so far.
    """

    cut: Cut
    files: Sequence[InputFile]
    notices: tuple[str, ...] = ()
    _: KW_ONLY
    skipped: Sequence[Skipped] = ()
    surveys: Sequence[Survey] = ()
    reads_records: bool = False
    has_archives: bool = False
    unused: Mapping[str, str] = field(default_factory=dict)
    probe: Callable[[Any], Portion | None] | None = None
    findings: Findings = field(default_factory=Findings)

    @classmethod
    def empty(cls) -> "Plan":
        """It has no file and no portion."""
        return cls(chained(), [])

    @property
    def is_quick_to_cut(self) -> bool:
        """Whether cutting reads nothing from a store, and little from this machine."""
        read = self.files if self.reads_records else [survey.file for survey in self.surveys]
        is_local = all(isinstance(file.location, Path) for file in read)
        return is_local and sum(file.size for file in read) <= _QUICK_BYTES

    def portions(self) -> Iterator[Portion]:
        """Cuts the input here and now."""
        return iter(self.cut(self.findings))


def chained(*cuts: Cut) -> Cut:
    """Gives the portions of one after those of the other."""
    return functools.partial(_chained, cuts)


def _chained(cuts: Sequence[Cut], findings: Findings) -> Iterator[Portion]:
    for cut in cuts:
        yield from cut(findings)


@dataclass(frozen=True)
class Source(ABC):
    """Some files, and how to read them. Its fields are what decides the records.

    Attributes:
        paths: Files, folders or globs. They are no setting, since the files found are compared.
        limit: Only this many records are read.
        split_field: A field by which a later step splits. Where it is no column, a source of
            records gives its hashes.
        globs: Choose among the files. They are a setting only where they may choose among the
            members of archives, which the list of files does not show.
        encoding: That of text without a byte order mark. None stands for UTF-8.
        keep: The fields to give as columns with the role METADATA, by their names or paths.
        requires_kept: Whether a record that lacks one of those is rejected, and gets no null.
        formats: Those of our own shards that it can read, the best first.
        takes_files_apart: Whether it can read some of its files without the others.
    """

    formats: ClassVar[Sequence[str]] = ()
    takes_files_apart: ClassVar[bool] = True

    paths: Paths = field(compare=False)
    limit: int | None = field(default=None, kw_only=True)
    split_field: str | None = field(default=None, kw_only=True, compare=False)
    globs: Globs = field(default=Globs(), kw_only=True)
    encoding: str | None = field(default=None, kw_only=True)
    keep: Sequence[str] = field(default=(), kw_only=True)
    requires_kept: bool = field(default=False, kw_only=True, compare=False)

    def __post_init__(self) -> None:
        require_at_least(1, limit=self.limit)
        object.__setattr__(self, "paths", as_patterns(self.paths))
        object.__setattr__(self, "encoding", codec_named(self.encoding))
        object.__setattr__(self, "keep", self.keep or ())
        if isinstance(self.keep, str) or not all(isinstance(n, str) and n for n in self.keep):
            raise UsageError(f"`keep` must be a list of names, got {self.keep!r}")
        object.__setattr__(self, "keep", tuple(dict.fromkeys(self.keep)))

    def unused(self) -> Iterator[tuple[str, str]]:
        """The fields that stay out of the fingerprint while they are not set."""
        if not any(self.globs):
            yield "globs", "while there are none"
        if not self.encoding:
            yield "encoding", "while it is UTF-8"
        if not self.keep:
            yield "keep", "while it is empty"

    @property
    def kept_fields(self) -> Keep:
        """What a reader of records needs to know of `keep`."""
        return Keep(self.keep, self.requires_kept)

    @property
    def patterns(self) -> list[str]:
        """The paths, absolute as of when the source was made."""
        return as_patterns(self.paths)

    def plan(self, exclude: Sequence[str] = (), held: Held | None = None) -> Plan:
        """Lists the input, leaving out the folders `exclude` and the files `held`.

        There is a portion, unless all files are held.
        """
        listing = replace(self.listing(exclude), held=held or {})
        plan = self.plan_for(listing)
        check_numbers(listing, (file.path for file in plan.files))
        # A source without `formats` reads shards as rows, and checks them as it does so.
        if self.formats and (checks := checks_of(plan.files, self.limit)):
            cut = functools.partial(cut_after, checks, plan.cut)
            plan = replace(plan, cut=cut, surveys=[*checks, *plan.surveys])
        # Such as the index of a shard, which the search alone took for no data.
        read = {file.path for file in plan.files}
        for reason, paths in listing.skipped.items():
            if reason != REPEATED:
                paths[:] = [path for path in paths if path not in read]
        unused = dict(plan.unused)
        if not plan.has_archives:
            unused["globs"] = "beyond the files that they choose"
            if self.globs.exclude and not listing.skipped[EXCLUDED]:
                unused["exclude"] = "on this input, where it matches no file"
        return replace(
            plan,
            notices=(*listing.notices(), *plan.notices),
            skipped=[one for one in listing.skipped_files() if one.path not in read],
            unused=unused,
        )

    def listing(self, exclude: Sequence[str] = ()) -> Listing:
        """The files that it may read. Of an output of ours, those are the shards in one format."""
        listing = find_input(self.patterns, exclude, self.is_data, self.globs)
        keep_shards(listing, self.formats)
        return listing

    def is_data(self, file: InputFile) -> bool:
        """Whether it would read a file that it found."""
        return is_shard(file)

    @abstractmethod
    def plan_for(self, listing: Listing) -> Plan:
        """Makes the plan for files that are listed already."""


def work_of(file: InputFile, compression: str | None) -> int:
    """About what reading a file costs, in bytes."""
    return _COST_OF_OPENING + file.size * (_USUAL_COMPRESSION if compression else 1)


def portion_size(input_bytes: int) -> int:
    """A small input is cut finer, so that it too keeps many workers busy to the end."""
    return min(TARGET_BYTES, max(_SMALLEST_PORTION, input_bytes // _PORTIONS_WANTED))


def even_ranges(total: int, size: int) -> list[range]:
    """Cuts `range(total)` into nearly equal ranges of at most `size`. There is at least one."""
    count = max(1, -(-total // size))
    return [range(total * i // count, total * (i + 1) // count) for i in range(count)]


def grouped(items: Iterable[T], weight: Callable[[T], float]) -> Iterator[list[T]]:
    """Groups neighbours, so that a group weighs at most 1 or holds a single item."""
    group: list[T] = []
    total = 0.0
    for item in items:
        if group and total + weight(item) > 1:
            yield group
            group, total = [], 0.0
        group.append(item)
        total += weight(item)
    if group:
        yield group
