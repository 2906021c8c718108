"""What counts as a row of token ids."""

import numpy as np

from trainshards.core.arrays import Array, Ragged
from trainshards.core.chunk import Chunk
from trainshards.core.errors import BadRecordError


def as_integers(numbers: Array) -> Array:
    """Returns integers that int64 holds. Whole floats are fine."""
    if numbers.dtype.kind == "i" or (numbers.dtype.kind == "u" and numbers.itemsize < 8):
        return numbers
    if (
        numbers.dtype.kind == "f"
        and not (np.isfinite(numbers) & (numbers == np.rint(numbers))).all()
    ):
        raise BadRecordError("a value is a fraction, NaN or infinite")
    if numbers.size and max(int(numbers.max()), -int(numbers.min())) >= 2**63:
        raise BadRecordError("an id does not fit 64 bits")
    if numbers.dtype == np.float64 and np.abs(numbers).max(initial=0) >= 2**53:
        raise BadRecordError("an id is among floats, and too large for them to hold exactly")
    return numbers.astype(np.int64)


def reject_bad_ids(chunk: Chunk, column: str) -> Chunk:
    """Rejects the rows that are empty or hold a negative id."""
    rows = Ragged.from_arrow(chunk.table[column])
    if rows.values.dtype.kind == "i" and rows.values.min(initial=0) < 0:
        chunk = chunk.rejecting(rows.rows_with(rows.values < 0), "an id is negative")
    return chunk.rejecting(Ragged.from_arrow(chunk.table[column]).lengths == 0, "the row is empty")
