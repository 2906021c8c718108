"""Between the passes: drafts the manifest, and decides which rows go to which shard."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace

from trainshards import storage
from trainshards.catalog.manifest import (
    CREATOR,
    DROPPED,
    FORMAT_VERSION,
    Entry,
    Manifest,
    Part,
    describe_file,
)
from trainshards.core.chunk import Numbering
from trainshards.core.columns import TOKENS
from trainshards.core.errors import JobError
from trainshards.core.notices import backends_in, sentences
from trainshards.core.stats import TableStats
from trainshards.core.whole_records import record_among
from trainshards.formats.base import Format
from trainshards.ops.text_checks import check_unknown
from trainshards.sink.appending.parts import (
    earlier_widths,
    like_earlier,
    numbered_after_earlier,
    with_earlier_schema,
)
from trainshards.sink.contamination import write_contaminated
from trainshards.sink.drop_limit import check_drops, refuse_empty
from trainshards.sink.funnel import Funnel
from trainshards.sink.layout.lists import line_for, write_borderline, write_drops
from trainshards.sink.layout.merges import MergePlan, MergeTask, plan_merges
from trainshards.sink.layout.pieces import Pieces, write_chunk_list
from trainshards.sink.layout.tally import SplitChunks, Tally, add_tallies, sort_counts
from trainshards.sink.lines import LinesBefore
from trainshards.sink.provenance.file_lists import input_with_digests, stage_skipped_members
from trainshards.sink.provenance.opened_files import stage_opened_files
from trainshards.sink.provenance.recipe import write_recipe
from trainshards.sink.rejects import check_rejects, write_rejects
from trainshards.sink.staging.checks import width_warnings
from trainshards.sink.staging.chunks import Totals
from trainshards.sink.target import Target
from trainshards.storage.locations import Location
from trainshards.tokenizer.saved import TOKENIZER_FOLDER

_SHARD_BYTES = 2**28
_MAX_DOUBLED_SHARDS = 64
_LARGE_SHARD_BYTES = 2**30
_MAX_NOTICES = 50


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


@dataclass(frozen=True)
class Layout:
    """The work of the second pass. `draft` is the manifest without shards and earlier parts."""

    draft: Manifest
    merges: list[MergeTask]
    tasks: list[ShardTask]


def lay_out(target: Target, tallies: Iterable[Tally]) -> Layout:
    """Judges the run as a whole, plans its shards, and writes the files that go beside them.

    This is the only place that sees all the counts. So it is here that a run fails for too many
    rejects or drops, before any shard is written. The staged chunks then stay for the next run.
    """
    tally = add_tallies(tallies, target.earlier["counts"]["records_read"] if target.earlier else 0)
    check_complete(target, tally)
    totals = tally.totals
    stats = with_earlier_schema(target, totals.stats)
    counts, by_step, by_source = sort_counts(totals.counts, stats.rows)
    rejects = f"{target.in_part('rejects')}.jsonl"
    groups = tally.rejects if counts["records_rejected"] else []
    lines = LinesBefore.adding_up(tally.line_spans)
    reasons = write_rejects(target, groups, lines, target.waiting / rejects)
    examples = [(case.source, line_for(target, case, lines)) for case in totals.cases]
    lists = [rejects, *write_drops(target, tally.drops, lines)]
    lists += write_borderline(target, (line for _, line in examples))
    funnel = _checked_funnel(target, totals, examples)
    allowed = target.permissions.max_reject_fraction
    check_rejects(counts, reasons, allowed, target.waiting / rejects, needs_rows=not target.earlier)
    check_unknown(counts, target.permissions.max_unknown_fraction)
    _check_vocabulary(target, totals.stats)

    # The few records of an appended part need not reach every split.
    splits = {split: own for split, own in tally.splits.items() if own.rows or not target.earlier}
    if target.command.from_recipe.may_lack_validation:
        splits = {split: own for split, own in splits.items() if own.rows or split == "train"}
    tasks = [task for split, own in splits.items() for task in _tasks(target, split, own, stats)]
    # An output has origins for all of its parts, or for none.
    if target.earlier["origins"] if target.earlier else tally.has_origins:
        first, name = (
            next(one.name for one in target.formats if not one.is_beside_shards),
            lines.save(target),
        )
        tasks = [replace(t, line_counts=name) if t.format.name == first else t for t in tasks]
    plans = dict.fromkeys(task.pieces for task in tasks if isinstance(task.pieces, MergePlan))
    merges = [task for plan in plans for task in plan.tasks()]
    target.progress.report(
        "laid_out",
        rows=sum(len(task.rows) for task in tasks),
        merges=sum(task.level > 0 for task in merges),
    )

    stage_skipped_members(target, totals.notices)
    if target.has_user_code:
        stage_opened_files(target)
    input = input_with_digests(target, totals.file_pieces)
    others = [*lists, *_copy_to_waiting(target, target.lists), *_tokenizer_files(target)]
    contaminated, contamination = write_contaminated(target, totals.notices)
    others += [*contaminated, *write_recipe(target, input)]
    keys = storage.in_threads(
        storage.read_json, sorted(storage.children(target.key_entries), key=str)
    )
    notices = [*_notices(target, totals, counts), *_shard_notices(target, splits, tasks)]
    version = target.identity["version"]
    part = Part(version=version, input=input, counts=counts, rejects=rejects, notices=notices)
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
        "funnel": funnel,
        "reject_reasons": reasons,
        "notices": notices,
        "tokenizer_backends": backends_in(totals.notices),
        "splits": {split: {"rows": own.rows} for split, own in splits.items()},
        "formats": [format.name for format in target.formats if not format.is_beside_shards],
        "files": [describe_file(target.waiting / path, path) for path in others]
        + [file for file, _ in keys],
        "dedup_keys": [entry for _, entry in keys],
        "contamination": contamination,
        "shards": [],
        "parts": [part],
        "origins": {},
    }
    return Layout(draft, merges, tasks)


def even_shard_count(size: int) -> int:
    """Chooses the number of shards for so many bytes.

    Up to 64 it is a power of two, which divides evenly among the usual numbers of trainer ranks.
    """
    doubled = 1 << (max(1, -(-size // _SHARD_BYTES)) - 1).bit_length()
    if doubled <= _MAX_DOUBLED_SHARDS:
        return doubled
    return max(_MAX_DOUBLED_SHARDS, -(-size // _LARGE_SHARD_BYTES))


def _checked_funnel(target: Target, totals: Totals, examples: list[tuple[str, Entry]]) -> Funnel:
    """Gives the funnel, if the output is cleaned. Raises JobError if too much was dropped."""
    funnel, path = totals.funnel, target.waiting / f"{target.in_part(DROPPED)}.jsonl"
    if not (totals.stats.rows or target.earlier):
        refuse_empty(funnel, path, examples, in_recipe=bool(target.command.from_recipe.owner))
    check_drops(funnel, target.permissions.max_drop_fraction, path, examples)
    is_cleaned = any(source["steps"] for source in funnel.values())
    return funnel if is_cleaned or (target.earlier and target.earlier["funnel"]) else {}


def _notices(target: Target, totals: Totals, counts: dict[str, int]) -> list[str]:
    """Gives what the steps have to tell the user, and any warning about the rows' widths."""
    notices = [target.with_flags(notice) for notice in sentences(totals.notices, counts)]
    if len(notices) > _MAX_NOTICES:
        notices[_MAX_NOTICES:] = [f"... and {len(notices) - _MAX_NOTICES:,} more notices."]
    return [*notices, *width_warnings([*earlier_widths(target), *totals.widths])]


