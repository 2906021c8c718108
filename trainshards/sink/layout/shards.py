"""Decides which rows of a split go to which shard."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from trainshards.core.arrays import offsets_of
from trainshards.core.chunk import Numbering
from trainshards.core.errors import JobError
from trainshards.core.stats import TableStats
from trainshards.core.stretches import Stretch, even_shard_count
from trainshards.core.whole_records import record_among
from trainshards.formats.base import Format
from trainshards.sink.appending.parts import like_earlier, numbered_after_earlier
from trainshards.sink.layout.merges import MergePlan, plan_merges
from trainshards.sink.layout.pieces import Pieces, write_chunk_list
from trainshards.sink.layout.tally import SplitChunks, Tally
from trainshards.sink.provenance.identity import json_digest
from trainshards.sink.target import Target

# The sizes that a stretch's shard may have, as multiples of a usual stretch's input. A smaller one
# gets rows from its neighbours. If they are outside these on the whole, all shards are made equal.
LEAST_SIZE, MOST_SIZE = 1 / 32, 4


@dataclass(frozen=True)
class ShardTask:
    """All that a worker needs to write one shard.

    Attributes:
        index: The shard's number, among the `count` of its split and format.
        rows: The positions of its rows within the split.
        pieces: Where the rows are: the ranges of staged chunks, in order. After a shuffle it is
            the name of the file that lists all chunks, or the plan of their merges.
        name: The shard's own name, if it is not numbered with the others.
        origin_bytes: How many bytes of origins are staged beside a usual row.
        line_counts: The name of the staged `LinesBefore`, if the task writes the origins too.
        early: The name of the early shard that is this shard, so that only its origins are left.
    """

    format: Format
    split: str
    index: int
    count: int
    stats: TableStats
    numbered: tuple[Numbering, ...]
    rows: range
    pieces: Pieces | str | MergePlan
    name: str | None = None
    origin_bytes: int = 0
    line_counts: str | None = None
    early: str | None = None


def shard_tasks(
    target: Target, split: str, own: SplitChunks, overall: TableStats
) -> Iterator[ShardTask]:
    """Yields a task for each shard of one split, in each format. `overall` is of all splits."""
    if not own.rows:
        raise JobError(
            f"No row is left for the split {split!r}, so nothing was written.\n"
            "Check its input, or choose another `validation_fraction`. Records with the same "
            "text, question or opening stay together, unless `split_by` says otherwise."
        )
    if len({shard is None for shard in own.shards}) > 1:
        raise JobError("`per_file` must be set on all the sources of a sink, or on none.")
    # The columns' ranges are those of all splits, so that a format picks the same types for each.
    in_split = replace(overall, rows=own.rows, size=int(own.sizes.sum()))
    numbered = numbered_after_earlier(target, split, own.numbered)
    origin_bytes = own.origin_bytes // own.rows
    shuffled: str | MergePlan | None = None
    if target.shuffle_seed is not None:
        listed = write_chunk_list(target, own.chunks)
        most_shards = max(_shard_count(target, format, in_split) for format in target.formats)
        sizes = own.sizes + origin_bytes * own.chunks.rows
        staged = replace(in_split, size=int(sizes.sum()))
        merges = plan_merges(listed, sizes.tolist(), staged, numbered, most_shards)
        shuffled = merges or listed
    for format in (like_earlier(target, one, split) for one in target.formats):
        stats = format.share_of(in_split)
        if format.is_beside_shards and not stats.by_column:  # a later step has dropped them
            continue
        format.check(stats)
        if own.shards[0] is not None and not format.is_one_file:
            yield from _named_tasks(format, split, stats, replace(own, numbered=numbered))
            continue
        if tasks := _stretch_tasks(target, format, split, stats, own):
            yield from tasks
            continue
        count = _shard_count(target, format, in_split)
        for index, (rows, pieces) in enumerate(own.chunks.even_runs(count)):
            yield ShardTask(
                format,
                split,
                index,
                count,
                stats,
                numbered,
                rows,
                shuffled or pieces,
                origin_bytes=origin_bytes,
            )


def _shard_count(target: Target, format: Format, stats: TableStats) -> int:
    if format.is_one_file:
        return 1
    wanted = even_shard_count(stats.size, is_slow=format.is_slow_to_write)
    usual = 1 if _is_one(format, stats) else min(wanted, format.most_shards)
    return min(target.num_shards or usual, stats.rows)


def _is_one(format: Format, stats: TableStats) -> bool:
    # No trainer reads whole records, so nothing speaks against letting all workers write them.
    return format.is_one_file or (format.prefers_one_shard and not record_among(stats.columns))


def _named_tasks(
    format: Format, split: str, stats: TableStats, own: SplitChunks
) -> Iterator[ShardTask]:
    """Yields a task for each shard that the chunks name, as they do with `per_file`."""
    shards: dict[str | None, list[int]] = {}
    for chunk, name in enumerate(own.shards):
        shards.setdefault(name, []).append(chunk)
    lengths = [int(own.chunks.rows[chunks].sum()) for chunks in shards.values()]
    sizes = [int(own.sizes[chunks].sum()) for chunks in shards.values()]
    largest = replace(stats, rows=max(lengths), size=max(sizes))
    rows, count = range(0), len(shards)
    for index, (name, chunks) in enumerate(shards.items()):
        rows = range(rows.stop, rows.stop + lengths[index])
        pieces = Pieces(own.chunks.fields[chunks])
        yield ShardTask(format, split, index, count, largest, own.numbered, rows, pieces, name)


def goes_by_stretch(target: Target, format: Format, stats: TableStats, stretch: Stretch) -> bool:
    """Whether this format's shards of train may follow the stretches of such an input."""
    return (
        target.by_stretches and not _is_one(format, stats) and stretch.count <= format.most_shards
    )


