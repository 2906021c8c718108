"""Rows in any format to any other."""

from collections.abc import Iterator, Sequence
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
    values_of,
)
from beam_jobs.row_options import RowOptions

if TYPE_CHECKING:
    import apache_beam as beam


@dataclass(frozen=True, kw_only=True)
class Options(ColumnsOption, LossMaskOption, FileOptions, RowOptions):
    """Converts a data set from any format that beam-jobs reads to any that it writes."""

    examples = """\
  beam-jobs convert --input out/code --format megatron --output out/code-gpu
  beam-jobs convert --input corpus_text_document --format mindrecord    # a Megatron prefix
  beam-jobs convert --input 'rows/*.parquet' --columns input_ids --format bin --shuffle
  beam-jobs convert --input out/web --seq_length 4096 --for transformers"""

    input: Sequence[str] = input_option("outputs, or shards in any of the formats")
    output: str = output_option("out/convert")
    format: Sequence[str] = format_option(())
    float32: bool = option(False, "round 64-bit floats to 32 bits, as TFRecord needs")
    eod_id: int | None = option(
        None,
        "the id that ends documents and pads rows (default: the input's)",
        metavar="ID",
        at_least=0,
    )

    def unused(self) -> Iterator[tuple[str, str]]:
        """Adds `eod_id` unless rows are fitted or unpacked."""
        yield from super().unused()
        if not (self.fit or (self.needs and self.needs.unpacked_to)):
            yield "eod_id", "without `seq_length`"


def pipeline(p: "beam.Pipeline", options: Options) -> "beam.PCollection":
    """Unless they are fitted, the rows stay as they are, with their splits, roles and tokenizer."""
    from transforms import (
        FitToSeqLen,
        ReadShards,
        RoundFloats,
        SelectColumns,
        SplitValidation,
        Unpack,
        WriteToShards,
    )

    split = SplitValidation(**options.splitting, splits=None)
    columns = options.columns and [*options.columns, *filter(None, [split.split_field])]
    rows = (
        p
        | ReadShards(
            options.input,
            columns=columns,
            keep_loss_mask=options.keep_loss_mask,
            limit=options.limit,
            full_chunks=options.joins_documents,
            whole_documents=bool(options.fit or options.trainer or options.validation_share),
            **values_of(options, FileOptions),
        )
        | split
    )
    if options.columns and split.split_field:
        rows |= SelectColumns(*dict.fromkeys(options.columns))
    if options.fits:
        rows |= Unpack()
    elif options.fit:
        rows |= Unpack("documents", eod_id=options.eod_id, context=options.seq_length)
    elif options.needs and options.needs.unpacked_to:
        rows |= Unpack(options.needs.unpacked_to, eod_id=options.eod_id, context=options.seq_length)
    if options.fits:
        rows |= FitToSeqLen(**options.fitting, eod_id=options.eod_id, column=None)
    if options.float32:
        rows |= RoundFloats()
    settings = {"objective": "causal_lm"} if options.fits else {}
    return rows | WriteToShards(
        options.output, options.format, settings=settings, **options.sharding
    )


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs the job as a command."""
    run(pipeline, arguments, options=Options)


if __name__ == "__main__":
    main()
