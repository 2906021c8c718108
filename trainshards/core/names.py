"""Matches the names of fields in any letter case, unless two differ only in that."""

from collections.abc import Collection
from typing import Any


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
