"""What each token of a row is for, whichever job made it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from trainshards.core.arrays import Array
from trainshards.core.columns import IGNORED_LABEL

PLAIN, MASKED, ANSWER, PADDING = ROLES = ("plain", "masked", "answer", "padding")
_TEXT_COLUMNS = ("input_ids", "input", "context", "completion", "labels", "tokens")


class Tokens(NamedTuple):
    """`roles` index ROLES. A masked token has no loss, or cannot be an answer."""

    ids: Array
    roles: Array

    @property
    def length(self) -> int:
        return int((self.roles != ROLES.index(PADDING)).sum())


def tokens_of(row: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Tokens]:
    """By column. `settings` are those of the job that made the row."""
    found = {}
    for name in _TEXT_COLUMNS:
        ids = row.get(name)
        is_ids = isinstance(ids, np.ndarray) and ids.ndim == 1 and ids.dtype.kind in "iu"
        # Only a dialog's labels are a text of their own.
        if is_ids and (name != "labels" or "token_types" in row):
            roles = _roles(row, row[name], settings) if name.startswith("input") else 0
            found[name] = Tokens(row[name], np.broadcast_to(roles, len(row[name])))
    return found


def _roles(row: Mapping[str, Any], ids: Array, settings: Mapping[str, Any]) -> Array:
    def beside(*names: str) -> Array | None:
        return next((row[name] for name in names if np.shape(row.get(name, 0)) == ids.shape), None)

    roles = np.zeros(len(ids), np.uint8)
    if (mask := beside("loss_mask")) is not None:
        roles[mask == 0] = ROLES.index(MASKED)
    if (mask := beside("p_mask")) is not None:
        roles[mask != 0] = ROLES.index(MASKED)
    if (labels := beside("labels")) is not None:
        roles[labels == IGNORED_LABEL] = ROLES.index(MASKED)
    if (mask := beside("mask")) is not None and "target" in row:
        roles[np.append(True, mask[:-1] == 0)] = ROLES.index(MASKED)  # it marks the token before
    if "start_positions" in row and "end_positions" in row and "cls_index" in row:
        start, end, none = (
            np.ravel(row[n])[0] for n in ("start_positions", "end_positions", "cls_index")
        )
        if start != none:
            roles[start : end + 1] = ROLES.index(ANSWER)
    if (mask := beside("attention_mask", "input_mask")) is not None:
        roles[mask == 0] = ROLES.index(PADDING)
    elif (
        pad := 0 if "target" in row else settings.get("eod_id") if "fit" in settings else None
    ) is not None:
        real = np.flatnonzero(ids != pad)
        # A document keeps the EOD that ends it.
        roles[real.max(initial=-1) + 1 + ("fit" in settings) :] = ROLES.index(PADDING)
    return roles
