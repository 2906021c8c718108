"""Converts messages, tools and tool calls of any usual form to that of OpenAI's API."""

import ast
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from trainshards.core.errors import BadRecordError
from trainshards.inputs.records.parser import as_text, field_names
from trainshards.tasks.chat import synonyms
from trainshards.tasks.chat.conversation import (
    ASSISTANT,
    CALL,
    SYSTEM,
    THOUGHT_TAGS,
    TOOL,
    USER,
    Call,
    Message,
    Tool,
    require_few_messages,
)
from trainshards.tasks.chat.reading.record import (
    IN_CALL,
    IN_MESSAGE,
    IN_PART,
    Record,
    as_switch,
    is_empty,
)

NOT_TEXT = "the conversation has an image or another part that is not text"
_TRAINING_FLAGS = {*synonyms.IS_TRAINED, synonyms.IS_MASKED}
ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), USER),
    **dict.fromkeys(
        ("assistant", "gpt", "chatgpt", "bing", "bard", "model", "bot", "ai"), ASSISTANT
    ),
    **dict.fromkeys(("system", "developer"), SYSTEM),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "environment"), TOOL),
    **dict.fromkeys(("tool_response", "tool_result", "function_response"), TOOL),
    **dict.fromkeys(("function_call", "tool_call"), CALL),
}
_PLAIN_ROLES = (USER, ASSISTANT, SYSTEM)
_SHARE_GPT_ROLES = ("human", "gpt", "system")
_TEXT_PARTS = ("text", "input_text", "output_text", None)
_PART_TYPE = re.compile(r"^((in|out)put_)?(text|image|audio|video)(_url)?$|^tool_result$")
# The fields of an item that holds a question together with its answer.
_EXCHANGE = (
    (SYSTEM, synonyms.SYSTEM),
    (USER, synonyms.PROMPT),
    (ASSISTANT, (*synonyms.COMPLETION, "answer", "gpt", "bot")),
)

_ARGUMENTS = ("arguments", "parameters", "input", "args")
_PYTHON_CALL = re.compile(r"\s*\[?\s*[\w.]+\(")


def messages_from(values: Sequence[Any], record: Record) -> list[Message]:
    """Converts a list of messages. A call that is a message of its own joins the answer before it.

    It adds the tools that it finds to `record.tools`, and notes the fields that it does not use.
    """
    require_few_messages(len(values))
    messages: list[Message] = []
    for value in values:
        if type(value) is dict and len(value) == 2:  # most have only a speaker and a text
            if value.get("role") in _PLAIN_ROLES and type(value.get("content")) is str:
                messages.append(value)
                continue
            if value.get("from") in _SHARE_GPT_ROLES and type(value.get("value")) is str:
                messages.append({"role": _role_named(value["from"]), "content": value["value"]})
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
    """Merges a message that only calls tools into the answer before it."""
    joined = call | answer | {"tool_calls": [*answer.get("tool_calls", ()), *call["tool_calls"]]}
    for name in ("content", "reasoning_content"):
        if answer.get(name) and call.get(name):
            joined[name] = f"{answer[name]}\n{call[name]}"
        elif call.get(name):
            joined[name] = call[name]
    return joined


def _messages_in(value: Any, record: Record) -> list[Message]:
    """Converts one item of a list. An exchange or several tools' results give several messages."""
    if not isinstance(value, dict):
        raise BadRecordError("a message is not an object with a role and a content")
    fields = record.inner(value, IN_MESSAGE)
    if "replies" in fields:
        raise BadRecordError(
            "the record is a tree of replies, and not one conversation; write each path through "
            "the tree that is to be trained as a list of messages"
        )
    if any(fields.get(name) for name in synonyms.MEDIA):
        raise BadRecordError(NOT_TEXT)
    speaker = _take_first(fields, ("role", "from"))
    if speaker is None and fields.get("type") in ("function_call", "function_call_output"):
        messages = [_response_item(fields, record)]
    elif speaker is None:
        has_question = not fields.keys().isdisjoint(synonyms.PROMPT)
        messages = list(_exchange(fields, record)) if has_question else []
    else:
        messages = _turn(_role_named(as_text(speaker, "role")), fields, record)
    if not messages:
        raise BadRecordError(
            f"a message's 'role' is missing or empty; its fields are: {field_names(value)}"
        )
    if messages[-1]["role"] in (ASSISTANT, CALL):
        if not _take_training_flags(fields):
            messages[-1]["weight"] = 0
    else:  # other turns are never trained, so only a flag that asks for that stays unused
        for name in fields.keys() & _TRAINING_FLAGS:
            if name == "weight" or as_switch(fields[name]) is (name == synonyms.IS_MASKED):
                del fields[name]
    record.leave_all(fields, IN_MESSAGE)
    return messages


