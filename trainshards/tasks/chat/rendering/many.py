"""Lets a template run once for many conversations that differ only in their texts.

A `Many` stands where a text would, and holds that text for each conversation. Whatever the template
does with it is done to every one of them, so the result is each conversation's real rendering. If
they would take different branches, the run ends with `DivergedError`, and each group can run again
by itself. What a `Many` cannot do raises too, and the conversations are then rendered one by one.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn


class DivergedError(Exception):
    """The conversations take different ways. Those with equal `keys` take the same."""

    def __init__(self, keys: Sequence[Any]) -> None:
        self.keys = keys


def each(function: Callable[..., Any], *given: Any) -> Any:
    """Calls a function once for each conversation, or just once if no argument is a `Many`."""
    if Many not in map(type, given):
        return function(*given)
    if any(isinstance(one, Iterator) for one in given):  # the first call would use it up
        refuse()
    results = list(map(function, *map(_values_of, given)))
    kinds = set(map(type, results))
    if len(kinds) > 1:
        raise DivergedError(list(map(type, results)))
    if kinds == {bool}:
        return _shared(results)
    return Many(results) if kinds < {str, int, list} else refuse()


def lifted(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a function so that it goes through `each`. No keyword argument may be a `Many`."""

    @functools.wraps(function)
    def call(*given: Any, **named: Any) -> Any:
        if Many in map(type, named.values()):
            refuse()
        return each(functools.partial(function, **named) if named else function, *given)

    return call


def joined(parts: Iterable[Any]) -> Any:
    """Like `"".join`, where some of the parts may be a `Many` of texts."""
    parts = list(parts)
    if Many not in map(type, parts):
        return "".join(parts)
    return Many(list(map("".join, zip(*map(_values_of, parts), strict=False))))


def stacked(messages: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Makes one message of many that have the same fields, and differ only in their texts."""
    columns = {name: list(map(operator.itemgetter(name), messages)) for name in messages[0]}
    return {
        name: values[0] if values.count(values[0]) == len(values) else Many(values)
        for name, values in columns.items()
    }


def _values_of(value: Any) -> Iterable[Any]:
    return value.values if type(value) is Many else itertools.repeat(value)


def _shared(flags: list[bool]) -> bool:
    if len(set(flags)) > 1:
        raise DivergedError(flags)
    return flags[0]


def refuse(*_: Any, **__: Any) -> NoReturn:
    """Ends the run, so that the conversations are rendered one by one."""
    # Jinja would take a TypeError or a LookupError for a value that is undefined, and go on.
    raise NotImplementedError


def _operator(function: Callable[[Any, Any], Any]) -> Any:
    return lambda self, other: each(function, self, other)


class Many:
    """A value for each conversation. All are texts, or all integers, or all lists."""

    def __init__(self, values: list[Any]) -> None:
        self.values = values

    def __bool__(self) -> bool:
        return _shared(list(map(bool, self.values)))

    def __radd__(self, other: Any) -> Any:
        return each(operator.add, other, self)

    __add__, __contains__ = _operator(operator.add), _operator(operator.contains)
    __eq__, __ne__ = _operator(operator.eq), _operator(operator.ne)
    __lt__, __le__ = _operator(operator.lt), _operator(operator.le)
    __gt__, __ge__ = _operator(operator.gt), _operator(operator.ge)
    __getitem__ = _operator(operator.getitem)
    # Each of these would give one answer for all the conversations.
    __repr__ = __hash__ = __iter__ = __index__ = refuse
