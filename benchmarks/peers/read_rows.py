"""One pass over a folder of shards, as int64 batches: METHOD FOLDER OUTPUT.

Each method imports what it needs, and gives the function that is timed.
"""

import bisect
import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

BATCH, LANES, BPTT = 32, 8, 512
Reading = Callable[[Path], Iterable[Any]]


def our_batches() -> Reading:
    from trainshards import open as open_shards

    def read(folder: Path) -> Iterator[np.ndarray]:
        rows = open_shards(folder)
        return (rows[indices]["input_ids"] for indices in _shuffled(len(rows)))

    return read


def minddataset() -> Reading:
    import mindspore.dataset as ds

    def read(folder: Path) -> Iterator[np.ndarray]:
        files = sorted(map(str, folder.glob("*.mindrecord")))
        batches = ds.MindDataset(files, shuffle=True, num_parallel_workers=2).batch(BATCH)
        return (
            batch[0] for batch in batches.create_tuple_iterator(num_epochs=1, output_numpy=True)
        )

    return read


def megatron_core() -> Reading:
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    def read(folder: Path) -> Iterator[np.ndarray]:
        pairs = [IndexedDataset(str(path.with_suffix(""))) for path in sorted(folder.glob("*.bin"))]
        starts = np.cumsum([0, *map(len, pairs)]).tolist()
        for indices in _shuffled(starts[-1]):
            places = [(bisect.bisect(starts, index) - 1, index) for index in indices]
            yield np.array([pairs[pair][index - starts[pair]] for pair, index in places], np.int64)

    return read


def our_iterator() -> Reading:
    from trainshards.loaders.pytorch import Corpus, LMOrderedIterator

    return lambda folder: (
        ids.numpy() for ids, _, _ in LMOrderedIterator(Corpus(folder), LANES, BPTT)
    )


def lora_bin_iterator() -> Reading:
    """LoRA's method: a seek and a read for each lane's inputs and targets."""
    import torch

    def read(folder: Path) -> Iterator[np.ndarray]:
        (path,) = folder.glob("*.bin")
        lines = path.with_suffix(".info").read_text().splitlines()
        step = sum(json.loads(line)["num_subtokens"] for line in lines) // LANES
        with open(path, "rb") as file:

            def lanes(first: int, count: int) -> torch.Tensor:
                rows = []
                for lane in range(LANES):
                    file.seek(8 * (lane * step + first))
                    rows.append(np.fromfile(file, np.int64, count))
                return torch.tensor(rows)

            for first in range(0, step - 1, BPTT):
                count = min(BPTT, step - 1 - first)
                inputs, _ = lanes(first, count), lanes(first + 1, count)
                torch.cat([torch.zeros(0), torch.ones(count)]).expand_as(inputs)
                yield inputs.numpy()

    return read


def _shuffled(count: int) -> Iterator[list[int]]:
    order = np.random.default_rng(0).permutation(count).tolist()
    return (order[start : start + BATCH] for start in range(0, count, BATCH))


if __name__ == "__main__":
    read, output = globals()[sys.argv[1]](), Path(sys.argv[3])
    started = time.perf_counter()
    total = sum(int(batch[:, ::64].sum()) for batch in read(Path(sys.argv[2])))
    (output / "seconds").write_text(str(time.perf_counter() - started))
    (output / "sum").write_text(str(total))
