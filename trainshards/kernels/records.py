"""Records that follow their size, as in MindRecord and TFRecord, and their checksums."""

import struct

import numpy as np

from trainshards.core.arrays import Array
from trainshards.kernels import library
from trainshards.kernels.library import call, indices

_SIZE = struct.Struct("<Q")


def bounds_of(data: Array, extent: range, *, extra: int = 0, most: int | None = None) -> Array:
    """Where each whole record starts, and where the last ends, for up to `most` of them.

    A record is a little-endian u64 size, that many bytes, and `extra` more.
    """
    most = len(extent) // (8 + extra) if most is None else most
    if not library.compiled:
        return _bounds_in_python(data, extent, extra, most)
    bounds = np.empty(1 + most, np.int64)
    count = call("record_bounds", data, extent.start, extent.stop, extra, bounds)
    assert count > 0
    return bounds[:count].copy()


def _bounds_in_python(data: Array, extent: range, extra: int, most: int) -> Array:
    view, bounds = data.data, [extent.start]
    while len(bounds) <= most and bounds[-1] + 8 <= extent.stop:
        end = bounds[-1] + 8 + _SIZE.unpack_from(view, bounds[-1])[0] + extra
        if end > extent.stop:
            break
        bounds.append(end)
    return np.array(bounds)


def crcs_of(data: Array, starts: Array, stops: Array) -> Array:
    """The CRC-32C of each range of bytes."""
    if not library.compiled:
        return _crcs_in_python(data, starts, stops)
    crcs = np.empty(len(starts), np.uint32)
    count = call("range_crcs", data, indices(starts), indices(stops), crcs, 0)
    assert count >= 0
    return crcs


def _crcs_in_python(data: Array, starts: Array, stops: Array) -> Array:
    from google_crc32c import value

    content, ranges = data.tobytes(), zip(starts.tolist(), stops.tolist(), strict=True)
    return np.array([value(content[start:stop]) for start, stop in ranges], np.uint32)
