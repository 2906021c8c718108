"""Messages in any of the usual spellings, brought to the one that OpenAI's API has."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from trainshards.core.errors import BadRecordError
from trainshards.inputs.records.parser import as_text, text_field
from trainshards.tasks.chat.roles import (
    ASSISTANT,
    CALL,
    SYSTEM,
    TOOL,
    USER,
    require_few_enough,
    role_named,
)
from trainshards.tasks.chat.tools import Tool, as_json, calls_from

# Has `role` and `content`. It may have `reasoning_content`, `tool_calls`, `weight` (only as 0),
# `name` and `tool_call_id`.
Message = dict[str, Any]

THOUGHT_TAGS = ("<think>", "</think>")  # data sets put them into the answer itself
NOT_TEXT = "the conversation has an image or another part that is not text"
_PLAIN_ROLES = (USER, ASSISTANT, SYSTEM)
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_TEXT_PARTS = ("text", "input_text", "output_text", None)
_PART_TYPE = re.compile(r"^((in|out)put_)?(text|image|audio|video)(_url)?$")


class Conversation(NamedTuple):
    """In a preference pair, the last message is the chosen answer, and `rejected` the other."""

    messages: list[Message]
    tools: list[Tool]
    rejected: Message | None = None


def messages_from(values: Sequence[Any]) -> list[Message]:
    """A call that is a message of its own joins the assistant's turn before it."""
    require_few_enough(len(values))
    messages: list[Message] = []
    for value in values:
        if (
            type(value) is dict
            and len(value) == 2
            and value.get("role") in _PLAIN_ROLES
            and type(value.get("content")) is str
        ):  # as most are
            messages.append(value)
        elif (message := _message(value))["role"] != CALL:
            messages.append(message)
        elif messages and messages[-1]["role"] == ASSISTANT:
            calls = [*messages[-1].get("tool_calls", ()), *message["tool_calls"]]
            messages[-1] = message | messages[-1] | {"tool_calls": calls}
        else:
            messages.append(message | {"role": ASSISTANT})
    return messages


def _message(value: Any) -> Message:
    if not isinstance(value, dict):
        raise BadRecordError("a message is not an object with a role and a content")
    is_share_gpt = value.get("from") and not value.get("role")
    role = role_named(text_field(value, "from" if is_share_gpt else "role"))
    field = "value" if is_share_gpt else "content"
    if value.get("images") or value.get("audio"):
        raise BadRecordError(NOT_TEXT)
    message = {"role": role, **_said(role, value, field)}
    if not message["content"] and value.get(field) is None and role in (USER, SYSTEM):
        raise BadRecordError(f"a message has no {field!r}")
    if (weight := value.get("weight")) not in (None, 0, 1):
        raise BadRecordError("a message's weight is neither 0 nor 1")
    if weight == 0 and role in (ASSISTANT, CALL):
        message["weight"] = 0
    return message | {n: as_text(value[n], n) for n in ("name", "tool_call_id") if value.get(n)}


def _said(role: str, value: dict[str, Any], field: str) -> Message:
    content = value.get(field)
    if role == CALL:
        if not (calls := calls_from(content)):
            raise BadRecordError("a tool call is empty")
        return {"content": "", "tool_calls": calls}
    if role == TOOL and _is_data(content):
        return {"content": as_json(content)}
    said: Message = {"content": text_of(content, field)}
    if role == ASSISTANT:
        if name := next((name for name in _REASONING_FIELDS if value.get(name)), None):
            said["reasoning_content"] = as_text(value[name], name)
        if calls := calls_from(value.get("tool_calls") or value.get("function_call")):
            said["tool_calls"] = calls
    return said


def _is_data(content: Any) -> bool:
    """Whether a tool's result is a value of its own, and neither text nor a list of parts."""
    if isinstance(content, list):
        return not content or not all(map(_is_part, content))
    return isinstance(content, dict | bool)


def _is_part(value: Any) -> bool:
    return isinstance(value, dict) and bool(_PART_TYPE.search(str(value.get("type"))))


def text_of(content: Any, field: str) -> str:
    """Takes text, a number, null, or a list of text parts."""
    if content is None:
        return ""
    if type(content) in (int, float) and content == content:  # NaN is pandas' empty cell
        return str(content)
    if isinstance(content, list):
        return "".join(_text_part(part, field) for part in content)
    return as_text(content, field)


def _text_part(part: Any, field: str) -> str:
    if not isinstance(part, dict):
        return as_text(part, field)
    if part.get("type") not in _TEXT_PARTS or part.get("text") is None:
        raise BadRecordError(NOT_TEXT)
    return as_text(part["text"], "text")


def is_trained(message: Message) -> bool:
    """Whether it is an assistant's turn whose training is not turned off."""
    return message["role"] == ASSISTANT and "weight" not in message


def check(conversation: Conversation) -> None:
    """Raises BadRecordError if it would teach nothing, or an empty answer."""
    messages, _, rejected = conversation
    answers = [message for message in messages if message["role"] == ASSISTANT]
    if not answers:
        raise BadRecordError("the conversation has no assistant turn")
    if rejected is not None:
        if rejected["role"] != ASSISTANT or messages[-1]["role"] != ASSISTANT:
            raise BadRecordError("a side of the pair does not end with an assistant turn")
        if rejected == messages[-1]:
            raise BadRecordError("the two sides of the pair are equal")
        if not (is_trained(rejected) and is_trained(messages[-1])):
            raise BadRecordError("an answer of the pair has the weight 0")
        answers.append(rejected)
    if not (trained := [answer for answer in answers if "weight" not in answer]):
        raise BadRecordError("every assistant turn has the weight 0, so nothing is trained")
    for answer in trained:
        said = answer["content"].strip()
        is_only_a_thought = said.endswith(THOUGHT_TAGS[1]) and said.startswith(THOUGHT_TAGS[0])
        if (not said or is_only_a_thought) and "tool_calls" not in answer:
            raise BadRecordError("an answer is empty")
