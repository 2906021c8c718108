"""A `tf.data.Dataset` whose place in the order moves only by the batches that it delivers.

TensorFlow throws away what it has read ahead when a pass is broken off, and tells nobody. So the
batches are read by a copy of the sampler, and each is paired with a tick of the real one only after
all that reads ahead. A `prefetch` or a `map` that the user adds is put before that pairing.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import tensorflow as tf

from trainshards.core.errors import UsageError

# These give the batches as they are, so a `map` after them can as well come before them.
_PASSING_ON = ("repeat", "take", "with_options")
_OTHERS = (
    *("batch", "bucket_by_sequence_length", "cache", "concatenate", "enumerate", "filter"),
    *("flat_map", "group_by_window", "ignore_errors", "interleave", "padded_batch"),
    *("ragged_batch", "rebatch", "rejection_resample", "scan", "shard", "skip", "snapshot"),
    *("sparse_batch", "take_while", "unbatch", "unique", "window"),
)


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
        paced: Pairs those with the ticks of the sampler.
        later: The transformations after that, none of which reads ahead.
    """

    def __init__(
        self,
        ahead: tf.data.Dataset,
        paced: Callable[[tf.data.Dataset], tf.data.Dataset],
        later: Sequence[_Call] = (),
    ) -> None:
        self._ahead, self._paced, self._later = ahead, paced, later
        self._whole = paced(ahead)
        for call in later:
            self._whole = call.on(self._whole)
        super().__init__(self._whole._variant_tensor)

    @property
    def element_spec(self) -> Any:
        """The types and shapes of an element."""
        return self._whole.element_spec

    def _inputs(self) -> list[tf.data.Dataset]:
        return [self._whole]

    def shuffle(self, *_: Any, **__: Any) -> NoReturn:
        """Raises UsageError, since the buffer of a shuffle cannot come before the pairing."""
        raise UsageError(
            "the rows are shuffled already, and the buffer of `shuffle` would be skipped when a "
            "pass is broken off. Leave it out"
        )

    def _transformed(self, method: str, /, *args: Any, **kwargs: Any) -> "Passes":
        signature = inspect.signature(getattr(self._whole, method))
        call = _Call(method, dict(signature.bind(*args, **kwargs).arguments))
        is_unchanged = all(one.method in _PASSING_ON for one in self._later)
        if method == "prefetch" or (method == "map" and is_unchanged):
            return Passes(call.on(self._ahead), self._paced, self._later)
        for name in ("num_parallel_calls", "deterministic"):  # parallel calls would read ahead
            call.arguments.pop(name, None)
        return Passes(self._ahead, self._paced, (*self._later, call))


for _name in ("map", "prefetch", *_PASSING_ON, *_OTHERS):
    setattr(Passes, _name, functools.partialmethod(Passes._transformed, _name))
