"""Reads a share of one or more TFRecord files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from trainshards.core.chunk import TARGET_BYTES, Chunk, LineSpan
from trainshards.core.columns import Column, concatenated
from trainshards.core.conventions import with_usual_roles
from trainshards.core.display import one_line
from trainshards.core.errors import JobError
from trainshards.formats.tfrecord import framing
from trainshards.formats.tfrecord.columns import decode_columns
from trainshards.formats.tfrecord.features import find_features
from trainshards.inputs.accounts import RecordAccount
from trainshards.inputs.plan import work_of
from trainshards.storage.compression import read_blocks
from trainshards.storage.files import InputFile

_BATCH_BYTES = 2**21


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
        """Checks both CRCs of each record, and at the end that the file has not changed."""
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
        """Ends where the next span will find its start, so no damage lies unread between them."""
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
    """Whole files, or a single span of one file."""

    ranges: list[ByteRange]
    columns: Sequence[Column]
    allow_others: bool
    shard: str | None = None

    @property
    def size(self) -> int:
        """The sum of its ranges' sizes, which are estimates in bytes."""
        return sum(byte_range.size for byte_range in self.ranges)

    def read(self) -> Iterator[Chunk]:
        """Rejects records that do not fit the columns. A wrong CRC raises DamagedFileError."""
        account, tables, held, done, count = RecordAccount(), list[pa.Table](), 0, 0, 0
        for byte_range in self.ranges:
            place = (
                byte_range.file.path,
                "record",
                byte_range.span.start if byte_range.span else 0,
            )
            account.enter(*place)
            count = 0
            for batch in byte_range.batches():
                if held > 1.5 * TARGET_BYTES:
                    yield self._chunk(account, tables, 0, min(0.99, done / self.size))
                    account, tables, held = RecordAccount(), [], 0
                    account.enter(*place)
                tables += self._decode(batch, account, count + 1)
                count += len(batch.starts)
                size = int(batch.stops[-1])
                held, done = held + size, done + size
        yield self._chunk(account, tables, count, 1)

    def _decode(self, batch: framing.Batch, account: RecordAccount, first: int) -> list[pa.Table]:
        if batch.data is None:
            account.reject(first, f"the record is larger than {framing.MAX_RECORD_BYTES >> 20} MiB")
            return []
        features = find_features(batch.data, batch.starts, batch.stops)
        table, reasons = decode_columns(features, self.columns, allow_others=self.allow_others)
        for record, reason in reasons.items():
            account.reject(first + record, reason)
        account.accept_all(
            (first + np.delete(np.arange(len(batch.starts)), list(reasons))).tolist()
        )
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
