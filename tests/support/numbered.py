"""Outputs whose rows tell their own numbers, for tests of the order."""

import itertools

from tests.support.inputs import write_jsonl
from tests.support.jobs import run
from trainshards import TrainSampler


def numbered(folder, numbers, **flags):
    rows = [{"input_ids": [n, n]} for n in numbers]
    source = write_jsonl(folder.with_name(f"{folder.name}-{numbers[0]}.jsonl"), rows)
    run("convert", input=source, output=folder, **{"format": "parquet", **flags})
    return folder


def flat(batches):
    return list(itertools.chain.from_iterable(batches))


def order(rows, count, **options):
    """The first rows of a training that never stops."""
    return next(iter(TrainSampler(rows, count, **options)))
