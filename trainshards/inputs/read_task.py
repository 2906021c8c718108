"""From a plan to the tasks that workers read.

The launcher first samples the plan's portions, and tries some records of them. Each portion then
becomes a task, which gives its chunks their keys and digests its share of the input files.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from trainshards.catalog.digests import Digester, Share
from trainshards.core.chunk import Chunk, ChunkKey, Reject, with_ends
from trainshards.core.reached import as_read
from trainshards.core.stretches import Stretch, cut_into_stretches
from trainshards.inputs.kept_fields import KeptAmongColumns
from trainshards.inputs.lmdb.portion import LMDBPortion
from trainshards.inputs.plan import Plan, Portion
from trainshards.inputs.records.documents import DocumentPortion
from trainshards.inputs.records.portion import RecordPortion
from trainshards.inputs.stored.portion import ShardPortion
from trainshards.inputs.tfrecord import TFRecordPortion
from trainshards.storage.files import InputFile, tapping

_MOST_SAMPLED = 512
_PORTIONS_TRIED = 16
_REJECTS_TO_A_RECORD = 99
_FEWEST_RECORDS, _MOST_RECORDS = 1000, 100_000


@dataclass(frozen=True)
class PortionSample:
    """Stands for a plan's portions, which may be too many to hold.

    `count` and `size` are the totals of them all. `portions` has evenly spaced ones, the largest
    and the last, in order. If they are few, it has them all. A large input has `stretches`.
    """

    count: int
    size: int
    portions: list[Portion]
    stretches: list[Stretch]

    @property
    def has_all(self) -> bool:
        """Whether the sample is all of the portions."""
        return len(self.portions) == self.count

    @property
    def largest_size(self) -> int:
        """The size of the largest portion."""
        return max((portion.size for portion in self.portions), default=0)


def sample_portions(plan: Plan) -> PortionSample:
    """Cuts the whole input to sample its portions, which does any survey that is not done yet."""
    # Each maps the numbers of portions to the portions.
    spaced: dict[int, Portion] = {}
    largest: dict[int, Portion] = {}
    last: dict[int, Portion] = {}
    sizes, largest_size, step = list[int](), -1, 1
    for index, portion in enumerate(plan.portions()):
        last = {index: portion}
        sizes.append(_weight_of(portion))
        if portion.size > largest_size:
            largest, largest_size = last, portion.size
        if index % step == 0:
            spaced[index] = portion
        if len(spaced) > _MOST_SAMPLED:
            step *= 2
            spaced = {number: one for number, one in spaced.items() if number % step == 0}
    sampled = spaced | largest | last
    stretches = cut_into_stretches(np.array(sizes, np.int64), sum(one.size for one in plan.files))
    return PortionSample(len(sizes), sum(sizes), [sampled[n] for n in sorted(sampled)], stretches)


def _weight_of(portion: Portion) -> int:
    """A portion's size for measuring progress, in which an empty one counts too."""
    return max(1, portion.size)


