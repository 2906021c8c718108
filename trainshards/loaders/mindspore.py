"""Batches for MindSpore. Do not import Beam in the same process, since MindSpore then crashes."""

import copy
import functools
import inspect
import operator
from collections.abc import Iterator
from typing import Any

import mindspore.dataset as ds
import numpy as np

from trainshards.catalog.dataset import Dataset, as_dataset, check_for_local_files, local_files
from trainshards.core.errors import UsageError, require_at_least
from trainshards.loaders.batches import collation_for
from trainshards.loaders.samplers import EvalSampler, TrainSampler, rows_in_loops, sampler_for
from trainshards.storage.locations import PathLike

__all__ = ["load"]

_MOST_LISTED = 2**20  # MindDataset takes its order as a list


def load(
    shards: Dataset | PathLike,
    batch_size: int,
    *,
    split: str = "train",
    shuffle: bool = True,
    seed: int = 0,
    rank: int = 0,
    world_size: int = 1,
    consumed: int = 0,
    state: dict[str, Any] | None = None,
    epochs: int = 1,
    eod_id: int | None = None,
    eod_reset: bool | None = None,
    block_size: int | None = None,
    hosts: int = 1,
) -> ds.Dataset:
    """Makes a MindSpore data set of one rank's batches.

    The batches are those that `collator_for` gives in PyTorch without a model. So documents come
    with the next tokens as `targets`, and with positions and masks that keep them apart.
    MindSpore's own `MindDataset` reads local MindRecord files if the rank gets at most about a
    million rows, and this package's readers read everything else.

    Args:
        shards: A path as `trainshards.open` takes it, or a data set from `trainshards.open` or
            `trainshards.mix`.
        batch_size: The number of rows in one rank's batch.
        split: The split to read, if `shards` is the path of an output folder.
        shuffle: If true, the rows come in the shuffled order of `TrainSampler`. If false, each
            comes once, in the order of `EvalSampler`.
        seed: The seed of the shuffled order. All ranks need the same.
        rank: This process's number among the data-parallel processes, from 0.
        world_size: The number of data-parallel processes.
        consumed: The number of rows that all ranks together have trained on, to resume a training.
            It needs `shuffle`.
        state: What `TrainSampler.state_dict` gave, to resume a training in place of `consumed`.
            It checks that the data is the same, and allows for appended rows. It needs `shuffle`.
        epochs: The number of epochs that the data set holds, each in a new order. Train on it once,
            since repeating it repeats those orders. More than one needs `shuffle`.
        eod_id: The id of the end-of-document token. The default is the one in the manifest. Giving
            it makes any rows count as a language model's.
        eod_reset: Whether positions and attention restart with each sequence of a row. The default
            is what the job recorded, or else true. Giving it also makes any rows count as a
            language model's.
        block_size: Shuffles by blocks of this many neighbouring rows, as `TrainSampler` does, which
            suits an object store. It needs `shuffle`.
        hosts: The number of machines, each of which then fetches only its ranks' share from an
            object store. With `shuffle`, it needs `block_size`.
    """
    require_at_least(1, epochs=epochs)
    if epochs > 1 and not shuffle:
        raise UsageError("epochs needs shuffle=True")
    dataset = as_dataset(shards, split, prefer="mindrecord")
    ranks = {"rank": rank, "world_size": world_size}
    sampler = sampler_for(
        dataset,
        batch_size,
        shuffle=shuffle,
        seed=seed,
        consumed=consumed,
        state=state,
        block_size=block_size,
        hosts=hosts,
        **ranks,
    )
    chosen = _Chosen(dataset, sampler, epochs)
    if not len(chosen):
        raise UsageError(f"rank {rank} gets none of the {len(dataset)} rows")
    collation, names = collation_for(dataset, eod_id, eod_reset), dataset.columns
    # MindSpore needs the names of a batch's columns beforehand, and one row shows them.
    outputs = list(collation({name: [cell] for name, cell in dataset[0].items()}))

    check_files = check_for_local_files(dataset) if local_files(dataset, "mindrecord") else None

    def collate(*columns: Any) -> tuple[Any, ...]:
        if check_files:  # MindDataset reads whatever lies at its paths
            check_files()
        # The last argument tells which batch this is.
        batch = collation(dict(zip(names, columns[:-1], strict=True)))
        return tuple(np.asarray(batch[name]) for name in outputs)

    # MindSpore counts the function's parameters, so it must see one for each argument.
    kind = inspect.Parameter.POSITIONAL_ONLY
    parameters = [inspect.Parameter(f"_{n}", kind) for n in range(len(names) + 1)]
    collate.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return _rows(dataset, chosen).batch(
        batch_size, per_batch_map=collate, input_columns=names, output_columns=outputs
    )


def _rows(dataset: Dataset, chosen: "_Chosen") -> ds.Dataset:
    """Gives the chosen rows in order, through MindDataset where it can read them."""
    if len(chosen) <= _MOST_LISTED and (files := local_files(dataset, "mindrecord")):
        indices = [index for batch in chosen.batches() for index in batch]
        # MindDataset refuses more indices than it has rows.
        parts = [
            ds.MindDataset(
                files,
                dataset.columns,
                sampler=ds.SubsetSampler(indices[start : start + len(dataset)]),
            )
            for start in range(0, len(indices), len(dataset))
        ]
        return functools.reduce(operator.add, parts)
    return ds.GeneratorDataset(chosen, dataset.columns, shuffle=False, python_multiprocessing=False)


class _Chosen:
    """The rows that a sampler chooses in some epochs, as a source for GeneratorDataset.

    It has no `__getitem__` on purpose, since MindSpore would then list all the indices.
    """

    def __init__(self, dataset: Dataset, sampler: TrainSampler | EvalSampler, epochs: int) -> None:
        self._dataset, self._sampler, self._epochs = dataset, sampler, epochs

    def batches(self) -> Iterator[list[int]]:
        """Yields the indices, from the same start each time that it is called."""
        sampler = copy.copy(self._sampler)
        for _ in range(self._epochs):
            yield from sampler

    def __len__(self) -> int:
        return rows_in_loops(self._sampler, self._epochs)

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        for batch in self.batches():
            yield from (tuple(map(np.asarray, row.values())) for row in self._dataset.rows(batch))
