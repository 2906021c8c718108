"""What a job makes of one record, and the checks on single fields."""

import array
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import date
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa

from trainshards.core.arrays import Array
from trainshards.core.chunk import Chunk
from trainshards.core.errors import BadRecordError
from trainshards.core.field_paths import dead_end, follow, holder_of
from trainshards.core.field_paths import field_names as field_names
from trainshards.core.names import respelled, spelling_of
from trainshards.inputs.accounts import RecordAccount
from trainshards.inputs.token_ids import as_integers

Fields = Mapping[str, Any]
# A position, the record or the BadRecordError that stands for it, and about its size.
Found = tuple[int, Any, int]

ID_FIELDS = ("id", "qid", "_id", "uid", "uuid")
NOT_UNICODE = "the text is not valid UTF-8; `encoding` names another encoding"


class PlainText(NamedTuple):
    """A line or a whole file that is not JSON."""

    text: str


class SoleText(NamedTuple):
    """The one field that makes a record's row, `unless` it has one of some others."""

    field: str
    unless: tuple[str, ...] = ()


class Parser(ABC):
    """Raises BadRecordError to reject a record."""

    # A column to add, with the position of each row's record in the whole input, from 0.
    position_column: ClassVar[str | None] = None
    # Whether a line that is a list of messages is one record, for `from_list`.
    takes_lists: ClassVar[bool] = False
    # Whether the fingerprint lists `keep` even if it is empty, as those of stored outputs do.
    always_lists_keep: ClassVar[bool] = False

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
        """Each has a value for each column of the schema. With none, the record is filtered."""

    def chunk(self, account: RecordAccount, rows: Sequence[tuple[Any, ...]]) -> Chunk:
        """Makes a table of the rows that the account has accepted."""
        schema = self.schema
        columns = zip(*rows, strict=True) if rows else [[]] * len(schema)
        arrays = [pa.array(cells, field.type) for cells, field in zip(columns, schema, strict=True)]
        return account.chunk(pa.Table.from_arrays(arrays, schema=schema))

    @property
    def sole_text(self) -> SoleText | None:
        """A parser that has one is given whole columns of it, through `table_of`."""
        return None

    def table_of(self, texts: pa.Array, path: str) -> pa.Table:
        """What `rows` would make of records with these texts, none of which is empty."""
        return pa.Table.from_arrays([texts], schema=self.schema)

    def columns_among(self, names: Sequence[str]) -> Sequence[str]:
        """Those to read of a file with these columns. All, if a reject will have to list them."""
        return [name for name in names if name in self.fields] or names

    def beside(self, names: Sequence[str]) -> "Parser":
        """The parser to use where the source itself keeps these fields, or splits by them."""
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

    def is_container(self, head: bytes) -> bool:
        """Whether a file that starts so is one JSON object with the records inside it."""
        return False

    def unpack(self, container: Any) -> Iterator[Any]:
        """Raises LookupError or TypeError if the container is not of its kind after all."""
        yield container

    def is_grouped(self, head: bytes) -> bool:
        """Whether a file that starts so is JSON Lines with several records to a line."""
        return False

    def ungroup(self, group: Any) -> Sequence[Any]:
        """The records of one such line. A malformed one is given as it is."""
        return [group]


def columns_to_read(parser: Parser, schema: pa.Schema, also: str | None) -> list[str]:
    """Those of a file that the parser wants, and the one that holds the field `also`."""
    names = dict(zip(respelled(schema.names, parser.fields), schema.names, strict=True))
    for path in parser.fields:
        # The parser is shown a path as if it were a column, and gets the one that it leads into.
        if "." in path and (holder := holder_of(path, schema.names)):
            names.setdefault(path, holder)
    wanted = [names[name] for name in parser.columns_among(list(names))]
    if also and (holder := holder_of(also, schema.names)):
        wanted.append(holder)
    return list(dict.fromkeys(wanted))


