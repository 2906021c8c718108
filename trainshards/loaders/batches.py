"""From rows to the batches that models take, in NumPy, for every framework.

In a batch, `labels` are never shifted: each belongs to the input in its own place, and the model
shifts them. Ids that are shifted already are `targets`. No batch has both, so a loop that expects
the one cannot train on the other.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from trainshards.catalog.dataset import Dataset
from trainshards.catalog.manifest import are_conversations
from trainshards.core.arrays import Array, offsets_of, ranks_within
from trainshards.core.columns import (
    ATTENTION,
    IGNORED_LABEL,
    LABELS,
    MASK,
    METADATA,
    SHIFTED_MASK,
    TOKENS,
    with_role,
)
from trainshards.core.errors import JobError
from trainshards.loaders.sequences import (
    Columns,
    Reading,
    RoleReading,
    Row,
    boundary_column,
    names_in_batches,
    require_one_per_row,
)
from trainshards.tasks.dialog.features import is_dialog

Collation = Callable[[Columns], dict[str, Any]]


def padded(columns: Columns, pads: Mapping[str, int]) -> dict[str, Any]:
    """Pads on the right, with 0 unless `pads` says otherwise. Integers become int64."""
    pads = {"labels": IGNORED_LABEL, **pads}
    return {name: _stacked(cells, pads.get(name, 0)) for name, cells in columns.items()}


def padded_examples(
    columns: Columns, pads: Mapping[str, int], names: Mapping[str, str]
) -> dict[str, Any]:
    """Pads like `padded`, but refuses rows from whose `labels` a model would get a wrong loss.

    `names` has the batch's name for each column that is stored under another.
    """
    columns = {names.get(name, name): cells for name, cells in columns.items()}
    require_one_per_row(columns)
    return padded(columns, {names.get(name, name): pad for name, pad in pads.items()})


def _stacked(cells: Sequence[Any], pad: int) -> Any:
    """Stacks one column's cells into a padded array. Strings and bytes stay a list."""
    arrays = [np.asarray(cell) for cell in cells]
    # An empty list of strings looks like one of floats.
    kind = next((array for array in arrays if array.size), arrays[0]).dtype.kind
    if kind not in "biuf":
        return list(cells)
    dtype = np.int64 if kind in "iu" else arrays[0].dtype
    if not arrays[0].ndim:
        return np.array(arrays, dtype)
    batch = np.full((len(arrays), max(map(len, arrays)), *arrays[0].shape[1:]), pad, dtype)
    for row, array in zip(batch, arrays, strict=True):
        row[: len(array)] = array
    return batch


def causal_lm(
    columns: Columns, read: Reading, pad_id: int, with_attention_mask: bool = True
) -> dict[str, Array]:
    """Turns rows of S + 1 ids into S inputs and S targets, for a loop that computes the loss."""
    rows = read(columns)
    ids = _stacked([row.ids for row in rows], pad_id)
    labels = _stacked([row.labels for row in rows], IGNORED_LABEL)[:, 1:]
    # Each pad has position 0, and so attends only to itself.
    positions = np.zeros_like(ids)
    for own, row in zip(positions, rows, strict=True):
        own[: row.lengths.sum()] = ranks_within(row.lengths)[1]
    positions = positions[:, :-1].copy()
    trains = labels != IGNORED_LABEL
    batch = {
        "input_ids": ids[:, :-1].copy(),
        # An untrained target is a real id too, since not every framework's loss takes -100.
        "targets": np.where(trains, labels, ids[:, 1:]),
        "position_ids": positions,
        "loss_mask": trains.astype(np.float32),
    }
    if with_attention_mask:
        batch["attention_mask"] = _attention_mask(rows, positions.shape[1])
    return batch


def _attention_mask(rows: Sequence[Row], width: int) -> Array:
    """Lets each token see itself and those before it in its sequence.

    The mask is a thousand times the size of the ids, so only each sequence's square is written.
    """
    # Unlike `zeros`, this gets huge pages, and so takes a fraction of the page faults.
    mask, causal = np.full((len(rows), width, width), False), np.tri(width, dtype=bool)
    mask.reshape(len(rows), -1)[:, :: width + 1] = True
    for own, row in zip(mask, rows, strict=True):
        bounds = np.minimum(offsets_of(row.lengths), width).tolist()
        for start, stop in itertools.pairwise(bounds):
            own[start:stop, start:stop] = causal[: stop - start, : stop - start]
    return mask


def packed(columns: Columns, read: Reading) -> dict[str, Any]:
    """Joins all sequences into one row without padding, for a transformers model."""
    ids, labels, lengths = _end_to_end(columns, read)
    return {
        "input_ids": ids[np.newaxis],
        "labels": labels[np.newaxis],
        "position_ids": ranks_within(lengths)[1][np.newaxis],
        **{f"cu_seq_lens_{side}": offsets_of(lengths).astype(np.int32) for side in "qk"},
        **{f"max_length_{side}": int(lengths.max()) for side in "qk"},
        # With a cache, transformers ignores the positions, and lets the sequences see each other.
        "use_cache": False,
    }


