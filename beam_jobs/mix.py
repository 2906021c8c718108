"""Several outputs as one, in set shares."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from beam_jobs import option, run
from beam_jobs.options import BlendOptions, ColumnsOption, output_option
from beam_jobs.row_options import RefitOptions
from trainshards.errors import UsageError

if TYPE_CHECKING:
    import apache_beam as beam


@dataclass(frozen=True, kw_only=True)
class Options(BlendOptions, ColumnsOption, RefitOptions):
    """Writes the rows of trainshards.mix as an output, for trainers that only read files."""

    examples = """\
  beam-jobs mix --input out/code out/web --weights 0.3 0.7 --rows 100000
  beam-jobs mix --input out/code out/web --weights 3 7 --tokens 2000000000 --for llmc
  beam-jobs mix --input out/code out/web out/zh --weights 3 6 1 --max_epochs - - 2"""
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
    names: Sequence[str] = option(
        (),
        "a name for each input, for the summary and for its own split validation_NAME",
        metavar="A,B",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.schedule and self.shuffle:
            raise UsageError("`shuffle` would undo `schedule`, and a mixture is shuffled already")
        if self.splits_stages and not self.reads_any_split:
            raise UsageError(
                f"{self.trainer} cannot follow a `schedule`, since it reads one split in its own "
                "order. Make an output for each stage"
            )
        if self.splits_stages and self.validation_fraction:
            raise UsageError("with `schedule`, give `validation_fraction` to the inputs' own jobs")

    @property
    def splits_stages(self) -> bool:
        """Whether each stage needs a split of its own, since the trainer would shuffle them."""
        return bool(self.schedule) and not self.keeps_order


def pipeline(p: "beam.Pipeline", options: Options) -> "beam.PCollection":
    """Writes the mixture's rows as they are, unless a trainer or a length calls for others."""
    from transforms import ReadMixture, SplitValidation, WriteToShards

    rows = p | ReadMixture(
        options.input,
        seed=options.seed,
        splits_stages=options.splits_stages,
        names=options.names,
        longest=options.room,
        columns=options.columns,
        **options.keywords_of(BlendOptions),
        **options.reading,
    )
    rows, settings = options.refitted(rows | SplitValidation(**options.splitting))
    formats = settings["format"]
    return rows | WriteToShards(options.output, formats, settings=settings, **options.sharding)


if __name__ == "__main__":
    run(pipeline, options=Options)