def _take_first(fields: dict[str, Any], names: Sequence[str]) -> Any:
    """Removes the first of these fields that has a value, and gives that value or None."""
    for name in names:
        if name in fields and not is_empty(fields[name]):
            return fields.pop(name)
    return None


def _exchange(fields: dict[str, Any], record: Record) -> Iterator[Message]:
    """Yields the messages of an item such as `{"human": ..., "assistant": ...}`."""
    for role, names in _EXCHANGE:
        text = text_of(_take_first(fields, names), role, record)
        # An empty answer is kept, so that the record is rejected for it.
        if text or (role == ASSISTANT and not fields.keys().isdisjoint(names)):
            yield {"role": role, "content": text}


def _response_item(fields: dict[str, Any], record: Record) -> Message:
    """Converts a call or its result, as OpenAI's Responses API lists them among the messages."""
    call_id = fields.pop("call_id", None)
    if fields.pop("type") == "function_call":
        call = {"id": call_id, **{name: fields.pop(name, None) for name in ("name", "arguments")}}
        return _turn(CALL, {"content": call}, record)[0]
    return _turn(TOOL, {"content": fields.pop("output", None), "tool_call_id": call_id}, record)[0]


def _turn(role: str, fields: dict[str, Any], record: Record) -> list[Message]:
    """Takes a message out of `fields`. Any tools' results in its content come before it."""
    field = "value" if fields.get("content") is None and "value" in fields else "content"
    content = fields.pop(field, None)
    if content is None:
        content = _take_first(fields, ("text", "parts"))
    if content is None and role in (USER, SYSTEM):
        raise BadRecordError(f"a message has no {field!r}; its other fields: {field_names(fields)}")
    record.tools += tools_from(_take_first(fields, synonyms.TOOLS))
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
        _add_reasoning_and_calls(message, fields, record)
    for name in ("name", "tool_call_id"):
        if fields.get(name):
            message[name] = as_text(fields.pop(name), name)
    return results if results and not message["content"] else [*results, message]


def _add_reasoning_and_calls(answer: Message, fields: dict[str, Any], record: Record) -> None:
    """Takes them from the answer's fields, unless the parts of its content had them already."""
    if "reasoning_content" not in answer and (thought := _take_first(fields, synonyms.REASONING)):
        answer["reasoning_content"] = as_text(thought, "reasoning")
    if "tool_calls" not in answer:
        calls = calls_from(_take_first(fields, synonyms.CALLS), record)
        if calls:
            answer["tool_calls"] = calls


def _calls_in(content: Any, record: Record) -> Message:
    """Reads a content that is a call. LLaMA-Factory's thought before it stays in the text."""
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
        if thought := _take_first(fields, (kind, "text", "value")):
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


def _take_training_flags(fields: dict[str, Any]) -> bool:
    """Removes an answer's flags such as `weight`, and gives False if any turns its training off."""
    is_on = True
    for name in fields.keys() & _TRAINING_FLAGS:
        if is_empty(value := fields.pop(name)):
            continue
        if (switch := as_switch(value)) is None:
            raise BadRecordError(f"a message's {name} is neither 0 nor 1")
        is_on &= switch != (name == synonyms.IS_MASKED)
    return is_on


def _is_data(content: Any) -> bool:
    """Whether a tool's result is a value of its own, and neither text nor a list of parts."""
    if isinstance(content, list):
        return not content or not all(map(_is_part, content))
    return isinstance(content, dict | bool)


def _is_part(value: Any) -> bool:
    return isinstance(value, dict) and bool(_PART_TYPE.search(str(value.get("type"))))


def text_of(content: Any, field: str, record: Record) -> str:
    """Gives the text of a string, a number, null or a list of text parts. Rejects anything else."""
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


