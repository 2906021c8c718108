"""Messages in any of the usual spellings, brought to the one that OpenAI's API has."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from trainshards.core.errors import BadRecordError
from trainshards.inputs.records.parser import as_text, field_names
from trainshards.tasks.chat import spellings
from trainshards.tasks.chat.fields import IN_MESSAGE, IN_PART, Record, as_switch, is_empty
from trainshards.tasks.chat.roles import (
    ASSISTANT,
    CALL,
    SYSTEM,
    TOOL,
    USER,
    require_few_enough,
    role_named,
)
from trainshards.tasks.chat.tools import Tool, as_json, calls_from, tools_from

# Has `role` and `content`. It may have `reasoning_content`, `tool_calls`, `weight` (only as 0),
# `name` and `tool_call_id`.
Message = dict[str, Any]

THOUGHT_TAGS = ("<think>", "</think>")  # data sets put them into the answer itself
NOT_TEXT = "the conversation has an image or another part that is not text"
_PLAIN_ROLES = (USER, ASSISTANT, SYSTEM)
_SHARE_GPT_ROLES = ("human", "gpt", "system")
_TEXT_PARTS = ("text", "input_text", "output_text", None)
_PART_TYPE = re.compile(r"^((in|out)put_)?(text|image|audio|video)(_url)?$|^tool_result$")
# The fields of an item that holds a question together with its answer.
_EXCHANGE = (
    (SYSTEM, spellings.SYSTEM),
    (USER, spellings.PROMPT),
    (ASSISTANT, (*spellings.COMPLETION, "answer", "gpt", "bot")),
)


class Conversation(NamedTuple):
    """What one record says.

    Attributes:
        rejected: In a preference pair, the whole of the side that `messages` is preferred to.
        label: Whether the last answer is a good one, if the record says so.
        reference: In a prompt for RL, the answer that a reward compares with. It may be empty.
    """

    messages: list[Message]
    tools: list[Tool]
    rejected: list[Message] | None = None
    label: bool | None = None
    reference: str | None = None

    @property
    def opening(self) -> str:
        """The first question, which its answers and its later turns all share."""
        asked = (message for message in self.messages if message["role"] == USER)
        return str(next(asked, self.messages[0])["content"].strip())

    @property
    def fork(self) -> int:
        """In a pair, the place of the first answer in which the sides may differ."""
        chosen, rejected, place = self.messages, self.rejected or [], 0
        while place < min(len(chosen), len(rejected)) - 1 and chosen[place] == rejected[place]:
            place += 1
        while place and chosen[place]["role"] == TOOL:  # one call had two results
            place -= 1
        return place


def messages_from(values: Sequence[Any], record: Record) -> list[Message]:
    """Tells `record` the tools that it finds, and the fields that it does not use.

    A call that is a message of its own joins the assistant's turn before it.
    """
    require_few_enough(len(values))
    messages: list[Message] = []
    for value in values:
        if type(value) is dict and len(value) == 2:  # most have only a speaker and a text
            if value.get("role") in _PLAIN_ROLES and type(value.get("content")) is str:
                messages.append(value)
                continue
            if value.get("from") in _SHARE_GPT_ROLES and type(value.get("value")) is str:
                messages.append({"role": role_named(value["from"]), "content": value["value"]})
                continue
        for message in _messages_in(value, record):
            if message["role"] != CALL:
                messages.append(message)
            elif messages and messages[-1]["role"] == ASSISTANT:
                messages[-1] = _with_call(messages[-1], message)
            else:
                messages.append(message | {"role": ASSISTANT})
    return messages


def _with_call(answer: Message, call: Message) -> Message:
    joined = call | answer | {"tool_calls": [*answer.get("tool_calls", ()), *call["tool_calls"]]}
    for name in ("content", "reasoning_content"):
        if answer.get(name) and call.get(name):
            joined[name] = f"{answer[name]}\n{call[name]}"
        elif call.get(name):
            joined[name] = call[name]
    return joined


def _messages_in(value: Any, record: Record) -> list[Message]:
    """An item of a list of messages gives several if it holds an exchange, or tools' results."""
    if not isinstance(value, dict):
        raise BadRecordError("a message is not an object with a role and a content")
    fields = record.inner(value, IN_MESSAGE)
    if "replies" in fields:
        raise BadRecordError(
            "the record is a tree of replies, and not one conversation; write each path through "
            "the tree that is to be trained as a list of messages"
        )
    if any(fields.get(name) for name in spellings.MEDIA):
        raise BadRecordError(NOT_TEXT)
    speaker = _first(fields, ("role", "from"))
    if speaker is None and fields.get("type") in ("function_call", "function_call_output"):
        messages = [_response_item(fields, record)]
    elif speaker is None:
        messages = list(_exchange(fields, record))
    else:
        messages = _turn(role_named(as_text(speaker, "role")), fields, record)
    if not messages:
        raise BadRecordError(
            f"a message's 'role' is missing or empty; its fields are: {field_names(value)}"
        )
    if messages[-1]["role"] in (ASSISTANT, CALL):
        if not _is_trained(fields):
            messages[-1]["weight"] = 0
    else:  # other turns are never trained, so only a mark that says otherwise is left over
        for name in fields.keys() & {*spellings.IS_TRAINED, spellings.IS_MASKED}:
            if name == "weight" or as_switch(fields[name]) is (name == spellings.IS_MASKED):
                del fields[name]
    record.leave_all(fields, IN_MESSAGE)
    return messages


