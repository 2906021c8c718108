"""Learns how a template ends a turn and takes a tool's arguments, by rendering stand-ins."""

import json
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from os.path import commonprefix

from trainshards.core.errors import JobError
from trainshards.tasks.chat.messages import THOUGHT_TAGS, Message
from trainshards.tasks.chat.roles import ASSISTANT, SYSTEM, TOOL, USER
from trainshards.tasks.chat.standins import (
    ARGUMENT,
    CONTENT,
    MARK,
    REASONING,
    TOOLS,
    Turn,
    mark,
    stand_ins,
)
from trainshards.tasks.chat.template import ChatTemplate, TemplateError
from trainshards.tasks.chat.tools import Call

EXCHANGE = (Turn(USER), Turn(ASSISTANT))
TOOL_USE = (Turn(USER), Turn(ASSISTANT, has_content=False, calls=1), Turn(TOOL), Turn(ASSISTANT))
_NO_CONTENT: tuple[Message, ...] = ({"content": ""}, {}, {"content": None})
_LIKE_A_TOKEN = r"<[^<>\s]+>|\[[^\[\]\s]+\]"
_MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")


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
        """On a wrong form a template fails, prints as Python would, or writes an empty text."""
        forms = [cls(one, other) for one in (True, False) for other in _NO_CONTENT]
        sizes = {}
        for number, form in enumerate(forms):
            with suppress(TemplateError):
                text = template.render(form.given(stand_ins(TOOL_USE[:2])), TOOLS)
                if mark(ARGUMENT, 1) in text and "{'key'" not in text:
                    sizes[number] = not form.takes_objects, len(text)
        return forms[min(sizes, key=sizes.__getitem__, default=0)]

    def given(self, messages: Sequence[Message]) -> list[Message]:
        """The messages as the template gets them. Some read the reasoning as `thinking`."""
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
class Habits:
    """What a template does, whatever the conversation.

    Attributes:
        end_mark: What it writes after an answer. It may be empty, or only white space.
        closing: What it writes once, after the last message.
        closing_is_eos: Whether that is the EOS token, which the last answer then includes.
        stops: Where answers have no end mark, the tokens that open the user's and a tool's turn.
        turn_tokens: The added tokens that open and close turns.
        fragments: The markers such as `<|im_end|>` that do so too, and that are no tokens.
        reasons_apart: Whether it writes `reasoning_content`, and knows no tags around a thought.
    """

    end_mark: str
    closing: str
    closing_is_eos: bool
    stops: tuple[str, ...]
    turn_tokens: frozenset[str]
    fragments: tuple[str, ...]
    reasons_apart: bool
    form: MessageForm

    @classmethod
    def of(cls, template: ChatTemplate, added_tokens: Collection[str]) -> "Habits":
        """Raises JobError if it cannot render a question and its answer."""
        by_length = sorted(filter(str.strip, added_tokens), key=len, reverse=True)
        atoms = re.compile("|".join([*map(re.escape, by_length), _LIKE_A_TOKEN, "."]), re.DOTALL)
        form = MessageForm.of(template)

        def gaps(*turns: Turn) -> list[list[str]]:
            """The atoms before, between and after the messages' texts."""
            tools = TOOLS if any(turn.calls for turn in turns) else []
            text = template.render(form.given(stand_ins(turns)), tools)
            return [atoms.findall(gap) for gap in MARK.split(text)[:: MARK.groups + 1]]

        try:
            once, twice = gaps(*EXCHANGE), gaps(*EXCHANGE, *EXCHANGE)
        except TemplateError as error:
            raise JobError(f"Even for a plain question and its answer, {error}") from None
        if len(once) < 3:
            raise JobError(
                "The chat template does not write a question and its answer.\n"
                "It must be Jinja that goes through `messages`, and takes each `content` as text."
            )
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
            frames += gaps(Turn(SYSTEM), *EXCHANGE)[0]
        markers = (one.strip() for one in (*frames, *stops))
        fragments = [one for one in markers if _MARKER.fullmatch(one) and one not in added_tokens]
        reasoned = ""
        with suppress(TemplateError):
            thinking = stand_ins([Turn(USER), Turn(ASSISTANT, has_reasoning=True)])
            reasoned = template.render(form.given(thinking), [])
        return cls(
            end_mark,
            closing,
            bool(closing) and closing.strip() == template.special_tokens.get("eos_token"),
            tuple(filter(None, stops)),
            frozenset(by_length).intersection([*frames, *stops]),
            tuple(dict.fromkeys(fragments)),
            mark(REASONING, 1) in reasoned and THOUGHT_TAGS[1] not in template.source,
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
        asked = template.render([{"role": USER, "content": mark(CONTENT, 0)}], [])
        if end_mark.strip() and asked.endswith(closing):
            return end_mark, closing
    return end_mark + closing, ""


def _first_token(atoms: list[str], added_tokens: Collection[str]) -> str:
    """With the white space before it. Empty if a turn opens with plain words, as `User:` does."""
    for index, atom in enumerate(atoms):
        if atom.strip():
            is_token = atom in added_tokens or len(atom) > 1
            return "".join(atoms[: index + 1]) if is_token else ""
    return ""
