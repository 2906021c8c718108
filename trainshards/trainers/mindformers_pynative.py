"""MindFormers' trainer for `--mode 1`, which reads the current models' rows by other keys."""

from functools import partial

from trainshards.catalog.outputs import Output
from trainshards.trainers import mindformers
from trainshards.trainers.base import Needs, Trainer
from trainshards.trainers.checks.findings import TrainerCheck, as_yaml
from trainshards.trainers.checks.rows import TrainingRows


def check(output: Output, is_fresh: bool = False) -> TrainerCheck:
    """Gives the YAML. Any batch size will do, as this trainer offsets packed rows' ends itself."""
    loader = mindformers.shifted_loader(TrainingRows(output, "MindFormers", TRAINER.name), is_fresh)
    section = {
        "dataset_files" if key == "dataset_dir" else key: value
        for key, value in loader.config.items()
    }
    config = {
        "model": {"seq_length": loader.seq_length, **loader.attention_settings},
        "train_dataset": {"dataloader": section | {"column_names": loader.columns}},
    }
    found = loader.found
    found.settings, found.syntax = as_yaml(config), "yaml"
    found.edits += [
        "Remove all of the example's train_dataset.dataloader.",
        "Merge these keys into the example's sections, and run it with --mode 1.",
    ]
    return found


TRAINER: Trainer = Trainer(
    name="mindformers_pynative",
    title="MindFormers with `--mode 1`",
    takes={"documents": Needs("megatron", "documents")},
    chats=mindformers.LAYOUT,
    check=check,
    settings=partial(check, is_fresh=True),
)
