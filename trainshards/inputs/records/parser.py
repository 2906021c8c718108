"""What a job makes of one record, and the checks on single fields."""

import array
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa

from trainshards.core.arrays import Array, Ragged
from trainshards.core.chunk import Chunk
from trainshards.core.errors import BadRecordError
from trainshards.core.field_paths import dead_end, follow
from trainshards.core.field_paths import field_names as field_names
from trainshards.inputs.accounts import RecordAccount
from trainshards.inputs.options import TextOptions

Fields = Mapping[str, Any]
# A position, the record or the BadRecordError that stands for it, and about its size.
Found = tuple[int, Any, int]

ID_FIELDS = ("id", "qid", "_id", "uid", "uuid")
NOT_UNICODE = "the text is not valid UTF-8; `encoding` names another encoding"


class PlainText(NamedTuple):
    """A line or a whole file that is not JSON."""

    text: str


class SoleText(NamedTuple):
    """Says that a record's row is just the text in `field`, unless it has a field in `unless`.

    `with_lines` asks for the lines themselves too.
    The source adds the fields that it reads `beside` the text, and which of those are `kept`.
    """

    field: str
    unless: tuple[str, ...] = ()
    with_lines: bool = False
    beside: Sequence[str] = ()
    kept: Sequence[str] = ()

    @property
    def takes_bare_text(self) -> bool:
        """Whether a text that is not JSON gives a row of just that text, too."""
        is_id_or_unless = self.field.casefold() in (*ID_FIELDS, *self.unless)
        return not (self.with_lines or self.beside or is_id_or_unless)


class Parser(ABC):
    """Makes a job's rows of each record. Any method may raise BadRecordError to reject one.

    A subclass gives `fields`, `schema` and `rows`. The other methods let it take more kinds of
    input.
    """

    # A column to add, with the position of each row's record in the whole input, from 0.
    position_column: ClassVar[str | None] = None
    # Whether a line that is a list of messages is one record, for `from_list`.
    takes_lists: ClassVar[bool] = False
    # Whether the fingerprint lists `keep` even if it is empty, as those of stored outputs do.
    always_lists_keep: ClassVar[bool] = False
    # Whether each row also gets its whole record, as a line of JSON in the column `record`.
    keeps_records: ClassVar[bool] = False
    # Whether that column holds rows of Parquet or Arrow instead, with their types.
    keeps_types: bool = False
    # What dropped.jsonl says of a record for which `rows` gives none.
    why_filtered: ClassVar[str] = "the record holds nothing to make a row of"

    @property
    @abstractmethod
    def fields(self) -> Sequence[str]:
        """The fields that it may read. A record of its kind has one of them.

        One may be a path, whose value `rows` then finds in the record under that whole name.
        """

    @property
    @abstractmethod
    def schema(self) -> pa.Schema:
        """The columns that `rows` gives values for, in that order."""

    @abstractmethod
    def rows(self, record: Fields, path: str) -> Sequence[tuple[Any, ...]]:
        """Gives a record's rows, with a value for each column. If none, the record is filtered."""

    def chunk(self, account: RecordAccount, rows: Sequence[tuple[Any, ...]]) -> Chunk:
        """Makes a table of the rows that the account has accepted."""
        schema = self.schema
        columns = zip(*rows, strict=True) if rows else [[]] * len(schema)
        arrays = [pa.array(cells, field.type) for cells, field in zip(columns, schema, strict=True)]
        return account.chunk(pa.Table.from_arrays(arrays, schema=schema))

    @property
    def sole_text(self) -> SoleText | None:
        """Allows the fast path, which reads one text from many lines at once for `table_of`.

        `chunk` then gets only the other rows, and must keep them all.
        """
        return None

    def table_of(self, texts: pa.Array, paths: Sequence[str], counts: Sequence[int]) -> pa.Table:
        """What `rows` would make of records with these texts, none of which is empty.

        They come from the files at `paths` in turn, `counts` from each.
        """
        return pa.Table.from_arrays([texts], schema=self.schema)

    def columns_among(self, names: Sequence[str]) -> Sequence[str]:
        """Chooses which of a file's columns to read.

        If it knows none of them it takes all, so that a reject can list them.
        """
        return [name for name in names if name in self.fields] or names

    def beside(self, names: Sequence[str]) -> "Parser":
        """The parser to use where the source keeps these fields, or reads them for a step."""
        return self

    def infers_type(self, field: str) -> bool:
        """Whether it takes numbers as well as text for a field, where a CSV file leaves it open."""
        return False

    def is_plain_text(self, head: bytes) -> bool:
        """Whether `from_text` may make records of a file that starts so."""
        return False

    def from_text(self, text: str, path: str) -> Fields:
        """Makes a record of text that is not JSON. By default, it is rejected."""
        raise BadRecordError("the line is not JSON")

    def from_list(self, values: list[Any]) -> Fields:
        """Makes a record of a JSON array. By default, it is rejected."""
        raise BadRecordError("the record is not a JSON object")

    def from_columns(self, schema: pa.Schema) -> Callable[[Fields], Fields]:
        """Makes records of the rows of Parquet or Arrow. By default, they stay as they are."""
        return lambda row: row

    def from_cells(self, row: Fields) -> Fields:
        """Makes a record of a row of CSV. By default, it stays as it is."""
        return row

    def names_without_header(self, cells: Sequence[str]) -> list[str] | None:
        """Names the columns of a table whose first row is a record. By default, it never is."""
        return None

    def is_container(self, head: bytes) -> bool:
        """Whether a file that starts so is one JSON object with the records inside it."""
        return False

    def unpack(self, container: Any) -> Iterator[Any]:
        """Yields the records in such an object.

        Raises LookupError or TypeError if the object is not of its kind after all.
        """
        yield container

    def is_grouped(self, head: bytes) -> bool:
        """Whether a file that starts so is JSON Lines with several records to a line."""
        return False

    def ungroup(self, group: Any) -> Sequence[Any]:
        """The records of one such line. A malformed one is given as it is."""
        return [group]


