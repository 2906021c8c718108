"""Tells a record's shape by its fields, and finds its conversation.

The shapes are those of docs/chat.md: messages, a prompt with its answer, a preference pair, a
labelled answer and a prompt for RL. Each function takes the fields that it uses out of the record.
"""

import re
from typing import Any

from trainshards.core.errors import BadRecordError
from trainshards.inputs.records.parser import field_names
from trainshards.tasks.chat import synonyms
from trainshards.tasks.chat.conversation import (
    ASSISTANT,
    SYSTEM,
    TOOL,
    USER,
    Conversation,
    Message,
    split_reasoning,
)
from trainshards.tasks.chat.options import ChatInputOptions
from trainshards.tasks.chat.reading.messages import (
    NOT_TEXT,
    as_json,
    calls_from,
    messages_from,
    text_of,
    tools_from,
)
from trainshards.tasks.chat.reading.record import Record, as_switch, is_empty, json_or_text

_SPEAKER = re.compile(r"\n\n(Human|Assistant): ?")
_ANSWERS = (*synonyms.COMPLETION, *synonyms.REFERENCE)
_REFERENCES = (*synonyms.GROUND_TRUTH, *reversed(synonyms.REFERENCE), *synonyms.COMPLETION)
_VERDICTS = {
    **dict.fromkeys(("good", "desirable", "positive", "correct", "thumbs_up"), True),
    **dict.fromkeys(("bad", "undesirable", "negative", "incorrect", "thumbs_down", "-1"), False),
}
_SIDES = (*synonyms.CHOSEN, *synonyms.REJECTED)


class MissingFieldError(BadRecordError):
    """A record lacks a part of its conversation.

    `problem` is the message without the advice, which names flags that only the job `chat` has.
    """

    def __init__(self, problem: str, advice: str) -> None:
        super().__init__(f"{problem}; {advice}")
        self.problem = problem


def conversation_in(record: Record, options: ChatInputOptions) -> Conversation:
    """Reads the conversation out of a record. Raises BadRecordError if its shape is unknown."""
    if record.find(synonyms.MEDIA):
        raise BadRecordError(NOT_TEXT)
    is_pair = not options.completion_field and record.find(_SIDES)
    if is_pair and "preferred_output" in record.fields:  # OpenAI has the prompt in an object
        record.fields |= _conversation_object(record, "input")
    prompt, is_text = _prompt(record, options, prefers_messages=not is_pair)
    if prompt is None and not is_pair:
        raise _no_prompt(record, options)
    rejected = reference = None
    if is_pair:
        messages, rejected = _pair(record, options, prompt)
    elif _is_for_rl(record, options, prompt or [], is_text):
        messages, reference = _with_reference(record, prompt or [])
    else:
        messages = _with_answer(record, options, prompt or [], is_text)
        _add_reasoning(record, messages)
    if system := _system(record, options, messages):
        messages, rejected = [system, *messages], rejected and [system, *rejected]
    tools = record.tools
    if name := record.find(synonyms.TOOLS):
        tools = [*tools_from(record.take(name)), *tools]
    if record.tools:  # each message or side may repeat them
        tools = list({as_json(tool): tool for tool in tools}.values())
    label = None if is_pair else _label(record)
    return Conversation(messages, tools, rejected, label, reference)


def _prompt(
    record: Record, options: ChatInputOptions, prefers_messages: bool
) -> tuple[list[Message] | None, bool]:
    """Gives the messages before the answer's field, or None, and whether they were one plain text.

    For a record that is only a list of messages, that is the whole conversation.
    """
    list_field = None if options.prompt_field else record.find(synonyms.MESSAGES)
    is_empty_list = not options.prompt_field and record.fields.get("messages") == []
    if list_field is None and is_empty_list and not record.find(synonyms.PROMPT):
        list_field = "messages"
    if list_field and (prefers_messages or not record.find(["prompt"])):
        values = _as_list(record.take(list_field), record.name_of(list_field))
        return messages_from(values, record), False
    name = "prompt" if options.prompt_field else record.find(synonyms.PROMPT)
    if name is None:
        return None, False
    value = record.take(name)
    turns = _turns(value, record.name_of(name), USER, record)
    if len(turns) == 1 and not turns[0]["content"].strip():
        raise BadRecordError(f"the prompt in {record.name_of(name)!r} is empty")
    is_text = len(turns) == 1 and not isinstance(value, list | dict)
    for more in synonyms.CONTEXT if is_text else ():
        if record.find([more]) and not isinstance(record.fields[more], dict):
            context, asked = _context(record, more), turns[0]["content"]
            # Outside Alpaca's shape, the question may hold the context already.
            if name == "instruction" or context.strip() not in asked:
                turns[0]["content"] = f"{asked}\n{context}"
    return [*_history(record), *turns], is_text


def _context(record: Record, name: str) -> str:
    value = record.take(name)
    if isinstance(value, list) and all(isinstance(passage, str) for passage in value):
        return "\n".join(value)
    return text_of(value, record.name_of(name), record)


