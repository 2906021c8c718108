"""Text to token ids, a row for each document."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from beam_jobs import JobOptions, option, run
from beam_jobs.options import (
    TOKENIZER_HELP,
    BackendOption,
    TextOptions,
    format_option,
    input_option,
    output_option,
)
from trainshards.errors import UsageError

if TYPE_CHECKING:
    import apache_beam as beam


@dataclass(frozen=True, kw_only=True)
class Options(TextOptions, BackendOption, JobOptions):
    """Turns text into token ids, with a row for each document in column input_ids."""

    examples = """\
  beam-jobs lm_corpus --input web.jsonl.zst --tokenizer openai-community/gpt2 --append_eod
  beam-jobs lm_corpus --input books/ --tokenizer my/tokenizer.json --format megatron
  beam-jobs lm_corpus --input tokenized.jsonl          # lines of book, tokens, num_words"""

    input: Sequence[str] = input_option("JSON Lines, Parquet or text, plain or compressed")
    output: str = output_option("out/lm_corpus")
    format: Sequence[str] = format_option("bin")
    tokenizer: str | None = option(
        None,
        f"{TOKENIZER_HELP}; not needed for input that is ids already",
        metavar="NAME",
        effect="none",
    )
    append_eod: bool = option(False, "end each document with the end-of-document id")
    eod_id: int | None = option(
        None, "that id (default: the tokenizer's EOS or SEP)", metavar="ID", at_least=0
    )
    add_special_tokens: bool = option(
        False, "add what the tokenizer puts around a text, such as [CLS] and [SEP]"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.append_eod and self.eod_id is None and not self.tokenizer:
            raise UsageError("`append_eod` needs `tokenizer` or `eod_id`")

    def unused(self) -> Iterator[tuple[str, str]]:
        """Adds `eod_id` if no EOD is appended, and the options that need a missing tokenizer."""
        yield from super().unused()
        if not self.append_eod:
            yield "eod_id", "without `append_eod`"
        if not self.tokenizer:
            yield from dict.fromkeys(
                ("add_special_tokens", "tokenizer_backend"), "without `tokenizer`"
            ).items()


def pipeline(p: "beam.Pipeline", options: Options) -> "beam.PCollection":
    """Documents to their ids."""
    from transforms import (
        CountWords,
        ReadCorpus,
        SplitValidation,
        Tokenize,
        WriteToShards,
        load_tokenizer,
    )

    tokenizer = load_tokenizer(options.tokenizer) if options.tokenizer else None
    eod_id = (
        tokenizer.eod_id(options.eod_id) if tokenizer and options.append_eod else options.eod_id
    )
    documents = (
        p
        | ReadCorpus(
            options.input,
            text_field=options.text_field,
            documents=options.documents,
            limit=options.limit,
        )
        | SplitValidation(options.validation_fraction, seed=options.seed)
    )
    if "bin" in options.format:
        documents |= CountWords()
    return (
        documents
        | Tokenize(
            tokenizer,
            add_special_tokens=options.add_special_tokens and bool(tokenizer),
            eod_id=eod_id if options.append_eod else None,
            backend=options.tokenizer_backend,
        )
        | WriteToShards(
            options.output,
            options.format,
            settings={"objective": "causal_lm", "eod_id": eod_id},
            **options.sharding,
        )
    )


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs the job as a command."""
    run(pipeline, arguments, options=Options)


if __name__ == "__main__":
    main()
