"""SQuAD questions to the windows that extractive models train on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from beam_jobs import option, run
from beam_jobs.options import (
    DecodingOptions,
    SquadOptions,
    format_option,
    input_option,
    output_option,
    tokenizer_option,
)
from beam_jobs.trainer_options import RecordOptions, trainer_option
from trainshards.errors import UsageError

if TYPE_CHECKING:
    import apache_beam as beam


@dataclass(frozen=True, kw_only=True)
class Options(SquadOptions, DecodingOptions, RecordOptions):
    """Turns SQuAD questions into windows of one length, for extractive models."""

    examples = """\
  beam-jobs squad --input train-v1.1.json --tokenizer google-bert/bert-base-uncased \\
      --max_seq_length 384 --output out/squad-train
  beam-jobs squad --data_dir squad/ --mode dev --version_2_with_negative \\
      --tokenizer FacebookAI/roberta-base --max_seq_length 384 --output out/squad-dev"""
    aliases: ClassVar = {"direct_num_workers": ["threads"], "overwrite": ["overwrite_cache"]}
    data = "questions"

    input: Sequence[str] = input_option(
        "SQuAD 1.1 or 2.0 JSON, its flat JSON Lines or Parquet form, or MRQA", ()
    )
    output: str = output_option("out/squad")
    format: Sequence[str] = format_option("parquet")
    trainer: str | None = trainer_option("questions")
    data_dir: str | None = option(
        None,
        "instead of --input, the folder with MODE-v1.1.json, or with --version_2_with_negative "
        "MODE-v2.0.json",
        metavar="FOLDER",
        effect="unrecorded",
    )
    tokenizer: str = tokenizer_option()
    model_type: str | None = option(
        None,
        "the model type to record for SquadDataset (default: the tokenizer's)",
        metavar="NAME",
        effect="loaders",
    )
    lang_id: int = option(
        0,
        "the language id to record for SquadDataset, for XLM",
        metavar="ID",
        at_least=0,
        effect="loaders",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.input) == bool(self.data_dir):
            raise UsageError("give either `input` or `data_dir`")

    @property
    def paths(self) -> Sequence[str]:
        """The paths of `input`, or the file in `data_dir` that the mode and the version name."""
        name = f"{self.mode}-v{'2.0' if self.version_2_with_negative else '1.1'}.json"
        return [f"{self.data_dir.rstrip('/')}/{name}"] if self.data_dir else self.input


def pipeline(p: "beam.Pipeline", options: Options) -> "beam.PCollection":
    """Turns questions into windows, in a split that is named after the mode."""
    from transforms import ConvertSquadFeatures, ReadSquad, SplitValidation, WriteToShards

    return (
        p
        | ReadSquad(options.paths, split=options.mode, **options.reading)
        | SplitValidation(**options.splitting, splits=[options.mode])
        | ConvertSquadFeatures(options.tokenizer, **options.keywords_of(SquadOptions))
        | WriteToShards(options.output, options.format, **options.sharding)
    )


def afterwards(options: Options, manifest: dict[str, Any]) -> list[str]:
    """Gives the summary's notes on the answers and their windows."""
    counts, lines = manifest["counts"], []
    if count := counts["answers_in_no_window"]:
        lines.append(
            f"Answers that lie whole in no window: {count:,}. "
            "A larger --max_seq_length or a smaller --doc_stride keeps them."
        )
    if (count := counts["impossible_questions"]) and not options.version_2_with_negative:
        lines.append(
            f"Questions without an answer: {count:,}. "
            "Scoring predicts none only with --version_2_with_negative."
        )
    return lines


if __name__ == "__main__":
    run(pipeline, options=Options, afterwards=afterwards)
