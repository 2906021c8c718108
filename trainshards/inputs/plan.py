"""Sources, and their plans for cutting an input into portions.

How an input is cut depends on the input and the flags, and never on the workers. Some files must
be looked into before they can be cut, as an LMDB for its keys. Such a look is called a survey.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar, cast

import numpy as np

from trainshards.catalog.copies import refuse_copies
from trainshards.catalog.foreign import is_shard
from trainshards.catalog.gaps import check_numbers
from trainshards.catalog.hub_choices import require_one_choice
from trainshards.catalog.outputs import keep_shards, shards_among
from trainshards.catalog.search import find_input
from trainshards.catalog.shard import StoredShard, check_file
from trainshards.core.chunk import TARGET_BYTES, Chunk
from trainshards.core.errors import UsageError, require_at_least
from trainshards.inputs.kept_fields import Keep
from trainshards.storage.decoding import codec_named
from trainshards.storage.files import InputFile
from trainshards.storage.listing import (
    EXCLUDED,
    REPEATED,
    Globs,
    Held,
    Listing,
    Paths,
    Skipped,
    as_patterns,
)

T = TypeVar("T")
P = TypeVar("P", bound="Plan")

SKIPPED = "skipped"  # the stem of the name of the output's list of skipped files

_SMALLEST_PORTION = 2**19
_PORTIONS_WANTED, _MANY_PORTIONS = 48, 2**13
USUAL_COMPRESSION = 4
_COST_OF_OPENING = 2**11  # in bytes read
_QUICK_BYTES = 2**33


class Finding(NamedTuple):
    """What a survey found, and what the user should hear of it."""

    value: Any
    notices: tuple[str, ...] = ()


class Survey(NamedTuple):
    """A look into `file` that is needed before cutting. It can be pickled, for any worker to do."""

    file: InputFile
    look: Callable[[], Finding]


class Findings(dict[str, Finding]):
    """The findings of the surveys that are done, by their file's path."""

    def of(self, survey: Survey) -> Any:
        """Gives the value that a survey found. A survey that is not done yet is done now."""
        if survey.file.path not in self:
            self[survey.file.path] = survey.look()
        return self[survey.file.path].value

    def notices(self) -> list[str]:
        """The notices of all the findings, in order."""
        return [notice for finding in self.values() for notice in finding.notices]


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
        shards: The shards that the files make up, where some are read together.
        surveys: The surveys to do before cutting, which workers can do side by side.
        reads_records: Whether cutting may read from any of the files, and not only the surveyed.
        has_archives: Whether workers choose among the members of some of the files.
        documents: The files that are one record each.
        unused: The source's options that change nothing for these files, each with the reason.
        probe: Shrinks a portion so that it quickly gives one typical record, or gives None if it
            cannot. It is set where a wrong option could make all records unusable.
        findings: What the surveys have found so far.
    """

    cut: Cut
    files: Sequence[InputFile]
    notices: tuple[str, ...] = ()
    _: KW_ONLY
    skipped: Sequence[Skipped] = ()
    shards: Sequence[StoredShard] = ()
    surveys: Sequence[Survey] = ()
    reads_records: bool = False
    has_archives: bool = False
    documents: Sequence[InputFile] = ()
    unused: Mapping[str, str] = field(default_factory=dict)
    probe: Callable[[Any], Portion | None] | None = None
    findings: Findings = field(default_factory=Findings)

    @classmethod
    def empty(cls) -> "Plan":
        """A plan with no file and no portion."""
        return cls(functools.partial(chained, []), [])

    @property
    def is_quick_to_cut(self) -> bool:
        """Whether cutting reads nothing from a store, and little from this machine."""
        read = self.files if self.reads_records else [survey.file for survey in self.surveys]
        is_local = all(file.is_local for file in read)
        return is_local and sum(file.size for file in read) <= _QUICK_BYTES

    def portions(self) -> Iterator[Portion]:
        """Does the surveys that are not done yet, and cuts the input here and now."""
        for survey in self.surveys:
            self.findings.of(survey)
        return iter(self.cut(self.findings))


def chained(cuts: Sequence[Cut], findings: Findings) -> Iterator[Portion]:
    """Gives the portions of several cuts in turn."""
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
        read_fields: The fields that later steps read. A source of records gives their values.
        reads_paths: Whether a later step judges records by their file's path.
        globs: Choose among the files. They are a setting only where they may choose among the
            members of archives, which the list of files does not show.
        encoding: The encoding of text without a byte order mark. None stands for UTF-8.
        keep: The fields to give as columns with the role METADATA, by their names or paths.
        requires_kept: Whether a record that lacks one of those is rejected, and gets no null.
        formats: The formats of our own outputs that it can read, the best first.
        takes_files_apart: Whether it can read some of its files without the others.
    """

    formats: ClassVar[Sequence[str]] = ()
    takes_files_apart: ClassVar[bool] = True

    paths: Paths = field(compare=False)
    limit: int | None = field(default=None, kw_only=True)
    split_field: str | None = field(default=None, kw_only=True, compare=False)
    read_fields: tuple[str, ...] = field(default=(), kw_only=True, compare=False)
    reads_paths: bool = field(default=False, kw_only=True, compare=False)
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
        """Yields each field that stays out of the fingerprint for now, with the reason."""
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
        if self.reads_paths:
            refuse_copies(listing.originals)
        # A source without `formats` reads shards as rows, and checks them as it does so.
        checks = _checks_of(plan.files, self.limit) if self.formats else []
        # The plan may read files that the search skipped, such as the index of a shard.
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
            surveys=[*checks, *plan.surveys],
            notices=(*listing.notices(), *plan.notices),
            skipped=[one for one in listing.skipped_files() if one.path not in read],
            unused=unused,
        )

    def listing(self, exclude: Sequence[str] = ()) -> Listing:
        """Lists the files that it may read. In an output of ours, those are one format's shards."""
        listing = find_input(self.patterns, exclude, self.is_data, self.globs)
        keep_shards(listing, self.formats)
        # Read as records, an output's splits would merge.
        require_one_choice(listing, listing.files)
        return listing

    def is_data(self, file: InputFile) -> bool:
        """Whether the source would read this file, if it found it in a folder."""
        return is_shard(file)

    @abstractmethod
    def plan_for(self, listing: Listing) -> Plan:
        """Makes the plan for files that are listed already."""


