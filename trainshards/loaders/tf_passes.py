"""A `tf.data.Dataset` whose place in the order moves only by the batches that it delivers.

TensorFlow throws away what it has read ahead when a pass is broken off, and tells nobody. So the
batches are read by a copy of the sampler, and each is paired with a tick of the real one only after
all that reads ahead. A `prefetch` or a `map` that the user adds is put before that pairing.

Other code may wrap the data set, as `Dataset.zip` and a distribution strategy do, and read ahead
behind the pairing. Nothing shows how far, not even whether a pass was used to its end. So no pass
may follow such a one, unless Keras has read it and tells that it used all.
"""

import copy
import functools
import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import tensorflow as tf

from trainshards.core.errors import UsageError
from trainshards.loaders.callers import KerasCall, keras_calls
from trainshards.loaders.samplers import TrainSampler, rows_in_loops

# These give the batches as they are, so a `map` after them can as well come before them.
_PASSING_ON = ("repeat", "take", "with_options")
_OTHERS = (
    *("batch", "bucket_by_sequence_length", "cache", "concatenate", "enumerate", "filter"),
    *("flat_map", "group_by_window", "ignore_errors", "interleave", "padded_batch"),
    *("ragged_batch", "rebatch", "rejection_resample", "scan", "shard", "skip", "snapshot"),
    *("sparse_batch", "take_while", "unbatch", "unique", "window"),
)

_UNSEEN = (
    "`Dataset.zip`, `sample_from_datasets`, `apply`, a distribution strategy, a `tf.function` or "
    "the like has wrapped the shuffled data set. It may read ahead unseen, so a second pass could "
    "skip batches. "
)


@dataclass
class _Kind:
    """How the latest pass of one kind stands."""

    spare: TrainSampler  # a copy from when the pass began, which a look moves instead
    is_look: bool = False
    is_ending: bool = False


class Clock:
    """Keeps the place in the order, for a data set and for all that are made from it.

    A pass is `direct` if Python reads it, and `wrapped` if another data set, a strategy or a graph
    does. Keras may only look at the data, which is to leave the place as it is.
    """

    def __init__(self, sampler: TrainSampler) -> None:
        self._sampler = self._reader = sampler
        # A direct pass may stay open during a wrapped look, so the two kinds share no state.
        self.direct, self.wrapped = _Kind(sampler), _Kind(sampler)
        self._was_wrapped = False
        self._fit: KerasCall | None = None  # that which read the latest wrapped pass, if it tells

    def indices(self) -> TrainSampler:
        """Gives the indices of the epoch that has begun, which may be read ahead freely."""
        return copy.copy(self._reader)

    def paced(self, batches: tf.data.Dataset, kind: _Kind) -> tf.data.Dataset:
        """Has each pass give the sampler's next loop, and each batch move the sampler on."""
        ticks = tf.data.Dataset.from_generator(
            functools.partial(self._ticks, kind), output_signature=tf.TensorSpec([], tf.int32)
        )
        # This states an epoch's length, or Keras would cut every epoch to that of the first. Unlike
        # `assert_cardinality`, it lets the first be short after resuming.
        return _after(ticks.repeat(), batches.repeat()).take(len(self._sampler))

    def _ticks(self, kind: _Kind) -> Iterator[int]:
        if kind.is_ending:  # after a short epoch; `repeat` stops when it gets nothing
            kind.is_ending = False
            return
        may_be_look = False
        if kind is self.direct:  # a wrapped look may outlast Keras, so it was noted when it began
            keras = self._keras_call()
            kind.is_look = self._is_look(keras)
            # Keras uses a batch that it takes itself, even if that is the only one of the loop.
            may_be_look = not keras or keras.is_in_callback or not self._is_in(keras.dataset)
        sampler = kind.spare if kind.is_look else self._sampler
        sampler._leave_loop()
        is_short = rows_in_loops(sampler, 1) < len(sampler) * sampler.batch_size
        self._reader = copy.copy(sampler)
        self._reader._streamed = None  # the sampler itself fetches the blocks that come next
        yield from (0 for _ in sampler._loop(may_be_look=may_be_look))
        kind.is_ending = is_short

    def begin_pass(self, wrapped: tf.data.Dataset | None = None) -> None:
        """Raises UsageError if a pass may not begin. Give its data set if that is wrapped."""
        keras, kind = self._keras_call(), self.direct if wrapped is None else self.wrapped
        # Within one `fit`, Keras begins a pass only when it has used up the one before.
        goes_on = wrapped is not None and keras == self._fit
        if self._was_wrapped and not (self._fit and (goes_on or self._fit.is_between_passes())):
            raise UsageError(
                f"{_UNSEEN}Take all steps from one iterator, or call `load` again with `consumed`. "
                "To evaluate, load with `shuffle=False`"
            )
        kind.is_ending = False  # a pass may have been cancelled at its end
        kind.spare, kind.is_look = copy.copy(self._sampler), self._is_look(keras)
        if wrapped is None or kind.is_look:
            return
        length = wrapped.cardinality()
        given = keras.dataset if keras and not keras.is_in_callback else None
        if length == tf.data.INFINITE_CARDINALITY:
            self._was_wrapped, self._fit = True, None
        elif length > 0 and getattr(given, "_clock", None) is self:
            self._was_wrapped, self._fit = True, keras
        else:  # the second epoch would fail, so it fails now
            kind.is_look = True  # `zip` goes on reading after an error
            raise UsageError(
                f"{_UNSEEN}Call `repeat()`, without a count, on the data set before it is wrapped, "
                "and take all steps from one iterator, as Keras does with `steps_per_epoch`. Give "
                "a `tf.function` the iterator, and not the data set"
            )

    def _keras_call(self) -> KerasCall | None:
        """Gives the call of Keras that has this clock's data, or else any that is running."""
        return max(keras_calls(), key=lambda call: self._is_in(call.dataset), default=None)

    def _is_look(self, keras: KerasCall | None) -> bool:
        if keras is None or keras.method == "fit":
            return False
        return keras.method == "build" or self._is_in(keras.dataset)

    def _is_in(self, dataset: Any) -> bool:
        """Whether a data set is made from this clock's. Another thread may be evaluating others."""
        inputs = dataset._inputs() if isinstance(dataset, tf.data.Dataset) else ()
        return getattr(dataset, "_clock", None) is self or any(map(self._is_in, inputs))


