"""Between the passes: drafts the manifest, and decides which rows go to which shard."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace

from trainshards import storage
from trainshards.catalog.manifest import (
    CREATOR,
    FORMAT_VERSION,
    Manifest,
    describe_file,
)
from trainshards.core.chunk import Numbering
from trainshards.core.columns import TOKENS
from trainshards.core.errors import JobError
from trainshards.core.notices import SkippedMember, backends_in, sentences
from trainshards.core.stats import TableStats
from trainshards.formats.base import Format
from trainshards.ops.text_checks import check_unknown
from trainshards.sink.layout import appending
from trainshards.sink.layout.counts import sort_counts
from trainshards.sink.layout.merge_plan import MergePlan, MergeTask, plan_merges
from trainshards.sink.layout.pieces import Pieces, write_chunk_list
from trainshards.sink.layout.rejects import check_rejects, write_rejects
from trainshards.sink.layout.tally import SplitTally, Tally, add_tallies
from trainshards.sink.provenance.input_list import input_with_digests
from trainshards.sink.provenance.opened_files import stage_opened_files
from trainshards.sink.provenance.side_files import stage_skipped_members, take_lists
from trainshards.sink.staging.widths import Width, width_warnings
from trainshards.sink.target import Target
from trainshards.tokenizer.saved import TOKENIZER_FOLDER

_SHARD_BYTES = 2**28
_MAX_DOUBLED_SHARDS = 64
_LARGE_SHARD_BYTES = 2**30
_MAX_NOTICES = 50


@dataclass(frozen=True)
class ShardTask:
    """`rows` count within the split.

    If it is shuffled, `pieces` names a file that lists all chunks, or plans their merges.
    A shard that has a `name` is a family of its own.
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


@dataclass(frozen=True)
class Layout:
    """`draft` is the manifest, but for its shards and any earlier parts."""

    draft: Manifest
    merges: list[MergeTask]
    tasks: list[ShardTask]


def lay_out(target: Target, tallies: Iterable[Tally]) -> Layout:
    """Also writes the rejects. Raises JobError if they are too many, or a split has no row."""
    total = add_tallies(tallies, target.earlier["counts"]["records_read"] if target.earlier else 0)
    _check_complete(target, total)
    stats = appending.with_earlier_schema(target, total.stats)
    counts, by_step, by_source = sort_counts(total.counts, stats.rows)
    rejects = f"{target.in_part('rejects')}.jsonl"
    reasons = write_rejects(target, total.rejects, target.waiting / rejects)
    allowed = target.permissions.max_reject_fraction
    check_rejects(counts, reasons, allowed, target.waiting / rejects, not target.earlier)
    check_unknown(counts, target.permissions.max_unknown_fraction)
    _check_vocabulary(target, total.stats)

    members = [asdict(one) for one in total.notices if isinstance(one, SkippedMember)]
    stage_skipped_members(target, members)
    notices = _notices(target, total.widths, sentences(total.notices, counts))
    splits = total.splits
    if target.earlier:  # a few new records need not reach every split
        splits = {split: own for split, own in splits.items() if own.stats.rows}
    tasks: list[ShardTask] = []
    for split, own in splits.items():
        if not (rows := own.stats.rows):
            raise JobError(
                f"No row is left for the split {split!r}, so nothing was written.\n"
                "Check its input, or choose another `validation_fraction`. Records with the same "
                "text, question or opening stay together, unless `split_by` says otherwise."
            )
        if target.num_shards and target.num_shards > rows:
            notices.append(
                f"{split} has {rows:,} shards, not {target.num_shards:,}, so that none is empty."
            )
        tasks += _tasks(target, split, own, stats)
    notices += _family_notices(tasks)
    plans = dict.fromkeys(task.pieces for task in tasks if isinstance(task.pieces, MergePlan))
    merges = [task for plan in plans for task in plan.tasks()]
    target.progress.report(
        "laid_out",
        rows=sum(len(task.rows) for task in tasks),
        merges=sum(task.level > 0 for task in merges),
    )
    if target.has_user_code:
        stage_opened_files(target)
    input = input_with_digests(target, total.file_pieces)
    others = [rejects, *take_lists(target), *_tokenizer_files(target)]
    draft: Manifest = {
        "creator": CREATOR,
        "format_version": FORMAT_VERSION,
        **target.identity,
        "input": input,
        "schema": [asdict(column) for column in stats.columns if not column.is_auxiliary],
        "lengths": {
            entry.column.name: [entry.shortest, entry.longest]
            for entry in stats.by_column
            if entry.column.shape
        },
        "counts": counts,
        "counts_by_step": by_step,
        "counts_by_source": by_source,
        "reject_reasons": reasons,
        "notices": notices,
        "tokenizer_backends": backends_in(total.notices),
        "splits": {split: {"rows": own.stats.rows} for split, own in splits.items()},
        "formats": [format.name for format in target.formats if not format.is_beside_shards],
        "files": [describe_file(target.waiting / path, path) for path in others],
        "shards": [],
        "parts": [
            {
                "version": target.identity["version"],
                "input": input,
                "counts": counts,
                "rejects": rejects,
                "notices": notices,
            }
        ],
    }
    return Layout(draft, merges, tasks)


