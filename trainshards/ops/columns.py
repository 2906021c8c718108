"""Steps that change which columns there are, or how they are declared."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from trainshards.core.arrays import contiguous, numbers_in
from trainshards.core.chunk import Chunk
from trainshards.core.columns import (
    IGNORED_LABEL,
    LABELS,
    PLAIN,
    ROLES,
    TOKENS,
    auxiliary_names,
    columns_of,
    find_column,
    redeclared,
    with_columns,
)
from trainshards.core.errors import UsageError, require_at_least
from trainshards.ops.alignment import require_paddable
from trainshards.ops.origins import taken_for_tokens
from trainshards.ops.step import Step


@dataclass(frozen=True)
class Selection(Step):
    """Keeps the named columns, in that order."""

    columns: Sequence[str]

    def __call__(self, chunk: Chunk) -> Chunk:
        """Auxiliary columns stay too. Raises JobError if a named column is missing."""
        names = [find_column(chunk.table, name).name for name in self.columns]
        names += auxiliary_names(chunk.table)
        return chunk.with_table(chunk.table.select(names))


@dataclass(frozen=True)
class Redeclaration(Step):
    """Gives a column a role, an alignment and a pad."""

    column: str
    role: str | None
    aligned_with: str | None
    pad: int | None

    def __post_init__(self) -> None:
        if self.role not in (None, *ROLES):
            raise UsageError(f"role must be one of {ROLES}, got {self.role!r}")
        require_at_least(-(2**63), pad=self.pad)

    def __call__(self, chunk: Chunk) -> Chunk:
        """Leaves the values alone. To be aligned, both columns must be flat lists of numbers."""
        column = find_column(chunk.table, self.column)
        if self.aligned_with is not None:
            require_paddable(column)
            require_paddable(find_column(chunk.table, self.aligned_with))
        if self.role == TOKENS:
            chunk = taken_for_tokens(chunk, self.column)
        old = column.bare if self.role == PLAIN else column
        pad = old.pad if self.pad is None else self.pad
        if self.role == LABELS and old.role != LABELS and self.pad is None:
            pad = IGNORED_LABEL
        declared = replace(
            old,
            role=self.role or old.role,
            aligned_with=self.aligned_with or old.aligned_with,
            pad=pad,
        )
        return chunk.with_table(redeclared(chunk.table, [declared]))


@dataclass(frozen=True)
class Rounding(Step):
    """Rounds 64-bit floats to 32 bits."""

    def __call__(self, chunk: Chunk) -> Chunk:
        """Rejects a record with a value beyond float32's range, which would become infinite."""
        wide = [column for column in columns_of(chunk.table) if column.dtype == "float64"]
        for column in wide:
            rows = numbers_in(chunk.table[column.name])
            with np.errstate(over="ignore"):
                overflows = np.isinf(rows.values.astype(np.float32)) & np.isfinite(rows.values)
            reason = f"{column.name!r} holds a number beyond the range of 32-bit floats"
            chunk = chunk.rejecting(rows.rows_with(overflows), reason)
        narrow = [replace(column, dtype="float32") for column in wide]
        rounded = {
            c: contiguous(chunk.table[c.name]).cast(c.arrow_type, safe=False) for c in narrow
        }
        return chunk.with_table(with_columns(chunk.table, rounded))
