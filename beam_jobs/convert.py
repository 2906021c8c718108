"""Rows in any format to any other."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from beam_jobs import JobOptions, option, run
from beam_jobs.options import ColumnsOption, LossMaskOption, input_option, output_option

if TYPE_CHECKING:
    import apache_beam as beam


@dataclass(frozen=True, kw_only=True)
class Options(ColumnsOption, LossMaskOption, JobOptions):
    """Converts a data set from any format that beam-jobs reads to any that it writes."""

    examples = """\
  beam-jobs convert --input out/code --format megatron --output out/code-gpu
  beam-jobs convert --input corpus_text_document --format mindrecord    # a Megatron prefix
  beam-jobs convert --input 'rows/*.parquet' --columns input_ids --format bin --shuffle"""

    input: Sequence[str] = input_option(
        "output folders, or files in any of the formats, told by content"
    )
    output: str = output_option("out/convert")
    float32: bool = option(False, "round 64-bit floats, as TFRecord needs")


def pipeline(p: "beam.Pipeline", options: Options) -> "beam.PCollection":
    """The rows stay as they are, and so do their splits, roles and tokenizer."""
    from transforms import ReadShards, RoundFloats, SplitValidation, WriteToShards

    rows = (
        p
        | ReadShards(
            options.input,
            columns=options.columns,
            keep_loss_mask=options.keep_loss_mask,
            limit=options.limit,
        )
        | SplitValidation(options.validation_fraction, seed=options.seed, splits=None)
    )
    if options.float32:
        rows |= RoundFloats()
    return rows | WriteToShards(options.output, options.format, **options.sharding)


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs the job as a command."""
    run(pipeline, arguments, options=Options)


if __name__ == "__main__":
    main()
