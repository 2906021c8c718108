"""Decides which rows of a split go to which shard."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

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
# is joined to the next. If they are larger on the whole, the rows are cut into equal shards.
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
    usual = 1 if _is_one(format, stats) else min(even_shard_count(stats.size), format.most_shards)
    return min(target.num_shards or usual, stats.rows)


def _is_one(format: Format, stats: TableStats) -> bool:
    # No trainer reads whole records, so nothing speaks against letting all workers write them.
    return format.is_one_file or (format.prefers_one_shard and not record_among(stats.columns))


def _named_tasks(
    format: Format, split: str, stats: TableStats, own: SplitChunks
) -> list[ShardTask]:
    """Gives a task for each shard that the chunks name, as they do with `per_file`."""
    shards: dict[str | None, list[int]] = {}
    for chunk, name in enumerate(own.shards):
        shards.setdefault(name, []).append(chunk)
    tasks = _tasks_for(format, split, stats, own, list(shards.values()))
    return [replace(task, name=name) for task, name in zip(tasks, shards, strict=True)]


def _tasks_for(
    format: Format, split: str, stats: TableStats, own: SplitChunks, shards: list[list[int]]
) -> list[ShardTask]:
    """Gives a task for each list of whole chunks. The stats are those of the largest shard."""
    lengths = [int(own.chunks.rows[chunks].sum()) for chunks in shards]
    sizes = [int(own.sizes[chunks].sum()) for chunks in shards]
    stats = replace(stats, rows=max(lengths), size=max(sizes))
    tasks, rows, count = [], range(0), len(shards)
    for index, chunks in enumerate(shards):
        rows = range(rows.stop, rows.stop + lengths[index])
        pieces = Pieces(own.chunks.fields[chunks])
        tasks.append(ShardTask(format, split, index, count, stats, own.numbered, rows, pieces))
    return tasks


def goes_by_stretch(target: Target, format: Format, stats: TableStats, stretch: Stretch) -> bool:
    """Whether this format's shards of train may follow the stretches of such an input."""
    return (
        target.by_stretches and not _is_one(format, stats) and stretch.count <= format.most_shards
    )


def kind_of_shard(settled: Format, stats: TableStats, index: int, count: int) -> str:
    """Digests all that a shard's bytes depend on besides its rows, given its settled format."""
    place = (index, count) if settled.has_families else None  # its files name the other shards
    return json_digest([vars(settled), list(map(vars, stats.columns)), place])


def _stretch_tasks(
    target: Target, format: Format, split: str, stats: TableStats, own: SplitChunks
) -> list[ShardTask]:
    """Gives a task for each stretch of the input, or none if the split is to have equal shards.

    The result depends on the rows alone, and not on which stretches were written early.
    """
    stretch = own.stretches[0].stretch
    if split != "train" or own.numbered or stretch is None:
        return []
    is_too_large = even_shard_count(stats.size) > MOST_SIZE * stretch.count
    if is_too_large or not goes_by_stretch(target, format, stats, stretch):
        return []

    shards: list[list[int]] = [[]]
    early: dict[tuple[int, int], str | None] = {}  # by the first chunk and their number
    first, least = 0, LEAST_SIZE * stretch.usual_size
    for _, same in itertools.groupby(own.stretches, lambda one: one.stretch):
        parts = list(same)
        count = sum(part.chunks for part in parts)
        early[first, count] = parts[0].early
        if own.sizes[shards[-1]].sum() >= least:
            shards.append([])
        shards[-1] += range(first, first + count)
        first += count
    if len(shards) > 1 and own.sizes[shards[-1]].sum() < least:
        shards[-2:] = [shards[-2] + shards[-1]]

    tasks = _tasks_for(format, split, stats, own, shards)
    settled = format.settled(tasks[0].stats, stretch.usual_size)
    for index, chunks in enumerate(shards):
        name = early.get((chunks[0], len(chunks)))
        is_fit = name and kind_of_shard(settled, stats, index, len(shards)) in name
        tasks[index] = replace(tasks[index], format=settled, early=name if is_fit else None)
    return tasks


def unfit_early_shards(target: Target, total: Tally) -> set[str]:
    """Names the early shards that the output cannot use, now that all its rows are known."""
    if not total.early_shards:
        return set()
    tasks = shard_tasks(target, "train", total.splits["train"], total.totals.stats)
    return total.early_shards - {task.early for task in tasks}