def _first(fields: dict[str, Any], names: Sequence[str]) -> Any:
    """Takes out the first of these fields that has a value."""
    for name in names:
        if name in fields and not is_empty(fields[name]):
            return fields.pop(name)
    return None


def _exchange(fields: dict[str, Any], record: Record) -> Iterator[Message]:
    for role, names in _EXCHANGE if not fields.keys().isdisjoint(spellings.PROMPT) else ():
        text = text_of(_first(fields, names), role, record)
        # An empty answer is kept, so that the record is rejected for it.
        if text or (role == ASSISTANT and not fields.keys().isdisjoint(names)):
            yield {"role": role, "content": text}


def _response_item(fields: dict[str, Any], record: Record) -> Message:
    """A call or its result, as OpenAI's Responses API lists them among the messages."""
    call_id = fields.pop("call_id", None)
    if fields.pop("type") == "function_call":
        call = {"id": call_id, **{name: fields.pop(name, None) for name in ("name", "arguments")}}
        return _turn(CALL, {"content": call}, record)[0]
    return _turn(TOOL, {"content": fields.pop("output", None), "tool_call_id": call_id}, record)[0]


def _turn(role: str, fields: dict[str, Any], record: Record) -> list[Message]:
    field = "value" if fields.get("content") is None and "value" in fields else "content"
    content = fields.pop(field, None)
    if content is None:
        content = _first(fields, ("text", "parts"))
    if content is None and role in (USER, SYSTEM):
        raise BadRecordError(f"a message has no {field!r}; its other fields: {field_names(fields)}")
    record.tools += tools_from(_first(fields, spellings.TOOLS))
    message: Message = {"role": role, "content": ""}
    results: list[Message] = []
    if role == CALL and not (isinstance(content, list) and all(map(_is_part, content))):
        message |= _calls_in(content, record)
    elif role == TOOL and _is_data(content):
        message["content"] = as_json(content)
    elif isinstance(content, list):
        results = [one for part in content for one in _add_part(message, part, record)]
    else:
        message["content"] = text_of(content, field, record)
    if role == CALL and not message.get("tool_calls"):
        raise BadRecordError("a tool call is empty")
    if role in (ASSISTANT, CALL):
        if "reasoning_content" not in message and (thought := _first(fields, spellings.REASONING)):
            message["reasoning_content"] = as_text(thought, "reasoning")
        if "tool_calls" not in message and (
            calls := calls_from(_first(fields, spellings.CALLS), record)
        ):
            message["tool_calls"] = calls
    for name in ("name", "tool_call_id"):
        if fields.get(name):
            message[name] = as_text(fields.pop(name), name)
    return results if results and not message["content"] else [*results, message]


def _calls_in(content: Any, record: Record) -> Message:
    """LLaMA-Factory lets a thought come before the JSON. It stays in the text, as in an answer."""
    opening, closing = THOUGHT_TAGS
    if isinstance(content, str) and content.lstrip().startswith(opening) and closing in content:
        thought, _, rest = content.partition(closing)
        return {"content": thought.lstrip() + closing, "tool_calls": calls_from(rest, record)}
    return {"tool_calls": calls_from(content, record)}


def _add_part(message: Message, part: Any, record: Record) -> Iterator[Message]:
    """Adds a part of a content to its message. A tool's result is a message of its own."""
    if not isinstance(part, dict):
        message["content"] += as_text(part, "content")
        return
    fields = record.inner(part, IN_PART)
    kind, is_answer = fields.pop("type", None), message["role"] in (ASSISTANT, CALL)
    if kind in _TEXT_PARTS:
        names = (name for name in ("text", "value", "content") if fields.get(name) is not None)
        if (name := next(names, None)) is None:
            raise BadRecordError(f"{NOT_TEXT}, with the fields: {field_names(fields)}")
        message["content"] += as_text(fields.pop(name), name)
    elif kind in ("thinking", "reasoning") and is_answer:
        if thought := _first(fields, (kind, "text", "value")):
            earlier = message.get("reasoning_content", "")
            message["reasoning_content"] = earlier + as_text(thought, kind)
    elif kind in ("tool_use", "tool_call") and is_answer:
        own = ("id", "name", "input", "arguments", "function")
        call = fields.pop("value", None) or {n: fields.pop(n) for n in own if n in fields}
        message["tool_calls"] = [*message.get("tool_calls", ()), *calls_from(call, record)]
    elif kind == "tool_result" and not is_answer:
        call_id = {"tool_call_id": fields.pop("tool_use_id", None)}
        yield from _turn(TOOL, {"content": fields.pop("content", None)} | call_id, record)
        if not fields.get("is_error"):
            fields.pop("is_error", None)
    elif kind == "tools":
        record.tools += tools_from(fields.pop("value", None))
    elif _PART_TYPE.search(str(kind)) and kind != "tool_result":
        raise BadRecordError(NOT_TEXT)
    else:
        raise BadRecordError(f"{NOT_TEXT}: a {message['role']}'s part of type {str(kind)[:40]!r}")
    record.leave_all(fields, IN_PART)


