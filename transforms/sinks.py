"""Transforms that write chunks as an output folder."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict, Unpack

import apache_beam as beam

from trainshards.core.chunk import Chunk
from trainshards.core.options import options_from
from trainshards.formats import formats_named
from trainshards.sink.options import Permissions, ShardOptions
from trainshards.storage.locations import PathLike, locate, require_writable
from trainshards.tokenizer.saved import SavedTokenizer
from transforms.graph import DescribedTransform, settings_of
from transforms.sink_node import SinkNode
from transforms.steps import resolved


class _Options(TypedDict, total=False):
    num_shards: int | None
    max_reject_fraction: float
    max_drop_fraction: float
    max_unknown_fraction: float
    overwrite: bool
    append: bool
    shuffle_seed: int | None
    tokenizer: PathLike | SavedTokenizer | None
    settings: Mapping[str, Any] | None


@beam.typehints.with_input_types(Chunk)
class WriteToShards(DescribedTransform):
    """Writes the rows to an output folder, as shards in one format or several.

    The folder also gets `manifest.json`, which describes the output, `rejects.jsonl`, and any
    tokenizer that made the ids. The transform gives one element: the manifest, as a dict.

    Under `beam_jobs.run`, it locks the folder, resumes a run that was stopped, and does nothing if
    the output is up to date.

    Args:
        output: The output folder, on this machine or under `s3://` or `gs://`. It must be new,
            empty or an earlier output.
        formats: One name or a list of names, from "mindrecord", "megatron", "bin", "nanogpt",
            "llmc", "olmo", "parquet", "arrow", "tfrecord", "lmdb", "codegeex" and "jsonl".
        num_shards: The number of shards in each split. By default, it is chosen from the size of
            the data.
        max_reject_fraction: Fail, and publish nothing, if more than this share of the records is
            rejected.
        max_drop_fraction: Fail, and publish nothing, if a cleaning step drops more than this share
            of the records that reach it from one source.
        max_unknown_fraction: Fail, and publish nothing, if the tokenizer turns more than this share
            of the text into its UNK token, or drops it.
        overwrite: Replace an earlier output. It stays in place until every new shard is written.
        append: Add the rows of only those input files that an earlier output lacks. This works only
            under `beam_jobs.run`.
        shuffle_seed: Shuffle the rows of each split with this seed. By default, they keep the
            input's order.
        megatron_dtype: The integer type of the format "megatron": "uint16", "int32" or "int64".
            "auto" chooses it from the ids.
        tokenizer: A tokenizer to save with rows that were ids already, given as for `Tokenize`. The
            tokenizer of an earlier step is saved without this.
        settings: Further values to record in the manifest's `settings`, where the loaders and your
            training code can read them.
    """

    def __init__(
        self,
        output: PathLike,
        formats: str | Sequence[str],
        *,
        num_shards: int | None = None,
        max_reject_fraction: float = Permissions.max_reject_fraction,
        max_drop_fraction: float = Permissions.max_drop_fraction,
        max_unknown_fraction: float = Permissions.max_unknown_fraction,
        overwrite: bool = False,
        append: bool = False,
        shuffle_seed: int | None = None,
        megatron_dtype: str = ShardOptions.megatron_dtype,
        tokenizer: PathLike | SavedTokenizer | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        require_writable(output)
        self.output, self.formats = locate(output), formats_named(formats, megatron_dtype)
        self.shards = ShardOptions(
            format=[format.name for format in self.formats],
            megatron_dtype=megatron_dtype,
            num_shards=num_shards,
            shuffle=shuffle_seed is not None,
            seed=shuffle_seed,
        )
        self.permissions = options_from(Permissions, locals())
        self.tokenizer = None if tokenizer is None else resolved(tokenizer)
        self.recorded = dict(settings or {})

    def default_label(self) -> str:
        """Names the folder, so that two sinks of one kind need no labels."""
        return f"{type(self).__name__}({self.output.name})"

    def describe(self) -> dict[str, Any]:
        """Gives its entry for the fingerprint, which is the same under each subclass's name."""
        settings = settings_of(self.shards) | {"format": sorted(self.shards.format)}
        return self.description(settings) | {"name": WriteToShards.__name__}

    def expand(self, chunks: beam.PCollection) -> beam.PCollection:
        """Adds the sink. Raises UsageError if another one writes to the same folder."""
        return SinkNode(self, chunks).add()


class WriteToMindRecord(WriteToShards):
    """Writes an output folder of MindRecord files, which MindSpore's `MindDataset` reads.

    Args:
        output: The output folder, on this machine or under `s3://` or `gs://`. It must be new,
            empty or an earlier output.
        **options: The keyword arguments of `WriteToShards`, such as `num_shards` and `overwrite`.
    """

    def __init__(self, output: PathLike, **options: Unpack[_Options]) -> None:
        super().__init__(output, "mindrecord", **options)


class WriteToParquet(WriteToShards):
    """Writes an output folder of Parquet files.

    Args:
        output: The output folder, on this machine or under `s3://` or `gs://`. It must be new,
            empty or an earlier output.
        **options: The keyword arguments of `WriteToShards`, such as `num_shards` and `overwrite`.
    """

    def __init__(self, output: PathLike, **options: Unpack[_Options]) -> None:
        super().__init__(output, "parquet", **options)


class WriteToTFRecord(WriteToShards):
    """Writes an output folder of TFRecord files, with a `tf.train.Example` for each row.

    Args:
        output: The output folder, on this machine or under `s3://` or `gs://`. It must be new,
            empty or an earlier output.
        **options: The keyword arguments of `WriteToShards`, such as `num_shards` and `overwrite`.
    """

    def __init__(self, output: PathLike, **options: Unpack[_Options]) -> None:
        super().__init__(output, "tfrecord", **options)


class WriteToBin(WriteToShards):
    """Writes an output folder of `.bin` and `.info` files, as LoRA's corpus loader reads them.

    Args:
        output: The output folder, on this machine or under `s3://` or `gs://`. It must be new,
            empty or an earlier output.
        **options: The keyword arguments of `WriteToShards`, such as `num_shards` and `overwrite`.
    """

    def __init__(self, output: PathLike, **options: Unpack[_Options]) -> None:
        super().__init__(output, "bin", **options)


class WriteToMegatron(WriteToShards):
    """Writes an output folder of Megatron's indexed `.bin` and `.idx` files.

    Args:
        output: The output folder, on this machine or under `s3://` or `gs://`. It must be new,
            empty or an earlier output.
        dtype: The integer type of the ids: "uint16", "int32" or "int64". "auto" chooses it from the
            ids.
        **options: The keyword arguments of `WriteToShards`, such as `num_shards` and `overwrite`.
    """

    def __init__(
        self, output: PathLike, *, dtype: str = "auto", **options: Unpack[_Options]
    ) -> None:
        super().__init__(output, "megatron", megatron_dtype=dtype, **options)
