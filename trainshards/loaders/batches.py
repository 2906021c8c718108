"""From rows to the batches that models take, in NumPy, for every framework."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from trainshards.catalog.dataset import Dataset
from trainshards.core.arrays import Array, offsets_of, ranks_within
from trainshards.core.columns import (
    IGNORED_LABEL,
    LABELS,
    MASK,
    METADATA,
    TOKENS,
    Column,
    with_role,
)
from trainshards.core.errors import JobError
from trainshards.tasks.dialog.features import is_dialog

Columns = Mapping[str, Sequence[Any]]
Collation = Callable[[Columns], dict[str, Any]]


def padded(columns: Columns, pads: Mapping[str, int]) -> dict[str, Any]:
    """Pads on the right, with 0 unless `pads` says otherwise. Integers become int64."""
    pads = {"labels": IGNORED_LABEL, **pads}
    return {name: _stacked(cells, pads.get(name, 0)) for name, cells in columns.items()}


def _stacked(cells: Sequence[Any], pad: int) -> Any:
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
    columns: Columns, eod_id: int, eod_reset: bool, with_attention_mask: bool = True
) -> dict[str, Array]:
    """Rows of S + 1 ids to S inputs and S labels. An EOD belongs to the document that it ends."""
    stored = padded(columns, {"input_ids": eod_id})
    inputs, labels = stored["input_ids"][:, :-1].copy(), stored["input_ids"][:, 1:].copy()
    places = np.arange(inputs.shape[1])
    lengths = np.array([len(row) for row in columns["input_ids"]])
    trains = (inputs != eod_id) & (places + 1 < lengths[:, np.newaxis])
    if "loss_mask" in stored:
        trains &= stored["loss_mask"][:, 1:] != 0
    if "labels" in stored:
        trains &= stored["labels"][:, 1:] != IGNORED_LABEL
    starts = np.zeros_like(inputs)  # of each token's document
    if eod_reset:
        starts[:, 1:] = np.maximum.accumulate((inputs[:, :-1] == eod_id) * places[1:], axis=1)
    batch = {
        "input_ids": inputs,
        "labels": labels,
        "position_ids": places - starts,
        "loss_mask": trains.astype(np.float32),
    }
    if with_attention_mask:
        is_in_document = places >= starts[:, :, np.newaxis]
        batch["attention_mask"] = is_in_document & np.tri(len(places), dtype=bool)
    return batch


def packed(columns: Columns, one_per_row: bool) -> dict[str, Any]:
    """All sequences end to end in one row, without padding, and with unshifted labels."""
    rows = columns["input_ids"]
    if "seq_lengths" in columns:
        lengths = [np.asarray(own) for own in columns["seq_lengths"]]
    elif not one_per_row:
        raise JobError(
            "The rows have no 'seq_lengths'. Trainer drops that column unless it is given "
            "remove_unused_columns=False.\nFor rows that are neither packed nor padded, pass "
            "one_per_row=True. Others need `beam-jobs convert --for transformers`."
        )
    else:
        masks = columns.get("attention_mask") or [np.ones(len(row)) for row in rows]
        lengths = [np.array([np.count_nonzero(np.asarray(mask))]) for mask in masks]
    totals = [int(own.sum()) for own in lengths]
    if any(total > len(row) for total, row in zip(totals, rows, strict=True)):
        raise JobError("A row is shorter than its 'seq_lengths'. Packed rows must not be cut.")

    def joined(name: str) -> Array:
        cells = zip(columns[name], totals, strict=True)
        return np.concatenate([np.asarray(cell, np.int64)[:total] for cell, total in cells])

    sizes = np.concatenate(lengths)
    bounds = offsets_of(sizes[sizes > 0])
    labels = joined("labels" if "labels" in columns else "input_ids")
    if "loss_mask" in columns:
        labels[joined("loss_mask") == 0] = IGNORED_LABEL
    labels[bounds[:-1]] = IGNORED_LABEL  # or the sequence before would learn to predict it
    return {
        "input_ids": joined("input_ids")[np.newaxis],
        "labels": labels[np.newaxis],
        "position_ids": ranks_within(np.diff(bounds))[1][np.newaxis],
        **{f"cu_seq_lens_{side}": bounds.astype(np.int32) for side in "qk"},
        **{f"max_length_{side}": int(sizes.max()) for side in "qk"},
        # With a cache, transformers ignores the positions, and lets the sequences see each other.
        "use_cache": False,
    }


def dialog(columns: Columns, pad_id: int, decoder_start_id: int) -> dict[str, Array]:
    """Pads a batch, and adds `decoder_input_ids`: the labels shifted right by one."""
    # Fengshen pads the types with the pad id too.
    batch = padded(columns, {"input_ids": pad_id, "token_types": pad_id})
    shifted = np.roll(batch["labels"], 1, axis=1)
    shifted[shifted == IGNORED_LABEL] = pad_id
    shifted[:, 0] = decoder_start_id
    return batch | {"decoder_input_ids": shifted}


def collation_for(
    dataset: Dataset, eod_id: int | None = None, eod_reset: bool | None = None
) -> Collation:
    """By the columns' roles. With an `eod_id`, any rows are a language model's."""
    facts = dataset.tokenizer or {"ids": {}, "model": {}}
    ids, model, settings = facts["ids"], facts["model"], dataset.settings
    if settings.get("objective") == "causal_lm" or eod_id is not None or eod_reset is not None:
        eod_id = _first(eod_id, settings.get("eod_id"), ids.get("eos"), ids.get("sep"))
        if eod_id is None:
            raise JobError(f"{dataset.path} records no end-of-document id. Pass eod_id.")
        resets = _first(eod_reset, settings.get("eod_reset"), False)
        collation = partial(causal_lm, eod_id=eod_id, eod_reset=bool(resets))
        return partial(_by_role, collation, dataset.schema)
    pad_id = _first(model.get("pad_token_id"), ids.get("pad"), 0)
    if is_dialog(dataset.columns):
        start_id = model.get("decoder_start_token_id", pad_id)
        return partial(dialog, pad_id=pad_id, decoder_start_id=start_id)
    pads = {column.name: column.pad for column in dataset.schema if column.pad is not None}
    pads.setdefault("input_ids", pad_id)
    return partial(padded, pads=pads)


def _by_role(collation: Collation, schema: Sequence[Column], columns: Columns) -> dict[str, Any]:
    """Hands `collation` the columns under the names that a batch has for their roles."""
    kept = {column.name for column in with_role(schema, METADATA)}  # one may be named `labels`
    named = {name: cells for name, cells in columns.items() if name not in kept}
    for role, name in ((TOKENS, "input_ids"), (MASK, "loss_mask"), (LABELS, "labels")):
        if found := [column.name for column in with_role(schema, role) if column.name in columns]:
            named.setdefault(name, columns[found[0]])
    return collation(named)


def _first(*choices: Any) -> Any:
    return next((choice for choice in choices if choice is not None), None)
