"""Between the passes: judges the run, drafts the manifest, and plans the second pass."""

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
from trainshards.core.columns import TOKENS
from trainshards.core.errors import JobError
from trainshards.core.garbage import without_collections
from trainshards.core.notices import backends_in, sentences
from trainshards.core.stats import TableStats
from trainshards.ops.text_checks import check_unknown
from trainshards.sink.appending.parts import (
    earlier_widths,
    with_earlier_schema,
)
from trainshards.sink.contamination import write_contaminated
from trainshards.sink.drop_limit import check_drops, refuse_empty
from trainshards.sink.funnel import Funnel
from trainshards.sink.layout.lists import line_for, write_borderline, write_drops
from trainshards.sink.layout.merges import MergePlan, MergeTask
from trainshards.sink.layout.shards import ShardTask, shard_tasks
from trainshards.sink.layout.tally import SplitChunks, Tally, add_tallies, sort_counts
from trainshards.sink.lines import LinesBefore
from trainshards.sink.provenance.file_lists import inputs_with_digests, stage_skipped_members
from trainshards.sink.provenance.identity import FILES_LISTED
from trainshards.sink.provenance.opened_files import stage_opened_files
from trainshards.sink.provenance.recipe import write_recipe
from trainshards.sink.rejects import check_rejects, write_rejects
from trainshards.sink.staging.checks import width_warnings
from trainshards.sink.staging.chunks import Totals
from trainshards.sink.target import Target
from trainshards.storage.locations import Location
from trainshards.tokenizer.saved import TOKENIZER_FOLDER

_MAX_NOTICES = 50


@dataclass(frozen=True)
class Layout:
    """The work of the second pass. `draft` is the manifest without shards and earlier parts."""

    draft: Manifest
    merges: list[MergeTask]
    tasks: list[ShardTask]


@without_collections()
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
    if reasons and (check := target.command.from_recipe.check_rejects):
        check(target.waiting / rejects)
    check_unknown(counts, target.permissions.max_unknown_fraction)
    _check_vocabulary(target, totals.stats)

    # The few records of an appended part need not reach every split.
    splits = {split: own for split, own in tally.splits.items() if own.rows or not target.earlier}
    if target.command.from_recipe.may_lack_validation:
        splits = {split: own for split, own in splits.items() if own.rows or split == "train"}
    tasks = [task for name, own in splits.items() for task in shard_tasks(target, name, own, stats)]
    if tally.early_shards - {task.early for task in tasks}:
        raise JobError(
            "A step gave other rows when it ran again on the same records, so nothing was "
            "published.\nMake it repeatable, or set `num_shards`, with which it runs only once."
        )
    # An output has origins for all of its parts, or for none.
    if target.earlier["origins"] if target.earlier else tally.has_origins:
        first, name = target.main_formats[0].name, lines.save(target)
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
    entries = inputs_with_digests(target, totals.file_pieces)
    planned = target.identity["input"]
    input = planned | {"files": entries[:FILES_LISTED]} if planned and entries else planned
    others = [*lists, *_copy_to_waiting(target, target.lists), *_tokenizer_files(target)]
    contaminated, contamination = write_contaminated(target, totals.notices)
    others += [*contaminated, *write_recipe(target, entries)]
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
        "formats": [format.name for format in target.main_formats],
        "files": [describe_file(target.waiting / path, path) for path in others]
        + [file for file, _ in keys],
        "dedup_keys": [entry for _, entry in keys],
        "contamination": contamination,
        "shards": [],
        "parts": [part],
        "origins": {},
    }
    return Layout(draft, merges, tasks)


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
