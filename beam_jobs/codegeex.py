"""Source code, or its token ids in LMDB, to rows of one length."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

from beam_jobs import option, run
from beam_jobs.cleaning_options import CleaningOptions
from beam_jobs.options import (
    LMDBOptions,
    SearchOptions,
    fit_option,
    format_option,
    input_option,
    output_option,
    tokenizer_option,
)
from beam_jobs.row_options import TextRowOptions
from trainshards.errors import UsageError

if TYPE_CHECKING:
    import apache_beam as beam

_GPT2, _GPT2_EOD = "openai-community/gpt2", 50256
_TOKENS_PER_CHUNK = 2**22


@dataclass(frozen=True, kw_only=True)
class Options(CleaningOptions, LMDBOptions, TextRowOptions):
    """Turns source code, or its token ids in LMDB, into rows of seq_length + 1 ids."""

    examples = """\
  beam-jobs codegeex                      # a small built-in sample
  beam-jobs codegeex --code_data code.lmdb --output out/code
  beam-jobs codegeex --input src/ --format mindrecord,megatron
  beam-jobs codegeex --input code.jsonl.gz --text_field code --language python --limit 1000"""
    aliases: ClassVar = {"input": ["code_data"]}

    input: Sequence[str] = input_option("LMDB databases, source files, JSON Lines or Parquet", ())
    output: str = output_option("out/codegeex")
    format: Sequence[str] = format_option("mindrecord")
    seq_length: int = option(
        2048, "the model's context length; a row holds N + 1 ids", at_least=1, at_most=2**24
    )
    fit: str | None = fit_option(None, " (default: pack for source code, and pad for LMDB)")
    with_seq_lengths: bool = option(False, "add seq_lengths, the length of each sequence in a row")
    eod_id: int | None = option(
        None,
        f"the end-of-document id, which also pads (default: {_GPT2_EOD}, or the tokenizer's)",
        metavar="ID",
        at_least=0,
    )
    eod_reset: int = option(
        1,
        "recorded for the loaders: restart positions and attention after each EOD",
        choices=(0, 1),
        effect="loaders",
    )
    tokenizer: str | None = tokenizer_option(None, f" (default for source code: {_GPT2})")
    language: str | None = option(
        None,
        "the language for the tag line, or none (default: by the file's extension)",
        metavar="NAME",
    )
    plain_spaces: bool = option(False, "do not add CodeGeeX's tokens for runs of spaces")

    @classmethod
    def implied_by(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """Leaves `fit` to the pipeline, since its default depends on the kind of input."""
        return {name: value for name, value in super().implied_by(given).items() if name != "fit"}

    @property
    def fits(self) -> bool:
        """Whether documents are fitted to a length, as they are here by default."""
        return (self.fit or self.default_fit(vars(self))) != "none"

    @property
    def keeps_seq_lengths(self) -> bool:
        """Whether rows get `seq_lengths`: only on request, or for a trainer that needs them."""
        return self.with_seq_lengths or bool(self.needs and self.needs.rows == "packed")

    @functools.cached_property
    def reads_code(self) -> bool:
        """Whether the input is source code, and not its ids in LMDB. This lists the input."""
        from transforms import ReadFromLMDB

        if not self.input:  # the built-in sample
            return False
        return self.documents != "auto" or not ReadFromLMDB.finds_databases(
            self.input, self.output, **self.keywords_of(SearchOptions)
        )

    def unused(self) -> Iterator[tuple[str, str]]:
        """Adds the options for LMDB if the input is source code, and the reverse."""
        yield from super().unused()
        if self.reads_code:
            yield "ids_field", "on source code"
            yield "keep_loss_mask", "on source code"
            return
        of_tokenizing = ("tokenizer_backend", "fim_rate", "add_special_tokens", "special_tokens")
        for name in ("text_field", "encoding", *of_tokenizing):
            yield name, "on LMDB"
        if not self.tokenizer:
            yield "plain_spaces", "on LMDB without `tokenizer`"


def pipeline(p: "beam.Pipeline", options: Options) -> "beam.PCollection":
    """Reads ids from LMDB, or tags and tokenizes source code, and fits the ids to rows."""
    from beam_jobs.sample import ReadSample
    from transforms import (
        AddLanguageTag,
        FitToSeqLen,
        ReadDocuments,
        ReadFromLMDB,
        Tokenize,
        WriteToShards,
        load_tokenizer,
    )

    reads_code = options.reads_code  # asked first, since `replace` forgets the cached answer
    # From LMDB, the default rows are the padded ones of CodeGeeX's own converter.
    fit = options.fit or options.default_fit(vars(options), may_pad=not reads_code)
    options = replace(options, fit=fit, fim_rate=options.fim_rate if reads_code else 0.0)
    name = options.tokenizer or (_GPT2 if reads_code else None)
    loading: dict[str, Any] = options.loading | {"whitespace_tokens": not options.plain_spaces}
    tokenizer = load_tokenizer(name, **loading) if name else None
    eod_id = tokenizer.eod_id(options.eod_id) if tokenizer else options.eod_id
    if eod_id is None:
        eod_id = _GPT2_EOD

    if reads_code:
        rows = p | ReadDocuments(
            options.input, full_chunks=options.joins_documents, source_code=True, **options.reading
        )
        rows = options.cleaned(rows)
        tokenize = Tokenize(tokenizer, eod_id=eod_id, **options.tokenizing)
        steps = [AddLanguageTag(options.language), tokenize]
    elif options.language:
        raise UsageError("`language` is for source code, and the input is token ids")
    elif any(options.cleaning_steps()):
        raise UsageError("cleaning needs text, and the input is token ids")
    else:
        read = functools.partial(ReadFromLMDB, options.input) if options.input else ReadSample
        rows = p | read(
            limit=options.limit,
            keep=options.keep,
            records_per_chunk=_records_per_chunk(options),
            **options.keywords_of(LMDBOptions, SearchOptions),
        )
        steps = []
    rows = options.split_around(rows, steps) | FitToSeqLen(**options.fitting, eod_id=eod_id)
    settings = {"objective": "causal_lm", "tokenizer": name, "fit": fit}
    return options.laid_out(rows) | WriteToShards(
        options.output, options.format, tokenizer=tokenizer, settings=settings, **options.sharding
    )


def _records_per_chunk(options: Options) -> int:
    """Packing wants many records at once. Padding makes each a full row, so it gets fewer."""
    if options.joins_documents:
        return 2**16
    return max(1, _TOKENS_PER_CHUNK // max(options.seq_length + 1, 256))


def afterwards(options: Options, manifest: dict[str, Any]) -> list[str]:
    """Gives the summary's notes: on tokens lost to `--fit pad`, on tags, and on added tokens."""
    counts, lines = manifest["counts"], []
    kept, cut, padded = (counts[f"tokens_{name}"] for name in ("kept", "cut", "padded"))
    if manifest["settings"]["fit"] == "pad":
        if cut > 0.05 * (kept + cut):
            lines.append(
                f"--fit pad cut off {cut / (kept + cut):.0%} of the tokens. --fit pack loses none."
            )
        if padded > 0.25 * (kept + padded):
            share = padded / (kept + padded)
            lines.append(f"{share:.0%} of the output is padding. --fit pack fills the rows.")
    if untagged := counts.get("untagged"):
        lines.append(f"Documents with no language tag: {untagged:,}. --language gives one.")
    if manifest["tokenizer"] and not options.plain_spaces:
        size = manifest["tokenizer"]["vocab_size"]
        lines.append(
            f"With CodeGeeX's extra tokens the tokenizer has {size:,} ids. "
            "The model's embeddings need as many. --plain_spaces adds none."
        )
    return lines


if __name__ == "__main__":
    run(pipeline, options=Options, afterwards=afterwards)
