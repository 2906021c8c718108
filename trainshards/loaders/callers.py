"""Finds out how a training framework is reading a sampler, by looking up the call stack.

This reads the frameworks' private names, which is a last resort. They wrap a sampler without
telling it, and each of the following would repeat or skip rows in silence:

- A DataLoader's workers and accelerate read ahead of the training, and never tell a sampler which
  batches were used.
- accelerate deals a sampler's batches out to the ranks, even if the sampler has done so already.
- Lightning throws batches away when it tunes, estimates or cuts an epoch short. It resumes a plain
  DataLoader from its start, and sometimes leaves a saved state unloaded.
- Keras reads from a data set to build its model, and then starts again. A distribution strategy
  reads ahead of it.

Their public hooks, such as callbacks, run only if the user registers them. Someone who forgets to
would get wrong rows and no error, and to notice that we would need the stack all the same. The
explicit way is `TrainSampler.state_dict(consumed)`, which needs nothing from here.

No framework is imported. tests/trainshards/loaders/test_resuming.py runs each of them, and so shows
whether a new release has changed one of these names.
"""

import inspect
import re
import sys
import traceback
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from trainshards.core.errors import UsageError

# Our own modules and packages, through which a framework's call comes here.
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

    The nearest object of each class counts. The search stops at the first code that is neither ours
    nor a framework's. That is the user's, who may have wrapped the sampler and so taken charge.
    """
    found: dict[str, Any] = {}
    frame = inspect.currentframe()
    while frame:
        module = frame.f_globals.get("__name__", "")
        if not module.startswith(_ASKING) and module.partition(".")[0] not in _FRAMEWORKS:
            break
        if not module.startswith(_ASKING) and "self" in frame.f_code.co_varnames:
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


def accelerate_process() -> tuple[int, int]:
    """Gives this process's rank and the world size, where `accelerate_ranks` has found ranks."""
    shard = callers()["BatchSamplerShard"]
    return shard.process_index, shard.num_processes


def sharded_twice() -> UsageError:
    """Makes the error for a sampler of one rank's rows, which accelerate would divide again."""
    return UsageError(
        "accelerate shares the rows out among the ranks itself, so make the sampler without rank "
        "and world_size"
    )


class KerasCall(NamedTuple):
    """A method of a Keras model that is reading a data set, and its `EpochIterator` if it has one.

    The method is "fit", "evaluate", "predict", or "build" while it looks at a batch to build.
    While it is in a callback, the user's code runs, and may read the same data set.
    """

    method: str
    epochs: Any
    is_in_callback: bool

    @property
    def dataset(self) -> Any:
        """The `tf.data.Dataset` that Keras was given."""
        return getattr(getattr(self.epochs, "data_adapter", None), "_dataset", None)

    def is_between_passes(self) -> bool:
        """Whether Keras has used all of its latest pass over a data set of a known length."""
        return bool(self.epochs._steps_seen == 0 or self.epochs._current_iterator is None)


def keras_calls() -> Iterator[KerasCall]:
    """Yields each thread's innermost call of Keras that reads a data set.

    tf.data reads in threads of its own, while the thread of Keras waits for a batch.
    """
    for innermost in sys._current_frames().values():
        is_in_callback = False
        for frame, _ in traceback.walk_stack(innermost):
            module = frame.f_globals.get("__name__", "")
            method = frame.f_code.co_name.rpartition("symbolic_")[2]
            is_in_callback |= module.startswith("keras.src.callbacks.")
            is_trainer = re.fullmatch(r"keras\..*\.trainer", module)
            if is_trainer and method in ("fit", "evaluate", "predict", "build"):
                yield KerasCall(method, frame.f_locals.get("epoch_iterator"), is_in_callback)
                break


@dataclass
class LightningRecord:
    """What one of a Lightning trainer's loaders has read. It outlives a sampler that is replaced.

    Attributes:
        order: The latest sampler's seed, block size and data, which together decide its order.
        marks: Positions in that order, each with Lightning's count of batches there.
        states: The loaders' states in the latest checkpoint that was looked at.
    """

    order: object = None
    marks: list[dict[str, Any]] = field(default_factory=list)
    states: object = None


_RECORDS: "weakref.WeakKeyDictionary[Any, dict[Any, LightningRecord]]" = weakref.WeakKeyDictionary()


