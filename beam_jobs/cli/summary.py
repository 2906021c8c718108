"""What a job prints at its end: a table of the manifest's figures, and then notes and warnings."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from beam_jobs.cli.console import note_line, notes_in, show, show_warnings, warnings_in
from beam_jobs.cli.contamination import contamination_rows
from trainshards.catalog.manifest import DROPPED, FLAGGED, Manifest, ShardEntry
from trainshards.catalog.outputs import Output
from trainshards.core.chunk import UNUSED_FIELD
from trainshards.core.display import as_size, one_line, plural
from trainshards.core.errors import JobError
from trainshards.ops.step import JOBS_COUNTS
from trainshards.ops.text_checks import TEXTS_WITH, describe_losses
from trainshards.sink.funnel import Funnel
from trainshards.sink.funnel_words import in_order_to_show, step_in_words
from trainshards.sink.rejects import reason_lines
from trainshards.storage.locations import Location
from trainshards.tokenizer.special_tokens import resizing_warnings
from trainshards.trainers import advice_for
from trainshards.trainers.saving import save_settings

# The shares of lost text above which the summary warns.
_HIGH_LOSSES = {"tokens_unknown": 0.02, "answers_with_unknown": 0.02, "text_bytes_lost": 0.1}
_JOBS_WITH_SPECIAL_TOKENS = ("lm_corpus", "codegeex", "chat")
_MOST_COUNTERS = 10
_MOST_FUNNELS = 5


def summary_lines(manifest: Manifest, output: Location) -> list[str]:
    """Gives the lines of the table of records, rows, tokens and files."""
    rows = [*_records(manifest, output), *_tokens(manifest["counts"]), *_files(manifest, output)]
    width = max(len(label) for label, _ in rows)
    return [f"  {label:{width}}  {one_line(text)}" for label, text in rows]


def show_advice(output: Output, advice: Sequence[str], trainer: str | None) -> None:
    """Prints the notes, the trainer's settings, and last all warnings, where the eye ends up.

    Raises JobError after that if the trainer cannot read the output.
    """
    lines = [note_line(note) for note in notes_in([*output.manifest["notices"], *advice])]
    warnings = [*warnings_of(output.manifest), *warnings_in(advice)]
    faults: list[str] = []
    if trainer:
        found = advice_for(trainer, output)
        faults, saved = found.faults, " and ".join(map(str, save_settings(output, found)))
        if not faults:
            notes = [*found.notes, *([f"These settings are saved in {saved}."] if saved else [])]
            lines += [*map(note_line, notes), f"\nSettings for {trainer}:", found.text]
            warnings += found.warnings
    if lines:
        show("\n".join(lines))
    show_warnings(warnings)
    if faults:
        headline = f"{output.folder} is written, and {trainer} cannot read it:"
        raise JobError("\n  ".join([headline, *faults]))


def warnings_of(manifest: Mapping[str, Any]) -> list[str]:
    """What may spoil training: the warnings that the job recorded, and those that its counts give.

    It also takes a description, which lacks the manifest's keys if another tool made the shards.
    """
    from_counts = _count_warnings(manifest.get("counts", {}), manifest.get("job"))
    resizing = resizing_warnings(manifest.get("tokenizer"))
    return [*warnings_in(manifest.get("notices", [])), *from_counts, *resizing]


def unused_fields(counts: Mapping[str, int]) -> dict[str, int]:
    """For each field of the input that the job did not use, how often it had a value."""
    return {
        name.removeprefix(UNUSED_FIELD): count
        for name, count in counts.items()
        if name.startswith(UNUSED_FIELD)
    }


def source_summaries(sources: dict[str, dict[str, int]]) -> dict[str, str]:
    """Words what a mixture took from each source, and how often it went through it."""
    # Only a mixture of conversations counts records and trained tokens.
    nouns = {
        "records": "record",
        "rows": "row",
        "tokens": "token",
        "tokens_trained": "trained token",
    }
    totals = {name: sum(own.get(name, 0) for own in sources.values()) for name in nouns}
    summaries = {}
    for path, own in sources.items():
        shares = [
            f"{plural(own[name], noun)} ({own[name] / max(1, totals[name]):.1%})"
            for name, noun in nouns.items()
            if name in own
        ]
        passes = own["rows"] / own["rows_in_source"]
        summaries[path] = f"{', '.join(shares)}, read {passes:.2f} times"
        if too_long := own.get("rows_too_long"):
            summaries[path] += f"; {plural(too_long, 'row')} too long"
        if held_out := own.get("validation_rows"):
            summaries[path] += f"; {plural(held_out, 'row')} for validation"
    return summaries


def part_summary(part: Any) -> str:
    """Words what one run added to an output."""
    counts, files = part["counts"], (part["input"] or {}).get("file_count", 0)
    read = f"{plural(counts['records_read'], 'record')} in {plural(files, 'file')}"
    return f"{plural(counts['rows_written'], 'row')} from {read}"


def funnel_lines(funnel: Funnel) -> Iterator[str]:
    """Words each source's funnel. Of many, it gives the sum and those that kept the least."""
    are_many = len(funnel) > _MOST_FUNNELS
    for source, counts in in_order_to_show(funnel, _MOST_FUNNELS)[: _MOST_FUNNELS - are_many]:
        yield f"{source}: {source_in_words(counts)}"
        yield from (f"  {step} {step_in_words(own)}" for step, own in counts["steps"].items())
    if are_many:
        yield "those sources kept the least, and the manifest has the others"


