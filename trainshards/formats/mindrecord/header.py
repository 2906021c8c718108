"""The JSON header of a MindRecord file: schema, page size and family."""

import json
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

from trainshards.core.columns import Column
from trainshards.core.errors import JobError
from trainshards.core.stats import TableStats

VERSIONS = ("2.0", "3.0")

_STORED_TYPES = {
    **dict.fromkeys(("bool", "int8", "uint8", "int16", "uint16", "int32"), "int32"),
    **dict.fromkeys(("uint32", "int64", "uint64"), "int64"),
    **dict.fromkeys(("float16", "float32"), "float32"),
    **{name: name for name in ("float64", "string", "bytes")},
}

# FileWriter's limits, and its default page size.
_MIN_HEADER, _MIN_PAGE, _USUAL_PAGE, _MAX_PAGE = 2**14, 2**15, 2**25, 2**28
# A file wastes up to one page, and MindSpore slows down with thousands of them.
_PAGES_PER_SHARD = 64
_HEADER_BYTES_PER_GROUP = 512
_ROOMY_HEADER = 2**21
_MOST_NAME_BYTES = 2**16  # of a full family of numbered shards


@dataclass(frozen=True)
class Header:
    """What a file's header says. Sizes are in bytes, and `shard_id` is its place in `family`.

    A file that must state another's sizes may need more room than those give. MindSpore finds a
    page by its id alone, so the header then runs on to `first_page`, and each page takes the room
    of at least `page_span` ids.
    """

    columns: list[Column]  # sorted by name
    header_size: int
    page_size: int
    family: list[str]
    shard_id: int
    packs_integers: bool = True
    first_page: int = 0
    page_span: int = 1

    @property
    def blob_columns(self) -> list[Column]:
        """The arrays and bytes, which are stored in blob pages."""
        return [column for column in self.columns if _is_blob(column)]

    @property
    def raw_columns(self) -> list[Column]:
        """The single numbers and strings, which are stored in raw pages."""
        return [column for column in self.columns if not _is_blob(column)]

    def page_start(self, page_id: Any) -> Any:
        """The offset of a page in the file, in bytes."""
        return self.header_size + page_id * self.page_size

    def to_bytes(self, pages: list[dict[str, Any]], bytes_saved: int) -> bytes:
        """Gives the JSON after its length. Raises JobError if they reach the first page."""
        fields = {
            column.name: ({"shape": column.shape} if column.shape else {}) | {"type": column.dtype}
            for column in self.columns
        }
        blob_fields = [column.name for column in self.blob_columns]
        content = {
            "header_size": self.header_size,
            # MindSpore reads indexed fields from SQLite as text, which rounds floats.
            "index_fields": None,
            "page": pages or None,
            "page_size": self.page_size,
            "compression_size": max(0, bytes_saved),
            "schema": [{"blob_fields": blob_fields, "desc": "beam-jobs", "schema": fields}],
            "shard_addresses": self.family,
            "shard_id": self.shard_id,
            "statistics": None,
            "version": "3.0",
        }
        text = json.dumps(content, separators=(",", ":"), ensure_ascii=False).encode()
        if 8 + len(text) > self.page_start(self.first_page):
            raise JobError("A MindRecord shard has too many pages. Raise `num_shards`.")
        return len(text).to_bytes(8, "little") + text

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Header":
        """Raises ValueError, TypeError or LookupError if this is no MindRecord header."""
        fields = content["schema"][0]["schema"]
        columns = [
            Column(name, fields[name]["type"], tuple(map(int, fields[name].get("shape", ()))))
            for name in sorted(fields)
        ]
        if not columns or not all(map(_is_storable, columns)):
            raise ValueError("an unknown field type")
        return cls(
            columns,
            int(content["header_size"]),
            int(content["page_size"]),
            [str(name) for name in content["shard_addresses"]],
            int(content["shard_id"]),
            packs_integers=content["version"] == "3.0",
        )


def header_json(file: BinaryIO) -> dict[str, Any]:
    """Reads the header of a file that is known to be sound."""
    return dict(json.loads(file.read(int.from_bytes(file.read(8), "little"))))


