"""Finds the sequences in a language model's rows, and the tokens in them that are trained.

Every form of batch, in every framework, is made from what this module reads. So they all have one
objective: each token but the first of a sequence is predicted from those before it in that
sequence, unless the row's own labels or mask leave it out.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from trainshards.catalog.dataset import Dataset
from trainshards.core import columns as roles
from trainshards.core.arrays import Array, offsets_of
from trainshards.core.columns import IGNORED_LABEL, Column, with_role
from trainshards.core.errors import JobError

Columns = Mapping[str, Sequence[Any]]

_USUAL_NAMES = {
    roles.TOKENS: "input_ids",
    roles.LABELS: "labels",
    roles.MASK: "loss_mask",
    roles.ATTENTION: "attention_mask",
    roles.SEQ_LENGTHS: "seq_lengths",
}
_BOUNDARIES = (roles.SEQ_LENGTHS, roles.SEQ_STARTS, roles.SEQ_ENDS, roles.SEQ_NUMBERS)
_KEEP_COLUMNS = "Trainer drops that column unless it is given remove_unused_columns=False."
_USE_THE_MANIFEST = (
    "Use collator_for(dataset), or collator_for(dataset, model=model) for a transformers model."
)


class Row(NamedTuple):
    """One row of a language model.

    Attributes:
        ids: The token ids as they are stored, with any padding.
        labels: An unshifted label for each id. It is -100 wherever the token is not trained.
        lengths: The length of each sequence, within which tokens attend. The rest is padding.
    """

    ids: Array
    labels: Array
    lengths: Array


Reading = Callable[[Columns], list[Row]]


def names_in_batches(dataset: Dataset) -> dict[str, str]:
    """Gives the name that a loader uses for each column: its own, or `targets` for shifted ids.

    MindFormers wants shifted ids to be stored as `labels`, which other models would shift again.
    """
    names = {name: name for name in dataset.columns}
    if any(column.name == "labels" for column in with_role(dataset.schema, roles.TARGETS)):
        if "targets" in names:
            raise JobError(
                f"The 'labels' of {dataset.path} are shifted, so loaders call them 'targets', and "
                "another column has that name. Leave that one out with `columns`."
            )
        names["labels"] = "targets"
    return names


def boundary_column(dataset: Dataset) -> Column | None:
    """Finds the column that tells where the sequences of a packed row lie, if there is one."""
    if not with_role(dataset.schema, roles.TOKENS):
        return None
    for column in with_role(dataset.schema, *_BOUNDARIES):
        # In rows that are not packed, the sequences' numbers are an ordinary attention mask.
        if column.role != roles.SEQ_NUMBERS or dataset.settings.get("fit") == "pack":
            return column
    return None


class RoleReading:
    """Reads a data set's rows by the roles of its columns, whichever trainer they are laid out for.

    Args:
        dataset: The data set that the rows will come from.
        eod_id: The id that ends a sequence where no column tells the boundaries. Without it, a
            sequence ends with its row.
        apart: Whether to keep the sequences apart. If not, a token attends to all before it.
    """

    def __init__(self, dataset: Dataset, eod_id: int | None, apart: bool) -> None:
        # Rows from a user's own pipeline may have the usual names and no roles.
        plain = {column.name for column in with_role(dataset.schema, roles.PLAIN)}
        self._stored = {role: name for role, name in _USUAL_NAMES.items() if name in plain}
        for role in {*_USUAL_NAMES, *_BOUNDARIES, roles.SHIFTED_MASK, roles.TARGETS}:
            names = [column.name for column in with_role(dataset.schema, role)]
            if _USUAL_NAMES.get(role) in names:
                self._stored[role] = _USUAL_NAMES[role]
            elif names:
                self._stored.setdefault(role, names[0])
        if roles.TOKENS not in self._stored:
            raise JobError(f"None of the columns {dataset.columns} holds a language model's ids.")
        self._renamed, self._eod_id, self._apart = names_in_batches(dataset), eod_id, apart

    def __call__(self, columns: Columns) -> list[Row]:
        """Reads a batch that comes from a loader, or straight from the data set."""
        cells = {}
        for role, name in self._stored.items():
            found = columns.get(self._renamed[name], columns.get(name))
            if found is None:
                raise JobError(f"The rows have no {self._renamed[name]!r}. {_KEEP_COLUMNS}")
            cells[role] = found
        return _rows(cells, self._eod_id, self._apart)


def by_name(
    columns: Columns, eod_id: int | None = None, apart: bool = True, one_per_row: bool = False
) -> list[Row]:
    """Reads rows whose columns have the usual names, for a collator that has no manifest.

    Without `seq_lengths`, it needs an `eod_id`, or the promise that there is `one_per_row`.
    """
    _require_usual_layout(columns)
    if "seq_lengths" not in columns and eod_id is None and not one_per_row:
        raise JobError(
            f"The rows have no 'seq_lengths'. {_KEEP_COLUMNS}\nFor rows that are neither packed "
            "nor padded, pass one_per_row=True. Others need collator_for(dataset, model=model)."
        )
    cells = {role: columns[name] for role, name in _USUAL_NAMES.items() if name in columns}
    return _rows(cells, eod_id, apart)


def require_one_per_row(columns: Columns) -> None:
    """Raises JobError if the ids have `labels` that give a wrong loss when a row is taken whole."""
    if not _has_label_for_each_id(columns):
        return
    _require_usual_layout(columns)
    if any(np.count_nonzero(np.asarray(own)) > 1 for own in columns.get("seq_lengths", ())):
        raise JobError(
            "These rows are packed, and padding them would let their sequences attend to each "
            f"other.\n{_USE_THE_MANIFEST}"
        )


def _has_label_for_each_id(columns: Columns) -> bool:
    """Whether `labels` are a language model's, and not a class or a text of their own."""
    if not {"input_ids", "labels"} <= columns.keys():
        return False
    pairs = zip(columns["input_ids"], columns["labels"], strict=True)
    return all(np.shape(ids) == np.shape(labels) for ids, labels in pairs)


