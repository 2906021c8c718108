"""Several outputs as one, in set shares."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from beam_jobs import option, run
from beam_jobs.options import ColumnsOption, output_option
from beam_jobs.row_options import RefitOptions

if TYPE_CHECKING:
    import apache_beam as beam


@dataclass(frozen=True, kw_only=True)
class Options(ColumnsOption, RefitOptions):
    """Writes the rows of trainshards.mix as an output, for trainers that only read files."""

    examples = """\
  beam-jobs mix --input out/code out/web --weights 0.3 0.7 --rows 100000
  beam-jobs mix --input out/code out/web --weights 3 7 --tokens 2000000000 --for llmc"""
    usual_format = ("parquet",)
    is_seeded = True
    splits_tails = False

    input: Sequence[str] = option(help="the outputs to mix", metavar="PATH", effect="unrecorded")
    output: str = output_option("out/mix")
    format: Sequence[str] = option(
        (),
        "the formats to write, separated by commas (default: the trainer's, or parquet)",
        metavar="NAME",
    )
    weights: Sequence[float] = option(help="each input's share", metavar="W")
    shares_of: str | None = option(
        None,
        "what the weights are shares of (default: tokens for documents, records for conversations, "
        "and otherwise rows)",
        choices=("tokens", "records", "rows"),
    )
    rows: int | None = option(
        None, "the number of rows to take (default: enough to read every input whole)", at_least=1
    )
    tokens: int | None = option(
        None, "write as many rows as hold N tokens without padding, instead of --rows", at_least=1
    )


def pipeline(p: "beam.Pipeline", options: Options) -> "beam.PCollection":
    """Writes the mixture's rows as they are, unless a trainer or a length calls for others."""
    from transforms import ReadMixture, SplitValidation, WriteToShards

    rows = p | ReadMixture(
        options.input,
        options.weights,
        shares_of=options.shares_of,
        seed=options.seed,
        rows=options.rows,
        tokens=options.tokens,
        columns=options.columns,
        **options.reading,
    )
    rows, settings = options.refitted(rows | SplitValidation(**options.splitting))
    formats = settings["format"]
    return rows | WriteToShards(options.output, formats, settings=settings, **options.sharding)


if __name__ == "__main__":
    run(pipeline, options=Options)
