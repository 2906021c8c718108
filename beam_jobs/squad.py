"""SQuAD questions to the windows that extractive models train on."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from beam_jobs.cli.flags import add_number_flag, add_tokenizer_flag, whole_number
from beam_jobs.cli.job import Job, Recipe
from beam_jobs.run import run_job
from beam_jobs.squad_score import add_decoding_flags
from trainshards.core.errors import UsageError

_LENGTHS = {
    "max_seq_length": (128, "the length of a row"),
    "doc_stride": (128, "the step between windows"),
    "max_query_length": (64, "questions are cut to this many tokens"),
}


def _add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("rows").add_argument
    add(
        "--mode",
        choices=("train", "dev"),
        default="train",
        help="train (default) writes labels; dev keeps every question, with what decoding needs",
    )
    for name, (default, meaning) in _LENGTHS.items():
        kind = whole_number(1, 2**20)
        add_number_flag(add, name, kind, default, meaning)
    add("--legacy", action="store_true", help="reproduce transformers 4.57, with its faults")
    add("--mindspore_names", action="store_true", help="the columns as MindSpore's BERT reads them")
    add("--data_dir", nargs=1, metavar="FOLDER", help="instead of --input: holds MODE-v1.1.json")
    add_tokenizer_flag(parser)
    add = parser.add_argument_group("recorded for the loaders and for squad_score").add_argument
    add("--model_type", metavar="NAME", help="decides a model's inputs (default: the tokenizer's)")
    add("--lang_id", type=whole_number(0), default=0, metavar="ID", help="for XLM (default: 0)")
    add_decoding_flags(add)


def _recipe(flags: Namespace, _: Path) -> Recipe:
    from trainshards.inputs.joined import SourcesBySplit
    from trainshards.tasks.squad.parser import squad_source
    from transforms import ConvertSquadFeatures

    if bool(flags.input) == bool(flags.data_dir):
        raise UsageError("give either --input or --data_dir")
    name = f"{flags.mode}-v{'2.0' if flags.version_2_with_negative else '1.1'}.json"
    source = squad_source(flags.input or f"{flags.data_dir[0].rstrip('/')}/{name}", flags.limit)
    options = {
        name: getattr(flags, name) for name in (*_LENGTHS, "mode", "legacy", "mindspore_names")
    }
    convert = ConvertSquadFeatures(flags.tokenizer, **options)
    assert convert.tokenizer
    facts = convert.tokenizer.facts
    model_type = flags.model_type or facts["model"].get("model_type", facts["kind"])
    sources = SourcesBySplit({flags.mode: source})
    return Recipe(sources, [convert], convert.tokenizer, settings={"model_type": model_type})


def _advice(manifest: dict[str, Any]) -> list[str]:
    counts, lines = manifest["counts"], []
    if count := counts["answers_in_no_window"]:
        lines.append(
            f"Answers that lie whole in no window: {count:,}. "
            "A larger --max_seq_length or a smaller --doc_stride keeps them."
        )
    if (count := counts["impossible_questions"]) and not manifest["settings"][
        "version_2_with_negative"
    ]:
        lines.append(
            f"Questions without an answer: {count:,}. "
            "Scoring predicts none only with --version_2_with_negative."
        )
    return lines


JOB = Job(
    name="squad",
    description="Turns SQuAD questions into windows of one length, for extractive models.",
    examples="""\
  beam-jobs squad --input train-v1.1.json --tokenizer google-bert/bert-base-uncased \\
      --max_seq_length 384 --output out/squad-train
  beam-jobs squad --data_dir squad/ --mode dev --version_2_with_negative \\
      --tokenizer FacebookAI/roberta-base --max_seq_length 384 --output out/squad-dev""",
    input_help="SQuAD 1.1 or 2.0 JSON, or its flat JSON Lines or Parquet form",
    aliases={"direct_num_workers": "threads", "overwrite": "overwrite_cache"},
    default_format="parquet",
    add_flags=_add_flags,
    recipe=_recipe,
    needs_input=False,
    paths=["data_dir"],
    not_settings=["data_dir"],
    advice=_advice,
)


def main(arguments: Sequence[str] | None = None) -> None:
    run_job(JOB, arguments)


if __name__ == "__main__":
    main()
