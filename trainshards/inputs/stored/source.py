"""Plans a conversion: each run of files in one format is planned by that format's source."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from trainshards.catalog.foreign import TABLE, foreign_shards, with_prefixes
from trainshards.catalog.outputs import Output, take_outputs
from trainshards.catalog.search import find_input
from trainshards.catalog.shard import StoredShard
from trainshards.core.arrays import offsets_of
from trainshards.core.chunk import TARGET_BYTES
from trainshards.core.errors import BadRecordError, JobError
from trainshards.formats.lmdb.pickles.loader import load_plain
from trainshards.formats.megatron import MegatronReader
from trainshards.inputs.limit import limited
from trainshards.inputs.lmdb.source import LMDBSource
from trainshards.inputs.lmdb.split import LMDBSplit
from trainshards.inputs.plan import Plan, Source, even_ranges, split_size
from trainshards.inputs.records import RecordSource
from trainshards.inputs.records.file_range import FileRange
from trainshards.inputs.records.kinds import Rules
from trainshards.inputs.records.selection import classify
from trainshards.inputs.stored.inferred import InferredParser
from trainshards.inputs.stored.split import ShardSplit, opened
from trainshards.inputs.tfrecord import TFRecordSource
from trainshards.storage.listing import Listing
from trainshards.storage.signatures import TABLE_SUFFIXES, suffix_of

_SAMPLE_FILES, _SAMPLE_RECORDS, _SAMPLE_BYTES = 8, 500, 2**22


@dataclass(frozen=True)
class StoredPlan(Plan):
    """Also tells which of our outputs are read, and whether anything else is."""

    outputs: Sequence[Output] = ()
    is_all_ours: bool = False


@dataclass(frozen=True)
class StoredSource(Source):
    """Output folders, and files in any of the formats.

    Attributes:
        full_chunks: Keeps chunks large even if the input is too small to occupy all workers.
    """

    columns: Sequence[str] | None = None
    keep_loss_mask: bool = False
    full_chunks: bool = False

    def listing(self, exclude: Sequence[str] = ()) -> Listing:
        """Also takes the prefix of a Megatron or bin pair for a path."""
        return find_input(with_prefixes(self.patterns), exclude, self.is_data)

    def plan_for(self, listing: Listing) -> StoredPlan:
        """Takes the shards of our outputs from their manifests, and tells others by content."""
        places = {file.path: place for place, file in enumerate(listing.files)}
        ours = take_outputs(listing)
        foreign = foreign_shards(listing, beside_ours=bool(ours))
        shards = [*(shard for _, own in ours for shard in own), *foreign]
        if not shards:
            raise listing.nothing_found("shard")
        shards = [shard for shard in shards if all([*map(listing.is_new, shard.files)])]
        if ours and foreign:
            shards.sort(key=lambda shard: places.get(shard.path, len(places)))

        def planner(shard: StoredShard) -> Any:
            planners = {"tfrecord": self._tfrecord, "lmdb": self._lmdb}
            planners |= dict.fromkeys(["jsonl", TABLE], self._records)
            return None if shard.is_ours else planners.get(shard.format)

        plans = [
            plan(Listing(listing.patterns, [shard.files[0] for shard in run]))
            if plan
            else self._by_rows(list(run), all(shard.format == "bin" for shard in shards))
            for plan, run in itertools.groupby(shards, planner)
        ]
        notices = [*listing.notices(), *_partly_read(ours)]
        has_lmdb = any(shard.format == "lmdb" for shard in foreign)
        return StoredPlan(
            limited([split for plan in plans for split in plan.splits], self.limit),
            [file for plan in plans for file in plan.files],
            (*notices, *(notice for plan in plans for notice in plan.notices)),
            [output for output, _ in ours],
            is_all_ours=not foreign,
            unused={}
            if has_lmdb
            else {"keep_loss_mask": "unless the input is another tool's LMDB"},
        )

    def _tfrecord(self, listing: Listing) -> Plan:
        return TFRecordSource(listing.patterns, columns=self.columns).plan_for(listing)

    def _lmdb(self, listing: Listing) -> Plan:
        plan = LMDBSource(listing.patterns, keep_loss_mask=self.keep_loss_mask).plan_for(listing)
        splits = [split for split in plan.splits if isinstance(split, LMDBSplit)]
        values = list(itertools.islice(splits[0].ranges[0].values(), _SAMPLE_RECORDS))
        dicts = []  # load_plain refuses any other record
        for _, value in values:
            with suppress(BadRecordError):
                dicts.append(load_plain(value if isinstance(value, bytes) else b""))
        if 2 * len(dicts) < len(values):
            read = ["input_ids", "loss_mask"] if self.keep_loss_mask else ["input_ids"]
            if self.columns and list(self.columns) != read:
                raise JobError(f"The records of {plan.files[0].path} have no fields for `columns`.")
            return plan
        parser = InferredParser.from_sample(dicts, self.columns, plan.files[0].path)
        return replace(plan, splits=[replace(split, parser=parser) for split in splits])

    def _records(self, listing: Listing) -> Plan:
        def sample() -> Iterator[Any]:
            first = Listing(listing.patterns, listing.files[:_SAMPLE_FILES])
            for file in classify(first, InferredParser(), Rules()):
                with file.file.open() as stream:
                    total = 0
                    for number, record, size in FileRange(file, 0).records(
                        stream, InferredParser()
                    ):
                        yield record
                        if number >= _SAMPLE_RECORDS or (total := total + size) > _SAMPLE_BYTES:
                            break

        parser = InferredParser.from_sample(sample(), self.columns, listing.files[0].path)
        source = RecordSource(listing.patterns, parser, "lines", full_chunks=self.full_chunks)
        plan = source.plan_for(listing)
        if suffix_of(listing.files[0].path) not in TABLE_SUFFIXES:
            return plan
        # Only the user can tell that there was no header, or that a number was typed oddly.
        columns = ", ".join(f"{one.name[:40]} ({one.dtype})" for one in parser.columns[:20])
        notice = f"The first row of {listing.files[0].name} gave the columns: {columns}."
        return replace(plan, notices=(*plan.notices, notice))

    def _by_rows(self, shards: list[StoredShard], keep_auxiliary: bool) -> Plan:
        wholes = [
            ShardSplit(shard, sum(f.size for f in shard.files), None, self.columns, keep_auxiliary)
            for shard in shards
        ]
        size = TARGET_BYTES if self.full_chunks else split_size(sum(w.size for w in wholes))
        splits, notices, first = list[ShardSplit](), list[str](), None
        for whole in wholes:
            # An object would have to be downloaded to be cut.
            if not isinstance(whole.shard.files[0].location, Path):
                splits.append(whole)
                continue
            reader = opened(whole.shard)
            if table := next(reader.tables(range(min(1, reader.rows))), None):
                names = sorted(whole.selected(table).column_names)
                first = first or (whole.shard.path, names)
                if names != first[1]:
                    raise JobError(
                        f"{first[0]} has the columns {first[1]}, and {whole.shard.path} has "
                        f"{names}.\n`columns` selects those that they share."
                    )
            if isinstance(reader, MegatronReader) and reader.has_long_documents:
                notices.append(
                    f"Documents of {whole.shard.path} have several sequences. Each is a row."
                )
            splits += _cut(whole, size)
        return Plan(splits, [file for shard in shards for file in shard.files], tuple(notices))


def _partly_read(outputs: list[tuple[Output, list[StoredShard]]]) -> Iterator[str]:
    for output, shards in outputs:
        total = sum(one["format"] == shards[0].format for one in output.manifest["shards"])
        if len(shards) < total:
            yield f"Read {len(shards):,} of the {total:,} shards of {output.folder}."


def _cut(whole: ShardSplit, size: int) -> list[ShardSplit]:
    reader = opened(whole.shard)
    before = offsets_of(reader.sizes())
    allowed = reader.cuts()
    marks = [part.start for part in even_ranges(int(before[-1]), size)]
    cuts = np.searchsorted(before, marks)
    cuts = cuts if allowed is None else allowed[np.searchsorted(allowed, cuts)]
    bounds = np.unique([0, *cuts, reader.rows]).tolist()
    return [
        replace(whole, size=int(before[stop] - before[start]), rows=range(start, stop))
        for start, stop in itertools.pairwise(bounds)
    ] or [whole]
