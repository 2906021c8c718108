"""The sampler for evaluation, which gives each row once."""

from collections.abc import Iterator, Sized

from trainshards.core.errors import JobError, require_at_least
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
        hosts: The number of machines. With several, each rank gets one run of neighbouring rows
            instead, so that a machine fetches only its ranks' share from an object store.
    """

    def __init__(
        self,
        rows: int | Sized,
        batch_size: int,
        *,
        rank: int = 0,
        world_size: int = 1,
        hosts: int = 1,
    ) -> None:
        super().__init__(rows, batch_size, rank, world_size)
        require_at_least(1, hosts=hosts)
        self.hosts, self._own = hosts, range(rank, self.rows, world_size)
        if hosts > 1:
            least, rest = divmod(self.rows, world_size)
            first = rank * least + min(rank, rest)
            self._own = range(first, first + len(self._own))

    def state_dict(self) -> State:
        """Gives the evaluation's place, and a digest of the data, as `TrainSampler` does."""
        consumed, progress = self._consumed(), self._progress
        is_over: bool | None = False
        # This rank has had its last batch, and others have one more.
        if progress and consumed == progress.start + progress.steps * self._stride < self.rows:
            is_over = progress.is_over()
        return {
            "consumed": self.rows if is_over else consumed,
            **({"may_be_over": True} if is_over is None else {}),
            "world_size": self.world_size,
            **({"hosts": self.hosts} if self.hosts > 1 else {}),
            "data": self._data.describe(consumed),
        }

    def load_state_dict(self, state_dict: State) -> None:
        """Makes the next loop go on from a saved place. The loops after it give all rows again.

        So does the next loop, if the saved one had ended.

        Args:
            state_dict: What `state_dict()` gave.

        Raises:
            JobError: The world size or `hosts` differs, or the data has changed other than by
                appending. With several hosts, a loop cannot go on after appending either. The
                state of a rank other than 0 may also leave open whether the loop had ended.
        """
        self._check_state({"hosts": 1, **state_dict}, "world_size", "hosts")
        if state_dict.get("may_be_over"):
            raise JobError(
                "The state is from a rank with a batch fewer than others, whose loader's workers "
                "hide whether the evaluation had ended.\nLoad the state of rank 0 on every rank."
            )
        consumed, rows = state_dict["consumed"], state_dict["data"]["rows"]
        position = consumed if consumed < rows else 0
        if position and self.hosts > 1 and rows != self.rows:
            raise JobError(
                "The number of rows has changed during the evaluation, which moves each rank's "
                "run, so resuming would repeat and skip rows.\nBegin it anew without the state."
            )
        self._position, self._progress = position, None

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
            batches = self._streamed._fetching_after(batches, own)
        for batch in batches:
            progress.given += 1
            yield batch
        progress.is_exhausted = True
