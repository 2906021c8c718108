"""Pads rows of any length to a matrix. Arrow does the copying, so this needs no loop of ours."""

import numpy as np

from trainshards.core.arrays import Array, gather_ranges


def pad_rows(values: Array, starts: Array, lengths: Array, width: int, pad: int) -> Array:
    """Row i is `lengths[i]` values from `starts[i]` on, and then `pad`, which must fit the type."""
    # Each row is gathered from two ranges: its own values, and a part of one row of padding.
    source = np.concatenate([np.full(width, pad, values.dtype), values])
    firsts = np.column_stack([width + starts, np.zeros_like(starts)]).ravel()
    sizes = np.column_stack([lengths, width - lengths]).ravel()
    return gather_ranges(source, firsts, sizes).values.reshape(len(starts), width)
