"""Conversations to the rows of Fengshen's knowledge-grounded dialog model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from beam_jobs import option, run
from beam_jobs.options import (
    DialogOptions,
    FieldOptions,
    LoadingOptions,
    NewVocabOption,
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
class Options(DialogOptions, LoadingOptions, FieldOptions, NewVocabOption, RecordOptions):
    """Turns conversations into input_ids, token_types, attention_mask and labels."""

    examples = """\
  beam-jobs dialog --input turns.jsonl --tokenizer google-t5/t5-small
  beam-jobs dialog --train_data_path train.jsonl --valid_data_path valid.jsonl \\
      --pretrained_model_path randeng/ --tokenizer_type bert_tokenizer
  beam-jobs dialog --input chats.jsonl --tokenizer google-t5/t5-small --train_split_size 0.995"""
    aliases: ClassVar = {
        "input": ["train_data_path"],
        "tokenizer": ["pretrained_model_path"],
        "direct_num_workers": ["preprocessing_num_workers", "dataset_num_workers"],
    }
    data = "dialogs"

    input: Sequence[str] = input_option(
        "records of context, knowledge and target, or chat logs of messages"
    )
    output: str = output_option("out/dialog")
    format: Sequence[str] = format_option("parquet")
    trainer: str | None = trainer_option("dialogs")
    valid_data_path: Sequence[str] | None = option(
        None, "the input of the validation split", metavar="PATH"
    )
    train_split_size: float | None = option(
        None,
        "the share of the records to train on; the rest goes to the validation split",
        metavar="F",
        at_least=0,
        at_most=1,
        effect="unrecorded",
    )
    tokenizer: str = tokenizer_option()
    tokenizer_type: str = option(
        "t5_tokenizer",
        "t5_tokenizer loads the model's own tokenizer, of any kind; bert_tokenizer reads its "
        "vocab.txt as BERT's",
        choices=("t5_tokenizer", "bert_tokenizer"),
        effect="none",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.train_split_size is not None and (
            self.validation_fraction or not self.train_split_size
        ):
            raise UsageError(
                "`train_split_size` must be above 0, and excludes `validation_fraction`"
            )

    @property
    def validation_share(self) -> float:
        """What `train_split_size` leaves, if that is given, and else `validation_fraction`."""
        if self.train_split_size is None:
            return self.validation_fraction
        return round(1 - self.train_split_size, 12)


def pipeline(p: "beam.Pipeline", options: Options) -> "beam.PCollection":
    """Makes a row of each turn. Validation has its own input, or takes a share of the other."""
    import apache_beam as beam

    from transforms import ReadDialogs, SplitValidation, TokenizeDialog, WriteToShards

    inputs = {"train": options.input, "validation": options.valid_data_path}
    reading = options.reading | options.keywords_of(FieldOptions)
    sources = [
        p | split >> ReadDialogs(paths, max_turns=options.max_seq_length, split=split, **reading)
        for split, paths in inputs.items()
        if paths
    ]
    as_bert = options.tokenizer_type == "bert_tokenizer"
    settings = {"validation_fraction": options.validation_share}
    return (
        (sources | beam.Flatten() if len(sources) > 1 else sources[0])
        | SplitValidation(**options.splitting)
        | TokenizeDialog(options.tokenizer, as_bert=as_bert, **options.keywords_of(DialogOptions))
        | WriteToShards(options.output, options.format, settings=settings, **options.sharding)
    )


def afterwards(options: Options, manifest: dict[str, Any]) -> list[str]:
    """Copies the tokenizer if that is asked for, and gives the summary's note on its size."""
    options.copy_tokenizer()
    size = manifest["tokenizer"]["vocab_size"]
    return [
        f"With its markers the tokenizer has {size:,} ids. The model's embeddings need as many."
    ]


if __name__ == "__main__":
    run(pipeline, options=Options, afterwards=afterwards)
