"""Learns what a template does, by rendering conversations of placeholders.

A placeholder is a made-up text that stands for one part of a message, and that can be found again
in the output. The text between the placeholders is the template's own.
"""

import json
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from os.path import commonprefix
from typing import NamedTuple

from trainshards.core.errors import JobError
from trainshards.tasks.chat.conversation import (
    ASSISTANT,
    SYSTEM,
    THOUGHT_TAGS,
    TOOL,
    USER,
    Call,
    Message,
    Tool,
)
from trainshards.tasks.chat.rendering.template import ChatTemplate, TemplateError

# What a placeholder stands for.
CONTENT, REASONING, CALL_NAME, ARGUMENT, TOOL_NAME = "c", "r", "f", "a", "t"
# A placeholder has only letters and digits, which pass any escaping unchanged.
PLACEHOLDER = re.compile(r"Qz7([crfat])(\d+)n(\d+)zQ")

_NO_CONTENT: tuple[Message, ...] = ({"content": ""}, {}, {"content": None})
_LIKE_A_TOKEN = r"<[^<>\s]+>|\[[^\[\]\s]+\]"
_MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")


class Turn(NamedTuple):
    """The shape of a message: its role and which parts it has, without their texts."""

    role: str
    has_content: bool = True
    has_reasoning: bool = False
    calls: int = 0
    is_trained: bool = True

    @classmethod
    def of(cls, message: Message) -> "Turn":
        """Gives a message's shape. Only an assistant's turn can count as having no content."""
        return cls(
            message["role"],
            message["role"] != ASSISTANT or bool(message["content"].strip()),
            "reasoning_content" in message,
            len(message.get("tool_calls", ())),
            "weight" not in message,
        )


# The conversations with which a template is tried.
EXCHANGE = (Turn(USER), Turn(ASSISTANT))
TOOL_USE = (Turn(USER), Turn(ASSISTANT, has_content=False, calls=1), Turn(TOOL), Turn(ASSISTANT))
WITH_SYSTEM = (Turn(SYSTEM), *EXCHANGE)
WITH_REASONING = (Turn(USER), Turn(ASSISTANT, has_reasoning=True))


def placeholder(kind: str, message: int, call: int = 0) -> str:
    """Gives the text that stands for a part of the message with this index, or of its call."""
    return f"Qz7{kind}{message}n{call}zQ"


def placeholder_messages(turns: Sequence[Turn]) -> list[Message]:
    """Makes a message of placeholders for each turn."""
    return [_placeholder_message(turn, index) for index, turn in enumerate(turns)]


def tools_for(turns: Sequence[Turn]) -> list[Tool]:
    """A made-up list of tools if one of the turns calls a tool, and otherwise none."""
    return PLACEHOLDER_TOOLS if any(turn.calls for turn in turns) else []


def _placeholder_message(turn: Turn, index: int) -> Message:
    message: Message = {"role": turn.role, "content": ""}
    if turn.has_content:
        message["content"] = placeholder(CONTENT, index)
    if turn.has_reasoning:
        message["reasoning_content"] = placeholder(REASONING, index)
    if turn.calls:
        message["tool_calls"] = [_placeholder_call(index, number) for number in range(turn.calls)]
    if turn.role == TOOL:
        message |= {"name": "look", "tool_call_id": "call00000"}
    return message if turn.is_trained else message | {"weight": 0}


def _placeholder_call(index: int, number: int) -> Call:
    arguments = f'{{"key": "{placeholder(ARGUMENT, index, number)}"}}'
    function = {"name": placeholder(CALL_NAME, index, number), "arguments": arguments}
    return {"id": "call00000", "type": "function", "function": function}


_KEY = {"type": "string", "description": "A key."}
_PARAMETERS = {"type": "object", "properties": {"key": _KEY}, "required": ["key"]}
_FUNCTION = {"name": placeholder(TOOL_NAME, 0), "description": "A tool.", "parameters": _PARAMETERS}
PLACEHOLDER_TOOLS: list[Tool] = [{"type": "function", "function": _FUNCTION}]


@dataclass(frozen=True)
class MessageForm:
    """How a template wants a turn that calls tools.

    Attributes:
        takes_objects: The arguments are an object, and not JSON text.
        no_content: The fields that stand for the text of such a turn, if it has none.
    """

    takes_objects: bool
    no_content: Message

    @classmethod
    def of(cls, template: ChatTemplate) -> "MessageForm":
        """Tries every form, and picks the one that the template renders best.

        On a wrong form a template fails, prints the arguments as Python would, or writes an empty
        text beside the call. So the shortest valid rendering wins, and objects come before text.
        """
        forms = [cls(one, other) for one in (True, False) for other in _NO_CONTENT]
        sizes = {}
        for number, form in enumerate(forms):
            with suppress(TemplateError):
                text = form.render(template, TOOL_USE[:2])
                if placeholder(ARGUMENT, 1) in text and "{'key'" not in text:
                    sizes[number] = not form.takes_objects, len(text)
        return forms[min(sizes, key=sizes.__getitem__, default=0)]

    def render(self, template: ChatTemplate, turns: Sequence[Turn]) -> str:
        """Renders placeholders for these turns in this form, with tools if a turn calls one."""
        return template.render(self.given(placeholder_messages(turns)), tools_for(turns))

    def given(self, messages: Sequence[Message]) -> list[Message]:
        """Puts messages into this form, and copies reasoning to `thinking`, where some look."""
        return [message if len(message) == 2 else self._given(message) for message in messages]

    def _given(self, message: Message) -> Message:
        given = dict(message)
        if "reasoning_content" in message:
            given["thinking"] = message["reasoning_content"]
        if "tool_calls" in message and self.takes_objects:
            given["tool_calls"] = list(map(_with_object, message["tool_calls"]))
        if "tool_calls" in message and not message["content"]:
            del given["content"]
            given |= self.no_content
        return given


