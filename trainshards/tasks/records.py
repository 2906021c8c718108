"""The parsers that keep each record whole, beside the columns that the cleaning steps judge."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from trainshards.core.chunk import Chunk
from trainshards.core.columns import with_columns
from trainshards.core.errors import BadRecordError
from trainshards.inputs.accounts import RecordAccount
from trainshards.inputs.records.parser import Fields, Parser, SoleText, TextParser
from trainshards.tasks.chat import synonyms
from trainshards.tasks.chat.conversation import check_conversation
from trainshards.tasks.chat.reading.parser import COLUMNS, LABEL, REFERENCE, ChatParser, row_of
from trainshards.tasks.chat.reading.shapes import conversation_in

_OR_CONVERSATIONS = "if the records are conversations, set `conversations`"


@dataclass(frozen=True)
class WholeDocuments(TextParser):
    """Gives each document's text."""

    keeps_records = True
    keeps_types: bool = False

    @property
    def sole_text(self) -> SoleText | None:
        """Lets the reader take texts and lines in bulk, unless lines are of no use."""
        return None if self.keeps_types else SoleText(self.text_field, with_lines=True)

    def columns_among(self, names: Sequence[str]) -> Sequence[str]:
        """Reads every column, since all are written."""
        return names

    def from_list(self, values: list[Any]) -> Fields:
        """Rejects a list, which may be the messages of a conversation."""
        raise BadRecordError(f"the record is not a JSON object; {_OR_CONVERSATIONS}")

    def cells(self, record: Fields, path: str) -> tuple[Any, ...]:
        """Gives the text. A record without the field is told both ways to go on."""
        try:
            return super().cells(record, path)
        except BadRecordError as error:
            if self.text_field in record:
                raise
            if not {str(name).casefold() for name in record}.isdisjoint(synonyms.MESSAGES):
                reason = f"the record has no field {self.text_field!r}"
                raise BadRecordError(f"{reason}; {_OR_CONVERSATIONS}") from None
            raise BadRecordError(f"{error}; or {_OR_CONVERSATIONS}") from None


@dataclass(frozen=True, kw_only=True)
class WholeChats(ChatParser):
    """Gives one row for each conversation, pair or prompt, whatever its label and other fields."""

    keeps_records = True
    keeps_types: bool = False

    def rows(self, record: Fields, path: str) -> Sequence[tuple[Any, ...]]:
        """Gives the row. What to train on is left to the job that reads the output."""
        conversation = conversation_in(self.record_of(record), self)
        check_conversation(conversation._replace(label=None))
        return [row_of(conversation, "", ())]

    def chunk(self, account: RecordAccount, rows: Sequence[Any]) -> Chunk:
        """Makes the table. Without a reference answer or a label, those are empty and good."""
        chunk = Parser.chunk(self, account, [row[: len(COLUMNS)] for row in rows])
        references = pa.array([row.reference or "" for row in rows], pa.large_string())
        labels = pa.array([row.label is not False for row in rows], pa.bool_())
        chunk = chunk.with_table(with_columns(chunk.table, {REFERENCE: references, LABEL: labels}))
        return chunk.grouped_by(row.first_question for row in rows)
