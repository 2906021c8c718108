"""Turns the features of tf.train.Example into columns, and back."""

import functools
from collections import Counter
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from trainshards.core.arrays import (
    Array,
    Ragged,
    contiguous,
    gather_ranges,
    join_rows,
    offsets_of,
    take_rows,
)
from trainshards.core.columns import RAGGED, UNKNOWN, Column, make_table
from trainshards.core.errors import JobError
from trainshards.formats.tfrecord import wire
from trainshards.formats.tfrecord.features import BYTES, FLOATS, INTEGERS, NO_KIND, Features
from trainshards.kernels.packing import decode_varints, encode_varints

_DTYPES = {BYTES: "bytes", FLOATS: "float32", INTEGERS: "int64"}
_UNREADABLE = "the record is not a tf.train.Example"


def kind_of(column: Column) -> int:
    """The field of a Feature that holds the column: BYTES, FLOATS or INTEGERS."""
    if not column.is_number:
        return BYTES
    return FLOATS if column.dtype.startswith("float") else INTEGERS


class FeatureCounts:
    """Counts what sampled records hold, to infer a schema."""

    def __init__(self) -> None:
        self.records = 0
        self.kinds: dict[str, Counter[int]] = {}
        self._single_values: Counter[str] = Counter()

    def add(self, features: Features) -> None:
        """Counts the kinds of each feature in these records."""
        self.records += int((~features.is_unreadable).sum())
        for pair in np.unique(features.name_ids * np.int64(4) + features.kinds).tolist():
            name_id, kind = divmod(pair, 4)
            name = features.names[name_id]
            chosen = (features.name_ids == name_id) & (features.kinds == kind)
            lists = _lists(features.data, kind, features.starts[chosen], features.stops[chosen])[0]
            lengths = np.diff(lists.offsets.to_numpy())
            self.kinds.setdefault(name, Counter())[kind] += len(lengths)
            self._single_values[name] += int((lengths == 1).sum())

    def usual_names(self) -> list[str]:
        """The features that at least half of the readable records have, sorted."""
        return sorted(
            name for name, kinds in self.kinds.items() if 2 * kinds.total() >= self.records
        )

    def column(self, name: str) -> Column:
        """Infers a column. Numbers are always lists, and bytes only if records show that."""
        kinds = self.kinds[name]
        kind = max((INTEGERS, FLOATS, BYTES), key=kinds.__getitem__)
        is_single = kind == BYTES and self._single_values[name] >= 0.99 * kinds.total()
        return Column(name, _DTYPES[kind], () if is_single else RAGGED)


def decode_columns(
    features: Features, columns: Sequence[Column], *, allow_others: bool
) -> tuple[pa.Table, dict[int, str]]:
    """Returns the records that fit the columns, and by their index why the others do not."""
    count, reasons = len(features.is_unreadable), dict[int, str]()

    def reject(records: Array, reason: str) -> None:
        for record in records.tolist():
            reasons.setdefault(record, reason)

    reject(np.flatnonzero(features.is_unreadable), _UNREADABLE)
    name_ids, lists = {name: number for number, name in enumerate(features.names)}, {}
    for column in columns:
        name, kind = column.name, kind_of(column)
        named = np.flatnonzero(features.name_ids == name_ids.pop(name, -1))
        is_right = (features.kinds[named] == kind) | (features.kinds[named] == NO_KIND)
        fits = named[is_right]
        reject(features.records[named[~is_right]], f"feature {name!r} is not {_DTYPES[kind]}")
        starts, stops = np.zeros((2, count), np.int64)
        records = features.records[fits]
        starts[records], stops[records] = features.starts[fits], features.stops[fits]
        reject(np.flatnonzero(stops == 0), f"the record has no feature {name!r}; `columns` selects")
        lists[name], is_malformed = _lists(features.data, kind, starts, stops)
        reject(np.flatnonzero(is_malformed), _UNREADABLE)
        if not column.shape:
            lengths = np.diff(lists[name].offsets.to_numpy())
            reject(np.flatnonzero(lengths != 1), f"feature {name!r} is not one value, as in others")
    unexpected = {} if allow_others else name_ids
    for name, name_id in unexpected.items():
        reason = f"the record has a feature that most lack, {name[:80]!r}; `columns` selects"
        reject(features.records[features.name_ids == name_id], reason)
    table = pa.table(lists)
    if reasons:
        table = take_rows(table, np.setdiff1d(np.arange(count), list(reasons)))
    return make_table({c: _declared(c, contiguous(table[c.name])) for c in columns}), reasons