class LightningPlace:
    """How far Lightning's training has come, by its own count.

    Attributes:
        steps: The number of batches that were trained on before the loop that is beginning.
        is_restored: Whether that count comes from a checkpoint.
        is_batch_count: Whether each of those steps took exactly one batch from the sampler.
        record: What the sampler's loader has read under this trainer.
    """

    def __init__(self, loop: Any, sampler: object, found: dict[str, Any]) -> None:
        self._loop = loop
        self._batches = loop.epoch_loop.batch_progress.state_dict()
        self._epochs = loop.epoch_progress.current.processed
        self._states = loop._combined_loader_states_to_load
        # `estimated_stepping_batches` starts the workers before the checkpoint's loops are loaded.
        waiting = loop.trainer._checkpoint_connector._loaded_checkpoint.get("loops")
        if waiting:
            self._batches = waiting["fit_loop"]["epoch_loop.batch_progress"]
            self._epochs = waiting["fit_loop"]["epoch_progress"]["current"]["processed"]
            self._states = waiting["fit_loop"]["state_dict"].get("combined_loader", [])
        self._has_seen_checkpoint = bool(waiting) or self._is_resuming()
        self.is_restored = self._has_seen_checkpoint or loop.trainer.ckpt_path is not None
        # A StatefulDataLoader that is being restored throws away the batches since its snapshot.
        restoring = getattr(found.get("StatefulDataLoader"), "next_iter_state", None) or {}
        self.steps = self._batches["total"]["processed"] - restoring.get("_steps_since_snapshot", 0)
        # A step with `dataloader_iter` takes what it likes, and "max_size" outlasts a short loader.
        step = inspect.signature(loop.trainer.lightning_module.training_step)
        self.is_batch_count = (
            "dataloader_iter" not in step.parameters and loop._combined_loader._mode != "max_size"
        )
        loaders = loop._combined_loader.flattened
        own = (n for n, one in enumerate(loaders) if getattr(one, "batch_sampler", None) is sampler)
        number = next(own, None)
        self._loader = None if number is None else loaders[number]
        self.record = _RECORDS.setdefault(loop, {}).setdefault(number, LightningRecord())

    def _is_resuming(self) -> bool:
        # Earlier releases of Lightning have only `restarting`.
        return bool(getattr(self._loop, "is_resuming", self._loop.restarting))

    def take_unloaded_state(self) -> dict[str, Any] | None:
        """Gives the sampler's state once, if the checkpoint has one that Lightning left unused."""
        if self._states is self.record.states:
            return None
        self.record.states = self._states
        loaders = [
            one for one in self._loop._combined_loader.flattened if hasattr(one, "state_dict")
        ]
        for loader, state in zip(loaders, self._states, strict=False):
            if loader is self._loader:
                if "_snapshot" in state:  # the loader had workers
                    state = state["_snapshot"]["_main_snapshot"]
                return state.get("_index_sampler_state")
        return None

    def is_after_whole_epochs(self, steps: int) -> bool:
        """Whether the training so far consists of whole epochs, each of `steps` steps."""
        latest = self._batches["current"]["processed"]
        if latest and not (latest == steps and self._batches["is_last_batch"]):
            return False
        # A checkpoint is saved just before or just after Lightning counts the epoch.
        return self.steps in (self._epochs * steps, (self._epochs + 1) * steps)

    def is_starting_workers(self) -> bool:
        """Whether Lightning is still making its first iterator, which starts the workers."""
        return self._loop._combined_loader._iterator is None

    def check_unmoved(self) -> None:
        """Raises UsageError if a checkpoint has been loaded since the loop began."""
        if not self._has_seen_checkpoint and self._is_resuming():
            raise UsageError(
                "the loader's workers began to read before Lightning opened its checkpoint, so "
                "rows would repeat. Set Trainer(max_steps=...) and use that number in place of "
                "trainer.estimated_stepping_batches, or set num_workers=0"
            )


def is_lightning_calling() -> bool:
    """Whether the call comes from Lightning's Trainer or from its Fabric."""
    return bool({"_FitLoop", "_FabricDataLoader"} & callers().keys())


def lightning_place(sampler: object) -> LightningPlace | None:
    """Gives Lightning's place if it is reading the sampler for its training, and else None."""
    found = callers()
    if "_FitLoop" not in found or "_EvaluationLoop" in found:
        return None
    return LightningPlace(found["_FitLoop"], sampler, found)


@dataclass
class Progress:
    """How far one loop over a sampler has come.

    Attributes:
        start: The sampler's position when the loop began.
        steps: The number of steps in the loop.
        ranks: The number of ranks to which accelerate deals those steps, if each is one batch.
        given: The number of steps whose batches the sampler has given out.
        is_exhausted: Whether the sampler has been asked for a batch after its last.
        may_be_look: Whether the loop is taken back if it is left after one step.
        skipped: The number of steps that accelerate's `skip_first_batches` throws away.
    """

    start: int
    steps: int
    ranks: int = 1
    given: int = 0
    is_exhausted: bool = False
    may_be_look: bool = True

    def __post_init__(self) -> None:
        found = callers()
        self.skipped = getattr(found.get("SkipBatchSampler"), "skip_batches", 0)
        self._prepared = found.get("DataLoaderAdapter")  # what accelerate's `prepare` made
        self._is_stateful = "_StatefulBaseDataLoaderIter" in found
        self._workers: dict[str, Any] = {}
        iterator = found.get("_BaseDataLoaderIter")
        if iterator is not None and iterator._num_workers:
            # Holding the iterator itself would keep its processes alive after a `break`.
            self._workers = vars(iterator)
        # A restored StatefulDataLoader goes on with its earlier count.
        self._yielded_before = self._workers.get("_num_yielded", 0)

    def is_over(self) -> bool | None:
        """Whether a loop that has had all its batches has ended. None if that is hidden."""
        if not self._workers or self._is_stateful:
            return self.is_exhausted
        # Workers ask ahead. They end at a `break` too, and persistent ones show no end at all.
        return None if self._workers["_shutdown"] or self._workers["_persistent_workers"] else False

    def delivered(self) -> int:
        """Gives the number of steps whose batches have reached the training loop."""
        if self._workers and self._is_stateful:
            raise UsageError("save the StatefulDataLoader's state_dict(), not its sampler's")
        if not self._workers.get("_in_order", True):
            raise UsageError("a DataLoader with in_order=False cannot be resumed exactly")
        # accelerate holds one batch back, to know which is the last.
        is_holding = self._prepared is not None and not self._prepared.end_of_dataloader
        return self._left_loader() - is_holding * self.ranks

    def delivered_in_all(self) -> int:
        """Gives the number of steps that a loop delivered, once the training has left it."""
        steps = self._left_loader()
        # By now accelerate has forgotten whether it came to the end.
        is_at_end = self.is_exhausted and steps == self.steps
        is_holding = self._prepared is not None and not is_at_end
        return max(0, steps - is_holding * self.ranks)

    def _left_loader(self) -> int:
        """Gives the number of steps whose batches have come out of the DataLoader."""
        if not self._workers:
            return self.given
        return (self.skipped + self._workers["_num_yielded"] - self._yielded_before) * self.ranks
