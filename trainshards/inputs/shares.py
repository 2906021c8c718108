"""Divides the work of digesting each input file among the portions that read it."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from trainshards.inputs.digests import Share
from trainshards.inputs.lmdb.portion import LMDBPortion
from trainshards.inputs.plan import Portion
from trainshards.inputs.records.portion import RecordPortion
from trainshards.inputs.stored.portion import ShardPortion
from trainshards.inputs.tfrecord.portion import TFRecordPortion
from trainshards.storage.files import InputFile


def shares_of(portions: Callable[[], Iterable[Portion]]) -> Iterator[tuple[Share, ...]]:
    """Gives each portion's shares, in proportion to how much of each file it reads.

    Where a file is cut by bytes, a share is therefore just the range that the portion reads.
    """
    totals, done = Counter[str](), Counter[str]()
    for portion in portions():
        totals.update({file.path: weight for file, weight in _weights(portion).items()})
    for portion in portions():
        shares = []
        for file, weight in _weights(portion).items():
            path = file.path
            start, done[path] = done[path], done[path] + weight
            is_database = isinstance(portion, LMDBPortion)
            shares.append(Share(file, start, done[path], totals[path], is_database))
        yield tuple(shares)


def _weights(portion: Portion) -> Counter[InputFile]:
    if isinstance(portion, RecordPortion):
        read = [(one.source.file, one.size) for one in portion.ranges]
    elif isinstance(portion, TFRecordPortion | LMDBPortion):
        read = [(one.file, one.size) for one in portion.ranges]
    else:
        assert isinstance(portion, ShardPortion)
        read = [(file, portion.size) for file in portion.shard.files]
    weights = Counter[InputFile]()
    for file, size in read:
        weights[file] += max(1, size)
    return weights
