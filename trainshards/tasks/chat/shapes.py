"""Tells a record's shape by its fields, and finds its conversation."""

import json
import re
from contextlib import suppress
from typing import Any

from trainshards.core.errors import BadRecordError
from trainshards.inputs.records.parser import field_names
from trainshards.tasks.chat import spellings
from trainshards.tasks.chat.fields import Record, as_switch, is_empty
from trainshards.tasks.chat.messages import (
    NOT_TEXT,
    Conversation,
    Message,
    messages_from,
    parted_thought,
    text_of,
)
from trainshards.tasks.chat.options import ChatInputOptions
from trainshards.tasks.chat.roles import ASSISTANT, SYSTEM, TOOL, USER
from trainshards.tasks.chat.tools import as_json, calls_from, tools_from

_SPEAKER = re.compile(r"\n\n(Human|Assistant): ?")
_ANSWERS = (*spellings.COMPLETION, *spellings.REFERENCE)
_REFERENCES = (*spellings.GROUND_TRUTH, *reversed(spellings.REFERENCE), *spellings.COMPLETION)
_VERDICTS = {
    **dict.fromkeys(("good", "desirable", "positive", "correct", "thumbs_up"), True),
    **dict.fromkeys(("bad", "undesirable", "negative", "incorrect", "thumbs_down", "-1"), False),
}
_SIDES = (*spellings.CHOSEN, *spellings.REJECTED)


def conversation_in(record: Record, options: ChatInputOptions) -> Conversation:
    """Takes from `record` the fields that it uses. Raises BadRecordError if it has no shape."""
    if record.find(spellings.MEDIA):
        raise BadRecordError(NOT_TEXT)
    known = tuple(record.fields)
    is_pair = not options.completion_field and record.find(_SIDES)
    if is_pair and "preferred_output" in record.fields:  # OpenAI has the prompt in an object
        record.fields |= _conversation_object(record, "input")
    prompt, is_text = _prompt(record, options, prefers_messages=not is_pair)
    if prompt is None and not is_pair:
        raise _no_prompt(record, options, known)
    rejected = reference = None
    if is_pair:
        messages, rejected = _pair(record, options, prompt, known)
    elif _is_for_rl(record, options, prompt or [], is_text):
        messages, reference = _with_reference(record, prompt or [])
    else:
        messages = _with_answer(record, options, prompt or [], is_text, known)
        _add_reasoning(record, messages)
    if system := _system(record, options, messages):
        messages, rejected = [system, *messages], rejected and [system, *rejected]
    tools = record.tools
    if name := record.find(spellings.TOOLS):
        tools = [*tools_from(record.take(name)), *tools]
    if record.tools:  # each message or side may repeat them
        tools = list({as_json(tool): tool for tool in tools}.values())
    label = None if is_pair else _label(record)
    return Conversation(messages, tools, rejected, label, reference)


def _prompt(
    record: Record, options: ChatInputOptions, prefers_messages: bool
) -> tuple[list[Message] | None, bool]:
    """All that comes before the answer, or None, and whether that was one plain text."""
    lists = None if options.prompt_field else record.find(spellings.MESSAGES)
    if lists is None and not options.prompt_field and record.fields.get("messages") == []:
        lists = "messages" if not record.find(spellings.PROMPT) else None
    if lists and (prefers_messages or not record.find(["prompt"])):
        return messages_from(_as_list(record.take(lists), record.name_of(lists)), record), False
    name = "prompt" if options.prompt_field else record.find(spellings.PROMPT)
    if name is None:
        return None, False
    value = record.take(name)
    turns = _turns(value, record.name_of(name), USER, record)
    if len(turns) == 1 and not turns[0]["content"].strip():
        raise BadRecordError(f"the prompt in {record.name_of(name)!r} is empty")
    is_text = len(turns) == 1 and not isinstance(value, list | dict)
    for more in spellings.CONTEXT if is_text else ():
        if record.find([more]) and not isinstance(record.fields[more], dict):
            context, asked = _context(record, more), turns[0]["content"]
            if name == "instruction" or context.strip() not in asked:
                turns[0]["content"] = f"{asked}\n{context}"
    return [*_history(record), *turns], is_text


def _context(record: Record, name: str) -> str:
    value = record.take(name)
    if isinstance(value, list) and all(isinstance(passage, str) for passage in value):
        return "\n".join(value)
    return text_of(value, record.name_of(name), record)


def _no_prompt(record: Record, options: ChatInputOptions, known: tuple[str, ...]) -> BadRecordError:
    if empty := [name for name in (*spellings.MESSAGES, *spellings.PROMPT) if name in known]:
        return BadRecordError(f"field {record.name_of(empty[0])!r} is empty")
    is_answered = not {*_ANSWERS, *_SIDES}.isdisjoint(known) or options.task == "rl"
    wanted = "`prompt_field`" if is_answered else "`prompt_field` and `completion_field`"
    names = field_names(map(record.name_of, known))
    return BadRecordError(f"the record has no known shape; set {wanted} among its fields: {names}")


