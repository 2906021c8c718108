"""Plans a conversion: each run of files in one format is planned by that format's source."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trainshards.catalog.foreign import TABLE, all_shards, of_one_kind, with_prefixes
from trainshards.catalog.outputs import Output, take_outputs
from trainshards.catalog.search import find_input
from trainshards.catalog.shard import StoredShard
from trainshards.core.arrays import offsets_of
from trainshards.core.chunk import TARGET_BYTES
from trainshards.core.display import one_line
from trainshards.core.errors import BadRecordError, JobError
from trainshards.formats import format_named
from trainshards.formats.base import Reader
from trainshards.formats.lmdb.records import load_plain
from trainshards.inputs.lmdb.portion import KeyRange, value_of
from trainshards.inputs.lmdb.source import LMDBSource
from trainshards.inputs.plan import (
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
from trainshards.inputs.records.ranges import FileRange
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

        is_one_format = len({shard.format for shard in shards}) == 1
        plans = [
            plan(Listing(listing.patterns, [shard.files[0] for shard in run], listing.skipped))
            if plan
            else self._by_rows(list(run), is_one_format)
            for plan, run in itertools.groupby(shards, self._planner)
        ]
        formats = [format_named(shard.format) for shard in foreign if shard.format != TABLE]
        unused = {}
        if not any(format.name in LMDBSource.formats for format in formats):
            unused["keep_loss_mask"] = "unless the input is another tool's LMDB"
        if not (self.whole_documents and any(format.splits_documents for format in formats)):
            unused["whole_documents"] = "unless the input is another tool's Megatron files"
        whole = StoredPlan(
            functools.partial(chained, [plan.cut for plan in plans]),
            [file for plan in plans for file in plan.files],
            (*_partly_read(ours), *(notice for plan in plans for notice in plan.notices)),
            [output for output, _ in ours],
            is_all_ours=not foreign,
            shards=shards,
            surveys=[survey for plan in plans for survey in plan.surveys],
            unused=unused,
        )
        return limited(whole, self.limit)

    def _planner(self, shard: StoredShard) -> Callable[[Listing], Plan] | None:
        """Picks the planner for a file whose records may be bad one by one, and so be rejected.

        It gives None for a shard whose rows are all alike, which its format's own reader reads.
        """
        if shard.is_ours:
            return None
        if shard.format == TABLE or format_named(shard.format).is_text:
            return self._records
        if shard.format in TFRecordSource.formats:
            return self._tfrecord
        return self._lmdb if shard.format in LMDBSource.formats else None

    def _tfrecord(self, listing: Listing) -> Plan:
        return TFRecordSource(listing.patterns, self.columns, keep=self.keep).plan_for(listing)

    def _lmdb(self, listing: Listing) -> Plan:
        source = LMDBSource(listing.patterns, keep_loss_mask=self.keep_loss_mask)
        return replace(source, parser_for=self._parser_for).plan_for(listing)

    def _parser_for(self, keys: KeyRange) -> InferredParser | None:
        """Infers a parser from the first values of a database. None if those are not dicts."""
        values = (pair for batch in keys.batches() for pair in zip(*batch, strict=True))
        dicts, tried = [], 0
        for key, view in itertools.islice(values, _SAMPLE_RECORDS):
            tried += 1
            with suppress(BadRecordError):  # load_plain refuses any record but a dict
                dicts.append(load_plain(value_of(key, view)))
        if 2 * len(dicts) >= tried:
            return InferredParser.from_sample(dicts, self.columns, keys.file.path, self.keep)
        read = ["input_ids", "loss_mask"] if self.keep_loss_mask else ["input_ids"]
        if self.columns and list(self.columns) != read:
            raise JobError(
                f"The records of {one_line(keys.file.path)} have no fields for `columns`."
            )
        return None

    def _records(self, listing: Listing) -> Plan:
        sample = _first_records(listing, self.encoding)
        parser = InferredParser.from_sample(sample, self.columns, listing.files[0].path, self.keep)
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

    def _by_rows(self, shards: list[StoredShard], is_one_format: bool) -> Plan:
        # A format's auxiliary columns, such as a corpus's books, come with all rows or with none.
        keep_auxiliary = is_one_format and bool(format_named(shards[0].format).auxiliary)
        if self.whole_documents:
            shards = [replace(shard, as_documents=not shard.is_ours) for shard in shards]
        wholes = [
            ShardPortion(shard, shard.size, self.columns, self.keep, keep_auxiliary)
            for shard in shards
        ]
        size = TARGET_BYTES if self.full_chunks else portion_size(sum(one.size for one in shards))
        return Plan(
            functools.partial(_cut, wholes, size),
            [file for shard in shards for file in shard.files],
            surveys=[_survey(whole, size) for whole in wholes if whole.shard.is_local],
        )


def _first_records(listing: Listing, encoding: str | None) -> Iterator[Any]:
    """Yields the first records of the first files, to infer the columns from."""
    first, parser = Listing(listing.patterns, listing.files[:_SAMPLE_FILES]), InferredParser()
    for file in classify(first, parser, Rules(encoding=encoding)):
        with file.file.open() as stream:
            total = 0
            for number, record, size in FileRange(file, 0).records(stream, parser, Rules()):
                yield record
                total += size
                if number >= _SAMPLE_RECORDS or total > _SAMPLE_BYTES:
                    break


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


def _cut(wholes: list[ShardPortion], size: int, findings: Findings) -> Iterator[ShardPortion]:
    """Cuts each shard into portions of about `size`. An object stays whole, to be copied once."""
    first = None
    for whole in wholes:
        columns, ranges = findings.of(_survey(whole, size)) if whole.shard.is_local else (None, [])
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
    """Finds a shard's columns, which are None if it has no row, and ranges with their sizes."""
    whole.shard.check_contents()  # before any portion stages rows that a later run would keep
    reader = opened(whole.shard)
    table = next(reader.tables(range(min(1, reader.rows))), None)
    columns = sorted(whole.selected(table).column_names) if table else None
    return Finding((columns, _ranges(reader, size)))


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
