"""Records to rows of conversations, and those rows back to conversations."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import pyarrow as pa

from trainshards.core.chunk import Chunk
from trainshards.core.columns import Column, with_columns
from trainshards.core.errors import BadRecordError, JobError
from trainshards.core.notices import CountNotice
from trainshards.inputs.accounts import RecordAccount
from trainshards.inputs.records.parser import (
    NOT_UNICODE,
    Fields,
    Parser,
    as_text,
    required,
    with_paths,
)
from trainshards.tasks.chat import cells, spellings
from trainshards.tasks.chat.fields import Record
from trainshards.tasks.chat.messages import Conversation, check, messages_from
from trainshards.tasks.chat.options import ChatInputOptions
from trainshards.tasks.chat.shapes import conversation_in
from trainshards.tasks.chat.tools import as_json, tools_from
from trainshards.tasks.chat.unused import Unused, accounted, judged

# Each holds JSON. The last two are empty where there are no tools, or no pair.
COLUMNS = ("messages", "tools", "rejected")
# Labelled answers have the first of these too, and prompts for RL have the others.
LABEL = Column("kto_label", "bool")
REFERENCE, DATA_SOURCE = Column("reference_answer", "string"), Column("data_source", "string")
MAX_BYTES = 2**22  # tokenizing with offsets takes up to 250 bytes for each

_BAD_ANSWERS = CountNotice(
    "Records whose answer is labelled as bad were filtered out: "
    "{total}. `task=kto` trains on both kinds.",
    "records_labelled_bad",
)
_FOR_RL = (
    "The records were read as prompts for RL, so they are checked and not tokenized. To train on "
    "their answers instead, set `task=sft`."
)


@dataclass(frozen=True, kw_only=True)
class ConversationReader(ChatInputOptions, Parser):
    """Finds the conversation in a record of any shape, for the jobs that make rows of one.

    Attributes:
        kept_fields: Those that the source keeps or splits by, so that they are not unused.
    """

    takes_lists = True
    needs_calls: ClassVar[bool] = True

    kept_fields: Sequence[str] = field(default=(), compare=False)

    @functools.cached_property
    def fields(self) -> Sequence[str]:
        """Those of every shape, and those that the user has named."""
        named = (path.partition(".")[0] for path in self.renames)
        return [*spellings.OF_A_RECORD, *named]

    @functools.cached_property
    def _ignored(self) -> tuple[str, ...]:
        return tuple(name.casefold() for name in self.ignore_fields)

    def unused(self) -> Iterator[tuple[str, str]]:
        """Leaves the options that are off out of the fingerprint, as earlier releases had none."""
        names = (
            "task",
            "chosen_field",
            "rejected_field",
            "data_source",
            "map_fields",
            "ignore_fields",
        )
        return ((name, "while it is off") for name in names if not getattr(self, name))

    def columns_among(self, names: Sequence[str]) -> Sequence[str]:
        """All, since each is accounted for."""
        return names

    def beside(self, names: Sequence[str]) -> "ConversationReader":
        """A copy that takes these fields for used."""
        return replace(self, kept_fields=tuple(names))

    def from_list(self, values: list[Any]) -> Fields:
        """A bare list is a conversation's messages."""
        return {"messages": values}

    def from_columns(self, schema: pa.Schema) -> Callable[[Fields], Fields]:
        """Gives what the same records would be in JSON."""
        decoders = {field.name: cells.decoder_for(field.type) for field in schema}
        return lambda row: {name: decoders[name](value) for name, value in row.items()}

    def from_cells(self, row: Fields) -> Fields:
        """Parses the cells that hold lists or messages."""
        return cells.from_cells(row, *self._parsed_cells)

    @functools.cached_property
    def _parsed_cells(self) -> tuple[set[str], set[str]]:
        lists, turns = set(spellings.WITH_LISTS), set(spellings.WITH_TURNS)
        for path, new in self.renames.items():
            if new in spellings.WITH_LISTS or "." in path:
                lists.add(path.partition(".")[0])
            elif new in spellings.WITH_TURNS:
                turns.add(path)
        return lists, turns

    def opened(self, fields: Fields) -> Record:
        """Raises BadRecordError if the record lacks a field that a flag names."""
        record = Record(fields, self.renames, self._ignored, self.needs_calls)
        for option, (path, new) in self.named_fields.items():
            if record.fields.get(new) is None or not record.is_renamed(new):
                required(with_paths(dict(fields), [path]), path, option)
                raise BadRecordError(f"field {path!r} is left out by `ignore_fields`")
        return record

    def unused_in(self, record: Record, conversation: Conversation) -> list[Unused]:
        """The fields that are left once the conversation is read, and whether each matters."""
        for name in self.kept_fields:
            record.take(record.reach(name))
        if self.completion_field:  # the user has chosen among the answers
            record.spared += (*spellings.CHOSEN, *spellings.REJECTED)
        return judged(record.unused(), conversation, record.spared)


class _Row(NamedTuple):
    messages: bytes
    tools: str
    rejected: bytes | str
    label: bool | None
    reference: str | None
    data_source: str
    opening: str
    unused: Sequence[Unused]