def _no_prompt(record: Record, options: ChatInputOptions) -> BadRecordError:
    """Makes the error for a record in which no prompt was found."""
    if empty := [name for name in (*synonyms.MESSAGES, *synonyms.PROMPT) if name in record.names]:
        return BadRecordError(f"field {record.name_of(empty[0])!r} is empty")
    is_answered = not {*_ANSWERS, *_SIDES}.isdisjoint(record.names) or options.task == "rl"
    flags = "`prompt_field`" if is_answered else "`prompt_field` and `completion_field`"
    advice = f"set {flags} among its fields: {_names_for_error(record)}"
    return MissingFieldError("the record has no known shape", advice)


def _names_for_error(record: Record) -> str:
    return field_names(map(record.name_of, record.names))


def _with_answer(
    record: Record, options: ChatInputOptions, prompt: list[Message], is_text: bool
) -> list[Message]:
    """Gives the prompt followed by the answer, if one of the record's fields holds that."""
    is_open = is_text or (prompt and not _is_answered(prompt))
    if is_open and record.find(synonyms.CALLS):
        said = text_of(record.take(record.find(_ANSWERS)), "completion", record)
        calls = calls_from(record.take(record.find(synonyms.CALLS)), record)
        answer: Message = {"role": ASSISTANT, "content": said}
        return [*prompt, answer | {"tool_calls": calls} if calls else answer]
    if options.completion_field:
        name: str | None = "completion"
    elif is_open:
        name = record.find(_ANSWERS) or next((one for one in _ANSWERS if one in record.names), None)
    else:  # after an answer, only further messages go on with the conversation
        name = "completion" if isinstance(record.fields.get("completion"), list) else None
    if name is None and is_text:
        flags = "`completion_field`, or `chosen_field` and `rejected_field`, or `task=rl`"
        advice = f"set {flags}. Its fields: {_names_for_error(record)}"
        raise MissingFieldError("the record has no field 'completion'", advice)
    if name == "solution":
        record.ignorable.append("answer")  # beside a worked solution, it is the bare result
    if name is None or (not is_text and is_empty(record.fields[name])):
        return prompt
    return _joined(prompt, _turns(record.take(name), record.name_of(name), ASSISTANT, record))


def _add_reasoning(record: Record, messages: list[Message]) -> None:
    """Gives the record's field of reasoning to the last answer, unless that has its own."""
    name = record.find(synonyms.REASONING)
    if not (name and messages and isinstance(record.fields[name], str)):
        return
    answer, thought = messages[-1], record.fields[name].strip()
    has_one = bool(split_reasoning(answer)[0]) or thought in answer["content"]
    is_setting = thought.isascii() and thought.isalpha()  # such as "on", "off" or "high"
    if answer["role"] == ASSISTANT and not (has_one or is_setting):
        messages[-1] = answer | {"reasoning_content": record.take(name)}


def _is_for_rl(
    record: Record, options: ChatInputOptions, prompt: list[Message], is_text: bool
) -> bool:
    """Whether the record is a prompt for RL, by the `task` or else by its fields.

    Data sets for RL keep a bare result, such as "4", beside their messages. It is no reply to
    learn.
    """
    if options.task or options.completion_field:
        return options.task == "rl"
    if not prompt or _is_answered(prompt) or record.find(synonyms.COMPLETION):
        return False
    has_reference = bool(record.find(synonyms.REFERENCE))
    if record.find(synonyms.GROUND_TRUTH):
        return not (is_text and has_reference)
    return has_reference and not is_text


def _with_reference(record: Record, prompt: list[Message]) -> tuple[list[Message], str]:
    """Gives a prompt for RL and its reference answer, which is a field or else the last answer."""
    if isinstance(record.fields.get("reward_model"), dict):
        name = record.reach("reward_model.ground_truth")
    elif record.is_renamed("completion"):
        name = "completion"
    else:
        name = record.find(_REFERENCES)
    value = record.take(name)
    record.ignorable += (*_ANSWERS, *_SIDES, "message.content")  # no answer is trained
    if _are_messages(value):
        value = messages_from(value, record)[-1]["content"]
    if _is_answered(prompt):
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
    record: Record, options: ChatInputOptions, prompt: list[Message] | None
) -> tuple[list[Message], list[Message]]:
    """Gives the whole conversation of the chosen side, and that of the rejected side."""
    # ms-swift has only a rejected answer, beside a conversation or an answer of any shape.
    has_chosen = not record.fields.keys().isdisjoint(synonyms.CHOSEN)
    if prompt and _is_answered(prompt) and not has_chosen:
        prompt, chosen = prompt[:-1], prompt[-1:]
    else:
        names = synonyms.CHOSEN if has_chosen else _ANSWERS
        chosen = _side(record, names, "chosen", prompt is None)
    rejected = _side(record, synonyms.REJECTED, "rejected", prompt is None)
    if prompt is None and chosen[0]["role"] == ASSISTANT:
        raise _no_prompt(record, options)
    for side in (chosen, rejected):
        if prompt and prompt[-len(side) :] == side and side[0]["role"] == ASSISTANT:
            prompt = prompt[: -len(side)]  # `messages` is a whole side
    sides = _joined(prompt or [], chosen), _joined(prompt or [], rejected)
    if name := record.find(synonyms.MESSAGES):  # beside `prompt`, it usually repeats a side
        own = messages_from(_as_list(record.fields[name], name), Record({}, {}, ()))
        if any(side[: len(own)] == own for side in sides):
            record.take(name)
    return sides


