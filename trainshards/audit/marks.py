"""What each token of a row is for, by the roles of the columns beside it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from trainshards.core import columns as roles
from trainshards.core.arrays import Array
from trainshards.core.columns import IGNORED_LABEL, Column, with_role

PLAIN, MASKED, ANSWER, PADDING = MARKS = ("plain", "masked", "answer", "padding")


class Tokens(NamedTuple):
    """`marks` index MARKS. A masked token has no loss, or cannot be an answer."""

    ids: Array
    marks: Array

    @property
    def length(self) -> int:
        """Without padding."""
        return int((self.marks != MARKS.index(PADDING)).sum())


def tokens_of(
    row: Mapping[str, Any], schema: Sequence[Column], eod_id: int | None
) -> dict[str, Tokens]:
    """For each column that is a text of its own."""
    texts = with_role(schema, roles.TOKENS, roles.LABELS)
    return {
        column.name: Tokens(row[column.name], _marks(row, column, schema, eod_id))
        for column in texts
        if not column.aligned_with and column.is_integer and len(column.shape) == 1
    }


def _marks(
    row: Mapping[str, Any], text: Column, schema: Sequence[Column], eod_id: int | None
) -> Array:
    ids = row[text.name]

    def beside(name: str, role: str) -> list[Column]:
        aligned = (c for c in with_role(schema, role) if c.aligned_with == name)
        return [column for column in aligned if np.shape(row[column.name]) == ids.shape]

    marks = np.zeros(len(ids), np.uint8)
    for mask in beside(text.name, roles.MASK):
        marks[row[mask.name] == 0] = MARKS.index(MASKED)
    for mask in beside(text.name, roles.EXCLUDED):
        marks[row[mask.name] != 0] = MARKS.index(MASKED)
    for labels in beside(text.name, roles.LABELS):
        marks[row[labels.name] == IGNORED_LABEL] = MARKS.index(MASKED)
    for targets in beside(text.name, roles.TARGETS):
        for mask in beside(targets.name, roles.MASK):  # it marks the token before
            marks[np.append(True, row[mask.name][:-1] == 0)] = MARKS.index(MASKED)
    span = with_role(schema, roles.SPAN_START, roles.SPAN_END, roles.NO_SPAN)
    if len(span) == 3 and text.role == roles.TOKENS:
        start, end, none = (np.ravel(row[column.name])[0] for column in span)
        if start != none:
            marks[start : end + 1] = MARKS.index(ANSWER)
    if masks := beside(text.name, roles.ATTENTION):
        marks[row[masks[0].name] == 0] = MARKS.index(PADDING)
    elif text.pad is not None:
        end = np.flatnonzero(ids != text.pad).max(initial=-1) + 1
        # A document keeps the EOD that ends it.
        marks[end + 1 if text.pad == eod_id else end :] = MARKS.index(PADDING)
    return marks
