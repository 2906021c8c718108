"""Turns rows into MindRecord's records, and back. Decoding raises ValueError on damage.

A row has a blob record, for arrays and bytes, and a raw record, for numbers and strings. Each
record is its payload's length (u64, little-endian) and the payload.
"""

import math

import msgpack
import numpy as np
import pyarrow as pa

from trainshards.core.arrays import (
    Array,
    Ragged,
    as_bytes,
    gather_ranges,
    holds,
    join_rows,
    numbers_at,
    value_range,
)
from trainshards.core.columns import Column
from trainshards.formats.mindrecord.header import Header
from trainshards.kernels.packing import pack, unpack

# The payloads of a schema with no field of that kind.
_NO_BLOB = bytes(4)
_NO_RAW = msgpack.packb({"id": 0})


def encode_blobs(table: pa.Table, columns: list[Column]) -> tuple[Ragged, int]:
    """Makes a blob record for each row. Also gives the bytes that packing the integers saved."""
    if not columns:
        return _repeated(_NO_BLOB, table.num_rows), 0
    # A lone field's size is the record's. Otherwise each field has its own before it.
    size_type = "<u8" if len(columns) == 1 else ">u8"
    parts, bytes_saved = [], 0
    for column in columns:
        rows = Ragged.from_arrow(table[column.name])
        if column.is_integer:
            parts.append(field := pack(rows, size_type))
            plain_size = rows.values.size * np.dtype(column.dtype).itemsize
            bytes_saved += plain_size - (field.values.size - 8 * table.num_rows)
            continue
        if column.is_number:
            floats = rows.values.astype(column.dtype, copy=False)
            rows = Ragged(floats.view(np.uint8), rows.offsets * floats.itemsize)
        parts += [_sizes([rows], size_type), rows]
    return join_rows(*parts) if len(columns) == 1 else _records(parts), bytes_saved


def encode_raws(table: pa.Table, columns: list[Column]) -> Ragged:
    """Gives a record for each row, whose payload is a MessagePack map of its scalars."""
    if not columns:
        return _repeated(_NO_RAW, table.num_rows)
    pack_map = msgpack.Packer().pack_map_pairs
    fields = [
        [(column.name, value) for value in table[column.name].cast(column.arrow_type).to_pylist()]
        for column in columns
    ]
    payloads = pa.array([pack_map(row) for row in zip(*fields, strict=True)], pa.large_binary())
    return _records([Ragged.from_arrow(payloads)])


def _records(parts: list[Ragged]) -> Ragged:
    return join_rows(_sizes(parts, "<u8"), *parts)


def _sizes(parts: list[Ragged], dtype: str) -> Ragged:
    return as_bytes(np.sum([part.lengths for part in parts], axis=0), dtype)


def _repeated(payload: bytes, rows: int) -> Ragged:
    record = len(payload).to_bytes(8, "little") + payload
    return Ragged.from_matrix(np.frombuffer(record * rows, np.uint8).reshape(rows, len(record)))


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
