"""Conversations to the rows of Fengshen's knowledge-grounded dialog model."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from beam_jobs.cli.flags import add_number_flag, add_tokenizer_flag, fraction, whole_number
from beam_jobs.cli.job import Job, Recipe
from beam_jobs.run import run_job
from trainshards.core.errors import UsageError

_LENGTHS = {
    "max_seq_length": (512, "the most ids in input_ids"),
    "max_knowledge_length": (128, "the most of those for the knowledge"),
    "max_target_length": (128, "the most ids in labels"),
}
_LOADING = {"train_batchsize": 2, "valid_batchsize": 2, "dataloader_num_workers": 4}


def _add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("rows").add_argument
    for name, (default, meaning) in _LENGTHS.items():
        kind = whole_number(2, 2**20)
        add_number_flag(add, name, kind, default, meaning)
    add(
        "--eos_token_id",
        type=whole_number(0),
        metavar="ID",
        help="default: the model's, else EOS or SEP",
    )
    add("--valid_data_path", nargs="+", metavar="PATH", help="the input of the split `validation`")
    add(
        "--train_split_size",
        type=fraction,
        metavar="F",
        help="the share of the records to train on; the rest is `validation`",
    )
    add = add_tokenizer_flag(parser, "--pretrained_model_path")
    add(
        "--tokenizer_type",
        choices=("t5_tokenizer", "bert_tokenizer"),
        default="t5_tokenizer",
        help="bert_tokenizer reads vocab.txt, whatever the model is; the default goes by the files",
    )
    add(
        "--new_vocab_path", metavar="FOLDER", help="also save the tokenizer, with its markers, here"
    )
    add = parser.add_argument_group("recorded for DialogDataModule").add_argument
    for name, default in _LOADING.items():
        kind = whole_number(int(name.endswith("size")))
        add(f"--{name}", type=kind, default=default, metavar="N", help=f"default: {default}")


def _recipe(flags: Namespace, _: Path) -> Recipe:
    from trainshards.inputs.joined import SourcesBySplit
    from trainshards.ops.validation import VALIDATION
    from trainshards.storage.listing import is_within
    from trainshards.storage.locations import locate
    from trainshards.tasks.dialog.features import MARKERS, DialogLimits, default_eos_id
    from trainshards.tasks.dialog.parser import dialog_source
    from trainshards.tokenizer.saved import resolve_tokenizer
    from transforms import TokenizeDialog

    limits = vars(DialogLimits(*(getattr(flags, name) for name in _LENGTHS)))
    settings = {}
    if flags.train_split_size is not None:
        if flags.validation_fraction or not flags.train_split_size:
            raise UsageError(
                "--train_split_size must be above 0, and excludes --validation_fraction"
            )
        settings["validation_fraction"] = round(1 - flags.train_split_size, 12)
    if flags.new_vocab_path and is_within(
        str(locate(flags.new_vocab_path)), str(locate(flags.output))
    ):
        raise UsageError("--new_vocab_path lies in --output, which has the tokenizer already")
    paths = {"train": flags.input, VALIDATION: flags.valid_data_path}
    source = SourcesBySplit(
        {
            split: dialog_source(p, flags.limit, flags.max_seq_length)
            for split, p in paths.items()
            if p
        }
    )
    as_bert = flags.tokenizer_type == "bert_tokenizer"
    tokenizer = resolve_tokenizer(flags.tokenizer, markers=MARKERS, config=True, as_bert=as_bert)
    eos_id = default_eos_id(tokenizer) if flags.eos_token_id is None else flags.eos_token_id
    tokenize = TokenizeDialog(tokenizer, **limits, eos_token_id=eos_id)
    return Recipe(source, [tokenize], tokenizer, settings | {"eos_token_id": eos_id})


def _save_tokenizer(flags: Namespace) -> None:
    from trainshards.storage.locations import locate
    from trainshards.tokenizer.saved import TOKENIZER_FOLDER, SavedTokenizer

    if flags.new_vocab_path:
        tokenizer = SavedTokenizer.in_folder(locate(flags.output) / TOKENIZER_FOLDER, {})
        tokenizer.save(folder := locate(flags.new_vocab_path), scratch=folder)


def _advice(manifest: dict[str, Any]) -> list[str]:
    size = manifest["tokenizer"]["vocab_size"]
    return [
        f"With its markers the tokenizer has {size:,} ids. The model's embeddings need as many."
    ]


JOB = Job(
    name="dialog",
    description="Turns conversations into input_ids, token_types, attention_mask and labels.",
    examples="""\
  beam-jobs dialog --input turns.jsonl --tokenizer google-t5/t5-small
  beam-jobs dialog --train_data_path train.jsonl --valid_data_path valid.jsonl \\
      --pretrained_model_path randeng/ --tokenizer_type bert_tokenizer
  beam-jobs dialog --input chats.jsonl --tokenizer google-t5/t5-small --train_split_size 0.995""",
    input_help="records of context, knowledge and target, or chat logs of messages",
    aliases={
        "input": "train_data_path",
        "direct_num_workers": "preprocessing_num_workers dataset_num_workers",
    },
    default_format="parquet",
    add_flags=_add_flags,
    recipe=_recipe,
    paths=["valid_data_path"],
    not_settings=["new_vocab_path", "train_split_size"],
    advice=_advice,
    afterwards=_save_tokenizer,
)


def main(arguments: Sequence[str] | None = None) -> None:
    run_job(JOB, arguments)


if __name__ == "__main__":
    main()