def _with_answer(
    record: Record,
    options: ChatInputOptions,
    prompt: list[Message],
    is_text: bool,
    known: tuple[str, ...],
) -> list[Message]:
    is_open = is_text or (prompt and prompt[-1]["role"] != ASSISTANT)
    if is_open and record.find(spellings.CALLS):
        said = text_of(record.take(record.find(_ANSWERS)), "completion", record)
        calls = calls_from(record.take(record.find(spellings.CALLS)), record)
        return [
            *prompt,
            {"role": ASSISTANT, "content": said, **({"tool_calls": calls} if calls else {})},
        ]
    if options.completion_field:
        name: str | None = "completion"
    elif is_open:
        name = record.find(_ANSWERS) or next((one for one in _ANSWERS if one in known), None)
    else:  # after an answer, only further messages go on with the conversation
        name = "completion" if isinstance(record.fields.get("completion"), list) else None
    if name is None and is_text:
        raise BadRecordError(
            "the record has no field 'completion'; set `completion_field`, or `chosen_field` and "
            f"`rejected_field`, or `task=rl`. Its fields: {field_names(map(record.name_of, known))}"
        )
    if name == "solution":
        record.spared.append("answer")  # which is its bare result
    if name is None or (not is_text and is_empty(record.fields[name])):
        return prompt
    return _joined(prompt, _turns(record.take(name), record.name_of(name), ASSISTANT, record))


def _add_reasoning(record: Record, messages: list[Message]) -> None:
    """Reasoning beside the messages belongs to the last answer, unless that has its own."""
    name = record.find(spellings.REASONING)
    if not (name and messages and isinstance(record.fields[name], str)):
        return
    answer, thought = messages[-1], record.fields[name].strip()
    has_one = bool(parted_thought(answer)[0]) or thought in answer["content"]
    is_setting = thought.isascii() and thought.isalpha()  # such as "on", "off" or "high"
    if answer["role"] == ASSISTANT and not (has_one or is_setting):
        messages[-1] = answer | {"reasoning_content": record.take(name)}


def _is_for_rl(
    record: Record, options: ChatInputOptions, prompt: list[Message], is_text: bool
) -> bool:
    """Trainers for RL keep a bare result, such as "4", beside messages. It is no reply to learn."""
    if options.task or options.completion_field:
        return options.task == "rl"
    if not prompt or prompt[-1]["role"] == ASSISTANT or record.find(spellings.COMPLETION):
        return False
    has_reference = bool(record.find(spellings.REFERENCE))
    if record.find(spellings.GROUND_TRUTH):
        return not (is_text and has_reference)
    return has_reference and not is_text


def _with_reference(record: Record, prompt: list[Message]) -> tuple[list[Message], str]:
    """A conversation's last answer serves as the reference, if no field has one."""
    if isinstance(record.fields.get("reward_model"), dict):
        name = record.reach("reward_model.ground_truth")
    elif record.is_renamed("completion"):
        name = "completion"
    else:
        name = record.find(_REFERENCES)
    value = record.take(name)
    record.spared += (*_ANSWERS, *_SIDES, "message.content")  # no answer is trained
    if _are_messages(value):
        value = messages_from(value, record)[-1]["content"]
    if prompt and prompt[-1]["role"] == ASSISTANT:
        *prompt, answer = prompt
        if name and answer["content"] != value:
            record.leave("message.content", answer["content"])
        value = value if name else answer["content"]
    if is_empty(value):
        if name or not record.fields.keys().isdisjoint(_REFERENCES):
            raise BadRecordError("the reference answer is empty")
        return prompt, ""
    is_plain = isinstance(value, str | bytes) or type(value) in (int, float)
    return prompt, text_of(value, str(name), record) if is_plain else as_json(value)


def _pair(
    record: Record, options: ChatInputOptions, prompt: list[Message] | None, known: tuple[str, ...]
) -> tuple[list[Message], list[Message]]:
    is_answered = bool(prompt) and prompt is not None and prompt[-1]["role"] == ASSISTANT
    # ms-swift has only a rejected answer, beside a conversation or an answer of any shape.
    has_chosen = not record.fields.keys().isdisjoint(spellings.CHOSEN)
    if is_answered and not has_chosen:
        assert prompt
        prompt, chosen = prompt[:-1], prompt[-1:]
    else:
        names = spellings.CHOSEN if has_chosen else _ANSWERS
        chosen = _side(record, names, "chosen", prompt is None)
    rejected = _side(record, spellings.REJECTED, "rejected", prompt is None)
    if prompt is None and chosen[0]["role"] == ASSISTANT:
        raise _no_prompt(record, options, known)
    for side in (chosen, rejected):
        if prompt and prompt[-len(side) :] == side and side[0]["role"] == ASSISTANT:
            prompt = prompt[: -len(side)]  # `messages` is a whole side
    sides = _joined(prompt or [], chosen), _joined(prompt or [], rejected)
    if name := record.find(spellings.MESSAGES):  # beside `prompt`, it usually repeats a side
        own = messages_from(_as_list(record.fields[name], name), Record({}, {}, ()))
        if any(side[: len(own)] == own for side in sides):
            record.take(name)
    return sides


