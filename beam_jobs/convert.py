"""Rows in any format to any other."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path

from beam_jobs.cli.flags import add_columns_flag
from beam_jobs.cli.job import Job, Recipe
from beam_jobs.run import run_job


def _add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("rows").add_argument
    add_columns_flag(add)
    add("--float32", action="store_true", help="round 64-bit floats, as TFRecord needs")
    add("--keep_loss_mask", action="store_true", help="also read the mask of LMDB's (ids, mask)")


def _recipe(flags: Namespace, _: Path) -> Recipe:
    from trainshards.inputs.stored.source import StoredSource
    from trainshards.ops.columns import with_float32, with_plain_names
    from trainshards.storage.locations import locate
    from trainshards.tasks.convert import shared_origin
    from transforms.step import Step

    source = StoredSource(
        flags.input,
        exclude=str(locate(flags.output)),
        columns=flags.columns,
        keep_loss_mask=flags.keep_loss_mask,
        limit=flags.limit,
    )
    origin, tokenizer = shared_origin(source.outputs)
    if not source.is_all_ours:
        origin, tokenizer = None, None
    steps = [Step(with_plain_names)] if "mindrecord" in flags.format else []
    steps += [Step(with_float32)] * flags.float32
    return Recipe(source, steps, tokenizer, settings={"converted_from": origin})


JOB = Job(
    name="convert",
    description="Converts a data set from any format that beam-jobs reads to any that it writes.",
    examples="""\
  beam-jobs convert --input out/code --format megatron --output out/code-gpu
  beam-jobs convert --input corpus_text_document --format mindrecord    # a Megatron prefix
  beam-jobs convert --input 'rows/*.parquet' --columns input_ids --format bin --shuffle""",
    input_help="output folders, or files in any of the formats, told by content",
    default_format=None,
    add_flags=_add_flags,
    recipe=_recipe,
)


def main(arguments: Sequence[str] | None = None) -> None:
    run_job(JOB, arguments)


if __name__ == "__main__":
    main()