def with_paths(record: dict[str, Any], paths: Iterable[str]) -> dict[str, Any]:
    """Copies a record, and gives it a field for each path that leads to something in it."""
    reached = {path: follow(record, path) for path in paths}
    return record | {path: value for path, (value, left) in reached.items() if not left}


def required(record: Fields, name: str, option: str | None = None) -> Any:
    """Gives a field's value. Raises BadRecordError if it is missing or null.

    `option` is the option that names the field, for the message to suggest other fields.
    """
    if not isinstance(record, dict):
        raise BadRecordError(f"expected an object with the field {name!r}")
    if name not in record:
        _refuse_dead_end(record, name)
        usable = [field for field, value in record.items() if _is_text(value) or _is_ids(value)]
        hint = f"its fields are: {field_names(record)}"
        if option and usable:
            hint = f"set `{option}` to one of: {field_names(usable)}"
        raise BadRecordError(f"the record has no field {name!r}; {hint}")
    if record[name] is None:
        raise BadRecordError(f"field {name!r} is null")
    return record[name]


def text_field(record: Fields, name: str, option: str | None = None) -> str:
    """Gives a field's text, or raises BadRecordError. `option` is the one that names the field."""
    if option and isinstance(record, dict) and name not in record:
        _refuse_dead_end(record, name)
        raise BadRecordError(f"the record has no field {name!r}; {_advice(record, option)}")
    return as_text(required(record, name), name)


def _refuse_dead_end(record: Fields, name: str) -> None:
    """Raises BadRecordError for a path that leads into the record, and stops short there."""
    if detail := dead_end(record, name):
        raise BadRecordError(f"the record has no field {name!r}; {detail}")


def _advice(record: Fields, option: str) -> str:
    """Says what to do about a missing text field. It offers only the fields that would work."""
    if texts := [name for name, value in record.items() if _is_text(value)]:
        return f"set `{option}` to one of: {field_names(texts)}"
    advice = f"none of its fields is text: {field_names(record)}"
    if any(map(_is_ids, record.values())):
        return f"{advice}; `beam-jobs convert` reads rows that are token ids already"
    if not {"messages", "conversations"}.isdisjoint(record):
        return f"{advice}; put each document's text in a field, or give chats to `beam-jobs chat`"
    return advice


def _is_text(value: Any) -> bool:
    return isinstance(value, str | bytes)


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and type(value[0]) is int


