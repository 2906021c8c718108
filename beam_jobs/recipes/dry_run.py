"""`--dry_run`: estimates what a recipe would write, from a sample of each source."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from beam_jobs.cli.console import show, show_styled
from beam_jobs.cli.reports.terminal import row_as_text
from beam_jobs.planning import PlannedGraph
from beam_jobs.recipes.jobs import Job, blend_of
from trainshards.audit.description import texts_of
from trainshards.catalog.blending import round_numbers_above
from trainshards.cleaning.dedup.step import Deduplication
from trainshards.core.arrays import Array, take_rows
from trainshards.core.blend import Supply
from trainshards.core.chunk import Chunk, apply_all
from trainshards.core.columns import TOKENS, columns_of, with_role, without_auxiliary
from trainshards.core.display import as_size, one_line, plural
from trainshards.core.errors import JobError
from trainshards.core.sequences import row_totals, sequence_lengths
from trainshards.core.token_interleaving import RowLengths
from trainshards.inputs.plan import Plan
from trainshards.inputs.read_task import sample_portions
from trainshards.sink import resume
from transforms.base import PlannedSource
from transforms.sink_node import PlannedSink

_FILES_SURVEYED, _MOST_PORTIONS = 4, 16
_BYTES_READ, _BYTES_TOKENIZED = 2**25, 2**21
_ROWS_SHOWN = 2
_NARROW_FORMATS = ("megatron", "nanogpt", "llmc", "olmo", "parquet")  # 2 bytes for a small id


class _Estimate:
    """What a source would give, from the job's own steps on a sample of its records.

    Attributes:
        totals: Of the whole source: `read`, `rejected` and `filtered` records, and the `records`,
            `rows` and `tokens` for training. `values` counts the integers in all its rows.
        reasons: Why records of the sample were rejected.
        table: Some of its rows.
        longest: The most tokens in a row of the sample.
    """

    def __init__(self, sink: PlannedSink) -> None:
        self.sink, self.table, self.longest = sink, pa.table({}), 0
        self.totals: Counter[str] = Counter()
        self.reasons: Counter[str] = Counter()
        for source in sink.sources:
            works = (step.work for step in sink.steps if source in step.sources)
            steps = [work for work in works if not isinstance(work, Deduplication)]
            for chunk, factor, budget in _chunks_of(source):
                self._add(chunk, factor, budget, steps)

    def _add(self, chunk: Chunk, factor: float, budget: int, steps: Sequence[Any]) -> None:
        """Adds a chunk that stands for `factor` times its records, and tokenizes only some."""
        found: dict[str, Any] = Counter(
            read=chunk.counts["records_read"],
            rejected=len(chunk.rejects),
            filtered=len(chunk.dropped),
        )
        self.reasons.update(reject.reason for reject in chunk.rejects)
        size, count = chunk.table.nbytes, chunk.table.num_rows
        rows = np.arange(0, count, 1 + size // budget)
        some = replace(chunk, rejects=(), dropped=()).with_table(take_rows(chunk.table, rows), rows)
        per_record, per_byte = count / max(1, len(rows)), size / max(1, some.table.nbytes)
        for made in apply_all(some, steps):
            found["rejected"] += per_record * len(made.rejects)
            found["filtered"] += per_record * len(made.dropped)
            self.reasons.update(reject.reason for reject in made.rejects)
            if not (table := without_auxiliary(made.table)).num_rows:
                continue
            columns = columns_of(table)
            sides = with_role(columns, TOKENS)
            lengths = [row_totals(sequence_lengths(table, ids, None)) for ids in sides]
            tokens = np.sum(lengths)
            found["values"] += per_byte * tokens * (1 + any(one.aligned_with for one in columns))
            if made.split != "validation":
                self.table, self.longest = table, np.max(lengths, initial=self.longest)
                found["tokens"] += per_byte * tokens
                found["rows"] += per_record * table.num_rows
                found["records"] += per_record * (1 + made.places.record_ordinals()[-1])
        self.totals.update({name: round(factor * amount) for name, amount in found.items()})

    def supply(self, name: str, shares_of: str) -> Supply:
        """Gives what the source holds for a mixture."""
        rows, tokens = self.totals["rows"], self.totals["tokens"]
        lengths = RowLengths(np.empty(0, np.int64), max(1, tokens / rows))
        return Supply(
            name, rows, self.totals["records"] if shares_of == "records" else rows, lengths
        )

    def bytes_in(self, formats: Sequence[str]) -> float:
        """About how large all its rows are in these formats."""
        tokenizer = self.sink.tokenizer
        narrow = 2 if tokenizer and tokenizer.facts["vocab_size"] < 65_500 else 4
        widths = (narrow if one in _NARROW_FORMATS else 8 if one == "bin" else 4 for one in formats)
        return sum(widths) * self.totals["values"]


def show_estimates(sources: Sequence[tuple[Job, PlannedGraph]], outputs: Sequence[Job]) -> None:
    """Prints each source's size and some of its rows, each output's shares, and the disk needed.

    Raises JobError if a source has no usable record, or if an output's caps cannot hold.
    """
    estimates, sizes = {}, []
    for job, planned in sources:
        with job.blamed():
            estimates[job.folder] = _Estimate(planned.sinks[0])
            name = job.name and planned.sinks[0].target.output.name
            sizes.append(_show_source(name, estimates[job.folder]))
    for job in outputs:
        inputs = job.inputs_among([source for source, _ in sources])
        with job.blamed():
            sizes.append(_show_output(job, {one.name: estimates[one.folder] for one in inputs}))
    # A job stages its rows before it writes them.
    total, peak = (as_size(round(size)) for size in (sum(sizes), sum(sizes) + max(sizes)))
    show(f"\nDisk: about {total} more at the end, and {peak} on the way.")
    show("These are estimates from a sample. Nothing was written.")


def _show_source(name: str, estimate: _Estimate) -> float:
    """Gives the bytes that the source would add to the disk."""
    sink, totals = estimate.sink, estimate.totals
    is_done = resume.up_to_date(sink.target, sink.input_files)
    size = estimate.bytes_in([one.name for one in sink.target.formats if not one.is_beside_shards])
    filtered = f", {totals['filtered']:,} filtered" if totals["filtered"] else ""
    if any(isinstance(step.work, Deduplication) for step in sink.steps):
        filtered += ". Duplicates will go too, which a sample cannot show"
    lines = [
        f"\n{f'Source {name}' if name else sink.target.output}{' (up to date)' if is_done else ''}",
        f"  Input    {plural(len(sink.input_files), 'file')}, {as_size(sink.file_bytes)}",
        f"  Records  {totals['read']:,} read, {totals['rejected']:,} rejected{filtered}",
        *(f"           {one_line(reason)}" for reason, _ in estimate.reasons.most_common(3)),
        f"  Train    {plural(totals['rows'], 'row')}, {plural(totals['tokens'], 'token')}",
        f"  Disk     {as_size(round(size))}",
    ]
    show("\n".join(lines))
    if not totals["rows"]:
        raise JobError(f"No record in the sample of {name or 'the input'} gives a row to train on.")
    for texts in texts_of(estimate.table[:_ROWS_SHOWN], sink.tokenizer):
        show_styled(row_as_text(texts))
    return 0 if is_done else size


def _show_output(job: Job, estimates: Mapping[str, _Estimate]) -> float:
    """Gives the bytes that the output would have."""
    blend = blend_of(job.invocation)
    is_chat = next(iter(estimates.values())).sink.target.command.job == "chat"
    shares_of = blend.shares_of or ("records" if is_chat else "tokens")
    supplies = [estimate.supply(name, shares_of) for name, estimate in estimates.items()]
    portions = blend.portions(supplies, shares_of)
    rows = [round(own) for own in portions.rows.sum(axis=0)]
    amounts = {
        unit: np.array([one.amount(own, unit) for one, own in zip(supplies, rows, strict=True)])
        for unit in dict.fromkeys([shares_of, "tokens"])
    }
    lines, size, width = [f"\nOutput {job.name}"], 0.0, max(map(len, [*estimates, "Disk"]))
    for number, (name, estimate) in enumerate(estimates.items()):
        shares = [
            f"{round(own[number]):,} {unit} ({own[number] / own.sum():.1%})"
            for unit, own in amounts.items()
        ]
        epochs = rows[number] / estimate.totals["rows"]
        cap = ", which is its cap" if portions.is_capped[number] else ""
        lines.append(f"  {name:{width}}  {', '.join(shares)}, read {epochs:.2f} times{cap}")
        size += epochs * estimate.bytes_in(job.formats)
    show("\n".join([*lines, f"  {'Disk':{width}}  {as_size(round(size))}"]))
    if shares_of == "tokens" and any(blend.weights):
        _tell_of_long_documents(
            portions.weights.sum(axis=0), [one.longest for one in estimates.values()]
        )
    return size


def _tell_of_long_documents(tokens: Array, longest: Sequence[int]) -> None:
    """Says so if the shares could be off by over a point, which would stop the run.

    Each source gives its tokens to within half a document. Which one that is shows only in the run.
    """
    shares, halves = tokens / tokens.sum(), np.where(tokens, longest, 0) / 2
    enough = 100 * max((1 - shares) * halves + shares * (halves.sum() - halves))
    if tokens.sum() < enough:
        show(
            "Note: The run stops if a share is off by over a point, and documents of up to "
            f"{2 * halves.max():,.0f} tokens could do that here. They cannot with "
            f"`tokens: {next(round_numbers_above(enough))}`."
        )


def _chunks_of(source: PlannedSource) -> Iterator[tuple[Chunk, float, int]]:
    """Reads the starts of some evenly spaced portions.

    Each chunk comes with how many times its records it stands for, and the bytes to tokenize of it.
    """
    plan = _of_few_files(source)
    sample = sample_portions(plan)
    count = min(len(sample.portions), _MOST_PORTIONS)
    count = min(count, math.ceil(_BYTES_READ * sample.count / sample.size))
    portions = [
        sample.portions[(2 * n + 1) * len(sample.portions) // (2 * count)] for n in range(count)
    ]
    factor = sample.size / sum(max(1, portion.size) for portion in portions)
    factor *= sum(file.size for file in source.plan.files) / max(1, sum(f.size for f in plan.files))
    for portion in portions:
        # A compressed file is one portion, however large, and tells how far it has been read.
        chunks = []
        for chunk in portion.read():
            chunks.append(chunk)
            if chunk.share_read:
                break
        for chunk in chunks:
            budget = _BYTES_TOKENIZED // (count * len(chunks))
            yield chunk, factor / (chunks[-1].share_read or 1), budget


def _of_few_files(source: PlannedSource) -> Plan:
    """Gives the source's plan, or one for a few of its files if each would need a slow look."""
    plan, found = source.plan, source.found
    if plan.is_quick_to_cut or len(plan.surveys) <= _FILES_SURVEYED:
        return plan
    chosen = set(plan.files[:: len(plan.files) // _FILES_SURVEYED or 1])
    others = (file for file in found.plan.files if file not in chosen)
    return found.source.plan(found.exclude, {f.path: (f.size, f.version) for f in others})
