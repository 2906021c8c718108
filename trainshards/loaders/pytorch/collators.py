"""A DataLoader's `collate_fn`: a list of rows to a dict of tensors."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from trainshards.catalog.dataset import Dataset
from trainshards.loaders import batches
from trainshards.loaders.pytorch.datasets import ShardDataset


class _Collator:
    def __init__(self, collation: batches.Collation) -> None:
        self._collation = collation

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        batch = self._collation({name: [row[name] for row in rows] for name in rows[0]})
        return {
            name: torch.from_numpy(column) if isinstance(column, np.ndarray) else column
            for name, column in batch.items()
        }


class PadCollator(_Collator):
    """Pads each column to its longest row: `labels` with -100, and others by `pads` or with 0."""

    def __init__(self, pads: Mapping[str, int] | None = None) -> None:
        super().__init__(partial(batches.padded, pads=pads or {}))


class CausalLMCollator(_Collator):
    """From rows of S + 1 ids: `input_ids`, `labels`, `position_ids` and `loss_mask`, each [B, S].

    `labels` are the next tokens, so compute the loss yourself: a transformers model would shift
    them again. The loss is masked where the input is EOD.

    Args:
        eod_reset: Restarts positions and attention after each EOD.
        attention_mask: Also gives `attention_mask` [B, S, S], true where a token may look.
    """

    def __init__(self, eod_id: int, *, eod_reset: bool = True, attention_mask: bool = True) -> None:
        super().__init__(
            partial(
                batches.causal_lm,
                eod_id=eod_id,
                eod_reset=eod_reset,
                with_attention_mask=attention_mask,
            )
        )


class PackedCollator(_Collator):
    """transformers' packed form: a batch's sequences end to end as [1, T], with no mask.

    It gives `input_ids`, unshifted `labels`, restarting `position_ids`, `cu_seq_lens_q` and `_k`,
    `max_length_q` and `_k`, and `use_cache` false. Stored labels and loss masks are kept.

    Args:
        one_per_row: Takes a row without `seq_lengths` for one sequence, which only an
            `attention_mask` can show to be padded. By default such a row is an error, since
            Trainer drops that column unless it has `remove_unused_columns=False`.
    """

    def __init__(self, *, one_per_row: bool = False) -> None:
        super().__init__(partial(batches.packed, one_per_row=one_per_row))


class DialogCollator(_Collator):
    """Pads the dialog job's columns, and adds `decoder_input_ids`."""

    def __init__(self, pad_token_id: int = 0, decoder_start_token_id: int = 0) -> None:
        super().__init__(
            partial(batches.dialog, pad_id=pad_token_id, decoder_start_id=decoder_start_token_id)
        )


def collator_for(
    dataset: ShardDataset | Dataset, *, eod_id: int | None = None, eod_reset: bool | None = None
) -> Callable[[Sequence[Mapping[str, Any]]], dict[str, Any]]:
    """Goes by what the manifest records. With an `eod_id`, any rows are a language model's.

    A language model's `labels` come shifted, as from CausalLMCollator, and a transformers model
    would shift them again. PackedCollator is for such a model.
    """
    shards = dataset if isinstance(dataset, Dataset) else dataset.shards
    return _Collator(batches.collation_for(shards, eod_id, eod_reset))
