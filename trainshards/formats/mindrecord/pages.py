"""Lays MindRecord records out in pages, as they come."""

from dataclasses import dataclass, field

import numpy as np

from trainshards.core.arrays import Array, Ragged
from trainshards.formats.mindrecord.header import Header
from trainshards.formats.mindrecord.index import IndexWriter
from trainshards.formats.shard_files import ShardFile


@dataclass
class _Page:
    page_id: int
    page_type: str
    page_type_id: int
    shard_id: int
    start_row_id: int = 0
    end_row_id: int = 0
    page_size: int = 0  # the bytes in use
    row_group_ids: list[dict[str, int]] = field(default_factory=list)


class PageWriter:
    """Writes one data file and its index.

    A row group is one blob page, and a stretch of one raw page. A group ends when either page is
    full, so memory use does not grow with the file and batch sizes do not show in the bytes.
    """

    def __init__(self, file: ShardFile, index: IndexWriter, header: Header) -> None:
        self._file, self._index, self._header = file, index, header
        self._pages: list[_Page] = []
        self._rows = self._groups = self._bytes_saved = 0
        # The raw page comes first, so that the file ends with a blob page and no hole.
        self._raw = self._add_page("RAW_DATA", 0)
        self._blob = self._start_group()

    def finish(self) -> None:
        """Writes the header, which lists the pages, and commits the index."""
        pages = [dict(sorted(vars(page).items())) for page in self._pages]
        self._file.seek(0)
        self._file.write(self._header.to_bytes(pages, self._bytes_saved))
        self._index.finish()

    def append(self, blobs: Ragged, raws: Ragged, bytes_saved: int) -> None:
        """Takes a blob record and a raw record for each row, and starts pages as they fill."""
        self._bytes_saved += bytes_saved
        start, rows = 0, len(blobs.offsets) - 1
        while start < rows:
            raw_stop = self._rows_that_fit(self._raw, raws, start)
            stop = min(raw_stop, self._rows_that_fit(self._blob, blobs, start))
            if stop > start:
                self._write_rows(blobs, raws, start, stop)
                start = stop
                continue
            if not self._blob.page_size:
                raise AssertionError("choose_header gave pages too small for one row")
            if raw_stop == start:
                self._raw = self._add_page("RAW_DATA", self._raw.page_id + 1)
            self._blob = self._start_group()

    def _rows_that_fit(self, page: _Page, records: Ragged, start: int) -> int:
        room = self._header.page_size * self._header.page_span - page.page_size
        limit = records.offsets[start] + room
        return int(np.searchsorted(records.offsets, limit, side="right")) - 1

    def _write_rows(self, blobs: Ragged, raws: Ragged, start: int, stop: int) -> None:
        self._index.add(
            first_row=self._rows,
            group=self._blob.page_type_id,
            raw_page=self._raw.page_id,
            raw_offsets=self._write_records(self._raw, raws, start, stop),
            blob_page=self._blob.page_id,
            blob_offsets=self._write_records(self._blob, blobs, start, stop),
        )
        self._rows += stop - start
        self._blob.end_row_id = self._rows

    def _write_records(self, page: _Page, records: Ragged, start: int, stop: int) -> Array:
        """Returns the records' offsets in the page, and the offset just past them."""
        bounds = records.offsets[start : stop + 1]
        self._file.seek(self._header.page_start(page.page_id) + page.page_size)
        self._file.write(records.values[bounds[0] : bounds[-1]].data)
        offsets: Array = bounds - bounds[0] + page.page_size
        page.page_size = int(offsets[-1])
        return offsets

    def _start_group(self) -> _Page:
        self._raw.row_group_ids.append({"id": self._groups, "offset": self._raw.page_size})
        page = self._add_page("BLOB_DATA", self._groups)
        page.start_row_id = page.end_row_id = self._rows
        page.row_group_ids.append({"id": 0, "offset": 0})
        self._groups += 1
        return page

    def _add_page(self, page_type: str, page_type_id: int) -> _Page:
        page_id = self._header.first_page + len(self._pages) * self._header.page_span
        self._pages.append(_Page(page_id, page_type, page_type_id, self._header.shard_id))
        return self._pages[-1]
