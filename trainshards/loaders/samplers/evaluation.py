"""The sampler for evaluation, which gives each row once."""

from collections.abc import Iterator, Sized

from trainshards.loaders import callers
from trainshards.loaders.samplers.base import Sampler, State


class EvalSampler(Sampler):
    """Yields one rank's batches of row indices, in order, so that each row is read exactly once.

    Rank r gets the rows r, r + `world_size`, and so on. Nothing is padded or dropped, so the last
    batch may be short, and one rank may have one batch more than another.

    Args:
        rows: The data set, or its number of rows.
        batch_size: The number of rows in one rank's batch.
        rank: This process's number among the data-parallel processes, from 0.
        world_size: The number of data-parallel processes.
    """

    def __init__(
        self, rows: int | Sized, batch_size: int, *, rank: int = 0, world_size: int = 1
    ) -> None:
        super().__init__(rows, batch_size, rank, world_size)
        self._own = range(rank, self.rows, world_size)

    def state_dict(self) -> State:
        """Gives the evaluation's place, and a digest of the data, as `TrainSampler` does."""
        consumed = self._consumed()
        data = self._data.describe(consumed)
        return {"consumed": consumed, "world_size": self.world_size, "data": data}

    def load_state_dict(self, state_dict: State) -> None:
        """Makes the next loop go on from a saved place. The loops after it give all rows again.

        So does the next loop, if the saved one had ended.

        Args:
            state_dict: What `state_dict()` gave.

        Raises:
            JobError: The world size differs, or the data has changed other than by appending.
        """
        self._check_state(state_dict, "world_size")
        self._position, self._progress = state_dict["consumed"], None
        if self._position >= state_dict["data"]["rows"]:
            self._position = 0

    def __len__(self) -> int:
        return -(-len(self._own) // self.batch_size)

    def _loop(self) -> Iterator[list[int]]:
        # accelerate deals out whole batches, so each rank's sampler must give all the rows.
        ranks = callers.accelerate_ranks(self.world_size)
        if ranks and self.world_size > 1:
            raise callers.sharded_twice()
        start, self._position = self._position, 0
        own = self._own[start // self.world_size :]
        firsts = range(0, len(own), self.batch_size)
        progress = self._progress = callers.Progress(start, len(firsts), ranks or 1)
        batches: Iterator[list[int]] = (list(own[n : n + self.batch_size]) for n in firsts)
        if self._streamed is not None:
            batches = self._streamed._fetching_after(batches)
        for batch in batches:
            progress.given += 1
            yield batch
