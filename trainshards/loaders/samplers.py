"""The samplers, which tell each rank what rows to read. Both serve as a `batch_sampler`.

These words are used throughout:

- A **position** counts the rows that all ranks together have read. `order.py` gives the row there.
- A **step** is one batch on every rank. It moves the position on by the **stride**.
- A **loop** is one `for batch in sampler`. It has an epoch's rows, rounded up to whole steps.
- A **look** is a loop that is left after its first batch, as in `next(iter(loader))`.

A loader may ask for batches that are never trained on. So a sampler does not go by what it has
given out, but by what `callers.Progress` finds was delivered.
"""

import copy
from collections.abc import Iterator, Sized
from typing import Any

import numpy as np

from trainshards.catalog.dataset import streamed
from trainshards.catalog.streaming import fetching_ahead
from trainshards.core.errors import JobError, UsageError, require_at_least, require_rank
from trainshards.loaders import callers
from trainshards.loaders.identity import DataIdentity
from trainshards.loaders.order import Epoch, Order

State = dict[str, Any]

TRAINER_STATE_KEY = "trainshards"  # of our place in the trainer_state.json of transformers

_POSITIONS_AT_ONCE = 2**14
_MOST_LOOKS = 20  # so many in a row mean that a training is stuck on one batch


class _Sampler:
    """What both samplers share: the data, the ranks, and the position that has been reached."""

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

    def __init__(self, sampler: _Sampler) -> None:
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


