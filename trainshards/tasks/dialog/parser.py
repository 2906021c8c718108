"""Turns of a conversation: Fengshen's `context`, `knowledge` and `target`, or a chat log."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from trainshards.core.errors import BadRecordError
from trainshards.inputs.records.parser import (
    Fields,
    Parser,
    as_text,
    list_field,
    required,
    text_field,
)


@dataclass(frozen=True)
class DialogParser(Parser):
    """A chat's rows look back on `max_turns` turns, since all of a long one would be quadratic."""

    max_turns: int

    @property
    def fields(self) -> Sequence[str]:
        """Fengshen's three fields, and the `messages` of a chat log."""
        return ["context", "knowledge", "target", "messages"]

    @property
    def schema(self) -> pa.Schema:
        """The context is a list of turns, and the knowledge is joined into one text."""
        text = pa.large_string()
        return pa.schema({"context": pa.list_(text), "knowledge": text, "target": text})

    def rows(self, record: Fields, path: str) -> Sequence[tuple[Any, ...]]:
        """A chat gives a row for each assistant reply, with system messages as its knowledge."""
        knowledge = _texts(record.get("knowledge"), "knowledge")
        if record.get("messages") is not None:
            return self._chat_rows(list_field(record, "messages"), knowledge)
        context = _texts(required(record, "context"), "context")
        return [(context, " ".join(knowledge), text_field(record, "target"))]

    def _chat_rows(self, messages: list[Any], knowledge: list[str]) -> list[tuple[Any, ...]]:
        rows, turns, was_assistant = [], list[str](), None
        for message in messages:
            role, text = text_field(message, "role").lower(), _content(message)
            if role in ("system", "developer"):
                knowledge.append(text)
            elif text.strip():  # a call of a tool says nothing
                dropped = max(0, len(turns) - self.max_turns) // 2 * 2  # speakers keep their types
                if role == "assistant" and turns:
                    rows.append((turns[dropped:], " ".join(knowledge), text))
                # Types alternate by turn, so what one side says in a row is one turn.
                turns.append(
                    f"{turns.pop()}\n{text}" if was_assistant == (role == "assistant") else text
                )
                was_assistant = role == "assistant"
        if not rows:
            raise BadRecordError("the chat has no assistant turn that follows another turn")
        return rows


def _texts(value: Any, name: str) -> list[str]:
    items = value if isinstance(value, list) else [] if value is None else [value]
    return [as_text(item, name) for item in items]


def _content(message: Fields) -> str:
    content = "" if message.get("content", 0) is None else required(message, "content")
    if isinstance(content, list):
        return "".join(text_field(part, "text") for part in content)
    return as_text(content, "content")
