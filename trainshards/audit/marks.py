"""What each token of a row is for, by the roles of the columns beside it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from trainshards.core import columns as roles
from trainshards.core.arrays import Array
from trainshards.core.columns import IGNORED_LABEL, Column, with_role

PLAIN, MASKED, ANSWER, PADDING = MARKS = ("plain", "masked", "answer", "padding")


class Tokens(NamedTuple):
    """One text of a row, with what each of its tokens is for.

    Attributes:
        ids: The token ids, with any padding.
        marks: An index into MARKS for each id. A masked token has no loss, or cannot be an answer.
        starts: Where each sequence but the first begins, if the row records that it is packed.
        has_loss_mask: Whether some column says which tokens are trained.
    """

    ids: Array
    marks: Array
    starts: Array | None = None
    has_loss_mask: bool = False

    @property
    def trained(self) -> int:
        """The number of tokens that have a loss, if there is a loss mask."""
        return int((self.marks == MARKS.index(PLAIN)).sum())

    @property
    def length(self) -> int:
        """The number of tokens, without padding."""
        return int((self.marks != MARKS.index(PADDING)).sum())


def tokens_of(
    row: Mapping[str, Any], schema: Sequence[Column], eod_id: int | None
) -> dict[str, Tokens]:
    """Marks the tokens of each column that is a text of its own, and not aligned with another."""
    texts = with_role(schema, roles.TOKENS, roles.LABELS)
    masks = with_role(schema, roles.LABELS, roles.MASK, roles.SHIFTED_MASK)
    found = {}
    for column in texts:
        if not column.aligned_with and column.is_integer and len(column.shape) == 1:
            marks = _marks(row, column, schema)
            marks[_padding(row, column, schema, marks, eod_id)] = MARKS.index(PADDING)
            tokens = Tokens(row[column.name], marks)
            # A mask may lie beside the text itself, or beside its shifted targets.
            targets = _beside(row, schema, column.name, roles.TARGETS)
            names = {column.name, *(target.name for target in targets)}
            found[column.name] = tokens._replace(
                starts=_starts(row, schema, tokens.length),
                has_loss_mask=any(mask.aligned_with in names for mask in masks),
            )
    return found


def _starts(row: Mapping[str, Any], schema: Sequence[Column], length: int) -> Array | None:
    """Finds where each sequence but the first begins, if a column tells that."""
    readers: dict[str, Callable[[Array], Array]] = {
        roles.SEQ_LENGTHS: np.cumsum,
        roles.SEQ_STARTS: np.asarray,
        roles.SEQ_ENDS: np.asarray,
        roles.SEQ_NUMBERS: lambda numbers: np.flatnonzero(np.diff(numbers)) + 1,
    }
    for column in with_role(schema, *readers):
        places = np.unique(readers[column.role](row[column.name]))
        return places[(places > 0) & (places < length)]
    return None


def _marks(row: Mapping[str, Any], text: Column, schema: Sequence[Column]) -> Array:
    """Marks a text's masked tokens and its answer."""
    ids, beside = row[text.name], functools.partial(_beside, row, schema)
    marks = np.zeros(len(ids), np.uint8)
    for mask in beside(text.name, roles.MASK):
        marks[row[mask.name] == 0] = MARKS.index(MASKED)
    for mask in beside(text.name, roles.EXCLUDED):
        marks[row[mask.name] != 0] = MARKS.index(MASKED)
    for labels in beside(text.name, roles.LABELS):
        marks[row[labels.name] == IGNORED_LABEL] = MARKS.index(MASKED)
    shifted = beside(text.name, roles.SHIFTED_MASK)
    for targets in beside(text.name, roles.TARGETS):
        shifted += beside(targets.name, roles.MASK)
    for mask in shifted:  # each entry is about the next token, and none about the first
        marks[np.append(True, row[mask.name][:-1] == 0)] = MARKS.index(MASKED)
    span = with_role(schema, roles.SPAN_START, roles.SPAN_END, roles.NO_SPAN)
    if len(span) == 3 and text.role == roles.TOKENS:
        start, end, none = (np.ravel(row[column.name])[0] for column in span)
        if start != none:
            marks[start : end + 1] = MARKS.index(ANSWER)
    return marks


def _padding(
    row: Mapping[str, Any], text: Column, schema: Sequence[Column], marks: Array, eod_id: int | None
) -> Array:
    """Flags a text's padding: by its attention mask, or else as the pads at its end."""
    ids, beside = row[text.name], functools.partial(_beside, row, schema, text.name)
    if masks := beside(roles.ATTENTION) + beside(roles.SEQ_NUMBERS):
        return row[masks[0].name] == 0
    if text.pad is None:
        return np.zeros(len(ids), bool)
    is_real = ids != text.pad
    if beside(roles.SHIFTED_MASK):  # the pad may be the stop token, which is trained
        is_real |= marks == MARKS.index(PLAIN)
    end = np.flatnonzero(is_real).max(initial=-1) + 1
    # A document keeps the EOD that ends it.
    return np.arange(len(ids)) >= end + (text.pad == eod_id)


def _beside(row: Mapping[str, Any], schema: Sequence[Column], name: str, role: str) -> list[Column]:
    """Finds the columns of one role that have a value for each id of the column `name`."""
    aligned = (column for column in with_role(schema, role) if column.aligned_with == name)
    return [column for column in aligned if np.shape(row[column.name]) == np.shape(row[name])]
