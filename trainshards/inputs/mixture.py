"""Reads the rows of a mixture in its order, to be written as an output."""

import functools
import hashlib
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from trainshards.catalog.blending import deal_for
from trainshards.catalog.dataset import as_dataset
from trainshards.catalog.manifest import are_conversations, stage_split
from trainshards.catalog.mixture import Mixture, Phases, datasets_of, mix
from trainshards.catalog.origins import Placed, are_present, origins_at
from trainshards.catalog.records import LONGEST, PLACE, with_records
from trainshards.catalog.shares import records_of
from trainshards.core.arrays import Array, Ragged, offsets_of
from trainshards.core.blend import NAME, Blend
from trainshards.core.chunk import TARGET_BYTES, Chunk, CountKey, OwnedCount, Places
from trainshards.core.columns import LABELS, SHIFTED_MASK, TARGETS, TOKENS, columns_of, with_role
from trainshards.core.errors import JobError, UsageError
from trainshards.core.origins import RowOrigins, SourceFile
from trainshards.core.sequences import row_totals, sequence_lengths, token_counts
from trainshards.inputs.plan import (
    Finding,
    Findings,
    Plan,
    Portion,
    Source,
    Survey,
    even_ranges,
    portion_size,
)
from trainshards.inputs.stored.portion import ShardPortion
from trainshards.inputs.stored.source import StoredPlan
from trainshards.storage.files import InputFile
from trainshards.storage.listing import Held, Listing

_FEWEST_ROW_BYTES = 256  # keeps the index arithmetic of a chunk of tiny rows small
_CAPPED = "{} gives all that its cap allows, spread over the mixture. The others share the rest."


