"""Chat logs: who says what, and the rows that their replies make."""

from collections.abc import Sequence

from trainshards.core.errors import BadRecordError
from trainshards.inputs.records.parser import as_text
from trainshards.tasks.chat.messages import Message, is_trained
from trainshards.tasks.chat.roles import ASSISTANT, SYSTEM, TOOL, USER, require_few_enough

_MAX_JOINED_CHARACTERS = 2**25

Row = tuple[list[str], str, str]


def turns_of(texts: Sequence[str]) -> list[Message]:
    """In a list of bare texts, two people take turns."""
    require_few_enough(len(texts))
    roles = (USER, ASSISTANT)
    return [{"role": roles[n % 2], "content": as_text(t, "turn")} for n, t in enumerate(texts)]


def chat_rows(
    messages: Sequence[Message], knowledge: list[str], max_turns: int, both_reply: bool = False
) -> list[Row]:
    """A row for each reply of the assistant's that is trained, or with `both_reply` for all."""
    chat, rows = _Chat(knowledge, max_turns), []
    for message in messages:
        role, text = message["role"], message["content"]
        if role == SYSTEM or (role == TOOL and text.strip()):
            chat.learn(text, is_lasting=role == SYSTEM)
        elif text.strip():  # a call of a tool says nothing
            if chat.speaker and (both_reply or is_trained(message)):
                rows.append((chat.context(), chat.knowledge(), text))
            chat.say(role, text)
    if not rows:
        raise BadRecordError("the chat has no assistant turn that follows another turn")
    return rows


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
