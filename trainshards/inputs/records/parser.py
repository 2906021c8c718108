"""What a job makes of one record, and the checks on single fields."""

import array
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa

from trainshards.core.arrays import Array
from trainshards.core.chunk import Chunk
from trainshards.core.errors import BadRecordError
from trainshards.inputs.ledger import Ledger
from trainshards.inputs.token_ids import as_integers

Fields = Mapping[str, Any]
# A position, the record or the BadRecordError that stands for it, and about its size.
Found = tuple[int, Any, int]

NOT_UNICODE = "the text is not valid UTF-8"


class PlainText(NamedTuple):
    """A line or a whole file that is not JSON."""

    text: str


class Parser(ABC):
    """Raises BadRecordError to reject a record."""

    # A column to add, with the position of each row's record in the whole input, from 0.
    position_column: ClassVar[str | None] = None

    @property
    @abstractmethod
    def fields(self) -> Sequence[str]:
        """The fields that it may read. A record of its kind has one of them."""

    @property
    @abstractmethod
    def schema(self) -> pa.Schema:
        """The columns that `rows` gives values for, in that order."""

    @abstractmethod
    def rows(self, record: Fields, path: str) -> Sequence[tuple[Any, ...]]:
        """One row or more, with a value for each column of the schema."""

    def chunk(self, ledger: Ledger, rows: Sequence[tuple[Any, ...]]) -> Chunk:
        """Makes a table of the rows that the ledger has accepted."""
        schema = self.schema
        columns = zip(*rows, strict=True) if rows else [[]] * len(schema)
        arrays = [pa.array(cells, field.type) for cells, field in zip(columns, schema, strict=True)]
        return ledger.chunk(pa.Table.from_arrays(arrays, schema=schema))

    def from_text(self, text: str, path: str) -> Fields:
        """Makes a record of text that is not JSON. By default, it is rejected."""
        raise BadRecordError("the line is not JSON")

    def is_container(self, head: bytes) -> bool:
        """Whether a file that starts so is one JSON object with the records inside it."""
        return False

    def unpack(self, container: Any) -> Iterator[Any]:
        """Raises LookupError or TypeError if the container is not of its kind after all."""
        yield container


def required(record: Fields, name: str, option: str | None = None) -> Any:
    """A field that is there and not null. `option` is the one that names the field."""
    if not isinstance(record, dict):
        raise BadRecordError(f"expected an object with the field {name!r}")
    if name not in record:
        found = ", ".join(str(field)[:40] for field in list(record)[:20]) or "none"
        hint = f"set `{option}` to one of" if option else "its fields are"
        raise BadRecordError(f"the record has no field {name!r}; {hint}: {found}")
    if record[name] is None:
        raise BadRecordError(f"field {name!r} is null")
    return record[name]


def text_field(record: Fields, name: str, option: str | None = None) -> str:
    """Raises BadRecordError unless the field is there and holds valid text."""
    return as_text(required(record, name, option), name)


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
