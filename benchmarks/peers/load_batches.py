"""Up to 200 shuffled batches of 32, without the imports' time: LOADER FOLDER OUTPUT."""

import itertools
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import pyarrow as pa

import trainshards

BATCH, BATCHES = 32, 200
Loader = Callable[[str], Iterable[Any]]


def numpy() -> Loader:
    def batches(folder: str) -> Iterable[Any]:
        rows = trainshards.open(folder)
        return (rows[one] for one in trainshards.TrainSampler(rows, BATCH))

    return batches


def pytorch(is_packed: bool = False) -> Loader:
    from torch.utils.data import DataLoader

    from trainshards.loaders.pytorch import PackedCollator, ShardDataset, collator_for

    def batches(folder: str) -> Iterable[Any]:
        rows = ShardDataset(folder)
        sampler = trainshards.TrainSampler(rows, BATCH, rank=0, world_size=1)
        collate = PackedCollator(trust_model=True) if is_packed else collator_for(rows)
        return DataLoader(rows, batch_sampler=sampler, collate_fn=collate)

    return batches


def packed() -> Loader:
    return pytorch(is_packed=True)


def mindspore() -> Loader:
    from trainshards.loaders.mindspore import load

    return lambda folder: load(folder, BATCH).create_dict_iterator(1, output_numpy=True)


def tensorflow() -> Loader:
    from trainshards.loaders.tensorflow import load

    return lambda folder: load(folder, BATCH)


if __name__ == "__main__":
    name, folder, output = sys.argv[1:]
    batches = globals()[name]()
    pa.array([0])  # Arrow imports pandas now, if that is installed
    started = time.perf_counter()
    count = sum(1 for _ in itertools.islice(batches(folder), BATCHES))
    (Path(output) / "seconds").write_text(str(time.perf_counter() - started))
    (Path(output) / "batches").write_text(str(count))