def work_of(file: InputFile, compression: str | None) -> int:
    """About what reading a file costs, in bytes."""
    return _COST_OF_OPENING + file.size * (USUAL_COMPRESSION if compression else 1)


def portion_size(input_bytes: int, usual_most: int = TARGET_BYTES // 2) -> int:
    """The bytes to aim for in a portion.

    A worker needs about ten times as much memory. So only a huge input, whose chunks take long to
    keep track of, gets the full size. A small one is cut finer still, to keep all workers busy.
    """
    usual = min(usual_most, max(_SMALLEST_PORTION, input_bytes // _PORTIONS_WANTED))
    return min(TARGET_BYTES, max(usual, input_bytes // _MANY_PORTIONS))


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


def _checks_of(files: Sequence[InputFile], limit: int | None) -> list[Survey]:
    """Makes a survey for each shard of ours among the files, which compares its checksum.

    Shards beyond the first `limit` records are not checked.
    """
    surveys, rows = [], 0
    for shard in shards_among(files):
        if limit is not None and rows >= limit:
            break
        rows += shard.rows or 0
        for file, checksum in zip(shard.files, shard.checksums, strict=True):
            # Findings go by path, and the source may have a survey of its own for this file.
            apart = replace(file, where=file.location / "checksum")
            surveys.append(Survey(apart, functools.partial(_check, file, checksum)))
    return surveys


def _check(file: InputFile, checksum: int) -> Finding:
    check_file(file, checksum)
    return Finding(None)


@dataclass(frozen=True)
class _FirstRecords:
    """A portion that ends after its first `records` records."""

    portion: Portion
    records: int

    @property
    def size(self) -> int:
        return self.portion.size

    def read(self) -> Iterator[Chunk]:
        room, portion = self.records, cast(Any, self.portion)
        if hasattr(portion, "limit"):  # later records then neither count nor stop the job
            portion = replace(portion, limit=room)
        for chunk in portion.read():
            if chunk.counts["records_read"] >= room:
                yield _first_records(chunk, room)
                return
            room -= chunk.counts["records_read"]
            yield chunk


class _Limited:
    """A cut that ends after `limit` records.

    It has to read the portions to count their records, and does so only the first time that it is
    called.
    """

    def __init__(self, cut: Cut, limit: int) -> None:
        self._cut, self._limit = cut, limit
        self._records_by_portion: list[int] = []

    def __call__(self, findings: Findings) -> Iterator[Portion]:
        room, counted = self._limit, self._records_by_portion
        for index, portion in enumerate(self._cut(findings)):
            first = _FirstRecords(portion, room)
            if index == len(counted):
                counted.append(sum(chunk.counts["records_read"] for chunk in first.read()))
            room -= counted[index]
            if not room:
                yield first
                return
            yield portion


def limited(plan: P, limit: int | None) -> P:
    """Cuts a plan short after its first `limit` records, rejects included. None keeps them all."""
    if limit is None:
        return plan
    probe = plan.probe and functools.partial(_probe_of_whole, plan.probe)
    # Only the files that it comes to are surveyed.
    return replace(plan, cut=_Limited(plan.cut, limit), surveys=(), reads_records=True, probe=probe)


def _probe_of_whole(probe: Callable[[Portion], Portion | None], portion: Portion) -> Portion | None:
    return probe(portion.portion if isinstance(portion, _FirstRecords) else portion)


def _first_records(chunk: Chunk, count: int) -> Chunk:
    """Cuts a chunk down to the rows and the rejects of its first `count` records."""
    # A record's place is the number of its file and its position there.
    files = {origin.path: number for number, origin in enumerate(chunk.places.origins)}
    origin_ids, positions = chunk.places.origin_ids.tolist(), chunk.places.positions.tolist()
    of_rows = list(zip(origin_ids, positions, strict=True))
    of_rejects = [(files[reject.source], reject.position) for reject in chunk.rejects]
    # LMDB's stray keys are strings, and come after the numbers.
    places = sorted({*of_rows, *of_rejects}, key=lambda at: (at[0], isinstance(at[1], str), at[1]))
    kept = set(places[:count])
    rows = np.arange(sum(place in kept for place in of_rows))
    rejects = [reject for reject, at in zip(chunk.rejects, of_rejects, strict=True) if at in kept]
    shorter = chunk.with_table(chunk.table.slice(0, len(rows)), rows)
    shorter = replace(shorter, rejects=tuple(rejects))
    return shorter.counting(records_read=count - chunk.counts["records_read"])


def skipped_entries(plans: Sequence[Plan]) -> Iterator[dict[str, Any]]:
    """Yields an entry of skipped.jsonl for each file that a sink's sources found and do not read.

    Only workers see the members of archives, so those reach the sink among a chunk's notices
    instead.
    """
    skipped = {one.path: one for plan in plans for one in plan.skipped}
    read = {file.path for plan in plans for file in plan.files}  # by another of the sources
    return (one._asdict() for one in skipped.values() if one.path not in read)