@dataclass(frozen=True, kw_only=True)
class ChatParser(ConversationReader):
    """Gives a row for each conversation, pair or prompt, with its messages in OpenAI's form."""

    @property
    def schema(self) -> pa.Schema:
        """Three columns of text. `chunk` adds those for labels and references."""
        return pa.schema(dict.fromkeys(COLUMNS, pa.large_string()))

    def rows(self, record: Fields, path: str) -> Sequence[tuple[Any, ...]]:
        """Each is a _Row, of which `chunk` makes columns. A bad answer gives none, but for KTO."""
        opened = self.opened(record)
        read = conversation_in(opened, self)
        check(read if self.task == "kto" else read._replace(label=None))
        source = ""
        if read.reference is not None or self.task == "rl":
            source = as_text(opened.take(opened.find(["data_source"])) or "", "data_source")
        conversations = list(self._for_task(read, opened))
        unused = self.unused_in(opened, read)
        return [
            _row(one, self.data_source or source, () if number else unused)
            for number, one in enumerate(conversations)
        ]

    def _for_task(self, read: Conversation, record: Record) -> Iterator[Conversation]:
        if read.rejected and self.task == "kto":
            yield read._replace(rejected=None, label=True)
            yield read._replace(messages=read.rejected, rejected=None, label=False)
        elif read.rejected and self.task == "rl":
            record.leave("rejected", read.rejected[-1]["content"])
            answer = read.messages[-1]["content"]
            yield Conversation(read.messages[: read.fork], read.tools, reference=answer)
        elif read.rejected and self.task == "sft":
            record.leave("rejected", read.rejected[-1]["content"])
            yield read._replace(rejected=None)
        elif self.task == "kto":
            if read.label is None and not record.find(spellings.LABEL):
                raise BadRecordError(
                    "the record has no label of true or false; name its field with `map_fields` "
                    "NAME=kto_tag"
                )
            yield read
        elif read.label is not False:
            yield read._replace(label=None) if read.label else read

    def chunk(self, account: RecordAccount, rows: Sequence[Any]) -> Chunk:
        """Raises JobError for a field that may matter and was not used, or for mixed kinds."""
        chunk = super().chunk(account, [row[: len(COLUMNS)] for row in rows])
        chunk = accounted(chunk, [row.unused for row in rows])
        chunk = chunk.grouped_by(row.opening for row in rows)
        if account.filtered:
            chunk = chunk.counting(records_labelled_bad=account.filtered).noting(_BAD_ANSWERS)
        added = {}
        if self.task == "kto":
            added[LABEL] = pa.array([row.label for row in rows], pa.bool_())
        if any(row.reference is not None for row in rows):
            if any(row.reference is None for row in rows):
                raise JobError(
                    "The input has both conversations and prompts with a reference answer.\n"
                    "Set `task` to sft or rl, or run the job for each kind apart."
                )
            added[REFERENCE] = pa.array([row.reference for row in rows], pa.large_string())
            added[DATA_SOURCE] = pa.array([row.data_source for row in rows], pa.large_string())
            chunk = chunk if self.task else chunk.noting(_FOR_RL)
        return chunk.with_table(with_columns(chunk.table, added))


def _row(conversation: Conversation, data_source: str, unused: Sequence[Unused]) -> _Row:
    import orjson  # reading shards does not need it

    messages, tools, rejected, label, reference = conversation
    other: Any = rejected[-1] if rejected and rejected[:-1] == messages[:-1] else rejected
    try:
        cells = (
            orjson.dumps(messages),
            as_json(tools) if tools else "",
            orjson.dumps(other) if other else "",
        )
    except TypeError:
        raise BadRecordError(NOT_UNICODE) from None
    _require_small(cells)
    return _Row(*cells, label, reference, data_source, conversation.opening, unused)


def conversation_of(
    messages: str | None,
    tools: str | None,
    rejected: str | None,
    label: bool | None = None,
    reference: str | None = None,
) -> Conversation:
    """From a row's cells. It is checked again, since a user's step may have made or changed it."""
    import orjson

    _require_small((messages or "", tools or "", rejected or ""))
    try:
        values, other = orjson.loads(messages or ""), orjson.loads(rejected) if rejected else None
    except ValueError:
        raise BadRecordError("'messages' or 'rejected' is not JSON") from None
    if not isinstance(values, list):
        raise BadRecordError("'messages' is not a list")
    record = Record({}, {}, ())
    chosen, side = messages_from(values, record), None
    if other:
        side = messages_from(other if isinstance(other, list) else [*chosen[:-1], other], record)
    tool_list = [*tools_from(tools), *record.tools] if tools else record.tools
    conversation = Conversation(chosen, tool_list, side, label, reference)
    check(conversation)
    for name, sample in judged(record.unused(), conversation, ()):
        if sample is not None:
            raise BadRecordError(f"the field {name!r} is unknown, and may change what is trained")
    return conversation


def _require_small(texts: Sequence[str | bytes]) -> None:
    if sum(map(len, texts)) > MAX_BYTES:
        raise BadRecordError(f"the conversation is over {MAX_BYTES >> 20} MiB; cut it into several")