def _shard_notices(
    target: Target, splits: dict[str, SplitChunks], tasks: list[ShardTask]
) -> Iterator[str]:
    """Tells the user where the shards are not as they may expect."""
    for split, own in splits.items():
        if target.num_shards and target.num_shards > own.rows:
            asked = target.num_shards
            yield f"{split} has {own.rows:,} shards, not {asked:,}, so that none is empty."
    for task in tasks:
        most = task.format.most_shards
        if task.index == 0 and task.name is None and task.count > most:
            yield (
                f"The {task.count:,} {task.format.name} shards of {task.split} are in families of "
                f"up to {most:,}. One name stands only for its own family, so give trainers a list."
            )


def _check_vocabulary(target: Target, stats: TableStats) -> None:
    """Raises JobError for an id that the tokenizer lacks, as input that was ids may hold."""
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
    target: Target, split: str, own: SplitChunks, overall: TableStats
) -> Iterator[ShardTask]:
    """Yields a task for each shard of one split, in each format."""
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
    # No trainer reads whole records, so nothing speaks against letting all workers write them.
    is_one = format.prefers_one_shard and not record_among(stats.columns)
    usual = 1 if is_one else min(even_shard_count(stats.size), format.most_shards)
    return min(target.num_shards or usual, stats.rows)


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


def _tokenizer_files(target: Target) -> list[str]:
    """Has the saved tokenizer wait with the shards, unless an earlier part has published it."""
    if target.earlier:
        return []
    paths = _copy_to_waiting(target, target.tokenizer, f"{TOKENIZER_FOLDER}/")
    if target.identity["tokenizer"] and not paths:
        raise JobError(f"{target.tokenizer} has gone. Run the command again.")
    return paths


def _copy_to_waiting(target: Target, folder: Location, prefix: str = "") -> list[str]:
    """Gives the files' paths in the output. They are not moved, since the layout may run twice."""
    names = list(storage.files_under(folder))
    for name in names:
        target.save(target.waiting / (prefix + name), [(folder / name).read_bytes()])
    return [prefix + name for name in names]


def check_complete(target: Target, total: Tally) -> None:
    """Raises JobError unless each source's portions arrived whole, from its first to its last."""
    firsts, lasts = target.first_portions.values(), total.last_portions
    expected = sum(last + 1 - first for first, last in zip(firsts, lasts, strict=False))
    if target.is_planned and (len(lasts) != len(firsts) or total.whole_portions != expected):
        raise JobError(
            "The runner lost or repeated part of the input, so nothing was published.\n"
            "Run the command again."
        )