def _with_object(call: Call) -> Call:
    function = call["function"]
    return call | {"function": function | {"arguments": json.loads(function["arguments"])}}


@dataclass(frozen=True)
class TemplateTraits:
    """What a template does, whatever the conversation.

    Attributes:
        end_mark: What it writes after an answer. It may be empty, or only white space.
        closing: What it writes once, after the last message.
        closing_is_eos: Whether that is the EOS token, which the last answer then includes.
        stops: Where answers have no end mark, the tokens that open the user's and a tool's turn.
        turn_tokens: The added tokens that open and close turns.
        missing_tokens: Markers such as `<|im_end|>` that do so too, but that the tokenizer lacks.
        wants_reasoning_field: Whether it writes `reasoning_content`, and knows no `<think>` tags.
        form: How it wants a turn that calls tools.
    """

    end_mark: str
    closing: str
    closing_is_eos: bool
    stops: tuple[str, ...]
    turn_tokens: frozenset[str]
    missing_tokens: tuple[str, ...]
    wants_reasoning_field: bool
    form: MessageForm

    @classmethod
    def of(cls, template: ChatTemplate, added_tokens: Collection[str]) -> "TemplateTraits":
        """Tries the template. Raises JobError if it cannot render a question and its answer."""
        by_length = sorted(filter(str.strip, added_tokens), key=len, reverse=True)
        # An atom is an added token, something that looks like one, or a single character. Texts
        # are compared atom by atom, so that a common start never ends within a token.
        atoms = re.compile("|".join([*map(re.escape, by_length), _LIKE_A_TOKEN, "."]), re.DOTALL)
        form = MessageForm.of(template)

        def gaps(*turns: Turn) -> list[list[str]]:
            """Gives the atoms before, between and after the messages' texts."""
            text = form.render(template, turns)
            return [
                atoms.findall(gap) for gap in PLACEHOLDER.split(text)[:: PLACEHOLDER.groups + 1]
            ]

        try:
            once, twice = gaps(*EXCHANGE), gaps(*EXCHANGE, *EXCHANGE)
        except TemplateError as error:
            raise JobError(f"Even for a plain question and its answer, {error}") from None
        if len(once) < 3:
            raise JobError(
                "The chat template does not write a question and its answer.\n"
                "It must be Jinja that goes through `messages`, and takes each `content` as text."
            )
        # What follows an answer in the middle of a conversation, up to the next question's text.
        after_answer = twice[-3] if len(twice) > 3 else once[-1]
        end_mark, closing = _split_ending(once[-1], after_answer, once[0], template)
        stops = []
        if not end_mark.strip():
            stops.append(_first_token(after_answer, added_tokens))
            with suppress(TemplateError, IndexError):
                after_call = gaps(Turn(USER), Turn(ASSISTANT), Turn(TOOL), Turn(ASSISTANT))[2]
                stops.append(_first_token(after_call, added_tokens))
        frames = [
            *once[0],
            *after_answer,
            *atoms.findall(end_mark),
            *(atom for atom in once[1] if atom not in THOUGHT_TAGS),  # the answer's header
        ]
        with suppress(TemplateError):
            frames += gaps(*WITH_SYSTEM)[0]
        markers = (one.strip() for one in (*frames, *stops))
        missing_tokens = [
            one for one in markers if _MARKER.fullmatch(one) and one not in added_tokens
        ]
        reasoned = ""
        with suppress(TemplateError):
            reasoned = form.render(template, WITH_REASONING)
        return cls(
            end_mark,
            closing,
            bool(closing) and closing.strip() == template.special_tokens.get("eos_token"),
            tuple(filter(None, stops)),
            frozenset(by_length).intersection([*frames, *stops]),
            tuple(dict.fromkeys(missing_tokens)),
            placeholder(REASONING, 1) in reasoned and THOUGHT_TAGS[1] not in template.source,
            form,
        )


def _split_ending(
    ending: list[str], before_user: list[str], opening: list[str], template: ChatTemplate
) -> tuple[str, str]:
    """Divides what follows the last answer into its end mark, and what closes any conversation."""
    shared = len(commonprefix([ending, before_user]))
    # Some templates always end with the generation prompt, which starts as any turn does.
    bos = template.special_tokens.get("bos_token")
    opener = next((atom for atom in opening if atom != bos and len(atom) > 1), None)
    if opener in ending[1:shared]:
        shared = ending.index(opener, 1)
    end_mark, closing = "".join(ending[:shared]), "".join(ending[shared:])
    with suppress(TemplateError):
        asked = template.render([{"role": USER, "content": placeholder(CONTENT, 0)}], [])
        if end_mark.strip() and asked.endswith(closing):
            return end_mark, closing
    return end_mark + closing, ""


def _first_token(atoms: list[str], added_tokens: Collection[str]) -> str:
    """Gives the token that opens a turn, with any white space before it.

    The result is empty if the turn opens with plain words, as `User:` does.
    """
    for index, atom in enumerate(atoms):
        if atom.strip():
            is_token = atom in added_tokens or len(atom) > 1
            return "".join(atoms[: index + 1]) if is_token else ""
    return ""
