"""LoRA, which reads one file of pairs, or one stream of tokens."""

from trainshards.catalog.outputs import Output
from trainshards.core.errors import JobError
from trainshards.trainers.base import Needs, Trainer
from trainshards.trainers.checks.files import Files, conversion
from trainshards.trainers.checks.findings import TrainerCheck, as_flags
from trainshards.trainers.checks.rows import TrainingRows
from trainshards.trainers.checks.sequences import names_in
from trainshards.trainers.checks.streams import WITHOUT_PADDING


def check(output: Output) -> TrainerCheck:
    """Pairs go to FT_Dataset, and other rows to BinCorpus."""
    names = set(names_in(output))
    if {"query", "input", "target"} <= names:
        raise JobError("LoRA pads the pairs itself. Run finetune without --max_seq_length.")
    if is_pairs := {"context", "completion"} <= names:
        files = Files.required(output, "LoRA", "jsonl")
    else:
        rows = TrainingRows(output, "LoRA")
        rows.require_no_selection()
        files = Files.required(output, "LoRA", "bin", *rows.only_ids)
    found = TrainerCheck(syntax="sh" if is_pairs else "py")
    for split, flag in (("train", "train_data"), ("validation", "valid_data")):
        if len(shards := files.shards(split)) > 1:
            found.faults.append(
                f"{files.path(shards[0]).parent} has {len(shards)} shards, and LoRA reads one. "
                f"{conversion(output, files.format, '--num_shards', '1')} joins them."
            )
        elif shards and is_pairs:
            found.settings += as_flags({flag: files.path(shards[0])})
        elif shards:
            found.settings.append(f"{split} = BinCorpus({files.prefix(shards[0])!r})")
    if is_pairs and not files.shards("validation"):
        found.settings += as_flags({"valid_data": files.path(files.shards("train")[0])})
        found.warnings.append(
            "LoRA requires --valid_data, and this output has no validation split, so the settings "
            "name the training file. Give another output's file, or set --validation_fraction."
        )
    if not is_pairs:
        found.faults += rows.padding_faults(WITHOUT_PADDING)
        found.joined = None if rows.continue_each_other else rows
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