def as_text(value: Any, name: str) -> str:
    """Gives a value as text, decoding bytes. Raises BadRecordError unless it is valid Unicode."""
    try:
        if isinstance(value, bytes):  # Parquet that was written without a string type
            return value.decode()
        if not isinstance(value, str):
            raise BadRecordError(f"field {name!r} is not a string")
        if not value.isascii():
            value.encode()  # which fails on a lone surrogate
    except UnicodeError:
        raise BadRecordError(NOT_UNICODE) from None
    return value


def list_field(record: Fields, name: str) -> list[Any]:
    """Gives a field's list, or raises BadRecordError. The items are not checked."""
    value = required(record, name)
    if not isinstance(value, list):
        raise BadRecordError(f"field {name!r} is not a list")
    return value


def ids_field(record: Fields, name: str) -> Array:
    """Gives a field's token ids. Raises BadRecordError unless they are whole numbers from 0 up."""
    items = list_field(record, name)
    types = set(map(type, items))
    if not types <= {int, float}:
        raise BadRecordError(f"field {name!r} is not a list of token ids")
    try:
        ids = as_integers(np.array(array.array("d" if float in types else "q", items)))
    except OverflowError:
        raise BadRecordError("an id does not fit 64 bits") from None
    if ids.min(initial=0) < 0:
        raise BadRecordError("an id is negative")
    return ids


def count_field(record: Fields, name: str) -> int:
    """Gives a field's whole number from 0 to below 2**63, or raises BadRecordError. 3.0 is 3."""
    value = required(record, name)
    if type(value) not in (int, float) or not 0 <= value < 2**63 or value != int(value):
        raise BadRecordError(f"field {name!r} is not a whole number from 0 up")
    return int(value)


@dataclass(frozen=True)
class TextParser(Parser):
    """Takes each record for a document, and gives its text as the column `text`."""

    always_lists_keep = True

    text_field: str = TextOptions.text_field

    @property
    def fields(self) -> Sequence[str]:
        """Only the text field."""
        return [self.text_field]

    @property
    def schema(self) -> pa.Schema:
        """One column of text."""
        return pa.schema({"text": pa.large_string()})

    @property
    def sole_text(self) -> SoleText | None:
        """Allows the fast path, unless a subclass overrides `cells`, which that path would skip."""
        return SoleText(self.text_field) if type(self).cells is TextParser.cells else None

    def columns_among(self, names: Sequence[str]) -> Sequence[str]:
        """Chooses the text's column, or all if it is missing, so that the reject can offer one."""
        return super().columns_among(names) if self.text_field in names else names

    def from_text(self, text: str, path: str) -> Fields:
        """Takes all of the text as the document."""
        return {self.text_field: text}

    def rows(self, record: Fields, path: str) -> Sequence[tuple[Any, ...]]:
        """Gives one row."""
        return [self.cells(record, path)]

    def cells(self, record: Fields, path: str) -> tuple[Any, ...]:
        """The values for the columns of the schema."""
        if text := text_field(record, self.text_field, "text_field"):
            return (text,)
        raise BadRecordError("the text is empty")


def as_integers(numbers: Array) -> Array:
    """Gives the numbers as integers that int64 holds, or raises BadRecordError. 3.0 is 3."""
    if numbers.dtype.kind == "i" or (numbers.dtype.kind == "u" and numbers.itemsize < 8):
        return numbers
    is_float = numbers.dtype.kind == "f"
    if is_float and not (np.isfinite(numbers) & (numbers == np.rint(numbers))).all():
        raise BadRecordError("a value is a fraction, NaN or infinite")
    if numbers.size and max(int(numbers.max()), -int(numbers.min())) >= 2**63:
        raise BadRecordError("an id does not fit 64 bits")
    if numbers.dtype == np.float64 and np.abs(numbers).max(initial=0) >= 2**53:
        raise BadRecordError("an id is among floats, and too large for them to hold exactly")
    return numbers.astype(np.int64)


def reject_bad_ids(chunk: Chunk, column: str) -> Chunk:
    """Rejects the rows that are empty or hold a negative id."""
    rows = Ragged.from_arrow(chunk.table[column])
    if rows.values.dtype.kind == "i" and rows.values.min(initial=0) < 0:
        chunk = chunk.rejecting(rows.rows_with(rows.values < 0), "an id is negative")
    return chunk.rejecting(Ragged.from_arrow(chunk.table[column]).lengths == 0, "the row is empty")
