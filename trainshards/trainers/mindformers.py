"""MindFormers' current models (`use_legacy: False`), which neither cut nor shift a row."""

from functools import partial

from trainshards.catalog.outputs import Output
from trainshards.trainers.base import Needs, Trainer
from trainshards.trainers.checks import mindformers_feed, mindformers_rows
from trainshards.trainers.checks.findings import TrainerCheck
from trainshards.trainers.checks.rows import TrainingRows


def check(output: Output, is_fresh: bool = False) -> TrainerCheck:
    """Rows with shifted labels go through MindDataset, and documents through GPTDataset."""
    feed = mindformers_feed.shifted(TrainingRows(output, TRAINER.title), TRAINER.name, is_fresh)
    model = {"input_sliced_sig": True, **mindformers_feed.attention_settings(feed)}
    found = mindformers_feed.graph_mode_settings(feed, is_legacy=False, model=model)
    found.notes.append(
        "`--mode 1` takes other keys, which `beam-jobs verify --for mindformers_pynative` prints."
    )
    return found


TRAINER: Trainer = Trainer(
    name="mindformers",
    title="MindFormers",
    takes={"documents": Needs("megatron", "documents")},
    chats=mindformers_rows.LAYOUT,
    check=check,
    settings=partial(check, is_fresh=True),
)
