"""Reads a share of one or more LMDB databases."""

import functools
import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainshards.core.arrays import Array, RaggedBuilder
from trainshards.core.chunk import TARGET_BYTES, Chunk
from trainshards.core.columns import MASK, RAGGED, Column, make_table, token_column
from trainshards.core.errors import BadRecordError
from trainshards.formats.lmdb.database import local_database, open_database
from trainshards.formats.lmdb.records import PickleLoader, load_plain, load_record, plain_value
from trainshards.inputs.accounts import RecordAccount
from trainshards.inputs.kept_fields import Keep, KeptValues
from trainshards.inputs.lmdb.keys import KeyRun
from trainshards.inputs.records.kinds import Rules
from trainshards.inputs.records.parser import Parser, as_integers, reject_bad_ids
from trainshards.inputs.records.portion import ChunkBuilder
from trainshards.storage.files import InputFile

MAX_VALUE_BYTES = 32 * 2**20

_FULL_BYTES = 2 * TARGET_BYTES
_BATCH_BYTES, _MOST_KEYS_PER_BATCH = 2**19, 1024
_FEWEST_ALIKE = 8  # below this, one by one is faster
_LOSS_MASK = Column("loss_mask", "int64", RAGGED, MASK, aligned_with="input_ids", pad=0)
_UNREAD_ITEMS = (
    "Some records hold more than their ids, and the rest was not read. "
    "If the second item is a loss mask, `keep_loss_mask` keeps it."
)
# A loader learns templates as it goes, so a process keeps it from portion to portion.
_loader = functools.cache(PickleLoader)

# Keys, and for each a view of its value in the open database, or None if it is not a row's.
KeyBatch = tuple[list[Any], list[Any]]


def database_name(file: InputFile) -> str:
    """The path that messages show: the folder for a data.mdb, and else the file's own."""
    folder, name = os.path.split(file.path)
    return folder if name == "data.mdb" else file.path


