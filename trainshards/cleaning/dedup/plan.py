"""Numbers the records through, and divides their keys into segments that one worker can hold."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from trainshards.cleaning.dedup.keys import COPY_OF, DIGEST, ENDINGS, PLACE, SKETCH
from trainshards.cleaning.dedup.stored import StoredKeys
from trainshards.core.arrays import Array, offsets_of
from trainshards.core.errors import JobError
from trainshards.inputs.plan import grouped
from trainshards.sink.layout.plan import check_complete
from trainshards.sink.layout.tally import Tally, add_tallies
from trainshards.sink.lines import LinesBefore
from trainshards.sink.origins import origin_lines
from trainshards.sink.staging.chunks import load_rows
from trainshards.sink.target import Target

BANDS = 24
ROW_BITS = 22  # a row's number within its segment shares 64 bits with the hash of a band
MOST_RECORDS = 2**31  # two records' numbers share 64 bits

_SEGMENT_RECORDS, _SEGMENT_BYTES = 2**17, 2**25
_PARTITION_HASHES = 2**21


class StagedKeys(NamedTuple):
    """The keys of one chunk. `verdict` is the name under which the job will look for that."""

    name: str
    rows: int
    size: int
    verdict: str


KeyFile = StagedKeys | StoredKeys


@dataclass(frozen=True, eq=False)
class Comparison:
    """What is to be compared with what.

    Attributes:
        target: Where the keys are staged.
        threshold: The least similarity of near duplicates, or None to find only exact ones.
        segments: Runs of files of keys, in order. Those of finished outputs come first.
        stored: The number of segments that are from finished outputs.
    """

    target: Target
    threshold: float | None
    segments: Sequence[Sequence[KeyFile]]
    stored: int
    lines: LinesBefore

    @functools.cached_property
    def starts(self) -> Array:
        """The number of each segment's first record, and last the number of all records."""
        return offsets_of([sum(file.rows for file in files) for files in self.segments])

    @property
    def shingles_per_band(self) -> int:
        """So many that a pair at the threshold shares one of its bands 49 times in 50."""
        assert self.threshold
        return min(16, round(8 * math.log(0.8) / math.log(min(self.threshold, 0.99))))

    @property
    def partitions(self) -> int:
        """Into how many ranges the hashes of the bands are divided."""
        hashes = int(self.starts[-1]) * (1 + BANDS * bool(self.threshold))
        return 1 + hashes // _PARTITION_HASHES

    def files_of(self, segment: int) -> Iterator[tuple[int, KeyFile]]:
        """Yields a segment's files, each with the number of its first record."""
        first = int(self.starts[segment])
        for file in self.segments[segment]:
            yield first, file
            first += file.rows

    def load(self, file: KeyFile) -> pa.Table:
        """Reads a file's keys. Their places may still be as they were staged."""
        if isinstance(file, StoredKeys):
            return file.load()
        return load_rows(self.target, file.name, 0, file.rows)

    def with_places(self, keys: pa.Table) -> pa.Table:
        """Gives some loaded keys the columns that an output stores."""
        if COPY_OF not in keys.column_names:
            return keys
        places = origin_lines(keys, 0, self.lines)
        own = {name: keys[name] for name in (DIGEST, SKETCH, *ENDINGS)}
        return pa.table(own | {name: places[name] for name in PLACE})

    def take(self, segment: int, records: Array) -> pa.Table:
        """Reads the keys and places of a segment's records with these sorted numbers."""
        tables = []
        for first, file in self.files_of(segment):
            start, stop = np.searchsorted(records, [first, first + file.rows])
            if start < stop:
                tables.append(self.with_places(self.load(file).take(records[start:stop] - first)))
        return pa.concat_tables(tables).combine_chunks()

    def output_of(self, record: int) -> str | None:
        """Names the other output that holds a record. None if it is the job's own."""
        file = self.segments[int(np.searchsorted(self.starts, record, "right")) - 1][0]
        return file.output if isinstance(file, StoredKeys) else None


def plan_comparison(
    target: Target, tallies: Iterable[Tally], stored: Sequence[StoredKeys], threshold: float | None
) -> Comparison:
    """Plans to compare the staged keys with each other, and with the stored ones."""
    tally = add_tallies(tallies)
    check_complete(target, tally)
    own = tally.splits["train"]
    staged = [
        StagedKeys(piece.chunk, piece.stop, size, str(verdict))
        for piece, size, verdict in zip(own.chunks, own.sizes.tolist(), own.shards, strict=True)
    ]
    if own.rows + sum(file.rows for file in stored) > MOST_RECORDS:
        raise JobError(f"`dedup` compares at most {MOST_RECORDS:,} records.")
    if any(file.rows > 2**ROW_BITS for file in staged):
        raise JobError(f"`dedup` takes chunks of at most {2**ROW_BITS:,} records.")
    by_output: dict[str | None, list[KeyFile]] = {}
    for file in stored:
        by_output.setdefault(file.output, []).append(file)
    earlier = [files for own in by_output.values() for files in grouped(own, _share_of_segment)]
    segments: list[Sequence[KeyFile]] = [*earlier, *grouped(staged, _share_of_segment)]
    lines = LinesBefore.adding_up(tally.line_spans)
    return Comparison(target, threshold, segments, len(earlier), lines)


def _share_of_segment(file: KeyFile) -> float:
    return max(file.rows / _SEGMENT_RECORDS, file.size / _SEGMENT_BYTES)
