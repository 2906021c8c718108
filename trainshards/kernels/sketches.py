"""Sketches of texts, which tell how alike two texts are, and which may be alike at all.

A shingle is a run of five words, or all the words of a shorter text. A text's sketch is the 512
smallest hashes of its shingles. So up to that size the Jaccard similarity of two sketches is that
of their texts, and beyond it, it has a standard error of about 0.016.

A band is a few shingles that are drawn from a sketch by MinHash. Two texts with the similarity J
have the same band of R shingles with a chance of about J to the power of R.
"""

import numpy as np

from trainshards.core.arrays import Array, Ragged
from trainshards.kernels.library import indices, loops

SHINGLE_WORDS = 5
# With fewer, two long texts that are 0.7 alike would now and then seem to be 0.8 alike.
SKETCH_SIZE = 512


def sketches_of(words: Ragged, size: int = SKETCH_SIZE) -> Ragged:
    """Takes the hashes of each text's words, and gives each text's sketch as sorted uint32."""
    lengths = words.lengths
    scratch = np.empty((3, lengths.max(initial=0) + 1), np.uint32)
    values = np.empty(np.minimum(lengths, size).sum(), np.uint32)
    ends = np.zeros(len(words.offsets), np.int64)
    sizes = SHINGLE_WORDS, size
    loops().sketch_rows(
        words.values.data, indices(words.offsets), *sizes, scratch.data, values.data, ends.data
    )
    return Ragged(values[: ends[-1]], ends)


def band_hashes(sketches: Ragged, bands: int, per_band: int) -> Array:
    """Gives each sketch a row with a uint64 hash of each band, whose top bits are the best."""
    hashes = np.empty((len(sketches.offsets) - 1, bands), np.uint64)
    bins = np.empty(bands * per_band, np.uint64)
    loops().hash_bands(sketches.values.data, indices(sketches.offsets), bins.data, hashes.data)
    return hashes


def similarities(
    sketches: Ragged, rows: Array, others: Ragged, other_rows: Array, size: int = SKETCH_SIZE
) -> Array:
    """Compares, for each i, the sketch `rows[i]` with the other sketch `other_rows[i]`."""
    found = np.empty(len(rows))
    loops().compare_sketches(
        *(sketches.values.data, indices(sketches.offsets), indices(rows)),
        *(others.values.data, indices(others.offsets), indices(other_rows)),
        *(size, found.data),
    )
    return found


def drop_in_order(records: Array, twins: Array, is_dropped: Array) -> None:
    """Goes through pairs of a record and an earlier twin, and drops the record if the twin stays.

    `is_dropped` has a bit for each record, the lowest first, and is changed in place.
    """
    order = np.argsort(records)
    loops().drop_in_order(indices(records[order]), indices(twins[order]), is_dropped.data)