def source_in_words(counts: Mapping[str, Any]) -> str:
    """Words both ends of a source's funnel, and what it lost to other things than cleaning."""
    read, kept = counts["read"], counts["kept"]
    others = f", {counts['filtered']:,} filtered by other steps" if counts["filtered"] else ""
    lost = f"{counts['rejected']:,} rejected{others}"
    return f"{read:,} read, {lost}, {kept:,} kept ({kept / max(1, read):.1%})"


def step_summaries(manifest: Mapping[str, Any]) -> dict[str, str]:
    """Words the counts of each step, but for what the funnel says. It takes a description too."""
    cleaning = {step for source in manifest.get("funnel", {}).values() for step in source["steps"]}
    summaries = {
        step: _counters(counts) if step in cleaning else step_summary(counts)
        for step, counts in manifest.get("counts_by_step", {}).items()
    }
    return {step: summary for step, summary in summaries.items() if summary}


def step_summary(counts: dict[str, int]) -> str:
    """Says what a user's step filtered and rejected, and gives the largest of its own counters."""
    records, rows = counts["records_filtered"], counts.get("rows_filtered")
    filtered = f"{records:,}" if rows in (None, records) else f"{plural(rows, 'row')}"
    summary = f"{filtered} filtered, {counts.get('records_rejected', 0):,} rejected"
    return "; ".join(filter(None, [summary, _counters(counts)]))


def _counters(counts: dict[str, int]) -> str:
    own = sorted(counts.keys() - set(JOBS_COUNTS), key=lambda name: (-counts[name], name))
    shown = [f"{name} {counts[name]:,}" for name in own[:_MOST_COUNTERS]]
    if len(own) > _MOST_COUNTERS:
        shown.append(f"and {len(own) - _MOST_COUNTERS:,} more in the manifest")
    return ", ".join(shown)


def _count_warnings(counts: Mapping[str, int], job: str | None) -> Iterator[str]:
    if losses := describe_losses(counts, 0, **_HIGH_LOSSES):
        yield (
            f"{losses}, so a model cannot learn that text. "
            "Choose a tokenizer that was made for its language."
        )
    marked = Counter({name: n for name, n in counts.items() if name.startswith(TEXTS_WITH)})
    if marked:
        usual = ", ".join(name.removeprefix(TEXTS_WITH) for name, _ in marked.most_common(3))
        remedy = "Remove them from the input, unless that is meant."
        if job in _JOBS_WITH_SPECIAL_TOKENS:
            remedy = "Name those that are meant as tokens in --special_tokens, or remove them."
        yield (
            f"Chat markers or special tokens, such as {one_line(usual)}, are in "
            f"{plural(marked.total(), 'text')}. They stay text, so the model sees their pieces "
            f"and not its own tokens. {remedy}"
        )


