"""Reads the rows of a mixture in its order, to be written as an output."""

import functools
import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from trainshards.catalog.manifest import are_conversations
from trainshards.catalog.mixture import (
    Mixture,
    datasets_of,
    draw,
    mix,
    records_of,
    require_shares,
    rows_for,
)
from trainshards.catalog.origins import Placed, are_present, origins_at
from trainshards.catalog.records import PLACE, with_records
from trainshards.core.arrays import Array, Ragged, offsets_of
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


@dataclass(frozen=True)
class MixtureSource(Source):
    """Mixes the training rows of the outputs in `paths`, each by its weight.

    Their other splits are read whole.
    """

    takes_files_apart = False

    weights: tuple[float, ...] = ()
    seed: int = 0
    rows: int | None = None
    tokens: int | None = None
    columns: tuple[str, ...] | None = None
    shares_of: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.weights) != len(set(self.patterns)) or len(self.weights) != len(self.patterns):
            raise UsageError(
                f"there are {len(set(self.patterns))} different inputs, and {len(self.weights)} "
                "weights. Give one weight for each"
            )
        if self.rows and self.tokens:
            raise UsageError("give either `rows` or `tokens`")

    def open(self) -> Mixture:
        """Opens the mixture. With `tokens`, it has one row, and the plan finds the length."""
        weights = dict(zip(self.patterns, self.weights, strict=True))
        rows = 1 if self.tokens else self.rows
        return mix(weights, self.seed, shares_of=self.shares_of, rows=rows, columns=self.columns)

    def plan(self, exclude: Sequence[str] = (), held: Held | None = None) -> Plan:
        """Plans from the outputs' manifests, without listing any folder."""
        for folder in set(self.patterns).intersection(exclude):
            raise JobError(f"{folder} is both an input and the output. Choose another `output`.")
        return self.plan_for(Listing(self.patterns))

    def plan_for(self, listing: Listing) -> StoredPlan:
        """Reads only the manifests. A survey measures the rows, which are then cut into ranges."""
        mixture = replace(self, shares_of="rows").open()  # which measures nothing
        files = [file for shard in mixture._shards for file in shard.files]
        stamp = _stamp_of(files)
        survey = Survey(files[0], functools.partial(self._measure, stamp))
        datasets = datasets_of(mixture)
        outputs = [dataset._output for dataset in datasets if dataset._output]
        weights = dict(zip(self.patterns, self.weights, strict=True))
        others = [
            ShardPortion(shard, shard.size, mixture.columns)
            for output in outputs
            if weights.get(str(output.folder))  # one that is named whole, and is used
            for shard in output.shards(
                [s for s in output.manifest["shards"] if s["split"] != "train"]
            )
        ]
        return StoredPlan(
            functools.partial(self._cut, stamp, survey, others),
            [*files, *(file for other in others for file in other.shard.files)],
            ("The splits other than 'train' are joined whole, and not mixed.",) if others else (),
            outputs,
            is_all_ours=len(outputs) == len(datasets),
            surveys=[survey],
            reads_records=True,
        )

    def _measure(self, stamp: str) -> Finding:
        """Finds how many rows are to be read, and the bytes of a usual one."""
        mixture = _opened(self, tuple(self.patterns), stamp)
        rows = rows_for(mixture, self.tokens) if self.tokens else len(mixture)
        require_shares(mixture, rows, is_chosen=bool(self.rows))
        sample = draw(mixture, range(256)).table
        row_bytes = max(_FEWEST_ROW_BYTES, sample.nbytes // sample.num_rows)
        return Finding((min(rows, self.limit or rows), row_bytes))

    def _cut(
        self, stamp: str, survey: Survey, others: list[ShardPortion], findings: Findings
    ) -> Iterator[Portion]:
        rows, row_bytes = findings.of(survey)
        step = max(1, min(TARGET_BYTES, portion_size(rows * row_bytes)) // row_bytes)
        for positions in even_ranges(rows, step):
            yield MixturePortion(self, stamp, positions, len(positions) * row_bytes)
        yield from others


@dataclass(frozen=True)
class MixturePortion:
    """A range of positions in the mixture. `stamp` is a hash of the files that were planned."""

    source: MixtureSource
    stamp: str
    positions: range
    size: int

    def read(self) -> Iterator[Chunk]:
        """Draws the rows, and counts them by source.

        A row's place is the one in its source, so that its repeats fall on the same side of a
        split.
        """
        mixture = _opened(self.source, tuple(self.source.patterns), self.stamp)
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
        for number, path in enumerate(self.source.patterns):
            own = {"rows": (sources == number).sum()}
            own |= {name: values[sources == number].sum() for name, values in by_row.items()}
            own["rows_in_source"] = 0 if self.positions.start else len(datasets_of(mixture)[number])
            counts.update({OwnedCount("source", path, name): int(n) for name, n in own.items()})
        origins = [SourceFile(path, "record") for path in self.source.patterns]
        places = Places(origins, sources, 1 + indices)
        places = replace(places, sequences=_first_origins(mixture, places, indices))
        chunk = Chunk(table, places, counts=counts)
        yield chunk if entries is None else with_records(chunk, entries)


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
    mixture = source.open()
    if _stamp_of([file for shard in mixture._shards for file in shard.files]) != stamp:
        raise JobError(f"One of {', '.join(paths)} changed while the job was reading it.")
    return mixture
