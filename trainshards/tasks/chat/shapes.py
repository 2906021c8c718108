"""Tells a record's shape by its fields, and finds its conversation."""

import json
import re
from contextlib import suppress
from typing import Any

from trainshards.core.errors import BadRecordError
from trainshards.inputs.records.parser import Fields, field_names, required
from trainshards.tasks.chat.messages import (
    NOT_TEXT,
    Conversation,
    Message,
    messages_from,
    text_of,
)
from trainshards.tasks.chat.options import ChatInputOptions
from trainshards.tasks.chat.roles import ASSISTANT, SYSTEM, TOOL, USER
from trainshards.tasks.chat.tools import tools_from

_LISTS = ("messages", "conversations", "conversation")
_SIDES = ("chosen", "rejected")
_MEDIA = ("images", "image", "videos", "video", "audios", "audio")
LIST_FIELDS = (*_LISTS, *_MEDIA, "history", "tools", "functions")
TURN_FIELDS = (*_SIDES, "prompt", "completion")  # each holds text, a message or several
FIELDS = (*LIST_FIELDS, *TURN_FIELDS, "instruction", "input", "output", "system")
_SPEAKER = re.compile(r"\n\n(Human|Assistant): ?")


def conversation_in(record: Fields, options: ChatInputOptions) -> Conversation:
    """Raises BadRecordError if it has none of the known shapes."""
    if not record.keys().isdisjoint(_MEDIA) and any(map(record.get, _MEDIA)):
        raise BadRecordError(NOT_TEXT)
    rejected = None
    if not options.completion_field and (record.get("chosen") or record.get("rejected")):
        messages, rejected = _pair(record, options)
    else:
        messages = _whole(record, options)
    if not (messages and messages[0]["role"] == SYSTEM):
        system = text_of(record.get("system"), "system") or options.system
        messages = [{"role": SYSTEM, "content": system}, *messages] if system else messages
    tools = record.get("tools") or record.get("functions")
    return Conversation(messages, tools_from(tools) if tools else [], rejected)


def _whole(record: Fields, options: ChatInputOptions) -> list[Message]:
    is_named = options.prompt_field or options.completion_field
    answer = options.completion_field or ("output" if "output" in record else "completion")
    if not is_named and (name := _list_field(record)):
        messages = messages_from(_as_list(record[name], name))
        if record.get(answer) and messages and messages[-1]["role"] != ASSISTANT:
            return _joined(messages, _turns(record[answer], answer, ASSISTANT))
        return messages
    if not is_named and "instruction" in record and answer not in record:
        answer = "output"
    if (prompt := _prompt(record, options)) is None:
        _require_a_prompt(record, options)
    required(record, answer, "completion_field")
    return _joined(prompt or [], _turns(record[answer], answer, ASSISTANT))


def _pair(record: Fields, options: ChatInputOptions) -> tuple[list[Message], Message]:
    chosen, rejected = (_turns(required(record, side), side, ASSISTANT) for side in _SIDES)
    prompt = _prompt(record, options)
    if prompt is None and chosen[0]["role"] == ASSISTANT:
        _require_a_prompt(record, options)
    if prompt and prompt[-1:] in (chosen, rejected):  # `messages` may be a whole side
        prompt = prompt[:-1]
    chosen, rejected = _joined(prompt or [], chosen), _joined(prompt or [], rejected)
    if chosen[:-1] != rejected[:-1]:
        raise BadRecordError("the two sides of the pair differ before their final answers")
    return chosen, rejected[-1]


def _list_field(record: Fields) -> str | None:
    return next((name for name in _LISTS if record.get(name) not in (None, "")), None)


def _prompt(record: Fields, options: ChatInputOptions) -> list[Message] | None:
    """All that comes before the answer, or None if no field has that."""
    name = options.prompt_field
    if name:
        required(record, name, "prompt_field")
    elif record.get("prompt"):
        name = "prompt"
    elif name := _list_field(record):
        return messages_from(_as_list(record[name], name))
    elif record.get("instruction") or record.get("input"):
        parts = (text_of(record.get(name), name) for name in ("instruction", "input"))
        return [*_history(record), {"role": USER, "content": "\n".join(filter(None, parts))}]
    else:
        return None
    turns = _turns(record[name], name, USER)
    if len(turns) == 1 and not turns[0]["content"].strip():
        raise BadRecordError(f"the prompt in {name!r} is empty")
    return [*_history(record), *turns]


def _require_a_prompt(record: Fields, options: ChatInputOptions) -> None:
    if empty := [name for name in (*_LISTS, "prompt", "instruction") if name in record]:
        raise BadRecordError(f"field {empty[0]!r} is empty")
    names = field_names(record)
    is_answered = options.completion_field or "chosen" in record
    wanted = "`prompt_field`" if is_answered else "`prompt_field` and `completion_field`"
    raise BadRecordError(f"the record has no known shape; set {wanted} among its fields: {names}")


def _history(record: Fields) -> list[Message]:
    """Alpaca's list of earlier questions and answers."""
    messages = []
    for exchange in _as_list(record.get("history") or [], "history"):
        if not isinstance(exchange, list | tuple) or len(exchange) != 2:
            raise BadRecordError("'history' is not a list of [question, answer]")
        for role, text in zip((USER, ASSISTANT), exchange, strict=True):
            messages.append({"role": role, "content": text_of(text, "history")})
    return messages


def _turns(value: Any, name: str, role: str) -> list[Message]:
    """A field that holds messages, one message, or the text of one with this role."""
    if isinstance(value, str) and _SPEAKER.match(value):  # a transcript, as in Anthropic's HH-RLHF
        parts = _SPEAKER.split(value)[1:]
        value = [{"role": r, "content": t} for r, t in zip(parts[::2], parts[1::2], strict=True)]
        if role == USER and not value[-1]["content"]:  # the cue for the answer
            value.pop()
    values = [value] if isinstance(value, dict) else value
    first = values[0] if isinstance(values, list) and values else None
    if isinstance(first, dict) and ("role" in first or "from" in first):
        return messages_from(values)
    return [{"role": role, "content": text_of(value, name)}]


def _joined(prompt: list[Message], rest: list[Message]) -> list[Message]:
    """`rest` goes on from the prompt, or is the whole conversation and repeats it."""
    first = rest[0]["role"]
    is_answered = bool(prompt) and prompt[-1]["role"] == ASSISTANT
    opening = [message for message in prompt if message["role"] != SYSTEM][:1]
    if first in (ASSISTANT, TOOL) or (is_answered and first == USER and rest[:1] != opening):
        return [*prompt, *rest]
    asked, repeated = (
        [m["content"].strip() for m in one if m["role"] == USER] for one in (prompt, rest)
    )
    # Some data sets give the prompt as one transcript, or only a part of it.
    if not asked or any(one and (one in asked[-1] or asked[-1] in one) for one in repeated):
        return [*(m for m in prompt[:1] if m["role"] == SYSTEM and first != SYSTEM), *rest]
    raise BadRecordError("the answer's field holds a conversation of its own, without the prompt")


def _as_list(value: Any, name: str) -> list[Any]:
    """Some data sets hold each list as JSON text."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if not isinstance(value, list):
        raise BadRecordError(f"field {name!r} is not a list")
    return value