def kind_of_shard(settled: Format, stats: TableStats) -> str:
    """Digests what a shard's bytes depend on besides its rows and name, by its settled format."""
    return json_digest([vars(settled), list(map(vars, stats.columns))])


def _stretch_tasks(
    target: Target, format: Format, split: str, stats: TableStats, own: SplitChunks
) -> list[ShardTask]:
    """Gives a task for each stretch of the input, or none if the split is to have equal shards.

    The result depends on the rows alone, and not on which stretches were written early. Their
    number is kept even if some are empty, since it is in every early shard's name.
    """
    stretch = own.stretches[0].stretch
    if split != "train" or own.numbered or stretch is None:
        return []
    is_too_large = stats.size > MOST_SIZE * stretch.usual_size * stretch.count
    if is_too_large or not goes_by_stretch(target, format, stats, stretch):
        return []

    chunks, early = np.zeros(stretch.count, np.int64), dict[int, str | None]()
    for part in own.stretches:
        assert part.stretch
        chunks[part.stretch.number] += part.chunks
        early[part.stretch.number] = part.early
    firsts = offsets_of(chunks)  # each stretch's first chunk, and then the rows and bytes before it
    rows, sizes = offsets_of(own.chunks.rows)[firsts], offsets_of(own.sizes)[firsts]

    def has_enough(group: range) -> bool:
        size, least = sizes[group.stop] - sizes[group.start], LEAST_SIZE * stretch.usual_size
        return bool(min(size / least, rows[group.stop] - rows[group.start]) >= len(group))

    if not (groups := _groups(stretch.count, has_enough)):
        return []
    largest = replace(
        stats,
        rows=max(int(rows[group.stop] - rows[group.start]) for group in groups),
        size=max(int(sizes[group.stop] - sizes[group.start]) for group in groups),
    )
    settled, tasks = format.settled(largest, stretch.usual_size), []
    for group in groups:
        name = early.get(group.start) if len(group) == 1 else None
        name = name if name and kind_of_shard(settled, stats) in name else None
        whole = Pieces(own.chunks.fields[firsts[group.start] : firsts[group.stop]])
        before = int(rows[group.start])
        for index, (span, pieces) in enumerate(whole.even_runs(len(group)), group.start):
            placed = range(before + span.start, before + span.stop)
            task = ShardTask(settled, split, index, stretch.count, largest, (), placed, pieces)
            tasks.append(replace(task, early=name))
    return tasks


def _groups(count: int, has_enough: Callable[[range], bool]) -> list[range]:
    """Cuts `range(count)` into the shortest runs that have enough. Gives none if it cannot."""
    groups, start = list[range](), 0
    for stop in range(1, count + 1):
        if has_enough(range(start, stop)):
            groups.append(range(start, stop))
            start = stop
    while start < count and groups:  # the rest takes in those before it
        start = groups.pop().start
        if has_enough(range(start, count)):
            return [*groups, range(start, count)]
    return groups


def unfit_early_shards(target: Target, total: Tally) -> set[str]:
    """Names the early shards that the output cannot use, now that all its rows are known."""
    if not total.early_shards:
        return set()
    tasks = shard_tasks(target, "train", total.splits["train"], total.totals.stats)
    return total.early_shards - {task.early for task in tasks}
