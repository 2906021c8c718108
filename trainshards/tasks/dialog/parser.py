"""Turns of a conversation: Fengshen's `context`, `knowledge` and `target`, or a chat log."""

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
from trainshards.inputs.records.parser import Fields, as_text, required, text_field
from trainshards.tasks.chat import spellings
from trainshards.tasks.chat.fields import Record
from trainshards.tasks.chat.parser import ConversationReader
from trainshards.tasks.chat.shapes import conversation_in
from trainshards.tasks.chat.unused import Unused, accounted
from trainshards.tasks.dialog.chats import Row, chat_rows, turns_of

_OF_A_CHAT = (*spellings.MESSAGES, *spellings.PROMPT, *spellings.CHOSEN)
_LCCC_PARTS = {"train": "train", "validation": "valid", "test": "test"}
_LCCC_START = re.compile(rb'\s*(\{\s*"(train|valid|test)"\s*:\s*)?\[\s*\[\s*"')
_MAX_PLAIN_CHARACTERS = 2**26


@dataclass(frozen=True)
class DialogParser(ConversationReader):
    """A chat's rows look back on `max_turns` turns, since all of a long one would be quadratic.

    `split` is the output's, and chooses the part of a file that holds several.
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
                    f"{', '.join(container)}.\nSave the wanted part as a JSON array of its own."
                )
            container = container[part]
        yield from map(self.from_list, container)

    def rows(self, record: Fields, path: str) -> Sequence[tuple[Any, ...]]:
        """A chat gives a row for each reply. After its cells, a row has the unused fields."""
        opened = self.opened(record)
        knowledge = _texts(opened.take("knowledge"), "knowledge")
        fields = opened.fields
        is_pair = fields.get("context") is not None and fields.get("target") is not None
        if opened.find(["messages"] if is_pair else _OF_A_CHAT):
            knowledge += _texts(opened.take("system") or None, "system")
            rows, unused = self._chat_rows(opened, knowledge)
            return [(*row, () if number else unused) for number, row in enumerate(rows)]
        fields = {**record, **fields}  # a reject lists them all
        context = _texts(required(fields, "context"), "context")
        return [(context, " ".join(knowledge), text_field(fields, "target"), ())]

    def _chat_rows(self, record: Record, knowledge: list[str]) -> tuple[list[Row], list[Unused]]:
        """System messages and tools add to the knowledge. A bad answer gives no row."""
        name = record.find(spellings.MESSAGES) or ""
        turns = record.fields.get(name)
        are_texts = isinstance(turns, list) and all(isinstance(turn, str) for turn in turns)
        if are_texts:
            record.fields[name] = turns_of(record.fields[name])
        try:
            read = conversation_in(record, self)
        except BadRecordError as error:  # its advice names flags that only the job chat has
            reason = re.sub(r"; set `.*", "; `map_fields` can name its fields", str(error))
            raise BadRecordError(reason) from None
        if read.label is False:
            return [], []
        if read.rejected:
            record.leave("rejected", read.rejected[-1]["content"])
        rows = chat_rows(read.messages, knowledge, self.max_turns, both_reply=are_texts)
        return rows, self.unused_in(record, read)

    def chunk(self, account: RecordAccount, rows: Sequence[tuple[Any, ...]]) -> Chunk:
        """The turns of one dialog are a group, which a split keeps together."""
        unused, rows = [row[-1] for row in rows], [row[:-1] for row in rows]
        chunk = accounted(self._as_table(account, rows), unused)
        return chunk.grouped_by(_openings(rows, chunk.places.record_ordinals().tolist()))

    def _as_table(self, account: RecordAccount, rows: Sequence[tuple[Any, ...]]) -> Chunk:
        """Where long chats repeat too much text, the columns hold indices into a dictionary."""
        sizes = itertools.accumulate(sum(map(len, turns)) + len(text) for turns, text, _ in rows)
        if all(size <= _MAX_PLAIN_CHARACTERS for size in sizes):
            return super().chunk(account, rows)
        contexts, knowledge, targets = zip(*rows, strict=True)
        offsets = pa.array(offsets_of(list(map(len, contexts))), pa.int32())
        turns = _shared(itertools.chain.from_iterable(contexts))
        columns = {
            "context": pa.ListArray.from_arrays(offsets, turns),
            "knowledge": _shared(iter(knowledge)),
            "target": pa.array(targets, pa.large_string()),
        }
        return account.chunk(pa.table(columns))


def holds_splits(head: bytes) -> bool:
    """Whether a file that starts so is LCCC's object with a part for each split."""
    start = _LCCC_START.match(head)
    return bool(start and start[1])


def _openings(rows: Sequence[tuple[Any, ...]], records: list[int]) -> Iterator[str | None]:
    """Gives what each row's dialog begins with, or None if its record has lost that."""
    sizes = Counter(records)
    for number, (context, _, target) in enumerate(rows):
        if number and records[number] == records[number - 1]:
            yield ""  # a record's first row decides
        elif sizes[records[number]] > 1:
            yield "\n".join(context)  # of a chat log, which may open with the same greeting as all
        elif number and _hides_its_opening(context, rows[number - 1]):
            yield None
        else:
            yield context[0] if context else target


def _hides_its_opening(context: list[str], previous: tuple[Any, ...]) -> bool:
    """Whether a context goes on from the row before, as its latest turns or as one long text."""
    earlier, _, reply = previous
    if not (context and earlier and reply) or context[0] == earlier[0]:
        return False
    if len(context) == len(earlier) == 1:
        added = context[0].removeprefix(earlier[0])
        return 0 < len(added) < len(context[0]) and len(reply) >= 10 and reply in added
    # The rows may be one turn apart, or two if only one side's replies are trained.
    said = [*earlier, reply]
    return any(len(own) > 1 and own == said[-len(own) :] for own in (context, context[:-1]))


def _shared(texts: Iterator[str]) -> pa.Array:
    places: dict[str, int] = {}
    indices = np.fromiter((places.setdefault(text, len(places)) for text in texts), np.int32)
    return pa.DictionaryArray.from_arrays(indices, pa.array(list(places), pa.large_string()))


def _texts(value: Any, name: str) -> list[str]:
    items = value if isinstance(value, list) else [] if value is None else [value]
    return [as_text(item, name) for item in items]