def hopeless_sample(plan: Plan, sample: PortionSample) -> list[Reject]:
    """Tries some of a large input, so that a wrong name of a field costs only seconds.

    If hardly any record is usable, it gives their rejects. It gives none if more are usable, or if
    the input is so small that the job itself will soon tell.
    """
    portions = sample.portions
    probe = plan.probe(portions[len(portions) // 2]) if plan.probe and portions else None
    # In the usual case, one good record settles it.
    if probe is None or next(probe.read()).table.num_rows:
        return []
    rejects, usable = list[Reject](), 0
    for tried, chunk in enumerate(_spread_chunks(portions), 1):
        rejects += chunk.rejects
        usable += chunk.counts["records_read"] - len(chunk.rejects)
        is_hopeless = len(rejects) >= _REJECTS_TO_A_RECORD * usable
        is_spread = tried > _PORTIONS_TRIED
        if is_hopeless and len(rejects) >= (_FEWEST_RECORDS if is_spread else _MOST_RECORDS):
            return rejects
        if not is_hopeless and (is_spread or _REJECTS_TO_A_RECORD * usable > _MOST_RECORDS):
            break
    return []


def _spread_chunks(portions: Sequence[Portion]) -> Iterator[Chunk]:
    """Yields all chunks, starting with those of the largest portion, the last and some others."""
    step = max(1, len(portions) // _PORTIONS_TRIED)
    largest = max(range(len(portions)), key=lambda number: portions[number].size)
    spread = dict.fromkeys([largest, len(portions) - 1, *range(0, len(portions), step)])
    readers = [portions[number].read() for number in spread]
    while readers:
        reader = readers.pop(0)
        if (chunk := next(reader, None)) is not None:
            readers.append(reader)
            yield chunk
    for number, portion in enumerate(portions):
        if number not in spread:
            yield from portion.read()


@dataclass(frozen=True)
class ReadTask:
    """A portion with its place in the plan.

    Attributes:
        is_last: Whether it is the plan's last.
        file_bytes: Its share of the size of the plan's files.
        split: The split that its rows go to. With None, the reader decides.
        shares: What it is to digest of the files that it reads.
        kept: Declares the kept columns, if the portion does not.
        stretch: The stretch that it belongs to, if the input has any.
    """

    index: int
    portion: Portion
    is_last: bool
    file_bytes: float
    notices: tuple[str, ...]
    split: str | None
    shares: tuple[Share, ...] = ()
    kept: KeptAmongColumns | None = None
    stretch: Stretch | None = None

    def chunks(self, route: tuple[int, ...] = (), skip: Container[int] = ()) -> Iterator[Chunk]:
        """Reads the portion. `route` is for the keys, and `skip` numbers chunks to leave out."""
        share_before = 0.0
        digesters = list(map(Digester, self.shares))
        for number, chunk, is_last in with_ends(self._read(digesters)):
            share = 1.0 if is_last else chunk.share_read
            if number not in skip:
                pieces = [one.piece() for one in digesters] if is_last else []
                yield replace(
                    chunk.noting(*self.notices) if number == 0 else chunk,
                    key=ChunkKey((self.index, number), (is_last,), route),
                    split=self.split or chunk.split,
                    stretch=self.stretch,
                    file_bytes=(share - share_before) * self.file_bytes,
                    ends_source=self.is_last,
                    file_pieces=(*chunk.file_pieces, *pieces),
                )
            share_before = share

    def _read(self, digesters: list[Digester]) -> Iterator[Chunk]:
        """Yields the portion's chunks, and shows the digesters the bytes that are read for them.

        The taps are off between chunks, while steps run, since a step may open the same file.
        """
        taps = {share.file: one.tap for share, one in zip(self.shares, digesters, strict=True)}
        chunks = self.portion.read()
        while True:
            with tapping(taps):
                chunk = next(chunks, None)
            if chunk is None:
                return
            chunk = as_read(chunk)
            yield self.kept(chunk) if self.kept else chunk


def tasks_of(
    plan: Plan,
    sample: PortionSample,
    split: str | None = None,
    *,
    digests: bool = False,
    kept: KeptAmongColumns | None = None,
) -> Iterator[ReadTask]:
    """Yields a task for each portion. The first carries the plan's notices.

    With `digests`, the tasks together digest every byte of the files.
    """

    def portions() -> Iterable[Portion]:
        return sample.portions if sample.has_all else plan.portions()

    notices = (*plan.notices, *plan.findings.notices())
    file_bytes = sum(file.size for file in plan.files)
    shares = _shares_of(portions) if digests else itertools.repeat(())
    stretches = (one for one in sample.stretches for _ in range(one.portions))
    for index, portion in enumerate(portions()):
        if isinstance(portion, DocumentPortion):
            portion = replace(portion, digests=digests)
        yield ReadTask(
            index,
            portion,
            index == sample.count - 1,
            file_bytes * _weight_of(portion) / sample.size,
            notices if index == 0 else (),
            split,
            next(shares),
            kept,
            next(stretches, None),
        )


def _shares_of(portions: Callable[[], Iterable[Portion]]) -> Iterator[tuple[Share, ...]]:
    """Divides the digesting of each file among the portions, by how much of it each one reads.

    Where a file is cut by bytes, a share is therefore just the range that the portion reads.
    """
    totals, done = defaultdict[str, int](int), defaultdict[str, int](int)
    for portion in portions():
        for file, weight in _weights(portion):
            totals[file.path] += weight
    for portion in portions():
        shares, is_database = [], isinstance(portion, LMDBPortion)
        for file, weight in _weights(portion):
            path = file.path
            start, done[path] = done[path], done[path] + weight
            shares.append(Share(file, start, done[path], totals[path], is_database))
        yield tuple(shares)


def _weights(portion: Portion) -> Iterable[tuple[InputFile, int]]:
    """How much of each file the portion reads, unless it digests its files itself."""
    if isinstance(portion, DocumentPortion):
        return ()
    if isinstance(portion, RecordPortion):
        read = [(one.source.file, one.size) for one in portion.ranges]
    elif isinstance(portion, TFRecordPortion | LMDBPortion):
        read = [(one.file, one.size) for one in portion.ranges]
    else:
        assert isinstance(portion, ShardPortion)
        read = [(file, portion.size) for file in portion.shard.files]
    weights = defaultdict[InputFile, int](int)
    for file, size in read:
        weights[file] += max(1, size)
    return weights.items()
