"""The text by which cleaning judges a record, be that a document or a conversation."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from trainshards.core.arrays import contiguous
from trainshards.core.chunk import Chunk
from trainshards.core.columns import find_column
from trainshards.core.errors import JobError
from trainshards.tasks.chat.conversation import SYSTEM
from trainshards.tasks.chat.reading.parser import COLUMNS, REFERENCE


def holds_conversations(chunk: Chunk) -> bool:
    """Whether the rows are those of `ReadChats`."""
    return set(COLUMNS).issubset(chunk.table.column_names)


def record_texts(chunk: Chunk, column: str = "text", *, with_system: bool = False) -> pa.Array:
    """Gives a string for each record. Raises JobError if one has no text.

    A conversation's text is that of its turns, with a blank line between them. It leaves out the
    list of tools, and system messages unless they are asked for. The rows of a record that has
    several are joined in the same way.
    """
    if holds_conversations(chunk):
        texts = pa.array(_conversations(chunk.table, with_system), pa.large_string())
    else:
        if find_column(chunk.table, column).describe() != "string":
            raise JobError(f"Cannot clean by column {column!r}: it does not hold strings.")
        texts = contiguous(chunk.table[column])
    if texts.null_count:
        source = chunk.places.reject(texts.is_null().index(True).as_py(), "").source
        raise JobError(f"Cleaning needs text, and {source} has records that are token ids.")
    records = chunk.places.record_ordinals()
    if records[-1] + 1 == len(records):
        return texts
    rows = texts.to_pylist()
    cuts = itertools.pairwise(np.searchsorted(records, np.arange(records[-1] + 2)).tolist())
    return pa.array(["\n\n".join(rows[start:stop]) for start, stop in cuts], pa.large_string())


def _conversations(table: pa.Table, with_system: bool) -> list[str]:
    import orjson  # reading shards does not need it

    has_references = REFERENCE.name in table.column_names
    references = table[REFERENCE.name].to_pylist() if has_references else [""] * table.num_rows
    sides = (table[name].to_pylist() for name in ("messages", "rejected"))
    texts = []
    for chosen, rejected, reference in zip(*sides, references, strict=True):
        other = orjson.loads(rejected or "[]")
        messages = orjson.loads(chosen) + (other if type(other) is list else [other])
        turns = (one for one in messages if with_system or one["role"] != SYSTEM)
        parts = [*itertools.chain.from_iterable(map(_parts, turns)), reference]
        texts.append("\n\n".join(filter(None, parts)))
    return texts


def _parts(message: dict[str, Any]) -> Iterator[str | None]:
    yield message.get("reasoning_content")
    yield message.get("content")
    for call in message.get("tool_calls", ()):
        yield " ".join(_leaves(call.get("function", call)))


def _leaves(value: Any) -> Iterator[str]:
    """Yields the values in a tool call as they read, without JSON's escapes."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    else:
        yield str(value)
