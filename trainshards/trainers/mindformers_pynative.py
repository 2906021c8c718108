"""MindFormers' trainer for `--mode 1`, which reads the current models' rows by other keys."""

from functools import partial

from trainshards.catalog.outputs import Output
from trainshards.trainers.base import Needs, Trainer
from trainshards.trainers.checks import mindformers_feed, mindformers_rows
from trainshards.trainers.checks.findings import TrainerCheck
from trainshards.trainers.checks.rows import TrainingRows
from trainshards.trainers.checks.yaml_text import as_yaml


def check(output: Output, is_fresh: bool = False) -> TrainerCheck:
    """Any batch size will do, since this trainer offsets the ends of packed sequences itself."""
    feed = mindformers_feed.shifted(TrainingRows(output, "MindFormers"), TRAINER.name, is_fresh)
    loader = {
        "dataset_files" if key == "dataset_dir" else key: value
        for key, value in feed.loader.items()
    }
    config = {
        "model": {"seq_length": feed.seq_length, **mindformers_feed.attention_settings(feed)},
        "train_dataset": {"dataloader": loader | {"column_names": feed.columns}},
    }
    found = feed.found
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
    chats=mindformers_rows.LAYOUT,
    check=check,
    settings=partial(check, is_fresh=True),
)
