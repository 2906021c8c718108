"""Two shuffled epochs of an output, in batches of 32: METHOD FORMAT FOLDER EPOCH OUTPUT.

EPOCH is the one that is timed, 0 or 1. Imports are not timed, and opening counts towards epoch 0.
"""

import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from trainshards import open as open_shards
from trainshards.formats import format_named

BATCH = 32
Epoch = Callable[[list[list[int]]], Iterable[Any]]
Opening = Callable[[Path, str], tuple[int, Epoch]]


def indexing() -> Opening:
    def opened(folder: Path, format: str) -> tuple[int, Epoch]:
        rows = open_shards(folder, format=format)
        return len(rows), lambda batches: (rows[one]["input_ids"] for one in batches)

    return opened


def pytorch() -> Opening:
    from torch.utils.data import DataLoader

    from trainshards.loaders.pytorch import PackedCollator, ShardDataset

    def opened(folder: Path, format: str) -> tuple[int, Epoch]:
        rows = ShardDataset(open_shards(folder, format=format))
        collate = PackedCollator(trust_model=True, one_per_row=True)

        def epoch(batches: list[list[int]]) -> Iterable[Any]:
            loader = DataLoader(rows, batch_sampler=batches, collate_fn=collate)
            return (batch["input_ids"].numpy() for batch in loader)

        return len(rows), epoch

    return opened


def hugging_face() -> Opening:
    import datasets

    def opened(folder: Path, format: str) -> tuple[int, Epoch]:
        rows = datasets.load_from_disk(folder / format / "train").with_format("numpy")
        return len(rows), lambda batches: (rows[one]["input_ids"] for one in batches)

    return opened


if __name__ == "__main__":
    method, format, folder, timed, output = sys.argv[1:]
    opened = globals()[method]()
    pa.array([0])  # Arrow imports pandas now, if that is installed
    format_named(format)  # and trainshards its formats
    started = time.perf_counter()
    count, epoch = opened(Path(folder), format)
    for number in range(int(timed) + 1):
        started = time.perf_counter() if number else started
        order = np.random.default_rng(number).permutation(count).tolist()
        batches = [order[start : start + BATCH] for start in range(0, count, BATCH)]
        # The first ids of each batch tell the order, and hold no padding in any format.
        digest = hash(tuple(int(batch[0, :8].sum()) for batch in epoch(batches)))
    (Path(output) / "seconds").write_text(str(time.perf_counter() - started))
    (Path(output) / "digest").write_text(str(digest))