def _side(record: Record, names: tuple[str, ...], side: str, is_whole: bool) -> list[Message]:
    """Reads one side of a pair from the first of these fields.

    With `is_whole`, the record has no prompt, so the side is a conversation and may be JSON text.
    Otherwise it is an answer, and text that looks like JSON stays text.
    """
    name = record.find(names) or next((one for one in names if one in record.fields), None)
    if name is None:
        raise MissingFieldError(f"the pair has no field {side!r}", f"set `{side}_field`")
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
    """Takes a field that is an object with `messages`, or JSON text of that or of messages.

    If the field is anything else, it stays in the record and the result is empty.
    """
    value = record.fields.get(name)
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        value = json_or_text(value)
        value = {"messages": value} if _are_messages(value) else value
    if not (isinstance(value, dict) and "messages" in value):
        return {}
    record.take(name)
    return dict(value)


def _system(record: Record, options: ChatInputOptions, messages: list[Message]) -> Message | None:
    """Gives the system message to put before `messages`, or None if they need none."""
    if messages and messages[0]["role"] == SYSTEM:
        return None
    name = record.find(synonyms.SYSTEM)
    text = text_of(record.take(name), name, record) if name else options.system
    return {"role": SYSTEM, "content": text} if text else None


def _label(record: Record) -> bool | None:
    """Gives whether the answer is a good one, or None if the record does not say.

    A `label` of 0 or 1 may as well be a class, so it stays unused until the user maps it.
    """
    if (name := record.find(synonyms.LABEL)) is None:
        return None
    value = record.fields[name]
    word = str(value).strip().lower()
    if name == "label" and word not in ("true", "false"):
        return None
    record.take(name)
    if name != synonyms.IS_BAD and word in _VERDICTS:
        return _VERDICTS[word]
    if (switch := as_switch(value)) is None:
        raise BadRecordError(f"field {record.name_of(name)!r} is neither true nor false")
    return switch != (name == synonyms.IS_BAD)


def _history(record: Record) -> list[Message]:
    """Converts Alpaca's list of earlier questions and answers."""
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
    """Converts a field that holds messages, one message, or the text of one with this role."""
    if isinstance(value, str) and _SPEAKER.match(value):  # a transcript, as in Anthropic's HH-RLHF
        parts = _SPEAKER.split(value)[1:]
        value = [{"role": r, "content": t} for r, t in zip(parts[::2], parts[1::2], strict=True)]
        if role == USER and not value[-1]["content"]:  # the cue for the answer
            value.pop()
    values = [value] if isinstance(value, dict) else value
    if _are_messages(values):
        return messages_from(values, record)
    return [{"role": role, "content": text_of(value, name, record)}]


def _is_answered(messages: list[Message]) -> bool:
    return bool(messages) and messages[-1]["role"] == ASSISTANT


def _are_messages(values: Any) -> bool:
    first = values[0] if isinstance(values, list) and values else None
    return isinstance(first, dict) and any(str(key).lower() in ("role", "from") for key in first)


def _joined(prompt: list[Message], rest: list[Message]) -> list[Message]:
    """Appends the messages of the answer's field to the prompt, unless they repeat it."""
    first = rest[0]["role"]
    if first in (ASSISTANT, TOOL):
        return [*prompt, *rest]
    opening = [message for message in prompt if message["role"] != SYSTEM][:1]
    if _is_answered(prompt) and first == USER and rest[:1] != opening:
        return [*prompt, *rest]
    asked = [m["content"].strip() for m in prompt if m["role"] == USER]
    repeated = [m["content"].strip() for m in rest if m["role"] == USER]
    # Some data sets give the prompt as one transcript, or only a part of it.
    if not asked or any(one and (one in asked[-1] or asked[-1] in one) for one in repeated):
        return [*(m for m in prompt[:1] if m["role"] == SYSTEM and first != SYSTEM), *rest]
    raise BadRecordError("the answer's field holds a conversation of its own, without the prompt")


def _as_list(value: Any, name: str) -> list[Any]:
    """Gives a field's list, which may be JSON text. Raises BadRecordError for anything else."""
    value = json_or_text(value)
    if not isinstance(value, list):
        raise BadRecordError(f"field {name!r} is not a list")
    return value
