"""Compares whole columns of values, each of which may be of any type or be missing.

A comparison gives an outcome for each record: NO, YES, or UNKNOWN if the values cannot be compared.
In that order of the three, "and" is the minimum and "or" the maximum, as in SQL.
"""

import functools
import operator
from collections.abc import Sequence
from contextlib import suppress
from datetime import date, time
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainshards.core.arrays import Array
from trainshards.core.field_paths import Absent

NO, UNKNOWN, YES = 0, 1, 2

_NUMBER = r"^\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*$"
_AS_IN_JSON = {str, int, float, bool, list, dict, type(None), Absent}
_ORDERS = {
    "==": (operator.eq, pc.equal),
    "<": (operator.lt, pc.less),
    "<=": (operator.le, pc.less_equal),
    ">": (operator.gt, pc.greater),
    ">=": (operator.ge, pc.greater_equal),
}
_MATCHERS = {
    "~": pc.match_substring_regex,
    "like": pc.match_like,
    "ilike": functools.partial(pc.match_like, ignore_case=True),
    "starts": pc.starts_with,
    "ends": pc.ends_with,
}


class Values:
    """A value for each record, or one for all, seen as texts, as numbers and as booleans.

    A value may be several of those. CSV has only text, so the text "3.5" is also a number.
    """

    def __init__(self, values: Array | pa.Array) -> None:
        """Takes an array of Python objects, or Arrow's array of strings."""
        self._given = values

    @classmethod
    def constant(cls, value: Any) -> "Values":
        """One value that stands for all records."""
        return cls(np.array([value], object))

    @functools.cached_property
    def objects(self) -> Array:
        """The values as JSON would hold them."""
        if isinstance(self._given, pa.Array):
            return np.asarray(self._given.to_numpy(zero_copy_only=False))
        if set(map(type, self._given)) <= _AS_IN_JSON:
            return self._given
        return np.fromiter(map(_as_in_json, self._given), object, len(self._given))

    @functools.cached_property
    def _types(self) -> Array:
        return np.fromiter(map(type, self.objects), object, len(self.objects))

    def are(self, *types: type) -> Array:
        """Which values have one of these types."""
        return np.asarray(functools.reduce(operator.or_, (self._types == one for one in types)))

    @functools.cached_property
    def texts(self) -> pa.Array:
        """The texts, with nulls for all else."""
        if isinstance(self._given, pa.Array):
            return self._given
        texts = np.where(self.are(str), self.objects, np.array(None))
        try:
            return pa.array(texts, pa.large_string())
        except UnicodeError:
            return pa.array((text if is_unicode(text) else None for text in texts), "large_string")

    @functools.cached_property
    def numbers(self) -> Array:
        """The numbers, and the texts that spell one, as floats. All else is NaN."""
        is_number = self.are(int, float) | flags_of(pc.match_substring_regex(self.texts, _NUMBER))
        numbers = np.full(len(is_number), np.nan)
        try:
            numbers[is_number] = self.objects[is_number]
        except OverflowError:  # an integer beyond any float, which as text becomes infinity
            numbers[is_number] = [float(str(one)) for one in self.objects[is_number]]
        return numbers

    @functools.cached_property
    def booleans(self) -> Array:
        """1 for true and 0 for false, be that a boolean, a text or a number. All else is NaN."""
        booleans = np.where(np.isin(self.numbers, (0, 1)), self.numbers, np.nan)
        booleans[self.are(bool)] = self.objects[self.are(bool)]
        words = pc.utf8_lower(self.texts)
        booleans[flags_of(pc.equal(words, "true"))] = 1
        booleans[flags_of(pc.equal(words, "false"))] = 0
        return booleans

    @functools.cached_property
    def nulls(self) -> Array:
        """Which are missing, null, NaN or empty. Those are the ways in which files say "none"."""
        is_nan = self.are(float) & (self.objects != self.objects)
        return np.asarray(
            self.are(Absent, type(None)) | is_nan | flags_of(pc.equal(self.texts, ""))
        )

    def applying(self, function: str) -> "Values":
        """Applies len, lower or upper. A value that the function does not take gives a null."""
        if function != "len":
            return Values(pc.call_function(f"utf8_{function}", [self.texts]))
        lengths = pc.utf8_length(self.texts).fill_null(0).to_numpy().astype(object)
        if self.texts.null_count:
            lengths[flags_of(self.texts.is_null())] = None
            lengths[self.are(list, dict)] = list(map(len, self.objects[self.are(list, dict)]))
        return Values(lengths)


