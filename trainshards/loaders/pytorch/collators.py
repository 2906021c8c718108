"""A DataLoader's `collate_fn`: a list of rows to a dict of tensors."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from trainshards.catalog.dataset import Dataset
from trainshards.core.errors import UsageError
from trainshards.loaders import batches
from trainshards.loaders.pytorch.datasets import ShardDataset
from trainshards.loaders.pytorch.trial import collation_for_model
from trainshards.loaders.sequences import by_name


class _Collator:
    """Turns a list of rows into columns for one of the NumPy collations, and that into tensors."""

    def __init__(self, collation: batches.Collation) -> None:
        self._collation = collation

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        batch = self._collation({name: [row[name] for row in rows] for name in rows[0]})
        is_regrouped = len(batch.get("input_ids", rows)) != len(rows)
        if is_regrouped and "transformers.trainer" in sys.modules:
            from trainshards.loaders.pytorch.trainer import check_evaluation

            check_evaluation(self)
        return {
            name: torch.from_numpy(column) if isinstance(column, np.ndarray) else column
            for name, column in batch.items()
        }


class PadCollator(_Collator):
    """A `collate_fn` that pads each column on the right, to the longest row of the batch.

    It gives a dict of tensors, with integers as int64. A column of strings or bytes stays a list.
    It refuses a language model's rows whose `labels` are packed or shifted, since a model would get
    a wrong loss from them. `collator_for` takes those.

    Args:
        pads: The value to pad with, by the name of the column. By default, `labels` is padded with
            -100 and every other column with 0.
    """

    def __init__(self, pads: Mapping[str, int] | None = None) -> None:
        super().__init__(partial(batches.padded_examples, pads=pads or {}, names={}))


class CausalLMCollator(_Collator):
    """A `collate_fn` that makes a causal language model's inputs and targets.

    From B rows whose `input_ids` have S + 1 ids, it gives `input_ids`, `targets`, `position_ids`
    and `loss_mask`, each of the shape [B, S]. Each target is the token after its input, and you
    compute the loss from the logits. There are no `labels`, so a transformers model returns no
    loss: use `collator_for` with `model` for that.

    The rows' `seq_lengths` tell where their sequences end. Without that column, a sequence ends
    with each end-of-document token. The loss mask is 0 at the last token of each sequence, on
    padding, and where the rows' own `loss_mask` or `labels` leave a target out.

    Args:
        eod_id: The id of the end-of-document token, which also pads shorter rows.
        eod_reset: Whether positions and attention restart with each sequence, so that the documents
            in a row do not see each other.
        attention_mask: Whether to give `attention_mask` too. It has the shape [B, S, S], and is
            true at [b, i, j] if token i may attend to token j.
    """

    def __init__(self, eod_id: int, *, eod_reset: bool = True, attention_mask: bool = True) -> None:
        super().__init__(
            partial(
                batches.causal_lm,
                read=partial(by_name, eod_id=eod_id, apart=eod_reset),
                pad_id=eod_id,
                with_attention_mask=attention_mask,
            )
        )


class PackedCollator(_Collator):
    """A `collate_fn` that joins a batch into one row without padding, for a transformers model.

    It gives `input_ids`, `labels` and `position_ids`, each of the shape [1, T], where T is the
    number of tokens in the batch. The positions restart at each sequence. The labels are not
    shifted, since the model does that. They are -100 at the first token of each sequence, and where
    the rows' own `labels` or `loss_mask` leave a token out.

    For flash attention, it adds `cu_seq_lens_q`, `cu_seq_lens_k`, `max_length_q` and
    `max_length_k`. It also sets `use_cache` to false, since with a cache the sequences would see
    each other.

    Some models, such as BLOOM, MPT and Mamba, let the sequences of such a row see each other. So it
    tries the model once, on a dozen tokens. If the model fails, each sequence gets a padded row of
    its own instead, with `input_ids`, `labels` and `attention_mask`.

    Args:
        model: The transformers model that the batches are for. It must be able to run, so with
            flash attention, move it to its device first. It is neither changed nor kept.
        one_per_row: Whether to take a row that has no `seq_lengths` column as one sequence. Such a
            row must be unpadded, or have an `attention_mask`. By default it is an error, because
            transformers' `Trainer` silently drops `seq_lengths` unless it is given
            `remove_unused_columns=False`.
        trust_model: Whether to pack without trying a model. This is for one that cannot run yet,
            such as a sharded one, and that you know keeps packed sequences apart.
    """

    def __init__(
        self,
        model: "torch.nn.Module | None" = None,
        *,
        one_per_row: bool = False,
        trust_model: bool = False,
    ) -> None:
        read = partial(by_name, one_per_row=one_per_row)
        if trust_model:
            super().__init__(partial(batches.packed, read=read))
        elif model is None:
            raise UsageError(
                "Pass the model, as in PackedCollator(model). It is tried once, since some models "
                "let packed sequences see each other. If you know that yours does not, and it "
                "cannot run yet, pass trust_model=True."
            )
        else:
            super().__init__(collation_for_model(model, read))


class DialogCollator(_Collator):
    """A `collate_fn` for the rows of the `dialog` job, for an encoder-decoder model such as T5.

    It pads each column to the longest row of the batch, and adds `decoder_input_ids`, which are the
    labels shifted right by one.

    Args:
        pad_token_id: The id that pads `input_ids`, `token_types` and `decoder_input_ids`. The
            labels are padded with -100.
        decoder_start_token_id: The id that starts each row of `decoder_input_ids`.
    """

    def __init__(self, pad_token_id: int = 0, decoder_start_token_id: int = 0) -> None:
        super().__init__(
            partial(batches.dialog, pad_id=pad_token_id, decoder_start_id=decoder_start_token_id)
        )


def collator_for(
    dataset: ShardDataset | Dataset,
    *,
    model: "torch.nn.Module | None" = None,
    eod_id: int | None = None,
    eod_reset: bool | None = None,
) -> Callable[[Sequence[Mapping[str, Any]]], dict[str, Any]]:
    """Gives the `collate_fn` that suits a data set, with the ids that its manifest records.

    With a `model`, documents and conversations are collated as by `PackedCollator`, so that
    `model(**batch).loss` is right. Without one, documents are collated as by `CausalLMCollator`,
    and so are conversations that are packed or stored shifted. Either way, the rows may be laid out
    for any trainer, and their sequences are kept apart.

    The rows of the `dialog` job are collated as by `DialogCollator`, and all others as by
    `PadCollator`.

    Args:
        dataset: A `ShardDataset`, or a data set from `trainshards.open` or `trainshards.mix`.
        model: The transformers model that the batches are for. A causal language model is tried
            once, as `PackedCollator` describes.
        eod_id: The id of the end-of-document token. The default is the one in the manifest. Giving
            it makes any rows count as a language model's.
        eod_reset: Whether positions and attention restart with each sequence of a row. The default
            is what the job recorded, or else true. Giving it also makes any rows count as a
            language model's.
    """
    while isinstance(dataset, torch.utils.data.Subset):
        dataset = dataset.dataset
    shards = getattr(dataset, "shards", dataset)
    if not isinstance(shards, Dataset):
        raise UsageError(
            f"collator_for needs a manifest, and a {type(dataset).__name__} has none. Give it a "
            "ShardDataset, and join several outputs with trainshards.mix."
        )
    for_model = None if model is None else partial(collation_for_model, model)
    return _Collator(batches.collation_for(shards, eod_id, eod_reset, for_model))