def stored_column(column: Column) -> Column:
    """Widens the type to one that MindRecord has. Raises JobError for lists of strings or bytes."""
    stored = Column(column.name, _STORED_TYPES.get(column.dtype, column.dtype), column.shape)
    if not _is_storable(stored):
        raise JobError(
            f"MindRecord cannot hold column {column.name!r}, which is {column.describe()}: "
            "its arrays hold only numbers. Choose another format, such as parquet."
        )
    return stored


def choose_header(
    stats: TableStats, family: list[str], shards: int, sizes: tuple[int, int] | None = None
) -> Header:
    """Makes the first header of a split of so many `shards`, with sizes that suit its rows.

    `sizes` are those of the header and of a page in the shards that the split has already.
    """
    page_size = _page_size(stats, stats.size // shards)
    names = sum(len(name.encode()) + 8 for name in family)

    def header_bytes(page_bytes: int) -> int:
        return _header_bytes(stats, shards, names, page_bytes)

    columns = sorted(map(stored_column, stats.columns), key=lambda column: column.name)
    own_sizes = _power_of_two(max(_MIN_HEADER, header_bytes(page_size))), page_size
    header = Header(columns, *(sizes or own_sizes), family, 0)
    if header_bytes(header.page_size) <= header.header_size:
        return header
    span = max(1, page_size // header.page_size)
    overflow = max(0, header_bytes(span * header.page_size) - header.header_size)
    return replace(header, first_page=-(-overflow // header.page_size), page_span=span)


def roomy_sizes(stats: TableStats, usual_size: int) -> tuple[int, int]:
    """Gives sizes of the header and of a page that hold one shard with these stats.

    They stay the same until the shard is several times `usual_size`. So they do not go by the
    longest row, which may come at any time, and then takes several pages' room.
    """
    shortest = tuple(replace(entry, longest=entry.shortest) for entry in stats.by_column)
    page_size = _page_size(replace(stats, by_column=shortest), usual_size)
    needed = _header_bytes(stats, 1, _MOST_NAME_BYTES, page_size)
    return _power_of_two(max(_ROOMY_HEADER, needed)), page_size


def _framing(stats: TableStats) -> int:
    """An upper bound on the lengths, counts and names around a row's values."""
    return 32 + sum(32 + len(column.name) for column in stats.columns)


def _largest_row(stats: TableStats) -> int:
    return _framing(stats) + sum(
        entry.longest * _quarter_bytes(entry.column, entry.low, entry.high) // 4
        for entry in stats.by_column
    )


def _page_size(stats: TableStats, shard_bytes: int) -> int:
    largest_row = _largest_row(stats)
    if largest_row > _MAX_PAGE:
        raise JobError(f"A row may take {largest_row:,} bytes; MindRecord holds {_MAX_PAGE:,}.")
    even_page = min(_USUAL_PAGE, shard_bytes // _PAGES_PER_SHARD)
    return min(_MAX_PAGE, _power_of_two(max(_MIN_PAGE, even_page, 2 * largest_row)))


def _header_bytes(stats: TableStats, shards: int, names: int, page_size: int) -> int:
    """An upper bound on a header's size, if the names of its family take `names` bytes."""
    shard_rows, framing = -(-stats.rows // shards), _framing(stats)
    # Rows may differ in size, so one shard can hold most of the split. Packing at most doubles
    # a narrowed integer, and two neighbouring groups always fill more than a page.
    shard_bytes = min(shard_rows * _largest_row(stats), 3 * stats.size + shard_rows * framing)
    groups = min(shard_rows, 4 * shard_bytes // page_size + 2)
    return 1024 + names + 4 * framing + groups * _HEADER_BYTES_PER_GROUP


def _quarter_bytes(column: Column, low: int, high: int) -> int:
    """Gives the most that an element takes, in quarter bytes: the size of a width code."""
    if not column.is_number:
        return 4
    return 17 if column.is_integer and low >= -(2**31) and high < 2**31 else 33


def _is_blob(column: Column) -> bool:
    return bool(column.shape) or column.dtype == "bytes"


def _is_storable(column: Column) -> bool:
    return column.dtype in _STORED_TYPES.values() and (column.is_number or not column.shape)


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