def _is_trained(fields: dict[str, Any]) -> bool:
    """Takes out an answer's marks. Any one of them can turn its training off."""
    is_on = True
    for name in fields.keys() & {*spellings.IS_TRAINED, spellings.IS_MASKED}:
        if is_empty(value := fields.pop(name)):
            continue
        if (switch := as_switch(value)) is None:
            raise BadRecordError(f"a message's {name} is neither 0 nor 1")
        is_on &= switch != (name == spellings.IS_MASKED)
    return is_on


def _is_data(content: Any) -> bool:
    """Whether a tool's result is a value of its own, and neither text nor a list of parts."""
    if isinstance(content, list):
        return not content or not all(map(_is_part, content))
    return isinstance(content, dict | bool)


def _is_part(value: Any) -> bool:
    return isinstance(value, dict) and bool(_PART_TYPE.search(str(value.get("type"))))


def text_of(content: Any, field: str, record: Record) -> str:
    """Takes text, a number, null, or a list of text parts."""
    if content is None or content != content:
        return ""
    if type(content) in (int, float):
        return str(content)
    if not isinstance(content, list):
        return as_text(content, field)
    if len(content) > 1 and not any(isinstance(part, dict) for part in content):
        raise BadRecordError(
            f"field {field!r} is a list of texts; a path such as {field}.0 takes one"
        )
    message = {"role": USER, "content": ""}
    if [one for part in content for one in _add_part(message, part, record)]:
        raise BadRecordError(NOT_TEXT)
    return message["content"]


def is_trained(message: Message) -> bool:
    """Whether it is an assistant's turn whose training is not turned off."""
    return message["role"] == ASSISTANT and "weight" not in message


def parted_thought(answer: Message) -> tuple[str, Message]:
    """The reasoning that an answer has in a field or between tags, and the answer without it."""
    opening, closing = THOUGHT_TAGS
    bare = {n: v for n, v in answer.items() if n not in ("reasoning_content", "thinking")}
    if "reasoning_content" in answer:
        return answer["reasoning_content"].strip(), bare
    thought, found, rest = (answer.get("content") or "").partition(closing)
    if not found or opening in thought.lstrip()[1:]:  # tags in the middle are no reasoning
        return "", answer
    return thought.strip().removeprefix(opening).strip(), bare | {"content": rest.lstrip("\n")}


def check(conversation: Conversation) -> None:
    """Raises BadRecordError if it would teach nothing, or an empty answer."""
    messages, rejected = conversation.messages, conversation.rejected
    if conversation.reference is not None:
        if not messages or messages[-1]["role"] != USER or not messages[-1]["content"].strip():
            raise BadRecordError("the prompt does not end with a question of the user's")
        return
    answers = [message for message in messages if message["role"] == ASSISTANT]
    if not answers:
        raise BadRecordError("the conversation has no assistant turn")
    if conversation.label is not None and not is_trained(messages[-1]):
        raise BadRecordError("the conversation has a label, and does not end with a trained answer")
    if rejected is not None:
        _check_pair(messages, rejected, conversation.fork)
        answers += (message for message in rejected if message["role"] == ASSISTANT)
    if not (trained := [answer for answer in answers if "weight" not in answer]):
        raise BadRecordError("every assistant turn has the weight 0, so nothing is trained")
    for answer in trained:
        said = answer["content"].strip()
        is_only_a_thought = said.endswith(THOUGHT_TAGS[1]) and said.startswith(THOUGHT_TAGS[0])
        if (not said or is_only_a_thought) and "tool_calls" not in answer:
            raise BadRecordError("an answer is empty")


def _check_pair(chosen: list[Message], rejected: list[Message], fork: int) -> None:
    """After the fork, each side may call tools and then gives its answer."""
    if chosen == rejected:
        raise BadRecordError("the two sides of the pair are equal")
    for side in (chosen, rejected):
        if not side or side[-1]["role"] != ASSISTANT:
            raise BadRecordError("a side of the pair does not end with an assistant turn")
        if not is_trained(side[-1]):
            raise BadRecordError("an answer of the pair has the weight 0")
        if not all(step["role"] == TOOL or "tool_calls" in step for step in side[fork:-1]):
            raise BadRecordError("the two sides of the pair differ before their final answers")
