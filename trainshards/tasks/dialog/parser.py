"""Reads dialogs, as Fengshen's `context`, `knowledge` and `target` or as chat logs."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from trainshards.core.arrays import offsets_of
from trainshards.core.chunk import Chunk
from trainshards.core.errors import BadRecordError, JobError
from trainshards.inputs.accounts import RecordAccount
from trainshards.inputs.records.parser import Fields, as_text, field_names, required, text_field
from trainshards.tasks.chat import synonyms
from trainshards.tasks.chat.conversation import (
    ASSISTANT,
    SYSTEM,
    TOOL,
    USER,
    Message,
    is_trained,
    require_few_messages,
)
from trainshards.tasks.chat.reading.parser import ConversationReader
from trainshards.tasks.chat.reading.record import Record
from trainshards.tasks.chat.reading.shapes import MissingFieldError, conversation_in
from trainshards.tasks.chat.reading.unused import Unused, count_unused

_OF_A_CHAT = (*synonyms.MESSAGES, *synonyms.PROMPT, *synonyms.CHOSEN)
_LCCC_PARTS = {"train": "train", "validation": "valid", "test": "test"}
_LCCC_START = re.compile(rb'\s*(\{\s*"(train|valid|test)"\s*:\s*)?\[\s*\[\s*"')
_MAX_PLAIN_CHARACTERS = 2**26

_MAX_JOINED_CHARACTERS = 2**25

Row = tuple[list[str], str, str]  # the context, the knowledge and the target


@dataclass(frozen=True)
class DialogParser(ConversationReader):
    """Gives a row for each of Fengshen's records, and for each reply in a chat log.

    Attributes:
        max_turns: How many earlier turns a row keeps, since all of a long chat would be quadratic.
        split: The output's split, which chooses the part of a file that holds several.
    """

    needs_calls = False

    max_turns: int
    split: str = "train"

    @property
    def fields(self) -> Sequence[str]:
        """Fengshen's three fields, and those of the chat logs."""
        return ["context", "knowledge", "target", *super().fields]

    def unused(self) -> Iterator[tuple[str, str]]:
        """Leaves out of the fingerprint the options that this job does not offer."""
        yield from super().unused()
        names = ("task", "prompt_field", "completion_field", "system")
        yield from ((name, "in this job") for name in names)

    @property
    def schema(self) -> pa.Schema:
        """The context is a list of turns, and the knowledge is joined into one text."""
        text = pa.large_string()
        return pa.schema({"context": pa.list_(text), "knowledge": text, "target": text})

    def is_container(self, head: bytes) -> bool:
        """Recognizes LCCC: an array of lists of turns, or an object with one for each split."""
        return bool(_LCCC_START.match(head))

    def unpack(self, container: Any) -> Iterator[Any]:
        """Yields each list of turns as a chat. Raises JobError if the split's part is missing."""
        if isinstance(container, dict):
            if (part := _LCCC_PARTS.get(self.split, self.split)) not in container:
                raise JobError(
                    f"The input of the split {self.split!r} has no part {part!r}, only "
                    f"{field_names(container)}.\nSave the wanted part as a JSON array of its own."
                )
            container = container[part]
        yield from map(self.from_list, container)

    def rows(self, record: Fields, path: str) -> Sequence[tuple[Any, ...]]:
        """Gives a record's rows. Each has the unused fields after its cells, for `chunk`."""
        unread = self.record_of(record)
        knowledge = _texts(unread.take("knowledge"), "knowledge")
        fields = unread.fields
        # Beside Fengshen's own fields, only `messages` makes the record a chat log.
        is_fengshens = fields.get("context") is not None and fields.get("target") is not None
        if unread.find(["messages"] if is_fengshens else _OF_A_CHAT):
            knowledge += _texts(unread.take("system") or None, "system")
            rows, unused = self._chat_rows(unread, knowledge)
            return [(*row, () if number else unused) for number, row in enumerate(rows)]
        fields = {**record, **fields}  # so that a reject lists all the fields
        context = _texts(required(fields, "context"), "context")
        return [(context, " ".join(knowledge), text_field(fields, "target"), ())]

    def _chat_rows(self, record: Record, knowledge: list[str]) -> tuple[list[Row], list[Unused]]:
        """Gives the rows of a chat log, and its unused fields. A bad answer gives no row."""
        name = record.find(synonyms.MESSAGES) or ""
        turns = record.fields.get(name)
        are_texts = isinstance(turns, list) and all(isinstance(turn, str) for turn in turns)
        if are_texts:
            record.fields[name] = _turns_of(record.fields[name])
        try:
            read = conversation_in(record, self)
        except MissingFieldError as error:
            raise BadRecordError(f"{error.problem}; `map_fields` can name its fields") from None
        if read.label is False:
            return [], []
        if read.rejected:
            record.leave("rejected", read.rejected[-1]["content"])
        rows = _reply_rows(read.messages, knowledge, self.max_turns, both_reply=are_texts)
        return rows, self.unused_in(record, read)

    def chunk(self, account: RecordAccount, rows: Sequence[tuple[Any, ...]]) -> Chunk:
        """Makes the table, and groups each dialog's rows, so that a split keeps them together."""
        unused, rows = [row[-1] for row in rows], [row[:-1] for row in rows]
        chunk = count_unused(self._as_table(account, rows), unused)
        return chunk.grouped_by(_openings(rows, chunk.places.record_ordinals().tolist()))

    def _as_table(self, account: RecordAccount, rows: Sequence[tuple[Any, ...]]) -> Chunk:
        """Makes the table. If long chats repeat too much text, it is dictionary-encoded."""
        sizes = itertools.accumulate(sum(map(len, turns)) + len(text) for turns, text, _ in rows)
        if all(size <= _MAX_PLAIN_CHARACTERS for size in sizes):
            return super().chunk(account, rows)
        contexts, knowledge, targets = zip(*rows, strict=True)
        offsets = pa.array(offsets_of(list(map(len, contexts))), pa.int32())
        turns = _dictionary_encoded(itertools.chain.from_iterable(contexts))
        columns = {
            "context": pa.ListArray.from_arrays(offsets, turns),
            "knowledge": _dictionary_encoded(iter(knowledge)),
            "target": pa.array(targets, pa.large_string()),
        }
        return account.chunk(pa.table(columns))


