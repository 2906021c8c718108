"""LoRA's ordered iterator: a corpus as `bsz` lanes of running text."""

import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from trainshards.core.arrays import Array
from trainshards.core.errors import UsageError, require_at_least, require_rank
from trainshards.loaders.corpus import Corpus

_LOGGER = logging.getLogger(__name__)

Batch = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


class LMOrderedIterator:
    """Yields inputs, targets and a mask, each [bsz, bptt], moving on by `eval_len` each time.

    The mask counts each target once. It serves for LoRA's BinLMOrderedIterator too.

    Args:
        data: A Corpus, or token ids.

    Attributes:
        tokens_dropped: Those at the end that do not fill `world_size * bsz` even lanes.
    """

    def __init__(
        self,
        data: Corpus | npt.ArrayLike,
        bsz: int,
        bptt: int,
        eval_len: int | None = None,
        device: Any = "cpu",
        world_size: int = 1,
        rank: int = 0,
    ) -> None:
        require_at_least(1, bsz=bsz, bptt=bptt, eval_len=eval_len)
        self.bsz, self.bptt, self.eval_len = bsz, bptt, eval_len or bptt
        if self.eval_len > bptt:
            raise UsageError(f"eval_len {eval_len} is above bptt {bptt}, which would skip text")
        require_rank(rank, world_size)
        self.device, self.world_size, self.rank = torch.device(device), world_size, rank
        self._corpus = (
            data
            if isinstance(data, Corpus)
            else Corpus.of_ids(data.cpu() if isinstance(data, torch.Tensor) else data)
        )
        self.n_step, self.tokens_dropped = divmod(self._corpus.length, bsz * world_size)
        if self.n_step < 2:
            raise UsageError(f"{self._corpus.length:,} tokens do not fill {bsz * world_size} lanes")
        if self.tokens_dropped and not rank:
            _LOGGER.warning(
                "The last %d tokens fill no lane, and are left out.", self.tokens_dropped
            )

    def __len__(self) -> int:
        return len(range(0, self.n_step - 1, self.eval_len))

    def __iter__(self) -> Iterator[Batch]:
        return self.get_fixlen_iter()

    def get_fixlen_iter(self, start: int = 0) -> Iterator[Batch]:
        """Starts at position `start` of each lane. The last batches may be shorter than `bptt`."""
        counted = start
        for first in range(start, self.n_step - 1, self.eval_len):
            stop = min(first + self.bptt, self.n_step - 1)
            yield self.get_batch(first, stop - first, stop - counted)
            counted = stop

    def get_batch(self, i: int, bptt: int, eval_len: int) -> Batch:
        """Takes `bptt` tokens from position `i` on. Only the last `eval_len` have a mask of 1."""
        if not (0 <= i < i + bptt < self.n_step and 0 <= eval_len <= bptt):
            raise IndexError(f"no batch of {bptt} starts at {i} in lanes of {self.n_step} tokens")
        first = self.rank * self.bsz * self.n_step + i
        window = self._corpus.lanes(first, self.bsz, self.n_step, bptt + 1)
        mask = np.ones((self.bsz, bptt), np.float32)
        mask[:, : bptt - eval_len] = 0
        inputs, targets = window[:, :-1].astype(np.int64), window[:, 1:].astype(np.int64)
        return self._tensor(inputs), self._tensor(targets), self._tensor(mask)

    def _tensor(self, array: Array) -> torch.Tensor:
        return torch.from_numpy(array).to(self.device)
