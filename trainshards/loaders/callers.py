"""Finds out how a training framework is reading a sampler, by looking up the call stack.

Frameworks wrap a sampler without telling it. They share its batches out among ranks, read ahead of
the training, and count steps on their own. Each of those would repeat or skip rows in silence, and
the stack is the only place where a sampler can see them. No framework is imported here.
"""

import inspect
import sys
import traceback
from dataclasses import dataclass
from typing import Any, NamedTuple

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


def is_keras_peeking() -> bool:
    """Whether Keras is reading a batch only to build its model, and will then start a new loop.

    tf.data reads in threads of its own, while the thread of Keras waits for that batch.
    """
    return any(
        frame.f_code.co_name in ("_symbolic_build", "_maybe_symbolic_build")
        for innermost in sys._current_frames().values()
        for frame, _ in traceback.walk_stack(innermost)
    )


class LightningPlace(NamedTuple):
    """How far Lightning's training has come, by its own count.

    Attributes:
        epoch: The number of epochs that have ended.
        steps: The number of batches in all epochs together.
        latest_steps: The number of batches in the latest epoch.
        is_in_epoch: Whether that epoch is still to be finished.
        is_resuming: Whether this is the first epoch after loading a checkpoint.
        unloaded_state: The sampler's state, if the checkpoint has one that Lightning left unused.
    """

    epoch: int
    steps: int
    latest_steps: int
    is_in_epoch: bool
    is_resuming: bool
    unloaded_state: dict[str, Any] | None


def lightning_place(sampler: object) -> LightningPlace | None:
    """Gives Lightning's place if it is reading the sampler for its training, and else None."""
    found = callers()
    loop = found.get("_FitLoop")
    if loop is None or "_EvaluationLoop" in found:
        return None
    batches = loop.epoch_loop.batch_progress
    return LightningPlace(
        epoch=loop.epoch_progress.current.processed,
        steps=batches.total.processed,
        latest_steps=batches.current.processed,
        is_in_epoch=loop.restarting and not batches.is_last_batch,
        is_resuming=getattr(loop, "is_resuming", loop.restarting),
        unloaded_state=_unloaded_state(loop, sampler),
    )


def _unloaded_state(loop: Any, sampler: object) -> dict[str, Any] | None:
    """Lightning saves a StatefulDataLoader at the end of an epoch, but does not load it again."""
    loaders = [one for one in loop._combined_loader.flattened if hasattr(one, "load_state_dict")]
    for loader, state in zip(loaders, loop._combined_loader_states_to_load, strict=False):
        if getattr(loader, "batch_sampler", None) is sampler:
            if "_snapshot" in state:  # the loader had workers
                state = state["_snapshot"]["_main_snapshot"]
            return state.get("_index_sampler_state")
    return None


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
