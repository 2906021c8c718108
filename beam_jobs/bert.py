"""Raw text to BERT's pre-training features, as its create_pretraining_data.py makes them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from beam_jobs import option, run
from beam_jobs.options import BertOptions, format_option, input_option, output_option
from beam_jobs.trainer_options import RecordOptions, trainer_option
from trainshards.errors import UsageError

if TYPE_CHECKING:
    import apache_beam as beam


@dataclass(frozen=True, kw_only=True)
class Options(BertOptions, RecordOptions):
    """Turns raw text into masked sentence pairs, with BERT's seven pre-training features."""

    examples = """\
  beam-jobs bert --input wiki/ --tokenizer google-bert/bert-base-uncased --do_whole_word_mask
  beam-jobs bert --input_file=a.txt,b.txt --output_file=out/bert --vocab_file=cased/vocab.txt \\
      --do_lower_case=False --max_seq_length=512 --max_predictions_per_seq=80 --format=tfrecord"""
    is_seeded = True
    aliases: ClassVar = {
        "input": ["input_file"],
        "output": ["output_file"],
        "tokenizer": ["vocab_file"],
        "seed": ["random_seed"],
    }
    data = "records"

    input: Sequence[str] = input_option(
        "text with a sentence to a line and a blank line between documents, or records of text"
    )
    output: str = output_option("out/bert")
    format: Sequence[str] = format_option("mindrecord")
    trainer: str | None = trainer_option("records")
    shuffle: bool = option(True, "shuffle all rows; --shuffle=false keeps the order of the text")
    seed: int = option(  # with the default of BERT's script
        12345, "the seed of the pairs, the masks, the shuffle and the validation split", at_least=0
    )
    tokenizer: str = option(
        help="the tokenizer, as a vocab.txt, or a BERT model's hub name, folder or tokenizer.json",
        metavar="NAME",
        effect="none",
    )
    text_field: str = option("text", "the field of a record that holds the text", metavar="NAME")

    def __post_init__(self) -> None:
        super().__post_init__()
        # BERT's script takes the names of its output files here.
        folder, name = os.path.split(self.output.rstrip("/"))
        if "," in name or ("," in folder and not os.path.isdir(folder)):
            raise UsageError("`output` is one folder, in which `num_shards` sets how many files")
        if name.endswith((".tfrecord", ".tfrecords")) and "tfrecord" not in self.format:
            raise UsageError("`output` is named like TFRecord, which needs `format=tfrecord`")

    @property
    def input_paths(self) -> list[str]:
        """The input, split at commas as BERT's script does. A path that exists is not split."""
        lists = ([word] if os.path.exists(word) else word.split(",") for word in self.input)
        return [path for paths in lists for path in paths if path]


def pipeline(p: "beam.Pipeline", options: Options) -> "beam.PCollection":
    """Makes masked pairs of sentences. The split comes first, so no row has text of both sides."""
    from transforms import MakeBertFeatures, ReadBertCorpus, SplitValidation, WriteToShards

    return (
        p
        | ReadBertCorpus(options.input_paths, text_field=options.text_field, **options.reading)
        | SplitValidation(**options.splitting)
        | MakeBertFeatures(options.tokenizer, seed=options.seed, **options.keywords_of(BertOptions))
        | WriteToShards(options.output, options.format, **options.sharding)
    )


if __name__ == "__main__":
    run(pipeline, options=Options)
