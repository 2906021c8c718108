"""What both samplers share: the data, the ranks, and how far the loops over them have come."""

from collections.abc import Iterator, Sized
from typing import Any

from trainshards.catalog.dataset import streamed
from trainshards.core.errors import JobError, UsageError, require_at_least, require_rank
from trainshards.loaders import callers
from trainshards.loaders.identity import DataIdentity

State = dict[str, Any]


class Sampler:
    """A source of one rank's batches, which knows the position that has been reached."""

    def __init__(self, rows: int | Sized, batch_size: int, rank: int, world_size: int) -> None:
        self._data = DataIdentity(rows)
        self.rows = self._data.rows
        require_at_least(1, rows=self.rows, batch_size=batch_size)
        require_rank(rank, world_size)
        self._streamed = streamed(rows)
        self.batch_size, self.rank, self.world_size = batch_size, rank, world_size
        self._position = 0  # at which the next loop starts
        self._progress: callers.Progress | None = None  # of the latest loop

    def __getstate__(self) -> dict[str, Any]:
        # A copy cannot follow the running loop, so it goes on as if that had been left now.
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin._leave_loop()
        return vars(twin)

    def __iter__(self) -> Iterator[list[int]]:
        self._leave_loop()
        return _Loop(self)

    @property
    def _stride(self) -> int:
        """The number of rows that all ranks together read in a step."""
        return self.batch_size * self.world_size

    def _loop(self) -> Iterator[list[int]]:
        """Yields the batches of the next loop."""
        raise NotImplementedError

    def _leave_loop(self) -> None:
        """Closes the latest loop. Nothing tells a sampler of a `break`, so the next calls this."""
        self._progress = None

    def _consumed(self) -> int:
        """Gives the position of the training, which a loader's reading ahead does not move."""
        if self._progress is None:
            return self._position
        steps = self._progress.given
        if not callers.is_torchdata_calling():
            steps = self._progress.delivered()
        return self._progress.start + steps * self._stride

    def _check_state(self, state: State, *settings: str) -> None:
        """Raises JobError unless the state is for this data and these attributes of the sampler."""
        if not {"data", "consumed", *settings} <= state.keys():
            raise UsageError(f"this is not the state of a {type(self).__name__}")
        for name in settings:
            if state[name] != getattr(self, name):
                raise JobError(
                    f"The state was saved with {name}={state[name]}, and the sampler has "
                    f"{name}={getattr(self, name)}, so resuming would repeat and skip rows."
                )
        self._data.check(state["data"], state["consumed"])


class _Loop:
    """One loop over a sampler. It begins at its first batch, as loaders make iterators to spare.

    StatefulDataLoader saves its state beside the sampler's. A loop that was over must stay over
    when it is restored, or that loader's workers would begin the next epoch and throw it away.
    """

    def __init__(self, sampler: Sampler) -> None:
        self._sampler, self._batches = sampler, sampler._loop()

    def __iter__(self) -> "_Loop":
        return self

    def __next__(self) -> list[int]:
        return next(self._batches)

    def state_dict(self) -> State:
        progress = self._sampler._progress
        return {"is_over": progress is not None and progress.given == progress.steps}

    def load_state_dict(self, state: State) -> None:
        # Lightning goes on to its next epoch by itself, and would lose that to an empty loop.
        if state["is_over"] and callers.lightning_place(self._sampler) is None:
            self._batches = iter(())
