"""Writes once: a worker turns a stretch of the input straight into a shard of train.

Such an early shard is written before the other rows are known, so it rests on a guess: that the
types which suit its first rows suit them all. Its chunks are still staged, but without the columns
that the shard holds. So the layout goes by the same receipts as ever, and takes the early shard
only if it is just what the second pass would have written. If not, the stretch is staged whole.
"""

import itertools
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from typing import TypeGuard

import pyarrow as pa

from trainshards import storage
from trainshards.core.chunk import TARGET_BYTES
from trainshards.core.stats import TableStats
from trainshards.core.stretches import Stretch
from trainshards.formats.base import Shard
from trainshards.sink.early_record import EarlyShard
from trainshards.sink.layout.shards import LEAST_SIZE, MOST_SIZE, goes_by_stretch, kind_of_shard
from trainshards.sink.staging.chunks import Ready, Staged, keep_all, save_all, save_chunk
from trainshards.sink.target import Target
from trainshards.sink.writing import are_intact, numbered_stems, write_files

# A shard that ends up too small or too large costs a second reading, so none begins near that.
_LEAST_TO_BEGIN, _MOST_TO_BEGIN = 2 * LEAST_SIZE, 0.75 * MOST_SIZE


class _WrongGuessError(Exception):
    """The rest of a stretch does not fit into the shard that was begun for it."""


def kept_from_earlier(target: Target, stretch: Stretch) -> list[str] | None:
    """Names the staged chunks of a stretch whose early shard a stopped run has left intact."""
    for record in sorted(storage.children(target.early_shards / str(stretch.number)), key=str):
        if (content := storage.read_json(record)) is not None:
            shard = EarlyShard(**content)
            name = f"{stretch.number}/{record.name.removesuffix('.json')}"
            is_intact = are_intact(target, EarlyShard.folder_of(name), shard.files)
            if is_intact and keep_all(target, shard.chunks):
                return shard.chunks
    return None


def write_stretch(
    target: Target, stretch: Stretch, chunks: Iterable[Ready | Staged]
) -> list[str] | None:
    """Writes a stretch's shard, or stages its rows if its first chunk speaks against that.

    Gives the names of the staged chunks. None means that a later chunk did not fit, and that the
    stretch must be read again and staged.
    """
    rest, writer = iter(chunks), _Writer(target, stretch)
    all_chunks = itertools.chain(_emptying(writer.look_at(rest)), rest)
    if not writer.is_promising:
        return save_all(target, all_chunks)
    try:
        return writer.write(all_chunks)
    except _WrongGuessError:
        return None


def discard(target: Target, name: str) -> None:
    """Removes an early shard that the output cannot use."""
    storage.remove(EarlyShard.record_of(target, name))
    storage.remove(target.waiting / EarlyShard.folder_of(name))


def _emptying(items: list[Ready | Staged]) -> Iterator[Ready | Staged]:
    """Lets go of each item as it gives it."""
    while items:
        yield items.pop(0)


def _can_be_written(chunk: Ready | Staged) -> TypeGuard[Ready]:
    """Whether its rows are at hand, and need neither numbers nor a shard of their own name."""
    return isinstance(chunk, Ready) and not (chunk.receipt.numbered or chunk.receipt.shard)


def _train_stats(chunk: Ready) -> TableStats:
    return chunk.receipt.stats if chunk.receipt.split == "train" else TableStats()


class _Writer:
    """Writes the early shard of one stretch.

    Attributes:
        is_promising: Whether `look_at` expects that the layout will take the shard.
    """

    def __init__(self, target: Target, stretch: Stretch) -> None:
        self._target, self._stretch, self._format = target, stretch, target.main_formats[0]
        self._first = TableStats()
        self.is_promising = False

    def look_at(self, chunks: Iterator[Ready | Staged]) -> list[Ready | Staged]:
        """Takes and gives the first chunks, until they show how many bytes the input gives."""
        seen: list[Ready | Staged] = []
        file_bytes, stretch = 0.0, self._stretch
        most_bytes = _MOST_TO_BEGIN * TARGET_BYTES
        for chunk in chunks:
            seen.append(chunk)
            if not _can_be_written(chunk):
                break
            self._first = self._first.merged(_train_stats(chunk))
            file_bytes += chunk.receipt.file_bytes
            # A range of a file tells its bytes only with its last chunk.
            share = file_bytes / stretch.file_bytes if file_bytes else 1 / stretch.portions
            growth = self._first.size / share / stretch.size
            if growth > _MOST_TO_BEGIN or (not file_bytes and self._first.size > most_bytes):
                break
            if file_bytes and all(chunk.receipt.key.is_last[1:]):
                is_large = growth * stretch.size >= _LEAST_TO_BEGIN * stretch.usual_size
                is_allowed = goes_by_stretch(self._target, self._format, self._first, stretch)
                self.is_promising = is_large and is_allowed
                break
        return seen

    def _kind_for(self, stats: TableStats) -> str:
        stats = self._format.share_of(stats)
        return kind_of_shard(self._format.settled(stats, self._stretch.usual_size), stats)

    def write(self, chunks: Iterable[Ready | Staged]) -> list[str]:
        """Gives the names of the staged chunks. Raises _WrongGuessError if one does not fit."""
        target, stretch, stats = self._target, self._stretch, self._format.share_of(self._first)
        kind, names = self._kind_for(self._first), list[str]()
        # Each attempt has a name of its own, since a runner may run a task twice at once.
        name = f"{stretch.number}/{kind}-{uuid.uuid4().hex}"
        held = [column.name for column in stats.columns]
        others = [one for one in target.formats if one is not self._format]
        written = [c.name for c in stats.columns if not any(one.takes(c) for one in others)]

        def tables() -> Iterator[pa.Table]:
            so_far = self._first
            for chunk in chunks:
                if not _can_be_written(chunk):
                    raise _WrongGuessError
                table = chunk.table
                if _train_stats(chunk).rows:
                    so_far = so_far.merged(chunk.receipt.stats)
                    if self._kind_for(so_far) != kind:
                        raise _WrongGuessError
                    yield table.select(held)
                    table = table.drop_columns(written)
                receipt = replace(chunk.receipt, early=name)
                names.append(save_chunk(target, chunk._replace(table=table, receipt=receipt)).name)

        planned = Shard(numbered_stems(target, stretch.count), stretch.number, stats)
        settled = self._format.settled(stats, stretch.usual_size)
        folder = EarlyShard.folder_of(name)
        shard = EarlyShard(*write_files(target, settled, planned, tables(), folder), names)
        # The record comes last, so that it never describes files that are not there yet.
        storage.write_json(
            EarlyShard.record_of(target, name), asdict(shard), scratch=target.scratch
        )
        return names