@dataclass(frozen=True)
class MixtureSource(Source):
    """Mixes the training rows of the outputs in `paths`, each by its weight.

    Their other splits are read whole.

    Attributes:
        names: What the sources are called. Each then also gets validation splits of its own.
        splits_stages: Whether each stage of the schedule after the first is a split of its own.
        longest: A later step rejects conversations of more tokens, so they are counted apart.
    """

    takes_files_apart = False

    blend: Blend = field(default_factory=Blend)
    seed: int = 0
    columns: tuple[str, ...] | None = None
    names: tuple[str, ...] = ()
    splits_stages: bool = False
    longest: int | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        for path in {path for path in self.patterns if self.patterns.count(path) > 1}:
            raise UsageError(f"{path} is given twice")
        are_words = all(re.fullmatch(NAME, name) for name in self.names)
        if self.names and not (
            are_words and len(set(self.names)) == len(self.names) == len(self.patterns)
        ):
            raise UsageError("`names` needs another word for each input, of letters, digits and _")
        self.blend.check(self.labels)

    def unused(self) -> Iterator[tuple[str, str]]:
        """Adds the newer fields while they are off, so older outputs keep their fingerprint."""
        yield from super().unused()
        newer = ("names", "splits_stages")
        yield from ((name, "while it is off") for name in newer if not getattr(self, name))

    @property
    def labels(self) -> Sequence[str]:
        """The name of each source, or else its path."""
        return self.names or self.patterns

    def open(self, shares_of: str | None) -> Mixture:
        """Opens the sources as a mixture, whose weights and length are not yet the blend's."""
        datasets = [as_dataset(path, "train") for path in self.patterns]
        for dataset in datasets:
            dataset._shards = [replace(shard, keeps_copies=True) for shard in dataset._shards]
        weights = dict.fromkeys(datasets, 1)
        return mix(weights, self.seed, shares_of=shares_of, rows=1, columns=self.columns)

    def plan(self, exclude: Sequence[str] = (), held: Held | None = None) -> Plan:
        """Plans from the outputs' manifests, without listing any folder."""
        for folder in set(self.patterns).intersection(exclude):
            raise JobError(f"{folder} is both an input and the output. Choose another `output`.")
        return self.plan_for(Listing(self.patterns))

    def plan_for(self, listing: Listing) -> StoredPlan:
        """Reads only the manifests. A survey measures the rows, which are then cut into ranges."""
        mixture = self.open("rows")  # which measures nothing
        files = [file for shard in mixture._shards for file in shard.files]
        stamp = _stamp_of(files)
        survey = Survey(files[0], functools.partial(self._measure, stamp))
        datasets = datasets_of(mixture)
        outputs = [dataset._output for dataset in datasets if dataset._output]
        stages = self.blend.stages(len(datasets)).values()
        others = [
            _SourcesSplit(ShardPortion(shard, shard.size, mixture.columns), label, shard.split)
            for number, (label, dataset) in enumerate(zip(self.labels, datasets, strict=True))
            if (output := dataset._output) and str(output.folder) == self.patterns[number]
            if any(weights[number] != 0 for weights in stages)
            for shard in output.shards(
                [s for s in output.manifest["shards"] if s["split"] != "train"]
            )
        ]
        if self.names and len(self.names) > 1:
            own = (one for one in others if one.split == "validation")
            apart = [replace(one, split=f"validation_{one.label}") for one in own]
        else:
            apart = []
        return StoredPlan(
            functools.partial(self._cut, stamp, survey, [*others, *apart]),
            [*files, *(file for other in others for file in other.portion.shard.files)],
            ("The splits other than 'train' are joined whole, and not mixed.",) if others else (),
            outputs,
            is_all_ours=len(outputs) == len(datasets),
            surveys=[survey],
            reads_records=True,
        )

    def _measure(self, stamp: str) -> Finding:
        """Finds how the sources take turns, and the bytes of a usual row."""
        paths = tuple(self.patterns)
        deal = deal_for(_opened(self, paths, stamp), self.blend, self.labels)
        sample = draw(_dealt(self, paths, stamp, deal.phases), range(256)).table
        row_bytes = max(_FEWEST_ROW_BYTES, sample.nbytes // sample.num_rows)
        return Finding((deal, row_bytes), tuple(map(_CAPPED.format, deal.capped)))

    def _cut(
        self, stamp: str, survey: Survey, others: Sequence[Portion], findings: Findings
    ) -> Iterator[Portion]:
        """No portion spans two stages, so that packing cannot carry a row over into another."""
        deal, row_bytes = findings.of(survey)
        rows = min(deal.rows, self.limit or deal.rows)
        # They have the full size, since packing pads the end of each.
        step = max(1, portion_size(rows * row_bytes, TARGET_BYTES) // row_bytes)
        bounds = [*(start for start in deal.stage_starts if start < rows), rows]
        for stage, (start, stop) in enumerate(itertools.pairwise(bounds), 1):
            split = stage_split(stage if self.splits_stages else 1)
            for span in even_ranges(stop - start, step):
                positions = range(start + span.start, start + span.stop)
                size = len(positions) * row_bytes
                yield MixturePortion(self, stamp, positions, size, deal.phases, split)
        yield from others


@dataclass(frozen=True)
class _SourcesSplit:
    """A shard of one of a source's other splits, which goes whole to the split `split`."""

    portion: ShardPortion
    label: str
    split: str

    @property
    def size(self) -> int:
        return self.portion.size

    def read(self) -> Iterator[Chunk]:
        for chunk in self.portion.read():
            if self.split == "validation":
                rows = Counter[CountKey]()
                rows[OwnedCount("source", self.label, "validation_rows")] = chunk.table.num_rows
                chunk = replace(chunk, counts=chunk.counts + rows)
            yield replace(chunk, split=self.split)


@dataclass(frozen=True)
class MixturePortion:
    """A range of positions in the mixture. `stamp` is a hash of the files that were planned."""

    source: MixtureSource
    stamp: str
    positions: range
    size: int
    phases: Phases
    split: str

    def read(self) -> Iterator[Chunk]:
        """Draws the rows, and counts them by source.

        A row's place is the one in its source, so that its repeats fall on the same side of a
        split.
        """
        mixture = _dealt(self.source, tuple(self.source.patterns), self.stamp, self.phases)
        table, sources, indices = draw(mixture, self.positions)
        tokens = token_counts(table, mixture.settings.get("eod_id"))
        entries = None
        if loaded := _all_entries(mixture):
            all_entries, firsts = loaded
            entries = all_entries[firsts[sources] + indices]
        counts = Counter[CountKey]({"records_read": table.num_rows})
        by_row = {"tokens": tokens}
        if are_conversations(mixture.settings):
            by_row |= _conversation_counts(table, entries)
        fits = np.ones(len(sources), bool)
        if self.source.longest and entries is not None:
            fits = entries[:, LONGEST] <= self.source.longest
        for number, path in enumerate(self.source.labels):
            taken = (sources == number) & fits
            own = {"rows": taken.sum()}
            own |= {name: values[taken].sum() for name, values in by_row.items()}
            if too_long := ((sources == number) & ~fits).sum():
                own["rows_too_long"] = too_long
            own["rows_in_source"] = 0 if self.positions.start else len(datasets_of(mixture)[number])
            counts.update({OwnedCount("source", path, name): int(n) for name, n in own.items()})
        origins = [SourceFile(path, "record") for path in self.source.patterns]
        places = Places(origins, sources, 1 + indices)
        places = replace(places, sequences=_first_origins(mixture, places, indices))
        chunk = Chunk(table, places, counts=counts, split=self.split)
        yield chunk if entries is None else with_records(chunk, entries)


class Drawn(NamedTuple):
    """Rows of a mixture, each with its source's number and its index in that source."""

    table: pa.Table
    sources: Array
    indices: Array


def draw(mixture: Mixture, positions: range) -> Drawn:
    """Reads the rows at these positions as a table. They may lie past the end."""
    stored = mixture._stored_rows(np.array(positions))
    sources = np.searchsorted(mixture._firsts, stored, side="right") - 1
    return Drawn(mixture._table_of(stored), sources, stored - mixture._firsts[sources])


def _first_origins(mixture: Mixture, places: Places, indices: Array) -> RowOrigins:
    """Reads the origins of drawn rows. A source that has none is itself named as their origin."""
    stored = mixture._firsts[places.origin_ids] + indices
    shards = np.searchsorted(mixture._starts, stored, side="right") - 1
    parts = []
    for shard in np.unique(shards).tolist():
        own, files = np.flatnonzero(shards == shard), _origin_files(mixture)[shard]
        rows = stored[own] - mixture._starts[shard]
        parts.append(origins_at(files, rows) if files else places.take(own).row_origins())
    return RowOrigins.stacked(parts).take(np.argsort(np.argsort(shards, kind="stable")))


@functools.lru_cache(1)
def _origin_files(mixture: Mixture) -> list[Sequence[Placed]]:
    """Gives each shard's side files of origins, if they are there."""
    return [shard.origins if are_present(shard.origins) else () for shard in mixture._shards]


def _conversation_counts(table: pa.Table, entries: Array | None) -> dict[str, Array]:
    """For each row: its trained tokens, and whether it is the first of its record."""
    counts = {} if entries is None else {"records": entries[:, PLACE] == 0}
    columns = columns_of(table)
    if len(sides := with_role(columns, TOKENS)) > 1:
        counts["tokens"] = sum(row_totals(sequence_lengths(table, one, None)) for one in sides)
    for column in with_role(columns, LABELS, TARGETS) or with_role(columns, SHIFTED_MASK):
        values, offsets = Ragged.from_arrow(table[column.name])
        trained = row_totals(Ragged(values != column.pad, offsets))
        counts["tokens_trained"] = counts.get("tokens_trained", 0) + trained
    return counts


@functools.lru_cache(1)
def _all_entries(mixture: Mixture) -> tuple[Array, Array] | None:
    """Joins the sources' tables of which record each row came from, and says where each begins.

    Gives None if a source has no such table.
    """
    own = [one for one in map(records_of, datasets_of(mixture)) if one is not None]
    if len(own) < len(datasets_of(mixture)):
        return None
    return np.concatenate(own), offsets_of(list(map(len, own)))


def _stamp_of(files: Sequence[InputFile]) -> str:
    return hashlib.sha256(repr([(f.path, f.size, f.version) for f in files]).encode()).hexdigest()


@functools.lru_cache(1)
def _opened(source: MixtureSource, paths: tuple[str, ...], stamp: str) -> Mixture:
    """Opens the mixture once in a process. Raises JobError if its files are not the planned ones.

    `paths` is there for the cache's key, since sources do not compare their paths.
    """
    mixture = source.open(source.blend.shares_of)
    if _stamp_of([file for shard in mixture._shards for file in shard.files]) != stamp:
        raise JobError(f"One of {', '.join(paths)} changed while the job was reading it.")
    return mixture


@functools.lru_cache(1)
def _dealt(source: MixtureSource, paths: tuple[str, ...], stamp: str, phases: Phases) -> Mixture:
    """Gives the opened mixture the planned phases, once in a process."""
    return _opened(source, paths, stamp)._dealt(phases)
