"""Plans a conversion: each run of files in one format is planned by that format's source."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from trainshards.catalog.foreign import TABLE, all_shards, of_one_kind, with_prefixes
from trainshards.catalog.outputs import Output, take_outputs
from trainshards.catalog.search import find_input
from trainshards.catalog.shard import StoredShard
from trainshards.core.arrays import offsets_of
from trainshards.core.chunk import TARGET_BYTES
from trainshards.core.display import one_line
from trainshards.core.errors import BadRecordError, JobError
from trainshards.formats.base import Reader
from trainshards.formats.lmdb.records import load_plain
from trainshards.inputs.lmdb.portion import KeyRange, LMDBPortion
from trainshards.inputs.lmdb.source import LMDBSource
from trainshards.inputs.plan import (
    Cut,
    Finding,
    Findings,
    Plan,
    Source,
    Survey,
    chained,
    even_ranges,
    limited,
    portion_size,
)
from trainshards.inputs.records import RecordSource
from trainshards.inputs.records.kinds import Rules
from trainshards.inputs.records.portion import FileRange
from trainshards.inputs.records.selection import classify
from trainshards.inputs.stored.inferred import InferredParser
from trainshards.inputs.stored.portion import ShardPortion, opened
from trainshards.inputs.tfrecord import TFRecordSource
from trainshards.storage.listing import Listing
from trainshards.storage.signatures import TABLE_SUFFIXES, suffix_of

_SAMPLE_FILES, _SAMPLE_RECORDS, _SAMPLE_BYTES = 8, 500, 2**22


@dataclass(frozen=True)
class StoredPlan(Plan):
    """A plan that also tells which of our outputs it reads, and whether it reads only those."""

    outputs: Sequence[Output] = ()
    is_all_ours: bool = False

    @property
    def has_records(self) -> bool:
        """Whether each row comes with the record that it was made from."""
        return self.is_all_ours and all(output.has_records for output in self.outputs)


@dataclass(frozen=True)
class StoredSource(Source):
    """Output folders, and files in any of the formats.

    Attributes:
        full_chunks: Keeps chunks large even if the input is too small to occupy all workers.
        whole_documents: Joins the sequences of each document in another tool's Megatron files.
    """

    columns: Sequence[str] | None = None
    keep_loss_mask: bool = False
    full_chunks: bool = False
    whole_documents: bool = False

    def listing(self, exclude: Sequence[str] = ()) -> Listing:
        """Lists the input. A path may also be the prefix that the files of a shard share."""
        return find_input(with_prefixes(self.patterns), exclude, self.is_data, self.globs)

    def plan_for(self, listing: Listing) -> StoredPlan:
        """Takes the shards of our outputs from their manifests, and tells others by content."""
        places = {file.path: place for place, file in enumerate(listing.files)}
        ours = [(output, _chosen(listing, output, own)) for output, own in take_outputs(listing)]
        unchosen = listing.unchosen()
        foreign = [s for s in all_shards(listing, self.encoding) if s.files[0].path not in unchosen]
        shards = of_one_kind(listing, [*(shard for _, own in ours for shard in own), *foreign])
        kept = set(shards)
        ours = [(output, own) for output, own in ours if kept.intersection(own)]
        foreign = [shard for shard in foreign if shard in kept]
        if not shards:
            raise listing.nothing_found("shard")
        shards = [shard for shard in shards if all([*map(listing.is_new, shard.files)])]
        if foreign or not all(output.has_records for output, _ in ours):
            shards = [replace(shard, records=None) for shard in shards]
        if ours and foreign:
            shards.sort(key=lambda shard: places.get(shard.path, len(places)))

        def planner(shard: StoredShard) -> Any:
            planners = {"tfrecord": self._tfrecord, "lmdb": self._lmdb}
            planners |= dict.fromkeys(["jsonl", TABLE], self._records)
            return None if shard.is_ours else planners.get(shard.format)

        plans = [
            plan(Listing(listing.patterns, [shard.files[0] for shard in run], listing.skipped))
            if plan
            else self._by_rows(list(run), all(shard.format == "bin" for shard in shards))
            for plan, run in itertools.groupby(shards, planner)
        ]
        formats, unused = {shard.format for shard in foreign}, {}
        if "lmdb" not in formats:
            unused["keep_loss_mask"] = "unless the input is another tool's LMDB"
        if "megatron" not in formats or not self.whole_documents:
            unused["whole_documents"] = "unless the input is another tool's Megatron files"
        whole = StoredPlan(
            chained(*(plan.cut for plan in plans)),
            [file for plan in plans for file in plan.files],
            (*_partly_read(ours), *(notice for plan in plans for notice in plan.notices)),
            [output for output, _ in ours],
            is_all_ours=not foreign,
            surveys=[survey for plan in plans for survey in plan.surveys],
            unused=unused,
        )
        return limited(whole, self.limit)

    def _tfrecord(self, listing: Listing) -> Plan:
        return TFRecordSource(listing.patterns, columns=self.columns, keep=self.keep).plan_for(
            listing
        )

    def _lmdb(self, listing: Listing) -> Plan:
        plan = LMDBSource(listing.patterns, keep_loss_mask=self.keep_loss_mask).plan_for(listing)
        return replace(plan, cut=functools.partial(self._cut_lmdb, plan.cut))

    def _cut_lmdb(self, cut: Cut, findings: Findings) -> Iterator[LMDBPortion]:
        portions = cast(Iterator[LMDBPortion], iter(cut(findings)))
        first = next(portions)
        parser = self._parser_for(first.ranges[0])
        for portion in itertools.chain([first], portions):
            yield replace(portion, parser=parser)

    def _parser_for(self, keys: KeyRange) -> InferredParser | None:
        """Infers a parser from the first values of a database. None if those are not dicts."""
        values = list(itertools.islice(keys.values(), _SAMPLE_RECORDS))
        dicts = []  # load_plain refuses any other record
        for _, value in values:
            with suppress(BadRecordError):
                dicts.append(load_plain(value if isinstance(value, bytes) else b""))
        if 2 * len(dicts) >= len(values):
            return InferredParser.from_sample(dicts, self.columns, keys.file.path, self.keep)
        read = ["input_ids", "loss_mask"] if self.keep_loss_mask else ["input_ids"]
        if self.columns and list(self.columns) != read:
            raise JobError(
                f"The records of {one_line(keys.file.path)} have no fields for `columns`."
            )
        return None

    def _records(self, listing: Listing) -> Plan:
        def sample() -> Iterator[Any]:
            first = Listing(listing.patterns, listing.files[:_SAMPLE_FILES])
            for file in classify(first, InferredParser(), Rules(encoding=self.encoding)):
                with file.file.open() as stream:
                    total = 0
                    for number, record, size in FileRange(file, 0).records(
                        stream, InferredParser()
                    ):
                        yield record
                        if number >= _SAMPLE_RECORDS or (total := total + size) > _SAMPLE_BYTES:
                            break

        parser = InferredParser.from_sample(
            sample(), self.columns, listing.files[0].path, self.keep
        )
        source = RecordSource(
            listing.patterns, parser, "lines", full_chunks=self.full_chunks, encoding=self.encoding
        )
        plan = source.plan_for(listing)
        if suffix_of(listing.files[0].path) not in TABLE_SUFFIXES:
            return plan
        # Only the user can tell that there was no header, or that a number was typed oddly.
        columns = ", ".join(f"{one.name[:40]} ({one.dtype})" for one in parser.columns[:20])
        notice = f"The first row of {one_line(listing.files[0].name)} gave the columns: {columns}."
        return replace(plan, notices=(*plan.notices, notice))

    def _by_rows(self, shards: list[StoredShard], keep_auxiliary: bool) -> Plan:
        if self.whole_documents:
            shards = [replace(shard, as_documents=not shard.is_ours) for shard in shards]
        wholes = [
            ShardPortion(
                shard,
                sum(f.size for f in shard.files),
                None,
                self.columns,
                keep_auxiliary,
                self.keep,
            )
            for shard in shards
        ]
        size = TARGET_BYTES if self.full_chunks else portion_size(sum(w.size for w in wholes))
        return _plan_by_rows(wholes, size)


def _chosen(listing: Listing, output: Output, shards: list[StoredShard]) -> list[StoredShard]:
    """Applies `include` and `exclude` to the shards of an output, which its manifest listed."""
    unchosen = listing.unchosen()
    if not any(shard.files[0].path in unchosen for shard in shards):
        return shards
    left = listing.sizes.keys() - unchosen
    entries = output.manifest["shards"]
    return output.shards([e for e in entries if str(output.folder / e["files"][0]["path"]) in left])


def _partly_read(outputs: list[tuple[Output, list[StoredShard]]]) -> Iterator[str]:
    for output, shards in outputs:
        total = sum(one["format"] == shards[0].format for one in output.manifest["shards"])
        if len(shards) < total:
            yield f"Read {len(shards):,} of the {total:,} shards of {output.folder}."


class _Contents(NamedTuple):
    """What a survey finds in a shard: its columns, if it has rows, and ranges with their sizes."""

    columns: list[str] | None
    ranges: list[tuple[range, int]]


def _plan_by_rows(wholes: list[ShardPortion], size: int) -> Plan:
    """Cuts each shard into portions of about `size`. An object stays whole, to be copied once."""
    return Plan(
        functools.partial(_cut, wholes, size),
        [file for whole in wholes for file in whole.shard.files],
        surveys=[_survey(whole, size) for whole in wholes if _is_local(whole)],
    )


def _is_local(whole: ShardPortion) -> bool:
    return isinstance(whole.shard.files[0].location, Path)


def _cut(wholes: list[ShardPortion], size: int, findings: Findings) -> Iterator[ShardPortion]:
    first = None
    for whole in wholes:
        columns, ranges = findings.of(_survey(whole, size)) if _is_local(whole) else (None, [])
        if columns is not None:
            first = first or (whole.shard.path, columns)
            if columns != first[1]:
                raise JobError(
                    f"{one_line(first[0])} has the columns {first[1]}, and "
                    f"{one_line(whole.shard.path)} has {columns}.\n"
                    "`columns` selects those that they share."
                )
        yield from [replace(whole, size=own, rows=rows) for rows, own in ranges] or [whole]


def _survey(whole: ShardPortion, size: int) -> Survey:
    largest = max(whole.shard.files, key=lambda file: file.size)
    return Survey(largest, functools.partial(_look_into, whole, size))


def _look_into(whole: ShardPortion, size: int) -> Finding:
    whole.shard.check_contents()  # before any portion stages rows that a later run would keep
    reader = opened(whole.shard)
    table = next(reader.tables(range(min(1, reader.rows))), None)
    columns = sorted(whole.selected(table).column_names) if table else None
    notices = []
    if reader.has_long_documents:
        notices.append(
            f"Documents of {one_line(whole.shard.path)} have several sequences. Each is a row."
        )
    return Finding(_Contents(columns, _ranges(reader, size)), tuple(notices))


def _ranges(reader: Reader, size: int) -> list[tuple[range, int]]:
    """Cuts a shard's rows into ranges of about `size` bytes, at rows where reading can start."""
    before = offsets_of(reader.sizes())
    allowed = reader.cuts()
    marks = [span.start for span in even_ranges(int(before[-1]), size)]
    cuts = np.searchsorted(before, marks)
    cuts = cuts if allowed is None else allowed[np.searchsorted(allowed, cuts)]
    bounds = np.unique([0, *cuts, reader.rows]).tolist()
    return [
        (range(start, stop), int(before[stop] - before[start]))
        for start, stop in itertools.pairwise(bounds)
    ]
