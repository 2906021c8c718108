"""Tools and their calls, in the form that OpenAI's API gives them."""

import ast
import json
import re
from typing import Any

from trainshards.core.errors import BadRecordError
from trainshards.inputs.records.parser import as_text
from trainshards.tasks.chat.fields import IN_CALL, Record

Tool = dict[str, Any]
Call = dict[str, Any]

_ARGUMENTS = ("arguments", "parameters", "input", "args")
_PYTHON_CALL = re.compile(r"\s*\[?\s*[\w.]+\(")


def tools_from(value: Any) -> list[Tool]:
    """Takes a list or one tool, as it is or as JSON. A bare function is wrapped."""
    tools = [_parsed(tool, "a tool") for tool in _listed(value, "'tools'")]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadRecordError("a tool is not a JSON object")
    return list(map(_wrapped, tools))


def _wrapped(tool: Tool) -> Tool:
    if "name" not in tool or "type" in tool:
        return tool
    # Anthropic's name for the parameters.
    function = {"parameters" if name == "input_schema" else name: tool[name] for name in tool}
    return {"type": "function", "function": function}


def calls_from(value: Any, record: Record) -> list[Call]:
    """Likewise for calls. Their arguments become the text of a JSON object.

    It tells `record` the fields that it does not use.
    """
    if not record.needs_calls:
        return [{}] * bool(value)
    if isinstance(value, str) and _PYTHON_CALL.match(value):
        value = _python_calls(value)
    return [_call(_parsed(call, "a tool call"), record) for call in _listed(value, "a tool call")]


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
    """Such calls often spell their values as JSON does."""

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
    if not isinstance(_parsed(arguments, "the arguments of a tool call"), dict):
        raise BadRecordError("the arguments of a tool call are not a JSON object")
    text = arguments if isinstance(arguments, str) else as_json(arguments)
    made = {"name": as_text(function["name"], "name"), "arguments": text}
    own_id = {"id": call["id"]} if call.get("id") else {}
    return {**own_id, "type": "function", "function": made}


def as_json(value: Any) -> str:
    """With text as it is, and numbers of any size. Raises BadRecordError for other types."""
    try:
        return as_text(json.dumps(value, ensure_ascii=False), "tools")
    except (TypeError, RecursionError):
        raise BadRecordError("a tool or a call holds a value that JSON cannot") from None


def _listed(value: Any, what: str) -> list[Any]:
    if not value or (isinstance(value, str) and value.isspace()):
        return []
    parsed = _parsed(value, what)
    return parsed if isinstance(parsed, list) else [] if parsed is None else [parsed]


def _parsed(value: Any, what: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise BadRecordError(f"the JSON of {what} is broken") from None
