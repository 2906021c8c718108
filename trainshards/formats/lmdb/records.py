"""Finds the token ids, or the other fields, in a pickled record."""

import array
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from trainshards.core.arrays import Array, Ragged
from trainshards.core.errors import BadRecordError
from trainshards.core.field_paths import dead_end, field_names, follow
from trainshards.formats.lmdb.pickles import Payload, PickledArray, PickledTensor, evaluate
from trainshards.kernels.packing import unpickle_lists

_MAX_TEMPLATES = 50_000
_MAX_TEMPLATE_BYTES = 1024


class Record(NamedTuple):
    """A record's ids and loss mask. `has_more` says that its tuple had items beyond those."""

    ids: Array
    mask: Array | None = None
    has_more: bool = False


class _Template(NamedTuple):
    """The bytes before and after the elements of a pickled array, and what those bytes say."""

    head: bytes
    tail: bytes
    dtype: np.dtype[Any]
    length: int
    has_more: bool


class PickleLoader:
    """Finds the ids in `(ids,)`, `[ids]`, `(ids, mask)`, a dict, or a bare sequence.

    Pickled arrays of one length differ only in their elements. So the bytes around those are kept
    as a template, and a later pickle that matches one is not evaluated: 1 µs instead of 40.
    """

    def __init__(self, field: str, keep_mask: bool) -> None:
        self._field = field
        self._keep_mask = keep_mask
        self._templates: dict[int, _Template] = {}

    def load(self, data: bytes) -> Record:
        """Reads one record, and runs no code from it. Raises BadRecordError if it has no ids."""
        if known := self._template_for(data):
            ids = np.frombuffer(data, known.dtype, known.length, len(known.head))
            return Record(ids, None, known.has_more)
        if not self._keep_mask and (rows := unpickle_lists([data])) is not None:
            return Record(rows.values)
        pickled_ids, pickled_mask, has_more = self._parts(evaluate(data)[0])
        ids = _vector(pickled_ids)
        if self._keep_mask:
            if pickled_mask is None:
                raise BadRecordError("the record has no loss mask")
            return Record(ids, _vector(pickled_mask), has_more)
        self._remember(data, pickled_ids, ids, has_more)
        return Record(ids, None, has_more)

    def load_alike(self, pickles: Sequence[memoryview]) -> Ragged | None:
        """Reads many records at once, if all are bare lists of integers, or arrays of one type.

        For any others it gives None, and the caller must `load` them one by one.
        """
        if self._keep_mask or not pickles:
            return None
        if not (first := self._template_for(pickles[0])):
            return unpickle_lists(pickles)
        payloads, lengths = [], []
        for data in pickles:
            if len(data) not in self._templates:  # most likely an array of a new length
                with suppress(BadRecordError):
                    self.load(bytes(data))
            known = self._template_for(data)
            if not known or known.dtype != first.dtype or known.has_more:
                return None
            payloads.append(data[len(known.head) : len(data) - len(known.tail)])
            lengths.append(known.length)
        return Ragged.from_lengths(np.frombuffer(b"".join(payloads), first.dtype), lengths)

    def _template_for(self, data: bytes | memoryview) -> _Template | None:
        """The known template whose head and tail this pickle has, if there is one."""
        known = self._templates.get(len(data))
        if not known or bytes(data[: len(known.head)]) != known.head:
            return None
        return known if bytes(data[len(data) - len(known.tail) :]) == known.tail else None

    def _parts(self, value: Any) -> tuple[Any, Any, bool]:
        """Splits a record into its ids, its mask or None, and whether it has further items."""
        value = _unwrapped(value)
        if isinstance(value, dict):
            ids, steps_left = follow(value, self._field)
            if steps_left:
                advice = f"set `ids_field` to one of: {field_names(value)}"
                detail = dead_end(value, self._field) or advice
                raise BadRecordError(f"the record has no field {self._field!r}; {detail}")
            return ids, value.get("loss_mask"), False
        if isinstance(value, list | tuple) and value and _is_sequence(value[0]):
            mask = value[1] if len(value) > 1 else None
            items_used = 2 if self._keep_mask else 1
            return value[0], mask, len(value) > items_used
        return value, None, False

    def _remember(self, data: bytes, pickled: Any, ids: Array, has_more: bool) -> None:
        """Keeps a template of this pickle, if its ids stand in it as plain bytes."""
        payload = pickled.payload if isinstance(pickled, PickledArray) else None
        if not isinstance(payload, Payload) or payload.start is None:
            return
        if len(data) - ids.nbytes <= _MAX_TEMPLATE_BYTES and len(self._templates) < _MAX_TEMPLATES:
            head, tail = data[: payload.start], data[payload.start + ids.nbytes :]
            self._templates[len(data)] = _Template(head, tail, ids.dtype, len(ids), has_more)


