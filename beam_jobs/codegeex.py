"""Source code, or its token ids in LMDB, to rows of one length."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

from beam_jobs import option, run
from beam_jobs.options import (
    TOKENIZER_HELP,
    BackendOption,
    FileOptions,
    LMDBOptions,
    SearchOptions,
    TextOptions,
    TokenOptions,
    format_option,
    input_option,
    output_option,
    values_of,
)
from beam_jobs.row_options import TextRowOptions
from trainshards.errors import UsageError
from trainshards.ops.options import fit_option

if TYPE_CHECKING:
    import apache_beam as beam

_GPT2, _GPT2_EOD = "openai-community/gpt2", 50256
_TOKENS_PER_CHUNK = 2**22


@dataclass(frozen=True, kw_only=True)
class Options(TextOptions, BackendOption, LMDBOptions, FileOptions, TextRowOptions):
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
    tokenizer: str | None = option(
        None,
        f"{TOKENIZER_HELP} (default for source code: {_GPT2})",
        metavar="NAME",
        effect="none",
    )
    language: str | None = option(
        None,
        "the language for the tag line, or none (default: by the file's extension)",
        metavar="NAME",
    )
    plain_spaces: bool = option(False, "do not add CodeGeeX's tokens for runs of spaces")

    @classmethod
    def implied_by(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """Only CodeGeeX's own trainers get the padded rows of its script."""
        implied, needs = super().implied_by(given), cls.needs_of(given.get("trainer"))
        implied.pop("fit", None)
        if needs and needs.rows != "fixed" and not given.get("with_labels"):
            implied["fit"] = "none" if needs.cuts_its_own_samples else "pack"
        elif needs and needs.trains_on_padding:
            implied["fit"] = cls.usual_fit(given)
        return implied

    @property
    def keeps_seq_lengths(self) -> bool:
        """Only on request, or for a trainer that needs them."""
        return self.with_seq_lengths or bool(self.needs and self.needs.rows == "packed")

    @property
    def fits(self) -> bool:
        """Whether rows are anything but documents, which they are only on request."""
        return self.fit != "none"

    @functools.cached_property
    def reads_code(self) -> bool:
        """Whether the input is source code, and not its ids in LMDB."""
        from trainshards.inputs.lmdb.source import holds_lmdb
        from trainshards.inputs.options import globs_of

        globs = globs_of(self.include, self.exclude)
        return bool(self.input) and (
            self.documents != "auto" or not holds_lmdb(self.input, self.output, globs)
        )

    def unused(self) -> Iterator[tuple[str, str]]:
        """Adds the options for LMDB if the input is source code, and the reverse."""
        yield from super().unused()
        if self.reads_code:
            yield from dict.fromkeys(("ids_field", "keep_loss_mask"), "on source code").items()
        else:
            yield from dict.fromkeys(
                (
                    "text_field",
                    "encoding",
                    "tokenizer_backend",
                    "fim_rate",
                    "add_special_tokens",
                    "special_tokens",
                ),
                "on LMDB",
            ).items()
            if not self.tokenizer:
                yield "plain_spaces", "on LMDB without `tokenizer`"


def pipeline(p: "beam.Pipeline", options: Options) -> "beam.PCollection":
    """Documents of ids, from LMDB or from code, fitted to rows of one length."""
    from transforms import (
        AddLanguageTag,
        FitToSeqLen,
        LayOutText,
        ReadDocuments,
        ReadFromLMDB,
        SplitValidation,
        Tokenize,
        WriteToShards,
        load_tokenizer,
    )

    reads_code = options.reads_code  # it lists the input, and `replace` would forget the answer
    if options.fit is None:  # from LMDB, the rows are those of CodeGeeX's converter
        options = replace(options, fit="pack" if reads_code else "pad")
    name = options.tokenizer or (_GPT2 if reads_code else None)
    extras: dict[str, Any] = {
        "whitespace_tokens": not options.plain_spaces,
        "fim_tokens": bool(options.fim_rate) and reads_code,
    }
    tokenizer = load_tokenizer(name, **extras, **values_of(options, TokenOptions)) if name else None
    eod_id = tokenizer.eod_id(options.eod_id) if tokenizer else options.eod_id
    if eod_id is None:
        eod_id = _GPT2_EOD

    split, cuts_tails = SplitValidation(**options.splitting), options.split_by == "tail"

    if reads_code:
        documents = p | ReadDocuments(
            options.input,
            text_field=options.text_field,
            documents=options.documents,
            limit=options.limit,
            keep=options.keep,
            full_chunks=options.joins_documents,
            source_code=True,
            **values_of(options, FileOptions),
        )
    elif options.language:
        raise UsageError("`language` is for source code, and the input is token ids")
    else:
        from beam_jobs.sample import ReadSample

        read = functools.partial(ReadFromLMDB, options.input) if options.input else ReadSample
        documents = p | read(
            ids_field=options.ids_field,
            keep_loss_mask=options.keep_loss_mask,
            limit=options.limit,
            keep=options.keep,
            records_per_chunk=_records_per_chunk(options),
            **values_of(options, SearchOptions),
        )
    if not cuts_tails:  # before the tag line, which comes from the file's name
        documents |= split
    if reads_code:
        documents |= AddLanguageTag(options.language)
        documents |= Tokenize(
            tokenizer, eod_id=eod_id, backend=options.tokenizer_backend, **options.tokenizing
        )
    if cuts_tails:
        documents |= split
    rows = documents | FitToSeqLen(**options.fitting, eod_id=eod_id)
    if options.text_layout:
        rows |= LayOutText(**options.text_layout)
    return rows | WriteToShards(
        options.output,
        options.format,
        tokenizer=tokenizer,
        settings={"objective": "causal_lm", "tokenizer": name, "fit": options.fit},
        **options.sharding,
    )


def _records_per_chunk(options: Options) -> int:
    if options.joins_documents:
        return 2**16
    return max(1, _TOKENS_PER_CHUNK // max(options.seq_length + 1, 256))


def _advice(options: Options, manifest: dict[str, Any]) -> list[str]:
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


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs the job as a command."""
    run(pipeline, arguments, options=Options, afterwards=_advice)


if __name__ == "__main__":
    main()