def unpacked(columns: Columns, read: Reading) -> dict[str, Any]:
    """Gives each sequence a padded row, for a transformers model that cannot keep them apart."""
    ids, labels, lengths = _end_to_end(columns, read)
    cuts = np.cumsum(lengths)[:-1]
    flat = {"input_ids": ids, "labels": labels, "attention_mask": np.ones_like(ids)}
    # Any id can pad, since the padding comes last and is not trained.
    batch = padded({name: np.split(values, cuts) for name, values in flat.items()}, {})
    return batch | {"use_cache": False}


def _end_to_end(columns: Columns, read: Reading) -> tuple[Array, Array, Array]:
    """Joins the ids, the labels and the lengths of all the rows' sequences, without padding."""
    rows = read(columns)
    return (
        np.concatenate([row.ids[: row.lengths.sum()] for row in rows]),
        np.concatenate([row.labels[: row.lengths.sum()] for row in rows]),
        np.concatenate([row.lengths for row in rows]),
    )


def dialog(columns: Columns, pad_id: int, decoder_start_id: int) -> dict[str, Array]:
    """Pads a batch, and adds `decoder_input_ids`: the labels shifted right by one."""
    # Fengshen pads the types with the pad id too.
    batch = padded(columns, {"input_ids": pad_id, "token_types": pad_id})
    shifted = np.roll(batch["labels"], 1, axis=1)
    shifted[shifted == IGNORED_LABEL] = pad_id
    shifted[:, 0] = decoder_start_id
    return batch | {"decoder_input_ids": shifted}


def collation_for(
    dataset: Dataset,
    eod_id: int | None = None,
    eod_reset: bool | None = None,
    for_model: Callable[[Reading], Collation] | None = None,
) -> Collation:
    """Chooses the batches that suit a data set, by its settings and the roles of its columns.

    With an `eod_id` or an `eod_reset`, any rows count as a language model's. `for_model` makes the
    collation of a language model's rows, in place of `causal_lm`.
    """
    facts = dataset.tokenizer or {"ids": {}, "model": {}}
    ids, model, settings = facts["ids"], facts["model"], dataset.settings
    pad_id = _first(model.get("pad_token_id"), ids.get("pad"), 0)
    is_asked_for = eod_id is not None or eod_reset is not None
    are_documents = is_asked_for or settings.get("objective") == "causal_lm"
    if are_documents or _are_causal(dataset, has_model=for_model is not None):
        eod_id = _first(eod_id, _recorded_eod(dataset))
        if are_documents:  # in other rows, the tokenizer's EOS need not end a sequence
            eod_id = _first(eod_id, ids.get("eos"), ids.get("sep"))
        needs_eod = not boundary_column(dataset) and (are_documents or _has_bare_padding(dataset))
        if are_conversations(settings):
            eod_id = None  # such an id ends a turn, and the next turn must see it
        elif eod_id is None and needs_eod:
            raise JobError(f"{dataset.path} records no end-of-document id. Pass eod_id.")
        apart = bool(_first(eod_reset, settings.get("eod_reset"), True))
        read = RoleReading(dataset, eod_id, apart)
        if for_model:
            return for_model(read)
        return partial(causal_lm, read=read, pad_id=_first(eod_id, pad_id))
    if is_dialog(dataset.columns):
        start_id = model.get("decoder_start_token_id", pad_id)
        return partial(dialog, pad_id=pad_id, decoder_start_id=start_id)
    pads = {column.name: column.pad for column in dataset.schema if column.pad is not None}
    pads.setdefault("input_ids", pad_id)
    return partial(padded_examples, names=names_in_batches(dataset), pads=pads)


def _are_causal(dataset: Dataset, has_model: bool) -> bool:
    """Whether to collate rows as a language model's, although no job has called them documents."""
    schema, settings = dataset.schema, dataset.settings
    if boundary_column(dataset) or with_role(schema, SHIFTED_MASK):
        return True
    are_chats = are_conversations(settings)
    if are_chats and settings.get("fit") == "pack":
        raise JobError(
            f"The conversations of {dataset.path} are packed, and the columns {dataset.columns} "
            "do not tell where each ends. Open it with all its columns."
        )
    # Anything but one text with its labels and masks is for another task, as a pair is.
    own = [column for column in schema if not column.aligned_with and column.role != METADATA]
    if [column.role for column in own] != [TOKENS]:
        return False
    # A user's own pipeline may have joined documents, which padding would not keep apart.
    may_be_joined = not are_chats and _recorded_eod(dataset) is not None
    return has_model or (may_be_joined and bool(with_role(schema, LABELS)))


def _recorded_eod(dataset: Dataset) -> Any:
    """Gives the EOD of the last pipeline to write the rows, or else of the job that made them."""
    own = dataset.manifest["settings"] if dataset.manifest else {}
    return _first(own.get("eod_id"), dataset.settings.get("eod_id"))


def _has_bare_padding(dataset: Dataset) -> bool:
    """Whether the ids are padded, and no other column leaves the padding out of the loss."""
    is_padded = any(column.pad is not None for column in with_role(dataset.schema, TOKENS))
    return is_padded and not with_role(dataset.schema, ATTENTION, LABELS, MASK)


def _first(*choices: Any) -> Any:
    """Gives the first choice that is not None. Unlike `or`, it accepts the id 0."""
    return next((choice for choice in choices if choice is not None), None)
