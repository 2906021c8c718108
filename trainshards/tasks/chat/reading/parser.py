"""Turns records into rows of conversations as JSON text, and reads such rows back.

It also restores the lists and objects that Parquet, Arrow and CSV store in their own ways.
"""

import ast
import functools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import pyarrow as pa

from trainshards.core.arrays import is_list
from trainshards.core.chunk import Chunk
from trainshards.core.columns import Column, with_columns
from trainshards.core.errors import BadRecordError, JobError
from trainshards.core.notices import CountNotice
from trainshards.core.options import values_of
from trainshards.inputs.accounts import RecordAccount
from trainshards.inputs.records.parser import (
    NOT_UNICODE,
    Fields,
    Parser,
    as_text,
    required,
    with_paths,
)
from trainshards.tasks.chat import synonyms
from trainshards.tasks.chat.conversation import Conversation, check_conversation
from trainshards.tasks.chat.options import ChatInputOptions, FieldOptions
from trainshards.tasks.chat.reading.messages import as_json, messages_from, tools_from
from trainshards.tasks.chat.reading.record import Record, json_or_text
from trainshards.tasks.chat.reading.shapes import conversation_in
from trainshards.tasks.chat.reading.unused import Unused, classify_unused, count_unused

# The columns that the parser gives. Each holds JSON, or is empty without tools or without a pair.
COLUMNS = ("messages", "tools", "rejected")
# Labelled answers also have LABEL, and prompts for RL have REFERENCE and DATA_SOURCE.
LABEL = Column("kto_label", "bool")
REFERENCE, DATA_SOURCE = Column("reference_answer", "string"), Column("data_source", "string")
MAX_BYTES = 2**22  # tokenizing with offsets takes up to 250 bytes of memory for each byte

_BAD_ANSWERS = CountNotice(
    "Records whose answer is labelled as bad were filtered out: "
    "{total}. `task=kto` trains on both kinds.",
    "records_labelled_bad",
)
_FOR_RL = (
    "The records were read as prompts for RL, so they are checked and not tokenized. To train on "
    "their answers instead, set `task=sft`."
)