def columns_to_keep(keep: Sequence[str], schema: pa.Schema) -> list[str]:
    """Those that hold the kept fields. All, if one is missing and a reject has to list them."""
    holders = [holder_of(name, schema.names) for name in keep]
    return list(dict.fromkeys(filter(None, holders) if all(holders) else schema.names))


def id_columns(schema: pa.Schema) -> list[str]:
    """The column that holds the records' own ids, if there is one."""
    kinds = dict(zip(schema.names, schema.types, strict=True))
    is_usable = (pa.types.is_integer, pa.types.is_string, pa.types.is_large_string)
    names = filter(None, (spelling_of(name, kinds) for name in ID_FIELDS))
    return [name for name in names if any(test(kinds[name]) for test in is_usable)][:1]


def field_at(record: Any, name: str) -> Any:
    """None if there is none. A dot steps into an object or a list, as in `messages.0.content`."""
    value, steps_left = follow(record, name)
    if steps_left:
        return None
    return value.isoformat() if isinstance(value, date) else value


def with_paths(record: dict[str, Any], paths: Iterable[str]) -> dict[str, Any]:
    """Copies a record, and gives it a field for each path that leads to something in it."""
    reached = {path: follow(record, path) for path in paths}
    return record | {path: value for path, (value, left) in reached.items() if not left}


def required(record: Fields, name: str, option: str | None = None) -> Any:
    """A field that is there and not null. `option` is the one that names it, for text or ids."""
    if not isinstance(record, dict):
        raise BadRecordError(f"expected an object with the field {name!r}")
    if name not in record:
        _refuse_dead_end(record, name)
        usable = [field for field, value in record.items() if _is_text(value) or _is_ids(value)]
        hint = f"set `{option}` to one of" if option and usable else "its fields are"
        names = field_names(usable if option and usable else record)
        raise BadRecordError(f"the record has no field {name!r}; {hint}: {names}")
    if record[name] is None:
        raise BadRecordError(f"field {name!r} is null")
    return record[name]


def text_field(record: Fields, name: str, option: str | None = None) -> str:
    """Raises BadRecordError unless it holds valid text. `option` is the one that names it."""
    if option and isinstance(record, dict) and name not in record:
        _refuse_dead_end(record, name)
        raise BadRecordError(f"the record has no field {name!r}; {_advice(record, option)}")
    return as_text(required(record, name), name)


def _refuse_dead_end(record: Fields, name: str) -> None:
    """Raises BadRecordError for a path that leads into the record, and stops short there."""
    if detail := dead_end(record, name):
        raise BadRecordError(f"the record has no field {name!r}; {detail}")


def _advice(record: Fields, option: str) -> str:
    """Offers only the fields that would work."""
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
    """Decodes bytes as UTF-8. Raises BadRecordError for other types and for invalid Unicode."""
    try:
        if isinstance(value, bytes):  # Parquet that was written without a string type
            return value.decode()
        if not isinstance(value, str):
            raise BadRecordError(f"field {name!r} is not a string")
        if not value.isascii():
            value.encode()
    except UnicodeError:
        raise BadRecordError(NOT_UNICODE) from None
    return value


def list_field(record: Fields, name: str) -> list[Any]:
    """Raises BadRecordError unless the field is there and is a list. Its items are not checked."""
    value = required(record, name)
    if not isinstance(value, list):
        raise BadRecordError(f"field {name!r} is not a list")
    return value


def ids_field(record: Fields, name: str) -> Array:
    """Raises BadRecordError unless the field is a list of whole numbers from 0 up."""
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
    """Takes 3.0 for 3. Raises BadRecordError unless it is a whole number from 0 to below 2**63."""
    value = required(record, name)
    if type(value) not in (int, float) or not 0 <= value < 2**63 or value != int(value):
        raise BadRecordError(f"field {name!r} is not a whole number from 0 up")
    return int(value)
