"""Text to token ids, a row for each document."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path

from beam_jobs.cli.flags import add_text_flags, add_tokenizer_flags, whole_number
from beam_jobs.cli.job import Job, Recipe
from beam_jobs.run import run_job
from trainshards.core.errors import UsageError


def _add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("rows").add_argument
    add("--append_eod", action="store_true", help="end each document with the end-of-document id")
    add("--eod_id", type=whole_number(0), metavar="ID", help="default: the tokenizer's EOS or SEP")
    add(
        "--add_special_tokens",
        action="store_true",
        help="add what the tokenizer puts around a text, such as [CLS] and [SEP]",
    )
    add_tokenizer_flags(parser, needed="not needed for input that is tokenized already")
    add_text_flags(parser)


def _recipe(flags: Namespace, _: Path) -> Recipe:
    from trainshards.inputs.documents import CorpusParser
    from trainshards.inputs.records import RecordSource
    from trainshards.tasks.corpus import count_words, drop_auxiliary
    from trainshards.tokenizer.saved import resolve_tokenizer
    from transforms import Tokenize
    from transforms.step import Step

    if flags.append_eod and flags.eod_id is None and not flags.tokenizer:
        raise UsageError("--append_eod needs --tokenizer or --eod_id")
    parser = CorpusParser(flags.text_field)
    source = RecordSource(flags.input, parser, documents=flags.documents, limit=flags.limit)
    tokenizer = resolve_tokenizer(flags.tokenizer) if flags.tokenizer else None
    eod_id = tokenizer.eod_id(flags.eod_id) if tokenizer and flags.append_eod else flags.eod_id
    tokenize = Tokenize(
        tokenizer,
        add_special_tokens=flags.add_special_tokens,
        eod_id=eod_id if flags.append_eod else None,
        backend=flags.tokenizer_backend,
    )
    steps = [Step(count_words if "bin" in flags.format else drop_auxiliary), tokenize]
    return Recipe(source, steps, tokenizer, settings={"eod_id": eod_id})


JOB = Job(
    name="lm_corpus",
    description="Turns text into token ids, with a row for each document in column input_ids.",
    examples="""\
  beam-jobs lm_corpus --input web.jsonl.zst --tokenizer openai-community/gpt2 --append_eod
  beam-jobs lm_corpus --input books/ --tokenizer my/tokenizer.json --format megatron
  beam-jobs lm_corpus --input tokenized.jsonl          # lines of book, tokens, num_words""",
    input_help="JSON Lines, Parquet or text, plain or compressed",
    default_format="bin",
    add_flags=_add_flags,
    recipe=_recipe,
)


def main(arguments: Sequence[str] | None = None) -> None:
    run_job(JOB, arguments)


if __name__ == "__main__":
    main()
