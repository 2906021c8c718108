"""The columns of the fields that a source kept, and how a step carries them to its own rows.

A kept column has the role METADATA. In a row of several sequences it is a list with one value for
each sequence, which it declares by being aligned with `seq_lengths`, even if the rows lack that.
"""

from collections.abc import Collection, Iterable
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainshards.core.arrays import Array, Ragged, contiguous
from trainshards.core.columns import (
    METADATA,
    RAGGED,
    SEQ_LENGTHS_COLUMN,
    Column,
    columns_of,
    with_columns,
)
from trainshards.core.errors import JobError

KeptArrays = dict[Column, pa.Array]


def is_per_sequence(column: Column) -> bool:
    """Whether it is a kept column of packed rows, with a value for each sequence."""
    return column.role == METADATA and column.aligned_with == SEQ_LENGTHS_COLUMN.name


def kept_in(table: pa.Table, used: Collection[str] = ()) -> KeptArrays:
    """Returns the table's kept columns, but not those named in `used` or aligned with ids."""
    return {
        column: contiguous(table[column.name])
        for column in columns_of(table)
        if column.role == METADATA
        and column.name not in used
        and (column.aligned_with is None or is_per_sequence(column))
    }


def with_kept(made: pa.Table, kept: KeptArrays, rows: Array | None = None) -> pa.Table:
    """Adds kept columns to the table that a step made. `rows` gives each new row's old one."""
    require_free(kept, made.column_names)
    if rows is not None:
        kept = {column: values.take(rows) for column, values in kept.items()}
    return with_columns(made, kept)


def require_free(kept: Iterable[Column], names: Collection[str]) -> None:
    """Raises JobError if a kept column has one of the names that a step is about to use."""
    for column in kept:
        if column.name in names:
            raise JobError(name_taken(column.name, "a later step makes"))


def name_taken(name: str, maker: str) -> str:
    """The message for a kept field whose name another column has."""
    return (
        f"Cannot keep {name!r}, since {maker} a column of that name.\nFields match in any letter "
        f"case, so keep it as {name.swapcase()!r}, or leave it out."
    )


def per_sequence(kept: KeptArrays, sequences: Ragged) -> KeptArrays:
    """Turns kept columns into lists for packed rows, with a value for each sequence.

    `sequences` has, for each packed row, the numbers of the rows that went into it.
    """
    offsets, lists = pa.array(sequences.offsets, pa.int32()), {}
    for column, values in kept.items():
        if column.shape:
            values = _single_values(column, values)
        declared = replace(column, shape=RAGGED, aligned_with=SEQ_LENGTHS_COLUMN.name)
        lists[declared] = pa.ListArray.from_arrays(offsets, values.take(sequences.values))
    return lists


def _single_values(column: Column, lists: pa.Array) -> pa.Array:
    # TFRecord has no single numbers, only lists of one.
    if (pc.list_value_length(lists).fill_null(0).to_numpy() != 1).any():
        raise JobError(
            f"The kept field {column.name!r} is a list, and a packed row holds one value for each "
            f"sequence.\nKeep one item, as in '{column.name}.0', or do not pack the rows."
        )
    return lists.flatten()


def of_each_sequence(kept: KeptArrays, lengths: Ragged) -> KeptArrays:
    """Undoes `per_sequence`, given the lengths of each row's sequences. Empty ones get no value."""
    is_filled = lengths.values > 0
    rows = np.repeat(np.arange(len(lengths.lengths)), lengths.lengths)
    single = {}
    for column, values in kept.items():
        if not is_per_sequence(column):
            single[column] = values.take(rows[is_filled])
            continue
        if (pc.list_value_length(values).to_numpy() != lengths.lengths).any():
            raise JobError(
                f"Column {column.name!r} does not have one value for each sequence that was found "
                "in a row.\nMake the rows again with their seq_lengths, or select other `columns`."
            )
        single[replace(column, shape=(), aligned_with=None)] = values.flatten().filter(is_filled)
    return single
