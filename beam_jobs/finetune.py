"""Context and completion pairs to fine-tuning rows."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from beam_jobs.cli.flags import add_number_flag, add_tokenizer_flags, whole_number
from beam_jobs.cli.job import Job, Recipe
from beam_jobs.run import run_job
from trainshards.core.errors import UsageError

_LAYOUT_FLAGS = {
    "max_eval_length": (0, "the room that `query` leaves for generating"),
    "prefix_len": (0, "virtual tokens before the context"),
    "infix_len": (0, "virtual tokens after the context"),
    "prefix_cursor": (1_000_000, "the first virtual id of the prefix"),
    "infix_cursor": (2_000_000, "the first virtual id of the infix"),
}
_TOKENS_PER_CHUNK = 2**21


def _add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("rows").add_argument
    add("--add_bos", action="store_true", help="end the context with the BOS id, as LoRA does")
    add("--add_eos", action="store_true", help="end the completion with the EOS id")
    add(
        "--mode",
        choices=("train", "eval"),
        default="train",
        help="train (default) rejects a pair that leaves nothing to learn; eval keeps it",
    )
    for side in ("context", "completion"):
        add(f"--{side}_field", default=side, metavar="NAME", help="default: %(default)s")
    add_tokenizer_flags(parser, needed="not needed for input that is ids already")
    add = parser.add_argument_group("padded rows, as LoRA's FT_Dataset gives them").add_argument
    add("--max_seq_length", type=whole_number(1, 2**24), metavar="N", help="turns them on")
    add("--joint_lm", action="store_true", help="train on the context too")
    for name, (default, meaning) in _LAYOUT_FLAGS.items():
        kind = whole_number(0, 2**24 if name.endswith(("len", "length")) else 2**62)
        add_number_flag(add, name, kind, default, meaning)


def _recipe(flags: Namespace, _: Path) -> Recipe:
    from trainshards.formats.jsonl import References
    from trainshards.inputs.records import RecordSource
    from trainshards.tasks.finetune.features import PairEncoding, PairLayout, check_completions
    from trainshards.tasks.finetune.parser import PairParser
    from trainshards.tokenizer.saved import resolve_tokenizer
    from transforms.step import Step

    options = {name: getattr(flags, name) for name in (*_LAYOUT_FLAGS, "joint_lm")}
    layout = PairLayout(flags.max_seq_length or 2**62, **options)
    usual = vars(PairLayout(layout.max_seq_length))
    if not flags.max_seq_length and (given := [n for n, v in options.items() if v != usual[n]]):
        raise UsageError(f"--{given[0]} needs --max_seq_length")
    if (flags.add_bos or flags.add_eos) and not flags.tokenizer:
        raise UsageError("--add_bos and --add_eos need --tokenizer")
    source = RecordSource(
        flags.input,
        PairParser(flags.context_field, flags.completion_field, flags.mode == "train"),
        documents="lines",
        limit=flags.limit,
        records_per_chunk=1 + _TOKENS_PER_CHUNK // max(128, flags.max_seq_length or 0),
    )
    tokenizer = resolve_tokenizer(flags.tokenizer) if flags.tokenizer else None
    bos_id = eos_id = None
    if tokenizer and flags.add_bos:
        bos_id = tokenizer.id_of("bos", "eos", "sep", remedy="Leave --add_bos out.")
    if tokenizer and flags.add_eos:
        eos_id = tokenizer.id_of("eos", "sep", remedy="Leave --add_eos out.")
    encode = PairEncoding(tokenizer, bos_id, eos_id, flags.tokenizer_backend)
    finish = layout if flags.max_seq_length else check_completions
    steps = [Step(encode), Step(finish, for_training=flags.mode == "train")]
    return Recipe(source, steps, tokenizer, also_write=[References()] if tokenizer else [])


def _advice(manifest: dict[str, Any]) -> list[str]:
    count = manifest["counts"].get("empty_masks")
    is_kept = count and manifest["settings"]["mode"] == "eval"
    return [f"Rows with nothing to train on: {count:,}."] if is_kept else []


JOB = Job(
    name="finetune",
    description="Turns context and completion pairs into the rows that LoRA's trainer reads.",
    examples="""\
  beam-jobs finetune --input e2e/train.txt --tokenizer openai-community/gpt2 --add_bos --add_eos
  beam-jobs finetune --input pairs.jsonl --tokenizer openai-community/gpt2 \\
      --max_seq_length 512 --format mindrecord""",
    input_help="context/completion JSON Lines of text or ids, or raw E2E, DART or WebNLG",
    default_format="jsonl",
    add_flags=_add_flags,
    recipe=_recipe,
    advice=_advice,
)


def main(arguments: Sequence[str] | None = None) -> None:
    run_job(JOB, arguments)


if __name__ == "__main__":
    main()
