"""Records that follow their size, as in MindRecord and TFRecord, and their checksums."""

import numpy as np

from trainshards.core.arrays import Array
from trainshards.kernels.library import loops


def bounds_of(data: Array, extent: range, *, extra: int = 0, most: int | None = None) -> Array:
    """Where each whole record in `extent` starts, and where the last ends, for up to `most`.

    A record is a little-endian u64 size, that many bytes, and `extra` more.
    """
    most = len(extent) // (8 + extra) if most is None else most
    ends = np.empty(most, np.int64)
    count = loops().walk_records(data.data, extent.start, extent.stop, extra, ends.data)
    return np.append(extent.start, ends[:count])


def crcs_of(data: Array, starts: Array, stops: Array) -> Array:
    """The CRC-32C of each range of bytes."""
    from google_crc32c import value

    ranges = zip(starts.tolist(), stops.tolist(), strict=True)
    return np.array([value(data[start:stop]) for start, stop in ranges], np.uint32)