def _side(record: Record, names: tuple[str, ...], side: str, is_whole: bool) -> list[Message]:
    """A side that must hold the whole conversation may be JSON text. An answer never is."""
    name = record.find(names) or next((one for one in names if one in record.fields), None)
    if name is None:
        raise BadRecordError(f"the pair has no field {side!r}; set `{side}_field`")
    if record.fields[name] is None:
        raise BadRecordError(f"field {record.name_of(name)!r} is null")
    may_be_object = is_whole or isinstance(record.fields[name], dict)
    if may_be_object and (fields := _conversation_object(record, name)):
        messages = messages_from(_as_list(fields.pop("messages"), name), record)
        record.tools += tools_from(fields.pop("tools", None))
        record.leave_all(fields, f"{record.name_of(name)}.")
        if messages:
            return messages
    return _turns(record.take(name), record.name_of(name), ASSISTANT, record)


def _conversation_object(record: Record, name: str) -> dict[str, Any]:
    """Takes a field that holds messages, or an object with them, also as JSON text."""
    value = record.fields.get(name)
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
            value = {"messages": value} if _are_messages(value) else value
    if not (isinstance(value, dict) and "messages" in value):
        return {}
    record.take(name)
    return dict(value)


def _system(record: Record, options: ChatInputOptions, messages: list[Message]) -> Message | None:
    """The one to put before messages that have none."""
    if messages and messages[0]["role"] == SYSTEM:
        return None
    name = record.find(spellings.SYSTEM)
    text = text_of(record.take(name), name, record) if name else options.system
    return {"role": SYSTEM, "content": text} if text else None


def _label(record: Record) -> bool | None:
    """A `label` of 0 or 1 may as well be a class, so it is left for the user to name."""
    if (name := record.find(spellings.LABEL)) is None:
        return None
    value = record.fields[name]
    if name == "label" and str(value).strip().lower() not in ("true", "false"):
        return None
    record.take(name)
    if name != spellings.IS_BAD and str(value).strip().lower() in _VERDICTS:
        return _VERDICTS[str(value).strip().lower()]
    if (switch := as_switch(value)) is None:
        raise BadRecordError(f"field {record.name_of(name)!r} is neither true nor false")
    return switch != (name == spellings.IS_BAD)


def _history(record: Record) -> list[Message]:
    """Alpaca's list of earlier questions and answers."""
    messages = []
    for exchange in _as_list(record.take(record.find(["history"])) or [], "history"):
        if isinstance(exchange, dict):
            messages += messages_from([exchange], record)
            continue
        if not isinstance(exchange, list | tuple) or len(exchange) != 2:
            raise BadRecordError("'history' is not a list of [question, answer]")
        for role, text in zip((USER, ASSISTANT), exchange, strict=True):
            messages.append({"role": role, "content": text_of(text, "history", record)})
    return messages


def _turns(value: Any, name: str, role: str, record: Record) -> list[Message]:
    """A field that holds messages, one message, or the text of one with this role."""
    if isinstance(value, str) and _SPEAKER.match(value):  # a transcript, as in Anthropic's HH-RLHF
        parts = _SPEAKER.split(value)[1:]
        value = [{"role": r, "content": t} for r, t in zip(parts[::2], parts[1::2], strict=True)]
        if role == USER and not value[-1]["content"]:  # the cue for the answer
            value.pop()
    values = [value] if isinstance(value, dict) else value
    if _are_messages(values):
        return messages_from(values, record)
    return [{"role": role, "content": text_of(value, name, record)}]


def _are_messages(values: Any) -> bool:
    first = values[0] if isinstance(values, list) and values else None
    return isinstance(first, dict) and any(str(key).lower() in ("role", "from") for key in first)


def _joined(prompt: list[Message], rest: list[Message]) -> list[Message]:
    """`rest` goes on from the prompt, or is the whole conversation and repeats it."""
    first = rest[0]["role"]
    if first in (ASSISTANT, TOOL):
        return [*prompt, *rest]
    is_answered = bool(prompt) and prompt[-1]["role"] == ASSISTANT
    opening = [message for message in prompt if message["role"] != SYSTEM][:1]
    if is_answered and first == USER and rest[:1] != opening:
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