def _lists(data: Array, kind: int, starts: Array, stops: Array) -> tuple[pa.ListArray, Array]:
    """Decodes a list of this kind from each byte range, and flags the malformed ones."""
    none = np.zeros(len(starts), bool)
    if kind == BYTES:
        spans = wire.repeated(data, starts, stops)[0]
        values = gather_ranges(data, spans.starts, spans.stops - spans.starts).to_binary()
        offsets = offsets_of(np.bincount(spans.owners, minlength=len(starts))).astype(np.int32)
        return pa.ListArray.from_arrays(offsets, values.cast(pa.binary())), none
    packed = gather_ranges(data, starts, stops - starts)
    if kind == FLOATS:
        return Ragged(packed.values.view("<f4"), packed.offsets // 4).to_arrow(), none
    rows, is_malformed = decode_varints(packed)
    return rows.to_arrow(), is_malformed


def _declared(column: Column, lists: pa.ListArray) -> pa.Array:
    if column.dtype == UNKNOWN:
        return pa.array([[]] * len(lists), column.arrow_type)
    array = lists if column.shape else lists.flatten()
    return array if column.is_integer else array.cast(column.arrow_type)


def encode_examples(table: pa.Table, columns: Sequence[Column]) -> list[Ragged]:
    """Serializes each row as an Example, in parts that `framing.framed` joins."""
    entries = []
    for column in sorted(columns, key=lambda column: column.name.encode()):
        start_for = functools.partial(_entry_start, column.name, kind_of(column), column.is_number)
        values = _list_values(column, contiguous(table[column.name]))
        entries += wire.with_headers([values], start_for)
    return wire.wrapped(1, entries)


@functools.lru_cache(2**15)
def _entry_start(name: str, kind: int, is_packed: bool, size: int) -> bytes:
    """All that a feature's entry holds before its values, which take `size` bytes."""
    start = wire.header(1, size) if is_packed and size else b""
    for field in (kind, 2):
        start = wire.header(field, len(start) + size) + start
    key = name.encode()
    start = wire.header(1, len(key)) + key + start
    return wire.header(1, len(start) + size) + start


def _list_values(column: Column, array: pa.Array) -> Ragged:
    lengths = array.value_lengths().to_numpy() if column.shape else np.ones(len(array), np.int64)
    offsets, flat = offsets_of(lengths), array.flatten() if column.shape else array
    if not len(flat):
        return Ragged(np.empty(0, np.uint8), offsets)
    if not column.is_number:
        values = join_rows(*wire.wrapped(1, [Ragged.from_arrow(flat)]))
        return Ragged(values.values, values.offsets[offsets])
    numbers = flat.to_numpy(zero_copy_only=False)
    if kind_of(column) == FLOATS:
        floats = numbers.astype("<f4")
        # Only now is it known that a chunk of integers shares its column with floats.
        if numbers.dtype.kind in "iu" and (floats != numbers).any():
            raise JobError(
                f"Column {column.name!r} has floats, and integers that TFRecord's 32-bit floats "
                "would round.\nChoose another format, such as parquet."
            )
        return Ragged(floats.view(np.uint8), offsets * 4)
    numbers = numbers.view(np.uint8) if numbers.dtype == bool else numbers
    return encode_varints(Ragged(numbers, offsets))
