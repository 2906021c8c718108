"""LoRA's corpus: documents as text or as ids, with the `book` and `num_words` of its .info file."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainshards.core.arrays import Array, Ragged, contiguous
from trainshards.core.chunk import Chunk
from trainshards.core.columns import find_column, with_columns
from trainshards.formats.bin import BOOK, NUM_WORDS
from trainshards.inputs.accounts import RecordAccount
from trainshards.inputs.options import TextOptions
from trainshards.inputs.records.parser import (
    Fields,
    SoleText,
    TextParser,
    as_text,
    count_field,
    ids_field,
)
from trainshards.ops.step import Step


@dataclass(frozen=True)
class CorpusParser(TextParser):
    """Parses a record that holds either text, or LoRA's ids with a count of words."""

    @property
    def fields(self) -> Sequence[str]:
        """Adds the fields of LoRA's tokenized lines."""
        return [*super().fields, "book", "tokens", "num_words"]

    @property
    def schema(self) -> pa.Schema:
        """In each row, either `text` or `input_ids` is null."""
        ids = pa.large_list(pa.int64())
        return pa.schema(
            [("text", pa.large_string()), ("input_ids", ids), BOOK.field(), NUM_WORDS.field()]
        )

    def cells(self, record: Fields, path: str) -> tuple[Any, ...]:
        """Prefers text to `tokens`. A record that names no book gets its file's name."""
        book = record.get("book")
        name = _printable_name(path) if book is None else as_text(str(book), "book")
        if self.text_field in record or not self._means_tokens(record):
            return *super().cells(record, path), None, name, 0
        words = count_field(record, "num_words") if "num_words" in record else 0
        return None, ids_field(record, "tokens"), name, words

    @property
    def sole_text(self) -> SoleText | None:
        """Lets the reader take the texts in bulk, except from records that name their book."""
        return SoleText(self.text_field, unless=("book",))

    def table_of(self, texts: pa.Array, paths: Sequence[str], counts: Sequence[int]) -> pa.Table:
        """Makes rows of texts that were read in bulk. Their book is the file's name."""
        _, of_ids, of_books, of_words = self.schema.types
        names = pa.array(map(_printable_name, paths), of_books)
        if len(names) == 1:
            books = pa.repeat(names[0], len(texts))
        else:
            books = names.take(np.repeat(np.arange(len(names)), counts))
        ids, words = pa.nulls(len(texts), of_ids), pa.repeat(pa.scalar(0, of_words), len(texts))
        return pa.Table.from_arrays([texts, ids, books, words], schema=self.schema)

    def columns_among(self, names: Sequence[str]) -> Sequence[str]:
        """Picks the columns to read. With `tokens`, no text is needed unless a field is named."""
        if "tokens" in names and self.text_field == TextOptions.text_field:
            return [name for name in names if name in self.fields]
        return super().columns_among(names)

    def chunk(self, account: RecordAccount, rows: Sequence[tuple[Any, ...]]) -> Chunk:
        """Adds a notice if any record gave ids, since another tokenizer may have made them."""
        chunk = super().chunk(account, rows)
        if not chunk.table["text"].null_count:
            return chunk
        return chunk.noting(
            f"Records with no field {self.text_field!r} gave the ids in their field 'tokens'."
        )

    def _means_tokens(self, record: Fields) -> bool:
        """Whether a record without the text field should give the ids in its field `tokens`.

        Not if the user named that field and the record has other text, since then the name is
        probably misspelt.
        """
        if "tokens" not in record:
            return False
        return self.text_field == TextOptions.text_field or not any(
            isinstance(value, str | bytes) for name, value in record.items() if name != "book"
        )


@dataclass(frozen=True)
class WordCount(Step):
    """Counts the words between ASCII white space. A row without text keeps its count."""

    column: str

    def __call__(self, chunk: Chunk) -> Chunk:
        """Puts the counts in the auxiliary column that the bin format writes."""
        texts = chunk.table[find_column(chunk.table, self.column).name]
        text = Ragged.from_arrow(texts.fill_null(""))
        # A word starts at each byte above the space that follows a space or begins a text.
        starts_word: Array = text.values > ord(" ")
        first_bytes = text.offsets[:-1][text.lengths > 0]
        starts_text = starts_word[first_bytes]
        starts_word[1:] &= text.values[:-1] <= ord(" ")
        starts_word[first_bytes] = starts_text
        words = pa.array(np.diff(np.searchsorted(np.flatnonzero(starts_word), text.offsets)))
        if NUM_WORDS.name in chunk.table.column_names:
            words = contiguous(pc.if_else(texts.is_valid(), words, chunk.table[NUM_WORDS.name]))
        return chunk.with_table(with_columns(chunk.table, {NUM_WORDS: words}))


def _printable_name(path: str) -> str:
    return path.rpartition("/")[2].encode(errors="replace").decode()
