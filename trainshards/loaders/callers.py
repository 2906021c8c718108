"""Finds out how a training framework is reading a sampler, by looking up the call stack.

Frameworks wrap a sampler without telling it. They share its batches out among ranks, read ahead of
the training, and count steps on their own. Each of those would repeat or skip rows in silence, and
the stack is the only place where a sampler can see them. No framework is imported here.
"""

import inspect
from dataclasses import dataclass
from typing import Any

from trainshards.core.errors import UsageError

_ASKING = (__name__, "trainshards.loaders.samplers", "trainshards.loaders.pytorch.datasets")
_FRAMEWORKS = (
    "torch",
    "torchdata",
    "accelerate",
    "transformers",
    "lightning",
    "lightning_fabric",
    "pytorch_lightning",
)


def callers() -> dict[str, Any]:
    """Gives the objects whose methods led to this call, by the names of their classes and bases.

    It stops at any code but a framework's, since what lies beyond is reading that code and not us.
    """
    found: dict[str, Any] = {}
    frame = inspect.currentframe()
    while frame:
        module = frame.f_globals.get("__name__", "")
        if module not in _ASKING and module.partition(".")[0] not in _FRAMEWORKS:
            break
        if module not in _ASKING and "self" in frame.f_code.co_varnames:
            owner = frame.f_locals.get("self")
            for base in type(owner).__mro__:
                found.setdefault(base.__name__, owner)
        frame = frame.f_back
    return found


def is_torchdata_calling() -> bool:
    """Whether the call comes from a StatefulDataLoader, which allows for its own reading ahead."""
    return "_StatefulBaseDataLoaderIter" in callers()


def accelerate_ranks(world_size: int) -> int | None:
    """Gives the number of ranks to which accelerate deals a sampler's batches in turn, if it does.

    Args:
        world_size: The number of ranks that the sampler was made for.

    Raises:
        UsageError: accelerate shares the rows out in a way that the sampler cannot allow for.
    """
    found = callers()
    dispatcher = found.get("DataLoaderDispatcher")
    if dispatcher is not None and dispatcher.state.num_processes > 1:
        raise UsageError("accelerate would repeat rows with dispatch_batches=True, so turn it off")
    shard = found.get("BatchSamplerShard")
    if shard is None:
        return None
    ranks = 1 if shard.split_batches else shard.num_processes
    if world_size not in (1, ranks):
        raise sharded_twice()
    if "_StatefulBaseDataLoaderIter" in found:
        raise UsageError(
            "on several ranks, accelerate hides the sampler from a StatefulDataLoader, which would "
            "resume in the wrong epoch. Turn use_stateful_dataloader off, and call "
            "accelerator.register_for_checkpointing(sampler)"
        )
    return ranks


def sharded_twice() -> UsageError:
    """Makes the error for a sampler of one rank's rows, which accelerate would divide again."""
    return UsageError(
        "accelerate shares the rows out among the ranks itself, so make the sampler without rank "
        "and world_size"
    )


def lightning_steps() -> tuple[int, int] | None:
    """Gives the steps that a resuming Lightning has taken, in all and in its unfinished epoch."""
    found = callers()
    loop = found.get("_FitLoop")
    if loop is None or not loop.restarting or "_EvaluationLoop" in found:
        return None
    progress = loop.epoch_loop.batch_progress
    if progress.is_last_batch:
        return progress.total.processed, 0
    return progress.total.processed, progress.current.processed


@dataclass
class Progress:
    """How far one loop over a sampler has come.

    Attributes:
        start: The sampler's position when the loop began.
        steps: The number of steps in the loop.
        ranks: The number of ranks to which accelerate deals those steps, if each is one batch.
        given: The number of steps whose batches the sampler has given out.
        skipped: The number of steps that accelerate's `skip_first_batches` throws away.
    """

    start: int
    steps: int
    ranks: int = 1
    given: int = 0

    def __post_init__(self) -> None:
        found = callers()
        self.skipped = getattr(found.get("SkipBatchSampler"), "skip_batches", 0)
        self._prepared = found.get("DataLoaderAdapter")
        self._is_stateful = "_StatefulBaseDataLoaderIter" in found
        self._workers: dict[str, Any] = {}
        iterator = found.get("_BaseDataLoaderIter")
        if iterator is not None and iterator._num_workers:
            # Holding the iterator itself would keep its processes alive after a `break`.
            self._workers = vars(iterator)

    def delivered(self) -> int:
        """Gives the number of steps whose batches have reached the training loop."""
        steps = self.given
        if self._workers:
            if self._is_stateful:
                raise UsageError("save the StatefulDataLoader's state_dict(), not its sampler's")
            if not self._workers.get("_in_order", True):
                raise UsageError("a DataLoader with in_order=False cannot be resumed exactly")
            steps = (self.skipped + self._workers["_num_yielded"]) * self.ranks
        if self._prepared is not None and not self._prepared.end_of_dataloader:
            steps -= self.ranks  # accelerate holds one batch back, to know which is the last
        return steps