class TrainSampler(_Sampler):
    """Yields one rank's batches of row indices, from a shuffled order that all ranks share.

    Use it as a DataLoader's `batch_sampler`, or index a data set with each batch. The order is one
    permutation of the rows after another. It depends on the seed and not on the number of ranks or
    the batch size, so a training can resume with other values of those.

    Each loop over the sampler is an epoch of `len(sampler)` steps, and that length never changes.
    Only the first loop after resuming is shorter, as it gives the rest of its epoch. The last step
    of an epoch is filled with the next rows of the order, so every batch is full and no row is
    skipped. After a loop that is broken off, the next goes on with the next batch. But a loop that
    takes only one batch, as `next(iter(loader))` does, is a look and moves nothing. A `Mixture` is
    shuffled already, so its first epoch keeps the mixture's own order, and with it the shares of
    its sources.

    Args:
        rows: The data set, or its number of rows.
        batch_size: The number of rows in one rank's batch.
        seed: The seed of the order. All ranks need the same.
        rank: This process's number among the data-parallel processes, from 0.
        world_size: The number of data-parallel processes.
        consumed: The number of rows that all ranks together have trained on. To resume a training,
            pass the sum of `batch_size * world_size` over the steps that it took. Unlike
            `load_state_dict`, this cannot tell whether the data has changed.
        block_size: Shuffles blocks of this many neighbouring rows, and then the rows within each
            eight blocks, instead of all rows at once. With it, a data set in an object store is
            fetched ahead of its use and needs only a small cache. A mixture does not take it.
    """

    def __init__(
        self,
        rows: int | Sized,
        batch_size: int,
        *,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        consumed: int = 0,
        block_size: int | None = None,
    ) -> None:
        super().__init__(rows, batch_size, rank, world_size)
        require_at_least(0, seed=seed, consumed=consumed)
        require_at_least(1, block_size=block_size)
        self.seed, self.block_size = seed, block_size
        self._is_shuffled = getattr(rows, "is_shuffled", False)
        if block_size and self._is_shuffled:
            raise UsageError(
                "a mixture has its own order, so it takes no block_size. "
                "`beam-jobs mix` writes it as shards, which do"
            )
        self._ranks = range(rank, rank + 1)  # whose batches it gives
        self._resume(consumed, Epoch(0, 0, self.rows), loop_end=self.rows)
        self._looks = 0  # since the last loop that counted
        # These two serve `_follow_lightning`.
        self._mark: State | None = None
        self._was_given_position = consumed > 0  # by the user or a state, since the last loop

    @property
    def sampler(self) -> "TrainSampler":
        """This sampler itself, for code that looks for `batch_sampler.sampler.set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Moves on to a later epoch. It never moves back, and never moves a resumed sampler.

        Frameworks call this with their own count of epochs, which may start at 0 after resuming.
        To read an epoch again, make a new sampler or load an earlier state.

        Args:
            epoch: The number of the epoch that the next loop gives, from 0.
        """
        require_at_least(0, epoch=epoch)
        # Lightning's epochs include those that were cut short, and Fabric's include looks.
        if not self._resumed_at and not callers.is_lightning_calling():
            self._least_epoch = epoch

    def state_dict(self, consumed: int | None = None) -> State:
        """Gives the training's place in the order, and a digest of the data, for a checkpoint.

        The state is the same on all ranks, and can be saved as JSON. Batches that a PyTorch
        DataLoader or accelerate has only read ahead do not count.

        Args:
            consumed: The number of rows that all ranks together have trained on since the training
                began. Give it if your own code or a framework other than those reads ahead.
        """
        mark = {}
        if consumed is None:
            consumed = self._consumed()
            mark = {"lightning": self._mark} if self._mark else {}
        require_at_least(self._resumed_at, consumed=consumed)
        consumed = int(consumed)
        return {
            "consumed": consumed,
            "seed": self.seed,
            "block_size": self.block_size,
            "data": self._data.describe(consumed),
            "epoch": list(self._order.epoch_at(consumed)),
            # For a loop that has just ended, this is still its own end.
            "loop_end": self._loop_end_after(consumed - self._stride),
            **mark,
        }

    def load_state_dict(self, state_dict: State) -> None:
        """Goes on from a saved place, with any batch size and any number of ranks.

        If rows were appended to the data, the epoch that had begun ends with its old rows, and the
        new rows join in the next.

        Args:
            state_dict: What `state_dict()` gave.

        Raises:
            JobError: The seed or the block size differs, or the data has changed in another way.
        """
        self._check_state(state_dict, "seed", "block_size")
        self._go_to(state_dict["consumed"], Epoch(*state_dict["epoch"]), state_dict["loop_end"])
        self._mark, self._looks = state_dict.get("lightning"), 0
        self._was_given_position = bool(self._position or self._mark)

    def _go_to(self, consumed: int, epoch: Epoch, loop_end: int) -> None:
        """Resumes at a place that may have been reached with another number of rows."""
        if self._is_shuffled and epoch.rows != self.rows:  # a mixture was made longer or shorter
            epoch, loop_end = Epoch(0, 0, self.rows), self.rows
        if epoch.start == consumed:  # it has not begun, so appended rows can join it
            epoch = epoch._replace(rows=self.rows)
        if loop_end <= consumed:
            loop_end = consumed + self.rows
        self._resume(consumed, epoch, loop_end)

    def __len__(self) -> int:
        self._follow_accelerate()
        return self._steps * len(self._ranks)

    @property
    def _steps(self) -> int:
        """The number of steps in a whole loop."""
        return -(-self.rows // self._stride)

    def _resume(self, consumed: int, epoch: Epoch, loop_end: int) -> None:
        """Starts the next loop at `consumed`, within `epoch`, and ends it at `loop_end`."""
        self._order = Order(self.rows, self.seed, self.block_size, self._is_shuffled, epoch)
        self._position = self._resumed_at = consumed
        self._loop_end, self._least_epoch, self._progress = loop_end, 0, None

    def _follow_accelerate(self) -> None:
        """Switches to giving the batches of all ranks in turn, if accelerate deals them out."""
        ranks = callers.accelerate_ranks(self.world_size)
        if ranks:
            self.world_size, self._ranks = ranks, range(ranks)

    def _follow_lightning(self, place: callers.LightningPlace) -> None:
        """Starts the next loop after the batches that Lightning has counted.

        That count is right whenever a checkpoint is saved, whatever was read and thrown away. A
        mark ties one count to a position, and any later position follows from the stride. So a new
        mark is needed whenever the stride or the number of rows changes.
        """
        state = place.take_unloaded_state()
        if state and not self._was_given_position:
            self.load_state_dict(state)
        record = place.record
        if place.is_restored and place.steps and not (record.marks or self._was_given_position):
            self._resume_without_state(place)
        # Lightning's tuner trains for some steps, and then takes its count back.
        marks = [mark for mark in record.marks if mark["steps"] <= place.steps]
        order = self.seed, self.block_size, self._data.describe(0)
        are_marks_usable = bool(marks) and record.order == order and place.is_batch_count
        if self._was_given_position and self._mark and place.is_restored:
            marks = [self._mark]  # the checkpoint's own
        elif self._was_given_position or not are_marks_usable:
            marks = [self._mark_at(place.steps)]
        mark = marks[-1]
        start = mark["consumed"] + (place.steps - mark["steps"]) * mark["stride"]
        epoch = Order(mark["rows"], self.seed, None, False, Epoch(*mark["epoch"])).epoch_at(start)
        # Once it has trained, Lightning ends a resumed epoch by its count. So it gets a whole loop.
        self._go_to(start, epoch, start if place.steps else mark["loop_end"])
        if (mark["rows"], mark["stride"]) != (self.rows, self._stride):
            marks.append(self._mark_at(place.steps))
        record.order, record.marks, self._was_given_position = order, marks, False
        self._mark = marks[-1] if place.is_batch_count else None

    def _resume_without_state(self, place: callers.LightningPlace) -> None:
        """Takes the position from Lightning's count alone, which is safe only between epochs."""
        if not (place.is_batch_count and place.is_after_whole_epochs(self._steps)):
            raise UsageError(
                "Lightning is resuming, but a plain DataLoader has not kept the sampler's "
                "place, so rows would repeat. Train with torchdata's StatefulDataLoader, or "
                "give the sampler `consumed`"
            )
        self._resume(place.steps * self._stride, Epoch(0, 0, self.rows), self.rows)

    def _mark_at(self, steps: int) -> State:
        """Makes a mark that ties the sampler's position to this count of Lightning's steps."""
        return {
            "steps": steps,
            "consumed": self._position,
            "epoch": list(self._order.epoch_at(self._position)),
            "loop_end": self._loop_end_after(self._position),
            "rows": self.rows,
            "stride": self._stride,
        }

    def _leave_loop(self) -> None:
        """Moves to the end of what the latest loop delivered, or back to its start after a look."""
        progress = self._progress
        if progress is None:
            return
        steps, self._progress = progress.delivered_in_all(), None
        if steps <= 1 and steps < progress.steps:
            self._position, self._looks = progress.start, self._looks + 1
            return
        self._position, self._looks = progress.start + steps * self._stride, 0
        if steps != progress.steps:  # it was broken off, and the next loop is a whole one
            self._loop_end = self._position

    def _loop_end_after(self, position: int) -> int:
        """Gives the first position after this one at which a loop ends.

        The ends lie a whole loop apart. A loop's last step may run past its end.
        """
        return position + 1 + (self._loop_end - position - 1) % (self._steps * self._stride)

    def _begin_loop(self) -> tuple[int, int]:
        """Gives the next loop's first position and its number of steps, and moves to its end."""
        start = self._position
        steps = -(-(self._loop_end_after(start) - start) // self._stride)
        self._position = start + steps * self._stride
        return start, steps

    def _loop(self) -> Iterator[list[int]]:
        self._follow_accelerate()
        self._position = max(self._position, self._least_epoch * self._steps * self._stride)
        place = callers.lightning_place(self)
        if place:
            try:
                self._follow_lightning(place)
            except JobError:
                # While it starts its workers, Lightning would hide our error behind one of its own.
                # So they get stand-in batches, and the error comes before any is delivered.
                while place.is_starting_workers():
                    yield [0] * self.batch_size
                raise
        elif self._looks >= _MOST_LOOKS:
            self._looks = 0
            raise UsageError(
                f"{_MOST_LOOKS} loops in a row took only their first batch, which is the same each "
                "time. To train, call iter(loader) once and next() on that for each step"
            )
        start, steps = self._begin_loop()
        loop_end = self._loop_end
        progress = self._progress = callers.Progress(start, steps)
        if progress.skipped and self._resumed_at == start > 0:
            raise UsageError("the sampler is resumed already, so leave skip_first_batches out")
        batches = self._batches(start, steps)
        if self.block_size and self._streamed is not None:
            batches = self._fetching_ahead(batches, start)
        for number, batch in enumerate(batches, 1):
            progress.given = number // len(self._ranks)
            yield batch
            # The user may have taken a look from within this loop, which replaced these.
            self._progress, self._loop_end = progress, loop_end
            if place:
                place.check_unmoved()
        progress.is_exhausted = True

    def _batches(self, start: int, steps: int) -> Iterator[list[int]]:
        """Yields this sampler's batches of so many steps, computing many positions at once."""
        size = self.batch_size
        own = start + np.arange(self._ranks.start * size, self._ranks.stop * size)
        at_once = 1 + _POSITIONS_AT_ONCE // len(own)
        for first in range(0, steps, at_once):
            numbers = np.arange(first, min(first + at_once, steps))
            positions = self._stride * numbers[:, np.newaxis] + own
            yield from self._order.rows_at(positions).reshape(-1, size).tolist()

    def _fetching_ahead(self, batches: Iterator[list[int]], start: int) -> Iterator[list[int]]:
        """Passes the batches on, and meanwhile fetches the blocks that come next."""
        assert self._streamed is not None
        order = self._order
        # Nothing of the next loop is fetched, since the training may end before it.
        last = order.window_of(self._loop_end_after(start) - 1)
        with fetching_ahead(
            self._streamed._fetch, lambda n: order.runs_in(n) if n <= last else []
        ) as reach:
            for number, batch in enumerate(batches):
                yield batch  # which should not wait behind what is fetched ahead
                reach(order.window_of(start + (number // len(self._ranks) + 2) * self._stride - 1))


class EvalSampler(_Sampler):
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


def sampler_for(
    rows: Sized,
    batch_size: int,
    *,
    shuffle: bool,
    seed: int,
    consumed: int,
    state: State | None,
    block_size: int | None,
    **ranks: int,
) -> TrainSampler | EvalSampler:
    """Gives a TrainSampler to shuffle, and else an EvalSampler, which refuses its options."""
    if not shuffle:
        for name, value in {"consumed": consumed, "state": state, "block_size": block_size}.items():
            if value:
                raise UsageError(f"{name} needs shuffle=True")
        return EvalSampler(rows, batch_size, **ranks)
    sampler = TrainSampler(
        rows, batch_size, seed=seed, consumed=consumed, block_size=block_size, **ranks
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
