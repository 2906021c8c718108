"""Gives transformers' Trainer the order of TrainSampler, and keeps the place in its checkpoints.

Left alone, Trainer shuffles a mixture again, and works out where to resume from the number of steps
and today's batch size. It takes no sampler as an argument, and tells a data set nothing. A subclass
of ours could replace the sampler, but whoever forgot to use it would get wrong rows in silence. So
a ShardDataset finds its Trainer on the call stack and installs the sampler, or refuses where it is
too late for that. The place is then kept through a public hook, `TrainerCallback`.
"""

import functools
import inspect
import itertools
import math
import traceback
from collections.abc import Iterator
from typing import Any

from transformers import Trainer, TrainerCallback

from trainshards.core.errors import JobError, UsageError
from trainshards.loaders.identity import wrapped_by
from trainshards.loaders.samplers import TRAINER_STATE_KEY, TrainSampler

_START_ANEW = "To start a new order from this checkpoint, set ignore_data_skip=True."


def take_over_order(trainer: Any) -> None:
    """Has a Trainer that is being made ask us for its sampler, unless its class chooses another."""
    if "_get_train_sampler" in vars(trainer):
        return
    if _calls_of("_get_train_sampler"):
        # It is too late, as the data set was assigned afterwards, or a subclass called `super()`.
        if trainer.train_dataset.is_shuffled:
            _require_sequential(trainer)
        _watch(trainer, _Place(trainer, trainer.train_dataset, sets_order=False))
    elif type(trainer)._get_train_sampler is Trainer._get_train_sampler:
        trainer._get_train_sampler = functools.partial(_train_sampler, trainer)


def check_wrapper(dataset: Any) -> None:
    """Raises JobError if a Trainer reads a Subset or a ConcatDataset of this in a wrong order.

    Such a wrapper hides the data set until its rows are read. A forked worker has the stack of the
    Trainer that started it.
    """
    for call in _calls_of("_inner_training_loop"):
        trainer = call["self"]
        has_own_sampler = type(trainer)._get_train_sampler is not Trainer._get_train_sampler
        if has_own_sampler or not _wraps(trainer.train_dataset, dataset):
            continue
        if dataset.is_shuffled:
            _require_sequential(trainer)
        if call["resume_from_checkpoint"] and not trainer.args.ignore_data_skip:
            _require_same_place(trainer)


