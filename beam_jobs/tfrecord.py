"""TFRecord to MindRecord, without TensorFlow."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from beam_jobs import option, run
from beam_jobs.options import (
    ColumnsOption,
    SearchOptions,
    format_option,
    input_option,
    output_option,
)
from beam_jobs.trainer_options import TrainerOptions, trainer_option
from trainshards.errors import UsageError

if TYPE_CHECKING:
    import apache_beam as beam


@dataclass(frozen=True, kw_only=True)
class Options(ColumnsOption, SearchOptions, TrainerOptions):
    """Converts TFRecord files of tf.train.Example, with any schema."""

    examples = """\
  beam-jobs tfrecord --input_tfrecord_dir bert/ --output_mindrecord_dir out/bert
  beam-jobs tfrecord --input bert/ --per_file
  beam-jobs tfrecord --input 'data/*.tfrecord.gz' --columns input_ids,label --format parquet"""
    splits_tails = False
    aliases: ClassVar = {
        "input": ["input_tfrecord_dir"],
        "output": ["output_mindrecord_dir"],
        "direct_num_workers": ["pool_nums"],
    }
    data = "records"

    input: Sequence[str] = input_option("TFRecord files, plain or compressed")
    output: str = output_option("out/tfrecord")
    format: Sequence[str] = format_option("mindrecord")
    trainer: str | None = trainer_option("records")
    per_file: bool = option(
        False,
        "write a shard for each input file, named after it; excludes --num_shards and --shuffle",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.per_file and (self.num_shards or self.shuffle):
            raise UsageError("`per_file` excludes `num_shards` and `shuffle`")


def pipeline(p: "beam.Pipeline", options: Options) -> "beam.PCollection":
    """Each record becomes a row."""
    from transforms import ReadFromTFRecord, SplitValidation, WriteToShards

    return (
        p
        | ReadFromTFRecord(
            options.input, columns=options.columns, per_file=options.per_file, **options.reading
        )
        | SplitValidation(**options.splitting)
        | WriteToShards(options.output, options.format, **options.sharding)
    )


if __name__ == "__main__":
    run(pipeline, options=Options)
