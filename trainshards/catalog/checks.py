"""Compares what a job takes from a shard with its output's checksums, before the rows are used."""

import numpy as np

from trainshards import storage
from trainshards.catalog.shard import BlockPlace, CopiedReader, StoredShard, check_file
from trainshards.core.arrays import Array, offsets_of
from trainshards.formats.base import Reader
from trainshards.storage.checksums import CHECKED_BYTES, crc32c
from trainshards.storage.files import InputFile, Stamp, stamp_of


class ShardCheck:
    """Checks the blocks of one shard that hold the rows asked for, and each block only once.

    A file is checked whole if its format cannot tell where a row lies, as with any index, or if
    the output has no checksums for its blocks.
    """

    def __init__(self, shard: StoredShard) -> None:
        self._shard, self._stamps = shard, _stamps(shard)
        facts = zip(shard.files, shard.checksums, shard.block_places, strict=False)
        self._pending = [_FileCheck(*own) for own in facts]  # another tool's shard has none

    def is_outdated(self) -> bool:
        """Whether a file was written to since. A restored file may have its old size and mtime."""
        return _stamps(self._shard) != self._stamps

    def check_rows(self, reader: Reader, indices: Array) -> None:
        """Raises DamagedFileError if the bytes of these rows are not those that were written."""
        if not self._pending or isinstance(reader, CopiedReader):  # which checks its whole copy
            return
        spans = reader.spans(indices)
        for file in self._pending:
            if file.expected is None:
                file.check_whole()
            elif self._shard.cached:  # the cache checks each block that it fetches
                file.unchecked[:] = False
            elif file.path in spans:
                file.check_spans(*spans[file.path])
            else:
                file.check_whole()
        self._pending = [file for file in self._pending if file.unchecked.any()]


class _FileCheck:
    def __init__(self, file: InputFile, checksum: int, place: BlockPlace | None) -> None:
        self._file, self._checksum, self.path = file, checksum, file.path
        self.unchecked = np.ones(-(-file.size // CHECKED_BYTES), bool)
        self.expected = self._block_checksums(place)

    def _block_checksums(self, place: BlockPlace | None) -> Array | None:
        if len(self.unchecked) == 1:
            return np.array([self._checksum])
        if place is None:
            return None
        holder, start = place
        size = 4 * len(self.unchecked)
        try:
            content = storage.read_range(holder, range(start, start + size))
        except FileNotFoundError:  # only some of the output was copied
            return None
        return content.view("<u4") if len(content) == size else None

    def check_whole(self) -> None:
        check_file(self._file, self._checksum)
        self.unchecked[:] = False

    def check_spans(self, starts: Array, stops: Array) -> None:
        assert self.expected is not None
        # A damaged index may point anywhere. Its own check then fails.
        firsts = np.clip(starts // CHECKED_BYTES, 0, len(self.unchecked))
        ends = np.clip(-(-stops // CHECKED_BYTES), 0, len(self.unchecked))
        unchecked_before = offsets_of(self.unchecked)
        is_new = unchecked_before[ends] > unchecked_before[firsts]
        runs = map(range, firsts[is_new].tolist(), ends[is_new].tolist())
        for block in sorted({block for run in runs for block in run}):
            if not self.unchecked[block]:
                continue
            span = range(block * CHECKED_BYTES, (block + 1) * CHECKED_BYTES)
            if crc32c(storage.read_range(self._file.location, span)) != self.expected[block]:
                self.check_whole()  # which passes if the block's checksum is what is damaged
            self.unchecked[block] = False


def _stamps(shard: StoredShard) -> list[Stamp | None]:
    return [stamp_of(file.path) for file in shard.files if file.is_local]
