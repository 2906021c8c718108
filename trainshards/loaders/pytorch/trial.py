"""Tries a transformers model on a tiny batch, to see whether it keeps packed sequences apart.

Nothing that a model declares tells this. It depends on the architecture, on the implementation of
attention, on the kernels that are installed, and on the version of transformers.
"""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from trainshards.core.arrays import Array
from trainshards.core.columns import IGNORED_LABEL
from trainshards.core.errors import JobError
from trainshards.loaders import batches
from trainshards.loaders.sequences import Reading, by_name

_LOGGER = logging.getLogger(__name__)
_FIRST, _SECOND = 5, 7  # the lengths of the two sequences
_TOLERANCE = 0.1  # of the logits' spread, which is above what rounding to 16 bits does


def collation_for_model(model: Any, read: Reading) -> batches.Collation:
    """Packs if the model keeps the sequences of a row apart, and else pads each to its own row.

    The model's weights, gradients and mode stay as they were, and the result does not refer to it.

    Raises:
        JobError: The model does not run, or its loss is not a causal language model's.
    """
    name = type(model).__name__
    with _evaluating(model):
        try:
            vocab_size = model.get_input_embeddings().weight.shape[0]
            # Special tokens lie at the ends of a vocabulary.
            ids = (vocab_size // 2 + np.arange(_FIRST + _SECOND)) % vocab_size
            logits, shifts_labels = _alone(model, ids[_FIRST:])
        except Exception as error:
            raise JobError(
                f"{name} could not be tried on a batch: {error}\nGive a transformers language "
                "model that is on its device and not yet wrapped for distributed training. If you "
                "know that it keeps packed sequences apart, use PackedCollator(trust_model=True)."
            ) from error
        if not shifts_labels:
            raise JobError(
                f"{name} does not shift its labels, so its loss is not that of the next token. "
                "Use collator_for without a model, and compute the loss from the `targets`."
            )
        try:
            fault = _fault_when_packed(model, ids, logits)
        except Exception as error:  # some models take packed rows only with their GPU kernels
            fault = f"fails on packed sequences ({error})"
    if fault is None:
        return partial(batches.packed, read=read)
    _LOGGER.warning(
        "%s %s, so each sequence gets a padded row of its own. The loss is the same, but a batch "
        "needs more memory.",
        name,
        fault,
    )
    return partial(batches.unpacked, read=read)


@contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    """Turns dropout off and gradients on, and afterwards restores each module's mode."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def _run(model: Any, batch: Mapping[str, Any]) -> Any:
    device = model.get_input_embeddings().weight.device
    arrays = {name: value for name, value in batch.items() if isinstance(value, np.ndarray)}
    tensors = {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}
    return model(**{**batch, **tensors})


def _alone(model: Any, ids: Array) -> tuple[torch.Tensor, bool]:
    """Gives the logits of one sequence, and whether the model shifts its labels."""
    batch = batches.unpacked({"input_ids": [ids]}, partial(by_name, one_per_row=True))
    # Only the first token gets a label. A shift drops that, which makes the loss NaN or 0.
    batch["labels"][:] = IGNORED_LABEL
    batch["labels"][0, 0] = ids[0]
    with torch.no_grad():
        output = _run(model, batch)
        logits = output.logits[0].float()
        if not output.loss.item() > 0:
            return logits, True
        # Prompt tuning puts tokens before the first. So see which logits the last label is given.
        batch["labels"][0, [0, -1]] = IGNORED_LABEL, ids[-1]
        loss = _run(model, batch).loss.item()
    shifted, unshifted = (loss + logits[-2:].log_softmax(-1)[:, ids[-1]]).abs().tolist()
    return logits, len(logits) > len(ids) and shifted < unshifted


def _fault_when_packed(model: Any, ids: Array, alone: torch.Tensor) -> str | None:
    """Packs a sequence after another, and says what is wrong with its logits, if anything."""
    embedded = []

    def watch(_module: Any, _inputs: Any, output: torch.Tensor) -> torch.Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()  # the model may change it in place

    batch = batches.packed({"input_ids": [ids], "seq_lengths": [[_FIRST, _SECOND]]}, by_name)
    with model.get_input_embeddings().register_forward_hook(watch):
        logits = _run(model, batch).logits[0, _FIRST:].float()
    # In a model that is not trained yet, a leak can be smaller than rounding. But the gradient for
    # the first sequence is exactly 0 without one, in any precision.
    (gradient,) = torch.autograd.grad(logits.logsumexp(-1).sum() + logits[:, 0].sum(), embedded[0])
    if gradient.reshape(len(ids), -1)[:_FIRST].any():
        return "lets packed sequences see each other"
    if not (logits - alone).std() <= _TOLERANCE * alone.std():
        return "gives a sequence other logits when it is packed"
    return None
