"""Reads MindRecord shards: a local data file by itself, or one in a store by its index."""

import itertools
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from trainshards.core.arrays import Array, offsets_of
from trainshards.core.columns import RAGGED, Column, make_table
from trainshards.core.errors import DamagedFileError, JobError
from trainshards.formats.base import Reader, Spans
from trainshards.formats.mindrecord.header import VERSIONS, Header
from trainshards.formats.mindrecord.pages import read_places
from trainshards.formats.mindrecord.records import decode_blobs, decode_raws
from trainshards.kernels.packing import unpack
from trainshards.kernels.records import bounds_of
from trainshards.storage import mapped
from trainshards.storage.cached_file import CachedFile

_MAX_HEADER = 2**27

_SIZE_BYTES = 8  # before the header, and before each record


@dataclass(frozen=True)
class RowGroup:
    """`blob` and `raw` are the byte ranges of the file in which the group's records lie."""

    rows: int
    blob: range
    raw: range


class MindRecordFile(Reader):
    """Reads a local file without its index. A group's records are located when first read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._data = mapped(path)
        length = min(int.from_bytes(self._data[:8].data, "little"), _MAX_HEADER)
        text, self._header_bytes = bytes(self._data[8 : 8 + length]), 8 + length
        try:
            content = json.loads(text)
            if content["version"] not in VERSIONS:
                raise JobError(
                    f"{path} is MindRecord version {content['version']}, and only "
                    f"{' and '.join(VERSIONS)} are read.\nRead it with the MindSpore that wrote "
                    "it, and save its rows in another format."
                )
            self.header = Header.from_json(content)
            self.groups = _row_groups(self.header, content["page"] or [])
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
            if bytes(self._data[-7:]) == b"ENCRYPT":
                raise JobError(
                    f"{path} is an encrypted MindRecord file.\n"
                    "Read it with MindSpore and its key, and save it without one."
                ) from None
            raise DamagedFileError.at(str(path), "its header cannot be read", 0) from error
        end = max((max(group.blob.stop, group.raw.stop) for group in self.groups), default=0)
        if end > len(self._data):
            problem = f"it ends here, and its header describes {end:,} bytes"
            raise DamagedFileError.at(str(path), problem, len(self._data))
        if any(8 * group.rows > len(group.blob) for group in self.groups):
            raise DamagedFileError.at(str(path), "a page is too small for its rows", 0)
        self._starts = offsets_of([group.rows for group in self.groups])
        self.rows = int(self._starts[-1])
        self._is_walked = np.zeros(len(self.groups), bool)
        self._payloads = np.empty((4, self.rows), np.int64)

    def sizes(self) -> Array:
        """Gives each row the average size in its row group."""
        raw_bytes = 64 * len(self.header.raw_columns)
        sizes = [raw_bytes + len(group.blob) // group.rows for group in self.groups]
        return np.repeat(sizes, np.diff(self._starts))

    def take(self, indices: Array) -> pa.Table:
        """Reads rows, with the columns sorted by name as in the header."""
        payloads = self._payloads_of(indices)
        try:
            columns = decode_blobs(self.header, self._data, *payloads[:2])
            columns |= decode_raws(self.header, self._data, *payloads[2:])
        except ValueError as error:
            problem = f"in the next {len(indices):,} rows, {error}"
            raise DamagedFileError.at(str(self.path), problem, int(payloads[0, 0]) - 8) from error
        return make_table({column: columns[column] for column in self.header.columns})

    def cells(self, indices: list[int]) -> dict[str, list[Any]]:
        """Reads rows without Arrow, if the only column is a list of packed integers."""
        column, *others = self.header.columns
        is_packed = self.header.packs_integers and column.is_integer and column.shape == RAGGED
        if others or not is_packed:
            return super().cells(indices)
        try:
            rows = unpack(self._data, *self._payloads_of(np.array(indices))[:2])
        except ValueError:
            return super().cells(indices)  # which reports the damage
        return {column.name: rows.views(list(range(len(indices))))}

    def spans(self, indices: Array) -> Spans:
        """Gives the header and whole row groups, as a row is found by walking its group."""
        numbers = np.unique(np.searchsorted(self._starts, indices, side="right") - 1)
        groups = [self.groups[number] for number in numbers.tolist()]
        spans = [range(self._header_bytes), *(g.blob for g in groups), *(g.raw for g in groups)]
        starts, stops = np.array([(span.start, span.stop) for span in spans]).T
        return {str(self.path): (starts, stops)}

    def _payloads_of(self, indices: Array) -> Array:
        if not self._is_walked.all():
            groups = np.searchsorted(self._starts, indices, side="right") - 1
            for group in np.unique(groups[~self._is_walked[groups]]):
                self._find_rows(group)
        return self._payloads[:, indices]

    def _find_rows(self, number: int) -> None:
        """Walks a group's blob and raw records. Each gives a row of starts and a row of sizes."""
        group, rows = self.groups[number], slice(self._starts[number], self._starts[number + 1])
        blobs = self._walk(group.blob, group.rows)
        if blobs[:, -1].sum() != group.blob.stop:
            problem = "a page holds more than its rows"
            raise DamagedFileError.at(str(self.path), problem, group.blob.start)
        self._payloads[:, rows] = np.concatenate([blobs, self._walk(group.raw, group.rows)])
        self._is_walked[number] = True

    def _walk(self, extent: range, rows: int) -> Array:
        bounds = bounds_of(self._data, extent, most=rows)
        if len(bounds) <= rows:
            raise DamagedFileError.at(str(self.path), "a record overruns its page", int(bounds[-1]))
        return np.array([bounds[:-1] + 8, np.diff(bounds) - 8])


