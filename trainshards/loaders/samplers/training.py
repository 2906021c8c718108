"""The sampler for training, whose shuffled order can be resumed on any number of ranks."""

from collections.abc import Iterator, Sized

import numpy as np

from trainshards.catalog.mixture import Mixture
from trainshards.catalog.streaming import FetchingAhead
from trainshards.core.block_order import check_blocks
from trainshards.core.errors import JobError, UsageError, require_at_least
from trainshards.loaders import callers
from trainshards.loaders.order import Epoch, Order
from trainshards.loaders.samplers.base import Sampler, State

_POSITIONS_AT_ONCE = 2**14
_MOST_LOOKS = 20  # so many in a row mean that a training is stuck on one batch


class TrainSampler(Sampler):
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
            fetched ahead of its use and needs only a small cache. For a mixture, give this and
            `hosts` to `trainshards.mix` instead.
        hosts: The number of machines that train. Each gets blocks of its own, and so fetches only
            its ranks' share. It needs `block_size`. The order depends on it, so keep the number
            when you resume on other machines.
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
        hosts: int = 1,
    ) -> None:
        super().__init__(rows, batch_size, rank, world_size)
        require_at_least(0, seed=seed, consumed=consumed)
        check_blocks(block_size, hosts)
        self.seed, self.block_size, self.hosts = seed, block_size, hosts
        self._is_shuffled = getattr(rows, "is_shuffled", False)
        dataset = getattr(rows, "shards", rows)
        self._mixture = dataset if isinstance(dataset, Mixture) else None
        if block_size and self._mixture is not None:
            raise UsageError(
                "a mixture has its own order, so give block_size and hosts to `trainshards.mix`"
            )
        self._ranks = range(rank, rank + 1)  # whose batches it gives
        # This process's rank and the world size, where a framework deals the batches out.
        self._dealt_to: tuple[int, int] | None = None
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
            **({"hosts": self.hosts} if self.hosts > 1 else {}),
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
            JobError: The seed, `block_size` or `hosts` differs, or the data has changed in another
                way.
        """
        self._check_state({"hosts": 1, **state_dict}, "seed", "block_size", "hosts")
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
        self._order = Order(
            self.rows,
            self.seed,
            self.block_size,
            self._is_shuffled,
            epoch,
            self.hosts,
            self._mixture,
        )
        self._position = self._resumed_at = consumed
        self._loop_end, self._least_epoch, self._progress = loop_end, 0, None

    def _follow_accelerate(self) -> None:
        """Switches to giving the batches of all ranks in turn, if accelerate deals them out."""
        ranks = callers.accelerate_ranks(self.world_size)
        if ranks:
            self.world_size, self._ranks = ranks, range(ranks)
            self._dealt_to = callers.accelerate_process()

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
        order = self.seed, self.block_size, self.hosts, self._data.describe(0)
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
        if progress.may_be_look and steps <= 1 and steps < progress.steps:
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

    def _loop(self, *, may_be_look: bool = True) -> Iterator[list[int]]:
        """Yields the next loop's batches. Unless it `may_be_look`, even a single one counts."""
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
        progress = self._progress = callers.Progress(start, steps, may_be_look=may_be_look)
        if progress.skipped and self._resumed_at == start > 0:
            raise UsageError("the sampler is resumed already, so leave skip_first_batches out")
        batches = self._batches(start, steps)
        if self._order.has_windows and self._streamed is not None:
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
        slots = range(self._ranks.start * size, self._ranks.stop * size)
        at_once = 1 + _POSITIONS_AT_ONCE // len(slots)
        for first in range(0, steps, at_once):
            starts = start + self._stride * np.arange(first, min(first + at_once, steps))
            positions = self._order.dealt(starts, self._stride, slots)
            yield from self._order.rows_at(positions).reshape(-1, size).tolist()

    def _fetching_ahead(self, batches: Iterator[list[int]], start: int) -> Iterator[list[int]]:
        """Passes the batches on, and meanwhile fetches the blocks that this rank reads next."""
        assert self._streamed is not None
        order, stride = self._order, self._stride
        rank, ranks = self._dealt_to or (self.rank, self.world_size)
        slots = range(stride * rank // ranks, -(-stride * (rank + 1) // ranks))
        lanes = order.lanes_of(start, stride, slots)
        # Nothing of the next loop is fetched, since the training may end before it.
        last = order.window_of(self._loop_end_after(start) - 1)
        with FetchingAhead(
            self._streamed._fetch,
            lambda n: order.runs_in(n, lanes) if n <= last else [],
            self._streamed._held,
            is_shared=len(lanes) * ranks > order.lanes,
        ) as ahead:
            for number, batch in enumerate(batches, 1):
                yield batch  # the first should not wait for a whole window
                steps = number // len(self._ranks)
                next_end = start + (steps + 1) * stride
                ahead.reach(order.window_of(next_end - 1), steps * self.batch_size)