_STARTS_LIKE_MESSAGES = re.compile(r"""\s*(\[\s*'?)?\{\s*(["'])(role|content|from|value)\2\s*:""")
_STARTS_LIKE_A_CONVERSATION = re.compile(r"\{'messages':")
_STARTS_LIKE_PARTS = re.compile(r"""\[\{(["'])type\1: *\1text\1""")
_TEXT_FIELDS = ("content", "value", "text", "arguments", "reasoning_content", "description")
_IN_JSON = re.compile(r'".*"|\[\{"type".*\]')
_STRING = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\""""
# What NumPy prints otherwise than Python: its wrapper, and no comma between items.
_NUMPY = re.compile(
    rf"""(?P<kept>{_STRING}|\}})(?P<gap>\s+(?=['"{{]))?"""
    r"""|array\(|,\s*dtype=object\)(?P<next>\s+(?=a))?"""
)


@dataclass(frozen=True, kw_only=True)
class ConversationReader(ChatInputOptions, Parser):
    """The part of a parser that `chat` and `dialog` share: it finds conversations of any shape.

    Attributes:
        needs_calls: False for a job that leaves tool calls out, so that a broken one does no harm.
        kept_fields: The fields that are kept, or that a step reads, which therefore count as used.
    """

    takes_lists = True
    needs_calls: ClassVar[bool] = True

    kept_fields: Sequence[str] = field(default=(), compare=False)

    @functools.cached_property
    def fields(self) -> Sequence[str]:
        """The fields of every known shape, and those that the user has named."""
        named = (path.partition(".")[0] for path in self.renames)
        return [*synonyms.OF_A_RECORD, *named]

    @functools.cached_property
    def _ignored(self) -> tuple[str, ...]:
        return tuple(name.casefold() for name in self.ignore_fields)

    def unused(self) -> Iterator[tuple[str, str]]:
        """Yields the newer options while they are off, so older outputs keep their fingerprint."""
        names = ("task", "chosen_field", "rejected_field", "data_source")
        for name in (*names, *values_of(self, FieldOptions)):
            if not getattr(self, name):
                yield name, "while it is off"

    def columns_among(self, names: Sequence[str]) -> Sequence[str]:
        """Reads every column, since the unused ones have to be checked too."""
        return names

    def beside(self, names: Sequence[str]) -> "ConversationReader":
        """Gives a copy that counts these fields as used, since the source keeps them."""
        return replace(self, kept_fields=tuple(names))

    def from_list(self, values: list[Any]) -> Fields:
        """Takes a record that is a bare list for the messages of a conversation."""
        return {"messages": values}

    def from_columns(self, schema: pa.Schema) -> Callable[[Fields], Fields]:
        """Gives a function that turns a row of Parquet or Arrow into what it would be in JSON."""
        decoders = {field.name: _decoder_for(field.type) for field in schema}
        return lambda row: {name: decoders[name](value) for name, value in row.items()}

    def from_cells(self, row: Fields) -> Fields:
        """Parses the cells of a CSV row that hold lists or messages."""
        lists, texts_or_messages = self._parsed_cells
        parsed = dict(row)
        for name, cell in row.items():
            folded = name.casefold()
            is_parts = folded in synonyms.SYSTEM and _STARTS_LIKE_PARTS.match(cell)
            if (folded in lists and cell) or is_parts:
                parsed[name] = _parse_cell(cell)
            elif folded in texts_or_messages:
                parsed[name] = _messages_or_text(name, cell)
        return parsed

    @functools.cached_property
    def _parsed_cells(self) -> tuple[set[str], set[str]]:
        """The columns of CSV that hold lists, and those that hold either text or messages."""
        lists, turns = set(synonyms.WITH_LISTS), set(synonyms.WITH_TURNS)
        for path, new in self.renames.items():
            if new in synonyms.WITH_LISTS or "." in path:
                lists.add(path.partition(".")[0])
            elif new in synonyms.WITH_TURNS:
                turns.add(path)
        return lists, turns

    def record_of(self, fields: Fields) -> Record:
        """Renames a record's fields. Raises BadRecordError if one that a flag names is missing."""
        record = Record(fields, self.renames, self._ignored, self.needs_calls)
        for option, (path, new) in self.named_fields.items():
            if record.fields.get(new) is None or not record.is_renamed(new):
                # This raises if the field is absent, with a message that lists those that exist.
                required(with_paths(dict(fields), [path]), path, option)
                raise BadRecordError(f"field {path!r} is left out by `ignore_fields`")
        return record

    def unused_in(self, record: Record, conversation: Conversation) -> list[Unused]:
        """Lists the fields that remain after reading the conversation, and whether each matters."""
        if record.is_used_up:
            return []
        for name in self.kept_fields:
            record.take(record.reach(name))
        if self.completion_field:  # the user has chosen among the answers
            record.ignorable += (*synonyms.CHOSEN, *synonyms.REJECTED)
        return classify_unused(record.unused(), conversation, record.ignorable)


class _Row(NamedTuple):
    """The cells of COLUMNS, followed by what `ChatParser.chunk` needs beside them."""

    messages: bytes
    tools: str
    rejected: bytes | str
    label: bool | None
    reference: str | None
    data_source: str
    first_question: str
    unused: Sequence[Unused]


@dataclass(frozen=True, kw_only=True)
class ChatParser(ConversationReader):
    """Gives a row for each conversation, pair or prompt, with its messages in OpenAI's form."""

    why_filtered = "its answer is labelled as bad"

    @property
    def schema(self) -> pa.Schema:
        """Three columns of text. `chunk` adds those for labels and references."""
        return pa.schema(dict.fromkeys(COLUMNS, pa.large_string()))

    def rows(self, record: Fields, path: str) -> Sequence[tuple[Any, ...]]:
        """Gives a record's `_Row`. For KTO a pair gives two, and otherwise a bad answer none."""
        unread = self.record_of(record)
        read = conversation_in(unread, self)
        drops_label = read.label is not None and self.task != "kto"
        check_conversation(read._replace(label=None) if drops_label else read)
        source = ""
        if read.reference is not None or self.task == "rl":
            source = as_text(unread.take(unread.find(["data_source"])) or "", "data_source")
        conversations = list(self._for_task(read, unread))
        unused = self.unused_in(unread, read)
        source = self.data_source or source
        # A record's unused fields are counted once, with its first row.
        return [row_of(one, source, () if n else unused) for n, one in enumerate(conversations)]

    def _for_task(self, read: Conversation, record: Record) -> Iterator[Conversation]:
        """Yields what the task trains on, such as only the chosen side of a pair for SFT."""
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
            if read.label is None and not record.find(synonyms.LABEL):
                raise BadRecordError(
                    "the record has no label of true or false; name its field with `map_fields` "
                    "NAME=kto_tag"
                )
            yield read
        elif read.label is not False:
            yield read._replace(label=None) if read.label else read

    def chunk(self, account: RecordAccount, rows: Sequence[Any]) -> Chunk:
        """Makes the table. Raises JobError for an unused field that matters, or for mixed kinds."""
        chunk = super().chunk(account, [row[: len(COLUMNS)] for row in rows])
        chunk = count_unused(chunk, [row.unused for row in rows])
        chunk = chunk.grouped_by(row.first_question for row in rows)
        chunk = chunk.reporting(_BAD_ANSWERS, len(account.dropped))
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


def row_of(conversation: Conversation, data_source: str, unused: Sequence[Unused]) -> _Row:
    """Encodes a conversation. Raises BadRecordError if it is too large or not valid Unicode."""
    import orjson  # reading shards does not need it

    messages, tools, rejected, label, reference = conversation
    other: Any = rejected
    if rejected and rejected[:-1] == messages[:-1]:  # the usual pair stores its prompt once
        other = rejected[-1]
    try:
        cells = (
            orjson.dumps(messages),
            as_json(tools) if tools else "",
            orjson.dumps(other) if other else "",
        )
    except TypeError:
        raise BadRecordError(NOT_UNICODE) from None
    _require_small(cells)
    return _Row(*cells, label, reference, data_source, conversation.first_question, unused)


def conversation_of(
    messages: str | None,
    tools: str | None,
    rejected: str | None,
    label: bool | None = None,
    reference: str | None = None,
) -> Conversation:
    """Reads a row's cells back, and checks them again, since a user's step may have made them."""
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
    check_conversation(conversation)
    if record.is_used_up:
        return conversation
    for name, sample in classify_unused(record.unused(), conversation, ()):
        if sample is not None:
            raise BadRecordError(f"the field {name!r} is unknown, and may change what is trained")
    return conversation


def _require_small(texts: Sequence[str | bytes]) -> None:
    if sum(map(len, texts)) > MAX_BYTES:
        raise BadRecordError(f"the conversation is over {MAX_BYTES >> 20} MiB; cut it into several")


def _decoder_for(kind: pa.DataType) -> Callable[[Any], Any]:
    """Gives a function that turns a Python value of this Arrow type into what it was in JSON.

    A struct has the fields of all the others in its column as nulls, which a template would print.
    Where the values are too unlike for a struct, `datasets` writes them with Arrow's JSON type.
    """
    if getattr(kind, "extension_name", None) == "arrow.json":
        return json_or_text
    if pa.types.is_struct(kind):
        fields = {field.name: _decoder_for(field.type) for field in kind}
        return lambda one: one and {n: fields[n](v) for n, v in one.items() if v is not None}
    if pa.types.is_map(kind):
        item = _decoder_for(kind.item_type)
        return lambda pairs: {key: item(value) for key, value in dict(pairs or ()).items()}
    if is_list(kind):
        item = _decoder_for(kind.value_type)
        return lambda values: values and list(map(item, values))
    return lambda value: value


def _messages_or_text(name: str, cell: str) -> Any:
    """Parses a CSV cell only if it holds messages, since an answer may be JSON too."""
    if _STARTS_LIKE_A_CONVERSATION.match(cell):
        return _parse_cell(cell)
    if start := _STARTS_LIKE_MESSAGES.match(cell):
        value = _parse_cell(cell)
        if _are_all_messages(value):
            return value
        if isinstance(value, str) and "'" in start[0]:  # Python printed them, and left some out
            raise BadRecordError(f"field {name!r} has messages that cannot be read; save as JSON")
    return cell


def _parse_cell(cell: str) -> Any:
    """Parses JSON, or a value as pandas and `datasets` print it. Other text stays as it is."""
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        value = _restored(ast.literal_eval(_NUMPY.sub(_as_python, cell)))
        _require_plain_contents(value)
        return value
    return cell


def _as_python(match: re.Match[str]) -> str:
    return (match["kept"] or "") + ("," if match["gap"] or match["next"] else "")


def _are_all_messages(value: Any) -> bool:
    """Whether a value is a message or a list of them. It is strict, as answers may be JSON too."""
    return all(
        isinstance(one, dict) and ("role" in one or {"from", "value"} <= one.keys())
        for one in (value if isinstance(value, list) else [value])
    )


def _restored(value: Any, key: str = "") -> Any:
    """Drops the null fields of a printed Arrow value, and parses the objects that are JSON text."""
    if isinstance(value, dict):
        return {name: _restored(item, name) for name, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_restored(item) for item in value]
    is_object = isinstance(value, str) and value.startswith('{"') and key not in _TEXT_FIELDS
    return json_or_text(value) if is_object else value


def _require_plain_contents(value: Any) -> None:
    """Rejects printed messages whose contents may or may not be JSON in quotes.

    `datasets` prints every content as JSON if some are text and others are lists of parts.
    """
    messages = [one for one in value if isinstance(one, dict)] if isinstance(value, list) else []
    if len(messages) > 1 and all(_IN_JSON.fullmatch(str(one.get("content"))) for one in messages):
        raise BadRecordError("every message's text may be JSON in quotes; save the file as JSON")