def tools_from(value: Any) -> list[Tool]:
    """Converts a list of tools or a single one, which may be JSON text."""
    tools = [_strict_json(tool, "a tool") for tool in _json_list(value, "'tools'")]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadRecordError("a tool is not a JSON object")
    return list(map(_wrapped_tool, tools))


def _wrapped_tool(tool: Tool) -> Tool:
    """Puts a bare function into OpenAI's `{"type": "function", "function": ...}`."""
    if "name" not in tool or "type" in tool:
        return tool
    # Anthropic's name for the parameters.
    function = {"parameters" if name == "input_schema" else name: tool[name] for name in tool}
    return {"type": "function", "function": function}


def calls_from(value: Any, record: Record) -> list[Call]:
    """Converts a list of tool calls or a single one, which may be JSON or Python text.

    Each call's arguments become the text of a JSON object. Its unused fields are noted in `record`.
    """
    if not record.needs_calls:
        return [{}] if value else []  # only whether there are calls matters
    if isinstance(value, str) and _PYTHON_CALL.match(value):
        value = _python_calls(value)
    return [
        _call(_strict_json(call, "a tool call"), record)
        for call in _json_list(value, "a tool call")
    ]


def _python_calls(text: str) -> list[Call]:
    """Parses lines such as `tide(port="Brest")`, or a list of such calls. Nothing is run."""
    calls = []
    try:
        for line in ast.parse(text.strip()).body:
            node = getattr(line, "value", None)
            for call in node.elts if isinstance(node, ast.List) else [node]:
                if not isinstance(call, ast.Call) or call.args:
                    raise ValueError
                words = _JsonWords().visit(call).keywords
                arguments = {word.arg: ast.literal_eval(word.value) for word in words}
                if None in arguments:
                    raise ValueError
                calls.append({"name": ast.unparse(call.func), "arguments": arguments})
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise BadRecordError("a tool call is neither JSON nor like name(key=value)") from None
    return calls


class _JsonWords(ast.NodeTransformer):
    """Replaces `true`, `false` and `null`, which calls in Python's syntax often take from JSON."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        words = {"true": True, "false": False, "null": None}
        return ast.Constant(words[node.id]) if node.id in words else node


def _call(call: Any, record: Record) -> Call:
    function = call.get("function") or call if isinstance(call, dict) else None
    if not (isinstance(function, dict) and function.get("name")):
        raise BadRecordError("a tool call has no name")
    held_in = next((name for name in _ARGUMENTS if function.get(name) not in (None, "")), None)
    arguments: Any = function[held_in] if held_in else {}
    used = ("id", "type", "function", "name", held_in)
    record.leave_all({n: v for n, v in (call | function).items() if n not in used}, IN_CALL)
    if not isinstance(_strict_json(arguments, "the arguments of a tool call"), dict):
        raise BadRecordError("the arguments of a tool call are not a JSON object")
    text = arguments if isinstance(arguments, str) else as_json(arguments)
    made = {"name": as_text(function["name"], "name"), "arguments": text}
    own_id = {"id": call["id"]} if call.get("id") else {}
    return {**own_id, "type": "function", "function": made}


def as_json(value: Any) -> str:
    """Writes JSON with unescaped text and numbers of any size, or raises BadRecordError."""
    try:
        return as_text(json.dumps(value, ensure_ascii=False), "tools")
    except (TypeError, RecursionError):
        raise BadRecordError("a tool or a call holds a value that JSON cannot") from None


def _json_list(value: Any, what: str) -> list[Any]:
    """Gives a list for a value that is a list, a single item or empty, and may be JSON text."""
    if not value or (isinstance(value, str) and value.isspace()):
        return []
    parsed = _strict_json(value, what)
    if parsed is None:
        return []
    return parsed if isinstance(parsed, list) else [parsed]


def _strict_json(value: Any, what: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise BadRecordError(f"the JSON of {what} is broken") from None


def _role_named(name: str) -> str:
    """Gives the role that a data set means by a name. Raises BadRecordError if it is unknown."""
    if (name := name.strip().lower()) not in ROLES:
        raise BadRecordError(
            f"the role {name[:40]!r} is unknown; rename it to user, assistant, system or tool"
        )
    return ROLES[name]
