"""Transforms that write chunks as an output folder."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict, Unpack

import apache_beam as beam

from trainshards.core.chunk import Chunk
from trainshards.formats import formats_named
from trainshards.sink.options import Permissions, ShardOptions
from trainshards.storage.locations import PathLike, locate
from trainshards.tokenizer.saved import SavedTokenizer
from transforms.graph import DescribedTransform, settings_of
from transforms.sink_node import SinkNode
from transforms.steps import resolved


class _Options(TypedDict, total=False):
    num_shards: int | None
    max_reject_fraction: float
    overwrite: bool
    append: bool
    shuffle_seed: int | None
    tokenizer: PathLike | SavedTokenizer | None
    settings: Mapping[str, Any] | None


@beam.typehints.with_input_types(Chunk)
class WriteToShards(DescribedTransform):
    """Writes shards, rejects.jsonl and manifest.json, and gives one element: the manifest.

    Under `beam_jobs.run` it locks its folder, resumes, and finds that an output is up to date.

    Args:
        output: The folder. It must be new, empty, or an earlier output.
        formats: One name or several, as `--format` takes them.
        num_shards: By default, chosen from the size of the data.
        max_reject_fraction: Fail if a larger share of the records was rejected.
        overwrite: Replace an earlier output, once every new shard is written.
        append: Add only the input files that an earlier output lacks. It needs `beam_jobs.run`.
        shuffle_seed: Shuffle all rows, by this seed.
        megatron_dtype: "uint16", "int32" or "int64". By default it follows the data.
        tokenizer: One to save with rows that were ids already. That of a step is saved anyway.
        settings: More values for the manifest's `settings`, which the loaders give to a trainer.
    """

    def __init__(
        self,
        output: PathLike,
        formats: str | Sequence[str],
        *,
        num_shards: int | None = None,
        max_reject_fraction: float = Permissions.max_reject_fraction,
        overwrite: bool = False,
        append: bool = False,
        shuffle_seed: int | None = None,
        megatron_dtype: str = ShardOptions.megatron_dtype,
        tokenizer: PathLike | SavedTokenizer | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.output, self.formats = locate(output), formats_named(formats, megatron_dtype)
        self.shards = ShardOptions(
            format=[format.name for format in self.formats],
            megatron_dtype=megatron_dtype,
            num_shards=num_shards,
            shuffle=shuffle_seed is not None,
            seed=shuffle_seed,
        )
        self.permissions = Permissions(
            max_reject_fraction=max_reject_fraction, overwrite=overwrite, append=append
        )
        self.tokenizer = None if tokenizer is None else resolved(tokenizer)
        self.recorded = dict(settings or {})

    def default_label(self) -> str:
        """Names the folder, so that two sinks of one kind need no labels."""
        return f"{type(self).__name__}({self.output.name})"

    def describe(self) -> dict[str, Any]:
        """The sinks for one format differ in nothing but their name."""
        settings = settings_of(self.shards) | {"format": sorted(self.shards.format)}
        return self.description(settings) | {"name": WriteToShards.__name__}

    def expand(self, chunks: beam.PCollection) -> beam.PCollection:
        """Raises UsageError if another sink of the pipeline writes to the same folder."""
        return SinkNode(self, chunks).add()


class WriteToMindRecord(WriteToShards):
    """Writes one family of MindRecord files. It takes the options of WriteToShards."""

    def __init__(self, output: PathLike, **options: Unpack[_Options]) -> None:
        super().__init__(output, "mindrecord", **options)


class WriteToParquet(WriteToShards):
    """Writes Parquet files. It takes the options of WriteToShards."""

    def __init__(self, output: PathLike, **options: Unpack[_Options]) -> None:
        super().__init__(output, "parquet", **options)


class WriteToTFRecord(WriteToShards):
    """Writes TFRecord files of tf.train.Example. It takes the options of WriteToShards."""

    def __init__(self, output: PathLike, **options: Unpack[_Options]) -> None:
        super().__init__(output, "tfrecord", **options)


class WriteToBin(WriteToShards):
    """Writes LoRA's .bin and .info. It takes the options of WriteToShards."""

    def __init__(self, output: PathLike, **options: Unpack[_Options]) -> None:
        super().__init__(output, "bin", **options)


class WriteToMegatron(WriteToShards):
    """Writes Megatron's .bin and .idx. It takes the options of WriteToShards.

    Args:
        dtype: "uint16", "int32" or "int64". By default it follows the data.
    """

    def __init__(
        self, output: PathLike, *, dtype: str = "auto", **options: Unpack[_Options]
    ) -> None:
        super().__init__(output, "megatron", megatron_dtype=dtype, **options)
