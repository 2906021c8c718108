"""Decodes Parquet in bounded memory. A few bytes of it can stand for gigabytes of rows."""

import copy
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, NamedTuple

import pyarrow as pa

from trainshards.core.arrays import offsets_of
from trainshards.core.arrow_types import expanded_size
from trainshards.core.display import one_line
from trainshards.core.errors import DamagedFileError, JobError
from trainshards.formats.base import arrow_errors_as_damage

MAX_PAGE_BYTES = 2**28
MAX_ROW_VALUES = 2**27
_MAX_BATCH_BYTES = 2**26
_MOST_ROWS = 4096  # in a batch
_WIDTHS = {"INT32": 4, "INT64": 8}

# Fields of a PageHeader, and the types of Thrift's compact protocol that it uses.
_SIZE, _STORED_SIZE, _DATA, _DICTIONARY, _DATA_V2 = 2, 3, 5, 7, 8
_INTEGERS, _BINARY, _STRUCT = (4, 5, 6), 8, 12
_DICTIONARY_ENCODINGS = (2, 8)


class Decoder:
    """An open Parquet file, whose row groups it reads after finding out what those will take.

    It takes two streams of the same bytes, one for Arrow and one for itself. They may be the same.

    Attributes:
        schema: The file's columns, in Arrow's types.
        groups: The metadata of each row group.
        starts: The first row of each group, and then the number of all rows.
        row_bytes: The average encoded size of a row in each group. Our own lists of integers count
            as they are decoded, since a dictionary leaves next to nothing of padding or a mask.
    """

    def __init__(self, path: str, source: Any, stream: BinaryIO, buffer_size: int = 0) -> None:
        self.file = _opened(source, buffer_size=buffer_size)
        self._path, self._stream, self.schema = path, stream, self.file.schema_arrow
        self.groups = list(map(self.file.metadata.row_group, range(self.file.num_row_groups)))
        self.starts = offsets_of([group.num_rows for group in self.groups])
        ours = [field.name for field in self.schema if b"dtype" in (field.metadata or {})]
        self.row_bytes = [self._row_bytes(group, ours) for group in range(len(self.groups))]

    def on(self, source: Any, stream: BinaryIO) -> "Decoder":
        """Gives a decoder on other streams of the same file, since threads cannot share one."""
        other = copy.copy(self)
        other.file, other._stream = _opened(source, metadata=self.file.metadata), stream
        return other

    def _row_bytes(self, group: int, ours: Sequence[str]) -> int:
        size = self.groups[group].total_byte_size
        for _, chunk in self._chunks(group, ours) if ours else ():
            if chunk.has_dictionary_page and chunk.path_in_schema.endswith(".list.element"):
                plain = chunk.num_values * _WIDTHS.get(chunk.physical_type, 0)
                size += max(0, plain - chunk.total_uncompressed_size)
        return int(1 + size // max(1, self.groups[group].num_rows))

    def check_pages(self, groups: range, columns: Sequence[str]) -> None:
        """Raises JobError for a page or a row above the limit, since Arrow unpacks each whole."""
        path = one_line(self._path)
        leaves = ((n, chunk) for n in groups for _, chunk in self._chunks(n, columns))
        for group, chunk in leaves:
            values = chunk.num_values // max(1, self.groups[group].num_rows)
            if values > MAX_ROW_VALUES:
                raise JobError(
                    f"{path} has rows of {values:,} values in column {chunk.path_in_schema!r}, "
                    f"and the limit is {MAX_ROW_VALUES:,}.\nCut them into shorter rows."
                )
            if chunk.total_uncompressed_size <= MAX_PAGE_BYTES:
                continue
            if (size := self._largest_page(chunk)) > MAX_PAGE_BYTES:
                raise JobError(
                    f"{path} has a page of {size >> 20:,} MiB in column {chunk.path_in_schema!r}, "
                    f"and the limit is {MAX_PAGE_BYTES >> 20} MiB.\nWrite it again with small "
                    "pages, in pyarrow.parquet:\n"
                    "write_table(read_table(OLD), NEW, write_batch_size=8)"
                )

    def batches(
        self, group: int, size: int, columns: Sequence[str] | None = None
    ) -> Iterator[pa.RecordBatch]:
        """Decodes a row group in batches of about `size` encoded bytes, or less if they expand."""
        rows = min(_MOST_ROWS, 1 + size // self.row_bytes[group])
        fields = (field for field in self.schema if columns is None or field.name in columns)
        # Arrow leaves a dictionary's values as indices, which take little room until they are used.
        decoded = [field.name for field in fields if not pa.types.is_dictionary(field.type)]
        widest = sum(self._widest_row(group, *leaf, rows) for leaf in self._chunks(group, decoded))
        few = max(1, _MAX_BATCH_BYTES // max(1, widest))
        # Batches decide where chunks end, and so the shuffle. They shrink only if they must.
        if few < rows and self._overflows(group, decoded, rows, few):
            rows = max(1, few // 8)
        for batch in self.file.iter_batches(rows, [group], columns, use_threads=False):
            yield from _cut_to_size(batch)

    def _chunks(self, group: int, names: Sequence[str]) -> Iterator[tuple[int, Any]]:
        metadata, prefixes = self.groups[group], tuple(f"{n}." for n in names)
        for leaf in range(metadata.num_columns):
            if f"{(chunk := metadata.column(leaf)).path_in_schema}.".startswith(prefixes):
                yield leaf, chunk

    def _widest_row(self, group: int, leaf: int, chunk: Any, rows: int) -> int:
        """The bytes to allow for a row of one column, in a batch of `rows`."""
        values = -(-chunk.num_values // max(1, self.groups[group].num_rows))
        if chunk.physical_type != "BYTE_ARRAY":
            return int(values * max(8, self.file.schema.column(leaf).length))
        return int(values * self._widest_text(chunk, rows * values))

    def _widest_text(self, chunk: Any, count: int) -> int:
        """Bounds the bytes of a text in a batch of `count`, or gives 0 if there is no danger.

        A text is no longer than its page, and only one that is repeated takes more than its room.
        """
        size = chunk.total_uncompressed_size
        if count * size <= _MAX_BATCH_BYTES:
            return 0
        if "DELTA_BYTE_ARRAY" in chunk.encodings:  # a text may repeat the one before it
            return self._largest_page(chunk)
        pages = pages_of(self._stream, chunk)
        first = next(pages, None)
        if first and first.is_dictionary and count * first.size > _MAX_BATCH_BYTES:
            uses = sum(p.values for p in itertools.takewhile(lambda p: p.holds_indices, pages))
            if (uses - first.values) * first.size > _MAX_BATCH_BYTES:
                return first.size
        if size <= MAX_PAGE_BYTES:
            return 0
        return max((p.size // max(1, p.values) for p in pages_of(self._stream, chunk)), default=0)

    def _largest_page(self, chunk: Any) -> int:
        return max((page.size for page in pages_of(self._stream, chunk)), default=0)

    def _overflows(self, group: int, decoded: list[str], rows: int, few: int) -> bool:
        """Whether a batch of `rows` would be too large. It finds out `few` at a time."""
        pieces = self.file.iter_batches(few, [group], decoded, use_threads=False)
        size = 0
        for number, piece in enumerate(pieces):
            size = piece.nbytes + (size if number % (rows // few) else 0)
            if size > _MAX_BATCH_BYTES:
                return True
        return False


def _opened(source: Any, **options: Any) -> Any:
    import pyarrow.parquet as pq

    return pq.ParquetFile(source, pre_buffer=False, page_checksum_verification=True, **options)


def _cut_to_size(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    if len(batch) > 1 and expanded_size(batch) > batch.nbytes + _MAX_BATCH_BYTES // 2:
        yield from _cut_to_size(batch.slice(0, len(batch) // 2))
        yield from _cut_to_size(batch.slice(len(batch) // 2))
    else:
        yield batch


@contextmanager
def errors_explained(path: str) -> Iterator[None]:
    """Turns Arrow's errors in the block into DamagedFileError, or JobError for a sound file."""
    try:
        with arrow_errors_as_damage(path):
            yield
    except DamagedFileError as damage:
        error = damage.__cause__
        problem = str(error).strip().rstrip(".")
        if "Expected all lists to be of size" in problem:
            raise JobError(
                f"{one_line(path)} has a null among lists of a fixed size, which Arrow "
                "cannot read back.\nWrite that column as ordinary lists."
            ) from error
        if isinstance(error, pa.ArrowNotImplementedError) or "ncrypted" in problem:
            raise JobError(
                f"{one_line(path)} uses a part of Parquet that is not read here: {problem}.\n"
                "Write it again without that."
            ) from error
        raise


class Page(NamedTuple):
    """A page's header. `size` is unpacked. With `holds_indices`, it refers to the dictionary."""

    size: int
    values: int
    is_dictionary: bool
    holds_indices: bool


def pages_of(stream: BinaryIO, chunk: Any) -> Iterator[Page]:
    """Reads the page headers of a column chunk, up to any damaged one, which Arrow reports."""
    position = chunk.dictionary_page_offset or chunk.data_page_offset
    stop = position + chunk.total_compressed_size
    with suppress(LookupError, TypeError, ValueError, OverflowError, RecursionError):
        while 0 < position < stop:
            stream.seek(position)
            header = _struct(stream)
            position = stream.tell() + header[_STORED_SIZE]
            own = header.get(_DATA) or header.get(_DATA_V2) or header[_DICTIONARY]
            is_dictionary, encoding = _DICTIONARY in header, own[4 if _DATA_V2 in header else 2]
            holds_indices = encoding in _DICTIONARY_ENCODINGS and not is_dictionary
            yield Page(int(header[_SIZE]), int(own[1]), is_dictionary, holds_indices)


def _struct(stream: BinaryIO) -> dict[int, Any]:
    """Parses a Thrift struct into its integers and structs, by their fields' numbers."""
    fields: dict[int, Any] = {}
    number = 0
    while tag := stream.read(1)[0]:
        step, kind = divmod(tag, 16)
        number = number + step if step else _varint(stream) // 2
        if kind in _INTEGERS:
            fields[number] = _varint(stream) // 2
        elif kind == _STRUCT:
            fields[number] = _struct(stream)
        elif kind == _BINARY:
            stream.read(min(_varint(stream), 2**24))  # statistics
        elif kind > 2:  # 1 and 2 are true and false
            raise ValueError("not a page header")
    return fields


def _varint(stream: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = stream.read(1)[0]
        value |= (byte & 127) << shift
        if byte < 128:
            return value
    raise ValueError("not a page header")
