"""Plans a conversion: each run of files in one format is planned by that format's source."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from trainshards.catalog.foreign import foreign_shards, with_prefixes
from trainshards.catalog.outputs import take_outputs
from trainshards.catalog.shard import StoredShard
from trainshards.core.arrays import offsets_of
from trainshards.core.errors import BadRecordError, JobError
from trainshards.formats.lmdb.pickles.loader import load_plain
from trainshards.formats.megatron import MegatronReader
from trainshards.inputs.joined import joined
from trainshards.inputs.limit import limited
from trainshards.inputs.lmdb.source import LMDBSource
from trainshards.inputs.lmdb.split import LMDBSplit
from trainshards.inputs.plan import Plan, Source, even_ranges, split_size
from trainshards.inputs.records import RecordSource
from trainshards.inputs.records.file_range import FileRange
from trainshards.inputs.records.kinds import Kind, classify
from trainshards.inputs.stored.inferred import InferredParser
from trainshards.inputs.stored.split import ShardSplit, opened
from trainshards.inputs.tfrecord import TFRecordSource
from trainshards.storage.listing import Listing, Paths, as_patterns, list_files

_SAMPLE_FILES, _SAMPLE_RECORDS, _SAMPLE_BYTES = 8, 500, 2**22


class StoredSource(Source):
    """Looks at the input when it is made, so that a job can ask which `outputs` it holds."""

    def __init__(
        self,
        paths: Paths,
        *,
        exclude: str | None = None,
        columns: Sequence[str] | None = None,
        keep_loss_mask: bool = False,
        limit: int | None = None,
    ) -> None:
        self._columns, self._keep_loss_mask, self._limit = columns, keep_loss_mask, limit
        self._listing = list_files(with_prefixes(as_patterns(paths)), exclude)
        places = {file.path: place for place, file in enumerate(self._listing.files)}
        ours, foreign = take_outputs(self._listing), foreign_shards(self._listing)
        self.outputs = [output for output, _ in ours]
        self.is_all_ours = not foreign
        self._notices = [
            f"Read {len(shards):,} of the {total:,} shards of {output.folder}."
            for output, shards in ours
            for total in [
                sum(one["format"] == shards[0].format for one in output.manifest["shards"])
            ]
            if len(shards) < total
        ]
        self.shards = [*(shard for _, shards in ours for shard in shards), *foreign]
        if not self.shards:
            raise self._listing.nothing_found("shard")
        if ours and foreign:
            self.shards.sort(key=lambda shard: places.get(shard.path, len(places)))

    def plan(self, exclude: str | None = None) -> Plan:
        def planner(shard: StoredShard) -> Any:
            planners = {"tfrecord": self._tfrecord, "lmdb": self._lmdb, "jsonl": self._json}
            return planners.get(shard.format) if shard.rows is None else None

        plans = [
            plan(Listing(self._listing.patterns, [shard.files[0] for shard in run]))
            if plan
            else self._by_rows(list(run))
            for plan, run in itertools.groupby(self.shards, planner)
        ]
        whole = joined([Plan([], [], (*self._listing.notices(), *self._notices)), *plans])
        return replace(whole, splits=limited(whole.splits, self._limit))

    def _tfrecord(self, listing: Listing) -> Plan:
        return TFRecordSource(listing.patterns, columns=self._columns).plan_for(listing)

    def _lmdb(self, listing: Listing) -> Plan:
        plan = LMDBSource(listing.patterns, keep_loss_mask=self._keep_loss_mask).plan_for(listing)
        splits = [split for split in plan.splits if isinstance(split, LMDBSplit)]
        values = list(itertools.islice(splits[0].ranges[0].values(), _SAMPLE_RECORDS))
        dicts = []  # load_plain refuses any other record
        for _, value in values:
            with suppress(BadRecordError):
                dicts.append(load_plain(value if isinstance(value, bytes) else b""))
        if 2 * len(dicts) < len(values):
            if (
                self._columns
                and list(self._columns) != ["input_ids", "loss_mask"][: 1 + self._keep_loss_mask]
            ):
                raise JobError(f"The records of {plan.files[0].path} have no fields for --columns.")
            return plan
        parser = InferredParser.from_sample(dicts, self._columns, plan.files[0].path)
        return replace(plan, splits=[replace(split, parser=parser) for split in splits])

    def _json(self, listing: Listing) -> Plan:
        def sample() -> Iterator[Any]:
            first = Listing(listing.patterns, listing.files[:_SAMPLE_FILES])
            for file in classify(first, InferredParser(), Kind.LINES, False):
                with file.file.open() as stream:
                    total = 0
                    for number, record, size in FileRange(file, 0).records(
                        stream, InferredParser()
                    ):
                        yield record
                        if number >= _SAMPLE_RECORDS or (total := total + size) > _SAMPLE_BYTES:
                            break

        parser = InferredParser.from_sample(sample(), self._columns, listing.files[0].path)
        return RecordSource(listing.patterns, parser, documents="lines").plan_for(listing)

    def _by_rows(self, shards: list[StoredShard]) -> Plan:
        keep_auxiliary = all(shard.format == "bin" for shard in self.shards)
        wholes = [
            ShardSplit(shard, sum(f.size for f in shard.files), None, self._columns, keep_auxiliary)
            for shard in shards
        ]
        size = split_size(sum(whole.size for whole in wholes))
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
                        f"{names}.\n--columns selects those that they share."
                    )
            if isinstance(reader, MegatronReader) and reader.has_long_documents:
                notices.append(
                    f"Documents of {whole.shard.path} have several sequences. Each is a row."
                )
            splits += _cut(whole, size)
        return Plan(splits, [file for shard in shards for file in shard.files], tuple(notices))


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