def load_plain(data: bytes) -> dict[Any, Any]:
    """Reads a pickled dict of numbers, strings, bytes, arrays, and flat lists of those."""

    def plain(value: Any) -> Any:
        if isinstance(value, PickledArray | PickledTensor):
            return value.resolve()
        return value.content if isinstance(value, Payload) else value

    row = evaluate(data)[0]
    if not isinstance(row, dict):
        raise BadRecordError("the record is not a dict")
    return {
        name: list(map(plain, value)) if isinstance(value, list | tuple) else plain(value)
        for name, value in row.items()
    }


def load_record(data: bytes) -> Any:
    """Reads any pickled record. Its arrays and bytes stay stand-ins, for `plain_value`."""
    return _unwrapped(evaluate(data)[0])


def plain_value(value: Any) -> Any:
    """Turns a field from `load_record` into a number, a string, bytes or a flat list of those."""

    def plain(item: Any) -> Any:
        if isinstance(item, PickledArray | PickledTensor):
            return item.resolve().tolist()
        return bytes(item.content) if isinstance(item, Payload) else item

    value = list(map(plain, value)) if isinstance(value, list | tuple) else plain(value)
    items = value if isinstance(value, list) else [value]
    if not all(item is None or isinstance(item, int | float | str | bytes) for item in items):
        raise BadRecordError("a kept field is not a number, a string or a flat list of those")
    return value


def _unwrapped(record: Any) -> Any:
    """Takes a dict out of a tuple or a list that holds nothing else."""
    is_wrapped = isinstance(record, list | tuple) and len(record) == 1
    return record[0] if is_wrapped and isinstance(record[0], dict) else record


def _is_sequence(value: Any) -> bool:
    if isinstance(value, PickledArray | PickledTensor):
        return value.shape != ()
    return isinstance(value, list | tuple)


def _vector(value: Any) -> Array:
    """Turns a list, an array or a tensor into a flat array. A batch of one row counts too."""
    if not _is_sequence(value):
        raise BadRecordError("the record is not a sequence of token ids")
    if isinstance(value, list | tuple):
        return _from_list(value[0] if len(value) == 1 and type(value[0]) is list else value)
    numbers = value.resolve()
    if sum(size > 1 for size in numbers.shape) > 1:
        raise BadRecordError("the record holds several rows, not one")
    return numbers.reshape(-1)


def _from_list(items: list[Any] | tuple[Any, ...]) -> Array:
    """Turns numbers into an array of the first type that holds them: uint32, int64 or float."""
    # array.array takes numbers only, where np.array would descend into nested lists.
    for code in "Iq":  # the unsigned type is twice as fast
        with suppress(TypeError, OverflowError):
            return np.frombuffer(array.array(code, items), code)
    numbers = [_scalar(item) for item in items]
    code = "d" if any(isinstance(number, float) for number in numbers) else "q"
    try:
        return np.array(array.array(code, numbers))
    except OverflowError:
        raise BadRecordError("an id does not fit 64 bits") from None


def _scalar(item: Any) -> Any:
    if isinstance(item, PickledArray | PickledTensor) and item.shape == ():
        return item.resolve().item()
    if not isinstance(item, int | float):
        raise BadRecordError("the record holds something other than numbers")
    return item
