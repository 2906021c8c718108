"""TFRecord to MindRecord, without TensorFlow."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path

from beam_jobs.cli.flags import add_columns_flag
from beam_jobs.cli.job import Job, Recipe
from beam_jobs.run import run_job
from trainshards.core.errors import UsageError


def _add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("rows").add_argument
    add_columns_flag(add)
    add("--per_file", action="store_true", help="write a shard for each file, named after it")


def _recipe(flags: Namespace, _: Path) -> Recipe:
    from trainshards.inputs.tfrecord import TFRecordSource
    from trainshards.ops.columns import with_plain_names
    from transforms.step import Step

    if flags.per_file and (flags.num_shards or flags.shuffle):
        raise UsageError("--per_file excludes --num_shards and --shuffle")
    source = TFRecordSource(
        flags.input, columns=flags.columns, limit=flags.limit, per_file=flags.per_file
    )
    return Recipe(source, [Step(with_plain_names)] if "mindrecord" in flags.format else [])


JOB = Job(
    name="tfrecord",
    description="Converts TFRecord files of tf.train.Example, with any schema.",
    examples="""\
  beam-jobs tfrecord --input_tfrecord_dir bert/ --output_mindrecord_dir out/bert
  beam-jobs tfrecord --input bert/ --per_file
  beam-jobs tfrecord --input 'data/*.tfrecord.gz' --columns input_ids,label --format parquet""",
    input_help="TFRecord files, plain or compressed",
    aliases={
        "input": "input_tfrecord_dir",
        "output": "output_mindrecord_dir",
        "direct_num_workers": "pool_nums",
    },
    default_format="mindrecord",
    add_flags=_add_flags,
    recipe=_recipe,
)


def main(arguments: Sequence[str] | None = None) -> None:
    run_job(JOB, arguments)


if __name__ == "__main__":
    main()