def _require_same_place(trainer: Any) -> None:
    """Raises JobError unless the saved count of steps still leads to the saved part of an epoch."""
    batches = len(trainer.callback_handler.train_dataloader)
    accumulation = trainer.args.gradient_accumulation_steps
    epochs, steps = divmod(trainer.state.global_step, -(-batches // accumulation))
    reached = epochs + steps * accumulation / batches
    if not math.isclose(reached, trainer.state.epoch):
        raise JobError(
            f"The checkpoint had trained for {trainer.state.epoch:g} epochs, and Trainer would go "
            f"on after {reached:g}, which repeats or skips rows.\nAround a Subset or a "
            "ConcatDataset, keep the global batch size and the rows as they were. "
            f"{_START_ANEW}"
        )


def check_evaluation(collator: Any) -> None:
    """Raises UsageError if a Trainer would miscount the predictions of a collator that packs.

    On several ranks it fills the last batch with repeats, and drops them again by counting rows.
    """
    for call in _calls_of("evaluation_loop"):
        trainer, loader = call["self"], call["dataloader"]
        if trainer.data_collator is not collator or call["prediction_loss_only"]:
            continue
        if trainer.args.world_size > 1 and len(loader.dataset) % loader.total_batch_size:
            raise UsageError(
                "Trainer repeats rows to give every rank a full batch, and cannot find their "
                "predictions in packed batches. Evaluate on one rank, or on a multiple of "
                f"{loader.total_batch_size} rows, or set prediction_loss_only=True"
            )


def _wraps(outer: Any, inner: Any) -> bool:
    return any(part is inner or _wraps(part, inner) for part in wrapped_by(outer))


def _require_sequential(trainer: Any) -> None:
    if _strategy(trainer) != "sequential":
        raise UsageError(
            'this Trainer would shuffle the mixture again. Set train_sampling_strategy="sequential"'
        )


def _watch(trainer: Any, place: "_Place") -> None:
    """Makes `place` the callback that counts rows, if the sampler is being made for training."""
    # Others ask for the loader only to look at it, perhaps in the middle of a training.
    if _calls_of("_inner_training_loop"):
        trainer.remove_callback(_Place)
        trainer.add_callback(place)


def _calls_of(method: str) -> list[dict[str, Any]]:
    """Gives the local variables of each running call of Trainer's own method of this name."""
    code, stack = getattr(Trainer, method).__code__, traceback.walk_stack(inspect.currentframe())
    return [frame.f_locals for frame, _ in stack if frame.f_code is code]


def _strategy(trainer: Any) -> str:
    if getattr(trainer.args, "group_by_length", False):  # its name in transformers 4
        return "group_by_length"
    return getattr(trainer.args, "train_sampling_strategy", "random")


def _train_sampler(trainer: Any, dataset: Any = None) -> Any:
    """Stands in for Trainer's `_get_train_sampler`."""
    if dataset is None:
        dataset = trainer.train_dataset
    if not hasattr(dataset, "is_shuffled"):  # the ShardDataset has been replaced
        trainer.remove_callback(_Place)
        return Trainer._get_train_sampler(trainer, dataset)
    strategy = _strategy(trainer)
    if dataset.is_shuffled and strategy not in ("random", "sequential"):
        raise UsageError(f"{strategy} would shuffle the mixture again, so leave it out")
    place = _Place(trainer, dataset, sets_order=strategy == "random")
    _watch(trainer, place)
    if place.sets_order:
        return place
    return Trainer._get_train_sampler(trainer, dataset)


class _Place(TrainerCallback):
    """Counts the rows that a Trainer has trained on, and is the sampler that goes on from there.

    As a sampler it gives the rows of all ranks, which accelerate cuts into batches and deals out.
    Without `sets_order`, Trainer has a sampler of its own, and this only refuses to resume where
    that one would repeat or skip rows.
    """

    def __init__(self, trainer: Any, dataset: Any, *, sets_order: bool) -> None:
        args = trainer.args
        self.sets_order = sets_order
        self._dataset = dataset
        self._seed = args.seed if args.data_seed is None else args.data_seed
        self._accumulation = args.gradient_accumulation_steps
        # The number of rows that all ranks together read in one forward pass.
        self._stride = trainer.get_total_train_batch_size(args) // self._accumulation
        self._ranks = self._stride // trainer._train_batch_size
        if trainer.accelerator.split_batches:
            self._stride = trainer._train_batch_size
        self._sampler = TrainSampler(dataset, self._stride, seed=self._seed)
        self._sampler._dealt_to = (
            trainer.accelerator.process_index,
            trainer.accelerator.num_processes,
        )
        self._batches = len(self._sampler)
        if args.dataloader_drop_last:
            self._batches = len(dataset) // self._stride
        self._consumed = 0  # the rows that all ranks have trained on
        self._skipped = 0  # the batches that Trainer throws away at the start of this epoch
        self._runs: list[dict[str, Any]] = []  # the start of the training, and each resuming

    def __len__(self) -> int:
        return self._batches * self._stride

    def __iter__(self) -> Iterator[int]:
        # Each epoch starts after the rows that were trained on, whatever was read ahead.
        self._sampler.load_state_dict(self._sampler.state_dict(self._consumed))
        batches = itertools.chain.from_iterable(itertools.repeat(self._sampler))
        # A resuming Trainer throws its epoch's first batches away unread, so any row will do.
        fillers = itertools.repeat(0, self._skipped * self._stride)
        rows = itertools.chain(fillers, itertools.chain.from_iterable(batches))
        yield from itertools.islice(rows, len(self))

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        """Resumes if need be, and notes what `beam-jobs trace` needs to find this run's steps."""
        if state.global_step and not args.ignore_data_skip:
            self._resume(args, state)
        run = {
            "steps": state.global_step,
            "sampler": self._sampler.state_dict(self._consumed),
            "batch_size": self._stride // self._ranks,
            "world_size": self._ranks,
            "accumulation": self._accumulation,
            "epoch_batches": self._batches,
            "skipped_batches": self._skipped,
        }
        self._runs = [*self._runs, run]

    def _resume(self, args: Any, state: Any) -> None:
        """Goes to the place that a checkpoint has saved."""
        saved = state.stateful_callbacks.get(TRAINER_STATE_KEY)
        if saved is None and not self.sets_order:
            return
        if saved is None or saved["sets_order"] != self.sets_order:
            raise JobError(f"The checkpoint was trained in another order of rows.\n{_START_ANEW}")
        try:
            self._sampler.load_state_dict(saved["sampler"])
        except JobError as error:
            raise JobError(f"{error}\n{_START_ANEW}") from None
        self._consumed, self._runs = saved["sampler"]["consumed"], saved.get("runs", [])
        self._check_steps(args, saved)
        steps_per_epoch = -(-self._batches // self._accumulation)
        self._skipped = state.global_step % steps_per_epoch * self._accumulation

    def _check_steps(self, args: Any, saved: dict[str, Any]) -> None:
        """Raises JobError if Trainer's count of steps no longer tells what it has trained on."""
        before = saved["sampler"]["data"]["rows"], saved["global_batch_size"]
        now = len(self._dataset), self._stride * self._accumulation
        if before == now or (self.sets_order and args.max_steps > 0):
            return
        remedy = "Set the length of the training with max_steps."
        if not self.sets_order:
            remedy = "Keep both as they were. Only the default train_sampling_strategy allows this."
        raise JobError(
            f"The checkpoint had {before[0]:,} rows in global batches of {before[1]:,}, and now "
            f"there are {now[0]:,} in batches of {now[1]:,}, so Trainer would miscount its epochs."
            f"\n{remedy}"
        )

    def on_substep_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self._consumed += self._stride

    def on_step_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self._consumed += self._stride
        state.stateful_callbacks[TRAINER_STATE_KEY] = {
            "sampler": self._sampler.state_dict(self._consumed),
            "global_batch_size": self._stride * self._accumulation,
            "sets_order": self.sets_order,
            "runs": self._runs,
        }

    def on_epoch_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self._skipped = 0