def even_shard_count(size: int) -> int:
    """A power of two divides evenly among the usual numbers of trainer ranks."""
    doubled = 1 << (max(1, -(-size // _SHARD_BYTES)) - 1).bit_length()
    if doubled <= _MAX_DOUBLED_SHARDS:
        return doubled
    return max(_MAX_DOUBLED_SHARDS, -(-size // _LARGE_SHARD_BYTES))


def _notices(
    target: Target,
    own_widths: Iterable[Width],
    noted: list[str],
) -> list[str]:
    notices = [target.with_flags(notice) for notice in noted]
    if len(notices) > _MAX_NOTICES:
        notices[_MAX_NOTICES:] = [f"... and {len(notices) - _MAX_NOTICES:,} more notices."]
    widths = [*appending.earlier_widths(target), *own_widths]
    return [*notices, *width_warnings(widths)]


def _check_vocabulary(target: Target, stats: TableStats) -> None:
    """Input that was ids already has not been through the tokenizer."""
    tokenizer = target.identity["tokenizer"]
    if not tokenizer or target.has_virtual_ids:
        return
    for entry in stats.by_column:
        if entry.column.role == TOKENS and entry.high >= tokenizer["vocab_size"]:
            raise JobError(
                f"Column {entry.column.name!r} holds ids up to {entry.high:,}, and the tokenizer "
                f"has only {tokenizer['vocab_size']:,}, so it did not make them.\n"
                "Give the `tokenizer` that did, with any tokens that were added to it."
            )


def _tasks(
    target: Target, split: str, tally: SplitTally, overall: TableStats
) -> Iterator[ShardTask]:
    """For one split. Its types are those of all splits, so that they agree."""
    own, numbered = tally.stats, _numberings(target, split, tally.numbered)
    if len({shard is None for shard in tally.shards}) > 1:
        raise JobError("`per_file` must be set on all the sources of a sink, or on none.")
    shuffled: str | MergePlan | None = None
    if target.shuffle_seed is not None:
        shuffled, sizes = write_chunk_list(target, tally.chunks), tally.sizes.tolist()
        most_shards = max(_shard_count(target, format, own) for format in target.formats)
        shuffled = plan_merges(shuffled, sizes, own, numbered, most_shards) or shuffled
    for format in (appending.like_earlier(target, one, split) for one in target.formats):
        stats = format.share_of(replace(overall, rows=own.rows, size=own.size))
        if format.is_beside_shards and not stats.by_column:  # a later step has dropped them
            continue
        format.check(stats)
        if tally.shards[0] is not None and not format.is_one_file:
            yield from _named_tasks(format, split, stats, numbered, tally)
            continue
        count = _shard_count(target, format, own)
        for index, (rows, pieces) in enumerate(tally.chunks.even_runs(count)):
            yield ShardTask(format, split, index, count, stats, numbered, rows, shuffled or pieces)


def _shard_count(target: Target, format: Format, stats: TableStats) -> int:
    usual = 1 if format.prefers_one_shard else min(even_shard_count(stats.size), format.most_shards)
    return 1 if format.is_one_file else min(target.num_shards or usual, stats.rows)


def _family_notices(tasks: list[ShardTask]) -> Iterator[str]:
    for task in tasks:
        if task.index == 0 and task.name is None and task.count > (most := task.format.most_shards):
            yield (
                f"The {task.count:,} {task.format.name} shards of {task.split} are in families of "
                f"up to {most:,}. One name stands only for its own family, so give trainers a list."
            )


def _named_tasks(
    format: Format,
    split: str,
    stats: TableStats,
    numbered: tuple[Numbering, ...],
    tally: SplitTally,
) -> Iterator[ShardTask]:
    shards: dict[str | None, list[int]] = {}
    for chunk, name in enumerate(tally.shards):
        shards.setdefault(name, []).append(chunk)
    lengths = [int(tally.chunks.rows[chunks].sum()) for chunks in shards.values()]
    sizes = [int(tally.sizes[chunks].sum()) for chunks in shards.values()]
    largest, stop = replace(stats, rows=max(lengths), size=max(sizes)), 0
    for index, (name, chunks) in enumerate(shards.items()):
        rows = range(stop, stop := stop + lengths[index])
        pieces = Pieces(tally.chunks.fields[chunks])
        yield ShardTask(format, split, index, len(shards), largest, numbered, rows, pieces, name)


def _numberings(
    target: Target, split: str, numbered: tuple[Numbering, ...]
) -> tuple[Numbering, ...]:
    """A split's rows count on from those of its earlier parts."""
    earlier = target.earlier["splits"] if target.earlier else {}
    rows = earlier.get(split, {}).get("rows", 0)
    return tuple(n._replace(first=n.first + rows) if n.counts == "row" else n for n in numbered)


def _tokenizer_files(target: Target) -> list[str]:
    if target.earlier:  # which has them
        return []
    names = list(storage.files_under(target.tokenizer))
    if target.identity["tokenizer"] and not names:
        raise JobError(f"{target.tokenizer} has gone. Run the command again.")
    for name in names:
        content = (target.tokenizer / name).read_bytes()
        target.save(target.waiting / TOKENIZER_FOLDER / name, [content])
    return [f"{TOKENIZER_FOLDER}/{name}" for name in names]


def _check_complete(target: Target, total: Tally) -> None:
    """A runner that loses or repeats an element must not go unnoticed."""
    arrived = [(run.portions.start, run.ends_source) for run in total.arrived]
    if target.is_planned and arrived != [(first, True) for first in target.first_portions.values()]:
        raise JobError(
            "The runner lost or repeated part of the input, so nothing was published.\n"
            "Run the command again."
        )
