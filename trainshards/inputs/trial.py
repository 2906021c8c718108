"""Tries some of a large input before the job, so that a wrong field's name costs only seconds."""

import itertools
from collections.abc import Iterator, Sequence

from trainshards.core.chunk import Chunk, Reject
from trainshards.inputs.plan import Plan, Portion
from trainshards.inputs.portion_sample import PortionSample

_PORTIONS_TRIED = 16
_REJECTS_TO_A_RECORD = 99
_FEWEST_RECORDS, _MOST_RECORDS = 1000, 100_000


def hopeless_sample(plan: Plan, sample: PortionSample) -> list[Reject]:
    """The rejects of a sample in which hardly any record is usable.

    It is empty if more are, or if the input is so small that the job will soon tell.
    """
    portions = sample.portions
    probe = plan.probe(portions[len(portions) // 2]) if plan.probe and portions else None
    if probe is None or next(probe.read()).table.num_rows:
        return []
    rejects, usable = list[Reject](), 0
    for tried, chunk in enumerate(_spread_chunks(portions), 1):
        rejects += chunk.rejects
        usable += chunk.counts["records_read"] - len(chunk.rejects)
        is_hopeless = len(rejects) >= _REJECTS_TO_A_RECORD * usable
        is_spread = tried > _PORTIONS_TRIED
        if is_hopeless and len(rejects) >= (_FEWEST_RECORDS if is_spread else _MOST_RECORDS):
            return rejects
        if not is_hopeless and (is_spread or _REJECTS_TO_A_RECORD * usable > _MOST_RECORDS):
            break
    return []


def _spread_chunks(portions: Sequence[Portion]) -> Iterator[Chunk]:
    """All chunks, starting with the first of the largest portion, the last and some others."""
    step = max(1, len(portions) // _PORTIONS_TRIED)
    largest = max(range(len(portions)), key=lambda number: portions[number].size)
    spread = dict.fromkeys([largest, len(portions) - 1, *range(0, len(portions), step)])
    readers = [portions[number].read() for number in spread]
    while readers:
        if (chunk := next(reader := readers.pop(0), None)) is not None:
            readers.append(reader)
            yield chunk
    others = (portion for number, portion in enumerate(portions) if number not in spread)
    yield from itertools.chain.from_iterable(portion.read() for portion in others)
