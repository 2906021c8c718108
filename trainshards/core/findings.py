"""What a cleaning step has measured of a record, which explains why that was dropped or kept."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from trainshards.core.arrays import Array

MOST_CASES = 3
"""How many records are named as borderline, on each side of a rule's threshold."""


class Finding(NamedTuple):
    """One rule, applied to one record.

    Attributes:
        rule: The rule's name, such as "near_duplicate".
        value: What was measured.
        threshold: What the rule compares that with, if it is a number.
        match: The place of the kept twin or of the benchmark's item. It has `source`, `unit` and
            `position`, and `id` if there is one.
    """

    rule: str
    value: Any = None
    threshold: float | None = None
    match: dict[str, Any] | None = None


def nearest(distances: npt.ArrayLike) -> Array:
    """Picks the borderline cases: the places of the smallest distances, the earlier of equals."""
    return np.argsort(distances, kind="stable")[:MOST_CASES]


def place_in_words(entry: Mapping[str, Any]) -> str:
    """Words the place of a line of rejects.jsonl or dropped.jsonl, or that of its `match`."""
    text = str(entry["source"])
    if entry["unit"] != "file":
        text += f", {entry['unit']} {entry['position']}"
    if entry.get("id") is not None:
        text += f", id {entry['id']!r}"
    return f"{text}, in {entry['output']}" if entry.get("output") else text


def measure_in_words(entry: Mapping[str, Any]) -> str:
    """Words the rule, the value and the threshold of a line of dropped.jsonl."""
    facts = (name for name in ("value", "threshold") if entry.get(name) is not None)
    return ", ".join([f"rule {entry['rule']}", *(f"{n} {_shown(entry[n])}" for n in facts)])


def explanation(entry: Mapping[str, Any]) -> str:
    """Words the reason in a line of rejects.jsonl or dropped.jsonl, with all that was measured."""
    if "rule" not in entry:
        return str(entry["reason"])
    match = f"; it matches {place_in_words(entry['match'])}" if "match" in entry else ""
    return f"{entry['reason']} ({measure_in_words(entry)}){match}"


def _shown(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else repr(value)
