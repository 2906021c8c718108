"""Chat logs: who says what, and the rows that their replies make."""

from collections.abc import Iterable, Iterator
from typing import Any

from trainshards.core.errors import BadRecordError
from trainshards.inputs.records.parser import Fields, as_text, required, text_field
from trainshards.tasks.chat.roles import (
    ASSISTANT,
    CALL,
    SYSTEM,
    TOOL,
    USER,
    require_few_enough,
    role_named,
)

_MAX_JOINED_CHARACTERS = 2**25

_CALL_PARTS = ("tool_use", "tool_call")

Row = tuple[list[str], str, str]


def chat_rows(messages: list[Any], knowledge: list[str], max_turns: int) -> list[Row]:
    """A row for each reply. In a list of bare texts two people take turns, and both reply."""
    require_few_enough(len(messages))
    if messages and all(isinstance(message, str) for message in messages):
        said: Iterable[tuple[str, str]] = (
            ((USER, ASSISTANT)[n % 2], as_text(text, "turn")) for n, text in enumerate(messages)
        )
        repliers = {USER, ASSISTANT}
    else:
        said, repliers = _said(messages), {ASSISTANT}
    chat, rows = _Chat(knowledge, max_turns), []
    for role, text in said:
        if role in (SYSTEM, TOOL):
            chat.learn(text, is_lasting=role == SYSTEM)
        elif text.strip():  # a call of a tool says nothing
            if role in repliers and chat.speaker:
                rows.append((chat.context(), chat.knowledge(), text))
            chat.say(role, text)
    if not rows:
        raise BadRecordError("the chat has no assistant turn that follows another turn")
    return rows


def _said(messages: list[Any]) -> Iterator[tuple[str, str]]:
    for message in messages:
        is_share_gpt = isinstance(message, dict) and message.get("from") and not message.get("role")
        if (role := role_named(text_field(message, "from" if is_share_gpt else "role"))) != CALL:
            field = "value" if is_share_gpt else "content"
            is_bare_call = field not in message and (
                "tool_calls" in message or "function_call" in message
            )
            text = "" if is_bare_call else _content(message, field)
            if text.strip() or role != TOOL:
                yield role, text


def _content(message: Fields, field: str) -> str:
    content = "" if message.get(field, 0) is None else required(message, field)
    if isinstance(content, list):
        said = (p for p in content if not (isinstance(p, dict) and p.get("type") in _CALL_PARTS))
        return "".join(text_field(part, "text") for part in said)
    return as_text(content, field)


class _Chat:
    """What has been said so far. Texts are joined only when a row needs them, and then shared."""

    def __init__(self, knowledge: list[str], max_turns: int) -> None:
        self.speaker: str | None = None
        self._max_turns, self._joined = max_turns, 0
        self._turns: list[str] = []
        self._last_turn: list[str] = []
        self._lasting, self._from_tools = knowledge, list[str]()
        self._knowledge: str | None = None

    def learn(self, text: str, *, is_lasting: bool) -> None:
        (self._lasting if is_lasting else self._from_tools).append(text)
        self._knowledge = None

    def say(self, role: str, text: str) -> None:
        # Types alternate by turn, so what one side says in a row is one turn.
        if self.speaker not in (None, role):
            self._turns.append("\n".join(self._last_turn))
            self._last_turn = []
        self._last_turn.append(text)
        self.speaker = role
        if role == USER and self._from_tools:  # they served the last question
            self._from_tools, self._knowledge = [], None

    def context(self) -> list[str]:
        # An even number, so that the speakers keep their types.
        dropped = max(0, len(self._turns) + 1 - self._max_turns) // 2 * 2
        return [*self._turns[dropped:], self._join("\n", self._last_turn)]

    def knowledge(self) -> str:
        if self._knowledge is None:
            self._knowledge = self._join(" ", self._lasting + self._from_tools)
        return self._knowledge

    def _join(self, separator: str, parts: list[str]) -> str:
        """A text that grows from row to row is tokenized anew each time, which is quadratic."""
        text = separator.join(parts)
        self._joined += len(text) if len(parts) > 1 else 0
        if self._joined > _MAX_JOINED_CHARACTERS:
            raise BadRecordError(
                "the chat's knowledge, or one side's run of messages, grows with so many replies "
                f"that it adds up to over {_MAX_JOINED_CHARACTERS:,} characters; "
                "cut it into several"
            )
        return text
