"""LoRA, which reads one file of pairs, or one stream of tokens."""

from trainshards.catalog.outputs import Output
from trainshards.core.errors import JobError
from trainshards.trainers.base import Needs, Trainer
from trainshards.trainers.checks.findings import TrainerCheck, as_flags
from trainshards.trainers.checks.output import CheckedOutput, Files
from trainshards.trainers.checks.rows import TrainingRows

_SPLITS = ("train", "validation")


def check(output: Output) -> TrainerCheck:
    """Gives the flags that lead FT_Dataset to pairs, or else the lines that open a BinCorpus."""
    rows = CheckedOutput(output, "LoRA", "lora")
    if {"query", "input", "target"} <= set(rows.names):
        raise JobError("LoRA pads the pairs itself. Run finetune without --max_seq_length.")
    if {"context", "completion"} <= set(rows.names):
        files = rows.files("jsonl")
        found = _for_pairs(files)
    else:
        files, found = TrainingRows(output, "LoRA", "lora").as_running_text("bin")
        for split in _SPLITS:
            if len(prefixes := files.prefixes(split)) == 1:
                found.settings.append(f"{split} = BinCorpus({prefixes[0]!r})")
    several = [
        f"{files.folder(split)} has {len(files.shards(split))} shards, and LoRA reads one. "
        f"{rows.conversion(files.format, '--num_shards', '1')} joins them."
        for split in _SPLITS
        if len(files.shards(split)) > 1
    ]
    found.faults = several + found.faults
    return found


def _for_pairs(files: Files) -> TrainerCheck:
    train, validation = map(files.paths, _SPLITS)
    flags = {"train_data": train[0], "valid_data": (validation or train)[0]}
    found = TrainerCheck(as_flags(flags), syntax="sh")
    if not validation:
        found.warnings.append(
            "LoRA requires --valid_data, and this output has no validation split, so the settings "
            "name the training file. Give another output's file, or set --validation_fraction."
        )
    return found


TRAINER = Trainer(
    name="lora",
    title="LoRA's GPT-2",
    takes={
        "documents": Needs("bin", "stream", reads_one_shard=True),
        "completions": Needs("jsonl", reads_one_shard=True),
    },
    check=check,
)
