"""Source code, or its token ids in LMDB, to rows of one length."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from beam_jobs.cli.console import notify
from beam_jobs.cli.flags import add_text_flags, add_tokenizer_flags, whole_number
from beam_jobs.cli.job import Job, Recipe
from beam_jobs.run import run_job
from trainshards.core.errors import UsageError

_GPT2, _GPT2_EOD = "openai-community/gpt2", 50256
_JOINING = ("concat", "pack")
_TOKENS_PER_CHUNK = 2**22


def _add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("rows").add_argument
    add(
        "--seq_length",
        type=whole_number(1, 2**24),
        default=2048,
        metavar="N",
        help="the model's context; a row holds N + 1 ids (default: %(default)s)",
    )
    add(
        "--eod_id",
        type=whole_number(0),
        metavar="ID",
        help=f"the end-of-document id, which pads (default: {_GPT2_EOD}, or the tokenizer's)",
    )
    add(
        "--eod_reset",
        type=int,
        choices=(0, 1),
        default=1,
        help="recorded for the loaders: restart positions and attention after each EOD "
        "(default: %(default)s)",
    )
    add(
        "--fit",
        choices=("pad", "window", "concat", "pack"),
        default="pad",
        help="pad (default): cut or pad each document; window: slide over long ones; "
        "concat: join all, and cut full rows; pack: fit whole documents together",
    )
    add(
        "--sliding_stride",
        type=whole_number(1),
        default=200,
        metavar="N",
        help="the step between windows (default: %(default)s)",
    )
    add(
        "--with_labels",
        action="store_true",
        help="write input_ids, attention_mask and labels, for CodeGeeX's GPU trainer",
    )
    add_tokenizer_flags(parser, needed=f"for source code; default: {_GPT2}")
    add_text_flags(parser)
    add = parser.add_argument_group("source code").add_argument
    add("--language", metavar="NAME", help="for the tag line, or none (default: by extension)")
    add("--plain_spaces", action="store_true", help="leave out the tokens for runs of spaces")
    add = parser.add_argument_group("LMDB input").add_argument
    add(
        "--ids_field",
        default="input_ids",
        metavar="NAME",
        help="where records are dicts, the field with the ids (default: %(default)s)",
    )
    add(
        "--keep_loss_mask",
        action="store_true",
        help="also write the mask of (ids, loss_mask) records, padded with 0",
    )


def _recipe(flags: Namespace, scratch: Path) -> Recipe:
    from beam_jobs.sample import SampleSource
    from trainshards.inputs.lmdb.source import LMDBSource, holds_lmdb
    from trainshards.storage.locations import locate

    if flags.input and (
        flags.documents != "auto" or not holds_lmdb(flags.input, exclude=str(locate(flags.output)))
    ):
        return _from_source_code(flags)
    if flags.language:
        raise UsageError("--language is for source code, and the input is token ids")

    def read(paths: Sequence[str | Path]) -> LMDBSource:
        return LMDBSource(
            paths,
            ids_field=flags.ids_field,
            keep_loss_mask=flags.keep_loss_mask,
            limit=flags.limit,
            records_per_chunk=_records_per_chunk(flags),
        )

    if not flags.input:
        notify("No --input was given, so this runs on the small sample that ships with beam-jobs.")
    source = read(flags.input) if flags.input else SampleSource(scratch, read)
    tokenizer = _tokenizer(flags) if flags.tokenizer else None
    usual_id = tokenizer.eod_id(flags.eod_id) if tokenizer else _GPT2_EOD
    eod_id = usual_id if flags.eod_id is None else flags.eod_id
    return Recipe(source, [_fit(flags, eod_id)], tokenizer, settings={"eod_id": eod_id})


def _tokenizer(flags: Namespace) -> Any:
    from trainshards.tokenizer.saved import resolve_tokenizer

    return resolve_tokenizer(flags.tokenizer or _GPT2, whitespace=not flags.plain_spaces)


def _from_source_code(flags: Namespace) -> Recipe:
    from trainshards.inputs.documents import CodeParser
    from trainshards.inputs.languages import tag_for_language
    from trainshards.inputs.records import RecordSource
    from trainshards.tasks.corpus import count_untagged
    from transforms import Tokenize
    from transforms.step import Step

    tag = None if flags.language is None else tag_for_language(flags.language)
    source = RecordSource(
        flags.input,
        CodeParser(flags.text_field, tag),
        documents=flags.documents,
        limit=flags.limit,
        full_chunks=flags.fit in _JOINING,
    )
    tokenizer = _tokenizer(flags)
    eod_id = tokenizer.eod_id(flags.eod_id)
    tokenize = Tokenize(tokenizer, eod_id=eod_id, backend=flags.tokenizer_backend)
    steps = [Step(count_untagged), tokenize, _fit(flags, eod_id)]
    return Recipe(
        source, steps, tokenizer, settings={"eod_id": eod_id, "tokenizer": flags.tokenizer or _GPT2}
    )


def _fit(flags: Namespace, eod_id: int) -> Any:
    from transforms import FitToSeqLen

    return FitToSeqLen(
        flags.seq_length + 1,
        eod_id=eod_id,
        method=flags.fit,
        stride=flags.sliding_stride,
        with_labels=flags.with_labels,
    )


def _records_per_chunk(flags: Namespace) -> int:
    """Rows are joined within a chunk, so a large one wastes less."""
    if flags.fit in _JOINING:
        return 2**16
    return max(1, _TOKENS_PER_CHUNK // max(flags.seq_length + 1, 256))


def _advice(manifest: dict[str, Any]) -> list[str]:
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
    return lines


JOB = Job(
    name="codegeex",
    description="Turns source code, or its token ids in LMDB, into rows of seq_length + 1 ids.",
    examples="""\
  beam-jobs codegeex                      # a small built-in sample
  beam-jobs codegeex --code_data code.lmdb --output out/code
  beam-jobs codegeex --input src/ --fit pack --format mindrecord,megatron
  beam-jobs codegeex --input code.jsonl.gz --text_field code --language python --limit 1000""",
    input_help="LMDB databases, source files, JSON Lines or Parquet",
    aliases={"input": "code_data"},
    default_format="mindrecord",
    add_flags=_add_flags,
    recipe=_recipe,
    needs_input=False,
    advice=_advice,
)


def main(arguments: Sequence[str] | None = None) -> None:
    run_job(JOB, arguments)


if __name__ == "__main__":
    main()
