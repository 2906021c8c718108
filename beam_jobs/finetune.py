"""Context and completion pairs to fine-tuning rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from beam_jobs import option, run
from beam_jobs.options import (
    BackendOption,
    LayoutOptions,
    PairOptions,
    format_option,
    input_option,
    output_option,
    tokenizer_option,
)
from beam_jobs.trainer_options import RecordOptions, trainer_option

if TYPE_CHECKING:
    import apache_beam as beam

_TOKENS_PER_CHUNK = 2**21


@dataclass(frozen=True, kw_only=True)
class Options(PairOptions, LayoutOptions, BackendOption, RecordOptions):
    """Turns context and completion pairs into the rows that LoRA's trainer reads."""

    examples = """\
  beam-jobs finetune --input e2e/train.txt --tokenizer openai-community/gpt2 --add_bos --add_eos
  beam-jobs finetune --input pairs.jsonl --tokenizer openai-community/gpt2 \\
      --max_seq_length 512 --format mindrecord"""
    data = "completions"

    input: Sequence[str] = input_option(
        "records with a context and a completion as text or ids, or raw E2E, DART or WebNLG"
    )
    output: str = output_option("out/finetune")
    format: Sequence[str] = format_option("jsonl")
    trainer: str | None = trainer_option("completions")
    tokenizer: str | None = tokenizer_option(None, "; not needed for input that is ids already")
    add_bos: bool = option(False, "end the context with the BOS id, as LoRA does")
    add_eos: bool = option(False, "end the completion with the EOS id")

    def unused(self) -> Iterator[tuple[str, str]]:
        """Adds `tokenizer_backend` if there is no tokenizer."""
        yield from super().unused()
        if not self.tokenizer:
            yield "tokenizer_backend", "without `tokenizer`"


def pipeline(p: "beam.Pipeline", options: Options) -> "beam.PCollection":
    """Tokenizes the pairs, and pads them if `max_seq_length` is given."""
    from transforms import LayOutPairs, ReadPairs, SplitValidation, TokenizePairs, WriteToShards

    reading = options.reading | options.keywords_of(PairOptions)
    # Padding makes every row full, so a chunk of long rows gets fewer records.
    records_per_chunk = 1 + _TOKENS_PER_CHUNK // max(128, options.max_seq_length or 0)
    backend = options.keywords_of(BackendOption)
    return (
        p
        | ReadPairs(options.input, records_per_chunk=records_per_chunk, **reading)
        | SplitValidation(**options.splitting)
        | TokenizePairs(
            options.tokenizer, add_bos=options.add_bos, add_eos=options.add_eos, **backend
        )
        | LayOutPairs(mode=options.mode, **options.keywords_of(LayoutOptions))
        | WriteToShards(options.output, options.format, **options.sharding)
    )


def afterwards(options: Options, manifest: dict[str, Any]) -> list[str]:
    """Gives the summary's note on rows that have nothing to train."""
    count = manifest["counts"].get("empty_masks")
    if count and options.mode == "eval":
        return [f"Rows with nothing to train on: {count:,}."]
    return []


if __name__ == "__main__":
    run(pipeline, options=Options, afterwards=afterwards)