def outcomes(name: str, left: Values, *others: Values) -> Array:
    """Applies the comparison of that name. But for an order or ==, `others` are constants."""
    if name in _ORDERS:
        return _compared(name, left, others[0])
    constants = [other.objects[0] for other in others]
    if name == "in":
        return _among(left, others, constants)
    if name != "contains":
        return _outcomes_of(_MATCHERS[name](left.texts, constants[0]))
    found = _outcomes_of(pc.match_substring(left.texts, str(constants[0])))
    if left.texts.null_count:
        lists = left.are(list, dict)
        found[lists] = [_holds(items, constants[0]) for items in left.objects[lists]]
    return found


def _holds(items: Any, constant: Any) -> int:
    """An item that is an object or a list may have the constant inside, so that stays open."""
    return YES if constant in items else UNKNOWN if is_nested(items) else NO


def is_nested(value: Any) -> bool:
    """Whether it is a list with an object or a list among its items."""
    return type(value) is list and not {dict, list, tuple}.isdisjoint(map(type, value))


def _among(left: Values, others: Sequence[Values], constants: list[Any]) -> Array:
    if set(map(type, constants)) == {str} and not left.are(int, float, bool).any():
        found = _outcomes_of(pc.is_in(left.texts, pa.array(constants, left.texts.type)))
        return np.where(flags_of(left.texts.is_null()), UNKNOWN, found)
    return functools.reduce(np.maximum, (_compared("==", left, other) for other in others))


def _compared(sign: str, left: Values, right: Values) -> Array:
    """Compares each pair in the first way that fits both of its values.

    Two texts are equal only as texts, so "007" is not "7". But they are ordered as numbers if they
    spell numbers, so "10" is above "9".
    """
    for one, other in ((left, right), (right, left)):
        if isinstance(other, Null):
            return one.nulls * YES
    ways = (_as_texts, _as_numbers, _as_booleans) if sign == "==" else (_as_numbers, _as_texts)
    found = ways[0](sign, left, right)
    for way in ways[1:]:
        if (found == UNKNOWN).any():
            found = np.where(found == UNKNOWN, way(sign, left, right), found)
    return found


class Null(Values):
    """The constant null. To be equal to it is to have no value."""

    def __init__(self) -> None:
        super().__init__(np.array([None]))


def _as_texts(sign: str, left: Values, right: Values) -> Array:
    sides = (one.texts if len(one.texts) > 1 else one.texts[0] for one in (left, right))
    found = _ORDERS[sign][1](*sides)
    if isinstance(found, pa.Scalar):
        found = pa.array([found])
    if sign == "==":
        return _outcomes_of(found)
    # An empty cell of CSV is a missing value, and no date that lies before all others.
    return np.where(left.nulls | right.nulls, UNKNOWN, _outcomes_of(found))


def _as_numbers(sign: str, left: Values, right: Values) -> Array:
    holds = _ORDERS[sign][0]
    first, second = np.broadcast_arrays(_rounded(left, right), _rounded(right, left))
    found = np.where(np.isnan(first) | np.isnan(second), UNKNOWN, holds(first, second) * YES)
    # Floats cannot tell such large ids apart.
    for row in np.flatnonzero((first == second) & (np.abs(first) >= 2**53)).tolist():
        exact = (Decimal(str(one.objects[row % len(one.objects)])) for one in (left, right))
        found[row] = holds(*exact) * YES
    return found


def _rounded(values: Values, other: Values) -> Array:
    """The numbers, with a constant in the place of what a column of float32 holds for it.

    Such a column gives 0.699999988 for 0.7, which must still meet `>= 0.7`.
    """
    constant = other.numbers[0]
    if len(other.numbers) > 1 or not abs(constant) < 2**24:
        return values.numbers
    narrow = np.float32(constant)
    if float(str(narrow)) != constant:
        return values.numbers
    return np.where(values.numbers == float(narrow), constant, values.numbers)


def _as_booleans(_: str, left: Values, right: Values) -> Array:
    first, second = left.booleans, right.booleans
    return np.where(np.isnan(first + second), UNKNOWN, (first == second) * YES)


def _outcomes_of(found: pa.Array) -> Array:
    return np.where(flags_of(found.is_null()), UNKNOWN, flags_of(found) * YES)


def flags_of(found: pa.Array) -> Array:
    """Arrow's booleans as NumPy's, with false for a null."""
    return np.asarray(found.fill_null(False).to_numpy(zero_copy_only=False))


def _as_in_json(value: Any) -> Any:
    """Turns what only Parquet and Arrow can hold into a number or a text."""
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, Decimal):
        return int(value) if value == int(value) else float(value)
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return value if type(value) in _AS_IN_JSON else str(value)


def is_unicode(text: str | None) -> bool:
    """Whether it is a text without lone surrogates, which stand for bytes that did not decode."""
    with suppress(UnicodeError):
        return text is not None and text.encode() is not None
    return False
