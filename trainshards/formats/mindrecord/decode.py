"""MindRecord records to columns. Every function raises ValueError on damage."""

import math

import msgpack
import numpy as np
import pyarrow as pa

from trainshards.core.arrays import Array, Ragged, gather_ranges, holds, numbers_at, value_range
from trainshards.core.columns import Column
from trainshards.formats.mindrecord.header import Header
from trainshards.kernels.packing import unpack


def decode_blobs(
    header: Header, data: Array, starts: Array, sizes: Array
) -> dict[Column, pa.Array]:
    """Decodes the payloads at `data[start:start + size]`."""
    columns = header.blob_columns
    if len(columns) == 1:
        return {columns[0]: _decode_field(header, columns[0], data, starts, sizes)}
    decoded, ends = {}, starts + sizes
    for column in columns:
        if np.any(ends - starts < 8):
            raise ValueError(f"a record ends before field {column.name!r}")
        sizes = numbers_at(data, starts, ">u8")
        starts = starts + 8
        if ((sizes < 0) | (sizes > ends - starts)).any():
            raise ValueError(f"field {column.name!r} is longer than its record")
        decoded[column] = _decode_field(header, column, data, starts, sizes)
        starts = starts + sizes
    if columns and (starts != ends).any():
        raise ValueError("a record is longer than its fields")
    return decoded


def decode_raws(header: Header, data: Array, starts: Array, sizes: Array) -> dict[Column, pa.Array]:
    """Decodes the MessagePack maps at `data[start:start + size]`, which hold the scalars."""
    if not header.raw_columns:
        return {}
    payloads = gather_ranges(data, starts, sizes).to_binary().to_pylist()
    try:
        rows = [msgpack.unpackb(payload) for payload in payloads]
        decoded = {
            column: pa.array([row[column.name] for row in rows], column.arrow_type)
            for column in header.raw_columns
        }
    except (ValueError, TypeError, LookupError, OverflowError) as error:
        raise ValueError("a record's numbers or strings do not match the schema") from error
    if any(array.null_count for array in decoded.values()):
        raise ValueError("a record holds a null")
    return decoded


def _decode_field(
    header: Header, column: Column, data: Array, starts: Array, sizes: Array
) -> pa.Array:
    if column.dtype == "bytes":
        return gather_ranges(data, starts, sizes).to_binary().cast(pa.binary())
    dtype = np.dtype(column.dtype)
    if column.is_integer and header.packs_integers:
        values, offsets = unpack(data, starts, sizes)
        if dtype.itemsize < values.itemsize:
            if not holds(column.dtype, *value_range(values)):
                raise ValueError(f"field {column.name!r} holds a value beyond {dtype}")
            values = values.astype(dtype)
        rows = Ragged(values, offsets)
    else:
        if (sizes % dtype.itemsize).any():
            raise ValueError(f"field {column.name!r} ends inside a number")
        values, offsets = gather_ranges(data, starts, sizes)
        rows = Ragged(values.view(dtype), offsets // dtype.itemsize)
    fixed = abs(math.prod(column.shape))
    if not fixed or (rows.lengths % fixed if -1 in column.shape else rows.lengths != fixed).any():
        raise ValueError(f"field {column.name!r} does not fill its shape")
    return rows.to_arrow()
