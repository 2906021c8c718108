"""Transforms that write chunks as an output folder."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import TypedDict, Unpack

import apache_beam as beam

from trainshards.core.chunk import Chunk
from trainshards.core.errors import UsageError
from trainshards.formats import formats_named
from trainshards.sink.identity import anonymous_identity
from trainshards.sink.lock import locked
from trainshards.sink.publish import finish_interrupted_publish
from trainshards.sink.resume import check_may_write
from trainshards.sink.target import DEFAULT_MAX_REJECT_FRACTION, Target
from trainshards.storage.locations import PathLike, locate
from transforms.step import tokenizer_before
from transforms.two_pass import StageAndPublish

_LOGGER = logging.getLogger(__name__)


class _Options(TypedDict, total=False):
    num_shards: int | None
    max_reject_fraction: float
    overwrite: bool
    shuffle_seed: int | None


@beam.typehints.with_input_types(Chunk)
class WriteToShards(beam.PTransform):
    """Writes shards, rejects.jsonl and manifest.json, and gives one element: the manifest.

    Unlike a job, it knows nothing of the steps before it, so it never resumes.

    Args:
        output: The folder. It must be new, empty, or an earlier output.
        formats: One name or several, as `--format` takes them.
        num_shards: By default, chosen from the size of the data.
        max_reject_fraction: Fail if a larger share of the records was rejected.
        overwrite: Replace an earlier output, once every new shard is written.
        shuffle_seed: Shuffle all rows, by this seed.
        megatron_dtype: "uint16", "int32" or "int64". By default it follows the data.
    """

    def __init__(
        self,
        output: PathLike,
        formats: str | Sequence[str],
        *,
        num_shards: int | None = None,
        max_reject_fraction: float = DEFAULT_MAX_REJECT_FRACTION,
        overwrite: bool = False,
        shuffle_seed: int | None = None,
        megatron_dtype: str = "auto",
    ) -> None:
        super().__init__()
        chosen = formats_named(formats, megatron_dtype)
        settings = {
            "format": [format.name for format in chosen],
            "num_shards": num_shards,
            "shuffle": shuffle_seed is not None,
            "seed": shuffle_seed,
        }
        self._overwrite = overwrite
        self._target = Target(
            locate(output),
            chosen,
            anonymous_identity(settings, None),
            num_shards,
            max_reject_fraction,
            shuffle_seed=shuffle_seed,
        )

    def expand(self, chunks: beam.PCollection) -> beam.PCollection:
        taken = vars(chunks.pipeline).setdefault("_beam_jobs_outputs", set())
        if self._target.output in taken:
            raise UsageError(f"two sinks write to {self._target.output}; Flatten their input")
        taken.add(self._target.output)
        with locked(self._target.output):
            finish_interrupted_publish(self._target.output)
            check_may_write(self._target, overwrite=self._overwrite, notify=_LOGGER.warning)
        target = self._target
        if tokenizer := tokenizer_before(chunks):
            tokenizer.save(target.tokenizer, target.scratch)
            identity = anonymous_identity(target.identity["settings"], tokenizer.facts)
            target = replace(target, identity=identity)
        return chunks | StageAndPublish(target)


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
