"""Rows in any format to any other."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from beam_jobs import option, run
from beam_jobs.options import (
    ColumnsOption,
    FileOptions,
    LossMaskOption,
    format_option,
    input_option,
    output_option,
)
from beam_jobs.row_options import RefitOptions

if TYPE_CHECKING:
    import apache_beam as beam


@dataclass(frozen=True, kw_only=True)
class Options(ColumnsOption, LossMaskOption, FileOptions, RefitOptions):
    """Converts a data set from any format that beam-jobs reads to any that it writes."""

    examples = """\
  beam-jobs convert --input out/code --format megatron --output out/code-gpu
  beam-jobs convert --input corpus_text_document --format mindrecord    # a Megatron prefix
  beam-jobs convert --input 'rows/*.parquet' --columns input_ids --format bin --shuffle
  beam-jobs convert --input out/web --seq_length 4096 --for transformers
  beam-jobs convert --input out/chat --max_length 4096 --fit pack --for mindspeed"""

    input: Sequence[str] = input_option("outputs, or shards in any of the formats")
    output: str = output_option("out/convert")
    format: Sequence[str] = format_option(())
    float32: bool = option(False, "round 64-bit floats to 32 bits, as TFRecord needs")


def pipeline(p: "beam.Pipeline", options: Options) -> "beam.PCollection":
    """Copies the rows with their splits, roles and tokenizer, and fits them anew on request."""
    from transforms import ReadShards, RoundFloats, SelectColumns, SplitValidation, WriteToShards

    split = SplitValidation(**options.splitting, splits=None)
    # The field to split by is read even if --columns lacks it, and is dropped after the split.
    columns = options.columns
    if columns and split.split_field:
        columns = [*columns, split.split_field]
    rows = p | ReadShards(
        options.input,
        columns=columns,
        keep_loss_mask=options.keep_loss_mask,
        full_chunks=options.packs,
        whole_documents=bool(options.refits or options.validation_share),
        **options.reading,
    )
    rows |= split
    if options.columns and split.split_field:
        rows |= SelectColumns(*dict.fromkeys([*options.columns, *options.keep]))
    rows, settings = options.refitted(rows)
    if options.float32:
        rows |= RoundFloats()
    formats = settings["format"]
    return rows | WriteToShards(options.output, formats, settings=settings, **options.sharding)


if __name__ == "__main__":
    run(pipeline, options=Options)
