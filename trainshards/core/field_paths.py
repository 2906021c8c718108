"""Finds a record's fields: by a name in any letter case, or by a path like `messages.0.content`."""

import itertools
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from trainshards.core.display import one_line


def spelling_of(name: str, names: Collection[Any]) -> str | None:
    """Finds a name among `names`: as it is, or else the only one that differs from it in case."""
    if name in names:
        return name
    folded = name.casefold()
    alike = [one for one in names if isinstance(one, str) and one.casefold() == folded]
    return alike[0] if len(alike) == 1 else None


def respelled(names: Collection[Any], wanted: Collection[str]) -> list[Any]:
    """Returns `names`, with each that matches one in `wanted` replaced by that spelling."""
    meant: dict[Any, str] = {}
    for name in wanted:
        if (found := spelling_of(name, names)) is not None and found not in wanted:
            meant.setdefault(found, name)
    return [meant.get(name, name) for name in names]


_INDEX = re.compile(r"-?\d+")


def follow(record: Any, name: str) -> tuple[Any, list[str]]:
    """Gives the last value that the path reaches, and the steps that could not be taken from it.

    Names match in any letter case, and a field whose own name holds the dots comes first.
    """
    steps = [name]
    if "." in name and not spelling_of(name, record):
        steps = name.split(".")
    value = record
    for done, step in enumerate(steps):
        key: int | str | None = None
        if isinstance(value, dict):
            key = spelling_of(step, value)
        elif isinstance(value, list | tuple) and _INDEX.fullmatch(step):
            key = int(step) if -len(value) <= int(step) < len(value) else None
        if key is None:
            return value, steps[done:]
        value = value[key]
    return value, []


@dataclass(frozen=True)
class Absent:
    """Stands for a field that a record lacks.

    Attributes:
        detail: Says what the record has instead.
        name: The step of the path that could not be taken.
        others: The names that it could have had there.
    """

    detail: str
    name: str
    others: tuple[str, ...]


def value_at(record: Any, name: str) -> Any:
    """The value of a record's field or path, or else an `Absent`."""
    value, steps_left = follow(record, name)
    if not steps_left:
        return value
    detail = dead_end(record, name) or f"its fields are: {field_names(record)}"
    return Absent(detail, steps_left[0], tuple(value) if isinstance(value, dict) else ())


def holder_of(name: str, fields: Collection[str]) -> str | None:
    """Which of a record's outermost fields a name or a path leads into, if any."""
    return spelling_of(name, fields) or spelling_of(name.partition(".")[0], fields)


def dead_end(record: Any, name: str) -> str | None:
    """Says where a path stops inside a record. None if it arrives, or fails at its first step."""
    value, left = follow(record, name)
    if not left or value is record:
        return None
    reached = repr(".".join(name.split(".")[: -len(left)]))
    if isinstance(value, dict):
        return f"the fields of {reached} are: {field_names(value)}"
    if not isinstance(value, list | tuple):
        return f"{reached} is {'null' if value is None else 'neither an object nor a list'}"
    if _INDEX.fullmatch(left[0]):
        return f"the list {reached} is too short"
    return f"{reached} is a list, so a number must follow it"


def field_names(fields: Iterable[Any]) -> str:
    """Lists the first 20 names of fields for a message, each cut to 40 characters."""
    return ", ".join(one_line(str(field)[:40]) for field in itertools.islice(fields, 20)) or "none"