def _require_usual_layout(columns: Columns) -> None:
    """Refuses the layouts of other trainers, which give the usual names other meanings."""
    is_bridge = "seq_start_id" in columns
    is_mindspeed = any((np.asarray(mask) > 1).any() for mask in columns.get("attention_mask", ()))
    is_mindformers = {"loss_mask", "position_ids"} <= columns.keys() and _are_shifted(columns)
    if is_bridge or is_mindspeed or is_mindformers:
        raise JobError(
            "These rows are laid out for another trainer, with its own shift or boundaries, which "
            f"this collator would misread.\n{_USE_THE_MANIFEST}"
        )


def _are_shifted(columns: Columns) -> bool:
    """Whether the rows have targets, or labels that are not the ids in their own places."""
    if not _has_label_for_each_id(columns):
        return "targets" in columns
    ids, labels = (np.concatenate(columns[name]) for name in ("input_ids", "labels"))
    return bool(((labels != ids) & (labels != IGNORED_LABEL)).any())


def _rows(cells: Columns, eod_id: int | None, apart: bool) -> list[Row]:
    """Makes a `Row` of each row of a batch, whose columns `cells` holds under their roles."""
    rows = (
        dict(zip(cells, map(np.asarray, row), strict=True))
        for row in zip(*cells.values(), strict=True)
    )
    return [_row(row, eod_id, apart) for row in rows]


def _row(cells: Mapping[str, Array], eod_id: int | None, apart: bool) -> Row:
    ids = cells[roles.TOKENS].astype(np.int64)
    lengths = _lengths(cells, eod_id).astype(np.int64)
    lengths = lengths[lengths > 0]
    bounds = offsets_of(lengths)
    if bounds[-1] > len(ids):
        raise JobError("A row is shorter than its 'seq_lengths'. Packed rows must not be cut.")
    labels = cells.get(roles.LABELS, ids).astype(np.int64)
    if labels.shape != ids.shape:
        raise JobError("The rows' 'labels' are not one for each id, as a language model's are.")
    if roles.MASK in cells:
        labels[cells[roles.MASK] == 0] = IGNORED_LABEL
    if roles.TARGETS in cells or roles.SHIFTED_MASK in cells:
        # The shift is undone. That takes one more place, which a batch cuts off again.
        targets = cells.get(roles.TARGETS, np.roll(ids, -1)).astype(np.int64)
        if roles.SHIFTED_MASK in cells:
            targets[cells[roles.SHIFTED_MASK] == 0] = IGNORED_LABEL
        ids, labels = np.append(ids, 0), np.append(IGNORED_LABEL, targets)
    labels[bounds[:-1]] = IGNORED_LABEL  # or the sequence before would learn to predict it
    labels[bounds[-1] :] = IGNORED_LABEL
    return Row(ids, labels, lengths if apart else np.array([len(ids)]))


def _lengths(cells: Mapping[str, Array], eod_id: int | None) -> Array:
    """Gives the length of each sequence in a row. Some may be 0."""
    ids = cells[roles.TOKENS]
    if roles.SEQ_LENGTHS in cells:
        return cells[roles.SEQ_LENGTHS]
    if roles.SEQ_STARTS in cells:
        return np.diff(cells[roles.SEQ_STARTS], append=len(ids))
    if roles.SEQ_ENDS in cells:
        return np.diff(cells[roles.SEQ_ENDS], prepend=0)
    if roles.SEQ_NUMBERS in cells:
        return np.bincount(cells[roles.SEQ_NUMBERS])[1:]  # padding has the number 0
    if roles.ATTENTION in cells:
        ids = ids[: np.count_nonzero(cells[roles.ATTENTION])]
        if not cells[roles.ATTENTION][: len(ids)].all():
            raise JobError("A row's 'attention_mask' has a 0 before a 1. Pad rows on the right.")
    if eod_id is None:
        return np.array([len(ids)])
    # An EOD belongs to the document that it ends, and those that follow the last one are padding.
    ends = np.flatnonzero(ids == eod_id) + 1
    last_end = min(len(ids), np.flatnonzero(ids != eod_id).max(initial=-1) + 2)
    return np.diff(ends[ends < last_end], prepend=0, append=last_end)
