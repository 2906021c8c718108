"""The training loop of the PyTorch examples."""

import importlib.util
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from common import report


def best_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda")
    if (
        importlib.util.find_spec("torch_npu")
        and importlib.import_module("torch_npu").npu.is_available()
    ):
        return torch.device("npu")
    return torch.device("cpu")


def train(
    model: torch.nn.Module,
    batches: Iterable[dict[str, torch.Tensor]],
    loss_of: Callable[[dict[str, torch.Tensor]], Any],
    steps: int,
) -> None:
    device = best_device()
    print(f"Training on {device}.")
    optimizer = torch.optim.AdamW(model.to(device).train().parameters(), lr=3e-3)

    def losses() -> Iterator[float]:
        epochs = itertools.chain.from_iterable(itertools.repeat(batches))
        for batch in itertools.islice(epochs, steps):
            loss = loss_of({name: tensor.to(device) for name, tensor in batch.items()})
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield loss.item()

    report(losses())


def masked_loss(logits: torch.Tensor, targets: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    losses = torch.nn.functional.cross_entropy(
        logits.flatten(0, 1), targets.flatten(), reduction="none"
    )
    return (losses * mask.flatten()).sum() / mask.sum().clamp(min=1)
