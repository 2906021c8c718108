"""Conversations of made-up texts, each of which can be found again in a template's output."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from trainshards.tasks.chat.messages import Message
from trainshards.tasks.chat.roles import ASSISTANT
from trainshards.tasks.chat.tools import Tool

CONTENT, REASONING, CALL_NAME, ARGUMENT, TOOL_NAME = "c", "r", "f", "a", "t"
# Letters and digits pass any escaping unchanged.
MARK = re.compile(r"Qz7([crfat])(\d+)n(\d+)zQ")


class Turn(NamedTuple):
    """A message without its texts."""

    role: str
    has_content: bool = True
    has_reasoning: bool = False
    calls: int = 0
    is_trained: bool = True

    @classmethod
    def of(cls, message: Message) -> "Turn":
        """Only an assistant may say nothing."""
        return cls(
            message["role"],
            message["role"] != ASSISTANT or bool(message["content"].strip()),
            "reasoning_content" in message,
            len(message.get("tool_calls", ())),
            "weight" not in message,
        )


def mark(kind: str, message: int, call: int = 0) -> str:
    """The text that stands for one part of a message."""
    return f"Qz7{kind}{message}n{call}zQ"


def stand_ins(turns: Sequence[Turn]) -> list[Message]:
    """A message for each turn, in OpenAI's form."""
    return [_message(turn, index) for index, turn in enumerate(turns)]


def _message(turn: Turn, index: int) -> Message:
    message: Message = {"role": turn.role, "content": ""}
    if turn.has_content:
        message["content"] = mark(CONTENT, index)
    if turn.has_reasoning:
        message["reasoning_content"] = mark(REASONING, index)
    if turn.calls:
        message["tool_calls"] = [_call(index, number) for number in range(turn.calls)]
    if turn.role == "tool":
        message |= {"name": "look", "tool_call_id": "call00000"}
    return message if turn.is_trained else message | {"weight": 0}


def _call(index: int, number: int) -> Tool:
    arguments = f'{{"key": "{mark(ARGUMENT, index, number)}"}}'
    function = {"name": mark(CALL_NAME, index, number), "arguments": arguments}
    return {"id": "call00000", "type": "function", "function": function}


_KEY = {"type": "string", "description": "A key."}
_PARAMETERS = {"type": "object", "properties": {"key": _KEY}, "required": ["key"]}
_FUNCTION = {"name": mark(TOOL_NAME, 0), "description": "A tool.", "parameters": _PARAMETERS}
TOOLS: list[Tool] = [{"type": "function", "function": _FUNCTION}]