def _after(ticks: tf.data.Dataset, batches: tf.data.Dataset) -> tf.data.Dataset:
    """Gives the batches, and reads a tick before each."""
    return tf.data.Dataset.zip((ticks, batches)).map(_batch_of)


def _batch_of(_: Any, batch: Any) -> Any:
    return batch


class _Call(NamedTuple):
    """A call of one of the methods of `tf.data.Dataset`."""

    method: str
    arguments: dict[str, Any]

    def on(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        return getattr(dataset, self.method)(**self.arguments)


class Passes(tf.data.Dataset):
    """Batches for training, which stay such a data set through TensorFlow's transformations.

    Args:
        ahead: Gives the batches, and may read ahead.
        clock: Pairs those with the ticks of the sampler.
        later: The transformations after that, none of which reads ahead.
    """

    def __init__(self, ahead: tf.data.Dataset, clock: Clock, later: Sequence[_Call] = ()) -> None:
        self._ahead, self._clock, self._later = ahead, clock, later
        self._whole, for_others = (clock.paced(ahead, one) for one in (clock.direct, clock.wrapped))
        for call in later:
            self._whole, for_others = call.on(self._whole), call.on(for_others)
        # Whatever wraps a data set takes its tensor, so only that has the check in its graph.
        begin = functools.partial(clock.begin_pass, self._whole)
        zero = tf.data.Dataset.from_tensors(0)
        first = zero.map(lambda tick: (tf.numpy_function(begin, [], []), tick)[1])
        self._wrapped = _after(first.concatenate(zero.repeat()), for_others)
        super().__init__(self._wrapped._variant_tensor)

    @property
    def element_spec(self) -> Any:
        """The types and shapes of an element."""
        return self._whole.element_spec

    def _inputs(self) -> list[tf.data.Dataset]:
        return [self._wrapped]

    def shuffle(self, *_: Any, **__: Any) -> NoReturn:
        """Raises UsageError, since the buffer of a shuffle cannot come before the pairing."""
        raise UsageError(
            "the rows are shuffled already, and the buffer of `shuffle` would be skipped when a "
            "pass is broken off. Leave it out"
        )

    def _read(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Calls a method that makes a pass, and reads nothing ahead."""
        self._clock.begin_pass()
        return getattr(self._whole, method)(*args, **kwargs)

    def _transformed(self, method: str, /, *args: Any, **kwargs: Any) -> "Passes":
        signature = inspect.signature(getattr(self._whole, method))
        call = _Call(method, dict(signature.bind(*args, **kwargs).arguments))
        is_unchanged = all(one.method in _PASSING_ON for one in self._later)
        if method == "prefetch" or (method == "map" and is_unchanged):
            return Passes(call.on(self._ahead), self._clock, self._later)
        for name in ("num_parallel_calls", "deterministic"):  # parallel calls would read ahead
            call.arguments.pop(name, None)
        return Passes(self._ahead, self._clock, (*self._later, call))


for _name in ("map", "prefetch", *_PASSING_ON, *_OTHERS):
    setattr(Passes, _name, functools.partialmethod(Passes._transformed, _name))
for _name in ("__iter__", "get_single_element", "reduce", "save"):
    setattr(Passes, _name, functools.partialmethod(Passes._read, _name))
