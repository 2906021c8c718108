"""Makes the lines of dropped.jsonl and flagged.jsonl, of which there may be many millions.

The worker that stages a chunk encodes its lines, except for their positions, since only the layout
knows how many lines of a file come before a chunk. There, Arrow puts the numbers in.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any, BinaryIO

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from trainshards.catalog.manifest import Entry
from trainshards.core.arrays import Ragged
from trainshards.core.chunk import LineSpan, Reject
from trainshards.storage.listing import natural_key

_AS_LINE = orjson.OPT_APPEND_NEWLINE | orjson.OPT_SERIALIZE_NUMPY
_PACKED = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
_LINES_AT_ONCE = 4096  # so that the buffers stay small, and are used again


def encode_drops(
    entries: Sequence[Reject], span: LineSpan | None, with_flags: Callable[[str], str]
) -> bytes:
    """Sorts a chunk's entries by their places, and gives an Arrow stream for `lines_in`.

    Its columns are each line's start, its position, and the rest of the line.
    """
    if not entries:
        return b""
    units = dict(map(attrgetter("source", "unit"), entries))
    ranks = {file: rank for rank, file in enumerate(sorted(units, key=natural_key))}
    files = np.array([ranks[entry.source] for entry in entries])
    positions = np.array([entry.position for entry in entries], np.int64)
    order = np.lexsort([positions, files])
    places = ({"source": file, "unit": units[file], "position": 0} for file in ranks)
    heads = pa.array([line_of(place).removesuffix(b"0}\n") for place in places], pa.binary())
    reasons = {reason: with_flags(reason) for reason in {entry.reason for entry in entries}}

    types = {"head": pa.binary(), "position": pa.int64(), "tail": pa.large_binary()}
    schema = pa.schema(types, {"span": json.dumps(span[:2] if span else ("", 0))})
    stream = pa.BufferOutputStream()
    with pa.ipc.new_stream(stream, schema, options=_PACKED) as writer:
        for rows in np.split(order, range(_LINES_AT_ONCE, len(order), _LINES_AT_ONCE)):
            tails = _tails([entries[row] for row in rows.tolist()], reasons)
            writer.write(pa.record_batch([heads.take(files[rows]), positions[rows], tails], schema))
    return bytes(stream.getvalue())


def _tails(entries: list[Reject], reasons: dict[str, str]) -> pa.Array:
    """Encodes what follows each position, with a comma in the place of the opening brace."""
    content, ends = bytearray(), [0]
    for entry in entries:
        content += line_of(fields_after_place(entry, reasons[entry.reason]))
        ends.append(len(content))
    offsets = np.array(ends, np.int64)
    np.frombuffer(content, np.uint8)[offsets[:-1]] = ord(",")
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(content)]
    return pa.Array.from_buffers(pa.large_binary(), len(entries), buffers)


def fields_after_place(entry: Reject, reason: str) -> Entry:
    """Gives the fields of an entry's line from its `reason` on, without those that are None."""
    _, _, _, _, id, step, finding = entry
    fields: Entry = {"reason": reason, "step": step}
    if id is not None:
        fields["id"] = id
    if finding:
        fields["rule"], value, threshold, match = finding
        if value is not None:
            fields["value"] = value
        if threshold is not None:
            fields["threshold"] = threshold
        if match is not None:
            fields["match"] = match
    return fields


def line_of(content: Any) -> bytes:
    """Encodes a line of JSON. NaN and the infinities, which JSON lacks, become null."""
    try:
        return orjson.dumps(content, str, _AS_LINE)
    except orjson.JSONEncodeError:
        return orjson.dumps(_with_escapes(content), str, _AS_LINE)


def _with_escapes(value: Any) -> Any:
    """Encodes what orjson refuses: names that are not UTF-8, and integers beyond 64 bits."""
    if isinstance(value, dict):
        return {str(name): _with_escapes(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_with_escapes, value))
    return orjson.Fragment(json.dumps(value)) if isinstance(value, str | int) else value


def lines_in(file: BinaryIO, lines_before: Callable[[str, int], int]) -> Iterator[Any]:
    """Reads the next stream that `encode_drops` made, and yields buffers of finished lines."""
    with pa.ipc.open_stream(file) as reader:
        before = lines_before(*json.loads(reader.schema.metadata[b"span"]))
        for head, position, tail in (batch.columns for batch in reader):
            parts = [head, pc.add(position, before).cast(pa.string()), tail, pa.scalar(b"")]
            lines = pc.binary_join_element_wise(*(one.cast(tail.type) for one in parts))
            yield Ragged.from_arrow(lines).values
