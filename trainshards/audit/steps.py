"""Finds the rows that a step of a training read, in the order of TrainSampler.

Steps count from 1, and each is one update of the weights. A position counts the rows that all ranks
together have read, as in `loaders/order.py`.
"""

import json
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trainshards.catalog.dataset import Dataset
from trainshards.core.arrays import Array
from trainshards.core.errors import JobError, UsageError
from trainshards.loaders.identity import DataIdentity
from trainshards.loaders.order import Epoch, Order
from trainshards.loaders.samplers import TRAINER_STATE_KEY, State, TrainSampler
from trainshards.storage.locations import locate

_SAMPLER_KEYS = {"consumed", "seed", "block_size", "data", "epoch"}


class Batching(NamedTuple):
    """How a training cuts its order into steps.

    Attributes:
        batch_size: The number of rows in one rank's batch.
        world_size: The number of ranks.
        accumulation: The number of batches that each rank reads in a step.
    """

    batch_size: int
    world_size: int = 1
    accumulation: int = 1

    @property
    def stride(self) -> int:
        """The number of rows in one batch of every rank."""
        return self.batch_size * self.world_size

    @property
    def global_batch_size(self) -> int:
        """The number of rows in a whole step."""
        return self.stride * self.accumulation

    def position_after(self, steps: int, epoch_batches: int | None) -> int:
        """Counts the rows of so many steps from the start of an epoch.

        A step ends with its epoch, even if it has not accumulated all its batches. With
        `epoch_batches` None, there are no epochs.
        """
        if epoch_batches is None:
            return steps * self.global_batch_size
        epochs, steps = divmod(steps, -(-epoch_batches // self.accumulation))
        return (epochs * epoch_batches + steps * self.accumulation) * self.stride

    def positions(self, step: int, epoch_batches: int | None, consumed: int | None) -> range:
        """Gives a step's positions. With `consumed`, they are a whole step that ends there."""
        if consumed is None:
            start, stop = (self.position_after(n, epoch_batches) for n in (step - 1, step))
        else:
            start, stop = consumed - self.global_batch_size, consumed
        if start < 0:
            raise UsageError(f"--consumed is less than one step of {stop - start:,} rows")
        if stop >= 2**62:
            raise UsageError(f"no training reaches step {step:,}")
        return range(start, stop)


class Batch(NamedTuple):
    """The rows of a step in the order in which they are dealt out, and what decided them."""

    rows: list[int]
    batching: Batching
    seed: int
    block_size: int | None
    hosts: int


def batch_by_settings(
    dataset: Dataset,
    step: int,
    batching: Batching,
    *,
    seed: int,
    block_size: int | None,
    hosts: int,
    consumed: int | None,
) -> Batch:
    """Gives a step of a training that has had all of today's rows from its start."""
    sampler = TrainSampler(dataset, batching.stride, seed=seed, block_size=block_size, hosts=hosts)
    positions = batching.positions(step, len(sampler), consumed)
    rows = sampler._order.rows_at(_dealt(sampler._order, positions, batching))
    return Batch(rows.tolist(), batching, seed, block_size, hosts)


def read_state(path: str) -> State:
    """Reads a sampler's state, or the trainer_state.json of transformers' checkpoint."""
    file = locate(path)
    if file.is_dir():
        file /= "trainer_state.json"
    try:
        state = json.loads(file.read_bytes())
    except ValueError:
        state = None
    if not isinstance(state, dict) or not (is_trainers(state) or state.keys() >= _SAMPLER_KEYS):
        raise JobError(
            f"{file} is neither the JSON of a TrainSampler's state_dict() nor a trainer_state.json."
        )
    return state


def is_trainers(state: State) -> bool:
    """Whether a state is that of transformers' Trainer, which holds the batch size too."""
    return "global_step" in state


def batch_by_state(
    formats: Sequence[Dataset], step: int, batching: Batching, state: State, consumed: int | None
) -> Batch:
    """Gives a step of the training that saved a sampler's state, before or after that step.

    `formats` are the same rows in each of an output's formats. The state may be for any of them.
    """
    dataset = _checked(formats, state)
    epoch_batches = -(-state["data"]["rows"] // batching.stride)
    if consumed is None:
        epoch = Epoch(*state["epoch"])
        was_appended = (
            epoch.start != epoch.number * epoch.rows or epoch.rows < state["data"]["rows"]
        )
        if state["consumed"] % batching.stride or (was_appended and batching.accumulation > 1):
            raise JobError(
                f"The state was saved after {state['consumed']:,} rows, and the steps before that "
                f"cannot be counted in batches of {batching.stride:,}.\nCheck --batch_size and "
                "--world_size. If they or the data changed during the training, give --consumed."
            )
    positions = batching.positions(step, epoch_batches, consumed)
    return _batch(dataset, state, positions, batching, state["consumed"])


def batch_by_trainer(formats: Sequence[Dataset], step: int, state: State) -> Batch:
    """Gives a step of transformers' Trainer, from a checkpoint that was saved before or after it.

    The checkpoint lists the training's runs: its start, and each time that it resumed.
    """
    saved = (state.get("stateful_callbacks") or {}).get(TRAINER_STATE_KEY)
    if not (saved and saved["sets_order"]):
        raise JobError(
            "That Trainer chose its own order of rows, which cannot be traced. It takes "
            "TrainSampler's order if it is given a ShardDataset, and no train_sampling_strategy."
        )
    runs = saved.get("runs", [])
    number = sum(run["steps"] < step for run in runs) - 1
    if number < 0:
        raise JobError(
            f"The checkpoint does not record the order of step {step:,}, since that began anew "
            "later, or an earlier release trained it.\nGive an earlier checkpoint, or the settings."
        )
    run, end = runs[number], {"steps": state["global_step"], "sampler": saved["sampler"]}
    batching = Batching(run["batch_size"], run["world_size"], run["accumulation"])

    def position_after(steps: int) -> int:
        # A run that resumes begins within an epoch, whose first steps it skips.
        skipped = run["skipped_batches"] // batching.accumulation
        start, stop = (
            batching.position_after(skipped + n, run["epoch_batches"])
            for n in (0, steps - run["steps"])
        )
        return run["sampler"]["consumed"] + stop - start

    after = [*runs, end][number + 1]
    if position_after(after["steps"]) != after["sampler"]["consumed"]:
        raise JobError(
            "The checkpoint's steps do not add up to the rows that it has read, as happens when a "
            "callback ends an epoch early.\nGive the settings and --consumed instead."
        )
    positions = range(position_after(step - 1), position_after(step))
    dataset = _checked(formats, run["sampler"])
    return _batch(dataset, run["sampler"], positions, batching, after["sampler"]["consumed"])


def _checked(formats: Sequence[Dataset], state: State) -> Dataset:
    """Picks the data set that a sampler's state was saved for, or raises JobError."""
    for dataset in formats:
        if DataIdentity(dataset).fits(state["data"], state["consumed"]):
            return dataset
    raise JobError(
        f"The state was saved for other data ({state['data']['rows']:,} rows) than "
        f"{formats[0].path} ({len(formats[0]):,} rows), so its steps read other rows.\n"
        "Give the output and the split that the training read."
    )


def _batch(
    dataset: Dataset, state: State, positions: range, batching: Batching, reached: int
) -> Batch:
    """Finds the rows by a sampler's state, whose data the training had up to `reached` at least.

    Appended rows join a training with a new epoch, so a state may not tell the other epochs' sizes.
    """
    rows, epoch = state["data"]["rows"], Epoch(*state["epoch"])
    seed, block_size, hosts = state["seed"], state["block_size"], state.get("hosts", 1)
    # A sampler that was given only a number of rows could not know that they were shuffled.
    is_shuffled = dataset.is_shuffled and state["data"]["digest"] is not None
    order = Order(rows, seed, block_size, is_shuffled, epoch, hosts)
    last = order.epoch_at(max(reached - 1, epoch.start))
    known_until = last.start + last.rows if reached > last.start else reached
    # Epochs never shrink, so this sum shows that all the earlier ones were as long as the state's.
    known_from = 0 if epoch.start == epoch.number * epoch.rows else epoch.start
    if positions.start < known_from or (positions.stop > known_until and rows < len(dataset)):
        raise JobError(
            f"Rows were appended to {dataset.path}, and the state does not tell whether that "
            "step's epoch had them.\nGive a state that was saved in that epoch."
        )
    earlier = Order(epoch.rows, seed, block_size, is_shuffled, Epoch(0, 0, epoch.rows), hosts)
    found = _dealt(order, positions, batching)
    is_earlier = found < epoch.start
    found[is_earlier] = earlier.rows_at(found[is_earlier])
    found[~is_earlier] = order.rows_at(found[~is_earlier])
    return Batch(found.tolist(), batching, seed, block_size, hosts)


def _dealt(order: Order, positions: range, batching: Batching) -> Array:
    """Gives the positions of a step in the order in which the ranks get them."""
    stride = batching.stride
    return order.dealt(np.array(positions[::stride]), stride, range(stride)).ravel()
