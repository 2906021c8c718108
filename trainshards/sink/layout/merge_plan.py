"""Plans the merges that keep a large shuffle's cost linear. They do not change its order.

A window of the result needs a range of every chunk. With many chunks those ranges become tiny, so
the chunks are first merged in groups, and if need be those groups are merged again.

    level 0   maps: for a span of the result's positions, which row of which chunk goes to each
    level 1   runs: a group of chunks' rows in a span, with their positions, sorted by those
    level 2   the same for a group of groups, in a shorter span

Each task writes one file of about a window's size. A level's spans divide those of the one before,
except that the maps' divide those of level 1.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from trainshards.core.chunk import Numbering
from trainshards.core.stats import TableStats
from trainshards.sink.staging import shuffle

LEVELS = 3  # a pipeline's stages are fixed before the number of chunks is known
POSITION_BYTES = 8

_SECTIONS_PER_READ = 4  # so that the cut ones at its ends add a quarter
_ROWS_PER_MAP = 2**22


@dataclass(frozen=True)
class MergePlan:
    """The merges for one split.

    Attributes:
        chunk_list: The name of the file that lists its chunks.
        group_sizes: For each level, how many chunks make a group. A map covers them all.
        spans: For each level, into how many even spans the positions are cut.
    """

    chunk_list: str
    chunks: int
    rows: int
    columns: tuple[str, ...]
    numbered: tuple[Numbering, ...]
    group_sizes: tuple[int, ...]
    spans: tuple[int, ...]

    @property
    def last_level(self) -> int:
        """The level whose runs the shards are written from."""
        return len(self.spans) - 1

    def groups(self, level: int) -> int:
        """The number of groups at a level."""
        return -(-self.chunks // self.group_sizes[level])

    def positions(self, level: int, span: int) -> range:
        """The positions in the result that one span of a level covers."""
        count = self.spans[level]
        return range(self.rows * span // count, self.rows * (span + 1) // count)

    def span_of(self, level: int, position: int) -> int:
        """The number of the span, at a level, that holds a position."""
        return ((position + 1) * self.spans[level] - 1) // self.rows

    def tasks(self) -> Iterator["MergeTask"]:
        """Yields all of its tasks, level by level."""
        for level, spans in enumerate(self.spans):
            for span in range(spans):
                yield from (MergeTask(self, level, span, n) for n in range(self.groups(level)))


@dataclass(frozen=True)
class MergeTask:
    """Writes one file. It needs all tasks of the earlier levels to be done."""

    plan: MergePlan
    level: int
    span: int
    group: int


def plan_merges(
    chunk_list: str,
    sizes: Sequence[int],
    stats: TableStats,
    numbered: tuple[Numbering, ...],
    shards: int,
) -> MergePlan | None:
    """Takes the chunks' sizes in bytes. None if shards can be written straight from the chunks."""
    smallest_read = _SECTIONS_PER_READ * shuffle.SECTION_BYTES
    window = min(shuffle.usual_window(stats.rows, stats.size), stats.size // shards)
    widest, last_fan_in = shuffle.WINDOW_BYTES // smallest_read, max(1, window // smallest_read)
    if len(sizes) <= last_fan_in or stats.size <= shuffle.WINDOW_BYTES:
        return None
    merges = 1 if len(sizes) <= widest * last_fan_in else LEVELS - 1
    # Every pass gets about the same fan-in, which makes the fewest requests.
    last_fan_in = min(last_fan_in, math.ceil(len(sizes) ** (1 / (merges + 1))))
    fan_in = math.ceil((len(sizes) / last_fan_in) ** (1 / merges))
    group_sizes = [fan_in ** (1 + merge) for merge in range(merges)]
    spans, growth = [1], 1 + POSITION_BYTES * stats.rows / stats.size
    for count in group_sizes:
        largest = max(sum(sizes[first : first + count]) for first in range(0, len(sizes), count))
        spans.append(spans[-1] * math.ceil(growth * largest / shuffle.WINDOW_BYTES / spans[-1]))
    spans[0] = spans[1] * math.ceil(stats.rows / spans[1] / _ROWS_PER_MAP)
    columns = tuple(column.name for column in stats.columns)
    return MergePlan(
        chunk_list,
        len(sizes),
        stats.rows,
        columns,
        numbered,
        (len(sizes), *group_sizes),
        tuple(spans),
    )
