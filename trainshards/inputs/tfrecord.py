"""Reads TFRecord files from any tool, plain or compressed, with a schema that the records show."""

import functools
import itertools
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from trainshards import storage
from trainshards.catalog.copies import skip_copies
from trainshards.core.chunk import TARGET_BYTES, Chunk, LineSpan
from trainshards.core.columns import Column, concatenated
from trainshards.core.conventions import with_usual_roles
from trainshards.core.display import one_line
from trainshards.core.errors import JobError
from trainshards.core.field_paths import spelling_of
from trainshards.formats.tfrecord import framing
from trainshards.formats.tfrecord.columns import FeatureCounts, decode_columns
from trainshards.formats.tfrecord.features import find_features
from trainshards.inputs.accounts import RecordAccount
from trainshards.inputs.kept_fields import beside, offer
from trainshards.inputs.plan import (
    Findings,
    Plan,
    Source,
    even_ranges,
    grouped,
    limited,
    portion_size,
    work_of,
)
from trainshards.storage.decoding import read_blocks
from trainshards.storage.files import InputFile, for_each_file
from trainshards.storage.listing import Listing

_SAMPLE_BYTES = 2**16
_SAMPLES_AT_ONCE = 64
_BATCH_BYTES = 2**23


@dataclass(frozen=True)
class ByteRange:
    """A file, or the records that start in a `span` of its bytes."""

    file: InputFile
    compression: str | None
    span: range | None = None

    @property
    def size(self) -> int:
        """The bytes in its span, or else an estimate of the work of reading the whole file."""
        return len(self.span) if self.span else work_of(self.file, self.compression)

    def batches(self, block_bytes: int = _BATCH_BYTES) -> Iterator[framing.Batch]:
        """Yields the records in batches. Checks their CRCs, and that the file has not changed."""
        path = self.file.path
        with self.file.open() as file:
            if self.span:
                yield from self._batches_of_span(file, self.span)
            else:
                blocks = read_blocks(file, path, self.compression, block_bytes)
                name = f"{path}, unpacked," if self.compression else path
                yield from framing.read_batches(blocks, name)
        self.file.check_unchanged()

    def _batches_of_span(self, file: BinaryIO, span: range) -> Iterator[framing.Batch]:
        """Reads from the first record that starts in the span to the first that starts after it.

        The next span begins just there, so no damage lies unread between the two.
        """
        start, stop = (
            framing.next_frame(file, at, self.file.size) for at in (span.start, span.stop)
        )

        def blocks() -> Iterator[bytes]:
            position = file.seek(start)
            while block := file.read(min(_BATCH_BYTES, stop - position)):
                position += len(block)
                yield block

        try:
            yield from framing.read_batches(blocks(), self.file.path, start)
        except JobError:
            # Either the file is damaged, which this finds, or a span began inside a record.
            for _ in replace(self, span=None).batches():
                pass
            raise JobError(
                f"The records of {one_line(self.file.path)} hold long TFRecord files of their "
                "own, so it cannot be cut into parts.\nCompress it, and it is read in one piece."
            ) from None


@dataclass(frozen=True)
class TFRecordPortion:
    """What one worker reads: some whole files, or a single span of one file."""

    ranges: list[ByteRange]
    columns: Sequence[Column]
    allow_others: bool
    shard: str | None = None

    @property
    def size(self) -> int:
        """The sum of its ranges' sizes, which are estimates in bytes."""
        return sum(byte_range.size for byte_range in self.ranges)

    def read(self) -> Iterator[Chunk]:
        """Yields chunks, and rejects the records that do not fit the columns.

        A wrong CRC raises DamagedFileError.
        """
        account, tables = RecordAccount(), list[pa.Table]()
        bytes_held = bytes_done = records = 0
        for byte_range in self.ranges:
            start = byte_range.span.start if byte_range.span else 0
            account.enter(byte_range.file.path, "record", start)
            records = 0
            for batch in byte_range.batches():
                if bytes_held > 1.5 * TARGET_BYTES:  # as in a compressed file, which is never cut
                    yield self._chunk(account, tables, 0, min(0.99, bytes_done / self.size))
                    account, tables, bytes_held = RecordAccount(), [], 0
                    account.enter(byte_range.file.path, "record", start)
                tables += self._decode(batch, account, records + 1)
                records += len(batch.starts)
                bytes_held += int(batch.stops[-1])
                bytes_done += int(batch.stops[-1])
        yield self._chunk(account, tables, records, 1)

    def _decode(self, batch: framing.Batch, account: RecordAccount, first: int) -> list[pa.Table]:
        """Decodes a batch whose first record has the position `first`. Gives one table or none."""
        if batch.data is None:
            account.reject(first, f"the record is larger than {framing.MAX_RECORD_BYTES >> 20} MiB")
            return []
        features = find_features(batch.data, batch.starts, batch.stops)
        table, reasons = decode_columns(features, self.columns, allow_others=self.allow_others)
        for record, reason in reasons.items():
            account.reject(first + record, reason)
        sound = np.delete(np.arange(len(batch.starts)), list(reasons))
        account.accept_run(first + sound)
        return [table] if table.num_rows else []

    def _chunk(
        self, account: RecordAccount, tables: list[pa.Table], count: int, share: float
    ) -> Chunk:
        first = self.ranges[0]
        return replace(
            account.chunk(with_usual_roles(concatenated(tables)) if tables else pa.table({})),
            line_span=LineSpan(first.file.path, first.span.start, count) if first.span else None,
            shard=self.shard,
            share_read=share,
        )


