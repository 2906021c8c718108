"""Text to token ids, as documents or as rows of one length."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from beam_jobs import option, run
from beam_jobs.cleaning_options import CleaningOptions
from beam_jobs.options import format_option, input_option, output_option, tokenizer_option
from beam_jobs.row_options import TextRowOptions
from trainshards.errors import UsageError

if TYPE_CHECKING:
    import apache_beam as beam

_LARGE_CHUNKS: dict[str, Any] = {"records_per_chunk": 2**18}


@dataclass(frozen=True, kw_only=True)
class Options(CleaningOptions, TextRowOptions):
    """Turns text into token ids, with a row for each document, or packed into rows."""

    examples = """\
  beam-jobs lm_corpus --input web.jsonl.zst --tokenizer openai-community/gpt2
  beam-jobs lm_corpus --input books/ --tokenizer my/tokenizer.json --format megatron
  beam-jobs lm_corpus --input web/ --tokenizer my-model/ --seq_length 4096 --for transformers
  beam-jobs lm_corpus --input tokenized.jsonl          # lines of book, tokens, num_words"""

    input: Sequence[str] = input_option("text, JSON, CSV, Parquet or Arrow, plain or compressed")
    output: str = output_option("out/lm_corpus")
    format: Sequence[str] = format_option("bin")
    tokenizer: str | None = tokenizer_option(None, "; not needed for input that is ids already")
    append_eod: bool | None = option(
        None,
        "end each document with the end-of-document id; =false ends none (default: text gets it, "
        "and input that is ids already stays as it is)",
    )
    eod_id: int | None = option(
        None,
        "the end-of-document id (default: the tokenizer's EOS or SEP)",
        metavar="ID",
        at_least=0,
    )

    @classmethod
    def implied_by(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """Adds `append_eod` wherever documents are joined, padded or rearranged."""
        implied, needs = super().implied_by(given), cls.needs_of(given.get("trainer"))
        fits = given.get("fit", implied.get("fit", "none")) != "none"
        if fits or given.get("fim_rate") or (needs and needs.rows == "documents"):
            implied["append_eod"] = True
        return implied

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fits and not self.append_eod:
            raise UsageError("rows of one length need `append_eod`")
        if self.fim_rate and not self.append_eod:
            raise UsageError("the examples of `fim_rate` need `append_eod`")
        if self.append_eod and self.eod_id is None and not self.tokenizer:
            raise UsageError("`append_eod` needs `tokenizer` or `eod_id`")

    @property
    def adds_eod(self) -> bool:
        """Whether any document may get an EOD. By default only text does, given a tokenizer."""
        return bool(self.tokenizer) if self.append_eod is None else self.append_eod

    def unused(self) -> Iterator[tuple[str, str]]:
        """Adds `eod_id` if no EOD is appended, and the options that need a missing tokenizer."""
        yield from super().unused()
        if not self.adds_eod:
            yield "eod_id", "without `append_eod`"
        if not self.tokenizer:
            for name in ("add_special_tokens", "special_tokens", "tokenizer_backend", "fim_rate"):
                yield name, "without `tokenizer`"


def pipeline(p: "beam.Pipeline", options: Options) -> "beam.PCollection":
    """Reads documents, tokenizes them, and fits them to rows if that is asked for.

    The validation split comes before the packing, so that a document falls wholly on one side.
    """
    from transforms import (
        CountWords,
        FitToSeqLen,
        ReadCorpus,
        Tokenize,
        WriteToShards,
        load_tokenizer,
    )

    tokenizer = load_tokenizer(options.tokenizer, **options.loading) if options.tokenizer else None
    eod_id = tokenizer.eod_id(options.eod_id) if tokenizer and options.adds_eod else options.eod_id
    tokenize = Tokenize(
        tokenizer,
        eod_id=eod_id if options.adds_eod else None,
        keep_ready_ids=options.append_eod is None,
        **(options.tokenizing if tokenizer else {}),
    )
    counts_words = "bin" in options.format and not options.fits  # for its .info file

    # Each chunk costs milliseconds, so short records come in large ones where that changes no row.
    # Cleaning would also take far more memory for them.
    cleaning = list(options.cleaning_steps())
    chunking = {} if options.fits or options.shuffle or cleaning else _LARGE_CHUNKS
    rows = p | ReadCorpus(
        options.input, full_chunks=options.joins_documents, **chunking, **options.reading
    )
    for step in cleaning:
        rows |= step
    rows = options.split_around(rows, [CountWords(), tokenize] if counts_words else [tokenize])
    if options.fits:
        rows |= FitToSeqLen(**options.fitting, eod_id=eod_id)
    settings = {"objective": "causal_lm", "eod_id": eod_id, "append_eod": options.adds_eod}
    return options.laid_out(rows) | WriteToShards(
        options.output, options.format, settings=settings, **options.sharding
    )


if __name__ == "__main__":
    run(pipeline, options=Options)
