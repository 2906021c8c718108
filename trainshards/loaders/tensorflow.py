"""Batches for TensorFlow.

Either TensorFlow's reader or ours first gives flat batches, which have each column as all of its
values and the number of those in each row. The columns then get their types and shapes.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from trainshards.catalog.dataset import Dataset, as_dataset, check_for_local_files, local_files
from trainshards.core.arrays import Ragged
from trainshards.core.columns import Column
from trainshards.loaders.samplers import TrainSampler, sampler_for
from trainshards.loaders.sequences import names_in_batches
from trainshards.loaders.tf_passes import Clock, Passes
from trainshards.storage.locations import PathLike

__all__ = ["load"]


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
    block_size: int | None = None,
    hosts: int = 1,
) -> tf.data.Dataset:
    """Makes a `tf.data.Dataset` of one rank's batches.

    A batch is a dict of the stored columns, with the types that the manifest declares. A column
    whose rows may differ in length is a `tf.RaggedTensor`. With `shuffle`, each loop over the data
    set gives the next epoch. Without it, TensorFlow itself reads and parses local TFRecord files.
    This package's readers read everything else. A column `labels` that was stored shifted is named
    `targets`.

    `Dataset.zip`, `sample_from_datasets`, `apply`, distribution strategies and `tf.function` may
    read ahead unseen. So with `shuffle`, give them `dataset.repeat()`, and take all steps from one
    iterator. Keras's `fit` needs neither if it gets the data set itself.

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
        block_size: Shuffles by blocks of this many neighbouring rows, as `TrainSampler` does, which
            suits an object store. It needs `shuffle`.
        hosts: The number of machines, each of which then fetches only its ranks' share from an
            object store. With `shuffle`, it needs `block_size`.
    """
    dataset = as_dataset(shards, split, prefer=None if shuffle else "tfrecord")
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
    if isinstance(sampler, TrainSampler):
        clock = Clock(sampler)
        flat = Passes(_sampled(dataset, clock.indices), clock)
    elif hosts == 1 and (files := local_files(dataset, "tfrecord")):
        records = tf.data.TFRecordDataset(files).shard(world_size, rank).batch(batch_size)
        flat = _parsed(dataset, records)
    else:
        flat = _sampled(dataset, lambda: sampler)
    options = tf.data.Options()
    if world_size > 1:  # a distribution strategy would divide this rank's rows again
        options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    if shuffle:  # batches that it read ahead unasked would be lost after a look or a `break`
        options.experimental_optimization.inject_prefetch = False
        options.experimental_optimization.map_parallelization = False
    flat = flat.with_options(options)
    lengths, names = dataset._lengths, names_in_batches(dataset)
    return flat.map(
        lambda batch: {
            names[c.name]: _shaped(c, batch[c.name], lengths.get(c.name)) for c in dataset.schema
        }
    )


def _parsed(dataset: Dataset, batches: tf.data.Dataset) -> tf.data.Dataset:
    """Makes flat batches of the serialized records that TensorFlow reads from the files."""
    check_files = check_for_local_files(dataset)
    features = {
        column.name: tf.io.RaggedFeature(_stored_type(column), row_splits_dtype=tf.int64)
        for column in dataset.schema
    }

    def checked(records: Any) -> Any:
        # TFRecordDataset reads whatever lies at its paths, even if the output was overwritten.
        with tf.control_dependencies([tf.numpy_function(check_files, [], [])]):
            return tf.identity(records)

    def parse(records: Any) -> dict[str, Any]:
        parsed = tf.io.parse_example(records, features)
        return {name: (rows.values, rows.row_lengths()) for name, rows in parsed.items()}

    return batches.map(checked).map(parse)


def _sampled(dataset: Dataset, batches: Callable[[], Iterable[list[int]]]) -> tf.data.Dataset:
    """Makes flat batches with this package's readers. `batches` gives the indices of a pass."""

    def flat_batches() -> Iterator[dict[str, Any]]:
        for indices in batches():
            batch = dataset[indices]
            yield {column.name: _flattened(column, batch[column.name]) for column in dataset.schema}

    signature = {
        c.name: (tf.TensorSpec([None], _declared_type(c)), tf.TensorSpec([None], tf.int64))
        for c in dataset.schema
    }
    return tf.data.Dataset.from_generator(flat_batches, output_signature=signature)


def _declared_type(column: Column) -> Any:
    return tf.as_dtype(column.dtype) if column.is_number else tf.string


def _stored_type(column: Column) -> Any:
    """Gives the one of TFRecord's three types that holds a column."""
    if not column.is_number:
        return tf.string
    return tf.float32 if column.dtype.startswith("float") else tf.int64


def _flattened(column: Column, cells: Any) -> tuple[Any, Any]:
    """Gives a column's values in one list, and how many each row has."""
    if column.is_number:
        rows = Ragged.from_rows([np.ravel(cell) for cell in cells])
        return rows.values, rows.lengths
    lists = cells if column.shape else [[cell] for cell in cells]
    return [value for row in lists for value in row], list(map(len, lists))


def _shaped(column: Column, flat: tuple[Any, Any], lengths: list[int] | None) -> Any:
    """Gives a flat column its type and shape. It is ragged only if its rows may differ in length.

    `lengths` are those of the shortest and the longest row, if the manifest has them.
    """
    values, counts = tf.cast(flat[0], _declared_type(column)), flat[1]
    if not column.shape:
        return values
    fixed = abs(math.prod(column.shape))
    if -1 not in column.shape or (lengths and lengths[0] == lengths[1] > 0):
        free = lengths[0] // fixed if lengths else 1
        return tf.reshape(values, [-1, *(free if size == -1 else size for size in column.shape)])
    if column.shape[0] != -1:
        return tf.RaggedTensor.from_row_lengths(values, counts, validate=False)
    return tf.RaggedTensor.from_row_lengths(
        tf.reshape(values, column.shape), counts // fixed, validate=False
    )