@dataclass(frozen=True)
class TFRecordSource(Source):
    """Files of tf.train.Example.

    Attributes:
        columns: The features to read. By default, those that half of the records have.
        per_file: Names a shard after each file.
    """

    formats = ("tfrecord",)

    columns: Sequence[str] | None = None
    per_file: bool = False

    def plan_for(self, listing: Listing) -> Plan:
        """Infers one schema for all files. A compressed file is never cut."""
        wholes = []
        recognized = for_each_file(framing.as_tfrecord, listing.files)
        for file, whole in zip(listing.files, recognized, strict=True):
            if whole:
                wholes.append(ByteRange(*whole))
            elif file.named and file.size:
                raise JobError(f"{one_line(file.path)} is not a TFRecord file.")
            else:
                listing.skipped["not TFRecord" if file.size else "empty"].append(file.path)
        if not wholes:
            raise listing.nothing_found("TFRecord file")
        copies = skip_copies(listing, [whole.file for whole in wholes])
        wholes = [whole for whole in wholes if whole.file.path not in copies]
        columns = self._infer(wholes)
        wholes = [whole for whole in wholes if listing.is_new(whole.file)]
        size = portion_size(sum(whole.size for whole in wholes))
        cut = functools.partial(self._cut, wholes, size, columns)
        return limited(Plan(cut, [whole.file for whole in wholes]), self.limit)

    def _cut(
        self, wholes: list[ByteRange], size: int, columns: list[Column], _: Findings
    ) -> Iterator[TFRecordPortion]:
        names = _shard_names([whole.file.path for whole in wholes]) if self.per_file else {}
        ranges = (byte_range for whole in wholes for byte_range in _ranges(whole, size))
        for group in grouped(ranges, lambda r: 1 if r.span or self.per_file else r.size / size):
            yield TFRecordPortion(group, columns, bool(self.columns), names.get(group[0].file.path))

    def _infer(self, wholes: list[ByteRange]) -> list[Column]:
        """Finds the columns to read from the first records of each file."""
        counts = FeatureCounts()
        for batch in _samples(wholes):
            if batch and batch.data is not None:
                counts.add(find_features(batch.data, batch.starts, batch.stops))
        names = [spelling_of(name, counts.kinds) or name for name in self.columns or ()]
        names = names or counts.usual_names()
        if not names:
            raise JobError(
                f"The first records of {one_line(wholes[0].file.path)} share no "
                "tf.train.Example feature."
            )
        names = beside(names, [spelling_of(name, counts.kinds) or name for name in self.keep])
        if unknown := [name for name in names if name not in counts.kinds]:
            remedy = offer(unknown[0], self.keep, sorted(counts.kinds))
            raise JobError(f"There is no feature {unknown[0]!r}. {remedy}")
        return [counts.column(name) for name in names]


def _samples(wholes: list[ByteRange]) -> Iterator[framing.Batch | None]:
    def first_batch(whole: ByteRange) -> framing.Batch | None:
        batches = whole.batches(_SAMPLE_BYTES * (16 if len(wholes) <= 16 else 1))
        return next((batch for batch in batches if batch.data is not None), None)

    for start in range(0, len(wholes), _SAMPLES_AT_ONCE):
        some = wholes[start : start + _SAMPLES_AT_ONCE]
        yield from storage.for_each(some[0].file.location, first_batch, some)


def _ranges(whole: ByteRange, size: int) -> list[ByteRange]:
    if whole.compression or whole.file.size <= size:
        return [whole]
    return [ByteRange(whole.file, None, span) for span in even_ranges(whole.file.size, size)]


def _shard_names(paths: list[str]) -> dict[str, str]:
    """Names a shard after each file, without its extension.

    Where two would get the same name, they get their whole names, and then a number too.
    """
    names = {path: os.path.basename(path).encode(errors="replace").decode() for path in paths}
    stems = {path: name.rpartition(".")[0] or name for path, name in names.items()}
    uses = Counter(stem.casefold() for stem in stems.values())
    chosen = {path: stem for path, stem in stems.items() if uses[stem.casefold()] == 1}
    taken = {stem.casefold() for stem in chosen.values()}
    for path, name in names.items():
        if path not in chosen:
            candidates = itertools.chain([name], (f"{name}-{n}" for n in itertools.count(2)))
            chosen[path] = next(one for one in candidates if one.casefold() not in taken)
            taken.add(chosen[path].casefold())
    return chosen
