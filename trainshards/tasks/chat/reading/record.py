"""Hands out a record's fields, and remembers those that nobody took."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from trainshards.core.field_paths import spelling_of

# These go before the name of a field in a message, in a part of its content, and in a tool call.
IN_MESSAGE, IN_PART, IN_CALL = "message.", "part.", "call."
_YES_OR_NO = {"true": True, "yes": True, "1": True, "1.0": True}
_YES_OR_NO |= {"false": False, "no": False, "0": False, "0.0": False}


def is_empty(value: Any) -> bool:
    """Whether a field holds nothing. False and 0 are values, and NaN is pandas' empty cell."""
    if isinstance(value, str):
        return not value or value.isspace()
    if isinstance(value, list | dict | bytes):
        return not value
    return value is None or value != value


def as_switch(value: Any) -> bool | None:
    """Reads true or false, as JSON or a spreadsheet writes it. Gives None for any other value."""
    is_scalar = isinstance(value, str | int | float)
    return _YES_OR_NO.get(str(value).strip().lower()) if is_scalar else None


def json_or_text(value: Any) -> Any:
    """Parses a text that is JSON. Any other text, and any other value, stays as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


class Record:
    """The fields of one record that have not been read yet.

    Args:
        renames: From a field's name or path, in lower case, to the name that it is read under.
        ignored: The names or paths of the fields that are not to be read, in lower case.
        needs_calls: False for a job that leaves tool calls out, so that a broken one does no harm.

    Attributes:
        names: The names of all its fields after renaming, including those that are taken later.
        tools: The tools that were found inside its messages, or inside the sides of a pair.
        ignorable: The lower-case names of the fields that may stay unused, whatever they hold.
    """

    def __init__(
        self,
        fields: Mapping[str, Any],
        renames: Mapping[str, str],
        ignored: Sequence[str],
        needs_calls: bool = True,
    ) -> None:
        self.fields = dict(fields)
        self.needs_calls = needs_calls
        self.tools: list[Any] = []
        self.ignorable = list(ignored)
        self._renames, self._ignored = renames, ignored
        self._left: list[tuple[str, Any]] = []
        self._own_names: dict[str, str] = {}
        self._taken_apart: dict[str, Any] = {}
        for path in ignored:
            if name := self.reach(path):
                self.leave(name, self.fields.pop(name))
        if renames:
            self._rename()
        self.names = tuple(self.fields)

    def _rename(self) -> None:
        """Moves each field that the user has named to its new name. One in the way stays unused."""
        moved = {}
        for path, new in self._renames.items():
            if name := self.reach(path):
                if new in moved:
                    self.leave(name, self.fields.pop(name))
                else:
                    moved[new], self._own_names[new] = self.fields.pop(name), name
        for new in moved.keys() & self.fields.keys():
            self.leave(new, self.fields[new])
        self.fields |= moved

    def reach(self, path: str) -> str | None:
        """Makes the value at a path a field of its own. Gives its name, or None if there is none.

        Each object or list on the way is taken apart into fields such as `meta.source`, so that its
        other values are still reported if nobody takes them.
        """
        name = self._locate(path)
        return name if name in self.fields else None

    def _locate(self, path: str) -> str | None:
        """Like `reach`, but also names an object or a list that is taken apart already."""
        name = spelling_of(path, [*self.fields, *self._taken_apart])
        if name or "." not in path:
            return name
        head, _, key = path.rpartition(".")
        if not (holder := self._locate(head)):
            return None
        if isinstance(self.fields.get(holder), dict | list):
            value = self._taken_apart[holder] = self.fields.pop(holder)
            inner = value.items() if isinstance(value, dict) else enumerate(value)
            self.fields |= {f"{holder}.{one}": item for one, item in inner}
        items = self._taken_apart.get(holder)
        if isinstance(items, list) and key.startswith("-") and key[1:].isdecimal():
            key = str(len(items) + int(key))  # a negative index counts from the end
        return spelling_of(f"{holder}.{key}", [*self.fields, *self._taken_apart])

    def find(self, names: Sequence[str]) -> str | None:
        """Gives the name of the first of these fields that has a value, or None."""
        fields = self.fields
        if fields and not fields.keys().isdisjoint(names):  # the usual miss costs one call
            for name in names:
                if name in fields and not is_empty(fields[name]):
                    return name
        return None

    def take(self, name: str | None) -> Any:
        """Gives a field's value, or None, and counts the field as used."""
        return self.fields.pop(name, None) if name else None

    def is_renamed(self, name: str) -> bool:
        """Whether the field that is read under this name is one that the user has named."""
        return name in self._own_names

    def name_of(self, name: str) -> str:
        """Gives the name that a field has in the input, before any renaming."""
        return self._own_names.get(name, name)

    def inner(self, values: Mapping[Any, Any], level: str) -> dict[str, Any]:
        """Copies a message or a part, with its fields in lower case and renamed.

        `level` is IN_MESSAGE or IN_PART. Ignored fields are left out, and noted as unused.
        """
        fields: dict[str, Any] = {}
        for key, value in values.items():
            name = str(key).lower()
            new = self._renames.get(level + name, name) if self._renames else name
            if level + name in self._ignored or not is_empty(fields.get(new)):
                self.leave(level + name, value)
            else:
                fields[new] = value
        return fields

    def leave(self, name: str, value: Any) -> None:
        """Notes a value that is not used."""
        self._left.append((name, value))

    def leave_all(self, fields: Mapping[str, Any], level: str) -> None:
        """Notes the remaining fields of a message or a part as unused, with `level` before them."""
        self._left += [(f"{level}{name}", value) for name, value in fields.items()]

    @property
    def is_used_up(self) -> bool:
        """Whether every field has been taken, as is usual."""
        return not (self.fields or self._left)

    def unused(self) -> Iterator[tuple[str, Any]]:
        """Yields the name and the value of each field that is not empty and was not used."""
        for name, value in (*self.fields.items(), *self._left):
            if not is_empty(value) and not (isinstance(value, str) and value in ("[]", "{}")):
                yield (self.name_of(name) if name in self.fields else name), value