def _records(manifest: Manifest, output: Location) -> Iterator[tuple[str, str]]:
    counts, parts = manifest["counts"], manifest["parts"]
    if len(parts) > 1:
        yield "Parts", f"{len(parts):,}, of which the last added {part_summary(parts[-1])}"
    totals = f"{counts['records_read']:,} read, {counts['records_rejected']:,} rejected"
    if counts["records_filtered"]:
        totals += f", {counts['records_filtered']:,} filtered"
    yield "Records", totals
    if counts["records_rejected"]:
        yield from (("", line) for line in reason_lines(manifest["reject_reasons"]))
        lists = [part["rejects"] for part in parts if part["counts"]["records_rejected"]]
        yield "", f"listed in {output / lists[-1]}" + (" and before" if lists[1:] else "")
    if unused := unused_fields(counts):
        yield "Unused", ", ".join(f"{name} ({count:,})" for name, count in unused.items())
    for number, line in enumerate(funnel_lines(manifest["funnel"])):
        yield "" if number else "Cleaning", line
    for stem in (DROPPED, FLAGGED):
        if lists := [file["path"] for file in manifest["files"] if file["path"].startswith(stem)]:
            before = " and before" if lists[1:] else ""
            yield "", f"the {stem} records are listed in {output / lists[-1]}{before}"
    for number, (step, summary) in enumerate(step_summaries(manifest).items()):
        yield "" if number else "Steps", f"{step}: {summary}"
    for number, (path, taken) in enumerate(source_summaries(manifest["counts_by_source"]).items()):
        yield "" if number else "Sources", f"{path}: {taken}"
    yield from contamination_rows(manifest)
    if (rearranged := counts.get("documents_with_fim")) is not None:
        yield "FIM", f"{plural(rearranged, 'document')} rearranged"
    if backends := manifest["tokenizer_backends"]:
        yield "Backend", ", ".join(backends)
    yield "Rows", f"{counts['rows_written']:,}"


def _tokens(counts: dict[str, int]) -> Iterator[tuple[str, str]]:
    kept = counts.get("tokens_kept")
    if not kept:
        if "tokens_read" in counts:
            yield "Tokens", f"{counts['tokens_read']:,}"
        return
    cut, padded = counts["tokens_cut"], counts["tokens_padded"]
    repeated = counts.get("tokens_repeated", 0)
    parts = [f"{kept:,} kept", f"{cut:,} cut ({cut / (kept + cut):.1%} of the input)"]
    if trained := counts.get("tokens_trained"):
        parts.insert(1, f"{trained:,} trained ({trained / kept:.1%})")
    if repeated:
        parts.append(f"{repeated:,} repeated")
    parts += [f"{padded:,} padding ({padded / (kept + repeated + padded):.1%} of the output)"]
    yield "Tokens", ", ".join(parts)


def _files(manifest: Manifest, output: Location) -> Iterator[tuple[str, str]]:
    """Yields a line for each format of each split, and one for each other folder."""
    groups: dict[tuple[str, str], list[ShardEntry]] = {}
    for shard in manifest["shards"]:
        groups.setdefault((shard["format"], shard["split"]), []).append(shard)
    for number, ((format, _), shards) in enumerate(groups.items()):
        depth = 1 if len(manifest["formats"]) == 1 else 2
        folder = output / "/".join(shards[0]["files"][0]["path"].split("/")[:depth])
        rows = sum(shard["rows"] for shard in shards)
        size = sum(file["bytes"] for shard in shards for file in shard["files"])
        contents = f"{plural(len(shards), f'{format} shard')}, {plural(rows, 'row')}"
        yield "" if number else "Files", f"{folder} ({contents}, {as_size(size)})"
    of_shards = {shard["files"][0]["path"].split("/")[0] for shard in manifest["shards"]}
    in_folders = (file["path"].split("/") for file in manifest["files"] if "/" in file["path"])
    for name in dict.fromkeys(names[0] for names in in_folders):
        if name not in of_shards:
            yield "", str(output / name)