@dataclass(frozen=True)
class KeyRange:
    """Some keys of one database."""

    file: InputFile
    runs: list[KeyRun]
    strays: list[str]
    record_size: int

    @property
    def records(self) -> int:
        """The number of its keys. Missing and stray ones count too, since each becomes a reject."""
        return sum(run.size for run in self.runs) + len(self.strays)

    @property
    def size(self) -> int:
        """An estimate in bytes, from the database's average record."""
        return self.records * self.record_size

    def batches(self) -> Iterator[KeyBatch]:
        """Yields batches that about fill a CPU's cache. Each is valid until the next is taken."""
        step = min(_MOST_KEYS_PER_BATCH, 1 + _BATCH_BYTES // self.record_size)
        path = local_database(self.file)
        with open_database(path) as database, database.begin(buffers=True) as reader:
            self.file.check_unchanged()
            stored = (key for run in self.runs for key in run.stored())
            keys = (key for run in self.runs for key in range(run.first, run.stop))
            while numbers := list(itertools.islice(keys, step)):
                views = [key and reader.get(key) for key in itertools.islice(stored, step)]
                yield numbers, views
        self.file.check_unchanged()
        if self.strays:
            yield self.strays, [None] * len(self.strays)


def value_of(key: int | str, view: memoryview | None) -> bytes:
    """Copies a value of a batch. Raises BadRecordError if there is none, or it is too large."""
    if isinstance(key, str):
        raise BadRecordError("the key is not a row number")
    if view is None:
        raise BadRecordError("the key is missing")
    if len(view) > MAX_VALUE_BYTES:
        raise BadRecordError(f"the value is larger than {MAX_VALUE_BYTES // 2**20} MiB")
    return bytes(view)  # a view would crash once the database is closed


@dataclass(frozen=True)
class LMDBPortion:
    """Key ranges that one worker reads in order, possibly from several databases."""

    ranges: list[KeyRange]
    ids_field: str
    keep_loss_mask: bool
    keep: Keep
    parser: Parser | None  # for records that are dicts, to be kept whole

    @property
    def size(self) -> int:
        """An estimate in bytes, from each database's average record."""
        return sum(key_range.size for key_range in self.ranges)

    def read(self) -> Iterator[Chunk]:
        """Yields one chunk, or several if the records are far larger than the plan assumed."""
        builder = self._new_builder()
        for key_range in self.ranges:
            builder.account.enter(database_name(key_range.file), "key")
            for keys, views in key_range.batches():
                if isinstance(builder, _IdsBuilder) and builder.add_alike(keys, views):
                    continue
                for key, view in zip(keys, views, strict=True):
                    # The plan went by the average record; these may be far larger.
                    if builder.size > _FULL_BYTES:
                        yield builder.chunk()
                        builder = self._new_builder()
                        builder.account.enter(database_name(key_range.file), "key")
                    try:
                        builder.add_pickle(key, value_of(key, view))
                    except BadRecordError as error:
                        builder.account.reject(key, str(error))
        yield builder.chunk()

    def _new_builder(self) -> "_IdsBuilder | _DictsBuilder":
        return _DictsBuilder(self.parser, Rules()) if self.parser else _IdsBuilder(self)


class _DictsBuilder(ChunkBuilder):
    """Gathers the rows of one chunk, from records that are dicts."""

    def add_pickle(self, key: int, value: bytes) -> None:
        self.add(key, load_plain(value), len(value))


class _IdsBuilder:
    """Gathers the rows of one chunk, from records that are token ids."""

    def __init__(self, portion: LMDBPortion) -> None:
        self.account = RecordAccount()
        self.size = 0
        self._loader = _loader(portion.ids_field, portion.keep_loss_mask)
        self._ids = RaggedBuilder()
        self._masks = RaggedBuilder() if portion.keep_loss_mask else None
        self._kept = KeptValues(portion.keep) if portion.keep.names else None
        self._has_unread_items = False

    def add_alike(self, keys: list[int], views: list[Any]) -> bool:
        """Adds a whole batch at once, if its records are pickled alike and there is room.

        Otherwise it adds nothing and gives False, and the records have to come one by one.
        """
        if self._kept or len(views) < _FEWEST_ALIKE or any(view is None for view in views):
            return False
        size = sum(map(len, views))
        if self.size + size > min(_FULL_BYTES, MAX_VALUE_BYTES):
            return False
        rows = self._loader.load_alike(views)
        if rows is None or not (
            rows.values.dtype.kind in "iu" and np.can_cast(rows.values.dtype, np.int64)
        ):
            return False
        self.account.accept_all(keys)
        self._ids.extend(rows)
        self.size += size
        return True

    def add_pickle(self, key: int, value: bytes) -> None:
        """Adds one record, or else raises BadRecordError and adds nothing."""
        ids, mask, has_more = self._loader.load(value)
        if ids.dtype.kind == "b":
            raise BadRecordError("the ids are booleans")
        ids = as_integers(ids)
        if mask is not None:
            mask = _checked_mask(mask, ids)
        if self._kept:
            self._kept.add(load_record(value), plain=plain_value)
        self.account.accept(key)
        self._ids.append(ids)
        if mask is not None and self._masks is not None:
            self._masks.append(mask)
        self._has_unread_items |= has_more
        self.size += len(value)

    def chunk(self) -> Chunk:
        columns = {token_column("input_ids"): self._ids.finish().to_arrow()}
        if self._masks is not None:
            columns[_LOSS_MASK] = self._masks.finish().to_arrow()
        chunk = self.account.chunk(make_table(columns))
        if self._kept:
            chunk = self._kept.added_to(chunk)
        chunk = reject_bad_ids(chunk, "input_ids")
        return chunk.noting(_UNREAD_ITEMS) if self._has_unread_items else chunk


def _checked_mask(mask: Array, ids: Array) -> Array:
    if len(mask) != len(ids):
        raise BadRecordError("the loss mask and the ids differ in length")
    if not ((mask == 0) | (mask == 1)).all():
        raise BadRecordError("the loss mask holds something other than 0 and 1")
    return mask.astype(np.uint8)