def _row_groups(header: Header, pages: list[dict[str, Any]]) -> list[RowGroup]:
    ids = sorted(page["page_id"] for page in pages)
    # A page may run on to the next that is listed: see Header. The file's end bounds the last.
    spans = {one: after - one for one, after in itertools.pairwise(ids)}

    def extent(page: dict[str, Any], skip: int = 0) -> range:
        start, span = header.page_start(page["page_id"]), spans.get(page["page_id"], math.inf)
        if start < 0 or not 0 <= skip <= page["page_size"] <= span * header.page_size:
            raise ValueError("a page is out of bounds")
        return range(start + skip, start + page["page_size"])

    raw_extents = {
        group["id"]: extent(page, group["offset"])
        for page in pages
        if page["page_type"] == "RAW_DATA"
        for group in page["row_group_ids"]
    }
    blob_pages = [page for page in pages if page["page_type"] != "RAW_DATA"]
    groups, next_row = [], 0
    for page in sorted(blob_pages, key=lambda page: (page["start_row_id"], page["end_row_id"])):
        rows = len(range(page["start_row_id"], page["end_row_id"]))
        if page["start_row_id"] != next_row or (not rows and page["page_size"]):
            raise ValueError("the pages skip rows")
        if rows:
            groups.append(RowGroup(rows, extent(page), raw_extents[page["page_type_id"]]))
        next_row += rows
    return groups


class StreamedMindRecord(Reader):
    """Fetches the header and the index at once, and then only the records that are asked for."""

    def __init__(self, data: CachedFile, index: CachedFile) -> None:
        self._data, places = data, read_places(index.read_index())
        size = int.from_bytes(data.read([range(_SIZE_BYTES)], kept=True)[0], "little")
        (text,) = data.read([range(_SIZE_BYTES, _SIZE_BYTES + size)], kept=True)
        try:
            self._header = Header.from_json(json.loads(text))
        except (ValueError, TypeError, LookupError) as error:
            raise DamagedFileError.at(data.file.path, "its header cannot be read", 0) from error
        # For each kind of record, a row of starts and a row of stops.
        self._raws, self._blobs = (
            self._header.page_start(kind[0]) + kind[1:] for kind in (places[:3], places[3:])
        )
        self.rows = places.shape[1]

    def sizes(self) -> Array:
        """Gives the size of each row as it is stored."""
        return np.diff(self._blobs, axis=0)[0] + 64 * len(self._header.raw_columns)

    def take(self, indices: Array) -> pa.Table:
        """Fetches rows, with the columns sorted by name as in the header."""
        header, columns = self._header, dict[Column, pa.Array]()
        try:
            if header.blob_columns:
                columns |= decode_blobs(header, *self._payloads(self._blobs[:, indices]))
            if header.raw_columns:
                columns |= decode_raws(header, *self._payloads(self._raws[:, indices]))
        except ValueError as error:
            raise DamagedFileError.at(self._data.file.path, str(error)) from error
        return make_table({column: columns[column] for column in header.columns})

    def spans(self, indices: Array) -> Spans:
        """Gives the range of each record that `take` would fetch."""
        kinds = (self._blobs, self._header.blob_columns), (self._raws, self._header.raw_columns)
        starts, stops = np.hstack([bounds[:, indices] for bounds, used in kinds if used])
        return {self._data.file.path: (starts, stops)}

    def _payloads(self, bounds: Array) -> tuple[Array, Array, Array]:
        """Fetches records, and gives them joined, with each payload's start and size."""
        data = np.frombuffer(
            b"".join(self._data.read(list(map(range, *bounds.tolist())))), np.uint8
        )
        sizes = bounds[1] - bounds[0]
        return data, offsets_of(sizes)[:-1] + _SIZE_BYTES, sizes - _SIZE_BYTES
