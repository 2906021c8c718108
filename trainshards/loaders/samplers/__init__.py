"""The samplers, which tell each rank what rows to read. Both serve as a `batch_sampler`.

These words are used throughout:

- A **position** counts the rows that all ranks together have read. `order.py` gives the row there.
- A **step** is one batch on every rank. It moves the position on by the **stride**.
- A **loop** is one `for batch in sampler`. It has an epoch's rows, rounded up to whole steps.
- A **look** is a loop that is left after its first batch, as in `next(iter(loader))`. It moves
  nothing. A loader that knows that the batch is used, as in Keras's `fit`, has such a loop count.

A loader may ask for batches that are never trained on. So a sampler does not go by what it has
given out, but by what `callers.Progress` finds was delivered.
"""

import copy
from collections.abc import Sized

from trainshards.core.errors import UsageError
from trainshards.loaders.samplers.base import State
from trainshards.loaders.samplers.evaluation import EvalSampler
from trainshards.loaders.samplers.training import TrainSampler

__all__ = [
    "TRAINER_STATE_KEY",
    "EvalSampler",
    "State",
    "TrainSampler",
    "rows_in_loops",
    "sampler_for",
]

TRAINER_STATE_KEY = "trainshards"  # of our place in the trainer_state.json of transformers


def sampler_for(
    rows: Sized,
    batch_size: int,
    *,
    shuffle: bool,
    seed: int,
    consumed: int,
    state: State | None,
    block_size: int | None,
    hosts: int,
    **ranks: int,
) -> TrainSampler | EvalSampler:
    """Gives a TrainSampler to shuffle, and else an EvalSampler, which refuses what it lacks."""
    if not shuffle:
        for name, value in {"consumed": consumed, "state": state, "block_size": block_size}.items():
            if value:
                raise UsageError(f"{name} needs shuffle=True")
        return EvalSampler(rows, batch_size, hosts=hosts, **ranks)
    sampler = TrainSampler(
        rows, batch_size, seed=seed, consumed=consumed, block_size=block_size, hosts=hosts, **ranks
    )
    if state is not None:
        if consumed:
            raise UsageError("give either state or consumed, since a state holds the place")
        sampler.load_state_dict(state)
    return sampler


def rows_in_loops(sampler: TrainSampler | EvalSampler, loops: int) -> int:
    """Counts the indices that a sampler's next loops will give, without moving it."""
    if isinstance(sampler, EvalSampler):
        return loops * len(sampler._own)
    trial = copy.copy(sampler)
    return sum(trial._begin_loop()[1] for _ in range(loops)) * sampler.batch_size
