"""Fits documents of any length into rows of one length."""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from trainshards.core.arrays import Array, Ragged, ending_with, gather_ranges, ranks_within
from trainshards.core.chunk import Chunk
from trainshards.core.columns import (
    IGNORED_LABEL,
    RAGGED,
    UNKNOWN,
    Column,
    find_column,
    make_table,
    token_column,
)
from trainshards.core.errors import JobError, UsageError, require_at_least
from trainshards.inputs.token_ids import reject_bad_ids
from trainshards.ops.pad import padded_windows

METHODS = ("pad", "window", "concat", "pack")

_TOKENS_PER_PIECE = 2**23


@dataclass(frozen=True)
class _Rows:
    """Row i is `lengths[i]` tokens from `starts[i]` on, and begins in document `documents[i]`.

    `order`, if there is one, gives the ranges in which the tokens are rearranged first.
    """

    starts: Array
    lengths: Array
    documents: Array
    order: tuple[Array, Array] | None = None


@dataclass(frozen=True)
class Fit:
    """Reads `input_ids`, and `loss_mask` if it is there. Other columns are dropped."""

    method: str
    width: int
    eod_id: int
    stride: int = 200
    with_labels: bool = False

    def __post_init__(self) -> None:
        require_at_least(1, length=self.width, stride=self.stride)
        require_at_least(0, eod_id=self.eod_id)
        if self.method not in METHODS:
            raise UsageError(f"method must be one of {METHODS}, got {self.method!r}")

    def __call__(self, chunk: Chunk) -> Iterator[Chunk]:
        if chunk.table.num_rows:
            chunk = _checked(chunk)
        if not chunk.table.num_rows:
            yield chunk
            return
        ids = Ragged.from_arrow(chunk.table["input_ids"])
        has_mask = "loss_mask" in chunk.table.column_names
        mask = Ragged.from_arrow(chunk.table["loss_mask"]) if has_mask else None
        mask = mask and Ragged(mask.values.astype(np.uint8), mask.offsets)
        if self.method in ("concat", "pack"):
            ended = ending_with(ids, self.eod_id)
            mask = mask and mask.extended(ended.lengths - ids.lengths, 0)
            ids = ended
        rows: _Rows = getattr(self, f"_{self.method}")(ids)
        streams = [
            gather_ranges(column.values, *rows.order).values if rows.order else column.values
            for column in (ids, mask)
            if column is not None
        ]
        real, slots = rows.lengths.sum(), len(rows.lengths) * self.width
        kept = min(real, len(ids.values))
        chunk = chunk.counting(
            tokens_kept=kept, tokens_cut=len(ids.values) - kept, tokens_padded=slots - real
        )
        if self.method == "window":
            chunk = chunk.counting(tokens_repeated=real - kept)
        # Windows and padding can make a chunk many times larger, so it goes on in pieces.
        step = max(1, _TOKENS_PER_PIECE // self.width)
        pieces = (slice(start, start + step) for start in range(0, len(rows.starts), step))
        yield from chunk.divided(
            (self._table(streams, rows.starts[piece], rows.lengths[piece]), rows.documents[piece])
            for piece in pieces
        )

    def _table(self, streams: list[Array], starts: Array, lengths: Array) -> pa.Table:
        ids = padded_windows(streams[0], starts, lengths, self.width, self.eod_id)
        masks = [padded_windows(mask, starts, lengths, self.width, 0) for mask in streams[1:]]
        if self.with_labels:
            is_real = np.arange(self.width) < lengths[:, np.newaxis]
            trains = masks[0].astype(bool) if masks else is_real
            wide = np.result_type(ids.dtype, np.int32)
            labels = np.where(trains, ids.astype(wide), wide.type(IGNORED_LABEL))
            named = {"input_ids": ids, "attention_mask": is_real.view(np.uint8), "labels": labels}
            columns = {Column(name, wide.name, RAGGED): matrix for name, matrix in named.items()}
        else:
            columns = dict(
                zip(map(token_column, ("input_ids", "loss_mask")), (ids, *masks), strict=False)
            )
        return make_table(
            {c: Ragged.from_matrix(matrix).to_arrow() for c, matrix in columns.items()}
        )

    def _pad(self, ids: Ragged) -> _Rows:
        lengths = np.minimum(ids.lengths, self.width)
        return _Rows(ids.offsets[:-1], lengths, np.arange(len(lengths)))

    def _window(self, ids: Ragged) -> _Rows:
        """The last window ends with its document."""
        stride = min(self.stride, self.width)
        last_starts = np.maximum(ids.lengths - self.width, 0)
        documents, numbers = ranks_within(1 + -(-last_starts // stride))
        starts = ids.offsets[documents] + np.minimum(numbers * stride, last_starts[documents])
        return _Rows(starts, np.minimum(ids.lengths, self.width)[documents], documents)

    def _concat(self, ids: Ragged) -> _Rows:
        starts = np.arange(0, len(ids.values), self.width)
        documents = np.searchsorted(ids.offsets, starts, side="right") - 1
        return _Rows(starts, np.minimum(len(ids.values) - starts, self.width), documents)

    def _pack(self, ids: Ragged) -> _Rows:
        """Long documents give full rows and a remainder. Rows go by their first token's place."""
        documents, numbers = ranks_within(-(-ids.lengths // self.width))
        starts = ids.offsets[documents] + numbers * self.width
        lengths = np.minimum(ids.offsets[documents + 1] - starts, self.width)
        bins = _best_fit(lengths, self.width)
        first_pieces = np.unique(bins, return_index=True)[1]
        order = np.argsort(first_pieces[bins], kind="stable")
        first_pieces.sort()
        row_starts = np.flatnonzero(np.isin(order, first_pieces))
        packed = Ragged.from_lengths(ids.values, np.add.reduceat(lengths[order], row_starts))
        moves = (starts[order], lengths[order])
        return _Rows(packed.offsets[:-1], packed.lengths, documents[first_pieces], moves)


def _checked(chunk: Chunk) -> Chunk:
    """Rows from somebody's own pipeline may hold anything."""
    ids = find_column(chunk.table, "input_ids")
    if not (ids.is_integer or ids.dtype == UNKNOWN) or len(ids.shape) != 1:
        raise JobError(f"Column 'input_ids' is {ids.describe()}, not lists of integers.")
    chunk = reject_bad_ids(chunk, "input_ids")
    if "loss_mask" not in chunk.table.column_names or not chunk.table.num_rows:
        return chunk
    if not (column := find_column(chunk.table, "loss_mask")).is_number or len(column.shape) != 1:
        raise JobError(f"Column 'loss_mask' is {column.describe()}, not lists of numbers.")
    rows, mask = (Ragged.from_arrow(chunk.table[name]) for name in ("input_ids", "loss_mask"))
    is_bad = (mask.lengths != rows.lengths) | mask.rows_with(
        (mask.values != 0) & (mask.values != 1)
    )
    return chunk.rejecting(is_bad, "the loss mask is not a 0 or a 1 for each id")


def _best_fit(lengths: Array, capacity: int) -> Array:
    """From the longest down, each piece goes to the fullest bin with room. Returns its bin."""
    bins = np.empty(len(lengths), np.int64)
    with_room: list[tuple[int, int]] = []
    count = 0
    order = np.argsort(-lengths, kind="stable")
    for piece, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        place = bisect.bisect_left(with_room, (length, 0))
        room, bins[piece] = with_room.pop(place) if place < len(with_room) else (capacity, count)
        count = max(count, int(bins[piece]) + 1)
        if room > length:
            bisect.insort(with_room, (room - length, int(bins[piece])))
    return bins
