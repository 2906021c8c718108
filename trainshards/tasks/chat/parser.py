"""Records to rows of conversations, and those rows back to conversations."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from trainshards.core.chunk import Chunk, total_of
from trainshards.core.errors import BadRecordError
from trainshards.inputs.ledger import Ledger
from trainshards.inputs.records.parser import NOT_UNICODE, Fields, Parser
from trainshards.tasks.chat import cells, shapes
from trainshards.tasks.chat.messages import Conversation, check, messages_from
from trainshards.tasks.chat.options import ChatInputOptions
from trainshards.tasks.chat.tools import as_json, tools_from

# Each holds JSON. The last two are empty where there are no tools, or no pair.
COLUMNS = ("messages", "tools", "rejected")
MAX_BYTES = 2**22  # tokenizing with offsets takes up to 250 bytes for each

_ROLE = re.compile(rb'"role":"\w+",|,"role":"\w+"')
_OFTEN_IN_PROMPTS = ("context", "system_prompt", "documents", "chat_template_kwargs")
_UNDESIRABLE = (
    f"Warning: {total_of('records_labelled_false')} records have a 'label' of false, which KTO "
    "gives to bad answers. They are trained like any other, so filter them out first."
)


@dataclass(frozen=True, kw_only=True)
class ChatParser(ChatInputOptions, Parser):
    """Gives a row for each conversation or pair, with its messages in OpenAI's form."""

    @property
    def fields(self) -> Sequence[str]:
        """Those of every shape, the named ones, and those that it warns of."""
        return [*filter(None, self._named), *shapes.FIELDS, *_OFTEN_IN_PROMPTS, "label"]

    @property
    def _named(self) -> tuple[str | None, str | None]:
        return self.prompt_field, self.completion_field

    @property
    def schema(self) -> pa.Schema:
        """Three columns of text."""
        return pa.schema(dict.fromkeys(COLUMNS, pa.large_string()))

    def columns_among(self, names: Sequence[str]) -> Sequence[str]:
        """All, where a reject may have to list them."""
        has_shape = not {"messages", "conversations", "instruction", "prompt"}.isdisjoint(names)
        is_found = all(name in names for name in self._named if name) and (
            has_shape or self.prompt_field
        )
        return super().columns_among(names) if is_found else names

    def from_list(self, values: list[Any]) -> Fields:
        """A bare list is a conversation's messages."""
        return {"messages": values}

    def from_columns(self, schema: pa.Schema) -> Callable[[Fields], Fields]:
        """Gives what the same records would be in JSON."""
        decoders = {field.name: cells.decoder_for(field.type) for field in schema}
        return lambda row: {name: decoders[name](value) for name, value in row.items()}

    def from_cells(self, row: Fields) -> Fields:
        """Parses the cells that hold lists or messages."""
        named = filter(None, self._named)
        return cells.from_cells(row, shapes.LIST_FIELDS, (*shapes.TURN_FIELDS, *named))

    def rows(self, record: Fields, path: str) -> Sequence[tuple[Any, ...]]:
        """After the columns come the names of the fields to warn of, which `chunk` takes off."""
        import orjson  # reading shards does not need it

        messages, tools, rejected = conversation = shapes.conversation_in(record, self)
        check(conversation)
        try:
            row = (
                orjson.dumps(messages),
                as_json(tools) if tools else "",
                orjson.dumps(rejected) if rejected else "",
            )
        except TypeError:
            raise BadRecordError(NOT_UNICODE) from None
        _require_small(row)
        return [(*row, *self._ignored(record))]

    def _ignored(self, record: Fields) -> Iterator[str]:
        names = (*_OFTEN_IN_PROMPTS, "input") if self.prompt_field else _OFTEN_IN_PROMPTS
        yield from (name for name in names if record.get(name) and name not in self._named)
        label = record.get("label")
        if (label is False or label in ("false", "False", "FALSE")) and "label" not in self._named:
            yield "label"

    def chunk(self, ledger: Ledger, rows: Sequence[tuple[Any, ...]]) -> Chunk:
        """Warns of the fields that the user may expect to count."""
        width = len(COLUMNS)
        ignored = Counter(name for row in rows for name in row[width:])
        chunk = super().chunk(ledger, [row[:width] for row in rows])
        chunk = chunk.grouped_by(_opening_of(messages) for messages, *_ in rows)
        if count := ignored.pop("label", 0):
            chunk = chunk.counting(records_labelled_false=count).noting(_UNDESIRABLE)
        return chunk.noting(
            *(
                f"Warning: records have the field {name!r}, which was left out, so their answers "
                "may rest on what the model never sees."
                for name in sorted(ignored)
            )
        )


def _opening_of(messages: bytes) -> bytes:
    """The messages up to the first question, which its answers and its later turns all share."""
    question = messages.find(b'"role":"user"')
    answer = messages.find(b'"role":"assistant"', max(question, 0))
    opening = messages[: messages.rfind(b",{", 0, answer)] if answer > 0 else messages
    # The keys of a message may come in either order.
    return _ROLE.sub(b"", opening)


def conversation_of(messages: str | None, tools: str | None, rejected: str | None) -> Conversation:
    """From a row's cells. It is checked again, since a user's step may have made or changed it."""
    import orjson

    _require_small((messages or "", tools or "", rejected or ""))
    try:
        values, other = orjson.loads(messages or ""), orjson.loads(rejected) if rejected else None
    except ValueError:
        raise BadRecordError("'messages' or 'rejected' is not JSON") from None
    if not isinstance(values, list):
        raise BadRecordError("'messages' is not a list")
    conversation = Conversation(
        messages_from(values),
        tools_from(tools) if tools else [],
        messages_from([other])[0] if other else None,
    )
    check(conversation)
    return conversation


def _require_small(texts: Sequence[str | bytes]) -> None:
    if sum(map(len, texts)) > MAX_BYTES:
        raise BadRecordError(f"the conversation is over {MAX_BYTES >> 20} MiB; cut it into several")
