"""Tries some of a large input before the job, so that a wrong field's name costs only seconds."""

import itertools
from collections.abc import Iterator, Sequence

from trainshards.core.chunk import Chunk, Reject
from trainshards.inputs.plan import Plan, Split

_SPLITS_TRIED = 16
_FEWEST_RECORDS, _MOST_RECORDS = 1000, 100_000


def hopeless_sample(plan: Plan) -> list[Reject]:
    """The rejects of a sample in which no record is usable.

    It is empty if one is, or if the input is so small that the job will soon tell.
    """
    if plan.opening is None or next(plan.opening.read()).table.num_rows:
        return []
    rejects: list[Reject] = []
    for tried, chunk in enumerate(_spread_chunks(plan.splits)):
        if chunk.table.num_rows:
            break
        if len(rejects) >= (_MOST_RECORDS if tried < _SPLITS_TRIED else _FEWEST_RECORDS):
            return rejects
        rejects += chunk.rejects
    return []


def _spread_chunks(splits: Sequence[Split]) -> Iterator[Chunk]:
    """All chunks, starting with the first of the first split, of the last, and of some between."""
    step = max(1, len(splits) // _SPLITS_TRIED)
    spread = dict.fromkeys([0, len(splits) - 1, *range(0, len(splits), step)])
    readers = [splits[number].read() for number in spread]
    while readers:
        if (chunk := next(reader := readers.pop(0), None)) is not None:
            readers.append(reader)
            yield chunk
    others = (split for number, split in enumerate(splits) if number not in spread)
    yield from itertools.chain.from_iterable(split.read() for split in others)