def holds_splits(head: bytes) -> bool:
    """Whether a file that starts with these bytes is LCCC's object with a part for each split."""
    start = _LCCC_START.match(head)
    return bool(start and start[1])


def _openings(rows: Sequence[tuple[Any, ...]], records: list[int]) -> Iterator[str | None]:
    """Yields the text that each row's dialog begins with, by which a split groups the rows.

    It yields None for a record that holds only the latest turns, and so has lost that text.
    """
    sizes = Counter(records)
    for number, (context, _, target) in enumerate(rows):
        if number and records[number] == records[number - 1]:
            yield ""  # a record's first row decides
        elif sizes[records[number]] > 1:
            yield "\n".join(context)  # of a chat log, which may open with the same greeting as all
        elif number and _continues_row(context, rows[number - 1]):
            yield None
        else:
            yield context[0] if context else target


def _continues_row(context: list[str], previous: tuple[Any, ...]) -> bool:
    """Whether a context continues the dialog of the row before, without showing its first turn.

    It may hold only the latest turns, or all turns as one long text.
    """
    earlier, _, reply = previous
    if not (context and earlier and reply) or context[0] == earlier[0]:
        return False
    if len(context) == len(earlier) == 1:
        added = context[0].removeprefix(earlier[0])
        return 0 < len(added) < len(context[0]) and len(reply) >= 10 and reply in added
    # The rows may be one turn apart, or two if only one side's replies are trained.
    said = [*earlier, reply]
    return any(len(own) > 1 and own == said[-len(own) :] for own in (context, context[:-1]))


def _dictionary_encoded(texts: Iterator[str]) -> pa.Array:
    places: dict[str, int] = {}
    indices = np.fromiter((places.setdefault(text, len(places)) for text in texts), np.int32)
    return pa.DictionaryArray.from_arrays(indices, pa.array(list(places), pa.large_string()))


def _texts(value: Any, name: str) -> list[str]:
    if value is None:
        return []
    return [as_text(item, name) for item in (value if isinstance(value, list) else [value])]


def _turns_of(texts: Sequence[str]) -> list[Message]:
    """Makes messages of a list of bare texts, in which two people take turns."""
    require_few_messages(len(texts))
    roles = (USER, ASSISTANT)
    return [{"role": roles[n % 2], "content": as_text(t, "turn")} for n, t in enumerate(texts)]


def _reply_rows(
    messages: Sequence[Message], knowledge: list[str], max_turns: int, both_reply: bool = False
) -> list[Row]:
    """Gives a row for each trained reply of the assistant, or with `both_reply` of either side."""
    chat, rows = _Chat(knowledge, max_turns), []
    for message in messages:
        role, text = message["role"], message["content"]
        if role == SYSTEM or (role == TOOL and text.strip()):
            chat.add_knowledge(text, is_lasting=role == SYSTEM)
        elif text.strip():  # a call of a tool says nothing
            if chat.speaker and (both_reply or is_trained(message)):
                rows.append((chat.context(), chat.knowledge(), text))
            chat.add_message(role, text)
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

    def add_knowledge(self, text: str, *, is_lasting: bool) -> None:
        """Adds a system message, which lasts, or a tool's result, which serves one question."""
        (self._lasting if is_lasting else self._from_tools).append(text)
        self._knowledge = None

    def add_message(self, role: str, text: str) -> None:
        # Types alternate by turn, so what one side says in a row is one turn.
        if self.speaker not in (None, role):
            self._turns.append("\n".join(self._last_turn))
            self._last_turn = []
        self._last_turn.append(text)
        self.speaker = role
        if role == USER and self._from_tools:  # they served the last question
            self._from_tools, self._knowledge = [], None

    def context(self) -> list[str]:
        """Gives the latest turns, of which there are about `max_turns` at most."""
        # An even number, so that the speakers keep their types.
        dropped = max(0, len(self._turns) + 1 - self._max_turns) // 2 * 2
        return [*self._turns[dropped:], self._join("\n", self._last_turn)]

    def knowledge(self) -> str:
        if self._knowledge is None:
            self._knowledge = self._join(" ", self._lasting + self._from_tools)
        return self._knowledge

    def _join(self, separator: str, parts: list[str]) -> str:
        """Joins texts, and raises BadRecordError once the chat has joined too much.

        A text that grows from row to row is tokenized anew each time, which is quadratic.
        """
        text = separator.join(parts)
        self._joined += len(text) if len(parts) > 1 else 0
        if self._joined > _MAX_JOINED_CHARACTERS:
            raise BadRecordError(
                "the chat's knowledge, or one side's run of messages, grows with so many replies "
                f"that it adds up to over {_MAX_JOINED_CHARACTERS:,} characters; "
                "cut it into several"
            )
        return text
