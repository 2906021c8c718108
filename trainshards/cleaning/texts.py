"""The text by which cleaning judges a record, be that a document or a conversation."""

import itertools
from collections.abc import Iterator
from typing import Any, TypeVar

import pyarrow as pa

from trainshards.core.arrays import contiguous
from trainshards.core.chunk import Chunk
from trainshards.core.columns import find_column
from trainshards.core.errors import JobError
from trainshards.tasks.chat.conversation import SYSTEM, Conversation, Message
from trainshards.tasks.chat.reading.parser import COLUMNS, LABEL, REFERENCE

T = TypeVar("T")


def holds_conversations(chunk: Chunk, column: str = "text") -> bool:
    """Whether the rows are those of `ReadChats`, and no other `column` is to be judged."""
    return column == "text" and set(COLUMNS).issubset(chunk.table.column_names)


def record_texts(chunk: Chunk, column: str = "text", *, with_system: bool = False) -> pa.Array:
    """Gives a string for each record. Raises JobError if one has no text.

    A conversation's text is that of its turns, with a blank line between them. It leaves out the
    list of tools, and system messages unless they are asked for. The rows of a record that has
    several are joined in the same way.
    """
    if holds_conversations(chunk, column):
        rows = [_all_of(one, with_system) for one in conversations_in(chunk.table)]
        texts = pa.array(rows, pa.large_string())
    else:
        if find_column(chunk.table, column).describe() != "string":
            raise JobError(f"Cannot clean by column {column!r}: it does not hold strings.")
        texts = contiguous(chunk.table[column])
    if texts.null_count:
        source = chunk.places.reject(texts.is_null().index(True).as_py(), "").source
        raise JobError(f"Cleaning needs text, and {source} has records that are token ids.")
    if chunk.places.record_ordinals()[-1] + 1 == len(texts):
        return texts
    return pa.array(map("\n\n".join, by_record(chunk, texts.to_pylist())), pa.large_string())


def by_record(chunk: Chunk, values: list[T]) -> Iterator[list[T]]:
    """Takes a value for each of a chunk's rows, and yields those of each record."""
    cuts = [*chunk.places.first_rows().tolist(), len(values)]
    return (values[start:stop] for start, stop in itertools.pairwise(cuts))


def conversations_in(table: pa.Table) -> list[Conversation]:
    """Parses the rows of `ReadChats`, without their tools. `rejected` may be just the last turn."""
    import orjson  # reading shards does not need it

    def cells(name: str) -> list[Any]:
        return table[name].to_pylist() if name in table.column_names else [None] * table.num_rows

    found = []
    columns = map(cells, ("messages", "rejected", LABEL.name, REFERENCE.name))
    for messages, rejected, label, reference in zip(*columns, strict=True):
        other = orjson.loads(rejected or "[]")
        other = other if type(other) is list else [other]
        found.append(Conversation(orjson.loads(messages), [], other, label, reference))
    return found


def text_of(message: Message) -> str:
    """Gives a message's reasoning, content and tool calls, as they read."""
    content = message.get("content")
    if isinstance(content, list):  # a user's step may have made OpenAI's parts of it
        content = "".join(part.get("text", "") for part in content)
    calls = (" ".join(_leaves(one.get("function", one))) for one in message.get("tool_calls") or ())
    return "\n\n".join(filter(None, [message.get("reasoning_content"), content, *calls]))


def _all_of(conversation: Conversation, with_system: bool) -> str:
    messages = (*conversation.messages, *(conversation.rejected or ()))
    texts = (text_of(one) for one in messages if with_system or one["role"] != SYSTEM)
    return "\n\n".join(filter(None, [*texts, conversation.reference]))


def _leaves(value: Any) -> Iterator[str]:
    """Yields the values in a tool call as they read, without JSON's escapes."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    else:
        yield str(value)
